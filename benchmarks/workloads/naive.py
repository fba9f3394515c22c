"""Baselines from textbook formulas, for the calls that BoTorch has no match for.

The likelihood takes one task at a time, and the fit runs L-BFGS on GPyTorch's raw
parameters with gradients from autograd.
"""

import torch
from botorch.optim.closures import ForwardBackwardClosure
from botorch.optim.core import scipy_minimize
from torch.distributions import MultivariateNormal


def marginal(prior, X, noise):
    mean, kernel, Z = prior.mean_module, prior.covar_module, prior.X_inducing
    cross = kernel(Z, X).to_dense()
    W = torch.cholesky_solve(cross, torch.linalg.cholesky(kernel(Z).to_dense())).mT
    S = W @ prior.Sigma_inducing @ W.T + kernel(X).to_dense() - W @ cross
    return MultivariateNormal(
        mean(X) + W @ (prior.mu_inducing - mean(Z)), S + noise * torch.eye(len(S))
    )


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

    parameters = dict([*mean.named_parameters(), *kernel.named_parameters()])
    closure = ForwardBackwardClosure(loss, parameters)
    scipy_minimize(closure, parameters, options={"maxiter": 50})
