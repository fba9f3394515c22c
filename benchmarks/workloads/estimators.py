"""The estimators under their defaults, and the model of an EM prior.

The baselines learn neither the noise nor the shrinkage, so they have less to do.
"""

from collections.abc import Iterator
from functools import partial

import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.likelihoods import GaussianLikelihood

import botorch_empirical as be
from benchmarks.workloads import Run, Workload, at_sizes, naive
from benchmarks.workloads.histories import bowls, curves, modules, points, standardised
from benchmarks.workloads.protocol import NOISE, PEER, PEER_NAME

TASKS = "{:,} tasks of {:,}"
INDUCING = 64

shared = partial(bowls, shared=True)


def em_prior(tasks: int, rows: int) -> be.EMPriorContainer:
    history = bowls(tasks, rows)
    mean, kernel, noise, _ = be.fit_pooled(history, *modules())
    return be.pretrain_em_prior(
        history, mean, kernel, noise, points(rows), covariance_shrinkage=0.1
    )


@torch.no_grad()
def peer_prior(tasks: int, rows: int):
    history = standardised(bowls(tasks, rows), PEER)
    return PEER.pretrain_em_prior(history, *modules(), NOISE, points(rows))


def estimate(estimator, make, *size: int) -> Run:
    history = make(*size)
    return lambda: estimator(history, *modules(history[0].X.shape[1]))


def peer_em(make, inducing: int, *size: int) -> Run:
    history = standardised(make(*size), PEER)
    d, Z = history[0].X.shape[1], points(inducing) if inducing else None
    return torch.no_grad()(
        lambda: PEER.pretrain_em_prior(history, *modules(d), NOISE, Z)
    )


def naive_pooled(tasks: int, rows: int) -> Run:
    history = standardised(bowls(tasks, rows), be)
    return lambda: naive.fit_pooled(history, *modules(), NOISE)


def peer_ascent(tasks: int, rows: int) -> Run:
    history, Z = standardised(bowls(tasks, rows), PEER), points(INDUCING)
    return lambda: PEER.coordinate_ascent_em(
        history, *modules(), NOISE, inducing_points=Z
    )


def moments(tasks: int, rows: int) -> tuple[torch.Tensor, ...]:
    """Those of an EM prior on the unit scale."""
    history, Z = standardised(bowls(tasks, rows), be), points(rows)
    prior = be.pretrain_em_prior(
        history, *modules(), NOISE, Z, covariance_shrinkage=0.1
    )
    return prior.X_inducing, prior.mu_inducing, prior.Sigma_inducing


def kl_fit(lib, tasks: int, rows: int) -> Run:
    target = moments(tasks, rows)
    return lambda: lib.fit_kernel_to_em_prior(*modules(), *target)


def kl(lib, tasks: int, rows: int) -> Run:
    Z, mu, Sigma = moments(tasks, rows)
    K = modules()[1](Z).to_dense().detach()
    return partial(lib.kl_divergence_mvn, mu, Sigma, 0 * mu, K)


def kl_mll(tasks: int, rows: int) -> Run:
    target, (new,) = moments(tasks, rows), bowls(1, 5)

    def run() -> None:
        mean, kernel = modules()
        model = SingleTaskGP(new.X, new.Y, mean_module=mean, covar_module=kernel)
        fit_gpytorch_mll(be.KLPriorFitMLL(model.likelihood, model, *target))

    return run


def em_mll(tasks: int, rows: int) -> Run:
    prior, (new,) = em_prior(tasks, rows), bowls(1, 5)
    model = be.EMEmpiricalGaussianProcess(new.X, new.Y, prior, freeze_pretrained=False)
    mll = be.EMEmpiricalMarginalLogLikelihood(model.likelihood, model)
    return lambda: mll().backward()


def naive_mll(tasks: int, rows: int) -> Run:
    history = standardised(bowls(tasks, rows), PEER)
    with torch.no_grad():
        prior = PEER.pretrain_em_prior(history, *modules(), NOISE, points(rows), 1)
    return lambda: naive.log_likelihood(prior, history, NOISE).backward()


def posterior(lib, make_prior, tasks: int, rows: int) -> Run:
    prior, (new,), X = make_prior(tasks, rows), bowls(1, 30), points(1000, 1)
    condition = partial(lib.EMEmpiricalGaussianProcess.from_pretrained, prior)
    likelihood = GaussianLikelihood().double()
    return torch.no_grad()(
        lambda: condition(new.X, new.Y, likelihood).posterior(X).variance
    )


def save_and_load(make_prior, *size: int) -> Run:
    prior = make_prior(*size)
    return lambda: (prior.save("prior"), type(prior).load("prior"))


def pickled(make_prior, *size: int) -> Run:
    prior = make_prior(*size)
    return lambda: (torch.save(prior, "prior"), torch.load("prior", weights_only=False))


def workloads() -> Iterator[Workload]:
    fixed = f"{PEER_NAME}, fixed noise"
    inducing = f"{fixed}, M = {INDUCING}"
    for label, sizes, make, M in [
        (TASKS + " shared", [(10, 30), (27, 2000)], shared, 0),
        (TASKS, [(10, 30), (40, 100)], bowls, INDUCING),
        ("{:,} curves of {}", [(100, 20), (100_000, 50)], curves, 0),
    ]:
        ours = partial(estimate, be.pretrain_em_prior, make)
        theirs = inducing if M else fixed, partial(peer_em, make, M)
        yield from at_sizes(
            "pretrain_em_prior", label, sizes, ours, *theirs, first_only=not M
        )
    sizes, ours = [(10, 30), (1000, 200)], partial(estimate, be.fit_pooled, bowls)
    yield from at_sizes(
        "fit_pooled", TASKS, sizes, ours, "naive", naive_pooled, first_only=True
    )
    sizes = [(10, 30), (40, 100)]
    ours = partial(estimate, be.coordinate_ascent_em, bowls)
    yield from at_sizes(
        "coordinate_ascent_em",
        TASKS,
        sizes,
        ours,
        inducing,
        peer_ascent,
        first_only=True,
    )

    label, sizes = "{0} tasks of {1}, M = {1}", [(10, 30), (20, 200)]
    # The large inputs of these two are in the protocol.
    for name, build in {
        "fit_kernel_to_em_prior": kl_fit,
        "kl_divergence_mvn": kl,
    }.items():
        ours, theirs = partial(build, be), partial(build, PEER)
        yield from at_sizes(name, label, sizes[:1], ours, PEER_NAME, theirs)
    for name, builds in {
        "KLPriorFitMLL, fit": (kl_mll, f"{PEER_NAME}, KL fit", partial(kl_fit, PEER)),
        "EMEmpiricalMarginalLogLikelihood, gradient": (em_mll, "naive", naive_mll),
        "EMEmpiricalGaussianProcess, 1000 posteriors": (
            partial(posterior, be, em_prior),
            PEER_NAME,
            partial(posterior, PEER, peer_prior),
        ),
        "EMPriorContainer, save and load": (
            partial(save_and_load, em_prior),
            "torch.save",
            partial(pickled, em_prior),
        ),
    }.items():
        yield from at_sizes(name, label, sizes, *builds)
