"""Optuna and Ax. Each module needs the extra of its name."""
