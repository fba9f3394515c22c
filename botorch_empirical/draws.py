"""Samples and seeded draws. Made on the CPU, they are the same on every device."""

import torch
from torch import Tensor


def evenly(size: int, count: int) -> Tensor:
    """`count` evenly spaced indices below `size`, with the first and the last."""
    return torch.linspace(0, size - 1, count, device="cpu").long()


def seeded(seed: int = 0) -> torch.Generator:
    """A private generator, which leaves the global random state alone."""
    return torch.Generator().manual_seed(seed)


def new_seed(generator: torch.Generator, limit: int = 2**31) -> int:
    return int(torch.randint(limit, (), generator=generator, device="cpu"))


def integers(n: int, limit: int, generator: torch.Generator, like: Tensor) -> Tensor:
    """`n` whole numbers below `limit`, on the device of `like`."""
    return torch.randint(limit, (n,), generator=generator, device="cpu").to(like.device)


def permutation(n: int, generator: torch.Generator, like: Tensor) -> Tensor:
    return shuffles(1, n, generator, like)[0]


def shuffles(count: int, n: int, generator: torch.Generator, like: Tensor) -> Tensor:
    """`count x n` orders."""
    orders = torch.empty(count, n, dtype=torch.long, device="cpu")
    for order in orders:
        torch.randperm(n, generator=generator, out=order, device="cpu")
    return orders.to(like.device)


def uniform(n: int, generator: torch.Generator, like: Tensor) -> Tensor:
    return torch.rand(n, generator=generator, device="cpu").to(like)


def normal(shape: tuple[int, ...], generator: torch.Generator, like: Tensor) -> Tensor:
    draws = torch.randn(shape, generator=generator, dtype=like.dtype, device="cpu")
    return draws.to(like)
