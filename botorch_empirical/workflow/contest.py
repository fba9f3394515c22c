"""Whether a history with one input is a set of curves on a shared scale."""

from collections.abc import Callable

import torch
from botorch.models.transforms.input import AffineInputTransform
from botorch.sampling import SobolQMCNormalSampler
from torch import Tensor

from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.fit import fit_curves
from botorch_empirical.curves.table import by_step
from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import permutation
from botorch_empirical.em.subsets import sample_tasks, thin_rows
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.ranked.fit import fit_ranked

TASKS, ROWS = 400, 64  # the sample on which the two families compete
HELD_OUT = 48
SHOWN = (0.1, 0.35)  # the shares of a held-out task that the forecasts start from
TARGETS = 6
DRAWS = 128
BONUS = 0.5  # for tasks that look like curves
LEAST_TO_OVERRULE = 24  # with fewer tasks, chance alone can outweigh that


def counts_steps(tasks: Tasks) -> bool:
    """Whether the one raw input counts something, as 0, 1, 2 or 50, 100, 150 do."""
    steps = tasks.longest_inputs().unique()
    whole = len(steps) > 2 and bool((steps % 1 == 0).all())
    return whole and steps[0] in (0, steps[1] / 2)


def share_one_scale(
    tasks: Tasks,
    maximize: bool,
    counted: bool,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> bool:
    """Whether to treat these tasks, with X in the unit interval, as curves."""
    tasks = by_step(sample_tasks(tasks, TASKS, generator))
    # Runs on one grid are all but certainly curves if it counts, or they stop early.
    cut_off = len(tasks.sizes.unique()) > 2
    likely = (counted or cut_off) and tasks.are_prefixes_of(tasks.longest_inputs())
    if likely and len(tasks) < LEAST_TO_OVERRULE:
        return True
    advantage = curve_advantage(thin_rows(tasks, ROWS), maximize, generator, tick)
    return advantage > (-BONUS if likely else 0)


@torch.no_grad()
def curve_advantage(
    tasks: Tasks, maximize: bool, generator: torch.Generator, tick: Callable[[], object]
) -> float:
    """From -1 to 1: how much better curves forecast held-out tasks; 0 if too few.

    The tasks are sorted `by_step`. The score is the CRPS, because rounded outcomes
    have no bounded density.
    """
    held = permutation(len(tasks), generator, tasks.X) < min(HELD_OUT, len(tasks) // 4)
    seen = tasks.select(~held)
    if not held.any() or (curves := fit_curves(seen, generator, tick)) is None:
        return 0.0
    families = curves, fit_ranked(seen, maximize, generator, tick)
    unseen, errors = tasks.select(held), []
    sizes = unseen.sizes.tolist()
    for X, Y in zip(unseen.X.split(sizes), unseen.Y.split(sizes), strict=True):
        for shown in {min(len(X) - 1, 1 + int(share * len(X))) for share in SHOWN}:
            errors += [_forecast_error(family, X, Y, shown) for family in families]
    shared, own = torch.stack(errors).view(-1, 2).T
    total = own + shared
    # Errors count in full up to a limit, so that no one task decides.
    weights = total.clamp_max(total.quantile(0.8))
    return float(((own - shared) / total).nan_to_num() @ weights / weights.sum())


def crps(draws: Tensor, y: Tensor) -> Tensor:
    """The continuous ranked probability score of `S x ...` draws for `...` outcomes."""
    S = len(draws)
    weights = (2 * torch.arange(S).to(y) - S + 1) / (S * (S - 1))
    return (draws - y).abs().mean(0) - torch.tensordot(weights, draws.sort(0).values, 1)


def _forecast_error(
    family: CurveFamily | RankedFamily, X: Tensor, Y: Tensor, shown: int
) -> Tensor:
    identity = AffineInputTransform(1, X.new_ones(1), X.new_zeros(1))
    model = family.condition(X[:shown], Y[:shown], None, identity)
    later = slice(shown, None, 1 + (len(X) - shown) // TARGETS)
    posterior = model.posterior(X[later], observation_noise=True)
    draws = SobolQMCNormalSampler(torch.Size([DRAWS]), seed=0)(posterior)
    return crps(draws, Y[later]).mean()
