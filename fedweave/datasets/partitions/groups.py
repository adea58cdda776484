"""Puts clients in hidden groups, each of which sees its images in its own way (feature shift)."""

from bisect import bisect_right
from itertools import accumulate
from typing import Literal, NamedTuple

from fedweave.core.settings.inputs import Scheme
from fedweave.datasets.inputs import Shape
from fedweave.errors import UsageError

TURNS = 4
GREY_TRANSFORMS = 2 * TURNS


class Transform(NamedTuple):
    turns: int = 0  # quarter turns
    inverted: bool = False
    colour_steps: int = 0  # how far the channels are rotated
    degrees: float | None = None  # of an anticlockwise turn inside a disc, with black outside it


def group_of(client: int, clients: int, scheme: Scheme) -> int:
    """Return a client's group. Neighbours share one, so groups show as blocks in a plot."""
    ends = list(accumulate(scheme.group_sizes))
    return bisect_right(ends, client * ends[-1] // clients)


def transforms_of(scheme: Scheme, clients: int) -> list[Transform]:
    """Return how each client sees its images."""
    groups = [group_of(client, clients, scheme) for client in range(clients)]
    if scheme.shift != "graded":
        return [transform_of(group, scheme.shift) for group in groups]
    steps = groups if groups[-1] else range(clients)  # without groups, each has its own angle
    return [Transform(degrees=360 * step / (steps[-1] + 1)) for step in steps]


def transform_of(group: int, shift: Literal["turn_invert", "turn", "colour"]) -> Transform:
    match shift:
        case "turn_invert":
            inverted = (group + group // TURNS) % 2 == 1
            return Transform(group % TURNS, inverted, group // GREY_TRANSFORMS)
        case "turn":
            return Transform(turns=group)
        case "colour":
            return Transform(inverted=group % 2 == 1, colour_steps=group // 2)


def check_groups(scheme: Scheme, clients: int, shape: Shape) -> None:
    if (groups := len(scheme.group_sizes)) == 1:
        return
    channels = shape[2]
    if groups > clients:
        raise UsageError(f"partition.groups={scheme.groups} is more than the {clients} clients.")
    offered = {"turn_invert": GREY_TRANSFORMS * channels, "turn": TURNS, "colour": 2 * channels}
    if groups > (most := offered.get(scheme.shift, clients)):
        raise UsageError(
            f"partition.groups={scheme.groups} is more than the {most} transforms that "
            f"partition.shift={scheme.shift} gives {'grey' if channels == 1 else 'colour'} images."
        )
    if len({group_of(client, clients, scheme) for client in range(clients)}) < groups:
        raise UsageError(
            f"partition.groups={scheme.groups} leaves a group without any of the {clients} clients."
        )
