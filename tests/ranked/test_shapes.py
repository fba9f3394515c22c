import pytest
import torch
from torch.distributions import Normal

from botorch_empirical import ExperimentDataset
from botorch_empirical.data.datasets import pack
from botorch_empirical.ranked.scores import Ranking
from botorch_empirical.ranked.shapes import Maps, Shapes, systematic_sample

NORMAL = Normal(torch.tensor(0.0).double(), 1.0)


def shapes_of(link):
    columns = [link(NORMAL.sample((500, 1))) + 0.1 * i for i in range(6)]
    return Shapes.fit(Ranking(pack([ExperimentDataset(Y, Y) for Y in columns])))


def log_joint(shapes, gains):
    """Of each map, for independent standard normal scores."""
    maps, log_weight = shapes.propose(gains)
    scores, log_slope = maps.scores(gains.unsqueeze(-2))
    return maps, log_weight + (NORMAL.log_prob(scores) + log_slope).sum(-1)


@pytest.mark.parametrize("link", [torch.clone, torch.sinh, lambda z: -(-z).exp()])
def test_fitted_maps_follow_the_link(link):
    shapes = shapes_of(link)
    scores = torch.linspace(-1.5, 1.5, 7).double()
    first = Maps(shapes.shapes[0], shapes.levels[0], shapes.scales[0])
    torch.testing.assert_close(first.gains(scores)[0], link(scores), atol=0.2, rtol=0.2)


def test_scores_invert_gains_with_the_opposite_slope():
    maps, _ = shapes_of(torch.sinh).propose(torch.tensor([0.2, 1.0, -3.0]).double())
    scores = torch.tensor([-5.1, -0.3, 2.2]).double().expand(len(maps.level), -1)
    gains, log_slope = maps.gains(scores)
    torch.testing.assert_close(maps.scores(gains), (scores, -log_slope))


def test_the_weights_give_a_density_of_two_gains():
    axis = torch.linspace(-6, 6, 30, dtype=torch.float64)
    pairs = torch.cartesian_prod(axis, axis + 0.2)
    density = log_joint(shapes_of(torch.clone), pairs)[1].logsumexp(-1).exp()
    assert 0.8 < density.sum() * (axis[1] - axis[0]) ** 2 < 1.05


def test_the_averaged_map_finds_a_new_level_and_scale():
    scores = NORMAL.icdf(torch.linspace(0.01, 0.99, 60).double())
    gains = 1000 + 50 * scores.sinh()
    maps, weights = log_joint(shapes_of(torch.sinh), gains)
    knots, values = maps.take(systematic_sample(weights.softmax(-1), 64)).averaged(
        gains
    )
    assert (knots.diff() > 0).all()
    assert (values[torch.searchsorted(knots, gains)] - scores).abs().mean() < 0.2


def test_systematic_sample_follows_the_weights():
    weights = torch.rand(3, 50, dtype=torch.float64).softmax(-1)
    counts = torch.nn.functional.one_hot(systematic_sample(weights, 200), 50).sum(1)
    assert (counts - 200 * weights).abs().max() <= 1
