"""DataFrames, lists of dicts, and CSV, TSV and Parquet files, as one kind of table."""

import csv
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
from pandas.api.types import infer_dtype
from pandas.io.common import get_handle

from botorch_empirical.data.cells import PLACES, listing, places, plain
from botorch_empirical.data.delimited import parse
from botorch_empirical.errors import InputError

type Table = pd.DataFrame | str | PathLike[str] | Sequence[Mapping[str, Any]]

PARQUET = {".parquet", ".pq"}
READABLE = {".csv", ".tsv", ".tab"} | PARQUET
UNREADABLE = {".xlsx", ".xls", ".ods", ".json", ".jsonl", ".db", ".sqlite3"}
_PARQUET_CODECS = {".gzip", ".snappy"}
_COMPRESSED = {".gz", ".bz2", ".xz", ".zip", ".zst", ".tar"} | _PARQUET_CODECS


def read_table(table: Table) -> pd.DataFrame:
    """A DataFrame, a file or a list of dicts as a DataFrame with named columns.

    The cells of a text file stay text, with numbers in Python's spelling. A file's
    rows are labelled with their place in it, for messages.
    """
    if isinstance(table, str | PathLike):
        table = _read_file(Path(table))
    elif isinstance(table, Sequence) and all(isinstance(r, Mapping) for r in table):
        table = pd.DataFrame(list(table))
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            "A table must be a DataFrame, a file's path or a list of dicts, "
            f"not {type(table).__name__}."
        )
    if not all(isinstance(name, str) for name in table.columns):
        table = table.set_axis(list(map(_flat_name, table.columns)), axis=1)
    if table.columns.has_duplicates:
        repeated = table.columns[table.columns.duplicated()].unique()
        raise InputError(f"Several columns are named {listing(repeated)}. Rename them.")
    # Lists, such as the sizes of a network's layers, are categories.
    objects = table.columns[table.dtypes == "object"]
    rich = [name for name in objects if infer_dtype(table[name]).startswith("mixed")]
    return table.assign(**{n: table[n].map(plain) for n in rich}) if rich else table


def located(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """The table, with each row labelled by its source and its place there."""
    if table.index.names == PLACES:
        return table
    return table.set_axis(places(f"{source}, row", table.index.to_flat_index()))


def format_of(path: Path) -> str:
    """The suffix that names a file's format, such as ".csv" for `runs.CSV.gz`."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    return next((suffix for suffix in suffixes if suffix not in _COMPRESSED), "")


def _flat_name(name: object) -> str:
    return "_".join(map(str, name)).strip("_") if isinstance(name, tuple) else str(name)


def _read_file(path: Path) -> pd.DataFrame:
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}.")
    if format_of(path) in UNREADABLE:
        raise InputError(f"{path} is not a CSV, TSV or Parquet file. Export it as one.")
    parquet = PARQUET & set(map(str.lower, path.suffixes))  # also runs.parquet.zstd
    if not parquet and path.suffix.lower() in _PARQUET_CODECS:
        raise InputError(f"Only Parquet files may end in {path.suffix}. Unpack {path}.")
    try:
        if parquet:
            table = pd.read_parquet(path)
            table = table.reset_index(drop=not any(table.index.names))
            return located(table, str(path))
        with get_handle(path, "r", encoding="utf-8-sig", compression="infer") as file:
            return parse(file.handle.readlines(), str(path))
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (OSError, ValueError, EOFError, ImportError, BadZipFile, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
