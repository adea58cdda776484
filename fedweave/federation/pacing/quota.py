"""Says how many clients train at a time, and how many updates end a round."""

import math
from dataclasses import dataclass
from typing import Self

from fedweave.core.settings.run import PacingSettings

LARGEST_DEFAULT_BUFFER = 10  # FedBuff's


@dataclass(frozen=True)
class Quota:
    at_a_time: int
    updates: int
    is_buffered: bool  # if so, late clients train on, and each that finishes is replaced

    @classmethod
    def of(cls, pacing: PacingSettings, cohort: int) -> Self:
        """Work out the quota of a round that would otherwise wait for `cohort` clients."""
        if pacing.is_buffered:
            default = min(LARGEST_DEFAULT_BUFFER, math.ceil(cohort / 2))
            return cls(cohort, pacing.buffer or default, is_buffered=True)
        # The rounding keeps float error from starting one more.
        started = math.ceil(round((pacing.over_select or 1) * cohort, 9))
        return cls(started, cohort, is_buffered=False)

    @property
    def overlap(self) -> float:
        """The rounds that a client's training spans on average."""
        return max(1, self.at_a_time / self.updates) if self.is_buffered else 1

    def to_draw(self, training: int, arrived: int, failed: int) -> int:
        """Count the clients that will yet start in this round, unless more fail."""
        if self.is_buffered:  # each update but the round's last makes room for another client
            return self.at_a_time - training + self.updates - arrived - 1
        return self.at_a_time - training - arrived - failed
