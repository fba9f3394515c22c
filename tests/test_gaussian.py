import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from botorch_empirical import InputError, kl_divergence_mvn
from botorch_empirical.gaussian import (
    cholesky,
    divergence,
    expected_deviance,
    inverse,
    inverse_factor,
    log_density,
    panels,
    symmetric_product,
    whitener,
)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def covariance(*batch, n=5):
    A = normal(*batch, n, 2 * n)
    return A @ A.mT / n


def conditioned(n, condition):
    Q = torch.linalg.qr(normal(n, n)).Q
    A = Q * torch.logspace(0, -math.log10(condition), n, dtype=torch.float64) @ Q.T
    return (A + A.T) / 2


def reference(mu_p, p, mu_q, q):
    return kl_divergence(MultivariateNormal(mu_p, p), MultivariateNormal(mu_q, q))


@pytest.mark.parametrize("n", [1, 5, 600])
def test_kl_matches_torch(n):
    given = normal(n), covariance(n=n), normal(n), covariance(n=n)
    assert_close(kl_divergence_mvn(*given), reference(*given))


def test_kl_broadcasts():
    given = normal(2, 1, 1, 5), covariance(3, 1), normal(5), covariance(4)
    assert_close(kl_divergence_mvn(*given), reference(*given))


@pytest.mark.parametrize("condition", [1e6, 1e12])
def test_kl_matches_high_precision(condition):
    shift, p, q = normal(6), conditioned(6, condition), conditioned(6, condition)
    with mpmath.workdps(60):
        d, P, Q = (mpmath.matrix(x.tolist()) for x in (shift, p, q))
        ratio = Q**-1 * P
        trace = sum(ratio[i, i] for i in range(6))
        exact = (trace + (d.T * Q**-1 * d)[0] - 6 - mpmath.log(mpmath.det(ratio))) / 2
    found = kl_divergence_mvn(shift, p, 0 * shift, q)
    assert found.item() == pytest.approx(float(exact), rel=1e-15 * condition)


@given(
    st.integers(1, 40),
    st.integers(0, 30),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_kl_of_equal_gaussians_is_zero(n, digits, dtype):
    mu, p = normal(n).to(dtype), conditioned(n, 10.0**digits).to(dtype)
    found = kl_divergence_mvn(mu, p, mu, p.clone())
    assert found == 0 and found.dtype == dtype


@given(st.integers(1, 20), st.integers(6, 16))
def test_kl_of_close_gaussians_is_not_negative(n, digits):
    mu, p = normal(n), conditioned(n, 1e7)
    assert 0 <= kl_divergence_mvn(mu, p, mu, p * (1 + 10.0**-digits)) < 1e-9


@given(st.integers(2, 30), st.integers(1, 30))
def test_kl_between_different_supports_is_infinite(n, missing):
    A, mu, full = normal(n, max(0, n - missing)), normal(n), covariance(n=n)
    assert kl_divergence_mvn(mu, A @ A.T, mu, full) == math.inf
    assert kl_divergence_mvn(mu, full, mu, A @ A.T) == math.inf
    assert kl_divergence_mvn(mu, A @ A.T, mu + normal(n), A @ A.T) == math.inf


def test_kl_on_a_shared_subspace_is_that_of_the_subspace():
    A, mu_p, p, mu_q, q = normal(9, 5), normal(5), covariance(), normal(5), covariance()
    found = kl_divergence_mvn(A @ mu_p, A @ p @ A.T, A @ mu_q, A @ q @ A.T)
    assert_close(found, reference(mu_p, p, mu_q, q))


def test_one_singular_matrix_leaves_its_batch_alone():
    mu, p, q = normal(5), covariance(2), covariance()
    p[0] = 1
    found = kl_divergence_mvn(mu, p, mu, q)
    assert found[0] == math.inf
    assert_close(found[1], reference(mu, p[1], mu, q))


def test_kl_does_not_depend_on_units():
    mu_p, p, mu_q, q = normal(5), covariance(), normal(5), covariance()
    s = torch.logspace(-12, 12, 5, dtype=torch.float64)
    found = kl_divergence_mvn(s * mu_p, s.outer(s) * p, s * mu_q, s.outer(s) * q)
    assert_close(found, reference(mu_p, p, mu_q, q))


@pytest.mark.parametrize("block", [2, 128])
def test_gradients(block, monkeypatch):
    monkeypatch.setattr(divergence, "WIDTH", block)
    leaves = [
        x.requires_grad_()
        for x in (normal(2, 3), normal(3, 6), normal(3), normal(3, 6))
    ]
    assert torch.autograd.gradcheck(
        lambda a, A, b, B: kl_divergence_mvn(a, A @ A.T, b, B @ B.T), leaves
    )
    assert torch.autograd.gradcheck(lambda r, A: log_density(r, A @ A.T), leaves[:2])


@pytest.mark.parametrize(
    "p, message",
    [
        (torch.eye(4), "shapes"),
        (torch.eye(3).expand(5, 3, 3), "broadcast"),
        (-torch.eye(3), "semi-definite"),
        (torch.eye(3) * torch.nan, "NaN"),
        ([[1.0]], "tensors"),
    ],
)
def test_kl_refuses(p, message):
    with pytest.raises(InputError, match=message):
        kl_divergence_mvn(torch.zeros(2, 3), p, torch.zeros(3), torch.eye(3))


def test_log_density_matches_torch():
    residual, S = normal(3, 5), covariance(3)
    assert_close(
        log_density(residual, S), MultivariateNormal(0 * residual, S).log_prob(residual)
    )


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_cholesky_jitters_only_what_needs_it(scale):
    A = scale * torch.stack([covariance(), torch.ones(5, 5)])
    L = cholesky(A)
    assert_close(L[0], torch.linalg.cholesky(A[0]), atol=0, rtol=1e-13)
    assert_close(L @ L.mT / scale, A / scale, atol=1e-10, rtol=0)


def test_symmetric_product():
    A = normal(300, 7)
    assert_close(symmetric_product(A, A.T), A @ A.T)


def test_expected_deviance_and_its_gradient_match_the_formula():
    mean, A, root = (
        normal(4).requires_grad_(),
        normal(4, 8).requires_grad_(),
        normal(4, 2),
    )
    S, second_moment = A @ A.T, mean.outer(mean) + root @ root.T
    found = expected_deviance(mean, root, A @ A.T)
    expected = torch.linalg.solve(S, second_moment).trace(), S.logdet()
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(a + 3 * b, [mean, A]) for a, b in (found, expected))
    )


@given(st.integers(1, 300), st.sampled_from([(), (1,), (3,), (2, 2)]))
def test_inverse_and_its_gradient_match_torch(n, batch):
    A = normal(*batch, n, 2 * n).requires_grad_()
    found, expected = inverse(A @ A.mT), ((A @ A.mT).inverse(), (A @ A.mT).logdet())
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(a.sum() + b.sum(), A) for a, b in (found, expected))
    )


@pytest.mark.parametrize("noise", [1e-3, 2e-6, 1e-8, 1e-10, 0.0])
def test_inverse_factor_is_as_accurate_as_a_solve(noise):
    x = normal(3, 260, 1)
    S = (-(x - x.mT).square() / 8).exp() + noise * torch.eye(260, dtype=x.dtype)
    L = cholesky(S)
    errors = [
        (W @ L - torch.eye(260)).abs().max() for W in (inverse_factor(S), whitener(L))
    ]
    assert errors[0] <= max(errors[1], 1e-7)


def test_log_density_of_large_batches_and_its_gradient_match_torch():
    r, A = normal(2, 150).requires_grad_(), normal(2, 150, 300).requires_grad_()
    found, weights = log_density(r, A @ A.mT), normal(2)
    expected = MultivariateNormal(0 * r, A @ A.mT).log_prob(r)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x @ weights, [r, A]) for x in (found, expected)))


@given(st.integers(1, 300), st.integers(1, 3))
def test_panels_whiten_the_appended_rows(n, count):
    S, B = covariance(2, n=n), normal(2, count, n)
    stacked, L = torch.cat([S, B], 1), torch.linalg.cholesky(S)
    found = panels.factor_panels(lambda part: stacked[:, part.start :, part].clone(), n)
    assert_close(panels.pivots(found), L.diagonal(dim1=1, dim2=2))
    assert_close(torch.cat([p.below[:, -count:] for p in found], -1) @ L.mT, B)
