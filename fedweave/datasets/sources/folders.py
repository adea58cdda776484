"""Images in folders, whose names give the class and perhaps the split and the site."""

import os
import unicodedata
from collections import Counter
from pathlib import Path

from fedweave.datasets.decoding import IMAGE_SUFFIXES
from fedweave.datasets.listing import Entry, Listing, Source
from fedweave.datasets.names import SPLIT_NAMES, folded, name_key, split_named, words_of
from fedweave.datasets.walking import visible, walk
from fedweave.errors import UsageError
from fedweave.settings.inputs import DatasetSettings

Place = tuple[str, ...]
"""The folders between the data set's own and an image."""

ROLES = ("split", "site", "class")
ANY = "*"
# With these, as in `seg_train` or `test_set`, a name still means a split. `train station` does not.
FILLERS = {"set", "data", "dataset", "images", "imgs", "split", "seg"}


def find(path: Path, settings: DatasetSettings) -> Source:
    images = list(walk(path, IMAGE_SUFFIXES))
    if not images:
        raise UsageError(f"dataset.path={path} holds no image files.")
    return Source(images, lambda: _list_any_layout(images, path, settings))


def find_benchmark(folder: Path, contents: list[Path]) -> Source | None:
    images = [
        file
        for split in contents
        if split.name.lower() in ("train", "test")
        for class_folder in visible(split)
        for file in visible(class_folder)
        if file.suffix.lower() in IMAGE_SUFFIXES
    ]
    return Source(images, lambda: _list_benchmark(images, folder)) if images else None


def _list_benchmark(images: list[Path], folder: Path) -> Listing:
    """Nothing is inferred: the layout is split/class, and the names are taken as they stand."""
    # macOS spells accents in file names differently from other systems.
    labels = [unicodedata.normalize("NFC", image.parent.name) for image in images]
    splits = [image.parents[1].name.lower() for image in images]
    if missing := {"train", "test"} - set(splits):
        raise UsageError(f"{folder} has no images under {min(missing)}/<class>/.")
    entries = list(map(Entry, labels, splits))
    trained = dict.fromkeys(str(entry.label) for entry in entries if entry.split == "train")
    if unknown := set(labels) - trained.keys():
        raise UsageError(
            f"{folder}: test/{min(unknown)} has no folder of the same name under train/."
        )
    classes = tuple(sorted(trained, key=int if all(map(str.isdecimal, trained)) else str))
    named = ((str(image), image) for image in images)
    return Listing(entries, named, classes, sorted_by_class=True)


def _list_any_layout(images: list[str], path: Path, settings: DatasetSettings) -> Listing:
    counts = Counter(image.rpartition(os.sep)[0] for image in images)
    places = {folder: Path(folder).relative_to(path).parts for folder in counts}
    if settings.layout:
        roles = _parse_layout(settings.layout)
    else:
        _check_one_depth(places, counts)
        roles = _infer_layout(list(places.values()), path)
    entries = {folder: _entry(place, roles, folder) for folder, place in places.items()}
    return Listing(
        [entries[image.rpartition(os.sep)[0]] for image in images],
        zip(images, images, strict=True),
        sorted_by_class=True,
    )


def _parse_layout(layout: str) -> list[str]:
    roles = layout.strip("/").split("/")
    named = [role for role in roles if role != ANY]
    if "class" not in named or len(set(named) & set(ROLES)) < len(named):
        raise UsageError(
            f"dataset.layout={layout} should have class, and may have split, site and *, "
            "as in site/split/class."
        )
    return roles


def _check_one_depth(places: dict[str, Place], counts: Counter[str]) -> None:
    usual = counts.most_common(1)[0][0]
    for folder, place in places.items():
        if len(place) != len(places[usual]):
            raise UsageError(
                f"{folder} holds images at another depth than {usual}. Move them, "
                "or say what each level means, as in dataset.layout=split/class."
            )


def _infer_layout(places: list[Place], path: Path) -> list[str]:
    levels = [set(names) for names in zip(*places, strict=True)]
    roles = [ANY] * len(levels)
    free = [depth for depth in range(len(levels)) if not _are_splits(levels, depth)]
    # Unpacking often doubles a level, as in train/train/ and test/test/.
    if split_levels := [depth for depth in range(len(levels)) if depth not in free]:
        roles[max(split_levels, key=lambda depth: len(levels[depth]))] = "split"
    for names in (levels[depth] for depth in free if depth < len(levels) - 1):
        if splits := set(filter(_is_split, names)):
            raise UsageError(
                f"{path} has {min(names - splits)} beside {min(splits)}, so it is unclear whether "
                "those are splits. Move one away, or set dataset.layout, as in site/class."
            )
    # A level with one name only wraps the rest, unless no other level is left for the class.
    varying = [depth for depth in free if len(set(map(name_key, levels[depth]))) > 1] or free[-1:]
    match varying:
        case []:
            raise UsageError(
                f"{path} has no folder for each class. Make those, or set dataset.path to a CSV "
                "file of paths and labels."
            )
        case [depth] if depth == free[-1] or set(map(folded, levels[free[-1]])) <= FILLERS:
            roles[depth] = "class"
        case [upper, lower] if _share_names(places, upper, lower):
            roles[upper], roles[lower] = "site", "class"
        case _:
            fixed = ["split"] if roles[0] == "split" else []
            raise UsageError(
                f"{path}: it is unclear which folder in {'/'.join(places[0])} is the class. Say "
                f"what each level means, as in dataset.layout={'/'.join([*fixed, 'site/class'])} "
                f"or {'/'.join([*fixed, 'class'])}."
            )
    return roles


def _is_split(name: str) -> bool:
    return bool(split_named(name)) and set(words_of(name)) <= SPLIT_NAMES.keys() | FILLERS


def _are_splits(levels: list[set[str]], depth: int) -> bool:
    names = levels[depth]
    if depth < len(levels) - 1:
        return all(map(split_named, names))
    return len(names) > 1 and all(map(_is_split, names))  # a lone train may be the vehicle


def _share_names(places: list[Place], upper: int, lower: int) -> bool:
    """Sites have classes in common, where the subfolders of classes seldom do."""
    pairs = {(name_key(place[upper]), name_key(place[lower])) for place in places}
    return len({name for _, name in pairs}) < len(pairs)


def _entry(place: Place, roles: list[str], folder: str) -> Entry:
    named = dict(zip(roles, place, strict=False))
    if missing := [role for role in roles if role not in named and role != ANY]:
        raise UsageError(f"{folder} holds images that lie in no {missing[0]} folder. Move them.")
    split = split_named(named.get("split", "train"))
    if not split:
        raise UsageError(f"{folder}: {named['split']} is not train, val or test. Move it away.")
    return Entry(named["class"], split, named.get("site", ""))
