"""Defines `SummingServer`, the base of the methods that need only the sum of the uploads."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from fedweave.core.tensors import Bundle, Tensors, pick
from fedweave.errors import RunError
from fedweave.federation.quantizer import UNBOUNDED, Weighting
from fedweave.federation.registry import ClientInfo, sum_statistics
from fedweave.federation.strategy import WhenStale
from fedweave.federation.summation import (
    Contribution,
    OutOfRangeError,
    Quantizer,
    Summation,
    narrow_tensors,
    quantizer_for,
)
from fedweave.federation.summation import Total as Total
from fedweave.strategies.base.server import ServerHalf, Upload


@dataclass(kw_only=True, eq=False)
class SummingServer(ServerHalf):
    """Sends all clients the same, and is given only the total of their uploads.

    Its uploads can therefore be masked, and none is held in memory. For example, FedAvg is

        def apply(self, total):
            self.state["model"] = total.mean("model")
    """

    weighting: ClassVar[Mapping[str, Weighting]] = {}
    """How each part of an upload is weighted. One that is left out is weighted by examples."""

    when_stale: ClassVar[Mapping[str, WhenStale]] = {}
    """How each part of an upload counts under `pacing=buffered`, where the default is not right.

    A part that the client was also sent is "trained", and one without weights counts "as_is".
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.overlap = 1.0  # the rounds that a client's training spans on average

    @abstractmethod
    def apply(self, total: Total) -> None:
        """Take the sum of the round's uploads, of which there is at least one, into the state."""

    def apply_statistics(self, total: Total) -> None:
        """Take the handshake's statistics, summed by examples, into the first state."""

    def momentum_for(self, momentum: float) -> float:
        """Return the server momentum to use, so that there is this much in all.

        Under `pacing=buffered`, stale updates act as a momentum of 1 − 1 / overlap.
        """
        return max(0.0, momentum - (1 - 1 / self.overlap))

    @property
    def needs_only_sums(self) -> bool:
        """Say so, unless a subclass has changed something that may need single clients."""

        def owner(method: str) -> type:
            return next(each for each in type(self).__mro__ if method in vars(each))

        if "update" in vars(self) or owner("update") is not SummingServer:
            return False
        if owner("upload_form_of") is not ServerHalf:
            return False
        if self.statistics_form() and not all(
            issubclass(owner("apply_statistics"), owner(method))
            for method in ("statistics_form", "initial_state")
        ):
            return False
        # A `send` that was written without a thought of sums may tell the clients apart.
        sends = "send", "send_to_each", "send_for_scoring"
        return all(issubclass(owner("apply"), owner(each)) for each in sends)

    def update(self, uploads: Sequence[Upload]) -> None:
        """Sum the uploads and apply the total, for a subclass that looks at them first."""
        self.apply(sum_uploads(uploads, self.state, self.layout.parameters, self.weighting))

    def begin(self, initial: Tensors, members: list[ClientInfo]) -> None:
        super().begin(initial, members)
        if schema := self.statistics_form():
            self.apply_statistics(sum_statistics(members, schema))


def sum_uploads(
    uploads: Sequence[Upload],
    state: Bundle,
    parameters: Collection[str],
    weighting: Mapping[str, Weighting] = {},
) -> Total:
    """Sum the parts that all uploads have, as the runtime would for a server with this state."""
    parts = sorted(set(uploads[0].returned).intersection(*(up.returned for up in uploads)))
    schema = {part: uploads[0].returned[part] for part in parts}
    # A subclass may have set weights of its own. A power of two keeps their ratios exact.
    most = max(upload.examples for upload in uploads)
    unit = 2.0 ** math.floor(math.log2(most)) if 0 < most < 1 else 1
    weights = [upload.examples / unit for upload in uploads]

    def summed_by(quantizer: Quantizer) -> Total:
        summation = Summation(quantizer, schema)
        for upload, weight in zip(uploads, weights, strict=True):
            tensors = {part: pick(upload.returned[part], schema[part]) for part in parts}
            loss = upload.loss if math.isfinite(upload.loss) else 0.0
            summation.add(upload.client, Contribution(tensors, weight, loss))
        return summation.finish()

    with suppress(OutOfRangeError):
        narrow = narrow_tensors(schema, state, parameters)
        return summed_by(quantizer_for(weights, narrow, weighting, UNBOUNDED.limit))
    try:  # the runtime has accepted these uploads, so none is left out for its size
        return summed_by(quantizer_for(weights, weighting=weighting))
    except OutOfRangeError as error:
        raise RunError(f"The strategy cannot sum an upload: {error}") from error
