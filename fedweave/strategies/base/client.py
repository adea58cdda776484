"""The base of every client half, and how a client answers the server half's messages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from flwr.app import ConfigRecord, Message

from fedweave.datasets.examples import ClientData
from fedweave.federation import protocol
from fedweave.federation.protocol import read_setting
from fedweave.tensors import Bundle, Tensors
from fedweave.training.learner import Learner
from fedweave.training.streams import wait_for_stream
from fedweave.transfers import HOST, move_bundles

TRAINED = "after-training"  # a part of the state that no half sees, for `eval.after_training`
METRICS = "metrics"  # no part of an upload, since a reply has a record of that name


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
        """Statistics for the handshake."""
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
    keeps_trained = protocol.AFTER_TRAINING in request.content["config"]
    if kind == protocol.EVALUATE:
        weights = predicting_weights(request, half, learner, data, client, state)
        correct = _count_correct(learner, weights, "")
        if keeps_trained:
            trained = learner.to_device(state.get(TRAINED, {}))
            correct |= _count_correct(learner, trained, "trained-")
        downloaded = to_host({"correct": correct})["correct"]
        counts: dict[str, int | float] = {name: int(count) for name, count in downloaded.items()}
        counts |= {"test-examples": len(data.test), "validation-examples": len(data.validation)}
        return protocol.reply_to(request, {}, counts), state
    received, state = _begin(kind, request, learner, data, client, state)
    if kind == protocol.HANDSHAKE:
        counts = {
            "client-id": client,
            "train-examples": len(data.train),
            "validation-examples": len(data.validation),
            "test-examples": len(data.test),
        }
        reply = protocol.reply_to(request, to_host(half.describe(learner)), counts)
        reply.content["about"] = ConfigRecord(
            {"device": learner.device.type, "hardware": learner.hardware()}
        )
        return reply, state
    upload, state = half.train(learner, received, state)
    if keeps_trained:
        state = state | {TRAINED: learner.weights()}
    upload = to_host(upload | {METRICS: {"loss": torch.as_tensor(learner.mean_loss)}})
    counts = {
        "num-examples": len(data.train),
        "train-loss": float(upload.pop(METRICS)["loss"]),
        "kept-state": int(bool(state)),
    }
    return protocol.reply_to(request, upload, counts), state


def predicting_weights(
    request: Message,
    half: ClientHalf,
    learner: Learner,
    data: ClientData,
    client: int,
    state: Bundle,
) -> Tensors:
    # Scoring and saving share their random streams, so the saved model is the one scored.
    return half.model(learner, *_begin(protocol.EVALUATE, request, learner, data, client, state))


def to_host(bundle: Bundle) -> Bundle:
    wait_for_stream()
    return move_bundles([bundle], HOST)[0]


def _count_correct(learner: Learner, weights: Tensors, prefix: str) -> Tensors:
    learner.load(learner.initial | weights)
    splits = {"test": learner.data.test, "validation": learner.data.validation}
    return {f"{prefix}{name}-correct": learner.count_correct(splits[name]) for name in splits}


def _begin(
    task: str, request: Message, learner: Learner, data: ClientData, client: int, state: Bundle
) -> tuple[Bundle, Bundle]:
    """Reset the learner for this task, and put what was received and the state on its device."""
    config = request.content["config"]
    seed, server_round = (read_setting(request, key) for key in (protocol.SEED, protocol.ROUND))
    learner.begin(data, client, seed, server_round, task)
    received = protocol.read_bundle(request, config.get(protocol.TRANSFER))
    own = {part: tensors for part, tensors in state.items() if part != TRAINED}
    received, own = move_bundles([received, own], learner.device)
    return received, own
