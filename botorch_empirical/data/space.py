"""Named parameters, and the way between a table of them and a model's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_empirical.data.cells import find_column, listing, require_column
from botorch_empirical.data.parameters import Categorical, Parameter
from botorch_empirical.data.tables import Table, read_table
from botorch_empirical.errors import InputError
from botorch_empirical.storage import storable

type Changes = Mapping[str, Sequence[Any]] | Sequence[Parameter]


@storable
@dataclass(frozen=True, repr=False)
class SearchSpace:
    """Parameters in a fixed order. Their encoding does not depend on their bounds.

    >>> from botorch_empirical import Float
    >>> space = SearchSpace(
    ...     [Float("rate", 1e-4, 1, log=True), Categorical("solver", ["sgd", "adam"])]
    ... )
    >>> space.encode([{"solver": "adam", "rate": 1.0}]).tolist()
    [[0.0, 0.0, 1.0]]
    """

    parameters: Sequence[Parameter]

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", tuple(self.parameters))
        if not self.parameters or not all(isinstance(p, Parameter) for p in self):
            raise InputError(
                "A search space needs one or more of Float, Integer and Categorical."
            )
        if len(set(self.names)) < len(self):
            raise InputError(f"Parameter names repeat: {listing(self.names, 30)}.")
        for p in self:
            chain = [p]
            while (
                (when := chain[-1].when) and len(when) > 1 and len(chain) <= len(self)
            ):
                chain.append(self[when[0]])
            if when:
                raise InputError(
                    f"The condition of {chain[-1].name!r} must be (other parameter, "
                    "*values), and may not lead back to it."
                )

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, name: str) -> Parameter:
        found = find_column(self.names, name)
        if found is None:
            raise InputError(
                f"There is no parameter {name!r}, only {listing(self.names, 30)}."
            )
        return self.parameters[self.names.index(found)]

    def __repr__(self) -> str:
        width = max(map(len, self.names))
        return "\n".join(
            f"{p.name:{width}}  {p}"
            + (f", when {p.when[0]} is {listing(p.when[1:])}" if p.when else "")
            for p in self
        )

    @property
    def names(self) -> list[str]:
        return [p.name for p in self]

    @property
    def bounds(self) -> Tensor:
        """The `2 x d` bounds of the encoded inputs."""
        return torch.from_numpy(np.hstack([p.bounds for p in self]))

    @property
    def columns(self) -> dict[str, slice]:
        """Where each parameter lies among the `d` encoded columns."""
        ends = np.cumsum([p.bounds.shape[1] for p in self]).tolist()
        spans = map(slice, [0, *ends[:-1]], ends, strict=True)
        return dict(zip(self.names, spans, strict=True))

    def select(self, table: Table) -> pd.DataFrame:
        """A table's parameter columns, under this space's names and in its order."""
        table = read_table(table)
        if not len(table):
            return pd.DataFrame(columns=self.names)
        # A conditional parameter that no row uses may have no column.
        absent = [p for p in self if p.when and find_column(table, p.name) is None]
        table = table.assign(**{p.name: np.nan for p in absent}) if absent else table
        found = [require_column(table, name) for name in self.names]
        return table[found].set_axis(self.names, axis=1)

    def encode(self, table: Table) -> Tensor:
        """The `n x d` float64 inputs of a table's rows. Other columns are ignored."""
        table = self.select(table)
        blocks = []
        for p in self:
            block = np.tile(p.bounds.mean(0), (len(table), 1))
            applies = self.applies(p, table)
            block[applies] = p.encode(table[p.name][applies])
            blocks.append(block)
        return torch.from_numpy(np.hstack(blocks))

    def decode(self, X: Tensor) -> pd.DataFrame:
        """The valid named rows nearest to `n x d` encoded inputs."""
        d = self.bounds.shape[1]
        if X.ndim != 2 or X.shape[1] != d:
            raise InputError(f"X must be n x {d}, but its shape is {tuple(X.shape)}.")
        values, columns = X.detach().cpu().double().numpy(), self.columns
        return self._table([p.decode(values[:, columns[p.name]]) for p in self])

    def recode(self, X: Tensor, other: SearchSpace) -> Tensor:
        """This space's `n x d` inputs, as another space encodes the same rows."""
        if other == self:
            return X
        values, columns = X.cpu().numpy(), self.columns
        rows = self._table([p.restore(values[:, columns[p.name]]) for p in self])
        return other.encode(rows).to(X)

    def quantile(self, U: np.ndarray) -> pd.DataFrame:
        """Valid named rows for `n x len(self)` points of the unit cube."""
        return self._table([p.quantile(u) for p, u in zip(self, U.T, strict=True)])

    def cdf(self, table: pd.DataFrame) -> np.ndarray:
        """The inverse of `quantile`, for selected columns."""
        return np.stack([p.cdf(table[p.name]) for p in self], axis=-1)

    def grid(self, most: int) -> pd.DataFrame | None:
        """Every valid row, or None if there are more than `most`."""
        if math.prod(p.count for p in self) > most:
            return None
        levels = [p.levels() for p in self]
        places = np.indices([len(values) for values in levels]).reshape(len(self), -1)
        return self._table([v[i] for v, i in zip(levels, places, strict=True)])

    def applies(self, parameter: Parameter, table: pd.DataFrame) -> np.ndarray:
        """The rows in which a parameter has a say. Elsewhere it is mid-range."""
        if not parameter.when:
            return np.ones(len(table), dtype=bool)
        parent, *choices = parameter.when
        codes = Categorical(parent, tuple(choices)).codes(table[self[parent].name])
        return (codes >= 0) & self.applies(self[parent], table)

    def missing(self, parameter: Parameter, table: pd.DataFrame) -> np.ndarray:
        """The rows that need a value for a parameter, but have none."""
        cells = table[parameter.name]
        empty = cells.isna().to_numpy() & self.applies(parameter, table)
        if isinstance(parameter, Categorical):  # None may be a choice
            return empty & (parameter.codes(cells) < 0)
        return empty

    def complete(self, table: pd.DataFrame) -> np.ndarray:
        """The rows in which no value is missing."""
        return ~np.any([self.missing(p, table) for p in self], axis=0)

    def accepts(self, table: pd.DataFrame) -> np.ndarray:
        """The rows whose every value this space can encode."""
        usable = [p.accepts(table[p.name]) | ~self.applies(p, table) for p in self]
        return np.all(usable, axis=0)

    def including(self, columns: pd.DataFrame | Mapping[str, Any]) -> SearchSpace:
        """A copy that encodes these columns' unseen categories alike in every call."""
        if isinstance(columns, pd.DataFrame):
            columns = {str(name): cells.dropna() for name, cells in columns.items()}
        return SearchSpace(
            [
                p.including(pd.Series(columns[p.name], dtype=object))
                if isinstance(p, Categorical) and p.name in columns
                else p
                for p in self
            ]
        )

    def changed(self, changes: Changes | SearchSpace) -> SearchSpace:
        """A copy with other bounds or choices for some parameters.

        Args:
            changes: Parameters that replace their namesakes, or a mapping from names
                to `(low, high)` or to a list of choices.
        """
        if isinstance(changes, Mapping):
            changes = [_rebound(self[name], to) for name, to in changes.items()]
        new = {}
        for parameter in changes:
            if not isinstance(parameter, Parameter):
                raise InputError(
                    "Give bounds as parameters, or by name: {'rate': (0.01, 0.1)}."
                )
            old = self[parameter.name]
            new[old.name] = replace(
                parameter, name=old.name, when=parameter.when or old.when
            )
        return SearchSpace([new.get(p.name, p) for p in self])

    def _table(self, columns: list[np.ndarray]) -> pd.DataFrame:
        table = pd.DataFrame(
            {
                name: pd.Series(column, dtype=column.dtype)
                for name, column in zip(self.names, columns, strict=True)
            }
        )
        for p in self:
            if p.when:
                column = table[p.name].astype(object)
                table[p.name] = column.where(self.applies(p, table), None)
        return table


def _rebound(parameter: Parameter, to: Sequence[Any]) -> Parameter:
    if isinstance(parameter, Categorical):
        return replace(parameter, choices=(to,) if np.isscalar(to) else tuple(to))
    try:
        low, high = map(float, np.broadcast_to(to, 2))
    except TypeError, ValueError:
        raise InputError(
            f"Parameter {parameter.name!r} needs (low, high), not {to!r}."
        ) from None
    return replace(parameter, low=low, high=high)
