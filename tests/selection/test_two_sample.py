import numpy as np
import pytest
import torch

from botorch_empirical import InputError, MkMmdLoss, mmd_test


def test_p_values_are_uniform_under_the_null():
    p = np.array(
        [
            mmd_test(torch.randn(16, 4), torch.randn(24, 4), 99, seed).p_value
            for seed in range(600)
        ]
    )
    assert 0.03 <= (p <= 0.05).mean() <= 0.07
    assert abs(p.mean() - 0.5) < 0.04


@pytest.mark.parametrize("change", [lambda Y: Y + 0.5, lambda Y: 1.5 * Y, torch.sign])
def test_finds_a_difference_in_any_units(change):
    X, Y = torch.randn(600, 3), change(torch.randn(300, 3))
    result = mmd_test(X, Y)
    assert result.p_value < 0.01
    assert "differ" in str(result)
    assert mmd_test(1e6 * X, 1e6 * Y).mmd == pytest.approx(result.mmd, rel=1e-3)


def test_weights_never_see_the_tested_rows(monkeypatch):
    seen = {}
    for name in "optimize_betas", "forward":
        original = getattr(MkMmdLoss, name)

        def spy(self, X, Y, name=name, original=original):
            seen[name] = set(torch.cat([X, Y]).flatten().tolist())
            return original(self, X, Y)

        monkeypatch.setattr(MkMmdLoss, name, spy)
    mmd_test(torch.randn(20, 1), torch.randn(20, 1))
    assert len(seen["forward"]) == len(seen["optimize_betas"]) == 20
    assert seen["forward"].isdisjoint(seen["optimize_betas"])


def test_constant_samples_do_not_differ():
    assert mmd_test(torch.ones(10, 2), torch.ones(13, 2)).p_value == 1


def test_seeded_and_leaves_the_random_state_alone():
    X, Y = torch.randn(2, 30, 2)
    state = torch.get_rng_state()
    assert mmd_test(X, Y) == mmd_test(X, Y) != mmd_test(X, Y, seed=1)
    assert torch.equal(state, torch.get_rng_state())


def test_bad_input():
    X = torch.randn(10, 2)
    with pytest.raises(InputError, match="at least 4 rows"):
        mmd_test(X, X[:3])
    with pytest.raises(InputError, match="permutations"):
        mmd_test(X, X, permutations=10**9)
    with pytest.raises(InputError, match="NaN"):
        mmd_test(X, X / 0)
