"""Defines what a run trains on: the `dataset.*`, `partition.*` and `model.*` keys."""

import re
from typing import Annotated, Any, Final, Literal

from annotated_types import Ge, Le, Len, MinLen
from pydantic import (
    JsonValue,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from fedweave.core.settings.framing import LIBRARY, Framing, FramingText
from fedweave.core.settings.values import (
    LONGEST_SIDE,
    MOST_CLIENTS,
    BelowOne,
    Clients,
    Count,
    Positive,
    Real,
    Section,
)

BACKBONES = ("timm:", "hf:")  # what their names begin with

PixelRange = tuple[float, float]
"""The values of black and of white."""

Side = Annotated[int, Ge(1), Le(LONGEST_SIDE)]
Shift = Literal["turn_invert", "turn", "colour", "graded"]
InputKind = Literal["image", "table", "signal"]
TaskName = Literal["classes", "labels", "regression"]

COLUMN_TYPES = {
    **{kind: kind for kind in ("number", "date", "category", "code")},
    **dict.fromkeys(("decimal_point", "decimal_comma"), "number"),
    **dict.fromkeys(("day_first", "month_first"), "date"),
}
"""What `dataset.types` may say of a column, each with the kind that it implies."""

UNTIL = "_until_"  # as in day_first_until_2025: the last year that two digits can stand for
COLUMN_TYPE = re.compile(rf"{'|'.join(COLUMN_TYPES)}|(date|(day|month)_first){UNTIL}(19|20)\d\d")

KEYS_OF_ALL = ("name", "path", "train_limit", "test_limit", "size", "channels")
KEYS_OF_OWN = (*KEYS_OF_ALL, "test_share", "skip_corrupt", "exact_names", "pixel_range", "ignore")
COLUMN_KEYS = ("image_column", "label_column", "client_column", "split_column", "group_column")
KEYS_OF_FILES = (*KEYS_OF_OWN, *COLUMN_KEYS, "max_size", "group_pattern")
OWN_SOURCES = {
    "folder": (*KEYS_OF_FILES, "layout", "root", "encoding"),
    "npz": (*KEYS_OF_OWN, "group_column", "kind"),
    "leaf": (*KEYS_OF_OWN, "root"),
    "hub": (*KEYS_OF_FILES, "repo", "revision", "subset"),
    "table": (
        *("name", "path", "train_limit", "test_limit", "test_share", "exact_names", "ignore"),
        *("label_column", "client_column", "split_column", "group_column", "types", "encoding"),
        *("missing", "min_subjects"),
    ),
}
"""The sources of a user's own data, each with the keys that it reads."""

KEYS_OF_DEVICES = ("name", "size", "channels", "classes", "devices")
# These are stored only where they have a value. Devices tell them, and only `kind` is a key there.
FOUND_LATER = ("kind", "pixel_range", "shape", "given")
MIN_SUBJECTS: Final = 5
DEVICE_SIDE: Final = 32
DEVICE_CHANNELS: Final = 3


def _by_column(value: Any, entry: str) -> Any:
    """Parse `{column:entry,...}`, which is taken as typed, as a heading may hold any character."""
    if not isinstance(value, str):
        return value
    text = value.strip().removeprefix("{").removesuffix("}")
    pair = rf"""\s*["']?(.+?)["']?\s*:\s*["']?({entry})["']?\s*(?:,|$)"""
    return value if re.sub(pair, "", text) else dict(re.findall(pair, text))


class DatasetSettings(Section):
    name: Literal[
        "digits",
        "cifar10",
        "cifar100",
        "fashion_mnist",
        "folder",
        "npz",
        "leaf",
        "hub",
        "table",
        "devices",
    ]
    kind: InputKind | None = None
    path: str | None = None
    train_limit: Count | None = None
    test_limit: Count | None = None
    size: Side | tuple[Side, Side] | None = None
    max_size: Side | None = None
    channels: Literal[1, 3] | None = None
    test_share: BelowOne = 0.2
    skip_corrupt: bool = False
    exact_names: bool | None = None
    layout: str | None = None
    root: str | None = None
    pixel_range: tuple[Real, Real] | None = None
    repo: str | None = None
    revision: str | None = None
    subset: str | None = None
    image_column: str | None = None
    label_column: str | list[str] | None = None
    client_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    ignore: list[str] | None = None
    types: dict[str, str] | None = None
    missing: dict[str, str] | None = None  # each column's codes, with | between them
    min_subjects: Count = MIN_SUBJECTS
    task: TaskName | None = None  # no key of its own: `task` if that is given or agreed on
    classes: list[str] | None = None
    devices: Clients | None = None
    encoding: str | None = None
    framing: FramingText | None = None  # no key of its own: it follows `model.framing`
    # These have no keys either. They are for a run on devices.
    given: list[str] | None = None  # the overrides, until devices have said what data they hold
    columns: dict[str, Literal["number", "date", "category", "code"]] | None = None
    shape: Annotated[list[Count], Len(2, 2)] | None = None

    @property
    def is_on_devices(self) -> bool:
        return self.name == "devices"

    @property
    def input_kind(self) -> InputKind:
        return "table" if self.name == "table" else self.kind or "image"

    @property
    def label_columns(self) -> tuple[str, ...]:
        given = self.label_column
        return (given,) if isinstance(given, str) else tuple(given or ())

    @property
    def reading(self) -> dict[str, Any]:
        """The keys that were given to read a table, and so will read another like it."""
        of_tables = (*COLUMN_KEYS, "ignore", "types", "missing", "exact_names")
        keys = of_tables if self.name == "table" else ()
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    @property
    def height_and_width(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @field_validator("size", mode="before")
    @classmethod
    def _check_size(cls, value: Any) -> Any:
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        sides = tuple(value) if is_pair else (value,)
        if value is not None and not all(type(n) is int and 0 < n <= LONGEST_SIDE for n in sides):
            raise ValueError(f"should be from 1 to {LONGEST_SIDE}, or [height,width] of such")
        return sides if is_pair else value

    @field_validator("pixel_range", mode="before")
    @classmethod
    def _check_pixel_range(cls, value: Any) -> Any:
        match value:
            case None:
                return None
            case [int() | float() as black, int() | float() as white] if black < white:
                return black, white
        raise ValueError("should be [black,white], with the lower value first")

    @field_validator("classes", mode="before")
    @classmethod
    def _check_classes(cls, value: Any, others: ValidationInfo) -> Any:
        if value is None:
            return None
        is_list = isinstance(value, list) and all(type(name) in (str, int) for name in value)
        names = list(map(str, value)) if is_list else []
        fewest = 2 if others.data.get("task") in (None, "classes") else 1
        if not fewest <= len(names) == len(set(names)):
            raise ValueError("should list two or more different names, as in [cat,dog,'true']")
        return names

    @field_validator("label_column", mode="before")
    @classmethod
    def _check_label_column(cls, value: Any) -> Any:
        # The key is taken as typed, and a device.toml may hold no list, so text stands for one.
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            parts = re.findall(r""""([^"]*)"|'([^']*)'|([^,\s][^,]*)""", value[1:-1])
            value = ["".join(part).strip() for part in parts]
        if isinstance(value, list):
            value = [str(name) if type(name) is int else name for name in value]
            if not all(type(name) is str for name in value) or not 0 < len(value) == len({*value}):
                raise ValueError("should name a column, or list different ones, as in [a,b]")
        return value

    @field_validator("types", mode="before")
    @classmethod
    def _check_types(cls, value: Any) -> Any:
        value = _by_column(value, r"\w+")
        if value is not None and not (
            isinstance(value, dict)
            and all(COLUMN_TYPE.fullmatch(str(each)) for each in value.values())
        ):
            raise ValueError(
                f"should give columns one of {', '.join(COLUMN_TYPES)}, as in {{zip:category}}"
            )
        return value

    @field_validator("missing", mode="before")
    @classmethod
    def _check_missing(cls, value: Any) -> Any:
        if (value := _by_column(value, r"[^,:\[\]]+?")) is None:
            return None
        given = value.items() if isinstance(value, dict) else ()
        lists = {str(name): each if isinstance(each, list) else [each] for name, each in given}
        kinds = {type(code) for codes in lists.values() for code in codes}
        if not isinstance(value, dict) or kinds - {str, int, float}:
            raise ValueError("should give each column its codes, as in {age:999,pain:98|99}")
        return {name: "|".join(map(str, codes)) for name, codes in lists.items()}

    @field_validator("ignore", mode="before")
    @classmethod
    def _check_ignore(cls, value: Any) -> Any:
        if value is None:
            return None
        # A device.toml may hold no list, so text with commas stands for one.
        names = value.split(",") if isinstance(value, str) else value
        if not isinstance(names, list) or not all(type(name) in (str, int) for name in names):
            raise ValueError("should list names, as in [fold,notes]")
        return [str(name).strip() for name in names]

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except (LookupError, ValueError) as error:
            raise ValueError("should name a text encoding, such as utf-8 or cp1252") from error
        return value

    @field_validator("group_pattern")
    @classmethod
    def _check_group_pattern(cls, value: str | None) -> str | None:
        try:
            re.compile(value or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"should be a regular expression ({error})") from error
        return value

    @model_serializer(mode="wrap")
    def _without_foreign_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the keys that only other sources read."""
        keys = KEYS_OF_DEVICES if self.is_on_devices else OWN_SOURCES.get(self.name, KEYS_OF_ALL)
        later = ("framing", "task", "columns", *(FOUND_LATER if self.is_on_devices else ()))
        keys = (*keys, *(key for key in later if getattr(self, key)))
        return {key: value for key, value in dump(self).items() if key in keys}


class Scheme(Section):
    name: str
    groups: Clients | list[Clients] = 1  # how many, or their relative sizes
    shift: Shift = "turn_invert"
    merge: bool = False
    test_share: BelowOne = 0.25  # of each client's images, if they are merged
    min_size: Count | None = None
    newcomers: BelowOne = 0.0

    @property
    def group_sizes(self) -> list[int]:
        return [1] * self.groups if isinstance(self.groups, int) else self.groups

    @field_validator("groups", mode="before")
    @classmethod
    def _check_groups(cls, value: Any) -> Any:
        numbers = value if isinstance(value, list) else [value]
        if not numbers or not all(type(n) is int and 0 < n <= MOST_CLIENTS for n in numbers):
            raise ValueError(
                "should be a number of groups, or their sizes, as in [8,6,4,2], "
                f"from 1 to {MOST_CLIENTS}"
            )
        return value


class Dirichlet(Scheme):
    name: Literal["dirichlet"] = "dirichlet"
    alpha: Positive
    balance: bool = False


class Iid(Scheme):
    name: Literal["iid"] = "iid"


class Pathological(Scheme):
    name: Literal["pathological"] = "pathological"
    classes_per_client: Count


class FromFile(Scheme):
    name: Literal["file"] = "file"
    path: str


class Natural(Scheme):
    name: Literal["natural"] = "natural"


class FromFlower(Scheme):
    name: Literal["flwr_datasets"] = "flwr_datasets"
    partitioner: str
    args: dict[str, JsonValue] | None = None


PartitionSettings = Dirichlet | Iid | Pathological | FromFile | Natural | FromFlower


class ModelSettings(Section):
    name: str  # one of ours, one of torchvision's, a backbone, or the import path of the user's own
    pretrained: str | None = None
    norm: Literal["batch", "group"] | None = None
    mean: Annotated[list[Real], MinLen(1)] | None = None
    std: Annotated[list[Positive], MinLen(1)] | None = None
    head: str | None = None
    args: dict[str, JsonValue] | None = None
    stem: Literal["imagenet", "cifar"] = "imagenet"
    fold: bool = True
    side_weight: Annotated[float, Ge(0), Le(1000)] = 0.3  # as GoogLeNet has it
    size: Side | None = None
    framing: str | None = None  # without one, images are stretched
    tune: Literal["all", "head", "lora"] = "all"
    rank: Annotated[int, Ge(1), Le(4096)] = 4

    @field_validator("framing")
    @classmethod
    def _check_framing(cls, value: str | None) -> str | None:
        return value if value in (None, LIBRARY) else str(Framing.parse(str(value)))

    @property
    def is_backbone(self) -> bool:
        return self.name.startswith(BACKBONES)

    @property
    def is_imported(self) -> bool:
        return "." in self.name and not self.is_backbone

    @property
    def is_stock(self) -> bool:
        """Whether it is ours or torchvision's as it comes, and so is known to train."""
        return not (self.is_imported or self.is_backbone or self.args)
