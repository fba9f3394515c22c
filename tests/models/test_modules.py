import pytest
import torch
from botorch.sampling.pathwise.features import gen_kernel_features
from gpytorch.kernels import ConstantKernel, LinearKernel, RBFKernel, ScaleKernel
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from botorch_empirical.models.basis import Basis
from botorch_empirical.models.gp import PriorGP
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean
from tests.models.factories import base_modules, observations, points

Z = points(8)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@given(
    batch=st.sampled_from([(), (3,)]),
    t_batch=st.sampled_from([(), (1,), (2, 1)]),
    n=st.integers(1, 3),
    as_root=st.booleans(),
)
def test_mean_and_kernel_equal_their_formulas(batch, t_batch, n, as_root):
    m, k = base_modules()
    basis, extra = Basis(k, Z), RBFKernel().double()
    b, R, c = randn(*batch, 8), randn(*batch, 8, 2), randn(*batch).exp()
    x1, x2 = randn(*t_batch, n, 2), randn(4, 2)
    L = torch.linalg.cholesky(k(Z).to_dense())
    p1, p2 = (k(x, Z).to_dense() @ L.inverse().T for x in (x1, x2))
    residual = k(x1, x2).to_dense() - p1 @ p2.T
    expected = p1 @ R @ R.mT @ p2.T + c[..., None, None] * residual
    matrix = {"root": R} if as_root else {"covariance": R @ R.mT}
    kernel = EmpiricalKernel(basis, **matrix, residual=c, additive=extra)
    assert_close(kernel(x1, x2).to_dense(), expected + extra(x1, x2).to_dense())
    assert_close(kernel(x1, diag=True), kernel(x1).to_dense().diagonal(0, -2, -1))
    assert_close(EmpiricalMean(basis, b, m)(x1), m(x1) + (p1 @ b[..., None])[..., 0])


def test_a_batch_of_priors_equals_separate_models():
    basis = Basis(base_modules()[1], Z)
    b, R, c, noise = randn(3, 8), randn(3, 8, 2), randn(3).exp(), randn(3).exp()
    X, Y = observations()

    def posterior(i, X, Y, at):
        model = PriorGP(
            X,
            Y,
            mean_module=EmpiricalMean(basis, b[i]),
            covar_module=EmpiricalKernel(basis, root=R[i], residual=c[i]),
            noise=noise[i],
        )
        return model.posterior(at, observation_noise=True).distribution

    at = points(8, seed=1).reshape(4, 2, 2)
    together = posterior(..., X.expand(3, -1, -1), Y.expand(3, -1, -1), at[:, None])
    alone = posterior(1, X, Y, at)
    assert_close(together.mean[:, 1], alone.mean)
    assert_close(together.covariance_matrix[:, 1], alone.covariance_matrix)


@pytest.mark.parametrize("as_root", [False, True])
def test_path_features_reproduce_the_kernel(as_root):
    R, X = randn(8, 2), points(6, seed=1)
    matrix = {"root": R} if as_root else {"covariance": R @ R.T}
    extra = ConstantKernel() + LinearKernel(active_dims=[1])
    basis = Basis(base_modules()[1], Z)
    kernel = EmpiricalKernel(basis, **matrix, residual=2.0, additive=extra)
    kernel = ScaleKernel(kernel + RBFKernel()).double()
    features = gen_kernel_features(kernel, num_inputs=2, num_outputs=8192)(X)
    assert_close(features @ features.T, kernel(X).to_dense(), rtol=0, atol=0.03)
