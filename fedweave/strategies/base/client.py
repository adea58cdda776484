"""The base of every client half, and how a client answers the server half's messages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, cast

from flwr.app import ConfigRecord, Message

from fedweave.datasets.examples import ClientData
from fedweave.strategies.base import wire
from fedweave.tensors import Bundle, Tensors
from fedweave.training.learner import Learner

TRAINED = "after-training"  # a part of the state that no half sees, for `eval.after_training`


@dataclass(frozen=True, kw_only=True)
class ClientHalf(ABC):
    """Holds hyper-parameters only. Each call finds the learner at the initial weights, and
    `state` as the last accepted `train` returned it: empty before the first."""

    private: ClassVar[tuple[str, ...]] = ()
    """The parts of the state that never enter a message."""

    @abstractmethod
    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        """The upload and the new state."""

    @abstractmethod
    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        """The weights that this client predicts with. Those left out are the initial ones."""

    def describe(self, learner: Learner) -> Bundle:
        """Statistics for the opening query."""
        return {}


def respond(
    request: Message,
    half: ClientHalf,
    learner: Learner,
    data: ClientData,
    client: int,
    state: Bundle,
) -> tuple[Message, Bundle]:
    """The reply to a query, train or evaluate message, and the client's state after it."""
    kind = request.metadata.message_type
    keeps_trained = wire.AFTER_TRAINING in request.content["config"]
    if kind == wire.SCORE:
        weights = predicting_weights(request, half, learner, data, client, state)
        counts = _count_correct(learner, weights, "")
        if keeps_trained:
            counts |= _count_correct(learner, state.get(TRAINED, {}), "trained-")
        counts |= {"test-examples": len(data.test), "validation-examples": len(data.validation)}
        return wire.reply_to(request, {}, counts), state
    received, state = _begin(kind, request, learner, data, client, state)
    if kind == wire.DESCRIBE:
        counts = {
            "client-id": client,
            "train-examples": len(data.train),
            "validation-examples": len(data.validation),
            "test-examples": len(data.test),
        }
        reply = wire.reply_to(request, half.describe(learner), counts)
        reply.content["about"] = ConfigRecord({"device": learner.device.type})
        return reply, state
    upload, state = half.train(learner, received, state)
    if keeps_trained:
        state = state | {TRAINED: learner.weights()}
    counts = {
        "num-examples": len(data.train),
        "train-loss": float(learner.mean_loss),
        "kept-state": int(bool(state)),
    }
    return wire.reply_to(request, upload, counts), state


def predicting_weights(
    request: Message,
    half: ClientHalf,
    learner: Learner,
    data: ClientData,
    client: int,
    state: Bundle,
) -> Tensors:
    # Scoring and saving share their random streams, so the saved model is the one scored.
    return half.model(learner, *_begin(wire.SCORE, request, learner, data, client, state))


def _count_correct(learner: Learner, weights: Tensors, prefix: str) -> dict[str, int | float]:
    learner.load(learner.initial | weights)
    splits = {"test": learner.data.test, "validation": learner.data.validation}
    return {f"{prefix}{name}-correct": int(learner.count_correct(splits[name])) for name in splits}


def _begin(
    task: str, request: Message, learner: Learner, data: ClientData, client: int, state: Bundle
) -> tuple[Bundle, Bundle]:
    """Start the learner's turn, and put what was received and the state on its device."""
    config = request.content["config"]
    learner.begin(data, client, cast(int, config[wire.SEED]), cast(int, config[wire.ROUND]), task)

    def on_device(bundle: Bundle) -> Bundle:
        return {part: learner.to_device(tensors) for part, tensors in bundle.items()}

    own = {part: tensors for part, tensors in state.items() if part != TRAINED}
    return on_device(wire.read_bundle(request, config.get(wire.TRANSFER))), on_device(own)
