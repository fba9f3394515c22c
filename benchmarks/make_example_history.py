"""Write the example history: a small neural network tuned on 14 classification tasks.

    python -m benchmarks.make_example_history

Every task comes from a data set that ships inside scikit-learn, and has its own 150
random settings. The outcome is the log loss on held-out rows after 20 epochs of SGD.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

from botorch_empirical import Categorical, Float, Integer, SearchSpace

OUTPUT = Path(__file__).parents[1] / "botorch_empirical/examples/mlp_tuning.csv"
RUNS, EPOCHS = 150, 20
SPACE = SearchSpace(
    [
        Float("learning_rate", 1e-4, 1, log=True),
        Float("momentum", 0, 0.99),
        Float("alpha", 1e-4, 10, log=True),
        Integer("units", 2, 128, log=True),
        Categorical("activation", ("logistic", "relu", "tanh")),
    ]
)


def tasks() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    X, y = datasets.load_digits(return_X_y=True)
    images = X.reshape(-1, 8, 8)
    yield "digits", X, y
    yield "digits_0_to_4", X[y < 5], y[y < 5]
    yield "digits_5_to_9", X[y >= 5], y[y >= 5]
    yield "digits_odd", X, y % 2
    yield "digits_large", X, y >= 5
    yield "digits_top_half", X[:, :32], y
    yield "digits_left_half", images[:, :, :4].reshape(-1, 32), y
    yield "digits_4x4", X.reshape(-1, 4, 2, 4, 2).mean((2, 4)).reshape(-1, 16), y
    X, y = datasets.load_breast_cancer(return_X_y=True)
    yield "cancer", X, y
    yield "cancer_means", X[:, :10], y
    yield "cancer_errors", X[:, 10:20], y
    yield "wine", *datasets.load_wine(return_X_y=True)
    yield "iris", *datasets.load_iris(return_X_y=True)
    X, y = datasets.load_diabetes(return_X_y=True)
    yield "diabetes", X, y > np.median(y)


def split(X: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    return train_test_split(
        scale(X), y, train_size=min(400, len(y) // 2), stratify=y, random_state=0
    )


def held_out_loss(
    X: np.ndarray, y: np.ndarray, settings: dict, share: float = 1.0
) -> float:
    """The loss after a share of the epochs; NaN if training diverges."""
    X_train, X_test, y_train, y_test = split(X, y)
    network = MLPClassifier(
        hidden_layer_sizes=(settings["units"],),
        activation=settings["activation"],
        alpha=settings["alpha"],
        learning_rate_init=settings["learning_rate"],
        momentum=settings["momentum"],
        solver="sgd",
        batch_size=32,
        max_iter=round(share * EPOCHS),
        n_iter_no_change=EPOCHS,
        random_state=0,
    )
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", ConvergenceWarning)
        try:
            return log_loss(y_test, network.fit(X_train, y_train).predict_proba(X_test))
        except ValueError:
            return np.nan


def main() -> None:
    random, rows = np.random.default_rng(0), []
    for name, X, y in tasks():
        table = SPACE.quantile(random.random((RUNS, len(SPACE))))
        table = table.map(lambda v: float(f"{v:.3g}") if isinstance(v, float) else v)
        for settings in table.to_dict("records"):
            loss = held_out_loss(X, y, settings)
            rows.append({"task": name, **settings, "log_loss": loss})
    pd.DataFrame(rows).to_csv(OUTPUT, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
