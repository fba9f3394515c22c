"""An evolutionary search over the quantiles of named parameters."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.stats import qmc

from botorch_empirical.data.parameters import Categorical
from botorch_empirical.data.space import SearchSpace

type Rating = Callable[[pd.DataFrame], np.ndarray]  # a number for each row

FIRST_POINTS = 1024
NEIGHBOURS = 256
PULLS, PULL = 30, 0.8


def best_row(
    score: Rating,
    space: SearchSpace,
    starts: np.ndarray,
    seed: int,
    violation: Rating | None = None,
) -> pd.DataFrame:
    """The best row found from Sobol points and from the quantiles `starts`."""
    random = np.random.default_rng(seed % 2**64)
    U = np.vstack([qmc.Sobol(len(space), seed=random).random(FIRST_POINTS), starts])
    if violation is not None:
        U = _made_feasible(U, violation, space, random)
    return space.quantile(_evolve(score, space, U, random))


def _made_feasible(
    U: np.ndarray, violation: Rating, space: SearchSpace, random: np.random.Generator
) -> np.ndarray:
    """Points pulled towards a feasible one; few would meet a limit on a long sum."""
    inside = _evolve(lambda rows: -violation(rows), space, U, random)
    for _ in range(PULLS):
        outside = violation(space.quantile(U)) > 0
        if not outside.any():
            break
        U = np.where(outside[:, None], inside + PULL * (U - inside), U)
    return np.vstack([U, inside])


def _evolve(
    score: Rating, space: SearchSpace, U: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """The `1 x d` best of the points U and of ever closer changes to the best ones."""
    d, unordered = len(space), np.array([isinstance(p, Categorical) for p in space])
    values = score(space.quantile(U))
    for reach in np.geomspace(0.2, 0.02, 2 + sum(p.count > 1 for p in space) * 2 // 3):
        parents = U[random.choice(np.argsort(-values, kind="stable")[:8], NEIGHBOURS)]
        sizes = reach * np.exp(random.normal(size=(NEIGHBOURS, 1)))
        moved = parents + sizes * random.normal(size=parents.shape)
        moved = np.where(unordered, random.random(parents.shape), moved.clip(0, 1))
        changes = random.random(parents.shape) < np.where(unordered, 0.5 / d, 0.5)
        changes[np.arange(NEIGHBOURS), random.integers(d, size=NEIGHBOURS)] = True
        children = np.where(changes, moved, parents)
        U = np.vstack([U, children])
        values = np.concatenate([values, score(space.quantile(children))])
    return U[[values.argmax()]]
