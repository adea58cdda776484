"""Signals and other targets than classes in .npz files."""

import zipfile

import numpy as np
import pytest

from fedweave.conf.compose import compose_settings
from fedweave.datasets.loading import load_dataset
from fedweave.errors import UsageError
from tests.support.runs import refusal, run, summary

NPZ = ("dataset=npz", "dataset.path=data.npz")
SIGNAL = "dataset.kind=signal"
CLASSES = np.arange(40) % 2


def noise(*shape, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(shape)


def load(x, *words, y=None, **arrays):
    np.savez("data.npz", x_train=x, y_train=np.arange(len(x)) % 2 if y is None else y, **arrays)
    return load_dataset(compose_settings([*NPZ, *words]).dataset)


def whole(data, column="images"):
    """A column of both splits, in the order of the file."""
    splits = data.train, data.test
    positions = np.concatenate([split.identities["position"] for split in splits])
    return np.concatenate([getattr(split, column) for split in splits])[positions.argsort()]


def said(data):
    return " ".join(note.text for note in data.notes)


@pytest.mark.parametrize(
    "x",
    [
        noise(40, 2, 16).astype(np.float16),
        np.asfortranarray(noise(40, 2, 16).astype(">f4")),
        1e9 + 1e-3 * noise(40, 2, 16),
        1e-12 * noise(40, 2, 16),
        (1000 * noise(40, 2, 16)).astype(np.int16),
        noise(40, 16),
        noise(40, 16, 1),
    ],
)
def test_signals_keep_their_exact_values(x):
    assert np.array_equal(whole(load(x, SIGNAL)), x.reshape(40, -1, 16))


def test_only_what_cannot_be_images_is_taken_for_signals():
    assert load(noise(40, 3, 32)).shape == (3, 32)
    settings = compose_settings(NPZ)
    assert (settings.dataset.kind, settings.model.name) == ("signal", "cnn1d")
    assert load(noise(40, 3, 32), "dataset.pixel_range=[-9,9]").shape == (3, 32, 1)
    assert load(np.tanh(noise(40, 3, 32))).shape == (3, 32, 1)
    for unclear in (noise(40, 16, 16), noise(40, 64)):
        with pytest.raises(UsageError, match=SIGNAL):
            load(unclear)


def test_bad_signals_are_refused_by_their_cause():
    with pytest.raises(UsageError, match=r"32 channels of 3 steps.*transpose"):
        load(noise(40, 32, 3))
    assert load(noise(40, 32, 3), "dataset.ignore=axis_order").shape == (32, 3)
    with pytest.raises(UsageError, match="count × channels × length"):
        load(noise(40, 2, 3, 16), SIGNAL)
    with pytest.raises(UsageError, match="same channels and length"):
        load(noise(40, 2, 16), x_test=noise(2, 2, 20), y_test=[0, 1])
    x = noise(40, 2, 16)
    x[7, 1, 3] = np.nan
    assert "1 values are NaN" in said(load(x))
    x[9, 1, 3] = -np.inf
    with pytest.raises(UsageError, match=r"Row 9 of x_train .* -inf in channel 1"):
        load(x)


def test_windows_that_were_reshaped_and_not_transposed_get_a_warning():
    x = noise(40, 3, 64).cumsum(axis=2) + np.array([[0], [100], [-100]])
    assert "reshaped" not in said(load(x))
    assert "x.reshape(-1, 64, 3)" in said(load(x.transpose(0, 2, 1).reshape(40, 3, 64)))


def test_too_many_values_are_refused_from_the_header_alone():
    np.savez("data.npz", y_train=CLASSES)
    with zipfile.ZipFile("data.npz", "a") as archive, archive.open("x_train.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (40, 100, 2**20)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UsageError, match="4,194,304,000 values, and the limit is"):
        compose_settings([*NPZ, SIGNAL])


@pytest.mark.parametrize("x", [noise(40, 2, 16), (noise(40, 8, 8) > 0).astype(np.uint8) * 255])
@pytest.mark.parametrize(
    ("y", "words", "task", "outputs"),
    [
        (np.eye(2)[CLASSES], (), "classes", 2),
        (np.array(["no", "yes"])[CLASSES], (), "classes", 2),
        ((noise(40, 3) > 0).astype(np.uint8), (), "labels", 3),
        (np.eye(2)[CLASSES], ("task=labels",), "labels", 2),
        (noise(40), (), "regression", 1),
        (1e9 + noise(40, 2), (), "regression", 2),
        (CLASSES, ("task=regression",), "regression", 1),
    ],
)
def test_the_task_follows_the_targets(x, y, words, task, outputs):
    data = load(x, *words, y=y)
    assert (compose_settings([*NPZ, *words]).task, data.task) == (task, task)
    assert len(data.classes) == outputs
    assert np.array_equal(
        whole(data, "labels"), CLASSES if task == "classes" else y.reshape(40, -1)
    )


def test_a_copied_window_stays_with_its_copy_and_a_flat_one_need_not():
    x = np.concatenate([noise(40, 2, 16)] * 2 + [np.zeros((40, 2, 16))])
    data = load(x)
    is_test = np.isin(np.arange(120), data.test.identities["position"])
    assert np.array_equal(is_test[:40], is_test[40:80])
    assert 0 < is_test[:40].sum() < 40
    assert 0 < is_test[80:].sum() < 40


def windows_of(recordings):
    """Windows of 32 steps that overlap by half, and the recording of each, in no order."""
    cut = np.lib.stride_tricks.sliding_window_view(recordings, 32, axis=2)[:, :, ::16]
    x, origin = np.concatenate(cut.transpose(0, 2, 1, 3)), np.arange(len(cut)).repeat(cut.shape[2])
    order = np.random.default_rng(0).permutation(len(x))
    return x[order], origin[order]


def test_overlapping_windows_stay_in_one_split():
    x, origin = windows_of(noise(20, 2, 96))
    data = load(x, y=origin % 2)
    trained, tested = (set(origin[each.identities["position"]]) for each in (data.train, data.test))
    assert (len(trained), len(tested)) == (16, 4)


def test_one_long_recording_still_has_a_test_set():
    x, _ = windows_of(noise(1, 2, 16 * 201))
    assert 25 <= len(load(x).test) <= 55


def test_a_stated_split_through_overlapping_windows_is_kept_with_a_warning():
    x, origin = windows_of(noise(20, 2, 96))
    data = load(x[:80], y=origin[:80] % 2, x_test=x[80:], y_test=origin[80:] % 2)
    assert np.array_equal(data.test.images, x[80:])
    assert "of the 20 test windows that the data names overlap" in said(data)


@pytest.mark.parametrize(
    "key",
    [
        *("train.augment=true", "dataset.size=8", "dataset.channels=1", "partition.groups=2"),
        *("partition.shift=graded", "+model.mean=[0.1]", "model=timm:resnet18"),
    ],
)
def test_keys_for_images_are_refused(key, capsys):
    load(noise(40, 2, 16))
    message = refusal(capsys, "run", *NPZ, SIGNAL, key)
    assert key.partition("=")[0].lstrip("+") in message
    assert "is for images, and this data has windows" in message


def test_a_benchmark_refuses_another_task(capsys):
    assert "dataset=digits has classes" in refusal(capsys, "run", "task=regression")


@pytest.mark.slow
def test_a_run_learns_from_a_faint_channel_beside_a_loud_one():
    y = np.arange(240) % 2
    x = noise(240, 2, 32) * [[1e4], [1e-7]] + [[1e6], [0]]
    x[:, 1] += 1e-6 * y[:, None] * np.sin(np.arange(32))
    np.savez("data.npz", x=x, y=y, client=np.arange(240) // 80)
    found = summary(run("out", "rounds=3", base=NPZ))
    assert found["selected_accuracy"] > 0.9
    assert "240 windows of 2 channels × 32 steps" in found["data"][0]
