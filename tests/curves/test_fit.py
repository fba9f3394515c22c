import pytest
import torch
from torch.testing import assert_close

from botorch_empirical import (
    EmpiricalPrior,
    ExperimentDataset,
    LowRankPrior,
    fit_prior,
    sliding_windows,
    suggest,
)
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.mixture import MixtureEM
from botorch_empirical.curves.structure import Structure
from botorch_empirical.curves.table import effective_count, subsample, tabulate
from botorch_empirical.data.datasets import Tasks, pack
from tests.curves.simulated import (
    STEPS,
    cut_off,
    error_and_coverage,
    family,
    fit,
    joint_family,
    losses,
    two_outputs,
)


def irregular():
    X = torch.rand(100, 10, 1, dtype=torch.float64)
    return list(map(ExperimentDataset, X, losses(100, X), strict=True))


def stretches():
    """No curve is complete, but together they cover the range."""
    rows = [slice(i % 11, i % 11 + 10) for i in range(150)]
    pairs = zip(losses(150), rows, strict=True)
    return [ExperimentDataset(STEPS[r], y[r]) for y, r in pairs]


def halving():
    """Successive halving: one curve in 27 is complete."""
    stops = [
        2 + 3 * (i % 3 == 0) + 5 * (i % 9 == 0) + 10 * (i % 27 == 0) for i in range(400)
    ]
    pairs = zip(losses(400), stops, strict=True)
    return [ExperimentDataset(STEPS[:n], y[:n]) for y, n in pairs]


def long():
    X = torch.linspace(0, 1, 400, dtype=torch.float64).unsqueeze(-1)
    return [
        ExperimentDataset(X[:: 1 + i % 2], y[:: 1 + i % 2])
        for i, y in enumerate(losses(12, X))
    ]


def known_noise():
    return [ExperimentDataset(STEPS, y, torch.full_like(y, 2e-5)) for y in losses(30)]


def test_early_stopped_curves_are_forecast_well():
    error, coverage = error_and_coverage(family())
    assert error < 0.2 and 0.92 < coverage < 0.985


@pytest.mark.parametrize("history", [irregular, stretches, halving, long, known_noise])
def test_other_layouts_are_forecast_well(history):
    error, coverage = error_and_coverage(fit(history()))
    assert error < 0.35 and coverage > 0.92


@pytest.mark.parametrize("seed", range(3))
def test_irregular_curves_get_honest_intervals(seed):
    X = torch.rand(50, 40, 1, generator=torch.Generator().manual_seed(seed)).double()
    prior = fit(list(map(ExperimentDataset, X, losses(50, X, seed), strict=True)))
    assert 0.92 < error_and_coverage(prior)[1] < 0.99


def test_few_curves_give_honest_intervals_after_the_first_step():
    X = torch.linspace(0, 1, 40, dtype=torch.float64).unsqueeze(-1)

    def jumping(count, seed):
        """Some jump far right after a first value that does not show it."""
        generator = torch.Generator().manual_seed(seed)
        size = torch.randn(2, count, 1, 1, generator=generator).prod(0).exp()
        return losses(count, X, seed) + size * (1 - (-40 * X).exp())

    def coverage(seed):
        prior = fit([ExperimentDataset(X, y) for y in jumping(10, seed)])
        rest = prior.condition(X[:1], Y[:, :1]).posterior(X[1:], observation_noise=True)
        return ((rest.cdf(Y[:, 1:]) - 0.5).abs() < 0.475).double().mean()

    Y = jumping(300, 99)
    assert 0.925 < sum(map(coverage, range(4))) / 4 < 0.98


@pytest.mark.parametrize("noise", [0.01, 0.05])
def test_noise_that_the_history_lacks_is_not_taken_for_signal(noise):
    """The yardstick is a prior whose history had that noise."""
    Y = losses(200, seed=9, noise=noise)

    def error_and_deviation(history_noise):
        prior = fit(cut_off(losses(40, noise=history_noise)))
        final = prior.condition(STEPS[:7], Y[:, :7]).posterior(STEPS[-1:])
        error = (final.mean - Y[:, -1:]).abs().mean()
        return torch.stack([error, final.variance.sqrt().median()])

    assert (error_and_deviation(0.0) < 1.5 * error_and_deviation(noise)).all()


def test_windows_of_a_seasonal_series_are_forecast_as_by_their_sample_moments():
    t = torch.arange(400, dtype=torch.float64)
    series = 2e-4 * t**2 + torch.sin(t / 2) + 0.05 * torch.randn_like(t)
    X = torch.linspace(0, 1, 60, dtype=torch.float64).unsqueeze(-1)
    windows = [ExperimentDataset(X, w.Y) for w in sliding_windows(series[:340], 60, 3)]

    def error(prior):
        model = prior.condition(X[:30], series[340:370, None])
        return (model.posterior(X[30:]).mean[:, 0] - series[370:]).abs().mean()

    assert error(fit(windows)) < 1.2 * error(LowRankPrior.fit(windows))


@pytest.mark.parametrize("copies", [1, 10])
def test_repeated_neighbours_do_not_count_as_new_curves(copies):
    Y = torch.randn(200, 50, dtype=torch.float64).repeat_interleave(copies, 0)
    correlation = 1 - 1 / copies
    expected = len(Y) * (1 - correlation) / (1 + correlation)
    assert effective_count(Y) == pytest.approx(expected, rel=0.1)


def test_uncertainty_grows_past_the_longest_curve():
    short = fit(cut_off(losses(60), longest=10))
    assert error_and_coverage(short)[1] > 0.95
    X = STEPS.new_tensor([[0.4], [0.7], [1.0], [10.0]])
    for y in losses(1)[0, :7], torch.ones_like(STEPS[:7]):
        deviation = short.condition(STEPS[:7], y).posterior(X).variance.sqrt()[:, 0]
        assert (deviation.diff() > 0).all() and deviation[-1] > 1


@pytest.mark.parametrize("rate", [3.0, 300.0])
def test_a_diverged_curve_has_little_effect(rate):
    wild = ExperimentDataset(STEPS, (rate * STEPS).exp())
    error, coverage = error_and_coverage(fit([*cut_off(losses(120)), wild]))
    assert error < 1.2 * error_and_coverage(family())[0] and coverage > 0.92


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_and_row_order_do_not_matter(unit):
    history = cut_off(losses(15))
    other = [ExperimentDataset(t.X.flip(0), unit * t.Y.flip(0)) for t in history]
    state = torch.get_rng_state()
    expected = error_and_coverage(fit(history))
    assert error_and_coverage(fit(other), unit=unit) == pytest.approx(
        expected, rel=1e-4
    )
    assert torch.get_rng_state().equal(state)


def test_histories_that_give_no_curve_prior():
    history = cut_off(losses(12))
    assert fit(history[:5]) is None
    assert fit([ExperimentDataset(t.X, torch.ones_like(t.Y)) for t in history]) is None
    assert fit([ExperimentDataset(t.X[:1], t.Y[:1]) for t in history]) is None
    assert fit([ExperimentDataset(t.X.repeat(1, 2), t.Y) for t in history]) is None


def test_one_output_informs_the_other():
    Y = two_outputs(100, seed=50)
    seen = Y.clone()
    seen[:, 3:, 1] = torch.nan
    alone = fit([ExperimentDataset(t.X, t.Y[:, 1:]) for t in cut_off(two_outputs(45))])

    def error(family, seen):
        mean = family.condition(STEPS, seen).posterior(STEPS[-1:]).mean
        return (mean[:, 0, -1] - Y[:, -1, 1]).abs().mean()

    assert error(joint_family(), seen) < 0.6 * error(alone, seen[..., 1:])


@pytest.mark.parametrize("others_end", [10, 20])
def test_one_output_diverging_leaves_the_own_fit_of_another_alone(others_end):
    Y = two_outputs(16)
    Y[3, 5:, 1] = 1e6
    history = cut_off(Y, others_end)
    history[3] = ExperimentDataset(STEPS, Y[3])
    both = fit(history)
    alone = fit([ExperimentDataset(t.X, t.Y[:, :1]) for t in history])
    first = both.mean[0, both.grid.output == 0]
    assert both.diverged == 15
    assert_close(first, alone.mean[0])


def test_unrelated_outputs_lose_nothing():
    Y = torch.cat([losses(24), losses(24, seed=1)], -1)
    new = torch.cat([losses(200, seed=2), losses(200, seed=3)], -1)

    def log_score(columns):
        model = fit(cut_off(Y[..., columns])).condition(STEPS[:7], new[:, :7, columns])
        posterior = model.posterior(STEPS[7:], observation_noise=True)
        return posterior.marginals.log_prob(new[:, 7:, columns])[..., 0].mean()

    assert log_score([0, 1]) > log_score([0]) - 0.02


@pytest.mark.parametrize(
    ("steps", "count", "limit"),
    [
        (slice(1, None, 2), 30, 0.2),
        (slice(-1, None), 100, 0.2),
        (slice(-1, None), 30, 0.7),  # here the joint fit harms output 0, and is diluted
    ],
)
def test_outputs_on_grids_of_their_own(steps, count, limit):
    """Without the other output, the error would be 0.8 deviations."""
    full = two_outputs(count + 100)
    Y = torch.full_like(full, torch.nan)
    Y[:, ::2, 0], Y[:, steps, 1] = full[:, ::2, 0], full[:, steps, 1]
    Y[::5, :, 1] = torch.nan
    rows = ~Y.isnan().all(-1)
    prior = fit(
        [
            ExperimentDataset(STEPS[r], y[r])
            for y, r in zip(Y[:count], rows, strict=False)
        ]
    )
    Y[..., 1] = torch.nan
    mean = prior.condition(STEPS, Y[count:]).posterior(STEPS[-1:]).mean
    final = full[:, -1, 1]
    assert (mean[:, 0, 1] - final[count:]).abs().mean() < limit * final.std()


def test_stages_reach_the_regression_that_plain_em_takes_long_to_find():
    """With two steps, the estimate of the second from the first is a closed form."""
    first = torch.randn(3000, dtype=torch.float64)
    Y = torch.stack([first, 3 - 2 * first + 0.1 * torch.randn_like(first)], -1)
    history = [
        ExperimentDataset(STEPS[: 1 + (i < 60)], y[: 1 + (i < 60), None])
        for i, y in enumerate(Y)
    ]
    em = MixtureEM(tabulate(pack(history)))
    mixture = em.pooled(torch.ones(3000, dtype=torch.bool), strength=1e-3, steps=8)
    (mu,), (Sigma,) = mixture.mean, mixture.covariance
    slope = Sigma[0, 1] / Sigma[0, 0]
    assert [slope, mu[1] - slope * mu[0]] == pytest.approx([-2, 3], abs=0.05)


@pytest.mark.parametrize("outputs", [1, 2])
def test_structure_steps_never_lower_the_likelihood(outputs):
    Y = two_outputs(50)[..., :outputs]
    Y = ((Y - Y.mean(0)) / Y.std((0, 1))).flatten(1)
    steps, output = STEPS.repeat_interleave(outputs), torch.arange(outputs).tile(20)
    structure = Structure(steps, output, torch.full_like(steps, 1e-9))
    theta, scores = structure.start(), []
    for _ in range(12):
        theta = structure.fit(theta, (Y.T @ Y / 50)[None], 1)
        normal = torch.distributions.MultivariateNormal(
            0 * steps, structure.covariance(theta)[0]
        )
        scores.append(normal.log_prob(Y).mean())
    assert (torch.stack(scores).diff() > 0).all()


def test_a_huge_history_is_sampled_but_keeps_its_longest_curves():
    sizes = torch.full((200_000,), 2)
    sizes[::20_000] = 20
    position = torch.arange(sizes.sum()) - (sizes.cumsum(0) - sizes).repeat_interleave(
        sizes
    )
    sample = subsample(
        Tasks(STEPS[position], STEPS[position], None, sizes), torch.Generator()
    )
    assert len(sample) <= 2600 and (sample.sizes == 20).sum() == 10


def test_fit_prior_finds_curves_and_serves_them(tmp_path):
    epochs = 1 + 19 * STEPS
    history = [ExperimentDataset(epochs[: len(t.X)], t.Y) for t in cut_off(losses(24))]
    prior = fit_prior(history, maximize=False)
    assert isinstance(prior.family, CurveFamily) and "shared scale" in repr(prior)
    Y = losses(50, seed=9)

    def forecast(prior):
        return prior.condition(epochs[:7], Y[:, :7]).posterior(epochs[-1:]).mean

    assert (forecast(prior) - Y[:, -1:]).abs().mean() < 0.1
    prior.save(tmp_path / "prior")
    loaded = EmpiricalPrior.load(tmp_path / "prior")
    assert forecast(loaded).equal(forecast(prior))
    picks = suggest(
        prior, *[t[:3] for t in (epochs, history[0].Y)], candidates=epochs, q=2
    )
    assert (picks > 10).all() and picks[0] != picks[1]


def test_fit_prior_gives_tasks_on_scales_of_their_own_a_ranked_prior():
    shape = torch.sin(7 * STEPS) + 0.05 * torch.randn(16, 20, 1)
    level, scale = 100 * torch.randn(16, 1, 1), (2 * torch.randn(16, 1, 1)).exp()
    prior = fit_prior([ExperimentDataset(STEPS, y) for y in level + scale * shape])
    assert not isinstance(prior.family, CurveFamily)
    assert_close(prior.bounds, STEPS[[0, -1]])
