import pytest
import torch
from botorch.acquisition import LogExpectedImprovement

from botorch_empirical import ExperimentDataset, InputError, fit_prior, suggest
from botorch_empirical.curves.family import CurveFamily
from tests.bowls import BOX, OPTIMUM, bowl, bowl_prior


def test_the_first_suggestion_uses_the_history():
    assert (suggest(bowl_prior()) - OPTIMUM).norm() < 0.15


def test_a_box_is_searched_at_least_as_well_as_a_dense_sample():
    task, prior = bowl(100, 6), bowl_prior()
    acquisition, x = prior.acquisition(task.X, task.Y), suggest(prior, task.X, task.Y)
    assert acquisition(x) >= acquisition(torch.rand(5000, 1, 2).double()).max() - 1e-3
    assert torch.equal(x, suggest(prior, task.X, task.Y))


def test_it_chooses_what_the_documented_loop_does():
    task, pool = bowl(100, 6), bowl(101, 50).X
    model = bowl_prior().condition(task.X, task.Y)
    values = LogExpectedImprovement(model, model.target_score, model.score_transform)(
        pool[:, None]
    )
    assert torch.equal(
        suggest(bowl_prior(), task.X, task.Y, candidates=pool)[0], pool[values.argmax()]
    )


def test_a_batch_is_spread_out_and_equals_pending_points():
    task, pool = bowl(100, 4), bowl(101, 200).X
    arguments = bowl_prior(), task.X, task.Y
    assert torch.pdist(suggest(*arguments, q=4)).min() > 0.02
    batch = suggest(*arguments, candidates=pool, q=3)
    assert torch.equal(
        suggest(*arguments, candidates=pool, pending=batch[:2]), batch[2:]
    )


def test_tried_candidates_are_skipped_until_none_is_left():
    task = bowl(100, 5)
    arguments = bowl_prior(), task.X[:3], task.Y[:3]
    chosen = suggest(*arguments, candidates=task.X, q=2)
    assert sorted(chosen.tolist()) == sorted(task.X[3:].tolist())
    with pytest.raises(InputError, match="No untried candidate"):
        suggest(*arguments, candidates=task.X, q=3)


@pytest.mark.parametrize("box", [[[0.0, 0.6], [0.2, 0.6]], [[-3.0, 2.0], [-1.0, 9.0]]])
def test_other_bounds_hold(box):
    box = torch.tensor(box)
    batch = suggest(bowl_prior(), bounds=box, q=2)
    assert batch.dtype == box.dtype
    assert ((box[0] <= batch) & (batch <= box[1])).all()


def test_constant_float32_outcomes_lead_somewhere_new():
    X = bowl(100, 5).X.float()
    x = suggest(bowl_prior(), X, torch.ones(5, 1))
    assert x.dtype == torch.float32
    assert torch.cdist(x, X).min() > 0.01


def test_a_misleading_history_is_left_behind():
    X = BOX[:0]
    for _ in range(14):
        X = torch.cat(
            [X, suggest(bowl_prior(), X, -(X - OPTIMUM.flip(0)).square().sum(-1, True))]
        )
    assert (X - OPTIMUM.flip(0)).norm(dim=-1).min() < 0.1


@pytest.mark.parametrize("sign", [1, -1])
def test_one_input_on_a_shared_scale(sign):
    x = torch.linspace(0, 1, 15).double()[:, None]
    history = [
        ExperimentDataset(
            x[:n], sign * (-(x[:n] - 0.7).square() * a + 0.001 * torch.randn(n, 1))
        )
        for a, n in zip(1 + 0.2 * torch.rand(16), [15, 15, 12, 9] * 4, strict=True)
    ]
    prior = fit_prior(history, maximize=sign > 0)
    assert isinstance(prior.family, CurveFamily)
    for seen in (0, 2):
        batch = suggest(prior, x[:seen], history[0].Y[:seen], q=2)
        assert (batch[0] - 0.7).abs() < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q": 0}, "1 to 1000"),
        ({"q": 10**6}, "1 to 1000"),
        ({"candidates": BOX, "bounds": BOX}, "not both"),
        ({"candidates": torch.zeros(3, 5)}, "2 columns"),
        ({"pending": BOX * torch.nan}, "pending is NaN"),
        ({"train_X": BOX}, "both be tensors"),
        ({"train_X": BOX, "train_Y": torch.zeros(3, 1)}, "shapes"),
        ({"train_X": BOX, "train_Y": BOX[:, :1].log()}, "infinite in row 0"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        suggest(bowl_prior(), **options)
