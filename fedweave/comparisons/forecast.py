"""Estimates how long a sweep will take, from the rounds that its runs have logged.

A run's first round and first evaluation compile kernels and compute features, so they set no pace.
The first runs also start the workers and fill the caches. So only the runs that follow them show
what each run costs beside its rounds.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, median
from time import time

from fedweave.comparisons.reports.variants import COMMUNICATION
from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.store.run_folder import RunFolder

LONG_ROUND_SECONDS = 10  # of which one is enough to tell the pace
COSTLY_KEYS = (
    *("model.", "dataset.", "clients", "participation", "eval.", "threads"),
    *("train.epochs", "train.steps", "train.batch_size", "train.precision"),
    *COMMUNICATION,
)


def workload(settings: Settings) -> str:
    """Return a key that is equal for runs whose rounds take about as long, strategy aside."""
    deciding = settings.deciding()
    return json.dumps({key: deciding[key] for key in deciding if key.startswith(COSTLY_KEYS)})


@dataclass
class Progress:
    """Holds what is known of one run."""

    settings: Settings
    workload: str
    rounds: int  # that it will take
    done: int = 0
    pace: float | None = None  # seconds for a round
    began: float | None = None  # if that was in this sweep
    logged: float = 0  # when it wrote its latest round
    ended: float | None = None

    def read(self, since: float) -> None:
        folder, seconds = RunFolder(self.settings.out), []
        with suppress(UsageError, OSError):  # which the run itself reports
            seconds = [record["seconds"] for record in folder.read_metrics()]
            self.logged = folder.metrics.stat().st_mtime
            if (began := folder.partition.stat().st_mtime) >= since:
                self.began = began
            self.rounds = folder.read_summary().get("planned_rounds") or self.rounds
        self.done, self.pace = len(seconds), self._steady(seconds)

    def _steady(self, seconds: list[float]) -> float | None:
        """Time a round by the later ones. Those with an evaluation count by how often they come."""
        every, later = self.settings.eval.every, list(enumerate(seconds, 1))[1:]
        if len(later) < min(2, self.rounds - 1) and sum(seconds[1:]) < LONG_ROUND_SECONDS:
            return None
        plain = [took for number, took in later if number % every]
        scored = [took for number, took in later if not number % every and number > every]
        if not (plain or scored):
            return None
        without, with_scores = (fmean(e[len(e) // 3 :]) for e in (plain or scored, scored or plain))
        return float(without + (with_scores - without) / every)


class Forecast:
    def __init__(self, runs: Sequence[Settings], at_a_time: int) -> None:
        self._runs = {run.out: Progress(run, workload(run), run.rounds) for run in runs}
        self._at_a_time, self._since = at_a_time, time()

    def note_end(self, out: str) -> None:
        self._runs[out].read(self._since)
        self._runs[out].ended = time()

    def time_left(self) -> str:
        """Put the time left in words, as in "about 12 minutes", once a round has been timed."""
        unfinished = [run for run in self._runs.values() if run.ended is None]
        for run in unfinished:
            run.read(self._since)
        paces: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        planned = {}  # by a strategy that takes fewer rounds than it is given
        for run in self._runs.values():
            if run.pace is not None:
                paces[run.workload][run.settings.strategy.name].append(run.pace)
            if run.rounds < run.settings.rounds:
                planned[run.settings.strategy.name] = run.rounds
        setups = self._setups()
        if not (unfinished and (paces or setups)):
            return ""
        left, is_whole = [], True
        for run in unfinished:
            strategy, alike = run.settings.strategy.name, paces[run.workload]
            known = alike.get(strategy) or [fmean(each) for each in alike.values()]
            setup = setups.get(run.workload) or [s for each in setups.values() for s in each]
            rounds = max(0, min(run.settings.rounds, planned.get(strategy, run.rounds)) - run.done)
            left.append(fmean(known or [0]) * rounds + (0 if run.done else median(setup or [0])))
            is_whole &= bool(known) or (run.rounds == 1 and run.workload in setups)
        seconds = max(sum(left) / self._at_a_time, *left)
        return f"{'about' if is_whole else 'at least'} {in_words(seconds)}"

    def _setups(self) -> dict[str, list[float]]:
        """Time, by workload, what a run takes beside its rounds, from when its worker was free."""
        runs = self._runs.values()
        ends = sorted(run.ended for run in runs if run.ended is not None)
        begun = sorted((run for run in runs if run.began), key=lambda run: run.began or 0)
        setups = defaultdict(list)
        for run in begun:
            freed = [end for end in ends if end <= (run.began or 0)]
            if freed and (run.pace is not None or (run.ended and run.done == run.rounds == 1)):
                took = (run.ended or run.logged) - freed[-1]
                setups[run.workload].append(max(0, took - (run.pace or 0) * run.done))
        return setups


def in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(length > 60)}f} {unit}"
    return f"{max(2, round(seconds))} seconds"
