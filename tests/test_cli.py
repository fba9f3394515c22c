import io
import subprocess
import sys

import pandas as pd
import pytest

from botorch_empirical import Categorical, EmpiricalPrior, Float, Integer, fit_prior
from botorch_empirical.cli import main
from botorch_empirical.examples import demo
from tests.tuning import SPACE, excess, past_runs, runs, tuning_prior


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a history, a prior and some new runs."""
    monkeypatch.chdir(tmp_path)
    past_runs(4).to_csv("past.csv", index=False)
    runs(0).to_csv("new.csv", index=False)
    tuning_prior().save("good.prior")

    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        return exit.value.code or 0, *capsys.readouterr()

    return run


def test_from_a_table_to_suggestions_in_two_commands(cli):
    status, out, err = cli("fit past.csv --minimize loss -o p")
    assert (status, out) == (0, "")
    assert "4 tasks, 100 finished runs" in err and "log scale" in err
    status, out, err = cli("suggest p -n 2")
    rows = pd.read_csv(io.StringIO(out))
    assert (status, err, list(rows), len(rows)) == (0, "", SPACE.names, 2)
    assert excess(rows)[0] < 0.5


@pytest.mark.parametrize("during", ["torch.linalg.eigh", "os.fsync"])
def test_ctrl_c_leaves_an_existing_prior_whole(cli, tmp_path, monkeypatch, during):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(during, interrupt)
    assert cli("fit past.csv --minimize loss -o good.prior")[0] == 130
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_declared_parameters(cli):
    declared = "--param rate=1e-5:2:log --param depth=1:9 --param solver=sgd,adam,lbfgs"
    assert cli(f"fit past.csv --task task --maximize loss -o p {declared}")[0] == 0
    prior = EmpiricalPrior.load("p")
    assert prior.maximize and list(prior.space) == [
        Float("rate", 1e-5, 2, log=True),
        Integer("depth", 1, 9),
        Categorical("solver", ["sgd", "adam", "lbfgs"]),
    ]


def test_candidates_and_bounds(cli):
    runs(0)[1:].to_csv("seen.csv", sep=";", decimal=",")
    out = cli("suggest good.prior --observed seen.csv --candidates new.csv")[1]
    assert out == runs(0)[:1].to_csv(index=False, columns=SPACE.names)
    out = cli(
        "suggest good.prior --bounds rate=2:3 --bounds depth=9 --bounds solver=x"
    )[1]
    rate, depth, solver = out.splitlines()[1].split(",")
    assert 2 <= float(rate) <= 3 and (depth, solver) == ("9", "x")


def test_commas_list_the_only_values_of_a_number(cli):
    out = cli("suggest good.prior -n 3 --bounds depth=2,8 --bounds rate=0.001,0.1,1")[1]
    rows = pd.read_csv(io.StringIO(out))
    assert set(rows.depth) <= {2, 8} and set(rows.rate) <= {0.001, 0.1, 1}


def test_a_fresh_process_suggests_the_same(cli):
    line = "suggest good.prior --observed new.csv -n 2"
    command = [sys.executable, "-m", "botorch_empirical", *line.split()]
    fresh = subprocess.run(command, capture_output=True, text=True, check=True)
    assert fresh.stdout == cli(line)[1]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "botorch_empirical"]
    done = subprocess.run([*command, "fit", "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "--minimize COLUMN" in done.stdout
    assert " torch" not in done.stderr and " pandas" not in done.stderr


def test_compare_and_report_take_priors_with_other_encodings(cli, tmp_path):
    noise = past_runs(4).iloc[:, ::-1].assign(loss=past_runs(4).loss.to_numpy()[::-1])
    noise.to_csv("noise.csv", index=False)
    cli("fit noise.csv --minimize loss -o bad.prior")
    status, out, _ = cli("compare bad.prior good.prior --data new.csv")
    assert status == 0 and "'good.prior' fits best" in out
    assert cli("report good.prior bad.prior --data new.csv")[:2] == (0, "")
    assert "Against other priors" in (tmp_path / "report.html").read_text("utf-8")


def test_the_demo_shows_both_methods_on_every_data_set(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "BUDGETS", (1, 6))
    monkeypatch.setattr(demo, "fit_prior", lambda past, **_: fit_prior(past[:2]))
    status, out, _ = cli("demo")
    lines = out.splitlines()[-12:]
    names = [line.split()[0] for line in lines[::2]]
    assert status == 0 and names == [
        "digits",
        "cancer",
        "wine",
        "iris",
        "diabetes",
        "mean",
    ]
    ours, plain = ([*map(float, line.split()[-3:])] for line in lines[-2:])
    assert ours[-1] <= ours[0] < plain[0]
    cli("demo --save-history example.csv")
    assert pd.read_csv("example.csv").task.nunique() == 14


@pytest.mark.parametrize(
    "line, message",
    [
        ("fit past.csv -o p", "either --maximize COLUMN or --minimize COLUMN"),
        ("fit past.csv --minimize loss --maximize loss -o p", "either --maximize"),
        ("fit past.csv --minimize loss", "--output"),
        ("fit past.csv --minimize cost -o p", "no column 'cost'"),
        ("fit typo.csv --minimize loss -o p", "no file typo.csv"),
        ("fit past.csv --minimize loss -o nowhere/p", "existing folder"),
        ("fit past.csv --minimize loss -o past.csv", "overwrite the input"),
        ("fit --minimize loss -o new.csv past.csv", "overwrite the table new.csv"),
        ("demo --save-history past.csv", "past.csv exists"),
        ("fit past.csv --minimize loss -o p --param rate=a:b", "NAME=LOW:HIGH"),
        ("suggest typo", "no file typo"),
        ("suggest past.csv", "not a saved prior"),
        ("suggest good.prior -n 0", "-n"),
        ("suggest good.prior --bounds rate", "NAME=LOW:HIGH"),
        ("suggest good.prior --observed new.csv --candidates new.csv", "No untried"),
        ("report good.prior good.prior", "needs --data"),
        ("demo --save-history nowhere/a.csv", "nowhere"),
        ("sugest", "No such command"),
    ],
)
def test_a_mistake_gives_one_line(cli, line, message):
    status, out, err = cli(line)
    assert status != 0 and out == ""
    assert err.count("\n") == 1 and message in err


def test_the_choice_none_is_written_out(cli):
    assert cli("suggest good.prior --bounds solver=none")[1].endswith(",None\n")
