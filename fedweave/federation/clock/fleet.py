"""Gives each simulated client a speed, two links and a chance of being there."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedweave.core.seeding import random_stream
from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.federation.clock.fleet_file import read_fleet_file
from fedweave.federation.clock.profile import Profile

# The σ of the logarithms of speed, uplink and downlink among the phones that FLASH measured:
# https://github.com/PKU-Chengxu/FLASH
PHONES_SPREAD = (1.36, 0.68, 0.47)
PHONES_REACH = 3  # in σ, which is as far as its 307 phones can vouch for
PHONES_AVAILABILITY = 0.9  # assumed, and not measured


def make_fleet(settings: Settings, names: Sequence[str] = ()) -> list[Profile]:
    """Return each client's profile. `names` are those that the data gives the clients."""
    if settings.fleet in (None, "uniform"):
        return [Profile()] * settings.clients
    if settings.fleet == "phones":
        return _draw_phones(settings.clients, settings.seed)
    return read_fleet_file(Path(settings.fleet), settings.clients, names)


def check_present(
    settings: Settings, fleet: Sequence[Profile], trainers: Sequence[int], least: int
) -> None:
    """Refuse a fleet in which fewer clients than a round needs can ever be there."""
    there = sum(fleet[each].availability > 0 for each in trainers)
    if there < min(least, len(trainers)):
        raise UsageError(
            f"fleet={settings.fleet} gives {there} of the clients that train an availability "
            f"above 0, and a round needs {least}."
        )


def _draw_phones(clients: int, seed: int) -> list[Profile]:
    normal = random_stream(seed, "fleet").standard_normal((clients, len(PHONES_SPREAD)))
    factors = np.exp(normal.clip(-PHONES_REACH, PHONES_REACH) * PHONES_SPREAD)
    # Rounded, since the last bits of `exp` depend on the host.
    drawn = (factors * Profile()[: len(PHONES_SPREAD)]).round(4).tolist()
    return [Profile(speed, up, down, PHONES_AVAILABILITY) for speed, up, down in drawn]
