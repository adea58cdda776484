"""The data sets that are known by name, in whichever format the user has them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedweave.datasets.assembly import assemble
from fedweave.datasets.cache import CachedSet, cached, writing_lock
from fedweave.datasets.images import ImageSet, ImageShape
from fedweave.datasets.listing import Entry, Listing, Source
from fedweave.datasets.sources import cifar, cifar_binary, folders, idx, parquet
from fedweave.datasets.walking import visible
from fedweave.errors import UsageError
from fedweave.files import cache_root
from fedweave.settings.inputs import DatasetSettings


@dataclass(frozen=True)
class Benchmark:
    shape: ImageShape
    classes: int
    torchvision_class: str
    unpacked_in: str  # below torchvision's root
    by_hand: str  # what to download when torchvision cannot
    by_hand_in: str = ""
    class_names: tuple[str, ...] = ()  # for formats that store only numbers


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
# Enlarged three times, since LeNet-5 cannot take 8×8.
DIGITS = DatasetSettings(name="digits", size=24, test_share=0.2)
# Where the repositories on Hugging Face keep their shards.
SHARD_FOLDERS = ("data", "plain_text")
BINARY_FOLDERS = {
    "cifar10": ("cifar-10-batches-bin", "cifar-10-binary/cifar-10-batches-bin"),
    "cifar100": ("cifar-100-binary", "cifar-100-binary/cifar-100-binary"),
}


def load_benchmark(settings: DatasetSettings) -> CachedSet:
    name = settings.name
    if name == "digits":
        if settings.path:
            raise UsageError("dataset.path is set, but the digits take none. Add dataset=NAME.")
        data = cached(name, [], lambda: assemble(_list_digits(), DIGITS))
    else:
        folder = Path(settings.path) if settings.path else cache_root() / "downloads"
        source = _locate(name, folder) if settings.path else _download(name, folder)
        data = cached(name, source.files, lambda: _decode(name, source, folder), str(folder))
    if not (settings.size or settings.channels):
        return data
    variant = f"{data.digest} {settings.height_and_width} {settings.channels}"
    return cached(name, [], lambda: assemble(_list_rows(data), settings), variant)


def _list_digits() -> Listing:
    """scikit-learn's 1,797 handwritten digits, which need no download."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (("A digit", image / 16) for image in digits.images)
    return Listing([Entry(str(digit)) for digit in digits.target], images)


def _list_rows(data: ImageSet) -> Listing:
    splits = {"train": data.train, "test": data.test}
    return Listing(
        [Entry(data.classes[label], name) for name in splits for label in splits[name].labels],
        (("An image", image) for split in splits.values() for image in split.images),
        data.classes,
    )


def _locate(name: str, folder: Path) -> Source:
    if not folder.is_dir():
        hint = (
            "Unpack it, or name the folder that holds it" if folder.exists() else "Check the path"
        )
        raise UsageError(f"dataset.path={folder} is not a folder. {hint}.")
    usual = ("", BENCHMARKS[name].unpacked_in, "raw", name, *SHARD_FOLDERS)
    for below in (*usual, *BINARY_FOLDERS.get(name, ())):
        contents = visible(folder / below)
        for module in (parquet, cifar, idx, folders, cifar_binary):
            source: Source | None = module.find_benchmark(folder / below, contents)
            if source:
                return source
    raise UsageError(
        f"dataset.path={folder} holds no {name} in a known layout: Parquet shards, "
        "torchvision's folders, CIFAR's binary version, IDX files, or train/<class>/ and "
        "test/<class>/ folders."
    )


def _download(name: str, root: Path) -> Source:
    benchmark, finished = BENCHMARKS[name], root / f"{name}.finished"
    with writing_lock(finished):
        if finished.exists():
            with suppress(UsageError):  # the files may have been removed since
                return _locate(name, root)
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
    return _locate(name, root)


def _decode(name: str, source: Source, folder: Path) -> ImageSet:
    """The rows as the files have them, if they are those of the named data set."""
    expected = BENCHMARKS[name]
    settings = DatasetSettings.model_validate({"name": name, "path": str(folder), "test_share": 0})
    data = assemble(source.read(), settings, expected.shape)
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
