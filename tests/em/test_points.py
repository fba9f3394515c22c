import torch
from hypothesis import given
from hypothesis import strategies as st

from botorch_empirical.em.points import (
    distinct_rows,
    greedy_log_det,
    places,
    sorted_rows,
)
from tests.em.histories import modules, points


@given(st.integers(1, 60), st.integers(1, 4), st.sampled_from([1e-9, 1.0, 1e9]))
def test_distinct_rows_match_torch(n, d, scale):
    X = scale * torch.randint(-2, 2, (n, d)).double()
    Z, index = sorted_rows(*distinct_rows(X))
    expected = X.unique(dim=0, return_inverse=True)
    assert torch.equal(Z, expected[0]) and torch.equal(index, expected[1])


def test_timestamps_stay_distinct():
    X = 1.7e9 + torch.arange(100.0, dtype=torch.float64)[:, None]
    assert len(distinct_rows(X)[0]) == 100


def test_places():
    Z = points(5)
    assert places(torch.cat([Z[[3, 0]], points(1)]), Z).tolist() == [3, 0, -1]


@torch.no_grad()
def test_each_greedy_point_raises_the_log_determinant_most():
    X, kernel = points(25), modules()[1]
    Z = greedy_log_det(X, kernel, 6)
    for j in range(1, 6):
        others = X[places(X, Z[:j]) < 0]
        sets = torch.cat([Z[:j].expand(len(others), -1, -1), others[:, None]], 1)
        assert torch.equal(Z[j], others[kernel(sets).to_dense().logdet().argmax()])


def test_greedy_choice_ends_when_nothing_is_left_to_explain():
    X = points(4).repeat(5, 1)
    assert len(greedy_log_det(X, modules()[1], 10)) == 4
    assert len(greedy_log_det(points(200), modules(50.0)[1], 100)) < 20
