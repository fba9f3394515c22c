"""What `fit_prior` returns."""

from dataclasses import dataclass

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.transforms.input import AffineInputTransform
from torch import Tensor

from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.data.datasets import Tasks
from botorch_empirical.data.space import SearchSpace
from botorch_empirical.errors import InputError
from botorch_empirical.ranked.calibration import HeldOut
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.selection.sequential import Forecasts
from botorch_empirical.storage import Storable, copy_to, storable
from botorch_empirical.workflow import forecast
from botorch_empirical.workflow.acquisition import build_acquisition
from botorch_empirical.workflow.failures import FailureMap
from botorch_empirical.workflow.outputs import SeparateOutputs

type Family = RankedFamily | CurveFamily | SeparateOutputs


@storable
@dataclass(frozen=True, eq=False, repr=False)
class EmpiricalPrior(Storable):
    """What past tasks say about the next one. Printing it tells what was learned.

    Attributes:
        family: The distribution of tasks, on the unit cube.
        extent: The `2 x d` corners of that cube, in the user's units.
        bounds: The `2 x d` box that `suggest` searches by default.
        maximize: Whether higher outcomes are better.
        tasks: How many tasks the history had.
        observations: How many rows they had in all.
        space: The named parameters, if the history came from a table.
        outcome: The name or names of its outcome columns.
        failures: Where its runs failed, if that was not by chance.
    """

    family: Family
    extent: Tensor
    bounds: Tensor
    maximize: bool
    tasks: int
    observations: int
    space: SearchSpace | None = None
    outcome: str | tuple[str, ...] = "outcome"
    failures: FailureMap | None = None

    def __repr__(self) -> str:
        inputs = (
            self.space.names if self.space else [f"{self.bounds.shape[1]} input(s)"]
        )
        goal = (
            self.outcome if isinstance(self.outcome, str) else ", ".join(self.outcome)
        )
        lines = [
            f"EmpiricalPrior from {self.tasks:,} task(s), {self.observations:,} rows",
            f"{'maximises' if self.maximize else 'minimises'} {goal} "
            f"over {', '.join(inputs)}",
            *self.family.describe(),
        ]
        if self.failures is not None:
            lines.append("suggestions by name avoid a region where past runs failed")
        return "\n  ".join(lines)

    @property
    def held_out(self) -> HeldOut | None:
        """How the history did on held-out tasks; None for curves or several outputs."""
        return self.family.held_out if isinstance(self.family, RankedFamily) else None

    def to(self, device: torch.device | str) -> EmpiricalPrior:
        """This prior if it is on that device, and otherwise a copy that is."""
        if self.bounds.to(device=device) is self.bounds:
            return self
        return copy_to(self, device)

    def to_unit_cube(self) -> AffineInputTransform:
        """A new transform from the user's inputs to those of `family`."""
        low, high = self.extent
        return AffineInputTransform(len(low), high - low, low.clone())

    @torch.inference_mode(False)  # its tensors would stay in the caches
    def condition(
        self,
        train_X: Tensor | None = None,
        train_Y: Tensor | None = None,
        train_Yvar: Tensor | None = None,
    ) -> GPyTorchModel:
        """A BoTorch model of the new task in the user's units. It needs no fitting.

        The model is float64, and takes float32 too. It is on the device of `train_X`.

        Args:
            train_X: `batch x n x d` inputs. There may be none.
            train_Y: `batch x n x m` outcomes. For curves and for several outputs,
                NaN marks a missing one.
            train_Yvar: Their noise variances, if known.
        """
        d = self.bounds.shape[1]
        if train_X is None and train_Y is None:
            train_X = self.bounds.new_empty(0, d)
            train_Y = self.bounds.new_empty(0, self.family.outputs)
        if not (isinstance(train_X, Tensor) and isinstance(train_Y, Tensor)):
            raise InputError("train_X and train_Y must both be tensors.")
        if train_X.shape[-1:] != (d,):
            raise InputError(
                f"train_X must be n x {d}, but its shape is {tuple(train_X.shape)}."
            )
        prior, data = self.to(train_X.device), (train_X.clone(), train_Y.clone())
        return prior.family.condition(*data, train_Yvar, prior.to_unit_cube())

    @torch.inference_mode(False)
    def acquisition(
        self,
        train_X: Tensor | None = None,
        train_Y: Tensor | None = None,
        pending: Tensor | None = None,
        train_Yvar: Tensor | None = None,
    ) -> AcquisitionFunction:
        """The function of `b x 1 x d` inputs that `suggest` maximises.

        Args:
            pending: `p x d` inputs whose outcomes are still to come.
        """
        model = self.condition(train_X, train_Y, train_Yvar)
        X = self.bounds[:0] if train_X is None else train_X.double()
        with torch.no_grad():
            return build_acquisition(model, X, self.maximize, pending)

    def forecasts(self, tasks: Tasks) -> Forecasts:
        """Each row's prediction from the earlier rows of its task, for scoring."""
        prior = self.to(tasks.X.device)
        return forecast.forecasts(prior.family, prior.to_unit_cube(), tasks)

    def draws(self, X: Tensor, count: int, seed: int = 0) -> Tensor:
        """`count x n` noisy outcomes of new tasks at `n x d` inputs."""
        prior = self.to(X.device)
        return forecast.draws(
            prior.family, prior.to_unit_cube(), X.double(), count, seed
        )

    def spectrum(self) -> Tensor:
        """The eigenvalues of the covariance at the reference points, over the noise."""
        return forecast.spectrum(self.family)


def check_fitted(prior: object) -> None:
    if not isinstance(prior, EmpiricalPrior):
        raise InputError(
            f"prior must come from fit_prior, but it is a {type(prior).__name__}."
        )
