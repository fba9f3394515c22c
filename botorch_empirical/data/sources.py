"""The tables and folders of a history, joined into one table with each row's task."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from botorch_empirical.data.cells import (
    category,
    find_column,
    key,
    listing,
    require_column,
    tidy,
)
from botorch_empirical.data.tables import (
    READABLE,
    UNREADABLE,
    Table,
    format_of,
    located,
    read_table,
)
from botorch_empirical.errors import InputError

logger = logging.getLogger(__name__)

type Sources = Table | Sequence[Table] | Mapping[str, Table]


def join_sources(
    source: Sources, task: str | None, outcomes: list[str]
) -> tuple[pd.DataFrame, np.ndarray]:
    """All rows in one table, with columns matched by name, and each row's task."""
    tables = _named_tables(source)
    parts, tasks = [], []
    spelling: dict[str, str] = {}
    for name, table in tables.items():
        if table.empty:
            continue
        wanted = task or "task"
        if wanted in table.index.names and wanted not in table:
            table = table.reset_index()
        table = located(table, name)
        called = f"Table {name!r}" if len(tables) > 1 else "The table"
        for outcome in outcomes:
            require_column(table, outcome, called)
        column = find_column(table, "task")
        if task is not None:
            column = require_column(table, task, called)
        if column is None:
            tasks.append(np.full(len(table), name, dtype=object))
        else:
            tasks.append(_task_names(table[column]))
            table = table.drop(columns=column)
        if len(set(map(key, table))) == table.shape[1]:
            table = table.rename(columns=lambda c: spelling.setdefault(key(c), c))
        parts.append(table)
    if not parts:
        raise InputError("The history has no rows.")
    return pd.concat(parts), np.concatenate(tasks)


def _named_tables(source: Any) -> dict[str, pd.DataFrame]:
    if isinstance(source, Mapping):
        return {str(name): read_table(table) for name, table in source.items()}
    single = isinstance(source, str | pd.DataFrame) or not isinstance(source, Iterable)
    listed = [source] if single else list(source)
    if listed and isinstance(listed[0], Mapping):
        listed = [listed]
    tables: dict[str, pd.DataFrame] = {}
    seen: set[Path] = set()
    for item in listed:
        if not isinstance(item, str | PathLike):
            tables[f"table {len(tables)}"] = read_table(item)
            continue
        for path in _files(Path(item)):
            if path.resolve() not in seen:  # overlapping patterns name a file twice
                seen.add(path.resolve())
                name = str(path) if path.stem in tables else path.stem
                tables[name] = read_table(path)
    return tables


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = [file for file in sorted(path.iterdir()) if file.name[0] not in ".~"]
    files = [file for file in visible if format_of(file) in READABLE]
    if not files:
        raise InputError(f"The folder {path} holds no CSV, TSV or Parquet file.")
    if others := [file.name for file in visible if format_of(file) in UNREADABLE]:
        logger.warning("Skipped %s: not CSV, TSV or Parquet.", listing(others))
    return files


def _task_names(cells: pd.Series) -> np.ndarray:
    which, values = pd.factorize(cells)
    names = [tidy(v) if isinstance(v, str) else str(category(v)) for v in values]
    return np.array([*(name or None for name in names), None], dtype=object)[which]
