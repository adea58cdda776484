"""Answers each of the server's requests with a client half."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from flwr.app import Message

from fedweave.core.seeding import random_stream
from fedweave.core.tensors import Bundle
from fedweave.core.transfers import move_bundles
from fedweave.datasets.batches.examples import ClientData
from fedweave.errors import UsageError
from fedweave.federation import protocol
from fedweave.federation.codecs.base import Shapes, shapes_of
from fedweave.federation.codecs.grids import Rounded
from fedweave.federation.codecs.receiving import receive
from fedweave.federation.codecs.shelf import Shelf
from fedweave.federation.codecs.uploads import MEMORY, Packed, Uplink
from fedweave.federation.replies import Introduction, Reply, Saved, Trained
from fedweave.federation.requests import (
    ClientRequest,
    Evaluate,
    Handshake,
    PredictorRequest,
    SaveModel,
    Train,
    read_client_request,
)
from fedweave.federation.score_sheet import GLOBAL_MODEL, OWN_MODEL, TRAINED_MODEL, ScoreSheet
from fedweave.federation.scored import Scored
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.private_training import (
    NOISED,
    check_start,
    marked,
    train_alone,
    train_with_noise,
)
from fedweave.strategies.scoring import score, score_baseline
from fedweave.strategies.scoring import to_host as to_host
from fedweave.training.learner import Learner
from fedweave.training.mechanisms import Release
from fedweave.training.predictors import Predictor

TRAINED = "after-training"  # a part of the state that no half sees, for `eval.after_training`
METRICS = "metrics"  # no part of an upload, since a reply has a record of that name


def respond(
    request: Message,
    half: ClientHalf,
    learner: Learner,
    data: ClientData,
    client: int,
    state: Bundle,
) -> tuple[Message, Bundle]:
    """Return the reply to a query, train or evaluate message, and the client's state after it."""
    responder = Responder(half, learner, data, client, state)
    reply = responder.answer(read_client_request(request), request)
    return Message(reply.to_content(), reply_to=request), responder.state


class Responder:
    """Answers one request for one client, whose state is in memory.

    `answer` is the one place that tells requests apart. fedweave's own clients extend the method
    for each request, to keep their state on disk or to simulate faults.
    """

    least_survivors = 1
    """The fewest contributions in the sum that its reply goes into. Above 1, it leaves masked."""

    is_device = False
    """Whether it is a real device, which cannot take the server's word for anything."""

    shares_scores = True
    """Whether the server may learn this client's own scores."""

    def __init__(
        self, half: ClientHalf, learner: Learner, data: ClientData, client: int, state: Bundle
    ) -> None:
        self.half, self.learner, self.data = half, learner, data
        self.client, self.state = client, state
        self.shelf = Shelf()
        self.received: Bundle = {}  # unless it came in float32, as no half has changed it

    def answer(self, request: ClientRequest, message: Message) -> Reply:
        """Answer the request, which was read from `message`, with the tensors that came in it."""
        received = self._receive(request, message)
        match request:
            case Handshake():
                return self.introduce(request)
            case Train():
                return self.train(request, received)
            case Evaluate():
                return self.evaluate(request, received)
            case _:
                assert isinstance(request, SaveModel)
                return self.save_model(request, received)

    def introduce(self, request: Handshake) -> Introduction:
        self.begin(request, {}, "query")
        learner, data = self.learner, self.data
        sizes = len(data.train), len(data.validation), len(data.test)
        with learner.sealed() if request.run.privacy.per_record else nullcontext():
            statistics = to_host(self.half.describe(learner))
        # It shows how the targets are spread, which only a simulation's server knows anyway.
        may_tell = self.shares_scores and not request.run.is_masked
        is_simulated = request.run.simulation and not self.is_device
        is_asked = is_simulated or (request.run.per_class and may_tell)
        sheet = ScoreSheet.of(learner.task, request.run)
        baseline = score_baseline(data, sheet) if is_asked else None
        device, hardware = learner.device.type, learner.hardware()
        return Introduction(
            self.client, *sizes, statistics, device, hardware, baseline, self.shares_scores
        )

    def train(self, request: Train, received: Bundle) -> Trained:
        half, learner = self.half, self.learner
        # That of an earlier run is of no use in this one.
        is_own = request.state.current or not request.state.inherited
        memory = {p: each for p, each in self.state.items() if is_own and p.startswith(MEMORY)}
        received, own = self.begin(request, received, "train")
        learner.survivors = self.least_survivors
        learner.is_exposed = self.is_device and self.least_survivors == 1
        is_private = request.run.privacy.per_record
        if is_noised := is_private and not half.trains_alone:
            check_start(request, self.state)
            upload, self.state = train_with_noise(half, learner, request, received, own, self.spend)
        elif is_private:
            upload, self.state = train_alone(half, learner, received, own)
        else:
            upload, self.state = half.train(learner, received, own)
        if request.run.after_training:
            trained = half.trained_predictor(learner, received, upload, self.state)
            self.state = self.state | {TRAINED: trained.as_tensors()}
        weight = 1 if is_private else len(self.data.train)  # one record would change the true one
        logged = learner.figures if self.shares_scores and not is_private else {}
        upload = to_host(upload | {METRICS: logged | {"loss": torch.as_tensor(learner.mean_loss)}})
        figures = {name: float(value) for name, value in upload.pop(METRICS).items()}
        packed, memory = self._pack(request, upload, memory)
        self.state = marked(self.state | memory) if is_noised else self.state | memory
        return Trained(weight, figures.pop("loss"), bool(self.state), *packed, figures)

    def evaluate(self, request: Evaluate, received: Bundle) -> Scored:
        received, own = self.begin(request, received, "evaluate")
        others: Bundle = {}  # the models to score beside its own
        if request.run.after_training:
            others[TRAINED_MODEL] = self.learner.to_device(self.state.get(TRAINED, {}))
        if part := request.global_part:
            # A copy, since a half may change what it has received.
            others[GLOBAL_MODEL] = {name: each.clone() for name, each in received[part].items()}
        received.pop(protocol.GLOBAL_PART, None)
        marked = [part for part in received if part.startswith(protocol.FOR_UNTRAINED)]
        for_untrained = {p.removeprefix(protocol.FOR_UNTRAINED): received.pop(p) for p in marked}
        if for_untrained and not len(self.data.train):
            received = for_untrained
        predictor = self.build_predictor(request, received, own)
        self.keep_candidate(request, predictor)
        if TRAINED_MODEL in others and not (
            self.half.is_federated and len(self.data.train)
        ):  # it never trains on its own
            others[TRAINED_MODEL] = predictor.as_tensors()
        sheet = ScoreSheet.of(self.learner.task, request.run, [OWN_MODEL, *others])
        scored = score(self.learner, self.data, sheet, predictor, others)
        return replace(scored, is_private=not (self.shares_scores and request.own_scores))

    def build_predictor(
        self, request: PredictorRequest, received: Bundle, own: Bundle
    ) -> Predictor:
        """Build what is scored and saved. A newcomer with nothing to train on takes it as sent."""
        if request.as_newcomer and not len(self.data.train):
            return Predictor(received.get("model", {}))
        return self.half.build_predictor(self.learner, received, own)

    def spend(self, release: Release) -> None:
        """Account for a noised release before it is made, if this client keeps an account."""

    def keep_candidate(self, request: Evaluate, predictor: Predictor) -> None:
        """Keep what is about to be scored, if this client keeps its best model."""

    def keep_model(self, model: Rounded) -> None:
        """Keep a model that later changes build on, if this client has a shelf of its own."""

    def save_model(self, request: SaveModel, received: Bundle) -> Saved:
        raise UsageError("it has no folder to save its model in")

    def begin(self, request: ClientRequest, received: Bundle, job: str) -> list[Bundle]:
        """Reset the learner, and return what was received and the half's state, on its device.

        `job` picks the random streams.
        """
        self.learner.begin(self.data, self.client, request.run.seed, request.server_round, job)
        hidden = (TRAINED, NOISED, *(part for part in self.state if part.startswith(MEMORY)))
        own = {part: each for part, each in self.state.items() if part not in hidden}
        return move_bundles([received, own], self.learner.device)

    @property
    def _shapes(self) -> Shapes:
        return shapes_of(self.learner.initial, self.learner.layout.parameters)

    def _receive(self, request: ClientRequest, message: Message) -> Bundle:
        """Decode a request's tensors, and return some that the half may change."""
        found = protocol.read_bundle(message, request.run.transfer)
        if request.run.transfer == "float32":
            return found
        if request.run.is_compressed:
            found = receive(found, self._shapes, self.shelf, self.keep_model)
        self.received = found
        return {part: {name: t.clone() for name, t in found[part].items()} for part in found}

    def _pack(self, request: Train, upload: Bundle, memory: Bundle) -> tuple[Packed, Bundle]:
        """Return the upload as it travels or goes into a masked sum, and the codec's memory."""
        run, is_masked = request.run, self.least_survivors > 1
        if run.transfer == "float32" or (is_masked and run.is_compressed):
            return Packed(upload, {}), {}
        uplink = Uplink(run, self._shapes, request.is_summed)
        random = random_stream(run.seed, "rounding", request.server_round, self.client)
        packed, memory = uplink.pack(upload, self.received, memory, random)
        if is_masked:  # it adds what the server would have decoded
            return Packed(uplink.unpack(packed, upload, self.received), {}), memory
        return packed, memory
