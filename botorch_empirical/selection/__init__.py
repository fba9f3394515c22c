"""Telling which prior suits which data."""
