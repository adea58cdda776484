"""CSV files, .npz files and Parquet."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedweave.errors import UsageError
from tests.support.images import encoded, load, plain, rows, write

CSV = "path,label,client\nimg/é 1.png,chèvre,north\nimg/2.png,cat,south\nimg/3.png,cat,north\n"
LISTED = [(1, "chèvre", "north"), (2, "cat", "south"), (3, "cat", "north")]


@pytest.fixture
def read_csv():
    write({"img/é 1.png": 1, "img/2.png": 2, "img/3.png": 3})

    def read(content, **keys):
        Path("data/list.csv").unlink(missing_ok=True)
        Path("data/list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load("data/list.csv", **keys)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        *(CSV.replace(",", delimiter) for delimiter in (";", "\t", ", ")),
        *(CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CSV.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n,,\n", ",,\n")),
        "Our images, May;;\n;;\n" + CSV.replace(",", ";"),
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace("img/", ".\\img\\"),
        CSV.replace("img/2.png", "IMG/2.PNG"),
        unicodedata.normalize("NFD", CSV),
        CSV.replace("path,label,client", "File Name,CLASS ,Site"),
        CSV.replace("cat", '"cat "'),
        CSV.partition("\n")[2],
        CSV + "path,label,client\n",
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CSV.splitlines())),
    ],
)
def test_a_spreadsheets_csv_gives_the_clean_result(read_csv, content):
    assert rows(read_csv(content), "train") == LISTED


def test_columns_and_the_root_can_be_named_and_a_split_column_is_obeyed(read_csv):
    content = "photo,kind,label,split\n2.png,7.0,x,Train\n3.png,7.000e+00,y,test\n"
    data = read_csv(content, image_column="photo", label_column="kind", root="img")
    assert (rows(data, "train"), rows(data, "test")) == ([(2, "7")], [(3, "7")])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header"),
        ("path,label\n", "lists no image"),
        (CSV.replace("label", "kind"), "no column label, only 'path', 'kind', 'client'"),
        (CSV.replace("client", "Label"), "the columns label and Label for the label"),
        (CSV.replace("2.png", "9.png"), "Line 3 of .* names 'img/9.png', which is not a file"),
        (CSV.replace("2.png", "3.png"), "on lines 3 and 4"),
        (CSV.replace("cat,south", ",south"), "Line 3 of .* has no label"),
        (CSV.replace("cat,south", "#N/A,south"), "looks like a missing value"),
        (CSV.replace(",south", ""), "Line 3 of .* has no client"),
        (CSV.replace("cat,south", "cat, wild,south"), "Line 3 of .* has 4 cells for 3 columns"),
        (CSV.replace("chèvre", "Cat"), "both 'Cat' and 'cat'"),
        (CSV.replace("chèvre", "cat."), r"both 'cat\.' and 'cat'"),
        (CSV.replace("client", "split"), "the split 'north', not train, val or test"),
        (CSV.replace("chèvre", '"chèvre'), "has a quote that is not closed"),
    ],
)
def test_a_faulty_csv_is_refused_with_its_cause(read_csv, content, message):
    with pytest.raises(UsageError, match=message):
        read_csv(content)


def test_a_missing_file_is_skipped_on_request_until_it_appears(read_csv):
    assert rows(read_csv(CSV + "img/4.png,cat,north\n", skip_corrupt=True), "train") == LISTED
    write({"img/4.png": 4})
    assert len(load("data/list.csv", skip_corrupt=True).train) == 4


scraps = st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\n", b"\0", b"../", b"x" * 300])


@given(st.integers(0, len(CSV)), st.integers(0, 30), scraps, st.booleans())
def test_any_damage_to_a_csv_gives_images_or_a_message(read_csv, at, lost, inserted, skip):
    try:
        data = read_csv(CSV.encode()[:at] + inserted + CSV.encode()[at + lost :], skip_corrupt=skip)
    except UsageError as error:
        assert len(str(error).splitlines()) == 1  # noqa: PT017
    else:
        shades = [row[0] for row in rows(data, "train")]
        assert shades
        assert shades == sorted(set(shades) & {1, 2, 3})


labels = st.text('abcßж猫,;|" ', min_size=1, max_size=5).map(lambda text: f"x{text}x")


@given(st.lists(labels, min_size=2, max_size=2), st.sampled_from(",;\t"))
def test_any_quoted_label_comes_through(read_csv, names, delimiter):
    quoted = ['"{}"'.format(name.replace('"', '""')) for name in names]
    lines = zip(("path", "img/2.png", "img/3.png"), ("label", *quoted), strict=True)
    data = read_csv("\n".join(map(delimiter.join, lines)), task="classes")
    assert [name for _, name in rows(data, "train")] == [" ".join(n.split()) for n in names]


PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 7, 3), dtype=np.uint8)
LABELS = np.array([1, 0, 2, 1, 0, 2])


def read_npz(x=PIXELS, y=LABELS, save=np.savez, **keys):
    save("data.npz", x_train=x[:4], y_train=y[:4], x_test=x[4:], y_test=y[4:])
    return load("data.npz", "npz", **keys)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS.transpose(0, 3, 1, 2), PIXELS),
        (PIXELS[..., 0], PIXELS[..., :1]),
        (PIXELS[:, None, ..., 0], PIXELS[..., :1]),
        (PIXELS.astype(">i8"), PIXELS),
        (PIXELS.astype(np.float32), PIXELS),
        ((PIXELS / 255).astype(np.float16), PIXELS),
        (PIXELS / 127.5 - 1, PIXELS),
        (PIXELS > 99, 255 * (PIXELS > 99)),
    ],
)
def test_arrays_in_any_order_and_on_any_usual_scale(x, expected, save):
    data = read_npz(x, save=save)
    np.testing.assert_array_equal(np.concatenate([data.train.images, data.test.images]), expected)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (LABELS * 5 + 5, ("5", "10", "15")),
        (LABELS[:, None].astype(float), ("0", "1", "2")),
        (np.eye(3)[LABELS], ("0", "1", "2")),
        (np.array(["ant", "bee", "öx"])[LABELS], ("ant", "bee", "öx")),
        (np.array([b"a", b"b", b"c"])[LABELS], ("a", "b", "c")),
    ],
)
def test_labels_of_any_kind(y, classes):
    data = read_npz(y=y)
    assert (data.classes, [*data.train.labels, *data.test.labels]) == (classes, LABELS.tolist())


def test_other_usual_names_and_arrays_stored_by_column():
    arrays = {"train_images": np.asfortranarray(PIXELS), "Train_Labels": LABELS, "notes": [1]}
    np.savez("data.npz", **arrays, client_train=list("ababab"), X_val=PIXELS[:1], y_val=[2])
    data = load("data.npz", "npz")
    np.testing.assert_array_equal(data.train.images, PIXELS)
    assert (data.train.sites.tolist(), data.test.labels.tolist()) == ([0, 1] * 3, [2])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (PIXELS.reshape(6, -1), LABELS, r"x_train in .* has shape \(4, 105\)"),
        (PIXELS[:, :3], LABELS, r"has shape \(4, 3, 7, 3\)"),
        (PIXELS / 50 - 2, LABELS, r"dataset.pixel_range=\[-2,3.1\]"),
        (PIXELS / np.repeat([255, 1], [4, 2])[:, None, None, None], LABELS, "on one scale"),
        (np.where(LABELS[:, None, None] == 2, np.nan, PIXELS[..., 0]), LABELS, "Row 2 of x_train"),
        (PIXELS, LABELS[:5], "y_test in .* has 1 rows for 2 examples"),
        (PIXELS, np.ones((6, 2, 2)), r"y_train in .* has shape \(4, 2, 2\)"),
    ],
)
def test_unclear_arrays_are_refused(x, y, message):
    with pytest.raises(UsageError, match=message):
        read_npz(x, y)


@pytest.mark.parametrize(
    ("y", "message"), [(LABELS / 2, "holds 0.5"), (np.ones((6, 2)), "one-hot")]
)
def test_other_targets_are_refused_as_classes(y, message):
    with pytest.raises(UsageError, match=message):
        read_npz(PIXELS, y, task="classes")


def test_the_user_states_an_unusual_scale():
    data = read_npz(PIXELS / 50 - 2, pixel_range=[-2, 3.1])
    np.testing.assert_array_equal(data.train.images, PIXELS[:4])


def test_an_npz_is_never_unpickled_and_damage_is_named():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made by the pickle",)

    with pytest.raises(UsageError, match=r"y_train in .* is never unpickled"):
        read_npz(y=np.array([MakesAFolder()] * 6))
    assert not Path("made by the pickle").exists()
    np.savez("data.npz", PIXELS, LABELS)
    with pytest.raises(UsageError, match=r"has no x_train. It holds arr_0, arr_1"):
        load("data.npz", "npz")
    os.truncate("data.npz", 500)
    with pytest.raises(UsageError, match=r"not a whole \.npz file"):
        load("data.npz", "npz")


def write_shard(file, shades, names=None, **columns):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": encoded(plain(shade)), "path": None} for shade in shades]
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pq.write_table(pa.table({"image": images, **columns}, metadata=about if names else None), file)


def test_parquet_keeps_its_class_numbers_and_gives_clients_by_a_column():
    names = ["zebra", "ant", "unseen"]
    write_shard("data/data/train-0-of-2.parquet", [1], names, label=[1], writer=["w2"])
    write_shard("data/data/train-1-of-2.parquet", [2], names, label=[0], writer=["w1"])
    write_shard("data/data/validation-0.parquet", [3], names, label=[0], writer=["w1"])
    write_shard("data/data/test-0.parquet", [4], names, label=[-1], writer=["w1"])
    data = load(name="hub", client_column="writer")
    assert data.classes == tuple(names)
    assert rows(data, "train") == [(1, "ant", "w2"), (2, "zebra", "w1")]
    assert rows(data, "test") == [(3, "zebra", "w1")]


def test_a_single_parquet_file_with_columns_of_its_own():
    write_shard("all.parquet", [1, 2], kind=["b", "b"], split=["test", "train"], path=["x", "y"])
    with pytest.raises(UsageError, match=r"no column label, only 'image', 'kind'.*label_column"):
        load("all.parquet", "hub")
    data = load("all.parquet", "hub", label_column="kind")
    assert (rows(data, "train"), rows(data, "test")) == ([(2, "b")], [(1, "b")])
    with pytest.raises(UsageError, match="column kind holds no image files"):
        load("all.parquet", "hub", label_column="kind", image_column="kind")


def test_a_repository_is_downloaded_once_and_only_the_chosen_subset(monkeypatch):
    for subset, shade in (("small", 1), ("large", 2)):
        write_shard(f"hub/{subset}/train/0000.parquet", [shade], label=["a"])
    fetched = []

    def list_files(repo, *, repo_type, revision):
        if (repo, repo_type) != ("lab/pets", "dataset"):
            raise OSError("404 Client Error")
        converted = [str(file.relative_to("hub")) for file in Path("hub").rglob("*.parquet")]
        return converted if revision == "refs/convert/parquet" else ["pets.zip"]

    def download(repo, name, *, repo_type, revision, local_dir):
        fetched.append((name, revision))
        shutil.copytree(Path("hub", name).parent, Path(local_dir, name).parent)

    monkeypatch.setattr("huggingface_hub.list_repo_files", list_files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(UsageError, match=r"Choose one with dataset\.subset"):
        load(None, "hub", repo="lab/pets")
    with pytest.raises(UsageError, match=r"lab/absent could not be downloaded \(404"):
        load(None, "hub", repo="lab/absent")
    for _ in range(2):
        assert rows(load(None, "hub", repo="lab/pets", subset="large"), "train") == [(2, "a")]
    assert fetched == [("large/train/0000.parquet", "refs/convert/parquet")]
