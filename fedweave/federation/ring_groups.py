"""Decides which tensors of a masked upload go into a small ring, and what they are changes to.

Without masks each client decides that from its own upload. Here all must agree, so the server
goes by the schema, and corrects itself by the first sum.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fedweave.core.tensors import Bundle, Tensors
from fedweave.federation.codecs.base import SMALL, Shapes, flat, root_mean_square, weights_in
from fedweave.federation.quantizer import Weighting
from fedweave.federation.ring import Group

NEARER = 2  # the factor by which another base must be nearer to replace the usual one


def groups_of(
    schema: Bundle, sent: Bundle, shapes: Shapes, weighting: Mapping[str, Weighting]
) -> Iterator[Group]:
    """Group the tensors that a codec may round. Each is a change to the part of its own name."""
    for part, tensors in sorted(schema.items()):
        if weighting.get(part) == "counts":
            continue
        names = sorted(weights_in(tensors | sent.get(part, {}), shapes).keys() & tensors.keys())
        small = tuple(name for name in names if tensors[name].numel() <= SMALL)
        is_weighted, base = weighting.get(part) != "none", part if part in sent else None
        for each in filter(None, [*((name,) for name in names if name not in small), small]):
            yield Group(part=part, names=each, base=base, is_weighted=is_weighted)


def with_known_bases(groups: Sequence[Group], sent: Bundle, known: Collection[str]) -> list[Group]:
    """Give each part the base under which one of its groups is among the `known` keys."""
    rebased = (group.on(base) for group in groups for base in (None, *sent))
    bases = {group.part: group.base for group in rebased if group.key in known}
    return [group.on(bases.get(group.part, group.base)) for group in groups]


def starts_of(group: Group, sent: Bundle) -> list[Tensor]:
    return [group.start_of(name, sent) for name in group.names]


def nearest_base(mean: Tensors, usual: str | None, sent: Bundle) -> str | None:
    """Name the sent part that a mean upload is a change to. None if it is a change already."""

    def distance(base: str | None) -> float:
        start = sent[base] if base else {}
        if any(name in start and start[name].shape != each.shape for name, each in mean.items()):
            return math.inf
        return spread_of(each - start.get(name, 0) for name, each in mean.items())

    distances = {base: distance(base) for base in (None, *sorted(sent))}
    nearest = min(distances, key=distances.__getitem__)
    return nearest if NEARER * distances[nearest] < distances[usual] else usual


def spread_of(tensors: Iterable[Tensor]) -> float:
    """Return the root mean square of all the tensors' values."""
    sizes = [(root_mean_square(flat(t.to(torch.float32))), t.numel()) for t in tensors]
    squares, count = sum(rms**2 * n for rms, n in sizes), sum(n for _, n in sizes)
    return math.sqrt(squares / max(1, count))
