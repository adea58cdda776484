"""Keeps a kit's audit log, and the latest status of each device and run.

The gateway, the ServerApp and `fedweave deploy` all write here, each from its own process.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import psutil
from filelock import FileLock

from fedweave.core.files import naming_in_errors, replacing
from fedweave.errors import DamagedFileError
from fedweave.store.formats import KIT

SERVER_VARIABLE = "FEDWEAVE_SERVER_FOLDER"  # by which a ServerApp finds the kit that started it
ABOUT_HEADER = "fedweave-device"  # in which a SuperNode tells its version and its name
NODE_NAME = "fedweave-device-"  # and its number: what the SuperLink calls a kit's key


class FleetRecords:
    def __init__(self, server_folder: Path) -> None:
        self.audit_log, self._status = server_folder / "audit.jsonl", server_folder / "status"
        self.keys, self._served = server_folder / "keys", server_folder / "runs.jsonl"

    @classmethod
    def of_this_server(cls) -> Self | None:
        folder = os.environ.get(SERVER_VARIABLE)
        return cls(Path(folder)) if folder else None

    def clients(self, revoked: bool = False) -> list[int]:
        """List the clients with such a key. A device that got a new key has both kinds."""
        files = self.keys.glob("*.revoked" if revoked else "*.pub")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal())

    def shut_out(self) -> set[int]:
        """Return the clients that were revoked, and have had no new key since."""
        return set(self.clients(revoked=True)) - set(self.clients())

    def audit(self, event: str, **details: object) -> None:
        _append(self.audit_log, {"time": timestamp(), "event": event, **details})

    def device(self, client: int) -> dict[str, Any]:
        return self._read(f"device-{client}")

    def update_device(self, client: int, **status: object) -> None:
        self._status.mkdir(exist_ok=True)
        with FileLock(self._status / "lock"):
            self._write(f"device-{client}", self.device(client) | status)

    def forget_device(self, client: int) -> None:
        (self._status / f"device-{client}.json").unlink(missing_ok=True)

    def note_error(self, client: int, error: str, **status: object) -> None:
        self.update_device(client, last_error=error, last_error_time=timestamp(), **status)

    def open_run(self, run_id: int, folder: Path, largest_reply: int) -> None:
        """Record that a run is going, for as long as this process, its ServerApp, lives."""
        process = {"pid": os.getpid(), "started": psutil.Process().create_time()}
        status = {"folder": str(folder), "largest_reply": largest_reply, **process}
        self._write(f"run-{run_id}", status)
        if str(folder) not in _runs_in(self._served):
            _append(self._served, {"run": str(folder)})

    def runs(self) -> list[Path]:
        """List the folders of the runs that this server has served. Some may be gone or moved."""
        named = dict.fromkeys([*_runs_in(self.audit_log), *_runs_in(self._served)])
        return list(map(Path, named))

    def runs_of(self, client: int) -> list[Path]:
        """List the runs that the audit log names together with this device."""
        return list(map(Path, _runs_in(self.audit_log, client)))

    def run(self, run_id: int) -> dict[str, Any]:
        return self._read(f"run-{run_id}")

    def running(self) -> list[Path]:
        runs = (self._read(file.stem) for file in sorted(self._status.glob("run-*.json")))
        return [Path(run["folder"]) for run in runs if _is_alive(run)]

    def forget_runs(self) -> None:
        for file in self._status.glob("run-*.json"):
            file.unlink()

    def _read(self, name: str) -> dict[str, Any]:
        """Return a status, or nothing if a power cut has damaged it. It is soon written again."""
        file = self._status / f"{name}.json"
        with suppress(FileNotFoundError, ValueError, TypeError, DamagedFileError):
            return KIT.upgrade(dict(json.loads(file.read_bytes())), file)
        return {}

    def _write(self, name: str, status: dict[str, Any]) -> None:
        with replacing(self._status / f"{name}.json", durable=False) as scratch:
            scratch.write_text(json.dumps(KIT.stamp(status)))


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def why_away(device: Mapping[str, Any]) -> str:
    """Say that a device is outside its hours, if by its status it still is."""
    with suppress(KeyError, TypeError, ValueError, OverflowError):  # the time is the device's word
        if (until := datetime.fromisoformat(device["away_until"])) > datetime.now(UTC):
            return f"outside its hours until {until.astimezone():%H:%M %Z}"
    return ""


def _append(log: Path, content: dict[str, object]) -> None:
    # One write, so that the lines of several processes do not mingle.
    with naming_in_errors(log), log.open("ab", buffering=0) as file:
        file.write(f"{json.dumps(KIT.stamp(content))}\n".encode())


def _runs_in(log: Path, device: int | None = None) -> Iterator[str]:
    """Yield the run that each line names, passing over any that a power cut has damaged."""
    for line in log.read_bytes().splitlines() if log.exists() else ():
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            entry = json.loads(line)
            if isinstance(entry["run"], str) and device in (None, entry.get("device")):
                yield entry["run"]


def _is_alive(run: dict[str, Any]) -> bool:
    with suppress(psutil.Error, KeyError):
        process = psutil.Process(run["pid"])
        is_same = abs(process.create_time() - run["started"]) < 2  # it drifts with the clock
        return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
    return False
