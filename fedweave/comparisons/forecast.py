"""Estimates how long a sweep will take, from the rounds that its runs have logged."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from fedweave.comparisons.reports.variants import COMMUNICATION
from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.store.run_folder import RunFolder

# The first round includes the start, so it counts only if it is much longer than that.
LONG_ROUND_SECONDS = 10
COSTLY_KEYS = (
    *("model.", "dataset.", "clients", "participation", "eval.", "threads"),
    *("train.epochs", "train.steps", "train.batch_size", "train.precision"),
    *COMMUNICATION,
)


def workload(settings: Settings) -> str:
    """Return a key that is equal for runs whose rounds take about as long, strategy aside."""
    deciding = settings.deciding()
    return json.dumps({key: deciding[key] for key in deciding if key.startswith(COSTLY_KEYS)})


class Forecast:
    def __init__(self, runs: Sequence[Settings], at_a_time: int) -> None:
        self._unfinished = {run.out: (run, workload(run)) for run in runs}
        self._at_a_time = at_a_time
        self._paces: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)

    def note_end(self, out: str) -> None:
        self._read(*self._unfinished.pop(out))

    def time_left(self) -> str:
        """Put the time left in words, as in "about 12 minutes", once a round has been timed."""
        done = {out: self._read(*each) for out, each in self._unfinished.items()}
        if not (self._paces and self._unfinished):
            return ""
        paces = [self._pace(run, kind) for run, kind in self._unfinished.values()]
        left = [
            (pace or 0) * (run.rounds - done[run.out])
            for pace, (run, _) in zip(paces, self._unfinished.values(), strict=True)
        ]
        seconds = max(sum(left) / self._at_a_time, *left)
        return f"{'at least' if None in paces else 'about'} {in_words(seconds)}"

    def _read(self, run: Settings, kind: str) -> int:
        """Note the run's pace, and return the number of its rounds."""
        seconds = []
        with suppress(UsageError, OSError):  # which the run itself reports
            seconds = [record["seconds"] for record in RunFolder(run.out).read_metrics()]
        if seconds and (len(seconds) >= min(3, run.rounds) or sum(seconds) > LONG_ROUND_SECONDS):
            self._paces[kind, run.strategy.name][run.out] = fmean(seconds[1:] or seconds)
        return len(seconds)

    def _pace(self, run: Settings, kind: str) -> float | None:
        if own := self._paces.get((kind, run.strategy.name)):
            return fmean(own.values())
        alike = [fmean(paces.values()) for key, paces in self._paces.items() if key[0] == kind]
        return fmean(alike) if alike else None


def in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(length > 60)}f} {unit}"
    return f"{max(2, round(seconds))} seconds"
