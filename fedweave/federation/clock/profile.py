"""States how long a simulated client takes to compute and to send."""

from typing import NamedTuple

# Assumed for a phone of median speed.
FLOPS_A_SECOND = 1e10
STEP_SECONDS = 0.01  # beside its operations

BYTES_A_MEGABIT = 125_000


class Profile(NamedTuple):
    """Describes a client. The default links are the medians of FLASH's phones."""

    speed: float = 1.0  # as a multiple of the median phone's
    uplink: float = 26.4  # in Mbit/s
    downlink: float = 34.4
    availability: float = 1.0  # the chance that it is there when a round begins

    def seconds(self, *, down: int = 0, steps: int = 0, flops: float = 0, up: int = 0) -> float:
        """Return the time to download some bytes, to compute, and to upload."""
        computing = (steps * STEP_SECONDS + flops / FLOPS_A_SECOND) / self.speed
        return computing + (down / self.downlink + up / self.uplink) / BYTES_A_MEGABIT
