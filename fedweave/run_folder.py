"""Where a run keeps each of its files, and how the small ones are read and written."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.typing import NDArray

from fedweave.errors import UsageError
from fedweave.files import locked, replacing, write_text
from fedweave.settings.run import Settings
from fedweave.storage import FORMAT, check_format

RoundRecord = dict[str, Any]
"""One line of `metrics.jsonl`."""

# Long enough for the processes of a run that was just killed to let go.
LOCK_PATIENCE_SECONDS = 5


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path raises on ~nobody)
        self.config = self.path / "config.yaml"
        self.partition = self.path / "partition.json"
        self.holdings = self.path / "holdings.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.mixing = self.path / "mixing.npy"
        self.warnings = self.path / "warnings.log"
        self.flower_log = self.path / "flower.log"
        self.global_model = self.path / "models" / "global.safetensors"
        self.checkpoint = self.path / "checkpoint" / "server.safetensors"
        self.name_on_devices = self.path / "checkpoint" / "name-on-devices"
        self.privacy = self.path / "checkpoint" / "privacy.json"

    def client_model(self, client: int) -> Path:
        return self.path / "models" / f"client-{client}.safetensors"

    def client_state(self, client: int) -> Path:
        return self.path / "checkpoint" / "clients" / str(client)

    def check_unused(self) -> None:
        try:
            str(self.path).encode()  # safetensors cannot open other names
            holds_run = self.config.exists()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"out={str(self.path)!a} cannot be used: {error}") from error
        if holds_run:
            raise UsageError(
                f"out={self.path} already holds a run. Choose another folder, "
                "or carry on with `fedweave resume`."
            )
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UsageError(f"out={self.path} is not an empty folder. Choose another.")

    def make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"out={self.path} cannot be made: {error.strerror}.") from error

    @classmethod
    def create(cls, settings: Settings) -> Self:
        folder = cls(settings.out)
        folder.check_unused()
        folder.make()
        try:
            # Exclusive, so that of two runs given the same folder only one gets it.
            with folder.config.open("x", encoding="utf-8") as file:
                file.write(to_yaml(settings))
        except OSError as error:
            raise UsageError(f"out={folder.path} cannot be written: {error.strerror}.") from error
        folder.write_summary({"status": "created", "rounds": 0})
        return folder

    @classmethod
    def open(cls, path: str | Path) -> Self:
        folder = cls(path)
        if not folder.config.is_file():
            raise UsageError(f"{folder.path} is not a run folder: it has no config.yaml.")
        if folder.summary.exists():
            check_format(folder.read_summary().get("format"), folder.summary)
        return folder

    def locked(self) -> AbstractContextManager[None]:
        self.checkpoint.parent.mkdir(exist_ok=True)
        in_use = UsageError(f"{self.path} is in use by a run that is still going.")
        return locked(self.checkpoint.with_name("lock"), in_use, LOCK_PATIENCE_SECONDS)

    def read_settings(self) -> Settings:
        try:
            values = yaml.safe_load(self.config.read_bytes())
            # The folder may have been moved since it was made.
            return Settings.parse({**values, "out": str(self.path)})
        except (yaml.YAMLError, TypeError, UsageError) as error:
            raise UsageError(f"{self.config} is damaged: {error}") from error

    def write_settings(self, settings: Settings) -> None:
        write_text(self.config, to_yaml(settings))

    def read_summary(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.summary.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.summary} is damaged. Delete it and resume the run.") from error

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.summary, json.dumps({"format": FORMAT, **summary}, indent=2) + "\n")

    def read_holdings(self) -> tuple[list[str], list[list[int]]]:
        """The class names, and each client's number of training images in each class."""
        try:
            content = json.loads(self.holdings.read_bytes())
            return content["classes"], content["train"]
        except (OSError, ValueError, KeyError) as error:
            raise UsageError(f"{self.holdings} is missing or damaged.") from error

    def write_holdings(self, classes: Sequence[str], counts: list[list[int]]) -> None:
        write_text(self.holdings, json.dumps({"classes": classes, "train": counts}) + "\n")

    def read_mixing(self) -> NDArray[np.floating] | None:
        """None if the strategy has no such weights."""
        if not self.mixing.exists():
            return None
        try:
            return np.asarray(np.load(self.mixing))
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"{self.mixing} is damaged. Delete it and resume the run.") from error

    def write_mixing(self, weights: NDArray[np.floating]) -> None:
        with replacing(self.mixing) as scratch, scratch.open("wb") as file:
            np.save(file, weights)

    def read_metrics(self) -> Iterator[RoundRecord]:
        """The logged rounds, without a last line that a kill cut short."""
        if not self.metrics.exists():
            return
        with self.metrics.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):
                    return
                try:
                    yield json.loads(line)
                except ValueError as error:
                    raise UsageError(f"{self.metrics} is damaged at line {number}.") from error

    def append_metrics(self, record: RoundRecord) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def cut_metrics(self, last_round: int) -> None:
        kept = (record for record in self.read_metrics() if record["round"] <= last_round)
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in kept))

    def remove_partial_files(self) -> None:
        for leftover in self.path.rglob(".*.partial"):
            leftover.unlink(missing_ok=True)


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.as_dict(), sort_keys=False, allow_unicode=True)
