import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm, rankdata

from botorch_empirical import ExperimentDataset
from botorch_empirical.data.datasets import pack
from botorch_empirical.ranked.scores import Ranking

outcomes = st.lists(
    st.lists(st.integers(-3, 3), min_size=1, max_size=9), min_size=1, max_size=5
)


def ranking(values):
    columns = [torch.tensor(v).double()[:, None] for v in values]
    return Ranking(pack([ExperimentDataset(Y, Y) for Y in columns]))


@given(outcomes)
def test_scores_match_scipy_with_ties(values):
    expected = np.concatenate([norm.ppf((rankdata(v) - 0.5) / len(v)) for v in values])
    np.testing.assert_allclose(ranking(values).scores(), expected, atol=1e-12)


@given(outcomes)
def test_quantiles_match_numpy(values):
    levels = np.linspace(0, 1, 7)
    expected = [np.quantile(v, levels, method="hazen") for v in values]
    np.testing.assert_allclose(
        ranking(values).quantiles(torch.tensor(levels)), expected, atol=1e-12
    )


@given(outcomes)
def test_exactly_the_tasks_that_vary_have_a_spread(values):
    varies = [len(set(v)) > 1 for v in values]
    assert (
        ranking(values).varies.tolist()
        == (ranking(values).spreads > 0).tolist()
        == varies
    )
