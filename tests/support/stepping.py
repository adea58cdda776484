"""A strategy whose every update is known beforehand, as a user would write one."""

from dataclasses import dataclass

import torch

from fedweave.strategies import ClientHalf, SummingServer

STEPPING = (
    "strategy=fedavg",
    f"strategy.server={__name__}.Walk",
    f"strategy.client={__name__}.Stepper",
)


@dataclass(kw_only=True, eq=False)
class Walk(SummingServer):
    """Averages one number, and logs it."""

    personal = False

    def initial_state(self):
        return {"walk": {"place": torch.zeros(1)}}

    def upload_form(self):
        return self.initial_state()

    def send(self, client):
        return self.state

    def apply(self, total):
        self.state = {"walk": total.mean("walk")}

    def figures(self):
        return {"place": float(self.state["walk"]["place"])}


@dataclass(frozen=True, kw_only=True)
class Stepper(ClientHalf):
    """Adds its number plus 1, and computes nothing. So its time is that of its links."""

    def train(self, learner, received, state):
        return {"walk": {"place": received["walk"]["place"] + learner.client + 1}}, {}

    def model(self, learner, received, state):
        return {}


class Unclear(Walk):
    """Is sent back weights that it never sent."""

    def upload_form(self):
        return {"step": dict(self.initial)}
