"""Rules that let BoTorch draw sample paths from empirical kernels and from sums."""

import torch
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import (
    GenKernelFeatures,
    gen_kernel_features,
)
from gpytorch.kernels import AdditiveKernel, ConstantKernel, Kernel, LinearKernel
from torch import Tensor, nn

from botorch_empirical.models.basis import matmul
from botorch_empirical.models.modules import EmpiricalKernel, side_by_side


class _KernelFeatures(FeatureMap):
    """Features whose inner product is a kernel, exactly or on average."""

    def __init__(self, kernel: Kernel, num_outputs: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.num_outputs = num_outputs
        self.batch_shape = kernel.batch_shape
        # BoTorch's rule for ScaleKernel chains onto both.
        self.input_transform = nn.Identity()
        self.output_transform = nn.Identity()


class _ConstantFeature(_KernelFeatures):
    def __init__(self, kernel: ConstantKernel, **_: int) -> None:
        super().__init__(kernel, 1)

    def forward(self, x: Tensor) -> Tensor:
        root = self.kernel.constant.sqrt().reshape(*self.batch_shape, 1, 1)
        return root * torch.ones_like(x[..., :1])


class _LinearFeatures(_KernelFeatures):
    def __init__(self, kernel: LinearKernel, num_inputs: int, **_: int) -> None:
        active = kernel.active_dims
        super().__init__(kernel, num_inputs if active is None else len(active))

    def forward(self, x: Tensor) -> Tensor:
        active = self.kernel.active_dims
        return self.kernel.variance.sqrt() * (x if active is None else x[..., active])


class _SumFeatures(_KernelFeatures):
    def __init__(self, kernel: AdditiveKernel, **sizes: int) -> None:
        parts = [gen_kernel_features(part, **sizes) for part in kernel.kernels]
        super().__init__(kernel, sum(part.num_outputs for part in parts))
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return side_by_side([part(x) for part in self.parts])


class _EmpiricalFeatures(_KernelFeatures):
    """phi^T C^1/2, beside the features of the residual and the additive kernel."""

    root: Tensor

    def __init__(self, kernel: EmpiricalKernel, **sizes: int) -> None:
        root = kernel.root
        if root is None:
            values, vectors = torch.linalg.eigh(kernel.whitened_covariance().detach())
            root = vectors * values.clamp_min(0).sqrt().unsqueeze(-2)
        parts: list[FeatureMap] = []
        if kernel.basis.has_residual:
            parts.append(_ResidualFeatures(kernel, **sizes))
        if kernel.additive is not None:
            parts.append(gen_kernel_features(kernel.additive, **sizes))
        super().__init__(kernel, root.shape[-1] + sum(p.num_outputs for p in parts))
        self.parts = nn.ModuleList(parts)
        self.register_buffer("root", root)

    def forward(self, x: Tensor) -> Tensor:
        learned = matmul(self.kernel.basis(x), self.root)
        return side_by_side([learned, *(part(x) for part in self.parts)])


class _ResidualFeatures(_KernelFeatures):
    """The base kernel's features, less what their values at Z explain."""

    explained: Tensor

    def __init__(self, kernel: EmpiricalKernel, **sizes: int) -> None:
        base = gen_kernel_features(kernel.basis.kernel, **sizes)
        super().__init__(kernel, base.num_outputs)
        self.base = base
        explained = kernel.basis.whiten(base(kernel.basis.points))
        self.register_buffer("explained", explained.detach())

    def forward(self, x: Tensor) -> Tensor:
        residual = self.base(x) - self.kernel.basis(x) @ self.explained
        return self.kernel.residual.sqrt()[..., None, None] * residual


for _kernel, _features in {
    AdditiveKernel: _SumFeatures,
    ConstantKernel: _ConstantFeature,
    EmpiricalKernel: _EmpiricalFeatures,
    LinearKernel: _LinearFeatures,
}.items():
    if (_kernel,) not in GenKernelFeatures.funcs:  # BoTorch's own rule comes first
        GenKernelFeatures.add((_kernel,), _features)
