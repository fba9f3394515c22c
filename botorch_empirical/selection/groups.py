"""Two uses of the coding rate: the size of a prior, and whether to split a history."""

import math

import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from torch import Tensor

from botorch_empirical.data.datasets import Tasks, pack
from botorch_empirical.draws import normal, seeded
from botorch_empirical.em.points import greedy_log_det
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import cholesky, diagonal, whiten
from botorch_empirical.selection.candidates import (
    Datasets,
    EMCandidate,
    Prior,
    as_candidate,
)
from botorch_empirical.selection.check import shared_grid
from botorch_empirical.selection.coding import (
    Labels,
    effective_rank,
    group_rows,
    shuffled_reductions,
)
from botorch_empirical.selection.kernels import pretrain
from botorch_empirical.selection.resampling import SmallestP
from botorch_empirical.selection.results import GroupTest, PriorSize

PROBE_POINTS = 32
# As shares of a typical task's distance from the centre. They see differences in the
# shapes, the roughness and the mean of the tasks. Bits are reported at the first.
DISTORTIONS = (0.5, 0.1, 4.0)


@torch.no_grad()
def prior_size(prior: Prior) -> PriorSize:
    """The bits and the effective rank of a prior at its reference points.

    The bits are `1/2 log2 det(I + Sigma / noise)`: the coding rate of its tasks, with
    the noise as the distortion.
    """
    spectrum = as_candidate(prior).spectrum()
    bits = spectrum.log1p().sum() / (2 * math.log(2))
    return PriorSize(float(bits), float(effective_rank(spectrum).nan_to_num(0)))


@torch.no_grad()
def compare_groups(
    datasets: Datasets,
    labels: Labels,
    permutations: int = 999,
    seed: int = 0,
) -> GroupTest:
    """Test whether groups of tasks differ enough to deserve separate priors.

    Args:
        datasets: The tasks.
        labels: Each task's group. They must not come from clustering these outcomes,
            which makes the test reject any history.
        permutations: The number of shuffles of the labels.
        seed: Fixes the shuffles.
    """
    tasks = pack(datasets)
    groups = group_rows(tasks.y[tasks.starts, None], labels)
    if not 1 < len(groups) < len(tasks):
        raise InputError(
            "labels must name two or more groups, one of them with several tasks."
        )
    X = shared_grid(tasks)
    Z = task_vectors(tasks, seed) if X is None else tasks.y.view(len(tasks), -1)
    distances = (Z - Z.median(0).values).norm(dim=-1)
    if distances.any():
        Z = Z / distances[distances > 0].median()
    nats = [shuffled_reductions(Z, labels, e, permutations, seed) for e in DISTORTIONS]
    bits = torch.stack(nats, -1).cpu().numpy() / math.log(2)
    saved, baseline = float(bits[0, 0]), float(bits[1:, 0].mean())
    return GroupTest(SmallestP(bits[1:]).p_value(bits[0]), saved, saved - baseline)


def task_vectors(tasks: Tasks, seed: int) -> Tensor:
    """`K x p` values of ragged tasks at common points, found without their labels.

    They are posterior draws. Posterior means would be smoother for tasks with fewer
    observations, and groups would then differ by their sampling alone.
    """
    kernel = ScaleKernel(MaternKernel(ard_num_dims=tasks.X.shape[1]))
    prior = pretrain(tasks, kernel, fit=True, seed=seed, quick=True)
    probes = greedy_log_det(tasks.X, prior.covar_module, PROBE_POINTS)
    candidate = EMCandidate(prior)
    moments, noise = candidate.moments(tasks.X), candidate.noise(tasks)
    shocks = normal((len(tasks), len(probes)), seeded(seed), probes)
    Z = torch.empty_like(shocks)
    for rows in tasks.batches(len(prior.X_inducing)):
        (b, n), task = rows.shape, tasks.task[rows[:, 0]]
        mean, K = moments(torch.cat([tasks.X[rows], probes.expand(b, -1, -1)], 1))
        diagonal(K)[:, :n] += noise[rows]
        L = cholesky(K)
        seen = whiten(L[:, :n, :n], (tasks.y[rows] - mean[:, :n])[..., None])
        white = torch.cat([seen, shocks[task, :, None]], 1)
        Z[task] = mean[:, n:] + (L[:, n:] @ white)[..., 0]
    return Z
