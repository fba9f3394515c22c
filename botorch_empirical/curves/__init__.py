"""Priors for curves: one input, such as an epoch or a date, and a shared scale."""
