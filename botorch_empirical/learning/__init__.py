"""Fitting the base mean and kernel."""
