"""The posterior of a curve: a mixture of multivariate Student-t distributions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import scipy.special
import torch
from botorch.posteriors import Posterior
from botorch.sampling import IIDNormalSampler, MCSampler, SobolQMCNormalSampler
from botorch.sampling.get_sampler import GetSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Size, Tensor
from torch.quasirandom import SobolEngine

from botorch_empirical.curves.blend import Belief, Blend
from botorch_empirical.curves.student import StudentMixture, on_host


@dataclass(eq=False, repr=False)
class CurvePosterior(Posterior):
    """The distribution of m outputs at q steps, for a batch of curves.

    Each of the C components is flat, with N = q m entries in order of step.

    Attributes:
        blend: The pool that the components belong to.
        belief: Their weights and scales.
        location: Their `batch x C x N` means.
        spread: Their `batch x C x N` variances before scaling.
        make_root: Gives `batch x C x N x (n + N)` roots of the covariances. Curves
            that are prefixes of the same n values share them.
        unseen: `batch x n` marks on the columns that count for each curve.
    """

    blend: Blend
    belief: Belief
    location: Tensor
    spread: Tensor
    make_root: Callable[[], Tensor]
    unseen: Tensor

    @cached_property
    def marginals(self) -> StudentMixture:
        """The `batch x q x m` distributions of single values."""
        weights, scale, dof = (part.mT.unsqueeze(-3) for part in self.belief)
        location, spread = (
            part.mT.unflatten(-2, (-1, self._outputs))
            for part in (self.location, self.spread)
        )
        return StudentMixture(weights, location, scale * spread, dof)

    @cached_property
    def mean(self) -> Tensor:
        return self._weighted(self.belief.weights, self.location)

    @property
    def variance(self) -> Tensor:
        weights, scale, dof = self.belief
        within = self._weighted(weights * scale * dof / (dof - 2), self.spread)
        offsets = self.location - self.mean.flatten(-2).unsqueeze(-2)
        return within + self._weighted(weights, offsets.square_())

    def _weighted(self, weights: Tensor, values: Tensor) -> Tensor:
        """The `batch x q x m` sums over components, without a `batch x C x N` copy."""
        by_output = values.unflatten(-1, (-1, self._outputs))
        return torch.einsum("...cm,...cqm->...qm", weights, by_output)

    def cdf(self, value: Tensor) -> Tensor:
        """The chance that each of the `batch x q x m` values is at most `value`."""
        return self.marginals.cdf(value)

    def density(self, value: Tensor) -> Tensor:
        return _each(lambda y: self.marginals.log_prob(y).exp(), value)

    def quantile(self, value: Tensor | float) -> Tensor:
        """`batch x q x m` quantiles, after a leading dimension for several levels."""
        return _each(self.marginals.quantile, torch.as_tensor(value, dtype=self.dtype))

    @cached_property
    def distribution(self) -> MultivariateNormal:
        """The Gaussian with the same mean and covariance."""
        q, m = self._shape[-2:]
        weights, scale, dof = (part.tile(q) for part in self.belief)
        columns = torch.nn.functional.pad(self.unseen, (0, q * m), value=1.0)
        root = self._root * columns[..., None, None, :]
        root = root * (weights * scale * dof / (dof - 2)).sqrt().unsqueeze(-1)
        mean = self.mean.flatten(-2)
        E, C = self.blend.prior.shape[:2]
        offsets = (self.location - mean.unsqueeze(-2)).unflatten(-2, (E, C))
        share, weights = self.blend.share[:, None], weights.unflatten(-2, (E, C))
        centres = (weights * offsets).sum(-2) / share
        offsets = weights.sqrt() * (offsets - centres.unsqueeze(-2))
        output = torch.arange(m, device=self.device).tile(q)
        linked = self.blend.joint[:, None, None] | (output[:, None] == output)
        covariance = (root @ root.mT).sum(-3) + (offsets.mT @ offsets * linked).sum(-3)
        covariance = DenseLinearOperator(covariance + centres.mT @ (share * centres))
        if m == 1:
            return MultivariateNormal(mean, covariance)
        return MultitaskMultivariateNormal(self.mean, covariance)

    def rsample(self, sample_shape: Size | None = None) -> Tensor:
        sample_shape = Size([1]) if sample_shape is None else Size(sample_shape)
        shape = sample_shape + self.base_sample_shape
        base_samples = torch.randn(shape, dtype=self.dtype, device=self.device)
        return self.rsample_from_base_samples(sample_shape, base_samples)

    def rsample_from_base_samples(
        self, sample_shape: Size, base_samples: Tensor
    ) -> Tensor:
        """Draws from standard normals, the first of which pick component and scale."""
        (q, m), batch = self._shape[-2:], self.batch_shape
        base = base_samples.reshape(sample_shape.numel(), batch.numel(), -1).to(
            self.dtype
        )
        chosen, factor = self._choose(
            torch.special.ndtr(base[..., : 1 + 2 * m].double())
        )
        unseen = self._flat(self.unseen, 1)
        shocks = base[..., 1 + 2 * m :]
        if unseen.shape[-1]:
            shocks = shocks * torch.nn.functional.pad(unseen, (0, q * m), value=1.0)
        root = self._root
        shared = root.shape[:-3].numel() == 1
        root = root.reshape(root.shape[-3:]) if shared else self._flat(root, 3)
        noise = shocks.new_zeros(*base.shape[:2], q, m)
        for c in chosen.unique().tolist():
            picked = chosen == c
            rows = picked.any(-1).nonzero(as_tuple=True)
            if shared:
                drawn = shocks[rows] @ root[c].T
            else:
                drawn = (root[rows[1], c] @ shocks[rows].unsqueeze(-1)).squeeze(-1)
            noise[rows] += drawn.view(-1, q, m) * picked[rows].unsqueeze(-2)
        location = self._flat(self.location, 2).unflatten(-1, (q, m))
        curve = torch.arange(len(location), device=self.device)[:, None]
        output = torch.arange(m, device=self.device)
        draws = location[curve, chosen, :, output].mT + factor.unsqueeze(-2) * noise
        return draws.reshape(sample_shape + self._shape)

    def _choose(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """`S x curves x m` components and factors on their Gaussian draws."""
        m, (E, C) = self._outputs, self.blend.prior.shape[:2]
        weights, scale, dof = (self._flat(part, 2) for part in self.belief)
        ends = self.blend.share.double().cumsum(0)[:-1]
        member = torch.bucketize(uniform[..., :1].contiguous(), ends)
        pick, size = (
            part[..., :1].where(self.blend.joint[member], part)
            for part in uniform[..., 1:].split(m, -1)
        )
        curve = torch.arange(len(weights), device=self.device)[:, None]
        output = torch.arange(m, device=self.device)
        ladder = (
            weights.detach().unflatten(1, (E, C)).cumsum(2)[curve, member, :, output]
        )
        below = ladder[..., :-1] < pick.unsqueeze(-1) * ladder[..., -1:]
        chosen = member * C + below.sum(-1)
        scale, half = scale[curve, chosen, output], dof[curve, chosen, output] / 2
        gamma = on_host(scipy.special.gammaincinv, half, size.clamp(1e-15, 1 - 1e-15))
        return chosen, (scale * half / gamma.to(scale)).sqrt()

    def _flat(self, values: Tensor, event_dims: int) -> Tensor:
        """With one dimension for the whole batch."""
        event = values.shape[-event_dims:]
        return values.expand(self.batch_shape + event).reshape(
            self.batch_shape.numel(), *event
        )

    @cached_property
    def _root(self) -> Tensor:
        return self.make_root().to(self.dtype)

    @property
    def _outputs(self) -> int:
        return self.blend.prior.shape[-1]

    @property
    def _shape(self) -> Size:
        return self.batch_shape + (
            self.location.shape[-1] // self._outputs,
            self._outputs,
        )

    def _extended_shape(self, sample_shape: Size = Size()) -> Size:  # noqa: B008
        return sample_shape + self._shape

    @property
    def batch_shape(self) -> Size:
        return self.location.shape[:-2]

    @property
    def base_sample_shape(self) -> Size:
        width = 1 + 2 * self._outputs + self.unseen.shape[-1] + self.location.shape[-1]
        return self.batch_shape + (width,)

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    @property
    def device(self) -> torch.device:
        return self.location.device

    @property
    def dtype(self) -> torch.dtype:
        return self.location.dtype


def _each(function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    if value.numel() == 1:
        return function(value.reshape(()))
    return torch.stack([function(one) for one in value])


@GetSampler.register(CurvePosterior)
def _sampler(
    posterior: CurvePosterior, sample_shape: Size, *, seed: int | None = None
) -> MCSampler:
    fits = posterior.base_sample_shape[-1] <= SobolEngine.MAXDIM
    return (SobolQMCNormalSampler if fits else IIDNormalSampler)(sample_shape, seed)
