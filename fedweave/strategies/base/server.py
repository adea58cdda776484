"""Defines `ServerHalf`, the base of every method's server side."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal, TypeVar

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from fedweave.core.settings.protection import PrivacySettings
from fedweave.core.settings.run import Transfer
from fedweave.core.settings.values import Participation
from fedweave.core.tensors import Bundle, Tensors, count_bytes, pick
from fedweave.errors import UsageError
from fedweave.federation import protocol
from fedweave.federation.exchanges.evaluation import Evaluation
from fedweave.federation.exchanges.training import Training
from fedweave.federation.registry import NO_NODE, ClientInfo
from fedweave.federation.requests import RunOptions
from fedweave.federation.state import RunState
from fedweave.federation.strategy import Upload as Upload
from fedweave.models.network import Layout

Item = TypeVar("Item")

BLOCK_BYTES = 2**28


@dataclass(kw_only=True, eq=False)
class ServerHalf(Strategy):
    """Decides what each client is sent, and how the uploads change `self.state`.

    The runtime samples the clients, checks their replies, puts them in client order and leaves
    out those that failed. Whatever a method remembers must be in `self.state`, which is what a
    checkpoint holds.
    """

    layout: Layout
    clients: int
    seed: int = 0
    participation: Participation = 1.0
    quorum: float = 0.0
    transfer: Transfer = "float32"
    privacy: PrivacySettings = field(default_factory=PrivacySettings)

    needs_alike: ClassVar[Literal["networks", "features"] | None] = "networks"
    """What must be the same at all clients, which decides if `client_models` is allowed."""

    personal: ClassVar[bool] = True
    """Whether clients predict with models of their own, and not all with the global one."""

    is_federated: ClassVar[bool] = True
    """Whether each client trains on its own data. If not, one a round trains on the data of all."""

    obstacle_to_privacy: ClassVar[str | None] = "its server does more than average the models"
    """Why the method refuses `privacy.unit=client`.

    None if all clients are sent one model, and `update` needs only the mean of the uploads.
    """

    broadcast_parts: ClassVar[tuple[str, ...]] = ()
    """The parts of the state that belong to no single client, and so may be sent to anyone."""

    exact_parts: ClassVar[tuple[str, ...]] = ()
    """The parts that compression must not round, though they have a model's names and shapes."""

    planned_rounds: ClassVar[int | None] = None
    """The rounds that the method takes if no client fails, where that is not for the run to say."""

    def __post_init__(self) -> None:
        self.least_cohort = 1  # the fewest clients that can form a sum; masks raise it
        self.server_round = 0
        self.initial: Tensors = {}
        self.members: list[ClientInfo] = []
        self.state: Bundle = {}

    # What a method defines

    @abstractmethod
    def initial_state(self) -> Bundle:
        """Return the state before round 1, from `self.initial` and `self.members`."""

    def send(self, client: int) -> Bundle:
        """Return what `client` trains from. Define this, `send_to_each` or `broadcast_parts`."""
        if type(self).send_to_each is not ServerHalf.send_to_each:
            return self.send_to_each([client])[0]
        if not self.broadcast_parts:
            raise NotImplementedError(f"{type(self).__name__} must define send or send_to_each.")
        return self.broadcast()

    @abstractmethod
    def update(self, uploads: Sequence[Upload]) -> None:
        """Take the round's uploads, at least one and in client order, into `self.state`."""

    # What it may change

    def check(self, initial: Tensors) -> None:
        """Refuse a new run, before any training, if the method does not suit the model."""

    def shared(self) -> tuple[str, ...]:
        """Return the names of the model's tensors that travel."""
        return self.layout.names

    def upload_form(self) -> Bundle:
        """Return the schema of an upload: tensors with the names, shapes and types it must have."""
        return {"model": pick(self.initial, self.shared())}

    def upload_form_of(self, client: int) -> Bundle:
        """Return the schema of one client's upload, which is no larger than `upload_form()`."""
        return self.upload_form()

    def statistics_form(self) -> Bundle:
        """Return the schema of the statistics that a client reports in the handshake."""
        return {}

    def send_to_each(self, clients: Sequence[int]) -> list[Bundle]:
        """Return a bundle for each client. Override this where several at once are cheaper."""
        return [self.send(client) for client in clients]

    def send_for_scoring(self, client: int) -> Bundle:
        """Return what `client` builds its predictor from. This must not change any state."""
        return self.send(client)

    def global_model(self) -> Tensors | None:
        """Return the weights to save as the global model, if the method has one."""
        return None

    def send_to_newcomer(self) -> Bundle:
        """Return what a client gets that never took part. It holds no other client's own."""
        if self.broadcast_parts:
            return self.broadcast()
        model = self.global_model()
        return {} if model is None else {"model": model}

    def mixing(self) -> Tensor | None:
        """Return how much of each client's model (a column) goes into each client's (a row)."""
        return None

    def wanted(self, clients: Sequence[int]) -> list[int]:
        """Return the clients to ask to train, given those that were drawn."""
        return list(clients)

    def least_survivors(self, cohort: int) -> int:
        """Count the uploads, of a cohort of this size, without which the exchange is of no use."""
        return 0

    def release_share(self) -> float:
        """Return the next exchange's share of a record's budget, if the clients noise their sums.

        The shares of one client's exchanges add up to at most 1. It is 0 for any other method.
        """
        return 0.0

    def abandon(self) -> None:
        """Note that the follow-up got too few uploads, so that the round ends without them."""

    def follow_up(self) -> list[int]:
        """Return the clients to ask once more in this round, after `update` and before scoring.

        `send`, the clients' `train` and `update` then run again. The clients must keep no state.
        """
        return []

    def forget(self, client: int) -> None:
        """Prepare `self.state` for the loss of a client that is revoked or withdrawn.

        The runtime then resets its rows, and the tensors of the initial state that are named
        after it. Remove here whatever else is that client's alone.
        """

    def welcome(self, clients: Sequence[int]) -> None:
        """Give clients that are new to an inherited state a better start than the initial one."""

    def is_complete(self) -> bool:
        """Say whether further rounds could change nothing, so that the run ends here."""
        return False

    def figures(self) -> Mapping[str, float | list[int]]:
        """Return further metrics to log after a round."""
        return {}

    # What it may use

    def broadcast(self) -> Bundle:
        """Return the `broadcast_parts` of the state."""
        return {part: self.state[part] for part in self.broadcast_parts}

    def sizes(self) -> Tensor:
        """Count each client's training examples. Where records are private, all count as one."""
        sizes = torch.tensor([member.train for member in self.members])
        return sizes.clamp(max=1) if self.privacy.per_record else sizes

    def may_train(self) -> Tensor:
        """Mark the clients that have training examples, or have yet to join and say."""
        may_join = torch.tensor([m.node == NO_NODE and not m.is_revoked for m in self.members])
        return may_join | torch.tensor([member.train > 0 for member in self.members])

    def in_blocks(self, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        """Split clients or uploads into blocks whose models take little memory."""
        size = max(1, BLOCK_BYTES // max(1, count_bytes(self.upload_form())))
        return (items[start : start + size] for start in range(0, len(items), size))

    # For the runtime

    @property
    def needs_only_sums(self) -> bool:
        """Say whether the method is given only totals, as a `SummingServer` is."""
        return False

    def begin(self, initial: Tensors, members: list[ClientInfo]) -> None:
        self.server_round = 0
        self.initial, self.members = pick(initial, self.layout.names), members
        self.state = self.initial_state()

    # Flower's interface, for its own `start()`. fedweave's ServerApp has a loop of its own.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if not self.members or server_round <= self.server_round:  # a new call of start()
            if self.privacy.epsilon or self.privacy.per_record:
                raise UsageError(
                    "privacy.epsilon and privacy.unit=record need fedweave's own ServerApp, "
                    "which keeps the account."
                )
            validate_strategy(self, initial := protocol.from_record(arrays))
            options = RunOptions(
                seed=self.seed, transfer=self.transfer, exact_parts=self.exact_parts
            )
            self._run_state = RunState(self, options)
            self._run_state.extra_config = dict(config)
            self._run_state.registry.register_all(grid, self._run_state.handshake)
            self._run_state.begin(initial)
        self._run_state.extra_config = dict(config)
        self._training = Training(self._run_state, self._run_state.select(server_round))
        return list(self._training.requests())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord]:
        metrics = self._training.aggregate(self._training.collect(replies))
        model = self.global_model()
        return (None if model is None else protocol.to_record(model)), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._run_state.extra_config = dict(config)
        self._evaluation = Evaluation(self._run_state, server_round)
        return list(self._evaluation.requests())

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        return self._evaluation.collect(replies)

    def summary(self) -> None:
        shown = (each.name for each in fields(self) if each.name != "layout")
        logging.getLogger("flwr").info(", ".join(f"{key}={getattr(self, key)}" for key in shown))


def validate_strategy(
    half: ServerHalf, initial: Tensors, advice: str = "Use a network without them", name: str = ""
) -> None:
    """Refuse a method that does not suit the model or the privacy settings.

    `advice` says how to do without statistics such as BatchNorm's. `name` is the one that the user
    chose the strategy by, if any.
    """
    half.check(initial)
    if not (privacy := half.privacy).is_on:
        return
    obstacle = half.obstacle_to_privacy
    if type(half).upload_form_of is not ServerHalf.upload_form_of:
        obstacle = "its uploads differ in shape"
    if privacy.per_client and obstacle:
        subject = f"strategy={name}" if name else type(half).__name__
        raise UsageError(
            f"{subject} cannot have {privacy.key}: {obstacle}. "
            "privacy.unit=client needs an averaging strategy, such as fedavg or fedper."
        )
    # Under DP-SGD, even those that stay on a client would mix its examples.
    noised = half.shared() if privacy.per_client else half.layout.names
    if buffers := set(noised) - set(half.layout.parameters):
        other = ", or strategy=fedbn, which keeps them on the clients" if privacy.per_client else ""
        raise UsageError(
            f"{privacy.key} cannot cover statistics such as {min(buffers)}. {advice}{other}."
        )
