"""Do MCR², Fisher's criterion and L2 follow a linear classifier's accuracy?

    python -m benchmarks.coding_rate [--plot docs/images/coding_rate.png]

Each case draws Gaussian classes and scales the rows to unit norm.
"""

import argparse
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch
from sklearn.linear_model import RidgeClassifier

from benchmarks.tables import print_header, print_row
from botorch_empirical.selection.coding import (
    coding_rate_reduction,
    excess_rate_reduction,
    fisher_criterion,
    l2_criterion,
)

ROWS = 256
TEST_ROWS = 1024
EPS = 0.5
REPEATS = 3
BASE = {"separation": 3.0, "corruption": 0.0, "classes": 4, "dimensions": 32}
DIMENSIONS = [8, 16, 32, 64, 128, 256, 512]
SWEEPS = {
    "separation": [0, 0.5, 1, 1.5, 2, 3, 4, 5],
    "corruption": [0, 0.1, 0.2, 0.4, 0.6, 0.8, 1],
    "classes": [2, 3, 4, 8, 16, 32],
    "dimensions": DIMENSIONS,
}
CRITERIA = ["raw MCR²", "excess MCR²", "−Fisher", "−L2"]  # higher is better separated


def measure(
    separation: float, corruption: float, classes: int, dimensions: int
) -> dict[str, float]:
    """The criteria of one sample, and the accuracy of a classifier trained on it."""
    n = ROWS + TEST_ROWS
    labels = torch.arange(n) % classes
    centres = torch.nn.functional.normalize(torch.randn(classes, dimensions), dim=-1)
    Z = separation * centres[labels] + torch.randn(n, dimensions)
    Z = torch.nn.functional.normalize(Z.double(), dim=-1)
    labels = labels.where(torch.rand(n) >= corruption, torch.randint(classes, (n,)))
    (Z, test_Z), (labels, test_labels) = (
        t.split([ROWS, TEST_ROWS]) for t in (Z, labels)
    )
    values = (
        coding_rate_reduction(Z, labels, EPS),
        excess_rate_reduction(Z, labels, EPS),
        -fisher_criterion(Z, labels),
        -l2_criterion(Z, labels),
    )
    classifier = RidgeClassifier().fit(Z.numpy(), labels.numpy())
    accuracy = classifier.score(test_Z.numpy(), test_labels.numpy())
    return dict(zip(CRITERIA, map(float, values), strict=True), accuracy=accuracy)


def run(cases: list[dict]) -> pd.DataFrame:
    """One row for each change to the base case, averaged over the repeats."""
    rows = []
    for case in cases:
        repeats = pd.DataFrame([measure(**BASE | case) for _ in range(REPEATS)])
        rows.append(BASE | case | repeats.mean().to_dict())
    return pd.DataFrame(rows)


def plot(sweeps: dict[str, pd.DataFrame], crossed: pd.DataFrame, path: Path) -> None:
    figure, (top, bottom) = plt.subplots(2, 4, figsize=(13, 6), layout="constrained")
    for name, above, below in zip(CRITERIA, top, bottom, strict=True):
        for sweep, table in sweeps.items():
            above.plot(table["accuracy"], table[name], "o-", label=sweep, markersize=4)
        above.set(title=name, xlabel="accuracy of a linear classifier")
        for separation, table in crossed.groupby("separation"):
            shade = plt.cm.viridis(separation / 6)
            label = f"separation {separation:g}"
            below.plot(table["dimensions"], table[name], ".-", color=shade, label=label)
        below.set(xscale="log", xlabel="dimensions")
        below.set_xticks(DIMENSIONS, map(str, DIMENSIONS))
        below.minorticks_off()
    top[0].legend(title="what varies")
    bottom[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="where to save the figure")
    args = parser.parse_args()
    torch.manual_seed(0)
    sweeps = {name: run([{name: v} for v in values]) for name, values in SWEEPS.items()}
    crossed = run(
        [{"separation": s, "dimensions": d} for s in (0, 1.5, 3, 5) for d in DIMENSIONS]
    )
    print("Rank correlation with accuracy")
    print_header("What varies", *CRITERIA)
    for name, table in (sweeps | {"separation and dimensions": crossed}).items():
        scores = table[CRITERIA].corrwith(table["accuracy"], method="spearman")
        print_row(name, *(f"{score:.2f}" for score in scores))
    cases = product(["Raw", "Excess"], ["classes alike", "classes apart"])
    print_header("Dimensions", *map(", ".join, cases))
    for d, table in crossed[crossed["separation"].isin([0, 3])].groupby("dimensions"):
        values = table[CRITERIA[:2]].to_numpy().T.flatten()
        print_row(d, *(f"{value:.2f}" for value in values))
    if args.plot:
        plot(sweeps, crossed, args.plot)


if __name__ == "__main__":
    main()
