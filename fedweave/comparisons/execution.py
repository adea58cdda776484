"""Parses the keys that say where a sweep's runs are trained, and what is kept of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedweave.comparisons.launcher import Launcher
from fedweave.conf.overrides import key_of, value_of
from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.store.pruning import keep_only_metrics
from fedweave.store.run_folder import RunFolder

KEEP = "keep"


@dataclass(frozen=True)
class Execution:
    launcher: Launcher | None = None
    keeps_only_metrics: bool = False

    @classmethod
    def take_from(cls, overrides: Sequence[str]) -> tuple[Self, list[str]]:
        """Separate these keys from the overrides for the runs."""
        launcher, others = Launcher.take_from(overrides)
        *_, kept = "all", *(value_of(each) for each in others if key_of(each) == KEEP)
        if kept not in ("all", "metrics"):
            raise UsageError(f"{KEEP}={kept} is not known. Choose all or metrics.")
        return cls(launcher, kept == "metrics"), [each for each in others if key_of(each) != KEEP]

    def check(self, settings: Settings) -> None:
        if settings.connection and self.launcher:
            raise UsageError(f"{self.launcher} is for simulations. Devices train by themselves.")
        if settings.connection and self.keeps_only_metrics:
            raise UsageError(f"{KEEP}=metrics is for simulations. Use `fedweave deploy prune`.")

    def tidy(self, settings: Settings) -> None:
        """Delete what is not to be kept of a run that this command has just finished."""
        if self.keeps_only_metrics:
            keep_only_metrics(RunFolder(settings.out))
