"""The next experiments."""

import warnings
from numbers import Integral
from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.generation.gen import gen_candidates_scipy
from torch import Tensor

from botorch_empirical.draws import new_seed, seeded
from botorch_empirical.em.points import places
from botorch_empirical.errors import InputError
from botorch_empirical.workflow.checks import checked_bounds, checked_points
from botorch_empirical.workflow.named import suggest_named
from botorch_empirical.workflow.prior import EmpiricalPrior, check_fitted

RAW_SAMPLES = 1024
RESTARTS = 8
CHUNK = 2048
MAX_BATCH = 1000


@torch.inference_mode(False)
def suggest(
    prior: EmpiricalPrior,
    train_X: Any = None,
    train_Y: Tensor | None = None,
    *,
    candidates: Any = None,
    bounds: Any = None,
    q: int = 1,
    pending: Any = None,
    train_Yvar: Tensor | None = None,
    seed: int = 0,
) -> Any:
    """The `q x d` inputs to try next. The same arguments give the same result.

    A prior from `read_history` also takes tables in place of the tensors, with the
    outcomes among the columns of `train_X`, and then returns a DataFrame.

    Args:
        prior: From `fit_prior`.
        train_X: The `n x d` inputs tried so far. There may be none.
        train_Y: Their `n x m` outcomes.
        candidates: `c x d` inputs to choose from. Tried and pending ones are skipped.
        bounds: A `2 x d` box to search, in place of the prior's.
        q: How many inputs to suggest, for running side by side.
        pending: `p x d` inputs that are still running.
        train_Yvar: The outcomes' noise variances, if known.
        seed: Picks the points from which a box is searched.
    """
    check_fitted(prior)
    if not isinstance(q, Integral) or not 1 <= q <= MAX_BATCH:
        raise InputError(f"Ask for 1 to {MAX_BATCH} suggestions at a time, not {q!r}.")
    if candidates is not None and bounds is not None:
        raise InputError("Give either candidates or bounds, not both.")
    tensors = [
        x for x in (train_X, candidates, bounds, pending) if isinstance(x, Tensor)
    ]
    if not tensors and train_Y is None and (prior.space or train_X is not None):
        if train_Yvar is not None:
            raise InputError("train_Yvar needs train_X and train_Y to be tensors.")
        return suggest_named(
            prior,
            train_X,
            candidates=candidates,
            bounds=bounds,
            q=q,
            pending=pending,
            seed=seed,
        )
    prior = prior.to(tensors[0].device) if tensors else prior
    box = prior.bounds if bounds is None else checked_bounds(bounds, prior.bounds)
    tried, waiting = (
        box[:0] if points is None else checked_points(name, points, box)
        for name, points in (("train_X", train_X), ("pending", pending))
    )
    pool = None if candidates is None else checked_points("candidates", candidates, box)
    generator = seeded(seed + len(tried))
    for _ in range(q):
        acquisition = prior.acquisition(train_X, train_Y, waiting, train_Yvar)
        taken = torch.cat([tried, waiting])
        if pool is None:
            best = _best_in_box(acquisition, box, taken, generator)
        else:
            best = _best_of(acquisition, _untried(pool, taken), 1)
        waiting = torch.cat([waiting, best])
    given = [
        x for x in (candidates, train_X, bounds) if isinstance(x, Tensor) and len(x)
    ]
    keeps_dtype = given and (given[0] is candidates or given[0].is_floating_point())
    chosen = waiting[-q:].to(given[0]) if keeps_dtype else waiting[-q:]
    return chosen if pool is not None else _inside(chosen, box.to(chosen.device))


def _inside(points: Tensor, box: Tensor) -> Tensor:
    """Undoes a step out of the box that rounding to float32 has made."""
    inward = points.nextafter(box.mean(0).to(points))
    return points.where((box[0] <= points) & (points <= box[1]), inward)


def _untried(pool: Tensor, taken: Tensor) -> Tensor:
    if len(taken) and len(pool):
        pool = pool[places(pool, taken) < 0]
    if not len(pool):
        raise InputError("No untried candidate is left. Ask for fewer, or give more.")
    return pool


@torch.no_grad()
def _best_of(acquisition: AcquisitionFunction, points: Tensor, count: int) -> Tensor:
    values = torch.cat([acquisition(chunk) for chunk in points[:, None].split(CHUNK)])
    return points[values.nan_to_num(-torch.inf).topk(count).indices]


class _InUnitCube(AcquisitionFunction):
    """L-BFGS needs inputs of like size, whatever their units."""

    def __init__(self, acquisition: AcquisitionFunction, box: Tensor) -> None:
        super().__init__(acquisition.model)
        self.acquisition, self.box = acquisition, box

    def raw(self, U: Tensor) -> Tensor:
        return torch.lerp(self.box[0], self.box[1], U)

    def forward(self, X: Tensor) -> Tensor:
        return self.acquisition(self.raw(X))


def _best_in_box(
    acquisition: AcquisitionFunction,
    box: Tensor,
    taken: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """L-BFGS from the best of many points, spread out or close to the tried ones."""
    scaled, d = _InUnitCube(acquisition, box), box.shape[1]
    seed = new_seed(generator)
    sobol = torch.quasirandom.SobolEngine(d, scramble=True, seed=seed)
    starts = sobol.draw(RAW_SAMPLES, dtype=box.dtype).to(box)
    near = ((taken - box[0]) / (box[1] - box[0])).nan_to_num()
    near = near.repeat(4, 1)[-RAW_SAMPLES:]
    near = near + 0.1 * (starts[: len(near)] - 0.5)
    starts = _best_of(scaled, torch.cat([starts, near.clamp(0, 1)]), RESTARTS)
    # A line search that stalls has still found a good point, so users need no warning.
    with torch.enable_grad(), warnings.catch_warnings(record=True):
        ends, _ = gen_candidates_scipy(
            starts[:, None], scaled, 0.0, 1.0, options={"maxiter": 40, "factr": 1e10}
        )
    found = scaled.raw(torch.cat([ends[:, 0].detach(), starts]))
    # A box of one point leaves nothing but a repeat.
    fresh = places(found, taken) < 0 if len(taken) else found[:, 0].isfinite()
    return _best_of(acquisition, found[fresh] if fresh.any() else found, 1)
