"""A kit's devices, each a real ClientApp, refuse a mock server that cheats."""

import json
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from flwr.app import Context, Message, RecordDict

from fedweave.conf.compose import compose_settings
from fedweave.core.flower_internals import assign_id
from fedweave.deployment.kit import Kit, ServerSettings
from fedweave.engines.worker import handle
from fedweave.federation import protocol
from fedweave.federation.mask_messages import MASKED, MaskOrder, StepReply, attach_ask
from fedweave.federation.masking import AskKeys, RefusedError, Roster, server_roster
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.quantizer import Quantizer
from fedweave.federation.requests import Assignment, Batch, MaskStep, RunOptions, Train
from fedweave.federation.transports.batches import BatchReply, pack_requests
from fedweave.federation.transports.starts import Start
from fedweave.models.model import build_model
from tests.support.cheat import ALL, Cheat, refused
from tests.support.masking import MODEL, RUN
from tests.support.sites import NAMES, SHAPE, give_data, write_sites

OPTIONS = RunOptions(seed=0, is_masked=True)


@dataclass(frozen=True)
class Lesson:
    """All that a server tells a device to train by."""

    assignment: Assignment
    model: dict
    start: Start

    @property
    def weights(self):
        return self.start.offer(self.start.body | self.start.rest)


class KitDevices:
    """Hands each of the cheat's requests to a device's ClientApp, as a Flower message."""

    count = len(ALL)

    def __init__(self, sites):
        self.kit = Kit.create(Path("kit"), ServerSettings.of("127.0.0.1:8443", "site", None), 5)
        for client in ALL:
            give_data(sites, client % 3, self.kit.device_folder(client).path)
        words = "dataset=devices", "strategy=fedavg", "train.epochs=1", "train.min_steps=null"
        settings = compose_settings([*words, *SHAPE, f"dataset.classes=[{','.join(NAMES)}]"])
        model = build_model(settings.model, (24, 24, 1), tuple(settings.dataset.classes), 0)
        told = {key: getattr(settings, key) for key in ("strategy", "model", "dataset", "train")}
        start = Start.of(model)
        assignment = Assignment(
            run=RUN,
            init=None,
            start=start.manifest.digest,
            validation=0,
            seed=0,
            secure=True,
            **told,
        )
        self.usual = Lesson(assignment, model.initial, start)

    def answer(self, client, ask):
        step = Message(MaskStep(run=OPTIONS, server_round=1).to_content(), 9, MaskStep.kind)
        attach_ask(ask, step)
        return self._read(self.send(client, step, self.usual))

    def upload(self, client, ask, lesson=MODEL):
        lesson = self.usual if lesson is MODEL else lesson
        request = self.training(lesson)
        MaskOrder(ask=ask, quantizer=Quantizer(clients=5, weight=500)).attach(request)
        reply = self.send(client, request, lesson, lesson.weights)
        return self._read(reply), reply.content[MASKED]

    def training(self, lesson):
        content = Train(run=OPTIONS, server_round=1).to_content()
        content["model"] = protocol.to_record(lesson.model)
        return Message(content, 9, Train.kind)

    def send(self, client, request, lesson, extra=()):
        content = pack_requests(lesson.assignment, [request], RecordDict(dict(extra)))
        assign_id(batch := Message(content, 9, Batch.kind))
        folder = self.kit.device_folder(client)
        with chdir(folder.path):
            reply = handle(batch, Context(1, 9, folder.read_node_config(), RecordDict(), {}))
        if reply.has_error():
            raise RefusedError(reply.error.reason)
        return Message(BatchReply.read(reply, 1).contents[0], reply_to=request)

    def last_sent(self, client):
        return json.loads(self.kit.device_folder(client).sent_log.read_text().splitlines()[-1])

    def _read(self, reply):
        try:
            return StepReply.read(reply).answer
        except BadReplyError as error:
            assert not reply.content.array_records
            raise RefusedError(str(error)) from None


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture
def devices(sites):
    return KitDevices(sites)


def zeroed(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def without_learning(assignment):
    return assignment.model_copy(
        update={"train": assignment.train.model_copy(update={"lr": 1e-30})}
    )


def with_a_dead_body(usual):
    start = replace(usual.start, body=zeroed(usual.start.body))
    assignment = usual.assignment.model_copy(update={"start": start.manifest.digest})
    return replace(usual, assignment=assignment, start=start)


CHANGES = {
    "model": lambda usual: replace(usual, model=zeroed(usual.model)),
    "starting weights": with_a_dead_body,
    "learning rate": lambda usual: replace(usual, assignment=without_learning(usual.assignment)),
}


@pytest.mark.parametrize("what", CHANGES)
def test_two_models_in_one_round_are_refused(devices, what):
    """If the others learned nothing, the sum would be the update of device 0."""
    cheat = Cheat(devices, (0, 1, 2)).get_keys().get_shares()
    cheat.get_uploads([0]).get_uploads([1, 2], CHANGES[what](devices.usual))
    for client in (0, 1, 2):
        with refused("did not upload for the same model"):
            cheat.confirm([client], (0, 1, 2))
        assert "same model" in devices.last_sent(client)["texts"][0]
    assert cheat.seed_shares == {}


def test_other_weights_cannot_pass_under_the_digest_that_is_in_the_masks(devices):
    usual, dead = devices.usual, with_a_dead_body(devices.usual)
    with refused("are not those of the run"):
        devices.send(0, devices.training(usual), usual, dead.weights)
    with refused("do not match their digests"):
        devices.send(0, devices.training(usual), usual, {**dead.weights, **usual.start.offer()})


def test_a_cohort_that_is_too_small_is_refused_whatever_roster_comes_with_it(devices):
    true = server_roster(devices.kit.server.path)
    of_two = Roster(keys={client: true.keys[client] for client in (0, 1)}, serial=true.serial + 1)
    for cohort, roster in (((0,), None), ((0, 1), None), ((0, 1), of_two)):
        with refused(f"needs 3 clients, and only {len(cohort)} are in the cohort"):
            devices.answer(0, AskKeys(setup=Cheat(devices, cohort).setup, roster=roster))


def test_a_request_for_both_shares_of_one_peer_is_refused(devices):
    cheat = Cheat(devices).get_keys().get_shares().get_uploads()
    cheat.confirm([1, 2, 3], ALL[1:]).release([1, 2, 3], [1, 2, 3])
    assert len(cheat.key_shares[0]) == 3  # so its pair masks are off, and only its own is left
    for client in (1, 2, 3):
        with refused("once and in order"):
            cheat.confirm([client], ALL)
    # Those who had not yet agreed are too few, and the others join no sum that has device 0.
    assert len(cheat.confirm([0, 4], ALL).seed_shares[0]) == 2
    again = Cheat(devices).get_keys()
    assert [again.keys[client].survivors for client in (1, 2, 3)] == [ALL[1:]] * 3


def test_a_masked_run_gets_no_update_by_leaving_out_the_order_to_mask(devices):
    usual = devices.usual
    with refused("without masks"):
        devices.send(0, devices.training(usual), usual, usual.weights)
