"""Public task families, from a folder or from a checked download.

| Data | Credit | Licence |
|---|---|---|
| LCBench | Zimmer, Lindauer and Hutter 2021, as packed in LCBenchLite | Apache-2.0 |
| DeepAR | Salinas, Shen and Perrone 2020 | Apache-2.0 |
| Reactions | Ahneman et al. 2018, as packed in BayBE | Apache-2.0 |
| S&P 500, and CO2 from NOAA GML | as packed in BoTorch's tutorials | CC0 |
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pooch
import torch

from botorch_empirical import ExperimentDataset

type Folder = Path | str | None

GITHUB = "https://raw.githubusercontent.com"
LCBENCH = "ltiao/LCBenchLite/42ea3c2f1138920d62a089fefd793490a801233e"
BOTORCH = "meta-pytorch/botorch/eea35f51a9d948ae0949144f4ae7814acbec1001/tutorials/data"
SOURCES = {
    "DeepAR.csv.zip": "geoalgo/A-Quantile-based-Approach-for-Hyperparameter-Transfer-"
    "Learning/31cdb2ff29576201c365e77cb1d04d94f83bfe1a/src/blackbox/"
    "offline_evaluations/DeepAR.csv.zip",
    "aryl_halide.csv": "emdgroup/baybe/02177ac04c2c981d516ef23ca881a77fe628adcf/"
    "benchmarks/data/aryl_halide/data.csv",
    "sap500.csv": f"{BOTORCH}/sap500.csv",
    "co2_daily_mlo.csv": f"{BOTORCH}/co2_daily_mlo.csv",
}
CHECKSUMS = {
    name: digest
    for digest, name in map(
        str.split, Path(__file__).with_name("checksums.txt").read_text().splitlines()
    )
}
LCBENCH_INPUTS = [
    "batch_size", "max_dropout", "max_units", "num_layers",
    "learning_rate", "momentum", "weight_decay",
]  # fmt: skip


class Task(NamedTuple):
    """`n x d` inputs in the unit cube, and `n` outcomes to maximise."""

    X: np.ndarray
    y: np.ndarray

    def rows(self, index: np.ndarray | list[int] | slice) -> Task:
        return Task(self.X[index], self.y[index])

    def sample(self, n: int, rng: np.random.Generator) -> Task:
        return self.rows(rng.permutation(len(self.y))[:n])

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(self.X), torch.tensor(self.y[:, None])

    def dataset(self) -> ExperimentDataset:
        return ExperimentDataset(*self.tensors())


def locate(name: str, folder: Folder = None) -> Path:
    """A data file in the folder, or else in the download cache."""
    if folder is not None:
        return Path(folder, name)
    source = SOURCES.get(name) or name.replace("LCBenchLite", LCBENCH)
    cached = pooch.os_cache("botorch_empirical")
    return Path(pooch.retrieve(f"{GITHUB}/{source}", CHECKSUMS[name], path=cached))


@cache
def lcbench_tasks(
    folder: Folder = None, metric: str = "final_val_accuracy"
) -> list[Task]:
    """27 data sets, each with the same 2000 configurations of a network."""
    tasks = []
    for name in sorted(CHECKSUMS, key=Path):
        if name.endswith("results.parquet.gzip"):
            config = pd.read_parquet(locate(name.replace("results", "config"), folder))
            X = config[LCBENCH_INPUTS].to_numpy(float, copy=True)
            X[:, [0, 2, 4]] = np.log(X[:, [0, 2, 4]])
            y = pd.read_parquet(locate(name, folder))[metric].to_numpy(float)
            tasks.append(Task(_unit_cube(X), y))
    return tasks


@cache
def deepar_tasks(folder: Folder = None, loss: str = "metric_CRPS") -> list[Task]:
    """11 forecasting problems, with about 230 configurations each."""
    table = pd.read_csv(locate("DeepAR.csv.zip", folder))
    return _grouped(table.filter(like="hp_"), -table[loss], table["task"])


@cache
def reaction_tasks(folder: Folder = None) -> list[Task]:
    """The yields of 15 substrates, over one-hot reaction conditions."""
    factors = ["base", "ligand", "additive"]
    table = pd.read_csv(locate("aryl_halide.csv", folder))
    table = table.dropna(subset=["aryl_halide", *factors])
    return _grouped(
        pd.get_dummies(table[factors]), table["yield"], table["aryl_halide"]
    )


@cache
def learning_curves(
    folder: Folder = None, metric: str = "Train/val_accuracy"
) -> np.ndarray:
    """2000 curves of 50 epochs."""
    name = "LCBenchLite/blood-transfusion-service-center/metrics.parquet.gzip"
    table = pd.read_parquet(locate(name, folder))
    return table[metric].unstack("epoch").to_numpy(float)[:, 1:-1]


def _unit_cube(X: np.ndarray) -> np.ndarray:
    return (X - X.min(0)) / (X.max(0) - X.min(0))


def _grouped(inputs: pd.DataFrame, y: pd.Series, task: pd.Series) -> list[Task]:
    whole = Task(_unit_cube(inputs.to_numpy(float)), y.to_numpy(float))
    return [whole.rows((task == name).to_numpy()) for name in sorted(task.unique())]
