"""The tools that compare and check priors, beside the plain way to each answer."""

from collections.abc import Iterator
from functools import partial

import torch
from scipy import stats
from torch import Tensor

import botorch_empirical as be
from benchmarks.workloads import Run, Workload, at_sizes, naive
from benchmarks.workloads.estimators import em_prior
from benchmarks.workloads.histories import D, bowls, modules, points, standardised
from benchmarks.workloads.protocol import NOISE
from benchmarks.workloads.workflow import fitted_prior
from botorch_empirical.selection.coding import (
    excess_rate_reduction,
    fisher_criterion,
    l2_criterion,
)
from botorch_empirical.selection.kernels import default_kernels
from botorch_empirical.selection.mkmmd import DEFAULT_GAMMAS, optimal_betas

EPS, SHUFFLES = 0.5, 999


def compare(prior, datasets):
    return be.compare_priors({"a": prior, "b": prior}, datasets)


def condition_at_each_point(prior, datasets):
    return [
        prior.condition(d.X[:i], d.Y[:i]).posterior(d.X[i, None]).variance
        for d in datasets
        for i in range(len(d.X))
    ]


def twice(function):
    return lambda *arguments: (function(*arguments), function(*arguments))


def log_likelihood(prior, datasets):
    return naive.log_likelihood(prior, datasets, prior.likelihood_noise)


def kolmogorov_smirnov(prior, datasets):
    residuals = []
    for data in datasets:
        normal = naive.marginal(prior, data.X, prior.likelihood_noise)
        errors = data.Y - normal.mean[:, None]
        residuals += torch.linalg.solve_triangular(
            normal.scale_tril, errors, upper=False
        )
    return stats.kstest(torch.cat(residuals), "norm")


def plain_paths(prior, datasets):
    posterior = prior.condition().posterior(datasets[0].X, observation_noise=True)
    draws = posterior.rsample(torch.Size([500]))[..., 0]
    return plain_test(torch.stack([data.Y[:, 0] for data in datasets]), draws)


def plain_select(datasets):
    for kernel in default_kernels(D).values():
        naive.fit_pooled(
            standardised(datasets, be), modules()[0], kernel.double(), NOISE
        )


def groups(datasets):
    return be.compare_groups(datasets, torch.arange(len(datasets)) % 2)


def plain_groups(datasets):
    Z = torch.stack([data.Y[:, 0] for data in datasets])
    return [plain_reduction(Z, torch.randperm(len(Z)) % 2) for _ in range(SHUFFLES)]


def plain_size(prior, datasets):
    return torch.linalg.eigvalsh(prior.Sigma_inducing / prior.likelihood_noise).log1p()


def plain_h(X: Tensor, Y: Tensor) -> Iterator[Tensor]:
    xx, yy, xy = (torch.cdist(*pair).square() for pair in ((X, X), (Y, Y), (X, Y)))
    for gamma in xy.median() * torch.tensor(DEFAULT_GAMMAS):
        cross = (-xy / gamma).exp()
        yield (-xx / gamma).exp() + (-yy / gamma).exp() - cross - cross.T


def plain_loss(X: Tensor, Y: Tensor):
    return sum(h.mean() for h in plain_h(X, Y))


def plain_betas(X: Tensor, Y: Tensor):
    h = torch.stack([h.flatten() for h in plain_h(X, Y)])
    return optimal_betas(h.mean(-1), h.cov(), 1e-5, True)


def plain_test(X: Tensor, Y: Tensor):
    """A permutation test under one kernel, on half of the rows as in `mmd_test`."""
    X, Y = X[::2], Y[::2]
    distances = torch.cdist(*[torch.cat([X, Y])] * 2).square()
    K = (-distances / distances.median()).exp()
    signs = torch.cat([X.new_ones(len(X)) / len(X), -Y.new_ones(len(Y)) / len(Y)])
    shuffled = (signs[torch.randperm(len(signs))] for _ in range(SHUFFLES))
    return [s @ K @ s for s in shuffled]


def plain_rate(Z: Tensor, eps: float = EPS):
    m, d = Z.shape
    return torch.logdet(torch.eye(d) + d / (m * eps**2) * Z.T @ Z) / 2


def plain_reduction(Z: Tensor, labels: Tensor):
    parts = (Z[labels == label] for label in labels.unique())
    return plain_rate(Z) - sum(len(part) / len(Z) * plain_rate(part) for part in parts)


def plain_excess(Z: Tensor, labels: Tensor):
    return [plain_reduction(Z, labels[torch.randperm(len(Z))]) for _ in range(21)]


def with_fitted(function, tasks: int, rows: int, shared: bool = False) -> Run:
    datasets = bowls(tasks, rows, shared=shared)
    return partial(torch.no_grad()(function), fitted_prior(), datasets)


def with_em(function, tasks: int, rows: int) -> Run:
    return partial(torch.no_grad()(function), em_prior(10, rows), bowls(tasks, rows))


def on_tasks(function, tasks: int, rows: int, shared: bool = False) -> Run:
    return partial(function, bowls(tasks, rows, shared=shared))


def on_samples(function, n: int, d: int) -> Run:
    return partial(function, *points(2, n, d=d))


def on_classes(function, n: int, d: int) -> Run:
    return partial(function, points(n, d=d), torch.arange(n) % 4)


def workloads() -> Iterator[Workload]:
    def rows(name, inputs, ours, baseline="", theirs=None, **options):
        """Two functions on the same inputs, at the current label and sizes."""
        ours, theirs = partial(inputs, ours), theirs and partial(inputs, theirs)
        return at_sizes(name, label, sizes, ours, baseline, theirs, **options)

    label, sizes = "{} tasks of {}", [(10, 20), (25, 100)]
    plain = "a pooled fit of each kernel alone", plain_select
    yield from rows(
        "select_kernel", on_tasks, be.select_kernel, *plain, first_only=True
    )

    sizes, each = [(10, 20), (40, 100)], "conditioning at each point"
    plain = each, twice(condition_at_each_point)
    yield from rows("compare_priors", with_fitted, compare, *plain, first_only=True)
    plain = "log-likelihood alone", twice(log_likelihood)
    yield from rows("compare_priors, EM priors", with_em, compare, *plain)
    plain = each, condition_at_each_point
    yield from rows("check_prior", with_fitted, be.check_prior, *plain, first_only=True)
    plain = "Kolmogorov-Smirnov test", kolmogorov_smirnov
    yield from rows("check_prior, EM prior", with_em, be.check_prior, *plain)
    one_kernel, on_grid = "one kernel, shuffles in a loop", {"shared": True}
    inputs = partial(with_fitted, **on_grid)
    yield from rows("check_paths", inputs, be.check_paths, one_kernel, plain_paths)
    plain = "one distortion, shuffles in a loop", plain_groups
    yield from rows("compare_groups", partial(on_tasks, **on_grid), groups, *plain)
    plain = "eigenvalues alone", plain_size
    yield from rows("prior_size", with_em, lambda p, _: be.prior_size(p), *plain)

    label, sizes = "{:,} rows of {}", [(100, 10), (2000, 256)]
    loss, rate = be.MkMmdLoss(), partial(be.coding_rate, eps=EPS)
    yield from rows("MkMmdLoss", on_samples, loss, "naive", plain_loss)
    name, plain = "MkMmdLoss.optimize_betas", ("naive", plain_betas)
    yield from rows(name, on_samples, loss.optimize_betas, *plain, first_only=True)
    yield from rows("mmd_test", on_samples, be.mmd_test, one_kernel, plain_test)
    ours, theirs = lambda Z, _: rate(Z), lambda Z, _: plain_rate(Z)
    yield from rows("coding_rate", on_classes, ours, "naive", theirs)
    for function, theirs in (
        (be.coding_rate_reduction, plain_reduction),
        (excess_rate_reduction, plain_excess),
    ):
        ours = partial(function, eps=EPS)
        yield from rows(function.__name__, on_classes, ours, "naive", theirs)
    for function in fisher_criterion, l2_criterion:
        yield from rows(function.__name__, on_classes, function)
