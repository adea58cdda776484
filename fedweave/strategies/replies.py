"""How a client half answers each of the server half's messages."""

from collections.abc import Callable

import torch
from flwr.app import ConfigRecord, Message

from fedweave.datasets.examples import ClientData
from fedweave.federation import protocol
from fedweave.federation.protocol import read_setting
from fedweave.strategies.base.client import ClientHalf
from fedweave.tensors import Bundle, Tensors
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor
from fedweave.training.streams import wait_for_stream
from fedweave.transfers import HOST, move_bundles

TRAINED = "after-training"  # a part of the state that no half sees, for `eval.after_training`
METRICS = "metrics"  # no part of an upload, since a reply has a record of that name


def respond(
    request: Message,
    half: ClientHalf,
    learner: Learner,
    data: ClientData,
    client: int,
    state: Bundle,
    on_predictor: Callable[[Predictor], None] = lambda _: None,
) -> tuple[Message, Bundle]:
    """The reply to a query, train or evaluate message, and the client's state after it.

    `on_predictor` is shown what an evaluation scores.
    """
    received, own = prepare(request, learner, data, client, state)
    match request.metadata.message_type:
        case protocol.HANDSHAKE:
            return _introduce(request, half, learner), own
        case protocol.EVALUATE:
            predictor = half.build_predictor(learner, received, own)
            on_predictor(predictor)
            return _evaluate(request, predictor, learner, state.get(TRAINED, {})), state
        case _:
            return _train(request, learner, *half.train(learner, received, own))


def prepare(
    request: Message, learner: Learner, data: ClientData, client: int, state: Bundle
) -> list[Bundle]:
    """Reset the learner, and put what was received and the state on its device."""
    task = request.metadata.message_type
    if task == protocol.SAVE_MODEL:  # on the same random streams, the saved model is the one scored
        task = protocol.EVALUATE
    seed, server_round = (read_setting(request, key) for key in (protocol.SEED, protocol.ROUND))
    learner.begin(data, client, seed, server_round, task)
    received = protocol.read_bundle(request, request.content["config"].get(protocol.TRANSFER))
    own = {part: tensors for part, tensors in state.items() if part != TRAINED}
    return move_bundles([received, own], learner.device)


def to_host(bundle: Bundle) -> Bundle:
    wait_for_stream()
    return move_bundles([bundle], HOST)[0]


def _introduce(request: Message, half: ClientHalf, learner: Learner) -> Message:
    metrics = {"client-id": learner.client, "train-examples": len(learner.data.train)}
    statistics = to_host(half.describe(learner))
    reply = protocol.reply_to(request, statistics, metrics | _held_out_sizes(learner.data))
    about = ConfigRecord({"device": learner.device.type, "hardware": learner.hardware()})
    reply.content["about"] = about
    return reply


def _train(
    request: Message, learner: Learner, upload: Bundle, state: Bundle
) -> tuple[Message, Bundle]:
    if protocol.AFTER_TRAINING in request.content["config"]:
        state = state | {TRAINED: learner.weights()}
    upload = to_host(upload | {METRICS: {"loss": torch.as_tensor(learner.mean_loss)}})
    metrics = {
        "num-examples": len(learner.data.train),
        "train-loss": float(upload.pop(METRICS)["loss"]),
        "kept-state": int(bool(state)),
    }
    return protocol.reply_to(request, upload, metrics), state


def _evaluate(
    request: Message, predictor: Predictor, learner: Learner, trained: Tensors
) -> Message:
    correct = _count_correct(learner, predictor, "")
    if protocol.AFTER_TRAINING in request.content["config"]:
        correct |= _count_correct(learner, Predictor(learner.to_device(trained)), "trained-")
    counts = {name: int(count) for name, count in to_host({METRICS: correct})[METRICS].items()}
    return protocol.reply_to(request, {}, counts | _held_out_sizes(learner.data))


def _count_correct(learner: Learner, predictor: Predictor, prefix: str) -> Tensors:
    learner.load(learner.initial | predictor.weights)
    splits = {"test": learner.data.test, "validation": learner.data.validation}
    return {
        f"{prefix}{name}-correct": learner.count_correct(examples, predictor.rule)
        for name, examples in splits.items()
    }


def _held_out_sizes(data: ClientData) -> dict[str, int]:
    return {"validation-examples": len(data.validation), "test-examples": len(data.test)}
