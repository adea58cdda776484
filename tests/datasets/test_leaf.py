"""LEAF's JSON files."""

import json
import tracemalloc

import numpy as np
import pytest

from fedweave.errors import UsageError
from tests.support.images import load, rows, said, write

PIXELS = np.random.default_rng(0).integers(256, size=(2, 5, 5, 3), dtype=np.uint8)
GREY = PIXELS[..., :1]


def leaf(encoding="utf-8", **users):
    data = {name: {"x": np.asarray(x).tolist(), "y": y} for name, (x, y) in users.items()}
    counts = [len(y) for _, y in users.values()]
    content = {"users": list(users), "num_samples": counts, "user_data": data}
    return json.dumps(content, ensure_ascii=False).encode(encoding)


def flat(*shades):
    return [[shade / 255] * 25 for shade in shades]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_femnist_as_its_scripts_leave_it(encoding):
    write(
        {
            "all_data/all_data_0.json": leaf(f1=(flat(1, 2, 4, 9), [3, 10, 3, 3])),
            "train/all_data_0_niid_train_9.json": leaf(encoding, f1=(flat(1, 2), [3, 10])),
            "train/all_data_1_niid_train_9.json": leaf(encoding, é0=(flat(3), [3]), no=([], [])),
            "test/all_data_0_niid_test_9.json": leaf(encoding, f1=(flat(4), [3])),
        }
    )
    data = load(name="leaf")
    assert rows(data, "train") == [(1, "3", "f1"), (2, "10", "f1"), (3, "3", "é0")]
    assert (rows(data, "test"), data.classes) == ([(4, "3", "f1")], ("3", "10"))
    assert "left out: all_data/all_data_0.json" in said(data)


def test_only_the_last_step_is_read_if_there_are_no_splits():
    write({"all_data/a.json": leaf(u=(flat(1, 2), [0, 1]))})
    write({"sampled_data/a.json": leaf(u=(flat(2), [1]))})
    assert rows(load(name="leaf"), "train") == [(2, "1", "u")]


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (GREY.reshape(2, -1) / 255, GREY),
        (GREY[..., 0], GREY),
        (PIXELS, PIXELS),
        (PIXELS.transpose(0, 3, 1, 2) / 127.5 - 1, PIXELS),
    ],
)
def test_flat_and_nested_pixels(x, expected):
    write({"a.json": leaf(u=(x, [0.0, 1.0]))})
    np.testing.assert_array_equal(load("data/a.json", "leaf").train.images, expected)


def test_celeba_names_its_files():
    write(
        {"train/a.json": leaf(u=(["1.png", "2.png"], [0, 1])), "faces/1.png": 1, "faces/2.png": 2}
    )
    with pytest.raises(UsageError, match=r"Set dataset\.root"):
        load(name="leaf")
    assert rows(load(name="leaf", root="faces"), "train") == [(1, "0", "u"), (2, "1", "u")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (leaf(u=(flat(1, 2), [0, 1]))[:-9], "is not valid JSON"),
        (b"", "is not valid JSON"),
        (b'{"train": [[1]]}', 'has no "user_data"'),
        (leaf(u=(flat(1, 2), [0])), "lists of the same length"),
        (leaf(u=(flat(1), [None])), "no label"),
        (leaf(u=(["to be or not"], ["t"])), "neither pixels nor"),
        (leaf(u=(PIXELS.reshape(2, -1), [0, 1])), r"shape \(75,\)"),
        (leaf(u=(GREY / 50 - 2, [0, 1])), "dataset.pixel_range="),
        (b'{"user_data": {"u": {"x": [[1], [1, 2]], "y": [0, 1]}}}', "differ in length"),
    ],
)
def test_what_is_no_images_is_refused(content, message):
    write({"a.json": content})
    with pytest.raises(UsageError, match=message):
        load(name="leaf")


def test_a_file_is_never_held_whole():
    x = np.random.default_rng(0).random((2, 784))
    write({"small.json": leaf(u=(x, [0, 1]))})
    write({"large.json": (content := leaf(**{f"u{n}": (x, [0, 1]) for n in range(150)}))})
    load("data/small.json", "leaf")  # with its imports
    tracemalloc.start()
    load("data/large.json", "leaf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(content) / 2
