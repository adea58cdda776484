"""A device holds each run to its [policy], also against a server that misleads it."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from flwr.app import ConfigRecord

from fedweave.errors import RunError
from fedweave.federation.device_account import DeviceAccount
from fedweave.federation.replies import Introduction
from fedweave.federation.requests import REQUEST_KEY
from fedweave.federation.transports.folding import unfold_records
from fedweave.server_app.progress import describe_accuracy
from fedweave.store.run_folder import RunFolder
from fedweave.strategies import private_training
from fedweave.strategies.replies import Responder
from tests.support.fleet import Fleet, deploy, kinds, model_on, trains
from tests.support.runs import metrics, run, summary
from tests.support.sites import NAMES, in_simulation, write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

SHORT = ("rounds=2", "train.epochs=1")
PRIVATE = ("strategy=fedavg", "rounds=2", "train.steps=1", "secure=false")
ALL_GIVEN = (
    "clients=3",
    f"dataset.classes=[{','.join(sorted(NAMES))}]",
)  # so no device is asked for any


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


class Ruled(Fleet):
    """Its `ruled` devices have the policy. It keeps every reply."""

    def __init__(self, sites, ruled=(1,), **policy):
        super().__init__(sites)
        self.replies = {client: [] for client in range(3)}
        for client in ruled:
            self.configs[client]["policy"] = policy

    def after(self, client, message, reply):
        if message.metadata.message_type != "query.count_nodes":
            self.replies[client].append((message, reply))

    def reasons(self, client):
        return {reply.error.reason for _, reply in self.replies[client] if reply.has_error()}

    def answered(self, client):
        return [message for message, reply in self.replies[client] if not reply.has_error()]

    def heard(self, client):
        """Every name and text that the device has sent."""
        contents = (reply.content for _, reply in self.replies[client] if not reply.has_error())
        records = (record for content in contents for record in unfold_records(content).values())
        texts = (
            [name, value if isinstance(value, str | list) and "/" not in name else ""]
            for record in records
            for name, value in record.items()
        )
        return " ".join(str(each) for each in texts if "b'" not in str(each))


def rewording(change):
    """Make a server that edits each request on its way to device 1."""

    def before(fleet, client, message):
        message.content = unfold_records(message.content)
        for key, record in list(message.content.config_records.items()):
            if client == 1 and REQUEST_KEY in record:
                change(request := json.loads(record[REQUEST_KEY]))
                message.content[key] = ConfigRecord({**record, REQUEST_KEY: json.dumps(request)})

    return before


@pytest.mark.parametrize("given", [(), ALL_GIVEN], ids=["asked", "told"])
@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"uploads": "masked"}, ["strategy=fedapa"]),
        ({"uploads": "masked"}, ["strategy=fedavg", "secure=false"]),
        ({"strategies": ["fedavg"]}, ["strategy=fedproto", "secure=false"]),
        ({"strategies": ["fedavg"]}, ["strategy=fedproto", "strategy.name=fedavg", "secure=false"]),
        ({"strategies": ["fedavg"]}, ["strategy=fedmedian"]),
        ({"strategies": []}, ["strategy=fedavg", "secure=false"]),
        ({"max_epsilon": 2}, ["strategy=fedavg", "secure=false"]),
        ({"max_epsilon": 2}, ["strategy=fedavg", "secure=false", "privacy.epsilon=2.5"]),
        (
            {"max_epsilon": 2},
            ["strategy=fedavg", "secure=false", "privacy.epsilon=1", "privacy.unit=client"],
        ),
    ],
)
def test_a_run_that_breaks_the_policy_gets_only_the_reason(sites, policy, words, given):
    fleet = Ruled(sites, range(3), **policy)
    with pytest.raises(RunError, match=rf"{next(iter(policy))}.* under \[policy\]"):
        deploy(fleet, *SHORT, *words, *given)
    assert all(fleet.reasons(client) and not fleet.answered(client) for client in range(3))
    assert not list(Path().glob("device?/runs/*"))


def test_the_other_devices_go_on_without_one_that_refuses(sites):
    fleet = Ruled(sites, uploads="masked")
    folder = deploy(fleet, *SHORT, "strategy=fedapa")
    assert (summary(folder)["status"], fleet.answered(1)) == ("finished", [])
    assert "Node 101 cannot join: uploads" in (folder / "warnings.log").read_text()


@pytest.mark.parametrize("client", [0, 2])  # without the last, the fleet could pass for smaller
def test_the_results_name_a_device_that_refuses_and_give_its_reason(sites, client):
    fleet = Ruled(sites, (client,), uploads="masked")
    fleet.configs[client]["name"] = "north"
    folder = deploy(fleet, *SHORT, "strategy=fedapa", ALL_GIVEN[1])
    told, log = summary(folder), (folder / "warnings.log").read_text()
    assert (told["client_names"][client], told["unscored_clients"]) == ("north", [client])
    assert metrics(folder)[-1]["unscored"][str(client)].startswith("it is online, but could not")
    assert "starts with 2 of 3 devices" in log
    assert f"client {client} (north) is not scored: it is online" in log
    assert "cannot join: uploads" in log
    assert "offline" not in log


def test_a_device_that_refused_and_then_left_is_offline(sites):
    fleet = Ruled(sites, uploads="masked")
    fleet.before = lambda fleet, _, message: trains(message, 3) and fleet.online.discard(1)
    records = metrics(deploy(fleet, "rounds=4", "train.epochs=1", "strategy=fedapa"))
    assert "it is online" in records[0]["unscored"]["1"]
    assert records[-1]["unscored"] == {"1": "it is offline"}


def test_a_run_that_cannot_mask_gives_every_refusal_and_no_vain_advice(sites):
    fleet = Ruled(sites, max_epsilon=3)
    fleet.configs[2]["policy"] = {"strategies": ["local"]}
    with pytest.raises(RunError, match=r"1 of the fleet's 3 .*max_epsilon.*strategies") as stopped:
        deploy(fleet, *SHORT, "strategy=fedavg")
    assert "Start more" not in str(stopped.value)
    assert "secure=false" not in str(stopped.value)


@pytest.mark.parametrize("listed", ["local, fedprox", "fedweave.strategies.fedprox.FedProxClient"])
def test_a_listed_strategy_runs(sites, listed):
    fleet = Ruled(sites, range(3), strategies=listed)
    assert summary(deploy(fleet, *SHORT, "strategy=fedprox"))["status"] == "finished"


def test_a_server_that_only_says_masked_gets_no_tensor_and_no_score(sites):
    def claim_masks(request):
        request.update({"secure": True} if "secure" in request else {})
        request.get("run", {}).update(is_masked=True)

    fleet = Ruled(sites, uploads="masked")
    fleet.before = rewording(claim_masks)
    deploy(fleet, *SHORT, "strategy=fedavg", "secure=false")
    assert [message for message, _ in fleet.replies[1] if trains(message, 1)]
    assert not [message for message in fleet.answered(1) if trains(message, 1)]
    assert "correct" in fleet.heard(0)
    assert "correct" not in fleet.heard(1)


def test_a_masked_run_suits_a_policy_of_masks(sites):
    fleet = Ruled(sites, range(3), uploads="masked", share_scores=True)
    folder = deploy(fleet, *SHORT, "strategy=dbe")  # which also has statistics in its handshake
    assert summary(folder)["status"] == "finished"
    assert None not in metrics(folder)[-1]["client_accuracy"]
    for told in ("train-loss", "test-loss"):
        assert told not in fleet.heard(0)


@pytest.mark.exhaustive
def test_under_masks_the_totals_count_a_device_that_keeps_its_scores(sites):
    words = (*SHORT, "strategy=fedavg", *ALL_GIVEN)
    shared = metrics(run("simulated", *SHORT, "strategy=fedavg", base=in_simulation(sites)))[-1]
    kept = metrics(deploy(fleet := Ruled(sites, share_scores=False), *words))[-1]
    assert [kept[key] for key in ("accuracy", "loss")] == [shared["accuracy"], shared["loss"]]
    # With the others' own scores, the total would give this one's away.
    assert kept["client_accuracy"] == [None] * 3
    assert not [client for client in range(3) if "correct" in fleet.heard(client)]


def test_it_joins_no_sum_from_which_the_others_scores_could_be_taken(sites, monkeypatch):
    fleet = Ruled(sites, share_scores=False)
    read = Introduction.read
    monkeypatch.setattr(Introduction, "read", lambda *a: replace(read(*a), shares_scores=True))
    with suppress(RunError):
        deploy(fleet, "rounds=1", "train.epochs=1", "strategy=fedavg", *ALL_GIVEN)
    assert "share_scores under [policy]" in fleet.reasons(1).pop()
    assert not [message for message in fleet.answered(1) if "evaluate" in kinds(message)]


def spent(client):
    return DeviceAccount(Path(f"device{client}/privacy.json")).epsilon


@pytest.mark.slow
def test_a_devices_budget_lasts_across_runs(sites):
    fleet = Ruled(sites, max_epsilon=1)
    assert summary(deploy(fleet, *PRIVATE, "privacy.epsilon=1"))["status"] == "finished"
    assert not fleet.reasons(1)
    assert [spent(0), spent(1)] == pytest.approx([1, 1], rel=0.05)
    fleet.replies[1].clear()
    deploy(fleet, *PRIVATE, "privacy.epsilon=1", "out=second", *ALL_GIVEN)
    assert "earlier runs have left too little" in fleet.reasons(1).pop()
    assert not fleet.answered(1)
    assert spent(1) <= 1 < spent(0)


def test_the_account_goes_by_the_noise_and_not_by_the_stated_budget(sites):
    fleet = Ruled(sites, max_epsilon=1)
    fleet.before = rewording(lambda request: request.get("noise") and request.update(noise=0.3))
    deploy(fleet, *PRIVATE, "privacy.epsilon=1")
    assert "above max_epsilon under [policy]" in fleet.reasons(1).pop()
    assert not [message for message in fleet.answered(1) if "train" in kinds(message)]
    assert spent(1) == 0


def test_a_device_protects_a_subject_as_one_record(sites, monkeypatch):
    units, units_of = [], private_training.units_of
    monkeypatch.setattr(
        private_training, "units_of", lambda data: units.append(units_of(data)) or units[-1]
    )
    fleet = Ruled(sites)
    for file in Path("device0/data").rglob("*.png"):  # a subject for each class and parity
        subject = f"{file.parts[-3]}{file.parent.name}{int(file.stem) % 2}"
        file.rename(file.with_name(f"{subject}-{file.name}"))
    fleet.configs[0]["dataset.group_pattern"] = "([a-z]+[01])-"
    deploy(fleet, *PRIVATE, "privacy.noise_multiplier=1", "privacy.unit=record", "validation=0")
    counts = {(len(each), len(set(each))) for each in units}
    assert counts == {(30, 6), (26, 26), (48, 48)}


def test_tensors_without_noise_are_held_back_however_they_came_about(sites, monkeypatch):
    def leaky(self, request):
        return Introduction(self.client, 9, 0, 0, {"features": {"mean": torch.ones(3)}})

    monkeypatch.setattr(Responder, "introduce", leaky)
    with pytest.raises(RunError, match=r"max_epsilon under \[policy\].* no noise"):
        deploy(Ruled(sites, range(3), max_epsilon=2), *PRIVATE, "privacy.epsilon=1")


def test_without_masks_a_device_that_keeps_its_scores_trains_and_is_in_no_score(sites):
    words = (*SHORT, "strategy=fedapa", "eval.per_class=true", *ALL_GIVEN)
    fleet = Ruled(sites, share_scores=False)
    last = metrics(folder := deploy(fleet, *words))[-1]
    first, kept, third = last["client_accuracy"]
    assert (kept, last["accuracy"]) == (None, pytest.approx((first + third) / 2))  # of 12 each
    for told in ("correct", "test-loss", "test-classes", "baseline"):
        assert told in fleet.heard(0)
        assert told not in fleet.heard(1)
    assert "it is in no score" in (folder / "warnings.log").read_text()
    assert model_on(1).exists()
    assert summary(folder)["unscored_clients"] == [1]
    assert describe_accuracy(RunFolder(folder)).endswith("clients [1], which keep their scores")


def test_a_server_that_claims_to_simulate_is_not_told_the_baseline(sites):
    fleet = Ruled(sites, share_scores=False)
    fleet.before = rewording(lambda request: request.get("run", {}).update(simulation="{}"))
    deploy(fleet, "rounds=1", "strategy=fedapa", "eval.per_class=true", *ALL_GIVEN)
    assert "baseline" in fleet.heard(0)
    assert "train-examples" in fleet.heard(1)
    assert "baseline" not in fleet.heard(1)


def test_a_run_finishes_though_no_device_shares_scores(sites):
    fleet = Ruled(sites, range(3), share_scores=False)
    folder = deploy(fleet, *SHORT, "strategy=fedapa", *ALL_GIVEN)
    assert (summary(folder)["status"], metrics(folder)[-1]["accuracy"]) == ("finished", None)
    assert describe_accuracy(RunFolder(folder)).startswith("no score after 2 rounds")
    assert all(model_on(client).exists() for client in range(3))


def test_class_names_leave_only_by_consent(sites):
    fleet = Ruled(sites, (2,), share_scores=False)  # the only one with a four and a five
    deploy(fleet, *SHORT, "strategy=fedapa", "clients=3")
    assert "zero" in fleet.heard(0)
    assert not [name for name in ("four", "five") if name in fleet.heard(2)]
    assert "dataset.classes" in fleet.reasons(2).pop()


def test_the_server_is_told_to_list_the_classes_if_no_device_names_any(sites):
    with pytest.raises(RunError, match=r"share_scores under \[policy\].*dataset\.classes="):
        deploy(Ruled(sites, range(3), share_scores=False), *SHORT)
