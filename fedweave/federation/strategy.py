"""Defines what the runtime needs of a strategy, and hands to one. `ServerHalf` documents it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from fedweave.core.settings.protection import PrivacySettings
from fedweave.core.settings.run import Transfer
from fedweave.core.settings.values import Participation
from fedweave.core.tensors import Bundle, Parts, Tensors
from fedweave.federation.quantizer import Weighting
from fedweave.federation.registry import ClientInfo
from fedweave.federation.summation import Total
from fedweave.models.network import Layout

WhenStale = Literal["trained", "change", "as_is"]
"""What a part of an upload is: a trained copy of what was sent, a change, or neither."""


@dataclass(frozen=True)
class Upload:
    """Holds one client's accepted answer to a training request."""

    client: int
    examples: int
    loss: float
    sent: Parts
    returned: Parts


class Strategy(Protocol):
    personal: ClassVar[bool]
    is_federated: ClassVar[bool]
    planned_rounds: ClassVar[int | None]
    exact_parts: ClassVar[tuple[str, ...]]
    layout: Layout
    clients: int
    seed: int
    participation: Participation
    quorum: float
    transfer: Transfer
    privacy: PrivacySettings
    server_round: int
    initial: Tensors
    members: list[ClientInfo]
    state: Bundle
    least_cohort: int

    @property
    def needs_only_sums(self) -> bool: ...
    def begin(self, initial: Tensors, members: list[ClientInfo]) -> None: ...
    def shared(self) -> tuple[str, ...]: ...
    def statistics_form(self) -> Bundle: ...
    def upload_form(self) -> Bundle: ...
    def upload_form_of(self, client: int) -> Bundle: ...
    def in_blocks(self, items: Sequence[int]) -> Iterator[Sequence[int]]: ...
    def wanted(self, clients: Sequence[int]) -> list[int]: ...
    def least_survivors(self, cohort: int) -> int: ...
    def release_share(self) -> float: ...
    def abandon(self) -> None: ...
    def send_to_each(self, clients: Sequence[int]) -> list[Bundle]: ...
    def send_for_scoring(self, client: int) -> Bundle: ...
    def send_to_newcomer(self) -> Bundle: ...
    def global_model(self) -> Tensors | None: ...
    def update(self, uploads: Sequence[Upload]) -> None: ...
    def figures(self) -> Mapping[str, float | list[int]]: ...


class SummingStrategy(Strategy, Protocol):
    """Adds what a strategy has if it `needs_only_sums`. `SummingServer` documents it."""

    weighting: ClassVar[Mapping[str, Weighting]]
    when_stale: ClassVar[Mapping[str, WhenStale]]
    overlap: float

    def apply(self, total: Total) -> None: ...
    def apply_statistics(self, total: Total) -> None: ...
