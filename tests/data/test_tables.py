import csv
import gzip
import zipfile

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from botorch_empirical import InputError
from botorch_empirical.data.cells import numbers
from botorch_empirical.data.delimited import to_csv
from botorch_empirical.data.tables import read_table

CLEAN = "solver,rate,loss\nsgd,0.5,1250.5\nadam,0.001,-2\nl bfgs,0.25,\n"
SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": (
        'solver,rate,loss\nsgd,"0,5","1.250,5"\nadam,"0,001",-2\nl bfgs,"0,25",\n'
    ),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "percentages": "solver,rate,loss\nsgd,50%,1250.5\nadam,0.1%,-2\nl bfgs,25 %,\n",
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Runs, spring\n\n" + CLEAN,
    "padded title": "Runs,,\nExported,2024,\n,,\n" + CLEAN,
    "comments": "# a, b, c, d\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("adam", "solver,rate,loss\nadam"),
    "appended without the outcome": CLEAN.replace("adam", "solver,rate\nadam"),
    "header as a comment": "# " + CLEAN,
    "all quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "no last line break": CLEAN.rstrip(",\n"),
    "totals": CLEAN + "Total,0.751,1248.5\n",
    "typographic minus": CLEAN.replace("-", "−"),
    "marked missing": CLEAN.replace("0.25,", "0.25,N/A"),
}


def assert_clean(table):
    assert table["solver"].tolist() == ["sgd", "adam", "l bfgs"]
    assert numbers(table["rate"]).tolist() == [0.5, 0.001, 0.25]
    assert numbers(table["loss"]).fillna(99).tolist() == [1250.5, -2, 99]


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_ways_of_saving_give_one_table(tmp_path, text):
    (tmp_path / "runs.csv").write_bytes(text.encode())
    assert_clean(read_table(tmp_path / "runs.csv"))


def test_compressed_and_parquet_files(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    with zipfile.ZipFile(tmp_path / "b.csv.zip", "w") as archive:
        archive.writestr("b.csv", CLEAN)
    pd.read_csv(tmp_path / "a.csv.gz").to_parquet(tmp_path / "c.parquet.gzip")
    for path in tmp_path.iterdir():
        assert_clean(read_table(path))


def test_written_text_stays_text_and_reads_back(tmp_path):
    table = pd.DataFrame({"=a": ["=1+1", "-cmd(1)", "-O3"], "n": [-1, 2, 3], "x": 0.5})
    (tmp_path / "a.csv").write_text(to_csv(table))
    assert to_csv(table) == "'=a,n,x\n'=1+1,-1,0.5\n'-cmd(1),2,0.5\n-O3,3,0.5\n"
    assert read_table(tmp_path / "a.csv")["=a"].tolist() == table["=a"].tolist()


def test_words_that_only_look_like_missing_values_are_kept(tmp_path):
    (tmp_path / "a.csv").write_text('metal,layers,y\nNa,"64,32",0.5\nNone,"8,8",1\n')
    table = read_table(tmp_path / "a.csv")
    assert table["metal"].tolist() == ["Na", "None"]
    assert table["layers"].tolist() == ["64,32", "8,8"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", b"x;y\n1,250;2\n", "'1,250'.*line 2.*decimals or thousands"),
        ("a.csv", b"x,y\n1,2\n1,2\n3,4,5\n", "line 4 has 3 cells"),
        ("a.csv", b'x,y\n1,"a\nb"\n1,2\n3,4,5\n', "line 5 has 3 cells"),
        ("a.csv", b'x,note\n1,a\n2,"good\n3,b\n', "line 3 has an unclosed quote"),
        ("a.csv", b"x,y\n5%,2\n0.1,2\n", "other cells are percentages"),
        ("a.csv", b"x,x\n1,2\n", "Several columns are named 'x'"),
        ("a.csv", b"1,2\n3,4\n", "needs a header"),
        ("a.csv", "x,é\n1,2\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "x,y\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("a.csv.gzip", gzip.compress(b"x,y\n", mtime=0), "Unpack"),
        ("a.csv", b"x,y\n\0\0\x001,2\n", "NUL characters"),
        ("a.xlsx", b"PK", "Export it"),
        ("a.parquet", b"x,y\n", "cannot be read"),
        ("a.csv.zip", b"x,y\n", "cannot be read"),
    ],
)
def test_unreadable_or_ambiguous_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / name)


@given(
    rows=st.lists(st.lists(st.text('ab ,"\n', max_size=4), max_size=2), max_size=6),
    separator=st.sampled_from(",\t"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("written") / "a.csv"
    rows = [[str(i), *row] for i, row in enumerate(rows)]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["x", "y", "z"], *rows])
    expected = [[cell.strip() for cell in [*row, "", ""][:3]] for row in rows]
    assert read_table(path).fillna("").to_numpy().tolist() == expected


@pytest.mark.parametrize("stray", [[], ["1_0", "0x1", "one"]])
def test_numbers_are_those_of_python(stray):
    cells = ["0.1", "-2.5E-7", "+3", ".5", "5.", "0.30000000000000004", "-Inf"]
    found = numbers(pd.Series([*cells, None, *stray]))
    assert found.dropna().tolist() == list(map(float, cells))
