import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from botorch_empirical import InputError, MkMmdLoss
from botorch_empirical.selection import pairwise
from botorch_empirical.selection.mkmmd import optimal_betas

GAMMAS = torch.tensor([0.25, 4.0, 1.0, 2.0, 0.5, 3.0, 8.0, 16.0, 1.5]).double()
MODES = list(itertools.product([False, True], repeat=2))


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(pairwise, "CPU_TILE", 8)


def samples(n=21, m=21, d=3, shift=0.5):
    return torch.randn(n, d).double(), torch.randn(m, d).double() + shift


def kernels(A, B, gammas=GAMMAS):
    return torch.exp(-(A[:, None] - B).square().sum(-1) / gammas[:, None, None])


def naive_h(X, Y, unbiased, linear=False):
    h = kernels(X, X) + kernels(Y, Y) - kernels(X, Y) - kernels(Y, X)
    if linear:
        first = torch.arange(0, len(X) - 1, 2)
        return h[:, first, first + 1]
    return h[:, ~torch.eye(len(X), dtype=torch.bool)] if unbiased else h.flatten(1)


@pytest.mark.parametrize(("unbiased", "linear"), MODES)
def test_value_and_gradient_match_the_formula(small_tiles, unbiased, linear):
    X, Y = (rows.requires_grad_() for rows in samples())
    betas = torch.rand(len(GAMMAS)).double()
    loss = MkMmdLoss(GAMMAS, betas, True, False, linear, unbiased)(X, Y)
    expected = betas @ naive_h(X, Y, unbiased, linear).mean(-1)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, (X, Y)), torch.autograd.grad(expected, (X, Y))
    )


@given(n=st.integers(2, 30), extra=st.integers(1, 300))
def test_unequal_sizes_in_float64(n, extra):
    m = n + extra
    X, Y = samples(n, m)
    xx, yy = kernels(X, X).sum((1, 2)) - n, kernels(Y, Y).sum((1, 2)) - m
    expected = xx / (n * n - n) + yy / (m * m - m) - 2 * kernels(X, Y).mean((1, 2))
    torch.testing.assert_close(MkMmdLoss(GAMMAS)(X, Y), expected.mean())


def test_gradient_with_unequal_sizes(small_tiles):
    X, Y = (rows.requires_grad_() for rows in samples(5, 11))
    assert torch.autograd.gradcheck(MkMmdLoss(GAMMAS), (X, Y))


def test_unbiased_by_default_and_biased_on_request():
    pairs = [samples(20, 20, 10, shift=0) for _ in range(200)]
    unbiased = np.mean([float(MkMmdLoss([0.5])(*pair)) for pair in pairs])
    biased = np.mean([float(MkMmdLoss([0.5], unbiased=False)(*pair)) for pair in pairs])
    assert abs(unbiased) < 1e-3
    assert biased == pytest.approx(2 / 20, abs=1e-3)


def test_default_bandwidths_are_multiples_of_the_median():
    X, Y = samples(9, 10)
    gammas = 2 ** torch.arange(-3.5, 1.1, 0.25).double()
    median = torch.pdist(torch.cat([X, Y])).square().median()
    torch.testing.assert_close(MkMmdLoss()(X, Y), MkMmdLoss(gammas * median)(X, Y))


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_default_bandwidths_see_a_shift_in_50_dimensions(unit):
    X, Y = unit * torch.randn(2, 100, 50)
    assert abs(MkMmdLoss()(X, Y)) < 0.003
    assert MkMmdLoss()(X, Y + 3 * unit) > 0.3


def test_row_order_does_not_matter():
    X, Y = samples(300, 280)
    shuffled = X[torch.randperm(300)], Y[torch.randperm(280)]
    torch.testing.assert_close(MkMmdLoss()(X, Y), MkMmdLoss()(*shuffled))


def test_float32_with_an_offset():
    X, Y = samples(100, 100)
    far = MkMmdLoss(GAMMAS)((X + 1000).float(), (Y + 1000).float())
    assert far.dtype == torch.float32
    assert float(far) == pytest.approx(float(MkMmdLoss(GAMMAS)(X, Y)), rel=1e-3)


def test_weights_are_uniform_and_leave_the_random_state_alone():
    state = torch.get_rng_state()
    torch.testing.assert_close(MkMmdLoss().betas, torch.ones(19).double() / 19)
    assert torch.equal(state, torch.get_rng_state())


def test_normalised_features():
    X, Y = samples()
    unit = (rows / rows.norm(dim=-1, keepdim=True) for rows in (X, Y))
    loss = MkMmdLoss(GAMMAS, normalize_features=True)
    torch.testing.assert_close(loss(5 * X, Y), MkMmdLoss(GAMMAS)(*unit))


@pytest.mark.parametrize(
    ("unbiased", "linear"), [(True, False), (False, False), (True, True)]
)
def test_weights_solve_the_quadratic_programme(small_tiles, unbiased, linear):
    X, Y = samples(40, 40, shift=1.0)
    h = naive_h(X, Y, unbiased, linear)
    d, cost = h.mean(-1).numpy(), 2 * h.cov().numpy() + 1e-3 * np.eye(len(h))
    reference = minimize(
        lambda b: b @ cost @ b,
        np.ones(len(d)) / d.sum(),
        bounds=[(0, None)] * len(d),
        constraints={"type": "eq", "fun": lambda b: d @ b - 1},
        tol=1e-14,
    ).x
    loss = MkMmdLoss(GAMMAS, perform_linear_approximation=linear, unbiased=unbiased)
    betas = loss.optimize_betas(X, Y, 1e-3)
    np.testing.assert_allclose(betas, reference / reference.sum(), atol=1e-4)
    torch.testing.assert_close(loss(X, Y), betas @ h.mean(-1))


def test_opposite_mode_takes_the_best_positive_vertex():
    d, Q = torch.tensor([-0.01, 0.1, 0.5]).double(), torch.eye(3).double()
    assert optimal_betas(d, Q, 1e-5, minimize=False).tolist() == [0, 1, 0]


@pytest.mark.parametrize("direction", [False, True])
def test_no_positive_estimate_takes_the_best_ratio(direction):
    d, Q = -torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1.0, 100, 1]).diag()
    assert optimal_betas(d, Q, 1e-5, direction).tolist() == [0, 1, 0]


@given(
    n=st.integers(2, 40),
    m=st.integers(2, 40),
    unit=st.sampled_from([0, 1e-4, 1, 1e4]),
    ridge=st.sampled_from([0, 1e-5]),
    flags=st.tuples(*[st.booleans()] * 4),
    gammas=st.sampled_from([None, [1.0, 1.0, 2.0]]),
)
def test_weights_are_always_valid(n, m, unit, ridge, flags, gammas):
    X, Y = (unit * rows.float() for rows in samples(n, m, shift=0))
    loss = MkMmdLoss(gammas, None, *flags)
    betas = loss.optimize_betas(X, Y, ridge)
    assert (betas >= 0).all()
    assert float(betas.sum()) == pytest.approx(1)
    assert loss(X, Y).isfinite()


def test_descent_moves_one_sample_onto_the_other():
    X = torch.randn(60, 3).double()
    Y = X.flip(0) + 2
    offset = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([offset], lr=0.1)
    for _ in range(80):
        optimiser.zero_grad()
        MkMmdLoss()(X + offset, Y).backward()
        optimiser.step()
    assert (offset - 2).abs().max() < 0.1


def test_state_dict_holds_the_weights():
    X, Y = samples()
    fitted, fresh = MkMmdLoss(), MkMmdLoss()
    fitted.optimize_betas(X, Y)
    fresh.load_state_dict(fitted.state_dict())
    assert fresh(X, Y) == fitted(X, Y) != MkMmdLoss()(X, Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: MkMmdLoss([1, -1]), "gammas must"),
        (lambda X: MkMmdLoss([1, 2], [1]), "1 betas for 2"),
        (lambda X: MkMmdLoss([1, 2], [1, -1]), "non-negative"),
        (lambda X: MkMmdLoss()(X, X[:, :2]), "3 columns"),
        (lambda X: MkMmdLoss()(X, X[:1]), "at least 2 rows"),
        (lambda X: MkMmdLoss()(X.numpy(), X), "torch.Tensor"),
        (lambda X: MkMmdLoss().optimize_betas(X, X, -1), "lambda_m"),
        (lambda X: MkMmdLoss().optimize_betas(X, X * math.nan), "NaN"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.randn(5, 3))
