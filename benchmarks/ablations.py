"""The default workflow with one part changed at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from gpytorch.means import ZeroMean
from torch import Tensor

from botorch_empirical import coordinate_ascent_em, fit_kernel_to_em_prior
from botorch_empirical.data.datasets import Tasks
from botorch_empirical.ranked import calibration, family, fit, kernel, model, validation
from botorch_empirical.ranked.hypotheses import Hypotheses, hypotheses
from botorch_empirical.ranked.modes import Estimate, ModeFinder
from botorch_empirical.ranked.pooling import Pooled, across_tasks, within_tasks


def _uncalibrated(subsets: object, pooled: kernel.Materns, noise: Tensor) -> object:
    return calibration.Calibration.cautious(pooled, noise)


def _even_noise(*arguments: object) -> calibration.Calibration:
    result = calibration.calibrate(*arguments)
    result.noise[1:] = 0
    return result


def _one_hypothesis(*arguments: object) -> tuple:
    kernels, table = hypotheses(*arguments)
    usual = table.log_prior.argmax(keepdim=True)
    return kernels, Hypotheses(*(column[usual] for column in table))


def _plain_kernel(self: kernel.Materns, x: Tensor) -> Tensor:
    along_axes = x.unsqueeze(-3) / self.log_lengthscale.exp()[:, None]
    return torch.nn.functional.pad(along_axes, (0, kernel.DIRECTIONS))


def _by_kl(finder: ModeFinder, start: kernel.Materns) -> None:
    moments = finder.advance(Estimate(), 3, finder.scores.sizes > 0).moments
    fit_kernel_to_em_prior(ZeroMean(), start, finder.layout.Z, *moments)


def _by_ascent(finder: ModeFinder, start: kernel.Materns) -> None:
    coordinate_ascent_em(
        finder.scores,
        ZeroMean(),
        start,
        finder.pooled.noise,
        num_em_iterations=3,
        inducing_points=finder.layout.Z[:: len(finder.layout.Z) // 64],
        mll_max_iter=15,
        covariance_shrinkage=0.2,
    )


def _refitted(refit: Callable) -> AbstractContextManager:
    """The kernel from within tasks, fitted further by another estimator."""

    def replacement(scores: Tasks, generator: torch.Generator) -> Pooled:
        pooled = within_tasks(scores, generator)
        start = kernel.Materns.trainable(scores.X, generator)
        start.load_state_dict(pooled.kernel.state_dict(), strict=False)
        refit(ModeFinder(scores, pooled), start)
        return pooled._replace(kernel=kernel.Materns(*start.parameters()))

    return patch.object(fit, "within_tasks", replacement)


ABLATIONS = {
    "nothing changed": nullcontext,
    "no calibration": partial(patch.object, validation, "calibrate", _uncalibrated),
    "even noise": partial(patch.object, validation, "calibrate", _even_noise),
    "plain ARD kernel": partial(patch.object, kernel.Materns, "embed", _plain_kernel),
    "within tasks only": partial(
        patch.object, validation, "across_tasks", within_tasks
    ),
    "across tasks only": partial(patch.object, fit, "within_tasks", across_tasks),
    "kernel refitted by KL": partial(_refitted, _by_kl),
    "kernel refitted by ascent": partial(_refitted, _by_ascent),
    "always 9 EM steps": partial(patch.object, validation, "EM_STEPS", (8,)),
    "one hypothesis": partial(patch.object, fit, "hypotheses", _one_hypothesis),
    "no fine kernel": partial(
        patch, "botorch_empirical.ranked.hypotheses.FINE_SHARE", 0
    ),
    "no widening": partial(patch.multiple, family, TEMPER=1.0, DOUBT=0.0),
    "plain LogEI": partial(patch.multiple, model, MARGIN=0.0, ROUGH_SHARE=0.0),
}
