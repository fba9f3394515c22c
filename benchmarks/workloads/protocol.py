"""The same calls on LCBench, here and in BoTorch's empirical GP."""

import math
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models.empirical_gps import em_coordinate_ascent, em_empirical_gp, utils
from botorch.optim import optimize_acqf
from gpytorch.likelihoods import GaussianLikelihood
from torch.utils.flop_counter import FlopCounterMode

import botorch_empirical
from benchmarks.datasets import Folder, Task, lcbench_tasks, learning_curves
from benchmarks.workloads import Run, Workload
from benchmarks.workloads.histories import modules

NOISE = 1e-2
PEER_NAME = "BoTorch"
PEER = SimpleNamespace(
    **vars(utils) | vars(em_empirical_gp) | vars(em_coordinate_ascent)
)


def sobol(n: int) -> torch.Tensor:
    drawn = torch.quasirandom.SobolEngine(7, True, 0).draw(n, dtype=torch.float64)
    return drawn.to(torch.get_default_device())


def lcbench(folder: Folder, n: int, among: int) -> list[Task]:
    """Each task, standardised, at n of its first `among` configurations."""
    rng = np.random.default_rng(0)
    return [
        Task(X, (y - y.mean()) / y.std()).rows(np.sort(rng.permutation(among)[:n]))
        for X, y in lcbench_tasks(folder)
    ]


@torch.no_grad()
def pretrain(lib, tasks: list[Task], Z: torch.Tensor | None = None):
    datasets = [lib.ExperimentDataset(*task.tensors()) for task in tasks]
    plain = {"em_convergence_tol": None, "covariance_shrinkage": 0.0}
    return lib.pretrain_em_prior(
        datasets, *modules(tasks[0].X.shape[1]), NOISE, Z, **plain
    )


def em(lib, tasks: list[Task], Z: torch.Tensor | None = None) -> Run:
    def run() -> torch.Tensor:
        prior = pretrain(lib, tasks, Z)
        return torch.cat([prior.mu_inducing, prior.Sigma_inducing.sum(0)]).sort().values

    return run


def em_grid(lib, folder: Folder) -> Run:
    return em(lib, lcbench(folder, 800, 800))


def em_ragged(lib, folder: Folder) -> Run:
    return em(lib, lcbench(folder, 100, 500))


def em_inducing(lib, folder: Folder) -> Run:
    return em(lib, lcbench(folder, 600, 2000), sobol(128))


def em_curves(lib, folder: Folder) -> Run:
    Y, steps = learning_curves(folder), np.linspace(0, 1, 50)[:, None]
    stops = np.random.default_rng(0).integers(5, 51, len(Y))
    pairs = zip((Y - Y.mean()) / Y.std(), stops, strict=True)
    return em(lib, [Task(steps[:n], y[:n]) for y, n in pairs])


def log_ei(lib, folder: Folder) -> LogExpectedImprovement:
    *history, target = lcbench(folder, 400, 400)
    likelihood = GaussianLikelihood().double()
    likelihood.noise = NOISE
    model = lib.EMEmpiricalGaussianProcess.from_pretrained(
        pretrain(lib, history), *target.rows(slice(20)).tensors(), likelihood
    )
    return LogExpectedImprovement(model, best_f=1.0)


def score_candidates(lib, folder: Folder) -> Run:
    return partial(torch.no_grad()(log_ei(lib, folder).forward), sobol(1000)[:, None])


def optimize(lib, folder: Folder) -> Run:
    score, bounds = log_ei(lib, folder), torch.tensor([[0.0] * 7, [1.0] * 7]).double()

    def run() -> None:
        torch.manual_seed(0)
        optimize_acqf(score, bounds, q=1, num_restarts=10, raw_samples=512)

    return run


def coordinate_ascent(lib, folder: Folder) -> Run:
    datasets = [lib.ExperimentDataset(*t.tensors()) for t in lcbench(folder, 150, 2000)]
    return lambda: lib.coordinate_ascent_em(
        datasets, *modules(7), NOISE, inducing_points=sobol(64)
    )


def kl_fit(lib, folder: Folder) -> Run:
    prior = pretrain(lib, lcbench(folder, 400, 400))
    moments = prior.X_inducing, prior.mu_inducing, prior.Sigma_inducing
    return lambda: lib.fit_kernel_to_em_prior(*modules(7), *moments)


def kl(lib, folder: Folder) -> Run:
    X, kernel = sobol(1500), modules(7)[1].requires_grad_(False)
    p, q = kernel(X).to_dense(), kernel(1.2 * X).to_dense()
    return partial(lib.kl_divergence_mvn, X[:, 0], p, X[:, 1], q)


SIZES = {
    em_grid: "27 tasks, 800 shared points",
    em_ragged: "27 tasks, 100 of 500 points",
    em_inducing: "27 tasks of 600, M = 128",
    em_curves: "2000 curves of 5 to 50 steps",
    score_candidates: "1000 candidates, M = 400",
    optimize: "LogEI, M = 400",
    coordinate_ascent: "27 tasks of 150, M = 64",
    kl_fit: "M = 400",
    kl: "1500 dimensions",
}


def workloads(folder: Folder) -> Iterator[Workload]:
    for build, size in SIZES.items():
        ours, theirs = (partial(build, x, folder) for x in (botorch_empirical, PEER))
        exact = build not in (optimize, coordinate_ascent, kl_fit)
        yield Workload(build.__name__, size, ours, PEER_NAME, theirs, same_result=exact)


def em_runs(folder: Folder) -> dict[str, Run]:
    builders = em_grid, em_ragged, em_inducing, em_curves
    return {build.__name__: build(botorch_empirical, folder) for build in builders}


def operations(run: Run) -> float:
    """The operations of the call's matrix products, factorisations and solves."""

    def cubic(factor: float):
        return lambda A, *_, **__: factor * math.prod(A) * A[-1]

    aten = torch.ops.aten
    textbook = {
        aten.linalg_cholesky_ex: cubic(1 / 3),
        aten._linalg_eigh: cubic(14 / 3),  # reduction 4/3, dividing 4/3, and back 2
        aten.addmm_: lambda _, A, B, **__: 2 * math.prod(A) * B[-1],
        aten.baddbmm_: lambda _, A, B, **__: 2 * math.prod(A) * B[-1],
        aten.linalg_solve_triangular: lambda A, B, **_: A[-1] * math.prod(B),
    }
    with FlopCounterMode(display=False, custom_mapping=textbook) as counter:
        run()
    return counter.get_total_flops()
