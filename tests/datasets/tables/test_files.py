"""A table means the same however it was saved."""

import csv
import datetime as dt
import io
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.tables import delimited, limits
from fedweave.datasets.tables.files import read_sheet
from fedweave.errors import UsageError
from tests.support.sheets import contents, read, read_with_notes, save, values

HEADER = "age,weight,city,label\n"
ROWS = "63,70.5,Zürich,ill\n41,,Oslo,well\n58,81.25,Zürich,well\n35,66,Oslo,ill\n"
PLAIN = HEADER + ROWS
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
EXPECTED = {
    "age": [63, 41, 58, 35],
    "weight": [70.5, None, 81.25, 66],
    "city": ["zürich", "oslo", "zürich", "oslo"],
    "label": ["ill", "well", "well", "ill"],
}


def each_line(form, text=PLAIN):
    return "".join(form.format(line, n=n) + "\n" for n, line in enumerate(text.splitlines()))


SAVED = {
    "plain": PLAIN,
    "windows": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "windows twice": PLAIN.replace("\n", "\r\r\n") + "\x1a",
    "old mac": PLAIN.replace("\n", "\r"),
    "bom": PLAIN.encode("utf-8-sig"),
    "unicode text": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "german": GERMAN,
    "sep line": "sep=;\n" + GERMAN,
    "bars": PLAIN.replace(",", "|"),
    "spaces": PLAIN.replace(",,", ",NA,").replace(",", "   "),
    "padded": PLAIN.replace(",", " ,  "),
    "padded quotes": each_line('"{}"').replace(",", '", "'),
    "lines in quotes": each_line('"{}"'),
    "title": "Export of 3 May, ward 7\n\n" + PLAIN,
    "padded title": "Export;;;\n;;;\n" + GERMAN,
    "comments": "# made by a tool, version 2, in May, at noon\n" + PLAIN,
    "numpy": "# " + PLAIN,
    "groups": "Body,,Other,\n" + PLAIN,
    "units": HEADER + "years,kg,,\n" + ROWS,
    "no units": HEADER + "-,-,,\n" + ROWS,
    "empty rows and columns": each_line("{},,") + ",,,,,\n\n  \n",
    "empty first column": each_line(",{}"),
    "separator after rows": HEADER + each_line("{},", ROWS),
    "pandas": "," + HEADER + each_line("{n},{}", ROWS),
    "pandas twice": "Unnamed: 0," + HEADER + each_line("{n},{}", ROWS),
    "r": HEADER + each_line('"{n}",{}', ROWS),
    "joined": PLAIN.replace("58", "\ufeff" + HEADER + "58"),
    "total": PLAIN + "Total,217.75,,\n",
    "mean": PLAIN + "Mean,72.6,,\nSource: the ward,,,\n",
    "footer": PLAIN + "(4 rows)\n",
    "a column twice": "age," + HEADER + "".join(f"{r[:2]},{r}\n" for r in ROWS.splitlines()),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_table(form):
    assert contents(read(SAVED[form])) == EXPECTED


def test_a_file_without_a_header_keeps_its_first_row():
    table = read(ROWS, label_column="column4")
    assert list(contents(table).values()) == list(EXPECTED.values())


def test_headings_may_be_numbers_or_empty_or_repeated():
    table = read("400,410,,x,x,label\n1,2,3,4,5,a\n2,3,4,5,7,b\n")
    assert list(table.columns) == ["400", "410", "column 3", "x", "x (2)"]
    assert len(read("0,1,2\n5,6,1\n7,8,0\n", label_column="2")) == 2


def test_a_last_row_is_a_total_only_if_it_adds_up():
    rows = "".join(f"{n % 4},{n}.5\n" for n in range(12))
    assert len(read(f"a,label\n{rows}18,72\n")) == 12
    assert len(read(f"a,label\n{rows}18,70\n")) == 13
    assert len(read("surgery,label\n" + "partial,1.5\n" * 4 + "total,2.5\n")) == 5


def test_a_short_row_lacks_its_last_values():
    table, notes = read_with_notes("label,a,b\nill,1,2\nwell,3\nill,5,6\n")
    assert values(table.columns["a"]) == [1, 3, 5]
    assert values(table.columns["b"]) == [2, None, 6]
    assert table.lines.tolist() == [2, 3, 4]
    assert "are short, and lack their last values: 3." in notes


cells = st.text('ab,;\t"\n é', max_size=5).map(lambda text: f"x{text}x")


@settings(max_examples=25)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("a", "label"), *rows])
    sheet = read_sheet(save(text.getvalue()), DatasetSettings(name="table"), "label".__eq__)
    found = zip(sheet["a"].by_row(), sheet["label"].by_row(), strict=True)
    assert list(found) == [tuple(" ".join(cell.split()) for cell in row) for row in rows]


@pytest.mark.parametrize(
    ("content", "name", "said"),
    [
        (PLAIN.replace("70.5", "70,5"), "t.csv", "Row 2 of t.csv has 5 cells for 4 columns"),
        (PLAIN.replace("Oslo,well", '"Oslo,well'), "t.csv", "Line 3 .* quote that is not closed"),
        (PLAIN.replace("Oslo", '"Oslo'), "t.csv", "Line 3 .* quote that is not closed"),
        (PLAIN.replace("Oslo", '"'), "t.csv", "Line 3 .* quote that is not closed"),
        (PLAIN.replace("age", "label"), "t.csv", "two columns 'label'"),
        ("", "t.csv", "is empty"),
        (HEADER, "t.csv", "no rows"),
        ("x", "t.xlsx", "Save its table as CSV"),
        (b"PK\x03\x04 a workbook", "t.csv", "Save its table as CSV"),
        ("PAR1 cut off", "t.parquet", "not a readable Parquet file"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(content, name, said):
    with pytest.raises(UsageError, match=said):
        read(save(content, name))


def test_parquet_types_are_read_for_what_they_mean():
    noon = dt.datetime(1970, 1, 3, 13, tzinfo=dt.timezone(dt.timedelta(hours=1)))
    columns = {
        "dose": [Decimal("1.250"), None],
        "level": pa.array([1.234, float("nan")], pa.float32()),
        "tiny": [1e-300, 0.1 + 0.2],
        "ward": pa.array(["East", None]).dictionary_encode(),
        "seen": [noon, None],
        "born": [dt.date(1969, 12, 31), None],
        "at": [dt.time(6, 30), None],
        "stay": [dt.timedelta(days=1), None],
        "smokes": [True, False],
        "blood": [{"high": 120, "low": 80}, None],
        "vector": [[0.5, 1.5], None],
        "ragged": [[0.5], [1.0, 2.0]],
        "scan": [b"\xff", b"\xfe"],
        "nothing": [None, None],
        "label": [b"ill", b"well"],
    }
    pq.write_table(pa.table(columns), "t.parquet")
    table, notes = read_with_notes(Path("t.parquet"))
    assert table.columns.pop("tiny").values.tolist() == columns["tiny"]
    assert contents(table) == {
        "dose": [1.25, None],
        "level": [1.234, None],
        "ward": ["east", None],
        "seen": [2.5, None],
        "born": [-1, None],
        "at": [6.5, None],
        "stay": [24, None],
        "smokes": [1, 0],
        "blood.high": [120, None],
        "blood.low": [80, None],
        "vector[0]": [0.5, None],
        "vector[1]": [1.5, None],
        "label": ["ill", "well"],
    }
    assert all(name in notes for name in ("'ragged'", "'scan'", "empty: nothing"))


def test_each_site_may_save_its_file_in_its_own_way():
    save("Body Weight;smokes;label\n70,5;WAHR;ill\n81;FALSCH;Ill\n".encode("utf-16"), "d/Köln.csv")
    save("label,age,body_weight,smokes\nwell,40,66.5,no\n", "d/Test Valley.CSV")
    pq.write_table(pa.table({"age": [50], "smokes": [1], "label": ["well"]}), "d/oslo.parquet")
    save("These are our sites.", "d/README.txt")
    save("x", "d/~$Köln.xlsx")
    table, notes = read_with_notes(Path("d"))
    assert values(table.sites) == ["Köln", "Köln", "oslo", "Test Valley"]
    assert set(table.splits) == {"train"}
    assert contents(table) == {
        "Body Weight": [70.5, 81, None, 66.5],
        "smokes": [1, 0, 1, 0],
        "age": [None, None, 50, 40],
        "label": ["ill", "ill", "well", "well"],
    }
    assert "Köln.csv lacks age" in notes


@pytest.mark.parametrize(
    "files",
    [
        {"a_test": ("a", "test"), "a_train": ("a", "train"), "b_train": ("b", "train")},
        {"a/test": ("a", "test"), "a/train": ("a", "train"), "b/train": ("b", "train")},
        {"test/a": ("a", "test"), "train/a": ("a", "train"), "train/b": ("b", "train")},
        {"a": ("a", "train"), "b": ("b", "train"), "test": (None, "test")},
        {"a/2020": ("a", "train"), "a/2021": ("a", "train"), "b/data": ("b", "train")},
        {"site=a/part-0": ("a", "train"), "site=b/part-0": ("b", "train")},
        {"heart_test": (None, "test"), "heart_train": (None, "train")},
        {"part-0": (None, "train"), "part-1": (None, "train")},
    ],
)
def test_the_paths_of_files_give_sites_and_splits(files):
    for name in files:
        save(PLAIN, f"d/{name}.csv")
    table = read(Path("d"))
    sites = values(table.sites) if table.sites else [None] * len(table)
    assert list(zip(sites, table.splits, strict=True))[::4] == list(files.values())


@pytest.mark.parametrize("name", ["c.xlsx", "codes.csv", "a.tsv"])
def test_a_file_that_would_be_lost_or_doubled_is_refused(name):
    save(PLAIN, "d/a.csv")
    save("name,meaning\nage,in years\n", f"d/{name}")
    with pytest.raises(UsageError, match=name):
        read(Path("d"))
    assert len(read(Path("d"), ignore=[name])) == 4


@pytest.mark.parametrize("limit", ["ROWS", "COLUMNS", "CELLS", "TEXT_BYTES"])
def test_too_large_a_table_is_refused_before_it_is_parsed(monkeypatch, limit):
    monkeypatch.setattr(limits, f"MOST_{limit}", 3)
    monkeypatch.delattr(delimited, "_parse")
    with pytest.raises(UsageError, match=f"more than 3 {limit.split('_')[-1].lower()}"):
        read(PLAIN)
