import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from botorch_empirical import Categorical, Float, InputError, Integer, SearchSpace

SPACE = SearchSpace(
    [
        Float("rate", 1e-4, 1, log=True),
        Float("dropout", 0.1, 0.7, step=0.1),
        Integer("width", 4, 66, step=4),
        Categorical("solver", ["sgd", "adam", None]),
        Float("momentum", 0, 1, when=("solver", "sgd")),
    ]
)
ROW = {"rate": 0.01, "dropout": 0.3, "width": 8, "solver": "sgd", "momentum": 0.9}


def test_encoding_is_logarithms_and_one_hot_columns():
    expected = [[math.log(0.01), 0.3, 8, 1, 0, 0, 0.9]]
    np.testing.assert_allclose(SPACE.encode([ROW]), expected)
    assert SPACE.bounds.shape == (2, 7)


def test_encoding_ignores_bounds_column_order_and_letter_case():
    other = SPACE.changed({"rate": (0.5, 10), "width": (100, 200)})
    reordered = {name.upper(): ROW[name] for name in reversed(ROW)} | {"note": "x"}
    assert torch.equal(other.encode([reordered]), SPACE.encode([ROW]))


@given(st.lists(st.floats(0, 1), min_size=5, max_size=5))
def test_quantiles_are_valid_and_survive_a_round_trip(u):
    table = SPACE.quantile(np.array([u]))
    (row,) = table.to_dict("records")
    assert 1e-4 <= row["rate"] <= 1
    assert row["dropout"] in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
    assert row["width"] in range(4, 66, 4) and isinstance(row["width"], int)
    assert (row["momentum"] is None) == (row["solver"] != "sgd")
    pd.testing.assert_frame_equal(SPACE.decode(SPACE.encode(table)), table)
    pd.testing.assert_frame_equal(SPACE.quantile(SPACE.cdf(table)), table)


def test_every_integer_gets_an_equal_share():
    values = Integer("n", 1, 4).quantile((np.arange(400) + 0.5) / 400)
    assert np.bincount(values).tolist() == [0, 100, 100, 100, 100]


@pytest.mark.parametrize("low, high", [(1e-12, 2e-12), (1e9, 1e9 + 1), (-3e20, 1e21)])
def test_rounding_keeps_the_resolution_of_any_range(low, high):
    values = Float("x", low, high).quantile(np.linspace(0, 1, 1001))
    np.testing.assert_allclose(
        (values - low) / (high - low), np.linspace(0, 1, 1001), atol=2e-4
    )


def test_a_grid_lists_every_row_once():
    space = SearchSpace([Integer("n", 1, 50, log=True), Categorical("c", ["a", "b"])])
    assert len(space.grid(100).drop_duplicates()) == 100
    assert space.grid(99) is None


def test_unseen_categories_are_distinct_and_favour_no_choice():
    X = torch.from_numpy(
        Categorical("c", list("abc")).encode(pd.Series(list("abcxyz")))
    )
    distances = torch.cdist(X, X)
    np.testing.assert_allclose(distances[3:5, :3], math.sqrt(2))
    assert distances[5, :3].std() < 1e-12
    assert torch.pdist(X).min() > 1


def test_categories_match_however_a_file_spells_them():
    parameter = Categorical("c", [1, True, None, "Co", "CO", "adam"])
    cells = pd.Series(["1.0", "TRUE", "None", "CO", " ADAM "])
    assert parameter.codes(cells).tolist() == [0, 1, 2, 4, 5]


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: Float("x", 1, 0), "'x' needs its low bound below"),
        (lambda: Float("x", 0, 1, log=True), "positive bounds"),
        (lambda: Float("x", 0, math.inf), "finite bounds"),
        (lambda: Integer("x", 0, 1.5), "whole numbers"),
        (lambda: Categorical("x", []), "1 to 1000 choices"),
        (lambda: Categorical("x", "ab"), "a list of choices"),
        (lambda: SearchSpace([Float("x", 0, 1)] * 2), "names repeat"),
        (lambda: SPACE.encode([{"rate": 1}]), "no column 'dropout'"),
        (lambda: SPACE.encode([ROW | {"rate": 0}]), "'rate' has '0'.*log scale"),
        (lambda: SPACE.encode([ROW | {"width": "wide"}]), "'wide'.*row 0"),
        (lambda: SPACE.changed({"depth": (1, 2)}), "no parameter 'depth'"),
        (lambda: SPACE.changed({"rate": (1, 2, 3)}), r"needs \(low, high\)"),
        (lambda: SPACE.decode(torch.zeros(1, 3)), "must be n x 7"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(InputError, match=message):
        action()


def test_a_nested_condition_holds_in_any_order():
    space = SearchSpace(
        [
            Float("amount", 0, 1, when=("nesterov", True)),
            Categorical("nesterov", [True, False], when=("solver", "sgd")),
            Categorical("solver", ["sgd", "adam"]),
        ]
    )
    rows = space.quantile(np.random.default_rng(0).random((40, 3)))
    applies = (rows.solver == "sgd") & rows.nesterov.isin([True])
    assert applies.any() and rows.amount.notna().equals(applies)
    with pytest.raises(InputError, match="lead back"):
        SearchSpace(
            [Integer("a", 0, 1, when=("b", 1)), Integer("b", 0, 1, when=("a", 1))]
        )
