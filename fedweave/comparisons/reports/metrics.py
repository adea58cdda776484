"""Says how any number that a run logs is named and written, and which way is better."""

import math
import re
from dataclasses import dataclass, replace

from fedweave.comparisons.reports.findings import NOTHING
from fedweave.comparisons.reports.statistics import Estimate
from fedweave.core.metrics import METRICS, TASKS, WITHOUT_COPIES, TaskMetrics

SIMULATED, REAL = "simulated_seconds", "real_seconds"
MEGA = 1e-6


@dataclass(frozen=True)
class Metric:
    key: str
    words: str
    sign: int = 0  # +1 if a higher value is better, −1 if a lower one is, and 0 if it is not known
    scale: float = 1  # a value times this is shown
    decimals: int | None = None  # or else `digits` significant ones
    digits: int = 3
    validation: str = ""  # the key of its twin, which may choose among strategies and candidates
    is_tested: bool = False  # measured on test data
    is_as_scored: bool = False  # with the global or personal models that "Scored" names
    pools: str = ""  # the score that it is over all the clients' test examples, if it is one

    @property
    def is_share(self) -> bool:
        return self.scale == 100

    @property
    def heading(self) -> str:
        return capitalized(self.words) + " %" * self.is_share

    @property
    def title(self) -> str:
        """Its name on an axis or in a caption."""
        return capitalized("test " * self.is_tested + self.words) + " (%)" * self.is_share

    def show(self, found: Estimate | None) -> str:
        """Write a mean ± its spread. A cost that is the same in every seed stands alone."""
        if found is None:
            return NOTHING
        spec = self._spec(found.mean, self.digits)
        mean = format(self.scale * found.mean, spec)
        if found.margin is None or not (found.margin or self.is_tested):
            return mean
        return f"{mean} ± {self.scale * found.margin:{spec}}"

    def value(self, value: float) -> str:
        """Write one value for a sentence."""
        return self.show(Estimate(value, None)) + "%" * self.is_share

    def gap(self, found: Estimate | None, sign: str = "+", unit: str = "") -> str:
        """Write a difference, with its 95% interval in brackets."""
        if found is None:
            return NOTHING
        spec = self._spec(abs(found.mean) + (found.margin or 0), 3)
        low, high = (format(self.scale * end, spec) for end in found.band)
        interval = "" if found.margin is None else f" ({low} to {high})"
        return f"{self.scale * found.mean:{sign}{spec}}{unit}{interval}"

    def written_like(self, value: float) -> "Metric":
        """Fix the decimals at those of `value`, so that scores and their differences line up."""
        decimals = re.fullmatch(r",?\.(\d+)f", self._spec(value, self.digits))
        return replace(self, decimals=int(decimals[1])) if decimals else self

    def _spec(self, value: float, digits: int) -> str:
        if self.decimals is not None:
            return f",.{self.decimals}f"
        power = math.floor(math.log10(abs(self.scale * value))) if value else 0
        return f",.{max(0, digits - 1 - power)}f" if -5 < power < 12 else f".{digits - 1}e"


OTHERS = {
    metric.key: metric
    for metric in (
        Metric("round", "round", -1, decimals=1),
        Metric("seconds", "seconds", -1),
        Metric(SIMULATED, "simulated seconds", -1),
        Metric(REAL, "real seconds", -1),
        Metric("bytes", "MB in all", -1, MEGA),
        Metric("bytes_up", "MB up", -1, MEGA),
        Metric("bytes_down", "MB down", -1, MEGA),
        Metric("wire_up", "wire MB up", -1, MEGA),
        Metric("wire_down", "wire MB down", -1, MEGA),
        Metric("epsilon", "ε", -1),
        Metric("train_loss", "training loss", -1, decimals=3),
        Metric("attack_success", "attack success", -1, 100, 1),
        Metric("lost_updates", "lost updates", -1, decimals=1),
        Metric("peer_weight", "weight on peers", 0, 100, 1),
        Metric("in_group_share", "of it, in the own group", +1, 100, 1),
        Metric("similarity_correlation", "correlation with the true similarity", +1, decimals=2),
    )
}
OVER_CLIENTS = {"client_mean": "client mean", "worst_tenth": "worst tenth"}
MODELS = {
    "": "{}",
    "global_": "global {}",
    "trained_": "{} after local training",
    "newcomer_": "newcomers' {}",
    "baseline_": "trivial baseline's {}",
}
# Each of these has a twin on validation data.
SCORES = list(dict.fromkeys(name for task in TASKS.values() for name in task.names))
SCORE = re.compile(
    f"(selected_)?({'|'.join(MODELS)})(validation_)?({'|'.join(SCORES)})({WITHOUT_COPIES})?"
)


def metric_named(key: str, task: TaskMetrics, better: str | None = None) -> Metric:
    """Describe the number that a run of this task logs as `key`. `better` is the user's word."""
    if key in OVER_CLIENTS:
        main = _score(task.main.name)
        assert main
        found = replace(main, key=key, words=OVER_CLIENTS[key], validation="", pools="")
    else:
        found = _score(key) or OTHERS.get(key) or Metric(key, key.replace("_", " "))
    return replace(found, sign=1 if better == "higher" else -1) if better else found


def scores_of(task: TaskMetrics) -> list[str]:
    """List the test scores that a run of this task may have, the main one first."""
    main = task.main.name
    others = (f"{prefix}_{main}" for prefix in ("global", "newcomer", "selected", "trained"))
    return [*task.names, *others, main + WITHOUT_COPIES]


def _score(key: str) -> Metric | None:
    if not (match := SCORE.fullmatch(key)):
        return None
    selected, model, validated, name, without_copies = match.groups("")
    known = METRICS[name]
    words = MODELS[model].format("validation " * bool(validated) + known.label)
    words += " without copies" * bool(without_copies) + " at the selected round" * bool(selected)
    # Newcomers have no say in what is trained, so the members' data chooses.
    twin = f"{selected}{model.removeprefix('newcomer_')}validation_{name}"
    return Metric(
        key,
        words,
        known.sign,
        scale=100 if known.unit == "%" else 1,
        decimals=known.decimals,
        digits=4,
        validation="" if model == "baseline_" else twin,
        is_tested=not validated,
        is_as_scored=not model,
        pools="" if validated or without_copies or model == "newcomer_" else name,
    )


def capitalized(text: str) -> str:
    """Begin with a capital, unless with a symbol such as ε."""
    return text[:1].upper() + text[1:] if text[:1].isascii() else text
