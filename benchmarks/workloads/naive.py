"""Baselines from textbook formulas, one task at a time, for BoTorch before 0.19.

They have just the calls and options that the workloads use. EM forms each task's full
posterior, the model interpolates anew at each call, and the fits run L-BFGS on
GPyTorch's raw parameters with gradients from autograd.
"""

from types import SimpleNamespace

import torch
from botorch.models import SingleTaskGP
from botorch.optim.closures import ForwardBackwardClosure
from botorch.optim.core import scipy_minimize
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch.distributions import MultivariateNormal, kl_divergence

from botorch_empirical import ExperimentDataset as ExperimentDataset


def weights(prior, X):
    kernel, Z = prior.covar_module, prior.X_inducing
    root = torch.linalg.cholesky(kernel(Z).to_dense())
    return torch.cholesky_solve(kernel(Z, X).to_dense(), root).mT


def mean_at(prior, X, W):
    return prior.mean_module(X) + W @ (
        prior.mu_inducing - prior.mean_module(prior.X_inducing)
    )


def residual(prior, X, W):
    kernel = prior.covar_module
    return kernel(X).to_dense() - W @ kernel(prior.X_inducing, X).to_dense()


def pretrain_em_prior(datasets, mean, kernel, noise, Z, num_em_iterations=16, **unused):
    on_grid = Z is None
    if on_grid:
        Z, index = torch.cat([data.X for data in datasets]).unique(
            dim=0, return_inverse=True
        )
        rows = index.split([len(data.X) for data in datasets])
    mu, Sigma = mean(Z).clone(), kernel(Z).to_dense()
    prior = SimpleNamespace(X_inducing=Z, mean_module=mean, covar_module=kernel)
    for _ in range(num_em_iterations):
        prior.mu_inducing, means, covariance = mu, [], 0
        for i, data in enumerate(datasets):
            if on_grid:
                cross, expected = Sigma[rows[i]], mu[rows[i]]
                S = cross[:, rows[i]]
            else:
                W = weights(prior, data.X)
                cross, expected = W @ Sigma, mean_at(prior, data.X, W)
                S = cross @ W.T + residual(prior, data.X, W)
            root = torch.linalg.cholesky(S + noise * torch.eye(len(S), dtype=S.dtype))
            gain = torch.cholesky_solve(cross, root).T
            means.append(mu + gain @ (data.Y[:, 0] - expected))
            covariance = covariance + Sigma - gain @ cross
        stacked = torch.stack(means)
        mu, Sigma = (
            stacked.mean(0),
            covariance / len(means) + stacked.T.cov(correction=0),
        )
    prior.mu_inducing, prior.Sigma_inducing = mu, (Sigma + Sigma.T) / 2
    return prior


class PriorMean(Mean):
    def __init__(self, prior):
        super().__init__()
        self.prior = prior

    def forward(self, X):
        return mean_at(self.prior, X, weights(self.prior, X))


class PriorKernel(Kernel):
    def __init__(self, prior):
        super().__init__()
        self.prior = prior

    def forward(self, X1, X2, diag=False, **unused):
        prior, kernel = self.prior, self.prior.covar_module
        excess = prior.Sigma_inducing - kernel(prior.X_inducing).to_dense()
        K = (
            kernel(X1, X2).to_dense()
            + weights(prior, X1) @ excess @ weights(prior, X2).mT
        )
        return K.diagonal(dim1=-2, dim2=-1) if diag else K


class EMEmpiricalGaussianProcess(SingleTaskGP):
    @classmethod
    def from_pretrained(cls, prior, X, Y, likelihood):
        modules = {"mean_module": PriorMean(prior), "covar_module": PriorKernel(prior)}
        return cls(X, Y, likelihood=likelihood, outcome_transform=None, **modules)


def minimize(loss, mean, kernel, steps):
    parameters = dict([*mean.named_parameters(), *kernel.named_parameters()])
    closure = ForwardBackwardClosure(loss, parameters)
    scipy_minimize(closure, parameters, options={"maxiter": steps})


def marginal(prior, X, noise):
    W = weights(prior, X)
    S = W @ prior.Sigma_inducing @ W.T + residual(prior, X, W)
    return MultivariateNormal(mean_at(prior, X, W), S + noise * torch.eye(len(S)))


def log_likelihood(prior, datasets, noise):
    each = [
        marginal(prior, d.X, noise).log_prob(d.Y[:, 0]) / len(d.X) for d in datasets
    ]
    return sum(each) / len(each)


def fit_pooled(datasets, mean, kernel, noise):
    """For tasks of one size, as one batch."""
    X, Y = torch.stack([d.X for d in datasets]), torch.stack([d.Y for d in datasets])

    def loss():
        S = kernel(X).to_dense() + noise * torch.eye(X.shape[1])
        return -MultivariateNormal(mean(X), S).log_prob(Y[..., 0]).mean() / X.shape[1]

    minimize(loss, mean, kernel, 50)


def coordinate_ascent_em(datasets, mean, kernel, noise, inducing_points):
    em = torch.no_grad()(
        lambda: pretrain_em_prior(datasets, mean, kernel, noise, inducing_points)
    )
    prior = em()
    minimize(lambda: -log_likelihood(prior, datasets, noise), mean, kernel, 50)
    return em()


def kl_divergence_mvn(mu_p, Sigma_p, mu_q, Sigma_q):
    return kl_divergence(
        MultivariateNormal(mu_p, Sigma_p), MultivariateNormal(mu_q, Sigma_q)
    )


def fit_kernel_to_em_prior(mean, kernel, X, mu, Sigma):
    minimize(
        lambda: kl_divergence_mvn(mu, Sigma, mean(X), kernel(X).to_dense()),
        mean,
        kernel,
        200,
    )
