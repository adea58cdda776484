"""The time and memory of decoding each kind of source, at one size and at ten times that size:
`python -m benchmarks.reading`."""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from PIL import Image
from tabulate import tabulate

PIXELS = np.random.default_rng(0).integers(256, size=(28, 28), dtype=np.uint8)
CLASSES, IMAGES_OF_A_USER = 10, 200
# A new process for each, so that its peak is its own.
DECODE = """
import pathlib, re, sys, time
from fedweave.datasets.loading import load_dataset
from fedweave.core.settings.inputs import DatasetSettings
start = time.process_time()
data = load_dataset(DatasetSettings(name=sys.argv[1], path=sys.argv[2]))
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(len(data.train) + len(data.test), time.process_time() - start, int(peak) * 1024)
"""

Written = tuple[str, Path]
"""The values of `dataset` and `dataset.path`."""


def png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_folders(root: Path, count: int, contents: tuple[bytes, ...] = (png(PIXELS),)) -> Written:
    for label in range(CLASSES):
        (root / str(label)).mkdir()
    for row in range(count):
        (root / f"{row % CLASSES}/image{row}.png").write_bytes(contents[row % len(contents)])
    return "folder", root


def write_deep_and_mixed(root: Path, count: int) -> Written:
    deep = PIXELS.astype(np.uint16) * 16
    return write_folders(root, count, (png(deep), png(deep), png(deep[:20])))


def write_table(root: Path, count: int) -> Written:
    write_folders(root, count)
    rows = "".join(f"image{row},{row % CLASSES}\n" for row in range(count))
    (root / "list.csv").write_text(f"image,label\n{rows}")
    return "folder", root / "list.csv"


def write_npz(root: Path, count: int) -> Written:
    images = np.broadcast_to(PIXELS, (count, *PIXELS.shape))
    np.savez(root / "all.npz", x=images, y=np.arange(count) % CLASSES)
    return "npz", root / "all.npz"


def write_parquet(root: Path, count: int) -> Written:
    table = pa.table({"image": [png(PIXELS)] * count, "label": np.arange(count) % CLASSES})
    pq.write_table(table, root / "all.parquet", use_dictionary=False)
    return "hub", root


def write_leaf(root: Path, count: int) -> Written:
    x, y = (PIXELS.ravel() / 255).round(4).tolist(), np.arange(IMAGES_OF_A_USER) % CLASSES
    user = json.dumps({"x": [x] * IMAGES_OF_A_USER, "y": y.tolist()})
    users = ",".join(f'"user{number}": {user}' for number in range(count // IMAGES_OF_A_USER))
    (root / "all.json").write_text(f'{{"user_data": {{{users}}}}}')
    return "leaf", root


def measurements(count: int) -> pa.Table:
    """Make rows of a site, a patient, a date, a category, 20 numbers and a label."""
    draw = np.random.default_rng(0)
    columns = {
        "site": draw.integers(10, size=count),
        "patient": np.arange(count) // 2,
        "seen": draw.integers(15_000, 20_000, count).astype("M8[D]"),
        "ward": draw.choice(["east", "west", "?"], count),
        **{f"x{n}": draw.normal(50, 20, count).round(n % 5) for n in range(20)},
        "label": draw.integers(2, size=count),
    }
    return pa.table(columns)


def write_rows(root: Path, count: int) -> Written:
    pyarrow.csv.write_csv(measurements(count), root / "rows.csv")
    return "table", root / "rows.csv"


def write_german_rows(root: Path, count: int) -> Written:
    _, path = write_rows(root, count)
    path.write_text(path.read_text().replace(",", ";").replace(".", ","), "utf-16")
    return "table", path


def write_parquet_rows(root: Path, count: int) -> Written:
    pq.write_table(measurements(count), root / "rows.parquet")
    return "table", root / "rows.parquet"


SOURCES: dict[str, Callable[[Path, int], Written]] = {
    "Class folders": write_folders,
    "Folders of 12-bit images in mixed sizes": write_deep_and_mixed,
    "A table of names without folder or suffix": write_table,
    "An `.npz` file": write_npz,
    "A Parquet file": write_parquet,
    "A LEAF file": write_leaf,
    "Rows of 25 columns in CSV": write_rows,
    "Rows in UTF-16, with decimal commas": write_german_rows,
    "Rows in Parquet": write_parquet_rows,
}


def measure(write: Callable[[Path, int], Written], count: int) -> str:
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", DECODE, *map(str, write(Path(root), count))]
        printed = subprocess.check_output(command, env=os.environ | {"FEDWEAVE_CACHE": cache})
    images, seconds, peak = map(float, printed.split())
    if images != count:
        raise SystemExit(f"{images:.0f} of the {count} examples were read.")
    return f"{seconds:.1f} s, {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000, help="a multiple of 200")
    parser.add_argument("--only", default="", help="how the sources' names begin, such as Rows")
    options = parser.parse_args()
    counts = [options.images, 10 * options.images]
    names = [name for name in SOURCES if name.startswith(options.only)]
    rows = [[name, *(measure(SOURCES[name], n) for n in counts)] for name in names]
    print(tabulate(rows, ["Source", *(f"{n:,} examples" for n in counts)], "github"))


if __name__ == "__main__":
    main()
