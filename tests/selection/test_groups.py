import numpy as np
import pytest
import torch

from benchmarks.known_priors import NOISE, draw_tasks, gp_prior
from botorch_empirical import ExperimentDataset, InputError, compare_groups, prior_size

LABELS = ["old"] * 10 + ["new"] * 10


def test_size_matches_the_determinant():
    prior = gp_prior()
    Sigma = prior.Sigma_inducing.numpy()
    shares = np.linalg.eigvalsh(Sigma) / Sigma.trace()
    size = prior_size(prior)
    assert size.bits == pytest.approx(
        np.log2(np.linalg.det(np.eye(2) + Sigma / NOISE)) / 2
    )
    assert size.effective_rank == pytest.approx(np.exp(-shares @ np.log(shares)))
    assert "bits" in size._repr_html_()


def test_level_with_more_points_than_tasks():
    results = [
        compare_groups(draw_tasks(count=20, n=64, grid=True), LABELS, 39, seed)
        for seed in range(200)
    ]
    assert np.mean([result.p_value <= 0.05 for result in results]) <= 0.08
    assert abs(np.mean([result.excess_bits for result in results])) < 0.05


@pytest.mark.parametrize("grid", [False, True])
def test_two_families_deserve_two_priors(grid):
    tasks = draw_tasks("rbf", n=20, grid=grid) + draw_tasks("periodic", n=20, grid=grid)
    state = torch.get_rng_state()
    result = compare_groups(tasks, LABELS)
    assert torch.equal(state, torch.get_rng_state())
    assert result.p_value < 0.05
    assert result.excess_bits > 0
    assert "a prior for each" in str(result)


def test_groups_that_differ_only_in_their_sampling():
    def p_value():
        return compare_groups(draw_tasks(n=30) + draw_tasks(n=2), LABELS, 99).p_value

    assert np.mean([p_value() for _ in range(5)]) > 0.25


def test_equal_tasks():
    task = ExperimentDataset(torch.rand(4, 1), torch.ones(4, 1))
    assert compare_groups([task] * 20, LABELS).p_value == 1


@pytest.mark.parametrize("labels", [[0] * 4, [0, 1, 2, 3], [0, 1]])
def test_bad_labels(labels):
    with pytest.raises(InputError, match="labels must"):
        compare_groups(draw_tasks(count=4), labels)
