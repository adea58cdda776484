"""A kit whose devices run in this process, and strategies that keep something for each client."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fedweave.cli.main import main
from fedweave.store.fleet_records import NODE_NAME, SERVER_VARIABLE
from fedweave.strategies.fedavg import FedAvg
from tests.support.fleet import Fleet, deploy
from tests.support.processes import free_port
from tests.support.runs import NORMED

BRIEF = ("rounds=1", "train.epochs=1", "train.augment=false", "secure=false", "dataset.size=16")


def fleet_of_a_kit(sites, monkeypatch):
    """Write `kit` for the sites, and return their devices."""
    fleet = Fleet(sites)
    ports = ["--address", f"127.0.0.1:{free_port()}", "--control-port", str(free_port())]
    assert main(["deploy", "init", "kit", "--devices", str(len(fleet.configs)), *ports]) == 0
    monkeypatch.setenv(SERVER_VARIABLE, str(Path("kit/server").absolute()))
    for client, config in enumerate(fleet.configs):
        fleet.key_names[client] = f"{NODE_NAME}{client}"
        config |= {"name": f"clinic-{client}", "allow": NORMED}
    return fleet


def train(fleet, out, *words):

    deploy(fleet, *BRIEF, *words, f"out={out}")
    return Path(out)


@dataclass(kw_only=True, eq=False)
class Remembering(FedAvg):
    """Keeps each client's last loss in a column, and its last bias under its number."""

    def initial_state(self):
        own = {f"bias of {c}": torch.zeros(self.layout.classes) for c in range(self.clients)}
        return super().initial_state() | {"own": own | {"losses": torch.zeros(3, self.clients)}}

    def update(self, uploads):
        super().update(uploads)
        for upload in uploads:
            self.state["own"]["losses"][:, upload.client] = upload.loss
            self.state["own"][f"bias of {upload.client}"] = upload.returned["model"]["head.bias"]


@dataclass(kw_only=True, eq=False)
class Hoarding(FedAvg):
    """Adds a part that its initial state does not show."""

    def update(self, uploads):
        super().update(uploads)
        self.state["hoard"] = {"losses": torch.tensor([upload.loss for upload in uploads])}
