"""A small real history to try things on.

`MLP_TUNING` is a CSV file with 150 random settings of scikit-learn's `MLPClassifier`
on each of 14 tasks, and the held-out `log_loss` of each run.
"""

from pathlib import Path

MLP_TUNING = Path(__file__).with_name("mlp_tuning.csv")
