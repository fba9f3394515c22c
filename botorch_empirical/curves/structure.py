"""The covariance that an estimate is shrunk towards: a weighted sum of simple ones."""

import torch
from torch import Tensor

from botorch_empirical.gaussian import (
    add_diagonal,
    cholesky,
    diagonal,
    inverse,
    solve_transposed,
)

PHASES = 5  # the stretches of a curve that have a roughness of their own


def atoms(steps: Tensor) -> Tensor:
    """`J x M x M` covariances at M steps, each with a largest variance of one.

    They are a level; noise, walks and fading slopes for each phase; smooth
    stationary curves; and mixtures of exponential decays.
    """
    distinct, index = steps.unique(return_inverse=True)
    t = (distinct - distinct[0]) / (distinct[-1] - distinct[0]).clamp_min(1e-300)
    width = torch.gradient(t)[0] if len(t) > 1 else torch.ones_like(t)
    ones = t.new_ones(len(t), len(t))
    forward, backward = ones.tril(), ones.triu()
    found = [ones, torch.diag(ones[0]), _walk((forward * width) @ forward, width)]
    for phase in range(PHASES):
        share = (1 - (t.sqrt() * (PHASES - 1) - phase).abs()).clamp_min(0)
        found.append(torch.diag(share))
        paths = forward, backward, (backward * width) @ backward
        found += [_walk(path, share * width) for path in paths]
    for lengthscale in (0.03, 0.1, 0.3, 1.0):
        r = 5**0.5 * (t[:, None] - t).abs() / lengthscale
        found.append((1 + r + r**2 / 3) * (-r).exp())
    found += [rate / (t[:, None] + t + rate) for rate in (0.03, 0.3)]
    stacked = torch.stack(found)
    largest = diagonal(stacked).amax(-1)
    return (stacked / largest[:, None, None])[largest > 0][:, index][:, :, index]


def _walk(path: Tensor, rate: Tensor) -> Tensor:
    """The covariance of `path @ shocks`, for independent shocks of these variances."""
    return (path * rate) @ path.T


class Structure:
    """Covariances `sum_j theta_j[output, output'] atom_j + floor I` at M knots.

    Weights theta have the shape `C x J x m x m`, for C covariances at once.
    """

    def __init__(self, steps: Tensor, output: Tensor, floor: Tensor) -> None:
        self.floor, self.size, self.outputs = floor, len(steps), int(output.max()) + 1
        flat = atoms(steps).flatten(1)
        apart = (steps[:, None] != steps).flatten()
        self.is_white = (flat[:, apart] == 0).all(-1)
        self.is_white[0] = False  # the level, which passes if there is only one step
        pair = (output[:, None] * self.outputs + output).flatten()
        self.entries = [(pair == i).nonzero()[:, 0] for i in range(self.outputs**2)]
        self.blocks = [flat[:, entries] for entries in self.entries]

    def start(self) -> Tensor:
        """Equal weights for one covariance."""
        J, identity = len(self.blocks[0]), torch.eye(self.outputs).to(self.floor)
        return identity.expand(1, J, -1, -1) / J

    def covariance(self, theta: Tensor) -> Tensor:
        flat = theta.new_empty(len(theta), self.size**2)
        for i, (entries, block) in enumerate(
            zip(self.entries, self.blocks, strict=True)
        ):
            flat[:, entries] = theta.flatten(2)[..., i] @ block
        return add_diagonal(flat.view(-1, self.size, self.size), self.floor)

    def white(self, theta: Tensor) -> Tensor:
        """The part of `covariance` that is independent from step to step."""
        return self.covariance(theta * self.is_white[:, None, None])

    def fit(self, theta: Tensor, sample: Tensor, steps: int) -> Tensor:
        """Weights under which `C x M x M` sample covariances are more likely."""
        for _ in range(steps):
            precision, _ = inverse(self.covariance(theta))
            seen, expected = map(
                self._traces, (precision @ sample @ precision, precision)
            )
            theta = variance_components_step(theta, seen, expected)
        return theta

    def _traces(self, matrices: Tensor) -> Tensor:
        flat = matrices.flatten(1)
        pairs = zip(self.entries, self.blocks, strict=True)
        traces = torch.stack(
            [flat[:, entries] @ block.T for entries, block in pairs], -1
        )
        return traces.unflatten(-1, (self.outputs, self.outputs))


def variance_components_step(theta: Tensor, seen: Tensor, expected: Tensor) -> Tensor:
    """The solution of `new @ expected @ new = theta @ seen @ theta`.

    With P the current precision and S the sample covariance, `seen` holds
    tr(P S P atom) and `expected` tr(P atom). The step never lowers the likelihood,
    and is indifferent to the scale of each atom.
    """
    if theta.shape[-1] == 1:
        return (theta * (seen.clamp_min(0) / expected).sqrt()).clamp_min(1e-14)
    # An atom can vanish on the knots of one output.
    L = cholesky(add_diagonal(expected, 1e-9 * diagonal(expected).abs() + 1e-6))
    values, vectors = torch.linalg.eigh(L.mT @ theta @ seen @ theta @ L)
    half = vectors * values.clamp_min(0).pow(0.25).unsqueeze(-2)
    half = solve_transposed(L, half)
    new = half @ half.mT
    return add_diagonal(new, 1e-6 * diagonal(new) + 1e-14)
