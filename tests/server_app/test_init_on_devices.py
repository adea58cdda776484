"""`init=RUN` on a fleet whose devices and classes have changed."""

import shutil
from pathlib import Path

import pytest
import torch

from fedweave.cli.main import main
from fedweave.errors import UsageError
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_bundle, load_tensors
from tests.support.members import fleet_of_a_kit, train
from tests.support.runs import metrics, mostly_exhaustive, words_for
from tests.support.sites import write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

WITH_ROWS = ("apple", "pfedla", "fedapa_prior", "fedpac", "pfedhn", "pfedgraph", "ifca", "fedproto")
STAY = ("train.lr=1e-20", "init=first")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Only site 1 has the class "two", and only site 3 the class "four"."""
    held = [("zero", "one"), ("zero", "two"), ("zero", "one"), ("one", "four")]
    return write_sites(tmp_path_factory.mktemp("sites"), held)


@pytest.fixture
def fleet(sites, monkeypatch):
    fleet = fleet_of_a_kit(sites, monkeypatch)
    fleet.online = {0, 1, 2}
    return fleet


def revoke(fleet, client):
    assert main(["deploy", "revoke", "kit", str(client)]) == 0
    fleet.online.discard(client)


def state_of(run):
    return load_bundle(RunFolder(run).checkpoint)[0]


def model_of(run, device):
    name = RunFolder(run).name_on_devices.read_text()
    return load_tensors(Path(f"device{device}/runs/{name}/models/client-{device}.safetensors"))[0]


@pytest.mark.parametrize("strategy", mostly_exhaustive(WITH_ROWS, "apple", "pfedla"))
def test_a_strategy_goes_on_with_another_device_and_another_class(fleet, strategy):
    train(fleet, "first", *words_for(strategy))
    revoke(fleet, 1)
    fleet.online.add(3)
    (record,) = metrics(train(fleet, "second", *words_for(strategy), "init=first"))
    assert (record["sampled"], record["failed"], record.get("unscored")) == (3, 0, None)
    assert RunFolder("second").read_holdings()[0] == ["four", "one", "zero"]


def test_a_new_device_starts_from_its_peers_and_they_keep_their_models(fleet):
    words = ("strategy=fedamp", "strategy.sigma=1e-9")  # each is sent its own model
    train(fleet, "first", *words)
    fleet.online.add(3)
    train(fleet, "second", *words, *STAY)
    before = [model_of("first", device) for device in range(3)]
    kept, new = model_of("second", 1), model_of("second", 3)
    torch.testing.assert_close(kept["fc3.weight"][1:], before[1]["fc3.weight"])  # after "four"
    torch.testing.assert_close(new["fc1.weight"], sum(each["fc1.weight"] for each in before) / 3)


@pytest.mark.parametrize(("revoked", "clients"), [(1, 3), (2, 2)])
def test_a_revoked_device_is_in_no_later_mix(fleet, revoked, clients):
    words = ("strategy=fedapa", "strategy.lr=100")
    before = state_of(train(fleet, "first", *words, "rounds=2", "validation=0"))["server"][
        "weights"
    ]
    assert before[0, revoked] > 0.01
    revoke(fleet, revoked)
    weights = state_of(train(fleet, "second", *words, *STAY))["server"]["weights"]
    assert len(weights) == clients
    assert not weights[0, revoked:][:1].any()
    torch.testing.assert_close(weights.sum(dim=1), torch.ones(clients))


def test_an_offline_device_keeps_its_place_and_one_that_lost_its_files_starts_anew(fleet, caplog):
    before = state_of(train(fleet, "first", "strategy=fedapa"))["bank"]["models"]
    fleet.online = {0}
    shutil.rmtree("device0/runs")
    (record,) = metrics(train(fleet, "second", "strategy=fedapa", "init=first"))
    assert (record["sampled"], record["failed"]) == (1, 0)
    assert "it has no state of the earlier run" in caplog.text
    assert state_of("second")["bank"]["models"][1:].equal(before[1:])
    assert RunFolder("second").read_holdings()[0] == ["one", "two", "zero"]


def test_each_refusal_names_its_cause(fleet):
    train(fleet, "first", "strategy=fedapa")
    fleet.online.add(3)
    causes = {
        "strategy=fedavg": "it has strategy=fedapa, and this run has fedavg",
        "dataset.size=20": r"it has dataset.size=\(16, 16\), and this run has \(20, 20\)",
        "init_head=afresh": "it has other classes, and init_head=afresh drops its heads",
        "strategy.share_head=true": "bank/models of its state does not fit",
    }
    for number, (word, cause) in enumerate(causes.items()):
        with pytest.raises(UsageError, match=cause):
            train(fleet, f"run{number}", "strategy=fedapa", "init=first", word)
