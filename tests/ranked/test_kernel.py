import torch
from botorch.sampling.pathwise.features import gen_kernel_features
from gpytorch.kernels import MaternKernel

from botorch_empirical.ranked.kernel import Materns, bend


def random_kernel(batch=()):
    shapes = (*batch, 2), (2, 3), (2, 2, 3), (2, 3, 1)
    return Materns(*(0.3 * torch.randn(shape).double() for shape in shapes))


def test_it_is_a_sum_of_gpytorch_materns_on_warped_inputs():
    kernel, X = random_kernel((4,)), torch.rand(5, 3).double()
    unit = MaternKernel().double()
    unit.lengthscale = 1.0
    expected = 0
    for j in range(2):
        a, b = kernel.log_powers[j].exp()
        warped = 1 - (1 - (0.01 + 0.98 * X) ** a) ** b
        parts = warped / kernel.log_lengthscale[j].exp(), warped @ kernel.directions[j]
        variance = kernel.log_variance[:, j, None, None].exp()
        expected = expected + variance * unit(torch.cat(parts, -1)).to_dense()
    torch.testing.assert_close(kernel(X).to_dense(), expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(
        kernel(X, diag=True), expected.diagonal(0, 1, 2).detach()
    )


def test_bending_rises_through_and_beyond_the_cube():
    x = torch.linspace(-2, 3, 200).double()[:, None].expand(-1, 50)
    assert (bend(x, 0.7 * torch.randn(2, 50).double()).diff(dim=0) >= 0).all()


def test_random_features_approach_the_kernel():
    kernel, X = random_kernel(), torch.rand(6, 3).double()
    features = gen_kernel_features(kernel, 3, 8192)(X)
    torch.testing.assert_close(
        features @ features.T, kernel(X).to_dense(), atol=0.1, rtol=0
    )


def test_a_finer_kernel_is_the_same_at_stretched_distances():
    X = torch.rand(6, 3, dtype=torch.float64) / 5
    kernel = Materns.trainable(X, torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        kernel.finer(0.2)(X).to_dense(), kernel(5 * X).to_dense()
    )
