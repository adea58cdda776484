"""A device is sent only the starting weights that it does not hold, and stores a body once."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fedweave import load_model
from fedweave.cli.main import main
from fedweave.deployment.templates import node_config
from fedweave.federation.transports.batches import unpack_requests
from fedweave.federation.transports.starts import WEIGHTS
from fedweave.server_app.app import serve
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_tensors, save_tensors
from tests.support.fleet import (
    PLAIN,
    Fleet,
    carries_weights,
    deploy,
    model_on,
    records_of,
    trains,
    write_weights,
)
from tests.support.runs import metrics, run
from tests.support.sites import in_simulation, write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

SHORT = ("strategy=fedavg", "rounds=1", "train.epochs=1", "train.min_steps=null", PLAIN)
FROZEN = (*SHORT, "model.tune=head")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture
def fleet(sites):
    return Fleet(sites)


def weights_sent(fleet):
    """The names of the starting tensors that each device was sent since the last call."""
    asked, fleet.asked = fleet.asked, []
    return {c: set(unpack_requests(m)[2][WEIGHTS]) for c, m in asked if carries_weights(m)}


def body_of(file):
    """The head is not among them, since it is for other classes and the seed draws a new one."""
    return set(list(torch.load(file))[:-2])


def test_a_second_run_is_sent_no_body_and_each_folder_opens_on_its_own(fleet):
    pretrained = write_weights("weights.pt")
    deploy(fleet, *FROZEN, pretrained, "out=first")
    assert weights_sent(fleet) == dict.fromkeys(range(3), body_of("weights.pt"))
    deploy(fleet, *FROZEN, pretrained, "seed=5", "out=second")
    assert not weights_sent(fleet)
    (stored,) = Path("device0/weights").iterdir()
    links = list(Path("device0/runs").glob("[0-9]*/models/frozen.safetensors"))
    assert [link.samefile(stored) for link in links] == [True, True]
    shutil.copytree(links[0].parents[1], "elsewhere")
    shutil.rmtree("device0")
    assert load_model("elsewhere").image_shape == (24, 24, 1)


def test_installed_weights_count_by_their_content_and_not_by_their_name(fleet, sites, caplog):
    pretrained, weights = write_weights("weights.pt"), torch.load("weights.pt")
    changed = min(weights)
    for client in range(3):
        Path(f"device{client}/weights/installed").mkdir(parents=True)
    shutil.copy("weights.pt", "device0/weights/installed/any.pth")
    other = {f"net.{name}": tensor + (name == changed) for name, tensor in weights.items()}
    save_file(other, "device1/weights/installed/model.safetensors")
    Path("device2/weights/installed/weights.pt").write_bytes(b"half a download")
    records = records_of(deploy(fleet, *FROZEN, pretrained))
    sent = weights_sent(fleet)
    assert sent == {1: {changed}, 2: body_of("weights.pt")}
    assert "a file in its weights/installed/ cannot be read" in caplog.text
    assert records == records_of(run("local", *FROZEN, pretrained, base=in_simulation(sites)))


def test_a_stored_body_that_was_changed_is_not_taken_for_what_its_name_says(fleet):
    pretrained = write_weights("weights.pt")
    first = records_of(deploy(fleet, *FROZEN, pretrained).rename("first"))
    weights_sent(fleet)
    (stored,) = Path("device0/weights").iterdir()
    body, metadata = load_tensors(stored)
    shutil.rmtree("device0/runs")
    save_tensors(stored, body | {min(body): body[min(body)] + 1}, metadata)
    assert records_of(deploy(fleet, *FROZEN, pretrained)) == first
    assert weights_sent(fleet) == {0: {min(body)}}
    assert torch.equal(load_file(stored)[min(body)], body[min(body)])


def test_a_body_is_found_in_a_run_that_an_earlier_release_stored(fleet):
    pretrained = write_weights("weights.pt")
    old = Path("device0/runs/20260101-000000-abc/models/frozen.safetensors")
    save_tensors(old, torch.load("weights.pt"), {"kind": "weights"})
    deploy(fleet, *FROZEN, pretrained)
    assert weights_sent(fleet).keys() == {1, 2}


def test_a_run_that_an_earlier_release_began_goes_on_without_a_transfer(fleet, sites):
    words = *FROZEN, write_weights("weights.pt")
    folder = RunFolder(deploy(fleet, *words))
    weights_sent(fleet)
    for client in range(3):  # it kept all the starting weights in one file, and had no store
        own = RunFolder(Path(f"device{client}/runs/latest").resolve())
        whole = load_file(own.frozen_weights) | load_file(own.starting_weights)
        save_tensors(own.frozen_weights, whole, {"kind": "weights"})
        own.starting_weights.unlink()
        shutil.rmtree(f"device{client}/weights")
    folder.write_settings(folder.read_settings().model_copy(update={"rounds": 2}))
    serve(fleet, folder)
    assert not weights_sent(fleet)
    local = run("local", *words, "rounds=2", base=in_simulation(sites))
    assert records_of(folder.path) == records_of(local)
    assert load_model("device0/runs/latest").image_shape == (24, 24, 1)


def test_a_run_from_an_earlier_one_does_not_send_the_model_that_devices_hold(fleet, sites):
    deploy(fleet, *SHORT, "out=first")
    fleet.asked.clear()
    second = deploy(fleet, *SHORT, "init=first")
    first_requests = [unpack_requests(m)[1][0] for _, m in fleet.asked if trains(m, 1)]
    assert [sorted(each.content["model"]) for each in first_requests] == 3 * [
        ["head.bias", "head.weight"]
    ]
    # To find a small tensor would confirm a guess at it, and a device's own may be private.
    small = {name for name, tensor in load_file(model_on(0)).items() if tensor.numel() <= 1000}
    assert "fc3.bias" in small
    assert weights_sent(fleet) == dict.fromkeys(range(3), small)
    run("one", *SHORT, base=in_simulation(sites))
    local = run("two", *SHORT, "init=one", base=in_simulation(sites))
    assert records_of(second) == records_of(local)
    assert model_on(0).read_bytes() == (local / "models/global.safetensors").read_bytes()


def test_a_device_that_cannot_take_part_is_sent_no_weights(fleet):
    shutil.copytree("device0/data/train/one", "device0/data/train/unheard-of")
    classes = "dataset.classes=[zero,one,two,three,four,five]"
    deploy(fleet, *FROZEN, write_weights("weights.pt"), classes, "clients=3", "quorum=0.5")
    assert weights_sent(fleet).keys() == {1, 2}


def test_a_device_that_loses_its_weights_in_a_run_gets_them_again(sites):
    def lose(fleet, client, message):
        if client == 1 and trains(message, 2):
            (body,) = Path("device1/runs").glob("[0-9]*/models/frozen.safetensors")
            body.unlink()
            shutil.rmtree("device1/weights")

    words = *FROZEN, write_weights("weights.pt"), "rounds=4", "eval.every=4"
    failures = [each.get("failures") for each in metrics(deploy(Fleet(sites, lose), *words))]
    assert failures[1] == {"1": "it has lost the weights that the run started from"}
    assert failures[3] is None


def test_prune_frees_a_body_once_no_run_that_stays_has_it(fleet):
    deploy(fleet, *FROZEN, write_weights("old.pt", seed=1), "out=0")
    (old,) = Path("device0/weights").iterdir()
    for out in (1, 2):
        deploy(fleet, *FROZEN, write_weights("new.pt", seed=2), f"out={out}")
        name = Path(f"{out}/checkpoint/name-on-devices").read_text()
        Path("device0/device.toml").write_text(node_config(0, "127.0.0.1:1"))
        assert main(["deploy", "promote", name, "device0"]) == 0
    assert main(["deploy", "prune", "device0", "--yes"]) == 0
    (new,) = Path("device0/weights").iterdir()
    assert new != old
    assert new.samefile("device0/runs/latest/models/frozen.safetensors")
