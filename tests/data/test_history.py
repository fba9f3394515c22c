import numpy as np
import pandas as pd
import pytest
import torch

from botorch_empirical import Categorical, Float, InputError, Integer, read_history

N = 60


@pytest.fixture
def runs():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "task": np.repeat(["a", "b", "c"], N // 3),
            "rate": 10 ** random.uniform(-4, 0, N),
            "dropout": random.random(N),
            "depth": random.integers(1, 9, N),
            "solver": random.choice(["sgd", "adam"], N),
            "loss": random.random(N),
        }
    )


def assert_same(history, other):
    assert history.space == other.space and history.tasks == other.tasks
    for a, b in zip(history, other, strict=True):
        assert torch.equal(a.X, b.X) and torch.equal(a.Y, b.Y)


def test_kinds_and_scales_are_inferred_and_shown(runs, caplog):
    history = read_history(runs, minimize="loss")
    assert list(history.space) == [
        Float("rate", runs.rate.min(), runs.rate.max(), log=True),
        Float("dropout", runs.dropout.min(), runs.dropout.max()),
        Integer("depth", 1, 8),
        Categorical("solver", ["adam", "sgd"]),
    ]
    assert (history.outcome, history.maximize) == ("loss", False)
    assert history["b"].Y[:, 0].tolist() == runs.loss[20:40].tolist()
    assert history.without("b").tasks == history[::2].tasks == ("a", "c")
    assert "3 tasks, 60 finished runs; minimize loss" in str(history)
    assert "'rate', 'dropout', 'depth', 'solver'" in caplog.text


def test_one_file_for_each_task_is_matched_by_name(runs, tmp_path):
    a, b, c = (part.drop(columns="task") for _, part in runs.groupby("task"))
    a.to_csv(tmp_path / "a.csv", index=False)
    b.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "b.tsv", sep="\t")
    c.to_parquet(tmp_path / "c.parquet")
    expected = read_history(runs, minimize="loss")
    assert_same(read_history(tmp_path, minimize="loss"), expected)
    assert_same(read_history({"a": a, "b": b, "c": c}, minimize="loss"), expected)


def test_interleaved_tasks_keep_their_own_rows(runs):
    shuffled = runs.sample(frac=1, random_state=0)
    history = read_history(shuffled, minimize="loss")
    for name, part in shuffled.groupby("task"):
        assert history[name].Y[:, 0].tolist() == part.loss.tolist()
        assert history[name].X[:, 1].tolist() == part.dropout.tolist()


def test_records_dates_durations_and_metrics_are_not_parameters(runs):
    random = np.random.default_rng(1)
    extra = {
        "Unnamed: 0": range(N),
        "k": np.tile(range(1, 21), 3),
        "run_id": random.permutation(1000)[:N],
        "when": pd.date_range("2024-01-01", periods=N),
        "day": pd.date_range("2024-01-01", periods=N).strftime("%d/%m/%Y"),
        "t": 1.7e9 + random.random(N) * 1e6,
        "took": pd.to_timedelta(random.random(N), "s"),
        "fitTime": random.random(N),
        "val_accuracy": random.random(N),
        "n_rows": np.repeat([100, 200, 300], 20),
        "remark": [f"run {i} went well" for i in range(N)],
        "solver_code": (runs.solver == "sgd") * 7,
    }
    history = read_history(runs.assign(**extra), minimize="loss")
    assert_same(history, read_history(runs, minimize="loss"))
    assert set(history.ignored) == set(extra)


def test_settings_with_suspicious_names_stay_parameters(runs):
    names = {"rate": "aux_loss_weight", "dropout": "residence_time", "solver": "loss"}
    table = runs.rename(columns=names | {"loss": "y"})
    assert len(read_history(table, minimize="y").space) == 4


@pytest.mark.parametrize(
    "column, values",
    [
        ("q", lambda runs: np.exp(runs.loss)),
        ("q", lambda runs: runs.index // 20 * 10 + runs.rate.to_numpy()[::-1]),
        ("time", lambda runs: runs.index % 3 * 30),
    ],
)
def test_a_doubtful_column_is_asked_about(runs, column, values):
    table = runs.assign(**{column: values})
    with pytest.raises(InputError, match=f"'{column}'.*--ignore"):
        read_history(table, minimize="loss")
    assert len(read_history(table, minimize="loss", ignore=[column]).space) == 4


def test_failed_and_pruned_runs_are_counted_and_never_used(runs):
    runs["State"] = ["PRUNED"] * 2 + ["FAIL", "RUNNING"] + ["COMPLETE", "ｄｏｎｅ"] * 28
    runs.loc[[10, 11], "loss"] = [np.nan, np.inf]
    runs.loc[12, "task"] = runs.loc[13, "solver"] = None
    history = read_history(runs, minimize="loss")
    assert history.left_out == {
        "pruned": 2,
        "failed": 2,
        "unfinished": 1,
        "without an outcome": 1,
        "without a task": 1,
        "without solver": 1,
    }
    kept = [*range(4, 10), *range(14, 20)]
    assert history["a"].Y[:, 0].tolist() == runs.loss[kept].tolist()
    assert "2 pruned, 2 failed" in str(history)


def test_a_column_that_only_finished_runs_fill_is_a_metric(runs):
    runs["q"] = np.sin(runs.index)
    runs.loc[[3, 30], ["q", "loss"]] = np.nan
    assert read_history(runs, minimize="loss").ignored == {"q": "other metrics"}


def test_a_conditional_parameter_loses_no_rows(runs):
    runs["dropout"] = runs.dropout.where(runs.solver == "sgd")
    runs["rate"] = runs.rate.where(runs.depth > 6)
    history = read_history(runs, minimize="loss")
    assert history.space["dropout"].when == ("solver", "sgd")
    assert history.space["rate"].when == ("depth", 7, 8)
    assert not history.left_out


def test_a_parameter_missing_from_a_task_is_refused_by_name(runs):
    tables = {"a": runs[:20], "b": runs[20:40].drop(columns="depth")}
    with pytest.raises(InputError, match="'depth' is missing from task 'b'"):
        read_history(tables, minimize="loss")


def test_declared_and_inferred_parameters_mix(runs):
    declared = Float("rate", 0, 2)
    history = read_history(runs, maximize="LOSS", parameters=["depth", declared])
    assert list(history.space) == [Integer("depth", 1, 8), declared]
    assert history.maximize and history.outcome == "loss"


def test_lists_are_categories(runs):
    history = read_history(runs.assign(layers=[[8, 8], [16]] * 30), minimize="loss")
    assert history.space["layers"].choices == ("[16]", "[8, 8]")


def test_several_outcomes(runs):
    runs["cost"] = runs.loss.where(runs.index > 0) * 2
    history = read_history(runs, minimize=["loss", "cost"])
    assert history.outcome == ("loss", "cost")
    assert history[0].Y.isnan().sum(0).tolist() == [0, 1]


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({}, {"minimize": None}, "either maximize= or minimize="),
        ({}, {"maximize": "rate"}, "either maximize= or minimize="),
        ({}, {"minimize": "los"}, "no column 'los'. It has 'task', 'rate'"),
        ({}, {"task": "study"}, "no column 'study'"),
        ({}, {"parameters": [Integer("dropout", 0, 1)]}, "declared as an integer"),
        ({"loss": np.nan}, {}, "no finished run: 60 without an outcome"),
        ({"loss": ["0.8.1"] + ["1"] * 59}, {}, "'0.8.1'.*row 0.*not a number"),
        ({"solver": ["Adam", "adam"] * 30}, {}, "differ only in letter case"),
        ({"rate": ["low", *np.sin(np.arange(59))]}, {}, "'low'.*among numbers"),
        ({"task": "a", "dataset": ["x", "y"] * 30}, {}, "'dataset' seems to name"),
    ],
)
def test_mistakes_are_named(runs, change, options, message):
    with pytest.raises(InputError, match=message):
        read_history(runs.assign(**change), **{"minimize": "loss"} | options)


@pytest.mark.parametrize("prefix", ["", "params_"])
@pytest.mark.parametrize(
    "column, name",
    [("depth", "lora_rank"), ("dropout", "drop_path"), ("solver", "mutation_operator")]
    + [("dropout", "entropy_coeff"), ("dropout", "init_std")],
)
def test_settings_are_not_taken_for_records(runs, prefix, column, name):
    table = runs.set_index(["task", "loss"]).rename(columns={column: name})
    history = read_history(table.add_prefix(prefix).reset_index(), minimize="loss")
    assert name in history.space.names and not history.ignored


def test_the_best_value_of_a_metric_is_no_parameter(runs):
    table = runs.assign(max_val_acc=np.sin(runs.index), max_depth=runs.index % 7)
    assert list(read_history(table, minimize="loss").ignored) == ["max_val_acc"]


def test_names_that_differ_in_case_are_two_parameters(runs):
    table = runs.rename(columns={"dropout": "params_K", "depth": "params_k"})
    assert read_history(table, minimize="loss").space.names == ["K", "k"]


@pytest.mark.parametrize(
    "name, words",
    [
        ("failed", [True, False]),
        ("is_diverged", [1.0, 0.0]),
        ("Finished", ["no", "Yes"]),
    ],
)
def test_a_column_of_yes_and_no_can_mark_failed_runs(runs, name, words):
    table = runs.assign(**{name: np.repeat(words, [5, N - 5])})
    history = read_history(table, minimize="loss")
    assert_same(history, read_history(runs[5:], minimize="loss"))


def test_tasks_in_the_index_are_not_pooled(runs):
    history = read_history(runs.set_index("task"), minimize="loss")
    assert_same(history, read_history(runs, minimize="loss"))


def test_a_folder_gives_each_table_once(runs, tmp_path, caplog):
    with pytest.raises(InputError, match="holds no CSV"):
        read_history(tmp_path, minimize="loss")
    for name in "past.db.csv", "past.db.csv.bak", "more.xlsx":
        runs.to_csv(tmp_path / name, index=False)
    history = read_history([tmp_path, tmp_path / "past.db.csv"], minimize="loss")
    assert_same(history, read_history(runs, minimize="loss"))
    assert "Skipped 'more.xlsx'" in caplog.text


def test_what_is_lost_or_pooled_is_logged(runs, caplog):
    runs.loc[[3, 4], "rate"] = np.nan
    table = runs.rename(columns={"task": "dataset"})
    read_history(table, minimize="loss", parameters=["rate"])
    assert "2 without rate" in caplog.text and "If 'dataset' names" in caplog.text
    marked = runs.assign(params_x=runs.dropout, params_seed=runs.depth)
    read_history(marked, minimize="loss")
    assert "'params_seed' as bookkeeping" in caplog.text


@pytest.mark.parametrize("levels", [[0, 1e-6, 1e-4, 1e-2], [0, 10, 100, 1000, 10_000]])
def test_zero_among_decades_keeps_the_log_scale(levels):
    table = pd.DataFrame({"decay": levels * 5, "loss": range(5 * len(levels))})
    space = read_history(table, minimize="loss", parameters=["decay"]).space
    X = space.encode(table[: len(levels)])
    assert X.diff(dim=0).min() > 1
    assert space.decode(X).decay.tolist() == levels
    assert space.quantile(np.array([[0.0], [1.0]])).decay.tolist() == [0, levels[-1]]


def test_scikit_learns_none_is_a_choice():
    depths = [None, 2, 4, 8] * 3
    table = pd.DataFrame({"param_depth": depths, "mean_test_score": range(12)})
    history = read_history(table, maximize="mean_test_score")
    assert history.space["depth"].choices == (2, 4, 8, None) and not history.left_out


def test_ratios_are_settings_but_times_are_not():
    times = [f"10:{minute}" for minute in range(10, 40)]
    table = pd.DataFrame({"mix": ["80:20", "50:50"] * 15, "at": times, "y": range(30)})
    assert read_history(table, maximize="y").space.names == ["mix"]
