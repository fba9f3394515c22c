"""The workflow on a GPU gives the results that it gives on the CPU."""

import pytest
import torch

from botorch_empirical import ExperimentDataset, fit_prior, suggest
from tests.bowls import OPTIMUM, bowl, bowl_prior, bowls, forecast

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(task):
    return ExperimentDataset(task.X.cuda(), task.Y.cuda())


def test_fit_condition_and_suggest():
    prior = fit_prior([on_gpu(task) for task in bowls()])
    found, x = forecast(prior, on_gpu(bowl(100))), suggest(prior)
    assert found.is_cuda and x.is_cuda
    expected = forecast(bowl_prior(), bowl(100))
    torch.testing.assert_close(found.cpu(), expected, atol=0.05, rtol=0)
    assert (x.cpu() - OPTIMUM).norm() < 0.15
