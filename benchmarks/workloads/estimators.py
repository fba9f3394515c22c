"""The estimators under their defaults, and the model of an EM prior."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskGP

import botorch_empirical as be
from benchmarks.workloads import Run, Workload, at_sizes
from benchmarks.workloads.histories import bowls, curves, modules, points

TASKS = "{:,} tasks of {:,}"


def em_prior(tasks: int, rows: int) -> be.EMPriorContainer:
    history = bowls(tasks, rows)
    mean, kernel, noise, _ = be.fit_pooled(history, *modules())
    return be.pretrain_em_prior(
        history, mean, kernel, noise, points(rows), covariance_shrinkage=0.1
    )


def on_bowls(estimator, shared: bool = False):
    def build(tasks: int, rows: int) -> Run:
        history = bowls(tasks, rows, shared=shared)
        return lambda: estimator(history, *modules())

    return build


def on_curves(count: int, steps: int) -> Run:
    return partial(be.pretrain_em_prior, curves(count, steps), *modules(1))


def kl_mll(tasks: int, rows: int) -> Run:
    prior, (new,) = em_prior(tasks, rows), bowls(1, 5)
    moments = prior.X_inducing, prior.mu_inducing, prior.Sigma_inducing

    def run() -> None:
        mean, kernel = modules()
        model = SingleTaskGP(new.X, new.Y, mean_module=mean, covar_module=kernel)
        fit_gpytorch_mll(be.KLPriorFitMLL(model.likelihood, model, *moments))

    return run


def em_mll(tasks: int, rows: int) -> Run:
    prior, (new,) = em_prior(tasks, rows), bowls(1, 5)
    model = be.EMEmpiricalGaussianProcess(new.X, new.Y, prior, freeze_pretrained=False)
    mll = be.EMEmpiricalMarginalLogLikelihood(model.likelihood, model)
    return lambda: mll().backward()


def posterior(tasks: int, rows: int) -> Run:
    prior, (new,), X = em_prior(tasks, rows), bowls(1, 30), points(1000, 1)
    return torch.no_grad()(lambda: prior.condition(new.X, new.Y).posterior(X).variance)


def save_and_load(tasks: int, rows: int) -> Run:
    prior = em_prior(tasks, rows)
    return lambda: (prior.save("prior"), be.EMPriorContainer.load("prior"))


def workloads() -> Iterator[Workload]:
    grid, scattered = (
        on_bowls(be.pretrain_em_prior, True),
        on_bowls(be.pretrain_em_prior),
    )
    yield from at_sizes(
        "pretrain_em_prior", TASKS + " shared", [(10, 30), (27, 2000)], grid
    )
    yield from at_sizes("pretrain_em_prior", TASKS, [(10, 30), (40, 100)], scattered)
    yield from at_sizes(
        "pretrain_em_prior", "{:,} curves of {}", [(100, 20), (100_000, 50)], on_curves
    )
    yield from at_sizes(
        "fit_pooled", TASKS, [(10, 30), (1000, 200)], on_bowls(be.fit_pooled)
    )
    yield from at_sizes(
        "coordinate_ascent_em",
        TASKS,
        [(10, 30), (40, 100)],
        on_bowls(be.coordinate_ascent_em),
    )
    for name, build in {
        "KLPriorFitMLL, fit": kl_mll,
        "EMEmpiricalMarginalLogLikelihood, gradient": em_mll,
        "EMEmpiricalGaussianProcess, 1000 posteriors": posterior,
        "EMPriorContainer, save and load": save_and_load,
    }.items():
        yield from at_sizes(
            name, "{0} tasks of {1}, M = {1}", [(10, 30), (20, 200)], build
        )
