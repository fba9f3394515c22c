"""The prior as a GPyTorch mean and kernel, and the BoTorch models on it."""
