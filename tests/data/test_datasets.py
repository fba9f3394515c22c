import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from botorch_empirical import ExperimentDataset, InputError
from botorch_empirical.data.datasets import pack


def dataset(n, d=2, m=1):
    return ExperimentDataset(torch.rand(n, d), torch.rand(n, m), torch.rand(n, m))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_batches_hold_every_task_once(sizes):
    datasets = [dataset(n) for n in sizes]
    tasks = pack(datasets)
    batched = {int(tasks.task[rows[0]]): rows for b in tasks.batches() for rows in b}
    assert sum(map(len, tasks.batches())) == len(batched) == len(sizes)
    for i, rows in batched.items():
        assert torch.equal(tasks.X[rows], datasets[i].X.double())


def test_many_small_tasks_keep_their_order():
    X = torch.arange(60_000.0).view(-1, 3)
    tasks = pack(ExperimentDataset(x, x[:, :1]) for x in X.split(7))
    assert tasks.X.equal(X.double()) and tasks.Y.equal(X[:, :1].double())


def test_selection_keeps_rows_with_their_tasks():
    datasets = [dataset(2), dataset(3), dataset(4)]
    chosen = pack(datasets).select(torch.tensor([True, False, True]))
    assert chosen.sizes.tolist() == [2, 4]
    assert torch.equal(chosen.Yvar[2:], datasets[2].Yvar.double())


@pytest.mark.parametrize("field", ["X", "Y", "Yvar"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bad_value_is_named_by_task_and_row(field, value):
    datasets = [dataset(3), dataset(4)]
    getattr(datasets[1], field)[2, 0] = value
    with pytest.raises(InputError, match=f"{field} is .* task 1, row 2"):
        pack(datasets)


def test_one_of_several_outputs_may_be_missing():
    data = dataset(3, m=2)
    data.Y[0, 1] = torch.nan
    assert pack([data], several_outputs=True).Y.isnan().sum() == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ExperimentDataset(torch.rand(3, 2), torch.rand(4, 1)), "3 rows"),
        (lambda: ExperimentDataset(torch.rand(3, 2), torch.rand(3)), "shape"),
        (lambda: ExperimentDataset([[1.0]], torch.rand(1, 1)), "torch.Tensor"),
        (lambda: pack([]), "no datasets"),
        (lambda: pack([dataset(2), dataset(0)]), "Task 1 has no rows"),
        (lambda: pack([dataset(2), dataset(2, d=3)]), "Task 1 has 3 input"),
        (lambda: pack([dataset(2, m=2)]), "one column"),
    ],
)
def test_bad_shapes_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()
