import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from botorch_empirical import ExperimentDataset
from botorch_empirical.data.datasets import pack
from botorch_empirical.em.subsets import draw_subsets, thin_points
from tests.em.histories import draw, modules, points


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(1, 9))
def test_subsets_partition_each_task(sizes, size):
    rows = torch.arange(sum(sizes))[:, None].split(sizes)
    tasks = pack(ExperimentDataset(X, 0 * X + i) for i, X in enumerate(rows))
    subsets = draw_subsets(tasks, size, 1000, torch.Generator())
    assert subsets.X.shape[1] <= size
    assert sorted(subsets.X[subsets.real > 0, 0].tolist()) == list(range(sum(sizes)))
    assert (subsets.y == subsets.y[:, :1]).all()


@torch.no_grad()
def test_padding_adds_nothing_to_the_likelihood():
    datasets, (mean, kernel) = (
        draw([points(n) for n in (1, 7, 4)]),
        modules(constant=1.0),
    )
    subsets = draw_subsets(pack(datasets), 10, 10, torch.Generator())
    found = subsets.log_likelihood(mean(subsets.X), kernel(subsets.X).to_dense(), 0.25)
    expected = sum(
        MultivariateNormal(mean(d.X), kernel(d.X).add_jitter(0.25).to_dense()).log_prob(
            d.Y[:, 0]
        )
        for d in datasets
    )
    assert_close(found, expected)


def test_a_thinned_grid_is_still_shared():
    thinned = thin_points(pack(draw([points(30)] * 3)), 8)
    assert thinned.sizes.tolist() == [8, 8, 8] and len(thinned.X.unique(dim=0)) == 8
