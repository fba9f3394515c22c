import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform

from botorch_empirical import InputError, coding_rate, coding_rate_reduction
from botorch_empirical.selection.coding import (
    excess_rate_reduction,
    fisher_criterion,
    l2_criterion,
    shuffled_reductions,
)


def naive_rate(Z, eps):
    m, d = Z.shape
    return np.linalg.slogdet(np.eye(d) + d / (m * eps**2) * (Z.T @ Z).numpy())[1] / 2


@given(m=st.integers(3, 20), d=st.integers(1, 20), eps=st.floats(0.05, 5))
def test_rates_match_the_formula(m, d, eps):
    Z, labels = torch.randn(m, d).double(), torch.arange(m) % 3
    groups = [Z[labels == j] for j in range(3)]
    assert float(coding_rate(Z, eps)) == pytest.approx(naive_rate(Z, eps))
    raw = naive_rate(Z, eps) - sum(len(G) / m * naive_rate(G, eps) for G in groups)
    assert float(coding_rate_reduction(Z, labels, eps)) == pytest.approx(raw, abs=1e-9)
    parts = sum(len(G) / m * naive_rate(G - G.mean(0), eps) for G in groups)
    assert float(shuffled_reductions(Z, labels, eps, 2, 0)[0]) == pytest.approx(
        naive_rate(Z - Z.mean(0), eps) - parts, abs=1e-9
    )


def test_batches_and_dtype():
    Z = torch.randn(4, 6, 3)
    expected = torch.stack([coding_rate(rows, 0.5) for rows in Z])
    assert expected.dtype == torch.float32
    torch.testing.assert_close(coding_rate(Z, 0.5), expected)


def test_huge_rank_one_rows():
    Z = torch.full((6, 4), 1e9, dtype=torch.float64)
    assert float(coding_rate(Z, 1.0)) == pytest.approx(np.log1p(16e18) / 2)


@pytest.mark.parametrize("d", [3, 12])
@pytest.mark.parametrize(
    "criterion",
    [
        lambda Z, labels: coding_rate(Z, 0.5),
        lambda Z, labels: coding_rate_reduction(Z, labels, 0.5),
        lambda Z, labels: excess_rate_reduction(Z, labels, 0.5, 3),
        fisher_criterion,
        l2_criterion,
    ],
)
def test_gradients(criterion, d):
    Z = torch.randn(7, d, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda Z: criterion(Z, list("abaabbb")), Z)


def test_baselines_match_their_definitions():
    Z, labels = torch.randn(12, 3).double(), torch.tensor([0] * 4 + [7] * 8)
    means = torch.stack([Z[labels == label].mean(0) for label in labels])
    within, between = (Z - means).square().sum(), (means - Z.mean(0)).square().sum()
    torch.testing.assert_close(fisher_criterion(Z, labels), (within - between) / 12)
    same = squareform((labels[:, None] == labels).numpy(), checks=False)
    expected = pdist(Z)[same].mean() - pdist(Z).mean()
    assert float(l2_criterion(Z, labels)) == pytest.approx(expected)


def test_the_excess_is_near_zero_where_the_raw_reduction_is_huge():
    Z, labels = torch.randn(100, 512), torch.arange(100) % 5
    assert coding_rate_reduction(Z, labels, 0.5) > 100
    null = excess_rate_reduction(Z, labels, 0.5)
    signal = excess_rate_reduction(Z + 0.3 * torch.randn(5, 512)[labels], labels, 0.5)
    assert abs(null) < 0.1 < 0.3 < signal


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda Z: coding_rate(Z, 0), "eps"),
        (lambda Z: coding_rate(Z[0], 1), "m x d"),
        (lambda Z: coding_rate(Z / 0, 1), "NaN"),
        (lambda Z: coding_rate_reduction(Z, [0, 1], 1), "each of the 3 rows"),
        (lambda Z: coding_rate_reduction(Z, torch.eye(3), 1), "one name or number"),
        (lambda Z: coding_rate_reduction(Z, [0, None, 1], 1), "Label 1 is missing"),
        (lambda Z: l2_criterion(Z, [0, 1, 2]), "No group has two rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.randn(3, 2))
