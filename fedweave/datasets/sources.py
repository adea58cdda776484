"""From the `dataset.*` keys to decoded images."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedweave.datasets.assembly import assemble
from fedweave.datasets.cache import CachedSet, cached, writing_lock
from fedweave.datasets.digits import read_digits
from fedweave.datasets.hub import download_repository
from fedweave.datasets.images import ImageSet, ImageShape, Split
from fedweave.datasets.listing import Listing
from fedweave.datasets.own import Source, arrays, shards, table, tree
from fedweave.datasets.readers import Reader, cifar, folders, idx, parquet
from fedweave.errors import UsageError
from fedweave.files import cache_root
from fedweave.settings.inputs import OWN_SOURCES, DatasetSettings

READERS: tuple[Reader, ...] = (parquet, cifar, idx, folders)
OWN_READERS: dict[str, Source] = {"folder": tree, "npz": arrays, "hub": shards}
OTHER_FILES = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save it as CSV"),
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz"), "Unpack it"),
    ".npz": "Use dataset=npz",
    ".parquet": "Use dataset=hub",
}


@dataclass(frozen=True)
class Benchmark:
    shape: ImageShape
    classes: int
    torchvision_class: str
    unpacked_in: str  # below torchvision's root
    by_hand: str  # what to download when torchvision cannot
    by_hand_in: str = ""
    class_names: tuple[str, ...] = ()  # for layouts that store only numbers


BENCHMARKS = {
    "cifar10": Benchmark(
        (32, 32, 3), 10, "CIFAR10", "cifar-10-batches-py", by_hand="cifar-10-python.tar.gz"
    ),
    "cifar100": Benchmark(
        (32, 32, 3), 100, "CIFAR100", "cifar-100-python", by_hand="cifar-100-python.tar.gz"
    ),
    "fashion_mnist": Benchmark(
        (28, 28, 1),
        10,
        "FashionMNIST",
        "FashionMNIST/raw",
        by_hand="the four *-ubyte.gz files",
        by_hand_in="FashionMNIST/raw",
        class_names=(
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
}

# Where the repositories on Hugging Face keep their shards.
SHARD_FOLDERS = ("data", "plain_text")


def load_dataset(settings: DatasetSettings) -> CachedSet:
    """Every row of the data set. The limits are applied when it is partitioned."""
    if settings.is_on_devices:
        return _without_images(settings)
    try:
        if settings.name in OWN_SOURCES:
            return _load_own(settings)
        data = _load_benchmark(settings)
        if not (settings.size or settings.channels):
            return data
        variant = f"{data.digest} {settings.height_and_width} {settings.channels}"
        return cached(settings.name, [], lambda: assemble(Listing.of(data), settings), variant)
    except OSError as error:
        place = f" from {settings.path}" if settings.path else ""
        raise UsageError(f"dataset={settings.name} cannot be loaded{place}: {error}") from error


def _without_images(settings: DatasetSettings) -> CachedSet:
    """All that a server knows of its devices' data. Two classes stand in until they have told."""
    if not (settings.height_and_width and settings.channels):
        raise UsageError("dataset=devices needs dataset.size and dataset.channels.")
    shape = (0, *settings.height_and_width, settings.channels)
    none = Split(np.empty(shape, np.uint8), np.empty(0, np.int64))
    return CachedSet(none, none, tuple(settings.classes or "01"), digest="")


def _load_own(settings: DatasetSettings) -> CachedSet:
    path = _own_path(settings)
    source: Source = table
    if settings.name != "folder" or path.is_dir():
        source = OWN_READERS[settings.name]
    variant = f"{path} {settings.model_dump(exclude={'path', 'train_limit', 'test_limit'})}"
    return cached(
        settings.name,
        source.files(path, settings),
        lambda: assemble(source.read(path, settings), settings),
        variant,
    )


def _own_path(settings: DatasetSettings) -> Path:
    if settings.repo and settings.path:
        raise UsageError("dataset.repo and dataset.path are both set. Leave one out.")
    if settings.repo:
        return download_repository(settings.repo, settings)
    if not settings.path:
        or_repo = " or dataset.repo=OWNER/NAME" if settings.name == "hub" else ""
        raise UsageError(f"dataset={settings.name} needs dataset.path=...{or_repo}")
    path = Path(settings.path).absolute()
    if not path.exists():
        hint = " A name on Hugging Face goes in dataset.repo." if settings.name == "hub" else ""
        raise UsageError(f"dataset.path={path} does not exist.{hint}")
    if settings.name == "folder" and path.is_file() and path.suffix.lower() in OTHER_FILES:
        raise UsageError(
            f"dataset.path={path} is neither a folder nor a CSV file. "
            f"{OTHER_FILES[path.suffix.lower()]}."
        )
    return path


def _load_benchmark(settings: DatasetSettings) -> CachedSet:
    name = settings.name
    if name == "digits":
        if settings.path:
            raise UsageError("dataset.path is set, but the digits take none. Add dataset=NAME.")
        return cached(name, [], read_digits)
    folder = Path(settings.path) if settings.path else _download(name)
    reader, files = _locate(name, folder)
    shape = BENCHMARKS[name].shape
    return cached(
        name, files, lambda: _checked(name, reader.read(files, shape), folder), str(folder)
    )


def _locate(name: str, folder: Path) -> tuple[Reader, list[Path]]:
    if not folder.is_dir():
        hint = (
            "Unpack it, or name the folder that holds it" if folder.exists() else "Check the path"
        )
        raise UsageError(f"dataset.path={folder} is not a folder. {hint}.")
    for below in ("", BENCHMARKS[name].unpacked_in, "raw", name, *SHARD_FOLDERS):
        for reader in READERS:
            if files := reader.find(folder / below):
                return reader, files
    raise UsageError(
        f"dataset.path={folder} holds no {name} in a known layout: Parquet shards, "
        "torchvision's folders, IDX files, or train/<class>/ and test/<class>/ folders."
    )


def _checked(name: str, data: ImageSet, folder: Path) -> ImageSet:
    expected = BENCHMARKS[name]
    if (data.shape, len(data.classes)) != (expected.shape, expected.classes):
        raise UsageError(
            f"dataset.path={folder} is not {name}: it has {len(data.classes)} classes and images "
            f"of shape {data.shape}, where {name} has {expected.classes} and {expected.shape}."
        )
    for split in (data.train, data.test):
        if not 0 < len(split.images) == len(split.labels):
            raise UsageError(
                f"dataset.path={folder} has a split of {len(split.images)} images "
                f"and {len(split.labels)} labels."
            )
        if stray := set(split.labels.tolist()) - set(range(expected.classes)):
            raise UsageError(
                f"dataset.path={folder} holds the label {min(stray)}, "
                f"outside 0 to {expected.classes - 1}."
            )
    if expected.class_names and data.classes == tuple(map(str, range(expected.classes))):
        return replace(data, classes=expected.class_names)
    return data


def _download(name: str) -> Path:
    benchmark, root = BENCHMARKS[name], cache_root() / "downloads"
    finished = root / f"{name}.finished"
    with writing_lock(finished):
        with suppress(UsageError):
            if finished.exists() and _locate(name, root):
                return root
        import torchvision

        try:
            getattr(torchvision.datasets, benchmark.torchvision_class)(root, download=True)
        except Exception as error:  # urllib, http and torchvision each have their own
            raise UsageError(
                f"dataset={name} could not be downloaded ({str(error).splitlines()[0]}).\n"
                f"Put {benchmark.by_hand} in {root / benchmark.by_hand_in}, "
                "or set dataset.path to a copy."
            ) from error
        finished.touch()
    return root
