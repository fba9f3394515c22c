"""How an `EmpiricalPrior` answers the questions of `selection`."""

from dataclasses import replace
from functools import partial

import torch
from botorch.models.transforms.input import AffineInputTransform
from torch import Tensor

from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import normal, seeded
from botorch_empirical.errors import InputError
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.selection import mixtures
from botorch_empirical.selection.candidates import check_columns
from botorch_empirical.selection.sequential import (
    Forecast,
    Forecasts,
    gate_by_rerunning,
    normal_score,
    padded_batches,
)
from botorch_empirical.workflow.ranked_forecast import ranked_forecast, trusting


def forecasts(family: object, to_cube: AffineInputTransform, tasks: Tasks) -> Forecasts:
    """Each row's prediction from the earlier rows of its task, in the user's units."""
    family = _single_output(family)
    check_columns(tasks.X, to_cube.offset.shape[-1])
    in_cube = replace(tasks, X=to_cube(tasks.X))
    if isinstance(family, CurveFamily):
        return gate_by_rerunning(partial(_curve_forecast, family), in_cube)
    return gate_by_rerunning(partial(ranked_forecast, trusting(family)), in_cube)


def draws(
    family: object, to_cube: AffineInputTransform, X: Tensor, count: int, seed: int
) -> Tensor:
    """`count x n` noisy outcomes of new tasks at `n x d` inputs."""
    check_columns(X, to_cube.offset.shape[-1])
    model = _single_output(family).condition(X[:0], X[:0, :1], None, to_cube)
    posterior = model.posterior(X, observation_noise=True)
    shocks = normal((count, *posterior.base_sample_shape), seeded(seed), X)
    return posterior.rsample_from_base_samples(torch.Size([count]), shocks)[..., 0]


def spectrum(family: object) -> Tensor:
    """The eigenvalues of the covariance at the reference points, over the noise."""
    family = _single_output(family)
    if isinstance(family, CurveFamily):
        x = family.grid.steps[:, None]
        model = family.condition(x[:0], x[:0])
        covariance = model.posterior(x).distribution.covariance_matrix
        noisy = model.posterior(x, observation_noise=True).variance[:, 0]
        noise = (noisy - model.posterior(x).variance[:, 0]).mean().expand(len(x))
    else:
        usual = family.hypotheses.log_prior.argmax()
        _, covariance, noise = (m[usual] for m in family.moments(family.points))
    return torch.linalg.eigvalsh(covariance / noise.outer(noise).sqrt()).clamp_min(0)


def _single_output(family: object) -> RankedFamily | CurveFamily:
    if isinstance(family, RankedFamily | CurveFamily) and family.outputs == 1:
        return family
    raise InputError("This needs a prior of one output. Fit a prior for each output.")


def _curve_forecast(family: CurveFamily, tasks: Tasks, wanted: Tensor) -> Forecast:
    result = Forecast.empty(tasks, mixtures.COMPONENTS)
    for rows, real in padded_batches(tasks, len(family.mean) * int(tasks.sizes.max())):
        y, Yvar = tasks.y[rows], None if tasks.Yvar is None else tasks.Yvar[rows]
        student = family.sequential(tasks.X[rows], tasks.Y[rows], Yvar)
        weights, means, variances = mixtures.student_mixture(*student)
        residuals = normal_score(student.cdf(y))
        parts = weights, y[..., None] - means, variances, residuals, student.log_prob(y)
        result.fill(rows, real & wanted[rows], Forecast(*parts))
    return result
