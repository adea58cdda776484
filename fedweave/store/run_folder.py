"""Names the files of a run, and reads and writes the small ones."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.typing import NDArray

from fedweave.core.files import (
    PARTIAL_FILES,
    checksum_of_json,
    close_to_others,
    locked,
    naming_in_errors,
    replacing,
    write_text,
)
from fedweave.core.settings.run import Settings
from fedweave.errors import DamagedFileError, UsageError
from fedweave.store import faults
from fedweave.store.formats import RUN_FILE, SETTINGS, SUMMARY, upgrade_record
from fedweave.store.locations import follow_move
from fedweave.store.staging import finish_staged
from fedweave.store.tensor_files import FROZEN_FILE, load_metadata

RoundRecord = dict[str, Any]
"""One line of `metrics.jsonl`."""

# Long enough for the processes of a run that was just killed to let go.
LOCK_PATIENCE_SECONDS = 5


class RunFolder:
    """Gives access to a run's files. What it reads is up to date, and reading never writes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path raises on ~nobody)
        self.config = self.path / "config.yaml"
        self.partition = self.path / "partition.json"
        self.encoding = self.path / "encoding.json"
        self.fleet = self.path / "fleet.json"
        self.holdings = self.path / "holdings.json"
        self.digests = self.path / "digests.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.mixing = self.path / "mixing.npy"
        self.warnings = self.path / "warnings.log"
        self.flower_log = self.path / "flower.log"
        self.evaluation = self.path / "evaluation"
        self.global_model = self.path / "models" / "global.safetensors"
        self.frozen_weights = self.path / "models" / FROZEN_FILE
        self.best_models = self.path / "models" / "best"
        self.candidates = self.path / "checkpoint" / "candidates"
        self.checkpoint = self.path / "checkpoint" / "server.safetensors"
        self.init = self.path / "checkpoint" / "init"  # its copy of the run that it starts from
        self.starting_weights = self.path / "checkpoint" / "start.safetensors"
        self.name_on_devices = self.path / "checkpoint" / "name-on-devices"
        self.masks = self.path / "checkpoint" / "masks"  # what is kept of masked sums
        self.in_flight = self.path / "checkpoint" / "in-flight"  # updates that no round has used
        self.sent_models = self.path / "checkpoint" / "sent"  # the rounded ones that clients hold
        self._lock = self.path / "checkpoint" / "lock"
        self.privacy = self.path / "checkpoint" / "privacy.json"

    def client_model(self, client: int) -> Path:
        return self.path / "models" / f"client-{client}.safetensors"

    def personal_clients(self) -> list[int]:
        """List the clients that have a model file of their own."""
        files = self.global_model.parent.glob("client-*.safetensors")
        return sorted(int(n) for file in files if (n := file.stem.partition("-")[2]).isdecimal())

    def expected_rounds(self, done: int) -> int:
        """Count the rounds that the run will take, which a strategy may plan for itself."""
        rounds, summary = self.read_settings().rounds, self.read_summary()
        return min(rounds, max(summary.get("planned_rounds", rounds), done))

    def client_state(self, client: int) -> Path:
        return self.path / "checkpoint" / "clients" / str(client)

    def client_features(self, client: int) -> Path:
        return self.path / "checkpoint" / "features" / f"{client}.safetensors"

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
        if self.path.exists() and not self._holds_only_leftovers(self.path):
            raise UsageError(f"out={self.path} is not an empty folder. Choose another.")

    def _holds_only_leftovers(self, folder: Path) -> bool:
        return folder.is_dir() and all(map(self._is_leftover, folder.iterdir()))

    def _is_leftover(self, path: Path) -> bool:
        """Tell whether a start that was killed before it wrote its settings left `path`."""
        if path == self._lock.parent:
            return self._holds_only_leftovers(path)
        return path == self._lock or path.match(PARTIAL_FILES)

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
            with folder.locked():  # so that of two runs given the same folder only one gets it
                folder.check_unused()
                folder.write_settings(settings)
        except OSError as error:
            raise UsageError(f"out={folder.path} cannot be written: {error.strerror}.") from error
        folder.write_summary({"status": "created", "rounds": 0})
        return folder

    @classmethod
    def open(cls, path: str | Path) -> Self:
        folder = cls(path)
        if folder._holds_only_leftovers(folder.path) and any(folder.path.iterdir()):
            raise UsageError(f"The run in {folder.path} never began. Give its command again.")
        if not folder.config.is_file():
            raise UsageError(f"{folder.path} is not a run folder: it has no config.yaml.")
        close_to_others(folder.checkpoint.parent)
        if folder.summary.exists():
            SUMMARY.version_of(folder._stored_summary(), folder.summary)
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out of the folder, which this one is about to write to."""
        try:
            self.checkpoint.parent.mkdir(mode=0o700, exist_ok=True)
            close_to_others(self.checkpoint.parent)
            self._lock.open("a").close()
        except PermissionError as error:
            raise UsageError(
                f"{self.path} cannot be written: {error.strerror}. Work on a copy of it."
            ) from error
        in_use = UsageError(f"{self.path} is in use by a run that is still going.")
        with locked(self._lock, in_use, LOCK_PATIENCE_SECONDS):
            finish_staged(self.path)
            yield

    def read_settings(self) -> Settings:
        try:
            stored = {**yaml.safe_load(self.config.read_bytes())}
        except (yaml.YAMLError, TypeError) as error:
            raise UsageError(f"{self.config} is damaged: {error}") from error
        values = SETTINGS.upgrade(stored, self.config)
        try:
            return Settings.parse(follow_move(values, self.path))
        except UsageError as error:
            raise UsageError(f"{self.config} is damaged: {error}") from error

    def write_settings(self, settings: Settings) -> None:
        write_text(self.config, _as_yaml(SETTINGS.stamp(settings.as_dict())))

    def read_digests(self) -> dict[str, str]:
        """Return the digests of the run's data, weights and code, as far as they are recorded."""
        if not self.digests.exists():
            identity = self._checkpoint_identity()
            return {name: digest for name, digest in identity.items() if name != "settings"}
        try:
            return dict(RUN_FILE.upgrade(dict(json.loads(self.digests.read_bytes())), self.digests))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.digests} is damaged. Delete it and resume the run.") from error

    def write_digests(self, digests: dict[str, str]) -> None:
        write_text(self.digests, json.dumps(RUN_FILE.stamp(digests), indent=1) + "\n")

    def _checkpoint_identity(self) -> dict[str, Any]:
        metadata = load_metadata(self.checkpoint) if self.checkpoint.exists() else {}
        return dict(metadata.get("identity", {}))

    def read_name_on_devices(self) -> str | None:
        """Return the name under which devices keep the run's state."""
        file = self.name_on_devices
        return file.read_text(errors="replace").strip() if file.exists() else None

    def read_warnings(self) -> str:
        return self.warnings.read_text("utf-8", "replace") if self.warnings.exists() else ""

    def read_summary(self) -> dict[str, Any]:
        return SUMMARY.stamp(SUMMARY.upgrade(self._stored_summary(), self.summary))

    def _stored_summary(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.summary.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self.summary} is damaged. Delete it and resume the run.") from error

    def is_finished(self) -> bool:
        return self.summary.exists() and self.read_summary().get("status") == "finished"

    def write_summary(self, summary: dict[str, Any]) -> None:
        content = SUMMARY.stamp(summary)
        content.pop("crc32", None)
        text = json.dumps(content | {"crc32": checksum_of_json(content)}, indent=2) + "\n"
        try:
            write_text(self.summary, text)
        except OSError:
            if "error" not in summary or not self.summary.exists():
                raise
            # A full disk has no room for a second file, but the first has some in its block.
            with self.summary.open("r+b", buffering=0) as file:
                file.write(text.encode().ljust(self.summary.stat().st_size))

    def read_holdings(self) -> tuple[list[str], list[list[int]]]:
        """Return the class names, and each client's number of training images in each class."""
        try:
            content = json.loads(self.holdings.read_bytes())
            return content["classes"], content["train"]
        except (OSError, ValueError, KeyError) as error:
            raise UsageError(f"{self.holdings} is missing or damaged.") from error

    def read_subject_sizes(self) -> list[list[int]] | None:
        """Return, for each client, the number of test images of each subject, if it is recorded."""
        self.read_holdings()  # which refuses a damaged file
        counts = json.loads(self.holdings.read_bytes()).get("test_subjects")
        return counts and [[int(n) for n in each for _ in range(each[n])] for each in counts]

    def names_subjects(self) -> bool:
        """Tell whether those are subjects that the data names, and not just copies or overlaps."""
        return bool(json.loads(self.holdings.read_bytes()).get("names_subjects", True))

    def read_positives(self) -> list[list[int]]:
        """Return each client's number of training examples with each label, or of each class."""
        counts = self.read_holdings()[1]
        return list(json.loads(self.holdings.read_bytes()).get("positives", counts))

    def write_holdings(
        self,
        classes: Sequence[str],
        counts: list[list[int]],
        subject_sizes: Iterable[Iterable[int]] = (),
        positives: list[list[int]] | None = None,
        names_subjects: bool = True,
    ) -> None:
        subjects = list(map(Counter, subject_sizes))  # how many have each number of images
        content: dict[str, Any] = {"classes": classes, "train": counts}
        content["test_subjects"] = subjects or None
        content |= {"positives": positives} if positives else {}
        content |= {} if names_subjects else {"names_subjects": False}
        write_text(self.holdings, json.dumps(content) + "\n")

    def read_fleet(self) -> list[dict[str, float]]:
        """Return each simulated client's speed, links and availability."""
        try:
            content = RUN_FILE.upgrade(dict(json.loads(self.fleet.read_bytes())), self.fleet)
            if content["crc32"] != checksum_of_json(content["clients"]):
                raise ValueError("not as it was written")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.fleet} is missing or damaged. Put back a copy.") from error
        return list(content["clients"])

    def write_fleet(self, clients: list[dict[str, float]]) -> None:
        content = RUN_FILE.stamp({"clients": clients, "crc32": checksum_of_json(clients)})
        write_text(self.fleet, json.dumps(content, indent=1) + "\n")

    def read_mixing(self) -> NDArray[np.floating] | None:
        """Return the mixing weights, or None if the strategy has none."""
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
        """Yield the logged rounds, without a last line that a kill cut short."""
        return map(upgrade_record, self._stored_metrics())

    def _stored_metrics(self) -> Iterator[RoundRecord]:
        if not self.metrics.exists():
            return
        with self.metrics.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):
                    return
                try:
                    record = json.loads(line)
                    if record["round"] != number:
                        raise ValueError("not the next round")
                except (ValueError, KeyError, TypeError) as error:
                    damaged = f"{self.metrics} is damaged at line {number}."
                    raise DamagedFileError(damaged) from error
                yield record

    def append_metrics(self, record: RoundRecord) -> None:
        with naming_in_errors(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")

    def cut_metrics(self, last_round: int) -> None:
        kept = (record for record in self._stored_metrics() if record["round"] <= last_round)
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in kept))

    def checksums(self) -> dict[str, int]:
        """Return the checksums of the results that a report reads beside the summary."""
        mixing = self.read_mixing()
        return {
            self.metrics.name: self.metrics_checksum(),
            self.holdings.name: checksum_of_json(self.read_holdings()),
            **({} if mixing is None else {self.mixing.name: zlib.crc32(mixing.tobytes())}),
        }

    def changed_results(self) -> list[str]:
        """Return the names of the files that are not as a finished run left them."""
        summary = self._stored_summary()
        if not (stored := summary.get("checksums")):
            return []
        found = self.checksums()
        changed = [name for name in stored if stored[name] != found.get(name)]
        is_intact = summary.pop("crc32", None) == checksum_of_json(summary)
        return changed if is_intact else [self.summary.name, *changed]

    def metrics_checksum(self, rounds: int | None = None) -> int:
        checksum = 0
        for record in islice(self._stored_metrics(), rounds):
            checksum = checksum_of_json(record, checksum)
        return checksum

    def known_faults(self, data: faults.DataAsRead | None = None) -> list[str]:
        """Return each reason why the run's result is known to be wrong.

        Only the run's `data`, as it is read today, can show that it was misread.
        """
        misreading = self.misreading(data)
        return [*([misreading] if misreading else []), *faults.scoring_faults(self.path)]

    def may_be_misread(self) -> bool:
        """Tell whether `known_faults` needs the run's data for a whole answer."""
        return faults.may_be_misread(self.path)

    def misreading(self, data: faults.DataAsRead | None) -> str | None:
        """Return how the run misread `data`, if it did. Such a run must not go on."""
        if data is None or not self.may_be_misread():
            return None
        return faults.misreading(self.path, self._checkpoint_identity().get("dataset"), data)

    def remove_partial_files(self) -> None:
        for leftover in self.path.rglob(PARTIAL_FILES):
            leftover.unlink(missing_ok=True)


def to_yaml(settings: Settings) -> str:
    return _as_yaml(settings.as_dict())


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
