"""Plays the life of one fleet of three real SuperNodes, from its first run to pruning."""

import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedweave import load_model
from fedweave.cli.main import main
from fedweave.datasets.identities import content_key
from fedweave.store.splits import StoredSplit, Use
from tests.support.kit import Site
from tests.support.photos import (
    COLOURS,
    LEARNS,
    WITNESS_FILE,
    WITNESSED,
    fingerprint,
    take_photos,
)
from tests.support.processes import PATIENCE, flower_environment, kill_all, started
from tests.support.runs import summary

pytestmark = [pytest.mark.deployment, pytest.mark.slow, pytest.mark.exhaustive]

DEVICES = range(3)
ON_SITE = ("engine=flower", "engine.connection=site", "strategy=fedavg", "validation=0.2")


class Life(Site):
    def __init__(self, folder, capsys):
        super().__init__(folder / "kit", flower_environment(folder / "home"))
        self.capsys, self.names = capsys, {}
        self.devices = [self.kit.device_folder(client).path for client in DEVICES]
        self.tested = set()

    def train(self, out, *words):
        """Run, and return what the server's status says that each device did with its model."""
        words = (*ON_SITE, *LEARNS[1:], f"model={WITNESSED}", "train.augment=false", *words)
        with started("run", *words, f"out={out}", env=self.env) as launcher:
            assert launcher.wait(2 * PATIENCE) == 0, Path("process.log").read_text()
        self.names[out] = name = Path(out, "checkpoint/name-on-devices").read_text().strip()
        status = json.loads(self.deploy("status", "kit", "--json"))["devices"]
        taking_part = [each for each in status if not each["revoked"]]
        for client in (each["device"] for each in taking_part):
            self.note_test_images(client, name, summary(out)["client_images"]["test"][client])
        assert {each["decision"]["run"] for each in taking_part} == {name}
        return [each["decision"]["outcome"] for each in taking_part]

    def note_test_images(self, client, name, count):
        split = StoredSplit.load(self.devices[client] / "runs" / name)
        keys = set(split.keys[split.uses == Use.TESTED].tolist())
        found = [each for each in self.photos(client) if content_key(each) in keys]
        assert len(found) == count > 0
        self.tested |= set(map(fingerprint_of, found))

    def photos(self, client):
        return list((self.devices[client] / "data").rglob("*.png"))

    def swap_labels(self, client):
        data = self.devices[client] / "data"
        for old, new in (("red", "x"), ("green", "red"), ("x", "green")):
            (data / old).rename(data / new)

    def deploy(self, *words):
        self.capsys.readouterr()
        assert main(["deploy", *words]) == 0, self.capsys.readouterr().err
        return self.capsys.readouterr().out

    def answers(self, client):
        """What the model in service calls a new photo of each colour."""
        model = load_model(self.devices[client] / "runs/latest", trust=WITNESSED)
        return model.predict([np.full((8, 8, 3), each, np.uint8) for each in COLOURS.values()])

    def with_models(self, client):
        runs = self.devices[client] / "runs"
        return {
            out for out, name in self.names.items() if any((runs / name).rglob("*.safetensors"))
        }


def fingerprint_of(photo):
    with Image.open(photo) as image:
        return fingerprint(np.asarray(image)[..., 0])


@pytest.fixture
def life(tmp_path, capsys):
    life = Life(tmp_path, capsys)
    yield life
    kill_all(life.env)


def test_a_fleet_learns_more_resists_a_bad_run_loses_a_site_and_is_pruned(life):
    life.start_server()
    for client, folder in enumerate(life.devices):
        take_photos(folder / "data", ("red", "green"), 15, seed=client)
        life.configure(client, 'allow = ""', f'allow = "{WITNESSED}"')
        life.start_device(client)
    assert life.train("first", "clients=3") == ["promoted"] * 3
    assert summary("first")["masked"]
    assert life.answers(0)[:2] == ["red", "green"] != life.answers(0)[1:]

    for client, folder in enumerate(life.devices):
        take_photos(folder / "data", ("red", "green"), 5, seed=10 + client)
        take_photos(folder / "data", ["blue"], 20, seed=10 + client)
    assert life.train("better", "init=first", "rounds=2") == ["promoted"] * 3
    assert life.answers(0) == ["red", "green", "blue"]

    # Two sites confuse two folders. Only the third can see that the model has become worse.
    for client in (1, 2):
        life.swap_labels(client)
    assert life.train("worse", "init=better", "rounds=2") == ["worse", "promoted", "promoted"]
    assert f"run {life.names['worse']} is clearly worse" in life.log(0)
    assert (life.answers(0), life.answers(1)) == (
        ["red", "green", "blue"],
        ["green", "red", "blue"],
    )
    life.swap_labels(1)
    with chdir(life.devices[1]):
        life.deploy("rollback")
    assert life.answers(1) == ["red", "green", "blue"]

    said = life.deploy("withdraw", "kit", "2", "--yes")
    assert all(str(Path(out).absolute()) in said for out in life.names)
    assert life.train("without", "rounds=2") == ["promoted"] * 2
    assert life.with_models(2) == {"first", "better", "worse"}

    for folder in ("kit", str(life.devices[0])):
        life.deploy("prune", folder, "--yes")
    assert life.with_models(0) == {"first", "better", "without"}  # `better` starts from `first`
    assert {out for out in life.names if Path(out, "models/global.safetensors").exists()} == {
        *("better", "worse", "without")  # the server has not heard of device 1's rollback
    }
    life.deploy("rollback", str(life.devices[0]))
    assert (life.devices[0] / "runs/latest").resolve().name == life.names["better"]
    assert life.answers(0) == ["red", "green", "blue"]

    for client, folder in enumerate(life.devices):
        trained = set(map(int, (folder / WITNESS_FILE).read_text().split()))
        own = set(map(fingerprint_of, life.photos(client)))
        assert len(own & trained) >= 38  # of 60, less a fifth for tests and then for validation
        assert not trained & life.tested
