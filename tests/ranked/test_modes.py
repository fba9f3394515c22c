import torch

from botorch_empirical.data.datasets import pack
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.modes import Estimate, ModeFinder
from botorch_empirical.ranked.pooling import Pooled
from tests.bowls import bowls


def test_one_step_gives_the_moments_of_the_smoothed_tasks_in_use():
    history = bowls(5, 12)
    tasks, noise = pack(history), torch.tensor(0.1).double()
    kernel, X = Materns.isotropic(tasks.X), tasks.X[::7]
    smoothed = torch.cat(
        [
            kernel(X, t.X).to_dense()
            @ torch.linalg.solve(kernel(t.X).to_dense() + noise * torch.eye(12), t.Y)
            for t in history[1:]
        ],
        -1,
    )
    finder = ModeFinder(tasks, Pooled(kernel, noise))
    modes = finder.basis(X) @ finder.modes(Estimate(), torch.arange(5) > 0)
    close = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(modes[:, 0], smoothed.mean(-1), **close)
    torch.testing.assert_close(
        modes[:, 1:] @ modes[:, 1:].T, smoothed.cov(correction=0), **close
    )


def test_the_start_is_the_posterior_mean_of_the_common_function():
    tasks, noise = pack(bowls(5, 12)), torch.tensor(0.1).double()
    kernel, use = Materns.isotropic(tasks.X, 0.3), torch.arange(5) > 0
    finder, seen = ModeFinder(tasks, Pooled(kernel, noise, 0.7)), tasks.select(use)
    related = 0.7 + 0.3 * (seen.task[:, None] == seen.task).double()
    S = kernel(seen.X).to_dense() * related + noise * torch.eye(48)
    cross = 0.7 * kernel(finder.layout.Z, seen.X).to_dense()
    expected = cross @ torch.linalg.solve(S, seen.y)
    torch.testing.assert_close(finder.start(use).moments.mu, expected)
