"""Defines all that a server can ask of a node.

A request travels as JSON in the message's ConfigRecord "config". The tensors that go with it are
one ArrayRecord for each part of their bundle.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from annotated_types import Ge, Lt
from flwr.app import ConfigRecord, ConfigRecordValues, Message, RecordDict
from pydantic import StringConstraints, ValidationError

from fedweave.core.settings.inputs import DatasetSettings, ModelSettings
from fedweave.core.settings.protection import PrivacySettings
from fedweave.core.settings.run import (
    FLOAT_TRANSFERS,
    Coarseness,
    Recipe,
    StrategySettings,
    Transfer,
)
from fedweave.core.settings.values import BelowOne, Positive, Section, explain
from fedweave.datasets.encoding.agreement import MOST_QUESTIONS
from fedweave.datasets.encoding.encoding import Encoding
from fedweave.datasets.encoding.questions import Question, Schema
from fedweave.errors import RefusalError
from fedweave.federation import protocol
from fedweave.federation.version import KEY_PREFIX, Release, sender_mismatch

REQUEST_KEY = f"{KEY_PREFIX}request"
RELEASE = Release.here().as_dict(KEY_PREFIX)

RunName = Annotated[str, StringConstraints(pattern=r"^[0-9][0-9a-z-]{0,63}$")]  # of its folder


class Request(Section):
    kind: ClassVar[str]  # Flower's message type

    def to_content(self, extra: Mapping[str, ConfigRecordValues] = {}) -> RecordDict:
        """Encode the request. `extra` holds further keys for its config."""
        config = ConfigRecord({**extra, **RELEASE, REQUEST_KEY: self.model_dump_json()})
        return RecordDict({"config": config})

    @classmethod
    def read(cls, message: Message) -> Self:
        if mismatch := sender_mismatch(message):
            raise RefusalError(mismatch)
        try:
            return cls.model_validate_json(str(message.content["config"].get(REQUEST_KEY)))
        except ValidationError as error:
            raise RefusalError(f"it cannot read the request: {explain(error)}") from error


# Requests to a client


class RunOptions(Section):
    """Holds what is the same in all of a run's requests."""

    seed: int
    transfer: Transfer = "float32"
    coarseness: Coarseness = 1.0
    exact_parts: tuple[str, ...] = ()  # of an upload, which no codec may round
    privacy: PrivacySettings = PrivacySettings()
    is_masked: bool = False  # all that can be summed is asked for under masks
    after_training: bool = False  # a client also keeps and scores the model that it last trained
    per_class: bool = False  # a client also sends its sums for each class and confidence
    frozen: str | None = None  # the digest of the frozen weights
    own_start: bool = False  # a client starts from its own model of the run that `init` names
    init_round: Literal["last"] | None = "last"  # of that run; None is the one that it serves
    init_classes: tuple[str, ...] = ()  # of that run, if a state must grow from those
    simulation: str = ""  # the settings as JSON, by which a simulated client finds its data

    @property
    def is_compressed(self) -> bool:
        return self.transfer not in FLOAT_TRANSFERS


class StateVersions(NamedTuple):
    """Names a client's states, each by the round that produced it. 0 stands for none."""

    current: int = 0  # the one to start from
    committed: int = 0  # the one that a resume would go back to
    inherited: int = 0  # in the run that `init` names, for a client without a current one
    best: tuple[int, ...] = ()  # of the rounds that may be the selected one


class BestRounds(NamedTuple):
    """Names the rounds whose models must be kept. 0 stands for none."""

    selected: int = 0  # the best so far by validation
    fallback: int = 0  # the best that a resume or a longer run would go back to


class ClientRequest(Request):
    run: RunOptions
    server_round: int

    def to_content(self, extra: Mapping[str, ConfigRecordValues] = {}) -> RecordDict:
        # Flower's own strategies put the round there, and other apps' clients look for it.
        return super().to_content({**extra, "server-round": self.server_round})


class Handshake(ClientRequest):
    """Asks a node which client it is, and how much data it has."""

    kind = protocol.HANDSHAKE
    server_round: int = 0


class RoundRequest(ClientRequest):
    state: StateVersions = StateVersions()
    device: str | None = None  # the kind that the client named in its handshake, and must keep
    held: tuple[str, ...] = ()  # the digests of the models that later changes may build on


class Train(RoundRequest):
    """Asks a client to train on what it is sent, and to upload the result."""

    kind = protocol.TRAIN
    attempt: int = 1
    is_summed: bool = False  # the upload goes into a sum, in which its rounding averages out
    noise: Positive | None = None  # the multiplier of the noise that the client adds


class PredictorRequest(RoundRequest):
    as_newcomer: bool = False  # it is sent what a client gets that never took part


class Evaluate(PredictorRequest):
    """Asks a client to score its predictor on its validation and test data."""

    kind = protocol.EVALUATE
    global_part: str | None = None  # a part of the bundle to score beside the client's own model
    best_rounds: BestRounds | None = None  # if given, it keeps the scored model and these rounds'
    own_scores: bool = True  # whether a client may tell its own, beside a masked sum


class SaveModel(PredictorRequest):
    """Asks a client to write the model that it is scored with, and its best one."""

    kind = protocol.SAVE_MODEL
    best_rounds: BestRounds


class Conclude(RoundRequest):
    """Tells a device that the run has ended, so that it decides which model to serve."""

    kind = "query.conclude"


class Agree(ClientRequest):
    """Asks a device about its training rows, so that the run can scale and encode them."""

    kind = "query.agree"
    server_round: int = 0
    step: Annotated[int, Ge(0), Lt(MOST_QUESTIONS)]  # each has a masked sum of its own
    of: Schema
    question: Question


class MaskStep(ClientRequest):
    """Asks a client for a step of a masked sum, other than the upload. See `mask_messages`."""

    kind = protocol.MASK_STEP


CLIENT_REQUESTS: dict[str, type[ClientRequest]] = {
    each.kind: each for each in (Handshake, Train, Evaluate, SaveModel, Conclude, Agree, MaskStep)
}


def read_client_request(message: Message) -> ClientRequest:
    if (kind := message.metadata.message_type) not in CLIENT_REQUESTS:
        raise RefusalError(f"it does not know requests of the type {kind!r}")
    return CLIENT_REQUESTS[kind].read(message)


# Requests to a node


class Identify(Request):
    """Asks a node which release it has, and whether it is a device or part of a simulation."""

    kind = protocol.IDENTIFY


class Assignment(Section):
    """Holds all that a device is told of a run. No path in it is ever opened."""

    run: RunName
    init: RunName | None
    strategy: StrategySettings
    model: ModelSettings
    start: str | None  # the digest of the starting weights' manifest, unless the seed draws them
    dataset: DatasetSettings  # for the classes and the shape
    encoding: Encoding | None = None
    train: Recipe
    validation: BelowOne
    seed: int
    secure: bool = False  # whether the uploads are masked
    privacy: PrivacySettings = PrivacySettings()


class ListClasses(Request):
    """Asks a device for the names of its classes, and tells it what its policy may refuse."""

    kind = protocol.LIST_CLASSES
    dataset: DatasetSettings
    strategy: StrategySettings | None = None
    secure: bool = False
    privacy: PrivacySettings = PrivacySettings()


class Batch(Request):
    """Carries several client requests to a device in one message."""

    kind = protocol.BATCH
    assignment: Assignment
    kinds: list[str]  # of the requests, in order
