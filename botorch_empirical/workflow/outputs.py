"""Several outputs, each with a prior of its own."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from botorch.models import ModelListGP
from botorch.models.transforms.input import InputTransform
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.errors import InputError
from botorch_empirical.models.checks import check_observations
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.ranked.model import WarpedGP
from botorch_empirical.storage import storable


def one_output(tasks: Tasks, output: int) -> Tasks:
    """The rows in which this output was observed, without the other outputs."""
    own = tasks.output(output)
    if own.y.isnan().all():
        raise InputError(f"Column {output} of Y is NaN in every task.")
    return own.rows(~own.y.isnan())


class OutputList(ModelListGP):
    """A `ModelListGP` whose new observations go through its models' transforms."""

    def condition_on_observations(  # type: ignore[override]
        self, X: list[Tensor], Y: Tensor, **kwargs: Any
    ) -> OutputList:
        noise, models = kwargs.get("noise"), []
        for j, (model, x) in enumerate(zip(self.models, X, strict=True)):
            assert isinstance(model, WarpedGP)
            known = None if noise is None else noise[..., j, None]
            models.append(model.condition_on_observations(x, Y[..., j, None], known))
        return OutputList(*models)


@storable
@dataclass(frozen=True, eq=False)
class SeparateOutputs:
    """One family for each column of Y."""

    families: tuple[RankedFamily, ...]

    @property
    def outputs(self) -> int:
        return len(self.families)

    def describe(self) -> list[str]:
        return [
            f"output {j}: {line}"
            for j, family in enumerate(self.families)
            for line in family.describe()
        ]

    def condition(
        self, X: Tensor, Y: Tensor, Yvar: Tensor | None, input_transform: InputTransform
    ) -> ModelListGP:
        """A model for each output. NaN marks a missing one, unless there is a batch."""
        check_observations(X, Y, Yvar, self.outputs, missing=X.ndim == 2)
        models = []
        for j, family in enumerate(self.families):
            seen = ~Y[:, j].isnan() if X.ndim == 2 else slice(None)
            variance = None if Yvar is None else Yvar[seen][..., j, None]
            data = X[seen], Y[seen][..., j, None], variance
            models.append(family.condition(*data, deepcopy(input_transform)))
        return OutputList(*models)
