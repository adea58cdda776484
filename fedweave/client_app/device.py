"""Answers for a real device, which trains on its own data and keeps its own models.

The SuperNode's working folder is the device's folder.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, Message, RecordDict

from fedweave.client_app.device_client import Conduct, DeviceClient
from fedweave.client_app.device_masks import DeviceMasks
from fedweave.client_app.device_split import split_for_run
from fedweave.client_app.policy import check_budget, check_protection, check_sent, check_strategy
from fedweave.client_app.promotion import Promotion, note_run
from fedweave.client_app.runtime import ClientRuntime
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.core.settings.run import StrategySettings
from fedweave.datasets.batches.examples import ClientData
from fedweave.datasets.batches.resident import examples_on
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.device_images import describe_images
from fedweave.datasets.holdout import seen_in
from fedweave.datasets.identities import identities_of
from fedweave.datasets.images import ImageSet, Split
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.names import label_numbers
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
    Identify,
    ListClasses,
    Train,
    read_client_request,
)
from fedweave.federation.transports.batches import (
    WEIGHTS,
    WEIGHTS_METADATA,
    BatchReply,
    unpack_requests,
)
from fedweave.federation.transports.vouching import tell_key
from fedweave.federation.version import Release
from fedweave.models.model import Model, build_model
from fedweave.store.device_folder import DeviceConfig, DeviceFolder
from fedweave.store.run_folder import RunFolder
from fedweave.store.sent_log import Sent, record_sent
from fedweave.store.service import Service
from fedweave.store.tensor_files import load_metadata, save_tensors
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
        images = describe_images(self._own(request.dataset))
        size = request.dataset.size or images.size
        data = load_dataset(self._own(request.dataset.model_copy(update={"size": size})))
        images = images.model_copy(update={"is_in_doubt": any(n.is_doubt for n in data.notes)})
        classes = list(data.classes) if policy.share_scores else []
        content = ClassList(self._config.client, classes, images).to_content()
        sent = Sent.of(content, request=request.kind, texts=classes, **method_of(request.strategy))
        record_sent(self._folder, message, [sent])
        return content

    def answer_batch(self, batch: Message) -> RecordDict:
        assignment, messages, records = unpack_requests(batch)
        requests = list(map(read_client_request, messages))
        self._admit(assignment, requests)
        runtime = cache(partial(self._runtime, assignment, records))
        with using_threads(self._config.threads):
            answers = [
                self._answer(assignment, request, message, runtime)
                for request, message in zip(requests, messages, strict=True)
            ]
        goes_on = any(isinstance(each, Train | Evaluate) for each in requests)
        note_run(self._service, assignment, goes_on)
        notices = sorted({notice for *_, notices in answers for notice in notices})
        content = BatchReply([each for each, _, _ in answers], notices).to_content()
        record_sent(self._folder, batch, [sent for _, sent, _ in answers])
        return content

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
    ) -> tuple[RecordDict, Sent, list[str]]:
        conduct = Conduct()

        def responder() -> DeviceClient:
            return DeviceClient(runtime(), self._config, self._account, conduct)

        def start() -> Path | None:
            return _starting_weights(assignment, runtime().folder, RecordDict())

        masks = DeviceMasks(self._folder, self._config.client, assignment)
        if isinstance(request, Conclude):
            reply: Reply = self._conclude(assignment, request)
        else:
            reply = masks.masker(start, conduct.notices).answer(request, message, responder)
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
        is_private = assignment.privacy.per_record or self._config.policy.max_epsilon
        return Concluded("private" if is_private else verdict)

    def _own(self, wanted: DatasetSettings) -> DatasetSettings:
        return self._config.data(self._folder, wanted)

    def _runtime(self, assignment: Assignment, records: RecordDict) -> ClientRuntime:
        run = RunFolder(self._folder.runs / assignment.run)
        own, client = self._own(assignment.dataset), self._config.client
        # Listed each time, since its owner may add some.
        images = split_for_run(load_dataset(own), own, self._folder.runs, assignment, client)
        start = _starting_weights(assignment, run, records)
        changed = start and start.stat().st_mtime_ns
        key = run.path, repr(self._config), assignment.model_dump_json(), images.digest, changed
        if key not in _resident:
            _resident.clear()  # or both would be in memory
            _resident[key] = self._build_runtime(assignment, run, images, start)
        return _resident[key]

    def _build_runtime(
        self, assignment: Assignment, run: RunFolder, images: CachedSet, start: Path | None
    ) -> ClientRuntime:
        device = prepare_device(self._config.device, assignment.train)
        model = _build_model(assignment, images, start)
        half = build_client_half(assignment.strategy)
        data = _client_data(images, model, assignment, device)
        return ClientRuntime(
            model,
            assignment.train,
            half,
            device,
            lambda _: data,
            run,
            durable=True,
            data_digest=images.digest,
            feature_cache=self._folder.features,
            earlier=RunFolder(self._folder.runs / assignment.init) if assignment.init else None,
        )


def method_of(strategy: StrategySettings | None) -> dict[str, Any]:
    """Name a method for sent.jsonl, as the server calls it and by the code that runs here."""
    return {"strategy": strategy.name, "code": strategy.client} if strategy else {}


def _starting_weights(assignment: Assignment, run: RunFolder, records: RecordDict) -> Path | None:
    """Return the file of the run's starting weights, if it has any, and write it when they come."""
    is_frozen = assignment.model.tune != "all"
    file = run.frozen_weights if is_frozen else run.path / "pretrained.safetensors"
    if WEIGHTS in records:
        noted = records.config_records.get(WEIGHTS_METADATA, ConfigRecord())
        sent = json.loads(str(noted.get("json", "{}")))
        metadata = {"backbone": sent["backbone"]} if "backbone" in sent else {}
        save_tensors(
            file,
            protocol.from_record(records.array_records[WEIGHTS]),
            metadata | {"kind": "weights"},
        )
    if assignment.is_pretrained and not file.exists():
        raise RefusalError("it has lost the weights that the run started from")
    return file if assignment.is_pretrained else None


def _build_model(assignment: Assignment, data: ImageSet, start: Path | None) -> Model:
    if assignment.model.is_backbone and not (start and "backbone" in load_metadata(start)):
        raise RefusalError("it was not sent its backbone, and never fetches one itself")
    classes = tuple(assignment.dataset.classes or ())
    settings = assignment.model.model_copy(update={"pretrained": start and str(start)})
    model = build_model(settings, data.shape, classes, assignment.seed)
    return replace(model, pixel_range=data.pixel_range)


def _client_data(
    data: ImageSet, model: Model, assignment: Assignment, device: torch.device
) -> ClientData:
    """Give the data the run's label numbers, and set its validation rows apart."""
    if None in (numbers := label_numbers(data.classes, model.classes)):
        rest = "which the run started without. Start a run with every class in dataset.classes"
        raise RefusalError(
            f"it has a class {rest}",
            f"it has the class {data.classes[numbers.index(None)]!r}, {rest}",
        )
    renumbered = np.array(numbers, np.int64)
    train, test = (
        examples_on(device, Split(split.images, renumbered[split.labels]), model.mean, model.std)
        for split in (data.train, data.test)
    )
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
