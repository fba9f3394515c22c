import pytest
import torch

from botorch_empirical import ExperimentDataset, fit_prior, suggest
from botorch_empirical.data.datasets import pack
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.pooling import across_tasks


@pytest.mark.parametrize("common", [0.2, 0.8])
def test_the_common_share_and_the_noise_are_recovered(common):
    X, task = torch.rand(720, 2).double(), torch.arange(720) // 30
    related = common + (1 - common) * (task[:, None] == task)
    S = Materns.isotropic(X, 0.4)(X).to_dense() * related + 0.02 * torch.eye(720)
    Y = torch.linalg.cholesky(S) @ torch.randn(720, 1).double()
    tasks = pack(map(ExperimentDataset, X.split(30), Y.split(30), strict=True))
    fit = across_tasks(tasks, torch.Generator().manual_seed(0))
    assert fit.common == pytest.approx(common, abs=0.12)
    assert fit.noise == pytest.approx(0.02, rel=0.3)


def test_tasks_too_sparse_to_show_a_peak_show_it_together():
    def ripples(X):
        offset = X - 0.7
        return ((12 * offset).cos() - 4 * offset.square()).sum(-1, keepdim=True)

    designs = torch.rand(30, 8, 2).double()
    history = [ExperimentDataset(X, k + ripples(X)) for k, X in enumerate(designs)]
    prior = fit_prior(history)
    assert (suggest(prior) - 0.7).norm() < 0.06
    assert prior.held_out.error_ratio < 0.6
