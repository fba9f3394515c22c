"""The default workflow with one part changed at a time."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from botorch_empirical.ranked import calibration, family, fit, kernel, model


def _uncalibrated(subsets: object, pooled: kernel.Materns, noise: Tensor) -> object:
    return calibration.Calibration.cautious(pooled, noise)


def _even_noise(*arguments: object) -> calibration.Calibration:
    result = calibration.calibrate(*arguments)
    result.noise[1:] = 0
    return result


def _one_hypothesis(*arguments: object) -> tuple:
    kernels, table = family.hypotheses(*arguments)
    usual = table.log_prior.argmax(keepdim=True)
    return kernels, family.Hypotheses(*(column[usual] for column in table))


def _plain_kernel(self: kernel.Materns, x: Tensor) -> Tensor:
    along_axes = x.unsqueeze(-3) / self.log_lengthscale.exp()[:, None]
    return torch.nn.functional.pad(along_axes, (0, kernel.DIRECTIONS))


ABLATIONS = {
    "nothing changed": nullcontext,
    "no calibration": partial(patch.object, fit, "calibrate", _uncalibrated),
    "even noise": partial(patch.object, fit, "calibrate", _even_noise),
    "plain ARD kernel": partial(patch.object, kernel.Materns, "embed", _plain_kernel),
    "always 9 EM steps": partial(patch.object, fit, "EM_STEPS", (8,)),
    "one hypothesis": partial(patch.object, fit, "hypotheses", _one_hypothesis),
    "no widening": partial(patch.multiple, family, TEMPER=1.0, DOUBT=0.0),
    "plain LogEI": partial(patch.multiple, model, MARGIN=0.0, ROUGH_SHARE=0.0),
}
