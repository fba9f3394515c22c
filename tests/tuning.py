"""A family of tuning tasks with named parameters, shared by the interfaces' tests."""

from functools import cache

import numpy as np
import pandas as pd

from botorch_empirical import (
    Categorical,
    Float,
    Integer,
    SearchSpace,
    fit_prior,
    read_history,
)

SPACE = SearchSpace(
    [
        Float("rate", 1e-4, 1, log=True),
        Integer("depth", 1, 8),
        Categorical("solver", ["adam", "lbfgs", "sgd"]),
    ]
)


def excess(row, task=0):
    """The loss above its minimum, near rate 0.01, depth 6 and adam. Median about 2."""
    shift = 0.2 * np.sin(7 * task)
    return (
        (np.log10(row["rate"]) + 2 - shift) ** 2
        + (row["depth"] - 6) ** 2 / 10
        + (row["solver"] != "adam") * 0.7
    )


def loss(row, task=0):
    return 3 + np.cos(task) + (1 + 0.3 * np.sin(3 * task)) * excess(row, task)


def ask(trial):
    return {
        "rate": trial.suggest_float("rate", 1e-4, 1, log=True),
        "depth": trial.suggest_int("depth", 1, 8),
        "solver": trial.suggest_categorical("solver", ["adam", "lbfgs", "sgd"]),
    }


def runs(task, n=25):
    table = SPACE.quantile(np.random.default_rng(task).random((n, len(SPACE))))
    return table.assign(loss=loss(table, task).astype(float))


def past_runs(tasks=8, n=25):
    return pd.concat([runs(t, n).assign(task=f"t{t}") for t in range(1, tasks + 1)])


@cache
def tuning_prior():
    return prior_of(past_runs())


def prior_of(table):
    return fit_prior(read_history(table, minimize="loss", parameters=SPACE))


def learning_curve(end, rate=0.35):
    """20 losses that fall from 2 towards `end`."""
    return end + (2 - end) * np.exp(-rate * np.arange(20))


def random_curves(count, seed=0):
    random = np.random.default_rng(seed)
    shapes = random.uniform([0.2, 0.1], [1.5, 0.6], (count, 2))
    noise = random.normal(0, 0.01, (count, 20))
    return np.array([learning_curve(*shape) for shape in shapes]) + noise


def curve_table(count, seed=0):
    table = pd.DataFrame(random_curves(count, seed)).rename_axis("task").reset_index()
    return table.melt("task", var_name="epoch", value_name="loss")
