"""Early stopping: end a run that is unlikely to finish ahead of the best so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from botorch.posteriors import Posterior
from botorch.sampling import SobolQMCNormalSampler
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from botorch_empirical.curves.calibration import CUTS
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.mixture import DOF
from botorch_empirical.errors import InputError
from botorch_empirical.workflow.outputs import SeparateOutputs
from botorch_empirical.workflow.prior import EmpiricalPrior, check_fitted

type Curves = Tensor | np.ndarray | Sequence[Any]

LONG_SHOT = 1 / 6  # of the interquartile range of final values
SPIKE = 5.0  # times a curve's median change
DIVERGED = 20.0  # times that interquartile range
PAIRS_AT_ONCE = 2**19  # of steps, summed over the curves in one batch


@dataclass(frozen=True, eq=False)
class StopRule:
    """Stops a run when its chance of ending better than the best is below `risk`.

    A long shot goes on if it might win by much: if its expected gain exceeds `risk`
    times a sixth of the interquartile range of final values.

    The methods take `steps` and `values` of one run, or of B runs as `B x n` tensors
    or lists of unequal lists. Runs may share one row of steps. NaN means no report.

    Attributes:
        prior: A prior from `fit_prior`, with the step as its only input.
        risk: The largest chance of a winner that a stopped run may have had.
        final_step: The step at which runs are compared; by default the prior's last.
        maximize: Whether higher values are better; by default as in the prior.
        output: Which of the prior's outputs the values are.
    """

    prior: EmpiricalPrior
    risk: float = 0.05
    final_step: float | None = None
    maximize: bool | None = None
    output: int = 0

    def __post_init__(self) -> None:
        check_fitted(self.prior)
        if (inputs := self.prior.bounds.shape[-1]) != 1:
            raise InputError(
                "Early stopping needs a prior for curves, with the step as its only "
                f"input, but this one has {inputs} inputs."
            )
        if not 0 < self.risk < 1:
            raise InputError(f"risk must lie between 0 and 1, not {self.risk!r}.")
        if self.output not in range(self.prior.family.outputs):
            raise InputError(f"The prior has no curve output {self.output}.")
        if not math.isfinite(self._end):
            raise InputError(f"final_step must be finite, not {self.final_step!r}.")

    @property
    def _batched(self) -> bool:
        return isinstance(self.prior.family, CurveFamily)

    @cached_property
    def _prior(self) -> EmpiricalPrior:
        """Without the outputs that have priors of their own, and so tell nothing."""
        family = self.prior.family
        if isinstance(family, SeparateOutputs):
            return replace(self.prior, family=family.families[self.output])
        return self.prior

    @property
    def _column(self) -> int:
        return self.output if self._batched else 0

    @property
    def _end(self) -> float:
        return float(
            self.prior.bounds[1, 0] if self.final_step is None else self.final_step
        )

    @property
    def _sign(self) -> float:
        maximize = self.prior.maximize if self.maximize is None else self.maximize
        return 1.0 if maximize else -1.0

    @cached_property
    def _quartiles(self) -> list[float]:
        """Of the final value of a run about which nothing is known."""
        nothing = self.prior.bounds.new_empty(0)
        levels = nothing.new_tensor([0.25, 0.75])
        quartiles = self._final(nothing, nothing).quantile(levels)
        return quartiles[:, 0, self._column].tolist()

    @property
    def _spread(self) -> float:
        return self._quartiles[1] - self._quartiles[0]

    def should_stop(self, steps: Curves, values: Curves, best: float | None) -> Tensor:
        """For each run, whether to stop it. `best` is the best final value, if any."""
        chance, gain = self._outlook(steps, values, best)
        hopeless = (chance < self.risk) & (gain <= self.risk * LONG_SHOT * self._spread)
        return hopeless & ~self._too_early(*self._reports(steps, values))

    def final_value(self, steps: Curves, values: Curves) -> Posterior:
        """The `B x 1 x m` distribution of what the runs will report at the end."""
        x, y = self._reports(steps, values)
        return self._final(x, self._without_spikes(y))

    def probability_of_beating(
        self, steps: Curves, values: Curves, best: float | None
    ) -> Tensor:
        """For each run, the chance that its final value is better than `best`.

        It is 1 while there is no best or no report, and 0 for a run that diverged.
        """
        return self._outlook(steps, values, best)[0]

    @torch.no_grad()
    def _outlook(self, steps: Curves, values: Curves, best: float | None) -> Tensor:
        """`2 x B`: the chance of beating `best`, and the expected gain over it."""
        x, y = self._reports(steps, values)
        shape = 2, *y.shape[:-1]
        if best is None or not math.isfinite(best) or not y.numel():
            return y.new_ones(shape)
        x, y, best = torch.atleast_2d(x), torch.atleast_2d(y), float(best)
        size = max(1, PAIRS_AT_ONCE // y.shape[-1] ** 2) if self._batched else 1
        parts = zip(x.split(size), self._without_spikes(y).split(size), strict=True)
        outlook = torch.cat([self._chance_and_gain(*part, best) for part in parts], -1)
        outlook = outlook.where(y.isfinite().any(-1), 1.0)
        return outlook.where(~self._diverged(y, best), 0.0).reshape(shape)

    def _chance_and_gain(self, x: Tensor, y: Tensor, best: float) -> Tensor:
        if not self._batched:
            sampler = SobolQMCNormalSampler(torch.Size([2048]), seed=0)
            lead = self._sign * (sampler(self._final(x[0], y[0])) - best)
            return torch.stack([(lead > 0).to(y).mean(), lead.relu().mean()])[:, None]
        final, zero = self._final(x, y).marginals, y.new_zeros(())
        lead = final._replace(location=self._sign * (final.location - best))
        # However calm a run has been, its tails stay as heavy as the prior's.
        gain = lead._replace(dof=zero + DOF).expected_excess(zero)
        chance = (1 - lead.cdf(zero)).clamp(0, 1)
        return torch.stack([chance, gain])[..., 0, self.output]

    def _final(self, x: Tensor, y: Tensor) -> Any:
        if y.ndim == 1:  # not every prior takes NaN
            x, y = x[~y.isnan()], y[~y.isnan()]
        Y = y.new_full((*y.shape, self._prior.family.outputs), torch.nan)
        Y[..., self._column] = y
        model = self._prior.condition(x.unsqueeze(-1), Y)
        return model.posterior(x.new_tensor([[self._end]]), observation_noise=True)

    def _reports(self, steps: Curves, values: Curves) -> tuple[Tensor, Tensor]:
        """Steps and values of one shape, in order of step, with the gaps moved last."""
        like = values if isinstance(values, Tensor) else self.prior.bounds
        x, y = (_as_rows(given).to(like.device) for given in (steps, values))
        n = y.shape[-1]
        if x.ndim == 1 and y.ndim == 2:
            x = x[:n]
        if x.shape not in (y.shape, (n,)) or not (x.isfinite() | y.isnan()).all():
            raise InputError(
                f"Each value needs a finite step, but steps has shape {tuple(x.shape)} "
                f"and values has shape {tuple(y.shape)}."
            )
        if not y.numel():
            return x.expand_as(y), y
        x, order = x.where(~y.isnan(), torch.inf).sort(stable=True)
        y = y.gather(-1, order)
        # Runs that pad with the same steps can share one factorisation.
        usual = torch.atleast_2d(x).amin(0).nan_to_num(posinf=self._end)
        return x.where(x.isfinite(), usual), y

    def _without_spikes(self, y: Tensor) -> Tensor:
        """Bridge lone outliers. A sudden turn for the worse awaits one more report."""
        y = y.where(y.isfinite(), torch.nan)
        if y.shape[-1] < 3:
            return y
        usual = y.diff().abs().nanmedian(-1, keepdim=True).values
        limit = SPIKE * usual + 0.02 * self._spread
        before, after = (
            pad(y, (1, -1), value=torch.nan),
            pad(y, (-1, 1), value=torch.nan),
        )
        lone = (y > before.maximum(after) + limit) | (y < before.minimum(after) - limit)
        sudden = after.isnan() & (self._sign * (before - y) > limit)
        sudden &= ~pad(lone, (1, -1))
        return y.where(~lone, (before + after) / 2).where(~sudden, torch.nan)

    def _too_early(self, x: Tensor, y: Tensor) -> Tensor:
        """One report shows no slope, and no forecast from so early is calibrated."""
        start = self.prior.bounds[0, 0].to(x)
        early = y.isfinite() & (x < start + CUTS[0] * (self._end - start))
        return early.any(-1) & ((~y.isnan()).sum(-1) == 1)

    def _diverged(self, y: Tensor, best: float) -> Tensor:
        """Infinitely bad, or twice in a row far behind all else and not recovering."""
        last = (~y.isnan()).sum(-1, keepdim=True) + y.new_tensor([0, 1]).long()
        previous, latest = (
            (self._sign * pad(y, (2, 0), value=torch.nan)).gather(-1, last).T
        )
        far = (
            min(self._sign * value for value in (best, *self._quartiles))
            - DIVERGED * self._spread
        )
        return (latest == -torch.inf) | ((previous < far) & (latest <= previous))


def _as_rows(given: Curves) -> Tensor:
    """An `n` or `B x n` tensor, in which NaN pads the shorter rows."""
    try:
        if not isinstance(given, Tensor) and len(given) and np.ndim(given[0]):
            rows = [_as_rows(row) for row in given]
            return pad_sequence(rows, batch_first=True, padding_value=torch.nan)
        tensor = (
            given if isinstance(given, Tensor) else torch.tensor(np.array(given, float))
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Steps and values must be lists of numbers: {error}"
        ) from error
    if tensor.ndim not in (1, 2):
        raise InputError(
            f"Steps and values must be n or B x n, not {tuple(tensor.shape)}."
        )
    return tensor.detach().double()
