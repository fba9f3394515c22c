"""Expectation-maximisation of a prior over tasks."""
