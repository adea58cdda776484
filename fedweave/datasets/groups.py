"""Feature shift: hidden groups of clients, each of which sees its images in its own way."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from fedweave.datasets.images import ImageShape
from fedweave.errors import UsageError
from fedweave.settings.inputs import Scheme, Shift

TURNS = 4
GREY_TRANSFORMS = 2 * TURNS


class Transform(NamedTuple):
    turns: int = 0  # quarter turns
    inverted: bool = False
    colour_steps: int = 0  # how far the channels are rotated


def group_of(client: int, clients: int, scheme: Scheme) -> int:
    """Groups are runs of neighbours, so they show as blocks in a plot of the mixing weights."""
    ends = list(accumulate(scheme.group_sizes))
    return bisect_right(ends, client * ends[-1] // clients)


def transform_of(group: int, shift: Shift) -> Transform:
    match shift:
        case "turn_invert":
            inverted = (group + group // TURNS) % 2 == 1
            return Transform(group % TURNS, inverted, group // GREY_TRANSFORMS)
        case "turn":
            return Transform(turns=group)
        case "colour":
            return Transform(inverted=group % 2 == 1, colour_steps=group // 2)


def check_groups(scheme: Scheme, clients: int, shape: ImageShape) -> None:
    groups, channels = len(scheme.group_sizes), shape[2]
    if groups > clients:
        raise UsageError(f"partition.groups={scheme.groups} is more than the {clients} clients.")
    offered = {"turn_invert": GREY_TRANSFORMS * channels, "turn": TURNS, "colour": 2 * channels}
    if groups > (most := offered[scheme.shift]):
        raise UsageError(
            f"partition.groups={scheme.groups} is more than the {most} transforms that "
            f"partition.shift={scheme.shift} gives {'grey' if channels == 1 else 'colour'} images."
        )
    if len({group_of(client, clients, scheme) for client in range(clients)}) < groups:
        raise UsageError(
            f"partition.groups={scheme.groups} leaves a group without any of the {clients} clients."
        )
