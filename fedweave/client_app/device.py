"""Answers for a real device, which trains on its own data and keeps its own models.

The SuperNode's working folder is the device's folder.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, RecordDict

from fedweave.client_app.device_client import Conduct, DeviceClient
from fedweave.client_app.device_masks import DeviceMasks
from fedweave.client_app.device_split import split_for_run
from fedweave.client_app.kept_weights import KeptWeights
from fedweave.client_app.policy import check_budget, check_protection, check_sent, check_strategy
from fedweave.client_app.promotion import Promotion, note_run
from fedweave.client_app.runtime import ClientRuntime
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.core.settings.run import StrategySettings
from fedweave.core.tensors import Tensors
from fedweave.datasets.batches.examples import ClientData
from fedweave.datasets.batches.resident import examples_on
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.device_data import (
    describe_data,
    for_this_device,
    has_numeric_targets,
    with_outputs_of,
)
from fedweave.datasets.encoded import encoded
from fedweave.datasets.holdout import seen_in
from fedweave.datasets.identities import identities_of
from fedweave.datasets.images import ImageSet
from fedweave.datasets.loading import load_dataset
from fedweave.errors import RefusalError
from fedweave.federation import protocol
from fedweave.federation.device_account import DeviceAccount
from fedweave.federation.exchanges.conclusion import Concluded
from fedweave.federation.mask_messages import Declined, Masked
from fedweave.federation.replies import ClassList, Identity, Introduction, Reply
from fedweave.federation.requests import (
    Assignment,
    ClientRequest,
    Conclude,
    Evaluate,
    Handshake,
    Identify,
    ListClasses,
    Train,
    read_client_request,
)
from fedweave.federation.transports.batches import BatchReply, unpack_requests
from fedweave.federation.transports.starts import (
    LEFT_OUT,
    WEIGHTS,
    Manifest,
    Start,
    put_back,
    tell_lacking,
)
from fedweave.federation.transports.vouching import tell_key
from fedweave.federation.version import Release
from fedweave.models.model import Model, model_for
from fedweave.models.start import reading_of
from fedweave.store.device_folder import DeviceConfig, DeviceFolder
from fedweave.store.run_folder import RunFolder
from fedweave.store.sent_log import Sent, record_sent
from fedweave.store.service import Service
from fedweave.strategies.loading import build_client_half
from fedweave.training.accelerators import prepare_device
from fedweave.training.threads import using_threads

# The runtime of the latest message, by all that it was built from.
_resident: dict[tuple[object, ...], ClientRuntime] = {}


class Device:
    """Answers a message with its content, once that is within the policy and in sent.jsonl."""

    def __init__(self, node_config: Mapping[str, object]) -> None:
        self._folder, self._config = DeviceFolder(Path.cwd()), DeviceConfig.parse(node_config)
        self._account = DeviceAccount(self._folder.account)
        self._service = Service(self._folder.runs)

    def identify(self, message: Message) -> RecordDict:
        identity = Identity(Release.here(), client=self._config.client, name=self._config.name)
        content = identity.to_content()
        record_sent(self._folder, message, [Sent.of(content, request=Identify.kind)])
        return content

    def list_classes(self, message: Message) -> RecordDict:
        request, policy = ListClasses.read(message), self._config.policy
        check_strategy(policy, request.strategy)
        check_protection(policy, request.secure, request.privacy)
        check_budget(policy, request.privacy, self._account)
        described, data = describe_data(own := self._config.data(self._folder, request.dataset))
        # Measurements that only the server takes for classes would be told as their names.
        is_told = policy.share_scores and not (
            own.task != self._config.dataset.task and has_numeric_targets(own)
        )
        # A regression's outputs are named after columns, and show nothing of the cells.
        classes = list(data.classes) if is_told or data.task == "regression" else []
        content, method = (
            ClassList(self._config.client, classes, described).to_content(),
            method_of(request.strategy),
        )
        texts = [*classes, *described.columns]
        sent = Sent.of(content, request=request.kind, texts=texts, **method)
        record_sent(self._folder, message, [sent])
        return content

    def answer_batch(self, batch: Message) -> RecordDict:
        assignment, messages, records = unpack_requests(batch)
        requests = list(map(read_client_request, messages))
        self._admit(assignment, requests)
        data = cache(partial(self._data, assignment))
        runtime = cache(lambda: self._runtime(assignment, data()))
        weights = KeptWeights(self._folder, assignment)
        with using_threads(self._config.threads):
            if assignment.start and (manifest := Manifest.read(records, assignment.start)):
                # The data comes first, so that a device that cannot take part is sent no weights.
                draw = partial(_draw, assignment, data())
                sent = protocol.from_record(records.array_records.get(WEIGHTS, ArrayRecord()))
                # A find in its own models would tell the server that a guess at those is right.
                from_models = not self._is_private(assignment)
                if lacking := weights.gather(manifest, sent, draw, from_models):
                    return self._ask_for(lacking, assignment, batch, weights.notices)
            answers = [
                self._answer(assignment, request, message, runtime, data)
                for request, message in zip(requests, messages, strict=True)
            ]
        goes_on = any(isinstance(each, Train | Evaluate) for each in requests)
        note_run(self._service, assignment, goes_on)
        notices = sorted({notice for *_, told in answers for notice in told})
        content = BatchReply([each for each, _, _ in answers], notices).to_content()
        record_sent(self._folder, batch, [sent for _, sent, _ in answers])
        return content

    def _ask_for(
        self, lacking: list[str], assignment: Assignment, batch: Message, notices: list[str]
    ) -> RecordDict:
        content, method = tell_lacking(lacking), method_of(assignment.strategy)
        sent = Sent.of(content, run=assignment.run, **method, request=Handshake.kind, texts=notices)
        record_sent(self._folder, batch, [sent])
        return BatchReply([content], notices).to_content()

    def _admit(self, assignment: Assignment, requests: Sequence[ClientRequest]) -> None:
        """Refuse, before any work, a run that by its own word breaks the policy."""
        policy = self._config.policy
        check_strategy(policy, assignment.strategy)
        transfers = (request.run.transfer for request in requests)
        self._config.check_allowed(assignment.strategy, assignment.model, *transfers)
        for request in requests:
            check_protection(policy, request.run.is_masked, request.run.privacy)
        if not (self._folder.runs / assignment.run).exists():  # or the account has some of it
            check_budget(policy, assignment.privacy, self._account)

    def _answer(
        self,
        assignment: Assignment,
        request: ClientRequest,
        message: Message,
        runtime: Callable[[], ClientRuntime],
        data: Callable[[], CachedSet],
    ) -> tuple[RecordDict, Sent, list[str]]:
        conduct = Conduct()

        def responder() -> DeviceClient:
            return DeviceClient(runtime(), self._config, self._account, conduct, data)

        if LEFT_OUT in message.content:
            put_back(message.content, runtime().model)
        masks = DeviceMasks(self._folder, self._config.client, assignment)
        if isinstance(request, Conclude):
            reply: Reply = self._conclude(assignment, request)
        else:
            reply = masks.masker(conduct.notices).answer(request, message, responder)
        content = reply.to_content()
        if request.run.is_masked and isinstance(reply, Introduction):
            tell_key(content, masks.public_key())
        sent = Sent.of(
            content,
            run=assignment.run,
            **method_of(assignment.strategy),
            request=request.kind,
            round=request.server_round,
            noised=conduct.is_noised,
            texts=conduct.notices,
        )
        if isinstance(reply, Masked):
            sent = replace(sent, masked=True, tensors=reply.names)
        elif isinstance(reply, Declined):
            sent = replace(sent, texts=[*sent.texts, reply.reason])
        elif isinstance(reply, Concluded):
            sent = replace(sent, texts=[reply.outcome])
        check_sent(self._config.policy, sent)
        return content, sent, conduct.notices

    def _conclude(self, assignment: Assignment, request: Conclude) -> Concluded:
        device = prepare_device(self._config.device, assignment.train)
        promotion = Promotion(self._service, assignment, self._own, device)
        verdict = promotion.decide(request.server_round)
        # The verdict may rest on exact counts of training images, which no budget has paid for.
        return Concluded("private" if self._is_private(assignment) else verdict)

    def _is_private(self, assignment: Assignment) -> bool:
        return bool(assignment.privacy.per_record or self._config.policy.max_epsilon)

    def _own(self, wanted: DatasetSettings) -> DatasetSettings:
        return for_this_device(self._config.data(self._folder, wanted))

    def _data(self, assignment: Assignment) -> CachedSet:
        """List the examples anew for each message, since their owner may add some."""
        own, client = self._own(assignment.dataset), self._config.client
        data = split_for_run(load_dataset(own), own, self._folder.runs, assignment, client)
        return with_outputs_of(data, own, assignment.dataset)

    def _runtime(self, assignment: Assignment, data: CachedSet) -> ClientRuntime:
        run = RunFolder(self._folder.runs / assignment.run)
        weights = KeptWeights(self._folder, assignment)
        written = weights.times() if assignment.start else None
        key = run.path, repr(self._config), assignment.model_dump_json(), data.digest, written
        if key not in _resident:
            _resident.clear()  # or both would be in memory
            start = weights.load() if assignment.start else None
            if assignment.start and not start:
                raise RefusalError("it has lost the weights that the run started from")
            _resident[key] = self._build_runtime(assignment, run, data, start)
        return _resident[key]

    def _build_runtime(
        self, assignment: Assignment, run: RunFolder, data: CachedSet, start: Start | None
    ) -> ClientRuntime:
        device = prepare_device(self._config.device, assignment.train)
        reading = reading_of(self._config.dataset, data.metadata)
        model = replace(_build_model(assignment, data, start), reading=reading)
        half = build_client_half(assignment.strategy)
        own = _client_data(data, model, assignment, device)
        return ClientRuntime(
            model,
            assignment.train,
            half,
            device,
            lambda _: own,
            run,
            durable=True,
            data_digest=data.digest,
            feature_cache=self._folder.features,
            earlier=RunFolder(self._folder.runs / assignment.init) if assignment.init else None,
        )


def method_of(strategy: StrategySettings | None) -> dict[str, Any]:
    """Name a method for sent.jsonl, as the server calls it and by the code that runs here."""
    return {"strategy": strategy.name, "code": strategy.client} if strategy else {}


def _build_model(assignment: Assignment, data: CachedSet, start: Start | None) -> Model:
    if assignment.model.is_backbone and not (start and start.backbone):
        raise RefusalError("it was not sent its backbone, and never fetches one itself")
    settings = assignment.model.model_copy(update={"pretrained": None})
    weights = start.as_pretrained() if start else None
    metadata = data.metadata.with_encoding(assignment.encoding)
    return model_for(settings, metadata, assignment.seed, weights)


def _draw(assignment: Assignment, data: CachedSet, body: Start | None) -> Tensors:
    return _build_model(assignment, data, body).starting_weights()


def _client_data(
    data: ImageSet, model: Model, assignment: Assignment, device: torch.device
) -> ClientData:
    """Encode the data, and set its validation rows apart."""
    data = encoded(data, assignment.encoding)
    train, test = (examples_on(device, s, model.mean, model.std) for s in (data.train, data.test))
    held = data.train.held_out
    assert held is not None
    validation = train.select(np.flatnonzero(held & bool(assignment.validation)))
    identities = identities_of(data.train)
    seen = seen_in(identities, identities_of(data.test))
    return ClientData(
        train.select(np.flatnonzero(~held)),
        validation,
        test,
        seen=seen if seen.any() else None,
        subjects=identities["subject"][~held],
    )
