"""Tells whom a run's server waits for, and how far each transfer is.

The ServerApp keeps this in the run's folder while it waits, for the terminal and `deploy status`.
"""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fedweave.core.files import replacing

WAITS_FILE = "waiting.json"
STALE_SECONDS = 10  # a file that is older was left by a server that was killed
MOST_LINES, MOST_NAMES = 8, 6
LEAST_BYTES = 10_000  # a smaller transfer is mostly framing, which the totals leave out
FIRST_SECONDS, MOVING_SECONDS, STILL_SECONDS = 5, 10, 60  # before a report, and between two


@dataclass(frozen=True)
class Wait:
    device: str
    state: str  # what it does, to follow its name
    seconds: int
    done: int = 0  # the bytes of a transfer
    total: int = 0


def write_waits(run: Path, waits: Sequence[Wait]) -> None:
    with suppress(OSError):  # a full disk stops the run at its next write, with one message
        if not waits:
            (run / WAITS_FILE).unlink(missing_ok=True)
            return
        with replacing(run / WAITS_FILE, durable=False) as scratch:
            scratch.write_text(json.dumps(list(map(asdict, waits))))


def read_waits(run: Path) -> list[Wait]:
    with suppress(OSError, ValueError, TypeError):
        if time.time() - (file := run / WAITS_FILE).stat().st_mtime < STALE_SECONDS:
            return [Wait(**each) for each in json.loads(file.read_bytes())]
    return []


def describe_waits(waits: Sequence[Wait]) -> str:
    """Give a line to each transfer, the slowest first, and one to all who do the same."""
    alike = defaultdict(list)
    for wait in sorted(waits, key=lambda each: each.done / (each.total or 1)):
        alike[wait.state + _how_far(wait)].append(wait.device)
    lines = [f"  {_named(devices)}: {state}" for state, devices in alike.items()]
    if left_out := sum(map(len, list(alike.values())[MOST_LINES:])):
        lines[MOST_LINES:] = [f"  and {left_out} more"]
    return "\n".join([f"Waiting for {max(each.seconds for each in waits)} s:", *lines])


class WaitReporter:
    """Prints a wait once it is long, and again as it goes on."""

    def __init__(self) -> None:
        self._shown: list[Wait] = []
        self._shown_at = -float("inf")

    def report(self, waits: Sequence[Wait]) -> None:
        if not waits or max(each.seconds for each in waits) < FIRST_SECONDS:
            return
        states = [replace(each, seconds=0) for each in waits]
        pause = STILL_SECONDS if states == self._shown else MOVING_SECONDS
        if time.monotonic() >= self._shown_at + pause:
            self._shown, self._shown_at = states, time.monotonic()
            print(describe_waits(waits), flush=True)


def _how_far(wait: Wait) -> str:
    if wait.total < LEAST_BYTES:
        return ""
    unit, size = ("MB", 1e6) if wait.total >= 1e6 else ("kB", 1e3)
    return f", {min(wait.done, wait.total) / size:.1f} of {wait.total / size:.1f} {unit}"


def _named(devices: list[str]) -> str:
    devices = sorted(devices, key=lambda each: each.partition(" ")[0].zfill(9))  # by number
    more = f" and {len(devices) - MOST_NAMES} more" if len(devices) > MOST_NAMES else ""
    return f"device{'s' * (len(devices) > 1)} {', '.join(devices[:MOST_NAMES])}{more}"
