"""From fitted mixtures to a family, and from several families to one."""

from dataclasses import replace

import torch
from torch import Tensor

from botorch_empirical.curves.blend import Blend
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.grid import Grid
from botorch_empirical.curves.mixture import Components
from botorch_empirical.gaussian import diagonal

NOISES = tuple(1e-2 / 16**i for i in range(6))  # variances, for standardised curves
NOISIER_WEIGHT = 0.01


def as_family(grid: Grid, components: Components, **settings: Tensor) -> CurveFamily:
    """A pool of one mixture, with these settings of its `Blend`."""
    root, noise = signal_and_noise(components.covariance, components.white)
    m, ones = grid.outputs, noise.new_ones
    prior = components.weights[None, :, None].repeat(1, 1, m)
    trust, switch, inflation, doubt = (value * ones(1, m) for value in (1, 0, 1, 0))
    blend = Blend(ones(1), ones(1) * m > 1, prior, trust, switch, inflation, doubt)
    return CurveFamily(grid, components.mean, root, noise, blend._replace(**settings))


def with_noisier(grid: Grid, components: Components) -> Components:
    """Add the whole mixture as one rare component at each noise well above its own.

    A component's one scale multiplies signal and noise. Without these, the noise of
    a curve that is rougher than all of the history would be taken for signal.
    """
    weights, mean, covariance, white = components
    noisiest = min(
        diagonal(white)[:, grid.output == output].median(1).values.max()
        for output in range(grid.outputs)
    )
    levels = mean.new_tensor([level for level in NOISES if level > 4 * noisiest])
    added = torch.diag_embed(levels[:, None].expand(-1, mean.shape[1]))
    rare, centre = torch.full_like(levels, NOISIER_WEIGHT), weights @ mean
    between = (mean - centre).T * weights @ (mean - centre)
    whole = torch.tensordot(weights, covariance, 1) + between
    return Components(
        torch.cat([weights * (1 - rare.sum()), rare]),
        torch.cat([mean, centre.expand(len(levels), -1)]),
        torch.cat([covariance, whole + added]),
        torch.cat([white, torch.tensordot(weights, white, 1) + added]),
    )


def signal_and_noise(covariance: Tensor, white: Tensor) -> tuple[Tensor, Tensor]:
    """`C x M` noise variances, and roots of what they leave of the covariances.

    A tenth of the noise stays in the signal in every direction, so that values
    given as exact never contradict the prior.
    """
    deviation = diagonal(white).sqrt().unsqueeze(-1)
    # Noise that outputs have in common stays in the signal.
    own = torch.linalg.eigvalsh(white / deviation / deviation.mT)[:, :1, None]
    deviation = deviation * (0.9 * own).clamp_min(1e-6).sqrt()
    values, vectors = torch.linalg.eigh(covariance / deviation / deviation.mT)
    root = deviation * vectors * (values - 1).clamp_min(1 / 9).sqrt().unsqueeze(-2)
    return root, deviation.squeeze(-1).square()


def pool(families: list[CurveFamily], shares: list[float]) -> CurveFamily:
    """The pool of families on one grid, with weights in these proportions."""
    families = _equally_many(families)
    blends = [
        family.blend._replace(share=family.blend.share * share / sum(shares))
        for family, share in zip(families, shares, strict=True)
    ]
    return replace(
        families[0],
        mean=torch.cat([family.mean for family in families]),
        root=torch.cat([family.root for family in families]),
        noise=torch.cat([family.noise for family in families]),
        blend=Blend(*map(torch.cat, zip(*blends, strict=True))),
    )


def independent(grid: Grid, families: list[CurveFamily]) -> CurveFamily:
    """One family whose outputs are those of the given ones, unrelated."""
    families = _equally_many(families)
    roots = zip(*(family.root for family in families), strict=True)
    share, joint, *by_output = zip(*(family.blend for family in families), strict=True)
    return CurveFamily(
        grid,
        torch.cat([family.mean for family in families], -1),
        torch.stack([torch.block_diag(*blocks) for blocks in roots]),
        torch.cat([family.noise for family in families], -1),
        Blend(share[0], joint[0], *(torch.cat(parts, -1) for parts in by_output)),
    )


def in_units(family: CurveFamily, centre: Tensor, unit: Tensor) -> CurveFamily:
    """The family of `centre + unit * y`, for m centres and units."""
    output = family.grid.output
    return replace(
        family,
        mean=centre[output] + unit[output] * family.mean,
        root=unit[output, None] * family.root,
        noise=unit[output].square() * family.noise,
    )


def _equally_many(families: list[CurveFamily]) -> list[CurveFamily]:
    """The same families, with components repeated until all have equally many."""
    size = max(family.blend.prior.shape[1] for family in families)
    widened = []
    for family in families:
        E, C, _ = family.blend.prior.shape
        source = torch.arange(size, device=family.mean.device) % C
        prior = (family.blend.prior / source.bincount()[:, None])[:, source]
        mean, root, noise = (
            part.unflatten(0, (E, C))[:, source].flatten(0, 1)
            for part in (family.mean, family.root, family.noise)
        )
        blend = family.blend._replace(prior=prior)
        widened.append(replace(family, mean=mean, root=root, noise=noise, blend=blend))
    return widened
