"""Datasets and their checks, search spaces, and tables."""
