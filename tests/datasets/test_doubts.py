"""Data that would be misread is read rightly, or refuses a new run."""

import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.datasets.names import label_numbers, number_names
from fedweave.datasets.partitions.run_split import load_split
from tests.support.images import advised, doubts, encoded, listed, load, plain, write
from tests.support.runs import run


def write_table(paths, labels, **columns):
    write(dict.fromkeys(paths, 1))
    lines = [("path", "label", *columns), *zip(paths, labels, *columns.values(), strict=True)]
    text = "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)
    Path("data/list.csv").write_text(text)
    return "data/list.csv"


def labelled(labels):
    return write_table([f"{n}.png" for n in range(len(labels))], labels)


@pytest.mark.parametrize("places", [range(5), [0] * 5])
def test_separators_make_no_class(places):
    spellings = ["no_tumor", "no tumor", "no-tumor", "notumor", "no – tumor"]
    assert number_names(spellings, places, None)[0] == ("no_tumor",)
    assert len(number_names(spellings, places, exact=True)[0]) == 5
    assert label_numbers(["No Tumor", "stage-1"], ["stage_1", "no_tumor"]) == [1, 0]


@pytest.mark.parametrize(
    "names", [("1_2", "12"), ("1.2", "1_2"), ("A", "A-"), ("t_-1", "t_1"), ("-x", "x")]
)
def test_a_sign_or_a_gap_between_digits_tells_classes_apart(names):
    assert len(number_names(names, range(2), None)[0]) == 2


def test_separators_still_count_in_the_order_of_classes():
    assert number_names(["aa", "a z"], range(2), None)[0] == ("a z", "aa")


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "dog", "cat, dog"],
        ["haze", "road", "water", "haze road", "road water"],
    ],
)
def test_what_may_be_several_labels_or_one_name_is_a_doubt(labels):
    data = load(labelled(labels))
    assert "lists several classes" in doubts(data)
    assert not doubts(load(labelled(labels), exact_names=True))
    assert not doubts(load(labelled(labels), task="classes"))


@pytest.mark.parametrize(
    "labels",
    [
        ["maillot", "maillot, tank suit", "tench, Tinca tinca"],
        ["red fox", "grey fox", "fox", "hot dog"],
        ["T-shirt/top", "top hat", "C", "C++"],
    ],
)
def test_a_name_of_several_words_is_one_label(labels):
    assert not doubts(load(labelled(labels)))


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["train", "train", "test"], ["train", "train", "test"]),
        (["x/Training/a", "y/valid/b", "x/test_set/a"], ["train", "validation", "test"]),
        (["train/train", "train/bus", "test/train"], ["train", "train", "test"]),
        (["fold/train", "fold/bus", "fold/train"], ["train"] * 3),
        (["test/p", "test/q", "test/r"], ["train"] * 3),
    ],
)
def test_a_table_takes_its_splits_from_its_paths(folders, splits):
    paths = [f"{folder}/{n}.png" for n, folder in enumerate(folders)]
    table = write_table(paths, ["train", "bus", "train"])
    assert [entry.split for entry in listed(table)] == splits
    assert {entry.split for entry in listed(table, ignore=["split_folders"])} == {"train"}


def test_a_test_folder_beside_others_is_a_doubt():
    table = write_table(["old/1.png", "new/2.png", "test/3.png"], "aba")
    assert "lie in test, new, old" in doubts(load(table))


@pytest.mark.parametrize("source", ["csv", "parquet"])
def test_a_common_test_table_needs_no_client_and_no_subject(source):
    write({f"{n}.png": n for n in range(3)})
    write({"train.csv": b"path,label,user,tree\n0.png,a,u,1\n1.png,b,v,2"})
    write({"test.csv": b"path,label\n2.png,a"})
    train = {"image": [encoded(plain(0))] * 2, "label": ["a", "b"], "user": ["u", "v"]}
    pq.write_table(pa.table(train | {"tree": [1, 2]}), "data/train.parquet")
    pq.write_table(pa.table({"image": [encoded(plain(2))], "label": ["a"]}), "data/test.parquet")
    where = ("data/*.csv", "folder") if source == "csv" else ("data", "hub")
    entries = listed(*where, client_column="user", group_column="tree")
    found = sorted((entry.split, entry.site) for entry in entries)
    assert found == [("test", ""), ("train", "u"), ("train", "v")]


@pytest.mark.parametrize(
    "lower",
    [
        ("indoor", "outdoor"),
        ("Day", "Night"),
        ("site_a", "site_b"),
        ("40X", "100X"),
        ("oslo", "rome"),
    ],
)
def test_classes_with_the_same_subfolders_are_not_taken_for_sites(lower):
    write({f"{pet}/{name}/1.png": 1 for pet in ("cat", "dog") for name in lower})
    settled = load(**advised(doubts(load())))
    assert (settled.classes, settled.sites, doubts(settled)) == (("cat", "dog"), (), "")


@pytest.mark.parametrize(
    ("upper", "lower"), [(("oslo", "rome"), ("cat", "dog")), (("site1", "site2"), ("day", "night"))]
)
def test_sites_with_the_same_classes_are_no_doubt(upper, lower):
    write({f"{site}/{name}/1.png": 1 for site in upper for name in lower})
    assert (load().sites, doubts(load())) == (upper, "")


@pytest.mark.parametrize(
    ("column", "is_doubt"), [("Hospital ID", True), ("is_test", True), ("anatom_site", False)]
)
def test_an_unused_column_is_a_doubt_if_it_plainly_holds_sites_or_splits(column, is_doubt):
    table = write_table(["1.png", "2.png"], "ab", **{column: [0, 1]})
    assert bool(doubts(load(table))) == is_doubt
    assert not doubts(load(table, ignore=[column]))


@pytest.mark.parametrize("source", ["csv", "parquet", "beside folders"])
@pytest.mark.parametrize(
    ("column", "cells", "is_doubt"),
    [
        ("source", "nnnsss", True),
        ("Scanner Model", "nsnsns", True),
        ("kfold", [0, 1, 2, 0, 1, 2], True),
        ("held_for_test", [True, False] * 3, True),
        ("source_url", "uvwxyz", False),
        ("lesion_location", "nnnsss", False),
        ("center_x", [1, 1, 1, 2, 2, 2], False),
    ],
)
def test_a_vague_column_is_a_doubt_if_its_values_fit(source, column, cells, is_doubt):
    labels = list("aabbab")
    paths = [f"{label}/{n}.png" for n, label in enumerate(labels)]
    where = write_table(paths, labels, **{column: cells}), "folder"
    if source == "parquet":
        columns = {"image": [encoded(plain(1))] * 6, "label": labels, column: list(cells)}
        pq.write_table(pa.table(columns), "a.parquet")
        where = "a.parquet", "hub"
    elif source != "csv":
        where = "data", "folder"
    assert (column in doubts(load(*where))) == is_doubt
    assert not doubts(load(*where, ignore=[column]))


def test_a_vague_column_is_no_doubt_beside_the_one_that_is_used():
    paths = [f"{n}.png" for n in range(4)]
    assert not doubts(load(write_table(paths, "abab", site="nnss", scanner="xyyx")))


def test_a_parquet_column_that_says_train_and_test_is_a_doubt_under_any_name():
    columns = {"image": [encoded(plain(1))] * 2, "label": ["a", "b"], "phase": ["train", "test"]}
    pq.write_table(pa.table(columns), "a.parquet")
    assert advised(doubts(load("a.parquet", "hub"))) == {"split_column": "phase"}


@pytest.mark.parametrize(
    ("name", "is_doubt"), [("domain", True), ("test_idx", True), ("boxes_train", False)]
)
def test_a_vague_array_is_a_doubt(name, is_doubt):
    np.savez("a.npz", x=np.zeros((4, 5, 5), np.uint8), y=[0, 1] * 2, **{name: [0, 0, 1, 1]})
    assert bool(doubts(load("a.npz", "npz"))) == is_doubt


def test_a_list_of_test_images_beside_class_folders_is_a_doubt():
    write({"a/1.png": 1, "a/2.png": 2, "b/3.png": 3, "test.txt": b"a/2.png\nb/3.png"})
    assert "test.txt sets images aside" in doubts(load())
    assert not doubts(load(ignore=["test.txt"]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("splits.csv", b"image,split\n0.png,train\n1.png,test"),
        ("more.tsv", b"image\thospital\n0\toslo\n1\trome"),
        ("test_list.txt", b"0.png\n1.png"),
    ],
)
def test_splits_or_sites_in_a_second_table_are_a_doubt(name, content):
    table = labelled("abab")
    write({name: content})
    assert not doubts(load(table, ignore=advised(doubts(load(table)))["ignore"].strip('"')))


def test_a_table_of_other_images_is_no_doubt():
    write({"other.csv": b"image,patient,split\nx.png,1,train\ny.png,2,test"})
    assert not doubts(load(labelled("abab")))


def test_a_second_table_names_the_subjects():
    write({"people.csv": b"image,patient_id\n,(number)\n0.png,7\n1.png,7\n2.png,8\n3.png,9"})
    subjects = [entry.subject for entry in listed(labelled("abab"))]
    assert subjects[0] == subjects[1]
    assert len(set(subjects)) == 3


@pytest.mark.parametrize("name", ["metadata.jsonl", "cohort.xlsx"])
@pytest.mark.parametrize("source", ["data", "data/list.csv"])
@pytest.mark.parametrize(("column", "is_doubt"), [("Patient ID", True), ("age", False)])
def test_subjects_in_a_file_that_cannot_be_read_are_a_doubt(name, source, column, is_doubt):
    write_table([f"{label}/{n}.png" for n, label in enumerate("abab")], "abab")
    if name.endswith("jsonl"):
        write({name: json.dumps({"file_name": "a/0.png", column: 7}).encode()})
    else:
        with ZipFile(f"data/{name}", "w") as book:
            texts = f"<sst><si><t>image</t></si><si><t>{column}</t></si></sst>"
            book.writestr("xl/sharedStrings.xml", texts)
    assert (column in doubts(load(source))) == is_doubt
    assert not doubts(load(source, ignore=[name]))


def test_a_class_that_is_only_tested_is_a_doubt():
    def doubts_with(*keys):
        return doubts(load_split(compose_settings(["dataset=folder", "dataset.path=data", *keys])))

    write({"train/cat/1.png": 1, "train/dog/2.png": 2, "test/cat/3.png": 3, "test/dog/4.png": 4})
    write({"test/hound/5.png": 5})
    assert "no training images: hound" in doubts_with()
    assert not doubts_with("dataset.ignore=untrained_classes")


def test_a_limit_that_loses_a_class_of_a_sorted_table_is_a_doubt():
    def doubts_of(labels):
        keys = "dataset=folder", f"dataset.path={labelled(labels)}", "dataset.train_limit=30"
        return doubts(load_split(compose_settings([*keys, "dataset.test_share=0"])))

    assert "none is of the class 'c'" in doubts_of(sorted("abc" * 15))
    assert not doubts_of("ab" * 22 + "c")


def test_tables_of_different_sites_are_not_pooled_unasked():
    write({"1.png": 1, "2.png": 2, "oslo.csv": b"path,label\n1.png,a"})
    write({"rome.csv": b"path,label\n2.png,b"})
    assert "would be pooled" in (text := doubts(load("data/*.csv")))
    assert not doubts(load("data/*.csv", **advised(text)))


def test_images_that_a_guessed_range_leaves_black_are_a_doubt():
    ramp = np.arange(16, dtype=np.uint16).reshape(4, 4)
    write({"a/1.png": Image.fromarray(ramp * 60), "b/2.png": Image.fromarray(ramp * 4000)})
    assert "darkest sixteenth" in doubts(load())
    assert not doubts(load(pixel_range=(0, 65535)))


def test_a_doubt_refuses_a_new_run_and_lets_a_stored_one_go_on(capsys):
    write({f"{label}/{n}.png": plain(9 * n, (16, 16)) for label in "ab" for n in range(5)})
    table = ["path,label", *(f"{label}/{n}.png,{label}" for label in "ab" for n in range(5))]
    write({"list.csv": "\n".join(table).encode()})
    keys = ("dataset=folder", "dataset.path=data/list.csv", "clients=2", "strategy=fedavg")
    run("run", "rounds=1", "device=cpu", base=keys)
    # The data stays the same, and a column that looks like sites raises the doubt.
    cells = ["hospital", *"nsnsnsnsns"]
    write({"list.csv": "\n".join(map(",".join, zip(table, cells, strict=True))).encode()})
    assert main(["run", *keys, "out=new"]) == 2
    assert "dataset.client_column=hospital" in capsys.readouterr().err
    assert not Path("new").exists()
    assert main(["resume", "run", "rounds=2"]) == 0
