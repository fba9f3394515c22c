"""Made-up histories of any size."""

import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch import Tensor

from botorch_empirical import ExperimentDataset

D = 6


def modules(d: int = D) -> tuple[ConstantMean, ScaleKernel]:
    kernel = ScaleKernel(MaternKernel(ard_num_dims=d)).double()
    kernel.base_kernel.lengthscale = 0.5
    return ConstantMean().double(), kernel


def points(*shape: int, d: int = D) -> Tensor:
    return torch.rand(*shape, d, dtype=torch.float64)


def bowls(
    tasks: int, rows: int, d: int = D, shared: bool = False
) -> list[ExperimentDataset]:
    """Noisy bowls with a ripple, whose peaks lie near each other."""
    X = points(rows, d=d).expand(tasks, -1, -1) if shared else points(tasks, rows, d=d)
    offset = X - 0.3 - 0.3 * points(tasks, 1, d=d)
    Y = 0.2 * (9 * offset[..., :1]).cos() - offset.square() @ (
        4 / torch.arange(1.0, d + 1).double()[:, None]
    )
    Y = 70 + 10 * (Y + points(tasks, 1, d=1)) + 0.3 * torch.randn_like(Y)
    return list(map(ExperimentDataset, X, Y, strict=True))


def standardised(history: list[ExperimentDataset], lib) -> list:
    """The datasets of another library, on the unit scale that it expects."""
    deviation, mean = torch.std_mean(torch.cat([data.Y for data in history]))
    return [lib.ExperimentDataset(d.X, (d.Y - mean) / deviation) for d in history]


def curve_values(count: int, steps: int) -> Tensor:
    """`count x steps x 1` saturating learning curves."""
    top, gap, rate = points(3, count, 1, d=1)
    Y = (
        70
        + 20 * top
        - (10 + 30 * gap) * (-(2 + 9 * rate) * epochs(steps) / steps).exp()
    )
    return Y.add_(torch.randn_like(Y), alpha=0.4)


def epochs(steps: int) -> Tensor:
    return torch.arange(1.0, steps + 1, dtype=torch.float64)[:, None]


def curves(count: int, steps: int, stopped: bool = True) -> list[ExperimentDataset]:
    stops = torch.randint(3 if stopped else steps, steps + 1, (count,)).tolist()
    prefixes = [epochs(n) for n in range(steps + 1)]
    pairs = zip(curve_values(count, steps), stops, strict=True)
    return [ExperimentDataset(prefixes[n], Y[:n]) for Y, n in pairs]


def table(tasks: int, rows: int) -> pd.DataFrame:
    """`bowls` with the columns task, x0, x1, ... and score."""
    values = torch.cat([torch.cat([data.X, data.Y], 1) for data in bowls(tasks, rows)])
    runs = pd.DataFrame(
        values.cpu().numpy(), columns=[*(f"x{j}" for j in range(D)), "score"]
    )
    return runs.assign(task="task " + (runs.index // rows).astype(str))
