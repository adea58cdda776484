"""FedAPA's premise: does its proxy loss stand for a client's true loss on validation data?

No server could measure this, since it takes a client's data and head beside all the bodies. So the
two halves are driven here by hand, in one process. Takes the words of `fedweave run`.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median
from tempfile import TemporaryDirectory

import torch
from scipy.stats import pearsonr, spearmanr
from torch import Tensor

from fedweave.client_app.runtime import Seat
from fedweave.client_app.workspace import Workspace
from fedweave.conf.compose import compose_settings
from fedweave.server_app.plan import create_run, make_plan
from fedweave.settings.run import Settings
from fedweave.strategies import Bundle, Tensors, Upload
from fedweave.strategies.base.roster import Member, sample_clients
from fedweave.strategies.fedapa import FedAPA

SETTING = ("experiment=fedapa_paper", "validation=0.1", "train.native=true")
WARM_UP = 5  # rounds, until nearly every client has a body and a head of its own
FEWEST_VALIDATION_IMAGES = 20


@dataclass(frozen=True)
class Turn:
    """One client's round. The true loss is that of a mix under the head that it held before."""

    client: int
    proxy_loss: float
    true_loss: float
    step_helps: bool  # the true loss is lower than after the post-processing alone
    agreement: float  # the correlation, over the peers' weights, of the two losses' gradients


def observe(settings: Settings) -> Iterator[Turn]:
    create_run(settings)
    plan, space = make_plan(settings), Workspace(settings)
    server = plan.strategy
    assert isinstance(server, FedAPA)
    seats = [space.seat(client) for client in range(settings.clients)]
    members = [Member(seat.client, len(seat.data.train), 0, 0, {}) for seat in seats]
    server.begin(plan.model.initial, members)
    states: dict[int, Bundle] = {}
    for number in range(1, settings.rounds + 1):
        sampled = sample_clients(server.trainers, settings.participation, settings.seed, number)
        uploads = []
        for client, sent in zip(sampled, server.send_to_each(sampled), strict=True):
            seat, before = seats[client], states.get(client, {})
            seat.learner.begin(seat.data, client, settings.seed, number, "train")
            returned, states[client] = seat.half.train(seat.learner, sent, before)
            uploads.append(Upload(client, len(seat.data.train), 0.0, sent, returned))
            if (
                number > WARM_UP
                and before
                and len(seat.data.validation) >= FEWEST_VALIDATION_IMAGES
            ):
                yield _measure(server, uploads[-1], seat, before["head"])
        server.update(uploads)


def _measure(server: FedAPA, upload: Upload, seat: Seat, head: Tensors) -> Turn:
    packing, client = server.packing, upload.client
    ((images, labels),) = seat.data.validation.batches(len(seat.data.validation))
    trained = packing.pack(upload.returned["model"])
    seat.learner.network.eval()

    def true_loss(weights: Tensor) -> Tensor:
        body = packing.unpack(weights @ server.models)
        return seat.learner.cross_entropy(images, labels, weights=body | head)

    weights = server.mixing()[client].clone().requires_grad_()
    proxy = (trained - weights @ server.models)[packing.trainable].square().sum() / 2
    true = true_loss(weights)
    peers = torch.arange(server.clients) != client
    slopes = (torch.autograd.grad(loss, weights)[0][peers] for loss in (proxy, true))
    stepped, unstepped = (
        true_loss(server.constrain(row, [client])[0]).item()
        for row in (server.step([upload]), server.mixing()[[client]])
    )
    return Turn(client, proxy.item(), true.item(), stepped < unstepped, pearsonr(*slopes).statistic)


def summarize(turns: list[Turn]) -> dict[str, float]:
    def follows(client: int) -> float:
        own = [(turn.proxy_loss, turn.true_loss) for turn in turns if turn.client == client]
        return float(spearmanr(own).statistic)

    return {
        "turns": len(turns),
        "rank correlation of the losses over rounds, median client": median(
            map(follows, {turn.client for turn in turns})
        ),
        "correlation of their gradients over peers, median turn": median(
            turn.agreement for turn in turns
        ),
        "share of steps that lower the true loss": fmean(turn.step_helps for turn in turns),
    }


def main() -> None:
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        settings = compose_settings([*SETTING, *sys.argv[1:], "device=cpu", f"out={folder}"])
        for name, figure in summarize(list(observe(settings))).items():
            print(f"{name}: {figure:.3g}")


if __name__ == "__main__":
    main()
