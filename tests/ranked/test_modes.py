import torch

from botorch_empirical.data.datasets import pack
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.modes import Estimate, ModeFinder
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
    finder = ModeFinder(tasks, kernel, noise)
    modes = finder.basis(X) @ finder.modes(Estimate(), torch.arange(5) > 0)
    close = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(modes[:, 0], smoothed.mean(-1), **close)
    torch.testing.assert_close(
        modes[:, 1:] @ modes[:, 1:].T, smoothed.cov(correction=0), **close
    )
