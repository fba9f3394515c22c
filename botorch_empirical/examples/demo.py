"""Tuning with and without a prior, on the example history."""

import warnings
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor
from tqdm import tqdm

from botorch_empirical.data.datasets import ExperimentDataset
from botorch_empirical.data.history import read_history
from botorch_empirical.examples import MLP_TUNING
from botorch_empirical.workflow.fit import fit_prior
from botorch_empirical.workflow.suggest import suggest

PARAMETERS = ["learning_rate", "momentum", "alpha", "units", "activation"]
RANDOM_STARTS = 5
BUDGETS = (1, 3, 5, 10, 15)


def run_demo() -> str:
    """Hold out each data set in turn, with every task that derives from it."""
    history = read_history(MLP_TUNING, minimize="log_loss", parameters=PARAMETERS)
    sources = [name for name in history.tasks if "_" not in name]
    rows: dict[tuple[str, str], dict[int | str, float]] = {}
    for name in tqdm(sources, "Held-out tasks", leave=False, disable=None):
        related = [task for task in history.tasks if task.startswith(name)]
        prior = fit_prior(history.without(*related), progress=False)
        task = history[name]
        methods = {
            "with the prior": partial(suggest, prior),
            "SingleTaskGP + LogEI": partial(_suggest_afresh, history.space.bounds),
        }
        for method, choose in methods.items():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                best = _best_so_far(choose, task)
            rows[name, method] = {n: best[n - 1].item() for n in BUDGETS}
            rows[name, method]["all"] = task.Y.min().item()
    table = pd.DataFrame(rows).T.rename_axis(columns="runs")
    table = pd.concat(
        [table, pd.concat({"mean": table.groupby(level=1, sort=False).mean()})]
    )
    return (
        "Tuning a small neural network, with 150 recorded runs to choose from in\n"
        "each task. Each prior has seen only the other data sets.\n"
        "The lowest log loss found:\n\n" + table.to_string(float_format="{:.3f}".format)
    )


def _best_so_far(choose: Callable[..., Tensor], task: ExperimentDataset) -> Tensor:
    tried: list[int] = []
    for _ in range(max(BUDGETS)):
        left = task.X[[i for i in range(len(task.X)) if i not in tried]]
        x = choose(task.X[tried], task.Y[tried], candidates=left)
        tried.append(int(torch.cdist(x, task.X).argmin()))
    return task.Y[tried, 0].cummin(0).values


def _suggest_afresh(bounds: Tensor, X: Tensor, Y: Tensor, candidates: Tensor) -> Tensor:
    """BoTorch's defaults, without any history."""
    if len(X) < RANDOM_STARTS:
        return candidates[torch.randint(len(candidates), (1,))]
    model = SingleTaskGP(X, Y, input_transform=Normalize(X.shape[1], bounds=bounds))
    with warnings.catch_warnings(action="ignore"):
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        value = LogExpectedImprovement(model, Y.min(), maximize=False)(
            candidates[:, None]
        )
    return candidates[value.argmax(), None]
