import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, Normal, StudentT

from botorch_empirical.selection.compare import closed_form_mmd
from botorch_empirical.selection.mixtures import student_mixture, warped_mixture
from botorch_empirical.selection.sequential import Forecast


def assert_scores_like(mixture, draws):
    weights, means, variances = mixture
    a, b = draws.chunk(2)
    for y in -1.0, 0.3, 2.0:
        forecast, found, sampled = Forecast(weights, y - means, variances, 0, 0), 0, 0
        for h in 0.1, 0.5, 2.0:
            found += float(closed_form_mmd(forecast, h)) / 3
            own, cross = (torch.exp(-((a - c) ** 2) / (2 * h * h)) for c in (b, y))
            sampled += float(1 + own.mean() - 2 * cross.mean()) / 3
        assert found == pytest.approx(sampled, abs=0.025)


def test_student_mixture():
    weights, location = torch.rand(24).softmax(0), 0.5 * torch.randn(24)
    scale, dof = (0.5 * torch.randn(24)).exp(), torch.full((24,), 4.0)
    exact = MixtureSameFamily(Categorical(weights), StudentT(dof, location, scale))
    mixture = student_mixture(weights[None], location, scale.square(), dof)
    assert_scores_like(mixture, exact.sample((100_000,)))


@pytest.mark.parametrize(
    "warp", [torch.sinh, lambda z: 2 * z + 1, lambda z: (z / 2).exp()]
)
def test_warped_mixture(warp):
    weights, mean, scale = (
        torch.rand(5).softmax(0),
        0.3 * torch.randn(5),
        0.5 + torch.rand(5),
    )
    exact = MixtureSameFamily(Categorical(weights), Normal(mean, scale))
    mixture = warped_mixture(weights[:, None], mean[:, None], scale[:, None] ** 2, warp)
    assert_scores_like(mixture, warp(exact.sample((200_000,))))
