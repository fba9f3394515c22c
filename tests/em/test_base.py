import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel, ScaleKernel
from torch.testing import assert_close

from botorch_empirical.em.base import gram, matern

KERNELS = [
    ScaleKernel(MaternKernel(ard_num_dims=3)),
    ScaleKernel(RBFKernel()),
    MaternKernel(),
    RBFKernel(ard_num_dims=3),
    MaternKernel(nu=1.5),
    ScaleKernel(RBFKernel(active_dims=[0, 2])),
    RBFKernel() + LinearKernel(),
]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("shapes", [[(5, 3)], [(2, 5, 3)], [(2, 5, 3), (4, 3)]])
def test_gram_and_its_gradient_match_gpytorch(kernel, shapes):
    kernel = kernel.double()
    inputs = [torch.rand(s, dtype=torch.float64, requires_grad=True) for s in shapes]
    ours, theirs = gram(kernel, *inputs), kernel(*inputs).to_dense()
    assert_close(ours, theirs)
    leaves, weights = [*inputs, *kernel.parameters()], torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(K, leaves, weights) for K in (ours, theirs)))


def test_matern_has_unit_lengthscale():
    kernel, A, B = MaternKernel(), torch.rand(5, 3), torch.rand(4, 3)
    kernel.lengthscale = 1.0
    assert_close(matern(A, B), kernel(A, B).to_dense())
