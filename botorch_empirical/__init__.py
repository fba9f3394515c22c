"""Gaussian-process priors learned from past experiments, for BoTorch."""

import lazy_loader

# Names load on first use, so that the command line's help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
