"""Reads a device's folder and its device.toml, which hold what the device decides for itself."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from annotated_types import Ge, Lt
from pydantic import Field, ValidationError, field_validator

from fedweave.core.files import close_to_others
from fedweave.core.settings.hours import Hours
from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings, ModelSettings
from fedweave.core.settings.run import TRANSFERS, StrategySettings
from fedweave.core.settings.values import (
    MOST_CLIENTS,
    Positive,
    Section,
    Workers,
    explain,
)
from fedweave.errors import RefusalError, UsageError
from fedweave.store.formats import DEVICE

# These travel as JSON text.
STRUCTURED = ("pixel_range", "label_column", "ignore", "types", "missing")
OUR_HALVES = re.compile(r"fedweave\.strategies\.[a-z][a-z_]*\.[A-Z]\w*")


@dataclass(frozen=True)
class DeviceFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "device.toml"

    @property
    def key(self) -> Path:
        return self.path / "device.key"

    @property
    def authority(self) -> Path:
        return self.path / "ca.crt"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def features(self) -> Path:
        return self.path / "features"

    @property
    def weights(self) -> Path:
        return self.path / "weights"

    @property
    def installed_weights(self) -> Path:
        return self.weights / "installed"

    @property
    def flower_home(self) -> Path:
        return self.path / "flower"

    @property
    def sent_log(self) -> Path:
        return self.path / "sent.jsonl"

    @property
    def error_log(self) -> Path:
        return self.path / "errors.log"

    @property
    def account(self) -> Path:
        return self.path / "privacy.json"

    def close(self) -> None:
        """Keep other users out. Without a device.toml, this may be a folder with other uses."""
        closed = self.path if self.config.exists() else self.runs
        closed.mkdir(mode=0o700, exist_ok=True)
        if not close_to_others(closed):
            raise RefusalError(
                "its folder is open to other users of its machine",
                f"Other users can open {closed}, and it cannot be closed. Give it to the user "
                "that runs the device, on a file system that has permissions.",
            )

    @classmethod
    def open(cls, path: Path) -> Self:
        if not cls(path).config.is_file():
            raise UsageError(f"{path} is not a device's folder: it has no device.toml.")
        return cls(path)

    def read_tables(self) -> dict[str, Any]:
        """Return device.toml's tables as Flower takes a node config, which may hold no list."""
        try:
            content = self.config.read_bytes()
            # TOML itself takes neither a byte-order mark nor UTF-16, which Windows editors write.
            tables = tomllib.loads(content.decode(json.detect_encoding(content)))
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.config} cannot be read as TOML in UTF-8: {error}.") from error
        if isinstance(dataset := tables.get("dataset"), dict):
            for key in STRUCTURED:
                if isinstance(dataset.get(key), list | dict):
                    dataset[key] = json.dumps(dataset[key], default=str, ensure_ascii=False)
        return tables

    def read_node_config(self) -> dict[str, Any]:
        """Return the node config with dotted keys, as a ClientApp gets it."""
        tables = self.read_tables()
        return {f"dataset.{key}": value for key, value in tables.pop("dataset").items()} | tables

    def read_config(self) -> "DeviceConfig":
        tables = self.read_tables()
        try:
            return DeviceConfig.parse(tables)
        except UsageError as error:
            raise UsageError(f"{self.config}: {error}") from error


class Policy(Section):
    """Says what a site lets a run have."""

    uploads: Literal["any", "masked"] = "any"
    max_epsilon: Positive | None = None  # for a record, over all runs
    strategies: list[str] | None = None  # our names, or the import paths of client halves
    share_scores: bool = False  # its own accuracy, and the names of its classes

    @field_validator("strategies", mode="before")
    @classmethod
    def _split_text(cls, value: Any) -> Any:
        """Take text for a list, which a node config for Flower's own SuperNode may not hold."""
        return value.replace(",", " ").split() if isinstance(value, str) else value


class DeviceConfig(Section):
    """A SuperNode's node config."""

    client: Annotated[int, Ge(0), Lt(MOST_CLIENTS)] = Field(alias="partition-id")
    name: str = ""
    superlink: str = ""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    threads: Workers = 1
    hours: str = "00:00-24:00"
    allow: str = ""
    dataset: DatasetSettings
    policy: Policy = Policy()

    @field_validator("hours", mode="before")
    @classmethod
    def _check_hours(cls, text: object) -> object:
        Hours.parse(str(text))
        return text

    @classmethod
    def parse(cls, node_config: Mapping[str, Any]) -> Self:
        """Check the file's tables, or the dotted keys that Flower makes of them."""
        values: dict[str, Any] = {"dataset": {}}
        for key, value in node_config.items():
            table, _, name = key.partition(".")
            if name and table in ("dataset", "policy"):
                values[table] = {**values.get(table, {}), name: value}
            elif key != "num-partitions":
                values[key] = value
        for key in STRUCTURED if isinstance(dataset := values["dataset"], dict) else ():
            if isinstance(text := dataset.get(key), str) and text.startswith(("[", "{")):
                with suppress(ValueError):  # the validation says what it should be
                    values["dataset"] = {**values["dataset"], key: json.loads(text)}
        values = DEVICE.upgrade(values, Path("device.toml"))
        try:
            config = cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(
                explain(error).replace(" `fedweave run --cfg job` lists them.", "")
            ) from error
        if config.dataset.name not in OWN_SOURCES:
            raise UsageError(f"dataset.name on a device is one of {', '.join(OWN_SOURCES)}.")
        return config

    def data(self, folder: DeviceFolder, run: DatasetSettings) -> DatasetSettings:
        """Return the settings for its own data, in the form that a run asks for."""
        path = self.dataset.path and str(folder.path / os.path.expanduser(self.dataset.path))  # noqa: PTH111
        size = None if run.framing else run.size  # so that small images are not stored enlarged
        wanted: dict[str, Any] = {
            "path": path,
            "size": size,
            "channels": run.channels,
            "classes": run.classes,
        }
        wanted |= {"framing": run.framing, "task": self.dataset.task or run.task}
        if self.dataset.name == "npz":
            wanted["kind"] = self.dataset.kind or (run.kind if run.kind != "table" else None)
        return self.dataset.model_copy(update=wanted | {"columns": run.columns})

    def check_allowed(
        self, strategy: StrategySettings, model: ModelSettings, *transfers: str
    ) -> None:
        for name in (*foreign_code(strategy, model), *sorted(set(transfers) - set(TRANSFERS))):
            if name not in self.allow.split():
                raise RefusalError(f"{name} is not under `allow` in its device.toml")


def foreign_code(strategy: StrategySettings, model: ModelSettings) -> list[str]:
    """List the code that a client would run and that is not fedweave's own."""
    return [
        *([] if OUR_HALVES.fullmatch(strategy.client) else [strategy.client]),
        # torchvision's constructors take arguments that download files.
        *([model.name] if model.is_imported or model.args else []),
    ]
