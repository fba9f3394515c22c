"""Sample paths of a curve model: joint draws at many steps, joined by lines."""

from typing import Any

import torch
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.paths import GeneralizedLinearPath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Size, Tensor

from botorch_empirical.curves.grid import Grid, GridBasis
from botorch_empirical.curves.model import CurveGP


class _Interpolation(FeatureMap):
    def __init__(self, steps: Tensor) -> None:
        super().__init__()
        self.basis = GridBasis(Grid(steps, torch.zeros_like(steps, dtype=torch.long)))
        self.num_outputs, self.batch_shape = len(steps), Size()

    def forward(self, x: Tensor) -> Tensor:
        return self.basis(x)


@DrawMatheronPaths.register(CurveGP)
@torch.no_grad()
def _draw_paths(model: CurveGP, sample_shape: Size, **_: Any) -> GeneralizedLinearPath:
    knots = model.eval().covar_module.basis.steps.unique()
    # The unit interval and as much again on either side; further out, paths are level.
    even = torch.linspace(-1, 2, 49, dtype=knots.dtype, device=knots.device)
    observed = model.train_inputs[0].flatten()
    steps = torch.cat([knots, (knots[1:] + knots[:-1]) / 2, even, observed]).unique()
    draws = model._posterior(steps[:, None], False, steps.dtype).rsample(sample_shape)
    return GeneralizedLinearPath(
        _Interpolation(steps),
        draws.squeeze(-1) if model.num_outputs == 1 else draws.mT,
        input_transform=getattr(model, "input_transform", None),
    )
