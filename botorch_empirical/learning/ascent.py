"""EM and kernel fits in turn."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset, Tasks, pack
from botorch_empirical.draws import seeded
from botorch_empirical.em.base import Moments
from botorch_empirical.em.checks import (
    check_count,
    check_modules,
    check_number,
    check_points,
)
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.inducing import InducingLayout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.plan import Plan, make_plan, usable_tasks
from botorch_empirical.em.points import distinct_rows, greedy_log_det
from botorch_empirical.em.pretrain import checked_tuner
from botorch_empirical.em.scaling import match_units, outcome_unit, scaled
from botorch_empirical.em.search import Optimiser, linear
from botorch_empirical.em.subsets import Subsets, draw_rows, sample_tasks
from botorch_empirical.em.tuning import Tuner
from botorch_empirical.learning.likelihood import observed_log_likelihoods
from botorch_empirical.learning.parameters import log_hyperprior, variables_of
from botorch_empirical.learning.pooled import fit_pooled

SUBSET_SIZE, MAX_ROWS = 256, 8192  # what one evaluation of the likelihood sees
MOVABLE_POINTS = 128


def coordinate_ascent_em(
    datasets: Iterable[ExperimentDataset] | Tasks,
    mean_module: Mean,
    covar_module: Kernel,
    likelihood_noise: Tensor | float | None = None,
    num_em_iterations: int = 16,
    n_coord_ascent_iterations: int = 1,
    inducing_points: Tensor | None = None,
    optimize_inducing_points: bool = False,
    use_mean_prior: bool = False,
    use_covar_prior: bool = False,
    iw_nu: float | None = None,
    em_convergence_tol: float | None = 1e-6,
    enable_interpolation: bool = True,
    init_mode: str = "kernel",
    mll_max_iter: int = 50,
    mll_dataset_subsample: int | None = None,
    mll_use_adam: bool | None = None,
    mll_adam_lr: float = 0.01,
    mll_adam_steps: int = 200,
    container_history: list[EMPriorContainer] | None = None,
    covariance_shrinkage: float | Literal["auto"] | None = "auto",
) -> EMPriorContainer:
    """Learn an EM prior together with its base mean and kernel, which are updated.

    The first prior is that of EM under the modules as given. Each cycle then fits the
    modules with mu and Sigma fixed, and resumes EM. The first cycle begins with a
    pooled fit; where Z holds every input, that is all the data say about the kernel.
    A cycle that lowers the history's likelihood is not kept.

    Arguments not listed here are those of `pretrain_em_prior`.

    Args:
        n_coord_ascent_iterations: The number of cycles.
        optimize_inducing_points: Whether Z moves too, within the range of the data.
            Without `inducing_points`, Z starts as at most 128 of the inputs.
        mll_max_iter: The most L-BFGS iterations in a cycle.
        mll_dataset_subsample: Fit the modules to this many random tasks, drawn anew
            for each cycle of L-BFGS and for each step of Adam.
        mll_use_adam: Whether to use Adam for L-BFGS; by default, only if Z moves.
        mll_adam_lr: Adam's step size, on the log of positive parameters.
        mll_adam_steps: Adam's steps in a cycle.
        container_history: A list that receives the first prior, and the best one
            after each cycle.
    """
    tasks = pack(datasets)
    check_modules(mean_module, covar_module, tasks.X)
    check_count("n_coord_ascent_iterations", n_coord_ascent_iterations, least=0)
    Z = check_points(inducing_points, tasks.X)
    step = KernelStep(
        optimize_inducing_points,
        optimize_inducing_points if mll_use_adam is None else mll_use_adam,
        mll_max_iter,
        mll_dataset_subsample,
        mll_adam_lr,
        mll_adam_steps,
    )
    options = EMOptions(
        num_em_iterations,
        use_mean_prior,
        use_covar_prior,
        iw_nu,
        em_convergence_tol,
        init_mode,
    )
    mean, kernel = (deepcopy(m).to(tasks.X) for m in (mean_module, covar_module))
    tuner = checked_tuner(mean, kernel, options, likelihood_noise, covariance_shrinkage)
    fitted, first = _plans(tasks, tuner, step, Z, enable_interpolation)

    for best in _cycles(first, fitted, step, n_coord_ascent_iterations):
        if container_history is not None:
            container_history.append(deepcopy(best, {id(best.datasets): best.datasets}))
    _copy_values(best.mean_module, mean_module)
    _copy_values(best.covar_module, covar_module)
    return best


@dataclass(frozen=True)
class KernelStep:
    """The fit of the modules, and perhaps of Z, with mu and Sigma fixed."""

    move_points: bool
    use_adam: bool
    max_iter: int
    subsample: int | None
    adam_lr: float
    adam_steps: int

    def __post_init__(self) -> None:
        check_count("mll_max_iter", self.max_iter, least=0)
        check_count("mll_adam_steps", self.adam_steps, least=0)
        check_number("mll_adam_lr", self.adam_lr)
        if self.subsample is not None:
            check_count("mll_dataset_subsample", self.subsample)

    def __call__(
        self, plan: Plan, moments: Moments, generator: torch.Generator
    ) -> Plan:
        if not (self.move_points or isinstance(plan.layout, InducingLayout)):
            return plan  # the likelihood does not depend on the modules
        mean, kernel = deepcopy((plan.mean, plan.kernel))
        Z, unit = plan.layout.Z.clone(), outcome_unit(plan.tasks)
        variables = variables_of(mean, unit) + variables_of(kernel, unit)
        if self.move_points:
            both = torch.cat([plan.tasks.X, Z])
            low, high = both.amin(0), both.amax(0)
            span = torch.where(high > low, high - low, 1)
            variables.append(linear(Z.requires_grad_(), span, low, high))
        fixed = None if self.use_adam else self._draw(plan.tasks, generator)

        def objective() -> Iterator[Tensor]:
            subsets = fixed or self._draw(plan.tasks, generator)
            rows, prior = subsets.real.sum(), (mean, kernel, Z, moments)
            for term in observed_log_likelihoods(
                subsets.split(), *prior, plan.layout.noise
            ):
                yield term / rows
            hyperprior = log_hyperprior(mean, kernel) / len(plan.tasks.X)
            yield Z.new_tensor(math.log(unit)) + hyperprior  # free of units

        if self.use_adam:
            Optimiser(objective, variables).adam(self.adam_steps, self.adam_lr)
        else:
            tolerance = 1e-7 if self.move_points else 3e-4  # points gain in small steps
            Optimiser(objective, variables).lbfgs(self.max_iter, tolerance)
        return plan.with_modules(mean, kernel, Z.detach())

    def _draw(self, tasks: Tasks, generator: torch.Generator) -> Subsets:
        if self.subsample is not None:
            tasks = sample_tasks(tasks, self.subsample, generator)
        return draw_rows(tasks, SUBSET_SIZE, MAX_ROWS, generator)


def _plans(
    tasks: Tasks, tuner: Tuner, step: KernelStep, Z: Tensor | None, interpolate: bool
) -> tuple[Plan, Plan]:
    """Plans for the pooled fit's modules and for the given ones.

    Both have the settings that suit the former, so that their priors compare fairly.
    """
    usable = usable_tasks(tasks, tuner)[0]
    pooled = fit_pooled(usable, tuner.mean, tuner.kernel, tuner.noise, step.max_iter)
    if step.move_points and Z is None:
        count = min(MOVABLE_POINTS, (len(distinct_rows(usable.X)[0]) + 1) // 2)
        Z = greedy_log_det(usable.X, pooled.covar_module, count)
    better = replace(tuner, mean=pooled.mean_module, kernel=pooled.covar_module)
    fitted = make_plan(tasks, better, Z, interpolate)
    mean, kernel = tuner.mean, tuner.kernel
    if tuner.is_open:
        kernel = scaled(kernel, match_units(usable.X, usable.y, mean, kernel), usable.X)
    return fitted, fitted.with_modules(mean, kernel, fitted.layout.Z)


class Scored(NamedTuple):
    plan: Plan
    prior: EMPriorContainer
    score: float

    @property
    def moments(self) -> Moments:
        return Moments(self.prior.mu_inducing, self.prior.Sigma_inducing)


@torch.no_grad()
def _scored(plan: Plan, prior: EMPriorContainer) -> Scored:
    distances = plan.layout.distances(Moments(prior.mu_inducing, prior.Sigma_inducing))
    total = distances.log_likelihood(plan.layout.sizes).sum()
    return Scored(plan, prior, float(total + log_hyperprior(plan.mean, plan.kernel)))


def _cycles(
    first: Plan, fitted: Plan, step: KernelStep, count: int
) -> Iterator[EMPriorContainer]:
    """The best prior so far, at the start and after each cycle."""
    generator = seeded()
    best = _scored(first, first.run())
    yield best.prior
    for cycle in range(count):
        if cycle == 0:
            current = _scored(fitted, fitted.run())
            if not isinstance(fitted.layout, InducingLayout):
                # These modules cost the likelihood nothing, so take them in any case.
                modules = {"mean_module": fitted.mean, "covar_module": fitted.kernel}
                best = _scored(fitted, replace(best.prior, **modules))
            best = max(best, current, key=lambda scored: scored.score)
        plan = step(best.plan, best.moments, generator)
        current = _scored(plan, plan.run(best.moments))
        best = max(best, current, key=lambda scored: scored.score)
        yield best.prior


def _copy_values(source: Mean | Kernel, target: Mean | Kernel) -> None:
    """Update the user's module. It cannot hold an output scale that was added to it."""
    while source.state_dict().keys() != target.state_dict().keys():
        source = source.base_kernel
    with torch.no_grad():
        for new, old in zip(source.parameters(), target.parameters(), strict=True):
            old.copy_(new)
