"""Everything that is settled before EM runs, and the run that makes a prior of it."""

from dataclasses import dataclass, replace

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import Moments
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.engine import run_em
from botorch_empirical.em.inducing import InducingLayout
from botorch_empirical.em.layout import build_layout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.scaling import (
    diverged,
    is_flat,
    match_units,
    outcome_unit,
    scaled,
)
from botorch_empirical.em.statistics import Layout
from botorch_empirical.em.tuning import Tuner

# A share of the outcomes' variance. With less, rounding makes Sigma indefinite.
LEAST_NOISE = 1e-8


@dataclass(frozen=True, eq=False)
class Plan:
    """A history, modules that nobody else holds, and options with nothing left open."""

    tasks: Tasks
    mean: Mean
    kernel: Kernel
    layout: Layout
    options: EMOptions
    interpolate: bool
    shortened: bool
    left_out: tuple[int, ...]

    @torch.no_grad()
    def with_modules(self, mean: Mean, kernel: Kernel, Z: Tensor) -> Plan:
        layout = build_layout(self.tasks, mean, kernel, self.layout.noise, Z)
        return replace(self, mean=mean, kernel=kernel, layout=layout)

    @torch.no_grad()
    def run(
        self,
        start: Moments | None = None,
        history: list[tuple[Tensor, Tensor]] | None = None,
    ) -> EMPriorContainer:
        (mu, Sigma), record = run_em(self.layout, self.options, start, history=history)
        stopped_early = self.shortened and not record.converged
        return EMPriorContainer(
            self.layout.Z,
            mu,
            Sigma,
            mu.new_tensor(self.layout.noise),
            self.mean,
            self.kernel,
            self.interpolate,
            self.options.total_shrinkage,
            replace(record, stopped_early=stopped_early, left_out=self.left_out),
            self.tasks,
            self.options,
        )


@torch.no_grad()
def make_plan(
    tasks: Tasks, tuner: Tuner, inducing_points: Tensor | None, interpolate: bool
) -> Plan:
    """Lay the history out and learn what the user left open."""
    tasks, left_out = usable_tasks(tasks, tuner)
    tasks, tuner = _with_sound_noise(tasks, tuner)
    mean, kernel, steps = tuner.mean, tuner.kernel, tuner.options.num_em_iterations
    if tuner.is_open:
        kernel = scaled(kernel, match_units(tasks.X, tasks.y, mean, kernel), tasks.X)
    layout = build_layout(tasks, mean, kernel, 0.0, inducing_points, interpolate)
    variance = float(layout.base.Sigma.diagonal().mean())

    trial = tuner.untuned(0.0)
    if tuner.shrinkage is None and is_flat(tasks):
        trial = tuner.untuned(1e-4 * variance, num_em_iterations=0)
    elif tuner.is_open:
        Z = layout.Z if isinstance(layout, InducingLayout) else None
        trial = replace(tuner, kernel=kernel).choose(tasks, Z)
    layout, options = layout.with_noise(trial.noise), trial.finished_options(variance)
    shortened = options.num_em_iterations < steps
    return Plan(tasks, mean, kernel, layout, options, interpolate, shortened, left_out)


def _with_sound_noise(tasks: Tasks, tuner: Tuner) -> tuple[Tasks, Tuner]:
    least = LEAST_NOISE * outcome_unit(tasks) ** 2
    if tasks.Yvar is not None:
        tasks = replace(tasks, Yvar=tasks.Yvar.clamp_min(least))
    if tuner.noise is None and tasks.Yvar is not None and tasks.Yvar.isfinite().all():
        tuner = replace(tuner, noise=float(tasks.Yvar.mean()))  # for new tasks only
    if tuner.noise is not None:
        tuner = replace(tuner, noise=max(tuner.noise, least))
    return tasks, tuner


def usable_tasks(tasks: Tasks, tuner: Tuner) -> tuple[Tasks, tuple[int, ...]]:
    """The tasks to learn from, and the numbers of those left out as diverged."""
    if tuner.shrinkage is not None or not (strays := diverged(tasks)).any():
        return tasks, ()
    return tasks.select(~strays), tuple(strays.nonzero()[:, 0].tolist())
