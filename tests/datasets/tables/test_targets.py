"""The task follows from the targets, of a table or of listed images."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.sources.own import find_source
from fedweave.datasets.tables.targets import targets_of_array
from fedweave.errors import UsageError
from tests.support.images import write
from tests.support.sheets import as_text, read, read_with_notes, save

SKEWED = [n * n % 67 + n % 5 for n in range(90)]


def targets(task=None, **columns):
    text = as_text(x=[1] * len(next(iter(columns.values()))), **columns)
    found = read(text, label_column=list(columns), task=task).targets
    return found.task, list(found.names), found.values.tolist()


@pytest.mark.parametrize(
    ("columns", "task"),
    [
        ({"t": ["cat", "dog"]}, "classes"),
        ({"t": [0, 4, 2, 1]}, "classes"),
        ({"t": ["-1.0", "1.0"]}, "classes"),
        ({"label": [*range(40)] * 3}, "classes"),
        ({"t": [0.5, 1, 2]}, "regression"),
        ({"t": [100, 250, 990]}, "regression"),
        ({"t": SKEWED}, "regression"),
        ({"score": [*range(15)] * 3}, "regression"),
        ({"t": ["$1,200.50", "$90"]}, "regression"),
        ({"a": [1.5, 2], "b": [30, 40]}, "regression"),
        ({"a": [0, 1], "b": [1, 1]}, "labels"),
        ({"a": [0, 1], "b": [1, 0]}, "classes"),
    ],
)
def test_the_task_follows_from_the_targets(columns, task):
    assert targets(**columns)[0] == task


@pytest.mark.parametrize(
    ("columns", "task"),
    [
        ({"t": [*range(15)] * 3}, "regression"),
        ({"t": [*range(40)] * 3}, "classes"),
        ({"t": ["a", "b", "a, b"]}, "labels"),
        ({"t": ["1", "2", "1,2"]}, "labels"),
        ({"a": [1, -1, 0], "b": [0, 1, 1]}, "regression"),
    ],
)
def test_ambiguous_targets_are_refused_until_the_task_is_given(columns, task):
    with pytest.raises(UsageError, match=f"task={task}"):
        targets(**columns)
    assert targets(task, **columns)[0] == task


@pytest.mark.parametrize(
    "columns",
    [
        {"t": ["Mass|Nodule", "Nodule", "", "Mass"]},
        {"t": ["Mass; Nodule", "Nodule", "No Finding", "Mass"]},
        {"t": ["['Mass', 'Nodule']", "['Nodule']", "[]", "['Mass']"]},
        {"Mass": [1, 0, 0, 1], "Nodule": ["yes", "TRUE", "no", "0.0"]},
        {"Mass": ["x", "", "", "x"], "Nodule": [1, 1, "", ""]},
    ],
)
def test_several_labels_in_any_form(columns):
    assert targets(**columns) == ("labels", ["Mass", "Nodule"], [[1, 1], [0, 1], [0, 0], [1, 0]])


@pytest.mark.parametrize("columns", [{"t": ["a|b", "a", "b"]}, {"a": "x x", "b": "xx "}])
def test_a_file_without_answers_does_not_say_that_no_label_applies(columns):
    save(as_text(x="123", **columns), "d/train.csv")
    save(as_text(x="45", **dict.fromkeys(columns, "  ")), "d/test.csv")
    assert read(Path("d"), label_column=list(columns)).splits.tolist() == ["train"] * 3


def test_one_answer_in_several_spellings_is_one_class():
    assert targets(t=["Yes", "no", "TRUE", "0"]) == ("classes", ["no", "yes"], [1, 0, 1, 0])
    assert targets(t=["ill", "ILL", "ill", "None"]) == ("classes", ["ill", "None"], [0, 0, 0, 1])


@pytest.mark.parametrize("given", [("ill", "well"), ("1.5", "2.5")])
def test_a_row_without_its_target_is_left_out(given):
    table, notes = read_with_notes(as_text(x="12345", label=[given[0], "?", "", "NA", given[1]]))
    assert table.columns["x"].values.tolist() == [1, 5]
    assert "3 of the 5 rows of table.csv lack a target, and are left out: 3, 4, 5." in notes


@pytest.mark.parametrize(
    ("columns", "task", "said"),
    [
        ({"t": [*SKEWED, "1O"]}, None, "'1O'"),
        ({"t": [0, 1] * 20 + ["l"]}, None, "'l'"),
        ({"t": [f"P{n}" for n in range(30)]}, None, "a value of their own"),
        ({"t": ["2024-01-31", "2024-02-01"]}, None, "dates"),
        ({"t": ["", "?"]}, None, "no values"),
        ({"t": ["cat", "dog"]}, "regression", "'cat'"),
        ({"a": [0, 1], "b": [1, 1]}, "classes", "task=labels"),
        ({"a": [0, 1], "b": [1, 2]}, "labels", "neither 0 nor 1"),
    ],
)
def test_unfit_targets_are_refused(columns, task, said):
    with pytest.raises(UsageError, match=said):
        targets(task, **columns)


def test_sites_that_code_their_classes_differently_are_refused():
    save(as_text(x="123456", label="010101"), "d/a.csv")
    save(as_text(x="123456"), "d/b.csv")
    with pytest.raises(UsageError, match="Name the classes alike"):
        read(Path("d"))


def test_an_array_of_targets_follows_the_same_rule_and_loses_no_bit():
    settings, numbers = DatasetSettings(name="npz"), np.random.default_rng(0).normal(1e9, 1, (9, 2))
    assert (targets_of_array(numbers, settings).values == numbers).all()
    assert targets_of_array(np.array([[True, True], [False, True]]), settings).task == "labels"
    with pytest.raises(UsageError, match="Row 2 of the array y lacks a target"):
        targets_of_array(np.array([0.5, np.nan]), settings)


def listing(path, name, **keys):
    return find_source(Path(path).absolute(), DatasetSettings(name=name, **keys)).read()


BOTH = ("labels", ("Mass", "Nodule"), [[1, 1], [0, 1], [0, 0]])


@pytest.mark.parametrize("name", ["folder", "hub"])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"finding": ["Mass|Nodule", "Nodule", ""]}, BOTH),
        ({"finding": [["Mass", "Nodule"], ["Nodule"], []]}, BOTH),
        ({"Mass": [1, 0, 0], "Nodule": [1, 1, 0]}, BOTH),
        ({"age": [31, 70, 55]}, ("regression", ("age",), [[31], [70], [55]])),
        ({"label": [0.5, 1.25, 2.0]}, ("regression", ("label",), [[0.5], [1.25], [2]])),
        ({"label": [31, 70, 55]}, None),
    ],
)
def test_listed_images_take_the_same_targets(name, columns, expected):
    write({f"{n}.png": n for n in range(3)})
    if name == "hub":
        pq.write_table(pa.table({"image": [b""] * 3, **columns}), path := "data/all.parquet")
    else:
        path = save(as_text(path=[f"{n}.png" for n in range(3)], **columns), "data/list.csv")
    found = listing(path, name, label_column=list(columns)).targets
    assert (found and (found.task, found.names, found.values.tolist())) == expected


@pytest.mark.parametrize(
    "grades", [("0", "0.5", "1"), ("5mm", "8mm", "1cm"), ("1.5", "2", "other")]
)
def test_a_few_grades_of_images_are_classes(grades):
    write({f"{n}.png": n for n in range(9)})
    save(as_text(path=[f"{n}.png" for n in range(9)], label=grades * 3), "data/list.csv")
    found = listing("data/list.csv", "folder")
    assert (found.targets, tuple(each.label for each in found.entries)) == (None, grades * 3)


def test_columns_of_0_and_1_beside_images_need_no_key():
    write({f"{n}.png": n for n in range(3)})
    save("path,Mass,Nodule\n0.png,1,1\n1.png,0,1\n2.png,0,0\n", "data/list.csv")
    found = listing("data/list.csv", "folder").targets
    assert (found.task, found.names, found.values.tolist()) == BOTH


def test_lists_of_class_numbers_take_their_names_from_the_parquet_file():
    features = {"labels": {"feature": {"names": ["Nodule", "Mass"]}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": [b""] * 3, "labels": [[0, 1], [0], []]}, metadata=metadata)
    pq.write_table(table, "all.parquet")
    found = listing("all.parquet", "hub").targets
    assert (found.task, found.names, found.values.tolist()) == BOTH
