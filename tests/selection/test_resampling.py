import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from botorch_empirical.selection.resampling import SmallestP


@given(
    seed=st.integers(0, 999),
    levels=st.integers(1, 50),
    sides=st.lists(st.integers(1, 2), min_size=1, max_size=4),
)
def test_the_observed_row_is_ranked_like_any_other(seed, levels, sides):
    rows = np.random.default_rng(seed).integers(-levels, levels, (40, len(sides))) / 7
    smallest = (rankdata(-rows, "max", axis=0) * sides).min(-1)
    assert SmallestP(rows[1:], sides).p_value(rows[0]) == np.mean(
        smallest <= smallest[0]
    )
