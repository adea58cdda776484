import json
from pathlib import Path

import pytest

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.server_app.app import serve
from fedweave.server_app.plan import create_run
from fedweave.store.fleet_records import SERVER_VARIABLE
from fedweave.store.run_folder import RunFolder
from tests.support.fleet import Fleet
from tests.support.photos import LEARNS, NETWORK, take_photos


class Operator:
    """Has a kit, and two small sites in this process. Device 0 is the one that tests look at."""

    def __init__(self, capsys):
        self.capsys = capsys
        self.say("deploy", "init", "kit", "--devices", "2", "--address", "127.0.0.1:1")
        for client in range(2):
            take_photos(f"sites/site{client}", ("red", "green"), 15, seed=client)
        self.fleet = Fleet(Path("sites"))
        for client, config in enumerate(self.fleet.configs):
            config |= {"allow": NETWORK, "policy.share_scores": True}
            toml = f'partition-id = {client}\n[dataset]\nname = "folder"\npath = "data"\n'
            Path(f"device{client}/device.toml").write_text(toml)

    def train(self, out, *words):
        """Return the run's name on the devices."""
        usual = ("dataset=devices", "strategy=fedavg", "secure=false", "validation=0.2", *LEARNS)
        serve(self.fleet, create_run(compose_settings([*usual, *words, f"out={out}"])).folder)
        return self.name_of(out)

    def spoil(self, out, *words):
        """Train a model that has the colours the wrong way round, as the other site labels them."""
        data = Path("device1/data")
        for old, new in (("red", "x"), ("green", "red"), ("x", "green")):
            (data / old).rename(data / new)
        take_photos(data / "../more", ("red", "green"), 60, seed=99)
        for colour, label in (("red", "green"), ("green", "red")):
            for file in (data / "../more" / colour).iterdir():
                file.rename(data / label / file.name)
        return self.train(out, *words)

    def resume(self, out, **changes):
        folder = RunFolder(out)
        folder.write_settings(folder.read_settings().model_copy(update=changes))
        serve(self.fleet, folder)

    def name_of(self, out):
        return Path(out, "checkpoint/name-on-devices").read_text().strip()

    def say(self, *words):
        self.capsys.readouterr()
        assert main(list(words)) == 0, self.capsys.readouterr().err
        return self.capsys.readouterr().out

    def models(self):
        listed = json.loads(self.say("deploy", "models", "device0", "--json"))
        return {each["run"]: each for each in listed}

    def decision(self):
        return json.loads(self.say("deploy", "status", "kit", "--json"))["devices"][0]["decision"]

    @property
    def in_service(self):
        return str(Path("device0/runs/latest").readlink())

    def served_bits(self):
        return {
            f.parent.name: f.read_bytes() for f in Path("device0/runs/latest/models").rglob("*.*")
        }


@pytest.fixture
def operator(capsys, monkeypatch, _no_waiting):
    monkeypatch.setenv(SERVER_VARIABLE, str(Path("kit/server").absolute()))
    monkeypatch.setattr("fedweave.deployment.status.online_clients", lambda _: None)
    monkeypatch.setattr("fedweave.comparisons.reports.classes.can_plot", lambda *_, **__: False)
    return Operator(capsys)
