import logging

import numpy as np
import pandas as pd
import pytest
from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig

from botorch_empirical import (
    Categorical,
    Float,
    InputError,
    Integer,
    fit_prior,
    read_history,
)
from botorch_empirical.integrations.ax import (
    empirical_strategy,
    history_from_experiments,
    prior_from_experiments,
)
from tests.tuning import SPACE, excess, loss, runs, tuning_prior

logging.getLogger("ax.api.client").setLevel(logging.ERROR)

PARAMETERS = [
    RangeParameterConfig("rate", (1e-4, 1.0), "float", scaling="log"),
    RangeParameterConfig("depth", (1, 8), "int"),
    ChoiceParameterConfig("solver", ["adam", "lbfgs", "sgd"], "str", is_ordered=False),
]


def new_client(objective="-loss", parameters=PARAMETERS, prior=None, **options):
    client = Client()
    client.configure_experiment(parameters, **options)
    client.configure_optimization(objective)
    client.set_generation_strategy(empirical_strategy(prior or tuning_prior()))
    return client


def run(client, n, sign=1):
    tried = []
    for _ in range(n):
        ((index, values),) = client.get_next_trials(1).items()
        client.complete_trial(index, {"loss": sign * float(loss(values))})
        tried.append(values)
    return tried


def past_client(task):
    client = new_client()
    client.configure_tracking_metrics(["q"])
    for i, row in enumerate(runs(task, 14).to_dict("records")):
        value = row.pop("loss")
        client.attach_trial(row)
        if i == 0:
            client.mark_trial_failed(i)
            continue
        client.attach_data(i, {"loss": -100.0}, progression=1)
        if i == 1:
            client.mark_trial_early_stopped(i)
        else:
            client.complete_trial(i, {"loss": value, "q": i / 7}, progression=2)
    return client


def test_from_past_experiments_to_a_warm_start():
    past = [past_client(task) for task in range(1, 5)]
    exported = read_history([c.summarize() for c in past], minimize="loss")
    history = history_from_experiments(past)
    assert history.space == SPACE and exported.space.names == SPACE.names
    for read in history, exported:
        assert read.left_out == {"failed": 4, "pruned": 4} and not read.maximize
        assert read[0].Y[:, 0].tolist() == pytest.approx(runs(1, 14).loss[2:].tolist())
    assert excess(run(new_client(prior=prior_from_experiments(past)), 1)[0]) < 1


def test_a_metric_is_recognised_in_a_summary_without_failures():
    tables = []
    for task in range(2):
        client = Client()
        client.configure_experiment(PARAMETERS)
        client.configure_optimization("-loss")
        client.configure_tracking_metrics(["q"])
        for i, values in client.get_next_trials(4).items():
            client.complete_trial(i, {"loss": loss(values), "q": (i + 1) / (7 + task)})
        tables.append(client.summarize())
    assert read_history(tables, minimize="loss").space.names == SPACE.names


def test_both_directions_give_the_same_trials_in_raw_units():
    client = new_client("-loss")
    tried = run(client, 4)
    assert tried == run(new_client("loss"), 4, sign=-1)
    assert excess(tried[0]) < 0.3 and isinstance(tried[0]["depth"], int)
    assert client.get_best_parameterization()[0] == min(tried, key=loss)


def test_json_save_and_load(tmp_path):
    client = new_client()
    run(client, 2)
    client.save_to_json_file(str(tmp_path / "client.json"))
    loaded = Client.load_from_json_file(str(tmp_path / "client.json"))
    assert run(loaded, 2) == run(client, 2)


def test_batches_and_running_trials_do_not_repeat():
    client = new_client()
    batch = client.get_next_trials(2) | client.get_next_trials(1)
    assert len({str(values) for values in batch.values()}) == 3


def test_fixed_parameters_and_constraints():
    fixed = {"solver": "sgd"}
    (values,) = new_client().get_next_trials(1, fixed_parameters=fixed).values()
    assert values["solver"] == "sgd"
    linear = [RangeParameterConfig("rate", (1e-3, 0.1), "float"), *PARAMETERS[1:]]
    client = new_client(parameters=linear, parameter_constraints=["depth + rate <= 4"])
    assert run(client, 1)[0]["depth"] == 3


def test_other_parameters_are_refused_by_name():
    with pytest.raises(InputError, match="lacks the prior's parameters 'solver'"):
        new_client(parameters=PARAMETERS[:2]).get_next_trials(1)
    extra = RangeParameterConfig("width", (1, 8), "int")
    with pytest.raises(InputError, match="prior lacks the parameters 'width'"):
        new_client(parameters=[*PARAMETERS, extra]).get_next_trials(1)
    with pytest.raises(InputError, match="exactly one objective"):
        new_client("-loss, speed").get_next_trials(1)


def test_a_range_with_a_step_stays_a_range():
    parameters = [
        RangeParameterConfig("x", (0.0, 1.0), "float", step_size=0.1),
        RangeParameterConfig("n", (0, 100), "int", step_size=10),
        ChoiceParameterConfig("size", [1, 2, 8], "int", is_ordered=True),
    ]
    past = new_client(parameters=parameters)
    for i, x in enumerate(past._experiment.parameters["x"].values):
        trial = past.attach_trial({"x": x, "n": 30 * i % 110, "size": 2})
        past.complete_trial(trial, {"loss": (x - 0.3) ** 2})
    prior = prior_from_experiments(past)
    assert list(prior.space) == [
        Float("x", 0, 1, step=0.1),
        Integer("n", 0, 100, step=10),
        Categorical("size", [1, 2, 8]),
    ]
    (values,) = new_client("-loss", parameters, prior).get_next_trials(1).values()
    assert past._experiment.search_space.check_membership(values)
    with pytest.raises(InputError, match="experiments or clients, not str"):
        history_from_experiments("client.json")


def test_a_limit_on_a_long_sum_is_met_from_the_first_trial():
    names = [f"x{i}" for i in range(10)]
    shares = np.random.default_rng(0).dirichlet(np.ones(11), 40)[:, :10]
    table = pd.DataFrame(shares, columns=names)
    table = table.assign(task=table.index % 2, loss=-table.x0)
    space = [Float(name, 0, 1) for name in names]
    prior = fit_prior(read_history(table, minimize="loss", parameters=space))
    ranges = [RangeParameterConfig(name, (0.0, 1.0), "float") for name in names]
    limit = [" + ".join(names) + " <= 1"]
    client = new_client(parameters=ranges, prior=prior, parameter_constraints=limit)
    (values,) = client.get_next_trials(1).values()
    assert sum(values.values()) <= 1 + 1e-12 and values["x0"] > 0.2


def test_impossible_constraints_are_named():
    linear = [RangeParameterConfig("rate", (1e-3, 0.1), "float"), *PARAMETERS[1:]]
    client = new_client(parameters=linear, parameter_constraints=["depth + rate <= 1"])
    with pytest.raises(InputError, match="meets the constraints"):
        client.get_next_trials(1)
