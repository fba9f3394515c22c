"""Float, integer and categorical parameters, and their columns in a model's input."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from botorch_empirical.data.cells import category, listing, numbers, refuse_cells
from botorch_empirical.errors import InputError
from botorch_empirical.storage import storable

MAX_CHOICES = 1000


@dataclass(frozen=True)
class _Named:
    name: str
    when: tuple[Any, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"A parameter's name must be text, not {self.name!r}.")
        self._set(when=tuple(self.when))

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"Parameter {self.name!r} needs {what}.")


@storable
@dataclass(frozen=True)
class Float(_Named):
    """A real number from `low` to `high`.

    Attributes:
        log: Whether the model sees its logarithm.
        step: If given, only `low + k * step` is valid.
        offset: Added before the logarithm is taken, so that `low` may be 0.
        when: `(parent, *choices)` if it applies only under those values of another
            parameter.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None
    offset: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(low=float(self.low), high=float(self.high), log=bool(self.log))
        self._require(math.isfinite(self.high - self.low), "finite bounds")
        self._require(self.low <= self.high, "its low bound below its high bound")
        positive = self.low + self.offset > 0
        self._require(positive or not self.log, "positive bounds on a log scale")
        self._require(self.step is None or self.step > 0, "a positive step")

    def __str__(self) -> str:
        words = [type(self).__name__.lower(), f"{self.low:.6g} to {self.high:.6g}"]
        if self.log:
            words.append(
                "log scale" + f" offset by {self.offset:g}" * bool(self.offset)
            )
        if self.step not in (None, type(self).step):
            words.append(f"step {self.step:g}")
        return ", ".join(words)

    @property
    def bounds(self) -> np.ndarray:
        """The `2 x 1` encoded bounds."""
        return self._scaled(np.array([[self.low], [self.high]], dtype=float))

    def accepts(self, cells: pd.Series) -> np.ndarray:
        """The cells that `encode` takes."""
        values = numbers(cells).to_numpy()
        return np.isfinite(values) & ((values + self.offset > 0) | (not self.log))

    def encode(self, cells: pd.Series) -> np.ndarray:
        """`n x 1`: the values or their logarithms, whatever the bounds."""
        values = numbers(cells).to_numpy()
        refuse_cells(cells, ~np.isfinite(values), "but needs a finite number")
        if self.log:
            refuse_cells(
                cells,
                ~self.accepts(cells),
                "but is on a log scale; declare it as linear when reading the history",
            )
        return self._scaled(values)[:, None]

    def decode(self, X: np.ndarray) -> np.ndarray:
        """The valid values nearest to `n x 1` encoded ones."""
        return self._nearest(self._unscaled(X[:, 0]))

    def restore(self, X: np.ndarray) -> np.ndarray:
        """The inverse of `encode`, whatever the bounds."""
        values = self._unscaled(X[:, 0])
        return _rounded(values, values + self.offset, 13)

    def quantile(self, u: np.ndarray) -> np.ndarray:
        """Valid values, spread evenly on the parameter's scale for `u` in [0, 1]."""
        low, high = self._span()
        values = self._unscaled(low + u * (high - low))
        if self.step is None:  # no more digits than matter, so people can type them
            reach = (high - low) * (values + self.offset if self.log else 1)
            values = _rounded(values, reach, digits=4)
        return self._nearest(np.select([u <= 0, u >= 1], [self.low, self.high], values))

    def cdf(self, cells: pd.Series) -> np.ndarray:
        """The inverse of `quantile`."""
        low, high = self._span()
        values = numbers(cells).fillna(self.low).to_numpy().clip(self.low, self.high)
        return (self._scaled(values) - low) / ((high - low) or 1)

    @property
    def count(self) -> float:
        """The number of valid values."""
        if self.step is None:
            return math.inf if self.low < self.high else 1
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1

    def levels(self) -> np.ndarray:
        """Every valid value, if `count` is finite."""
        return self._nearest(self.low + np.arange(self.count) * (self.step or 0.0))

    def _span(self) -> np.ndarray:
        """The scaled bounds, widened so that the end steps get their fair share."""
        room = self.low + self.offset if self.log else math.inf
        margin = min(self.step or 0, room) / 2
        return self._scaled(np.array([self.low - margin, self.high + margin]))

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return np.log(values + self.offset) if self.log else values

    def _unscaled(self, values: np.ndarray) -> np.ndarray:
        return np.exp(values) - self.offset if self.log else values

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        if self.step is not None:
            steps = np.rint((values - self.low) / self.step).clip(0, self.count - 1)
            values = self.low + steps * self.step
        # Rounding turns 0.30000000000000004 back into 0.3.
        size = self.step or values + self.offset
        return _rounded(values, size, 13).clip(self.low, self.high) + 0.0  # not -0.0


@storable
@dataclass(frozen=True)
class Integer(Float):
    """A whole number from `low` to `high`. The attributes are those of `Float`."""

    step: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        whole = all(float(v).is_integer() for v in (self.low, self.high, self.step))
        self._require(whole, "whole numbers for its bounds and step")
        self._set(low=int(self.low), high=int(self.high), step=int(self.step))

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        return np.rint(super()._nearest(values)).astype(np.int64)


@storable
@dataclass(frozen=True)
class Categorical(_Named):
    """One of several unordered choices, each with a one-hot column.

    Attributes:
        choices: Text, numbers, booleans or None.
        unseen: Further categories, which have no column of their own.
        when: As for `Float`.
    """

    choices: tuple[Any, ...]
    unseen: tuple[Any, ...] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(not isinstance(self.choices, str), "a list of choices")
        choices = [c.item() if isinstance(c, np.generic) else c for c in self.choices]
        self._set(choices=tuple(choices), unseen=tuple(self.unseen))
        self._require(0 < len(choices) <= MAX_CHOICES, f"1 to {MAX_CHOICES} choices")
        plain = all(c is None or isinstance(c, str | int | float) for c in choices)
        self._require(plain, "choices that are text, numbers, booleans or None")
        distinct = {str(category(choice)) for choice in choices}
        self._require(len(distinct) == len(choices), "distinct choices")

    def __str__(self) -> str:
        return f"one of {listing(self.choices)}"

    @property
    def bounds(self) -> np.ndarray:
        """The `2 x k` encoded bounds."""
        return np.outer([0.0, 1.0], np.ones(len(self.choices)))

    def including(self, cells: pd.Series) -> Categorical:
        """A copy that tells apart the unseen categories among `cells`."""
        unknown = cells[self.codes(cells) < 0]
        new = {category(cell) for cell in unknown.unique()}
        unseen = (*self.unseen, *sorted(new, key=str))
        return Categorical(self.name, self.choices, unseen=unseen, when=self.when)

    def codes(self, cells: pd.Series) -> np.ndarray:
        """Each cell's place among the choices and unseen categories, or -1."""
        known = [str(category(value)) for value in (*self.choices, *self.unseen)]
        places = {label.casefold(): i for i, label in enumerate(known)}
        places |= {label: i for i, label in enumerate(known)}
        which, values = pd.factorize(cells, use_na_sentinel=False)
        labels = [str(category(value)) for value in values]
        found = [places.get(text, places.get(text.casefold(), -1)) for text in labels]
        return np.array(found, dtype=int)[which]

    def accepts(self, cells: pd.Series) -> np.ndarray:
        """The cells that hold a choice, or a known unseen category."""
        return self.codes(cells) >= 0

    def encode(self, cells: pd.Series) -> np.ndarray:
        """`n x k` one-hot rows. An unseen category is equally far from every choice."""
        k, codes = len(self.choices), self.codes(cells)
        if (codes < 0).any():
            refuse_cells(cells, (codes < 0) & cells.isna(), "but needs a category")
            codes = self.including(cells).codes(cells)
        # Off the centre of the choices' simplex, alternating sides. The first two
        # are as far from each choice as the choices are from one another.
        j = codes[:, None] - k
        unseen = (1 - (-1.0) ** j * (1 + j // 2) * math.sqrt(k + 1)) / k
        return np.where(j < 0, codes[:, None] == np.arange(k), unseen)

    def decode(self, X: np.ndarray) -> np.ndarray:
        """The choice with the largest of the `n x k` columns."""
        return self.levels()[X.argmax(-1)]

    def restore(self, X: np.ndarray) -> np.ndarray:
        """The inverse of `encode`. It gives None for an unseen category."""
        one_hot = (X.max(-1) == 1) & (X.sum(-1) == 1)
        return np.where(one_hot, self.decode(X), np.array(None))

    def quantile(self, u: np.ndarray) -> np.ndarray:
        """Choices, each taking an equal share of `u` in [0, 1]."""
        return self.levels()[(u * self.count).astype(int).clip(0, self.count - 1)]

    def cdf(self, cells: pd.Series) -> np.ndarray:
        """The inverse of `quantile`."""
        return (self.codes(cells).clip(0, self.count - 1) + 0.5) / self.count

    @property
    def count(self) -> int:
        """The number of valid values."""
        return len(self.choices)

    def levels(self) -> np.ndarray:
        """Every valid value."""
        return np.array(self.choices, dtype=object)


Parameter = Float | Integer | Categorical


def _rounded(values: np.ndarray, size: Any, digits: int) -> np.ndarray:
    """Keep `digits` decimal places after the leading digit of `size`."""
    places = digits - np.floor(np.log10(np.abs(size).clip(1e-200)))
    up, down = 10.0 ** places.clip(0), 10.0 ** (-places).clip(0)
    return np.rint(values * up / down) * down / up
