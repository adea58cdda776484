"""What `runs/latest` points to on a device, as runs end, go on and fail."""

import json
import shutil
from pathlib import Path

import pytest

from fedweave.cli.main import main
from fedweave.store.service import Service
from tests.formats.write import NETWORK as OF_RELEASE
from tests.store.released import RELEASES, contents, unpack
from tests.support.fleet import Fleet, kinds, trains
from tests.support.photos import NETWORK, take_photos
from tests.support.runs import refusal

CONCLUDE, SAVE = "query.conclude", "evaluate.save_model"


def test_a_worse_model_is_held_back_until_the_owner_overrules(operator, capsys):
    good = operator.train("good")
    assert (operator.in_service, operator.decision()["outcome"]) == (good, "promoted")
    assert "no model that was in service before" in refusal(capsys, "deploy", "rollback", "device0")
    bad = operator.spoil("bad")
    assert f"run {bad} is clearly worse" in capsys.readouterr().err
    assert operator.in_service == good
    assert operator.decision() == {
        "outcome": "worse",
        "run": bad,
        "folder": str(Path("bad").absolute()),
    }
    assert "device 0 kept its model, since the new one" in operator.say("deploy", "status", "kit")
    listed = operator.models()
    # 30 photos, of which a fifth are for testing, and a fifth of the rest validate.
    assert [
        (listed[run]["state"], listed[run]["right"], listed[run]["images"]) for run in (good, bad)
    ] == [
        ("in service", 5, 5),
        ("held back", 0, 5),
    ]
    assert "strategy=fedavg" in operator.say("deploy", "models", "device0")
    sent = json.loads(Path("device0/sent.jsonl").read_text().splitlines()[-1])
    assert (sent["values"], sent["tensors"], sent["texts"]) == (["outcome"], [], ["worse"])

    operator.say("deploy", "promote", f"device0/runs/{bad}", "device0")
    assert operator.in_service == bad
    operator.say("deploy", "rollback", "device0")
    assert operator.in_service == good
    assert "has no run '../data'" in refusal(capsys, "deploy", "promote", "../data", "device0")


def test_a_new_class_and_another_size_are_compared_and_a_resume_undoes_no_rollback(operator):
    first = operator.train("first")
    for client in range(2):
        take_photos(f"device{client}/data", ["blue"], 15, seed=10 + client)
    second = operator.train("second", "dataset.size=6", "dataset.channels=3")
    assert operator.in_service == second
    right, images = (operator.models()[second][key] for key in ("right", "images"))
    assert right == images
    assert f"before it {images} of" not in operator.models()[second]["reason"]  # which lacks blue
    operator.say("deploy", "rollback", "device0")
    before = contents(f"device0/runs/{second}/models")
    operator.resume("second")
    assert operator.in_service == first
    assert contents(f"device0/runs/{second}/models") == before


def test_a_class_that_has_gone_is_named(operator):
    take_photos("device1/data", ["blue"], 15, seed=10)
    operator.train("first")
    shutil.rmtree("device1/data/blue")
    second = operator.train("second")
    assert operator.in_service == second
    assert "no longer has the class blue" in operator.models()[second]["reason"]


def test_a_run_that_lost_the_sites_only_update_does_not_replace_its_model(operator):
    good = operator.train("good", "strategy=local")
    operator.fleet.before = lambda _, client, message: client == 0 and trains(message, 1)
    operator.train("lost", "strategy=local", "deadline=0.05", "quorum=0.5")
    assert (operator.in_service, operator.decision()["outcome"]) == (good, "worse")


def test_without_validation_images_the_model_stays(operator):
    first = operator.train("first", "validation=0")
    operator.train("second", "validation=0")
    assert (operator.in_service, operator.decision()["outcome"]) == (first, "unjudged")


def test_a_lengthened_run_never_rewrites_the_model_in_service(operator):
    name = operator.train("run")
    bits, seen = operator.served_bits(), []

    def watch(client, message, reply):
        if client == 0 and SAVE in kinds(message):
            seen.append(operator.served_bits())

    operator.fleet.after = watch
    operator.resume("run", rounds=2)
    assert seen
    assert all(each == bits for each in seen)
    assert (operator.in_service, operator.served_bits() != bits) == (name, True)
    operator.say("deploy", "rollback", "device0")
    assert (operator.in_service, operator.served_bits()) == (f"{name}.1", bits)


@pytest.mark.parametrize("missed", [SAVE, CONCLUDE])
def test_a_device_that_missed_the_end_gets_it_from_a_resume(operator, missed):
    first, fleet = operator.train("first"), operator.fleet

    def leave(client, message, reply):
        last_before = "train" if missed == SAVE else SAVE
        if client == 0 and kinds(message) == [last_before]:
            fleet.online.discard(0)

    fleet.after = leave
    second = operator.train("second", "quorum=0.5")
    assert (operator.in_service, operator.decision()["outcome"]) == (first, "missed")
    assert operator.models()[second]["state"] == "unfinished"
    fleet.online, fleet.after = {0, 1}, lambda *_: None
    operator.resume("second")
    assert (operator.in_service, operator.decision()["outcome"]) == (second, "promoted")


def test_a_device_that_dies_as_it_promotes_serves_a_whole_model_and_can_roll_back(operator):
    first = operator.train("first")

    def die(*_):
        raise OSError("the power is cut")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Service, "_point_at", die)
        second = operator.train("second")
    assert operator.in_service == first
    assert Service(Path("device0/runs")).previous() is None
    operator.resume("second")
    assert operator.in_service == second
    operator.say("deploy", "rollback", "device0")
    assert operator.in_service == first


def test_a_damaged_model_is_replaced_and_never_put_back(operator, capsys):
    first = operator.train("first")
    for file in Path("device0/runs/latest/models").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert operator.train("second") == operator.in_service
    assert operator.models()[first]["state"] == "damaged"
    assert "is damaged" in refusal(capsys, "deploy", "rollback", "device0")


def test_under_a_budget_the_server_does_not_learn_the_verdict(operator):
    name = operator.train("private", "privacy.epsilon=8", "train.epochs=1")
    assert (operator.in_service, operator.decision()["outcome"]) == (name, "private")


def test_a_folder_that_was_copied_without_its_link_keeps_its_model(operator):
    operator.train("first")
    bits = operator.served_bits()
    shutil.copytree("device0", "copy")  # which follows the link, as scp does
    shutil.rmtree("device0")
    Path("copy").rename("device0")
    operator.spoil("bad")
    assert (operator.served_bits(), operator.decision()["outcome"]) == (bits, "worse")


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_device_lists_its_model_without_a_write(release, capsys):
    unpack(release)
    before = contents("kit")
    assert main(["deploy", "models", "kit/devices/0", "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert listed["state"] == "in service"
    assert listed["run"] == Path("kit/devices/0/runs/latest").resolve().name
    assert contents("kit") == before


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_model_outlasts_its_lengthened_run_and_is_compared(release, operator):
    for folder in ("kit", "device0", "device1"):
        shutil.rmtree(folder)
    unpack(release)
    operator.fleet = Fleet(Path("data/photos"))
    for client, config in enumerate(operator.fleet.configs):
        config |= {"allow": f"{OF_RELEASE} {NETWORK}", "policy.share_scores": True}
        shutil.copytree(f"kit/devices/{client}/runs", f"device{client}/runs", symlinks=True)
    name, bits = operator.in_service, operator.served_bits()
    operator.resume("on_devices", rounds=3)
    assert (operator.in_service, operator.served_bits()) == (f"{name}.0", bits)
    assert operator.decision()["outcome"] in ("worse", "unjudged")  # it has two validation images
    new = operator.train("new", "validation=0.5")
    assert "the model before it" in operator.models()[new]["reason"]
