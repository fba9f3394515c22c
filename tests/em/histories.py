"""Histories drawn from known GPs, and a naive EM to compare with."""

import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch.distributions import MultivariateNormal

from botorch_empirical import ExperimentDataset


def modules(lengthscale=0.4, outputscale=1.0, constant=0.0, d=2):
    mean, kernel = ConstantMean().double(), ScaleKernel(MaternKernel(ard_num_dims=d))
    kernel = kernel.double()
    mean.constant = torch.tensor(constant).double()
    kernel.outputscale = torch.tensor(outputscale).double()
    kernel.base_kernel.lengthscale = torch.tensor(lengthscale).double()
    return mean, kernel


def points(n, d=2):
    return torch.rand(n, d, dtype=torch.float64)


@torch.no_grad()
def draw(inputs, lengthscale=0.4, noise=0.01, trend=0.0):
    """One GP sample for each matrix of inputs, around a shared wave."""
    kernel, datasets = modules(lengthscale, d=inputs[0].shape[1])[1], []
    for X in inputs:
        K = kernel(X).to_dense() + noise * torch.eye(len(X))
        Y = torch.linalg.cholesky(K) @ torch.randn(len(X), 1, dtype=torch.float64)
        datasets.append(ExperimentDataset(X, Y + trend * (6 * X[:, :1]).sin()))
    return datasets


def inputs_of(layout, tasks=6, size=10):
    """Inputs in one of the named arrangements, and inducing points if it needs any."""
    grid = points(size)
    lengths = [size, 1, *torch.randint(2, size, (tasks - 2,)).tolist()]
    subset = lambda n: grid[torch.randperm(size)[:n]]  # noqa: E731
    inputs = {
        "grid": lambda: [subset(size) for _ in lengths],
        "prefix": lambda: [grid[:n] for n in lengths],
        "ragged": lambda: [subset(size // 2 + i % 2) for i in range(tasks)],
        "patterns": lambda: [grid[i % 3 :: 2] for i in range(tasks + 1)],
        "repeats": lambda: [grid[torch.randint(size, (n + 4,))] for n in lengths],
        "inducing": lambda: [points(2 * n) for n in lengths],
        "wider": lambda: [grid[: min(n, size - 2)] for n in lengths],
    }[layout]()
    return inputs, grid if layout in ("inducing", "wider") else None


def marginal(data, mean, kernel, Z, mu, Sigma, noise):
    """The task's distribution, and the weights that interpolate it from Z."""
    cross = kernel(data.X, Z).to_dense()
    W = torch.linalg.solve(kernel(Z).to_dense(), cross.T).T
    variances = noise * torch.ones_like(data.Y) if data.Yvar is None else data.Yvar
    S = kernel(data.X).to_dense() - W @ cross.T + W @ Sigma @ W.T
    S = (S + S.T) / 2 + torch.diag(variances[:, 0])
    return MultivariateNormal(mean(data.X) + W @ (mu - mean(Z)), S), W


def parts_of(prior):
    moments = prior.X_inducing, prior.mu_inducing, prior.Sigma_inducing
    return prior.mean_module, prior.covar_module, *moments, prior.likelihood_noise


def log_likelihood(datasets, *parts):
    """Per observation."""
    total = sum(marginal(data, *parts)[0].log_prob(data.Y[:, 0]) for data in datasets)
    return total / sum(len(data.X) for data in datasets)


@torch.no_grad()
def held_out(datasets, prior):
    """The log-likelihood per observation, and the coverage of one-step intervals."""
    scores = []
    for data in datasets:
        normal = marginal(data, *parts_of(prior))[0]
        scores.append(torch.linalg.solve(normal.scale_tril, data.Y[:, 0] - normal.mean))
    coverage = (torch.cat(scores).abs() < 1.96).double().mean()
    return float(log_likelihood(datasets, *parts_of(prior))), float(coverage)


def naive_em(datasets, mean, kernel, Z, noise, steps, **options):
    """EM as in the textbook, with each task's full posterior."""
    m, K, M, n = mean(Z), kernel(Z).to_dense(), len(Z), len(datasets)
    naive = options.get("init_mode") == "naive"
    mu, Sigma = (0 * m, torch.eye(M).double()) if naive else (m, K)
    centre, objective = Sigma, []
    for _ in range(steps):
        parts, means, covariances = (mean, kernel, Z, mu, Sigma, noise), [], []
        objective.append(log_likelihood(datasets, *parts).item())
        for data in datasets:
            normal, W = marginal(data, *parts)
            gain = Sigma @ W.T @ normal.precision_matrix
            means.append(mu + gain @ (data.Y[:, 0] - normal.mean))
            covariances.append(Sigma - gain @ W @ Sigma)
        mu = sum(means) / n
        if options.get("use_mean_prior"):
            data_precision, precision = n * Sigma.inverse(), centre.inverse()
            total = data_precision @ mu + precision @ m
            mu = torch.linalg.solve(data_precision + precision, total)
        scatter = sum(covariances) + sum(torch.outer(u - mu, u - mu) for u in means)
        Sigma = scatter / n
        if options.get("use_covar_prior"):
            strength = options.get("iw_nu", M + 2) + M + 1
            Sigma = (scatter + strength * centre) / (n + strength)
        a = options.get("covariance_shrinkage", 0)
        Sigma = (1 - a) * Sigma + a * Sigma.trace() / K.trace() * K
    return mu, Sigma, objective
