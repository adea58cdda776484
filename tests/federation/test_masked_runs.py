"""Simulated runs with `secure=true`. `test_masked_devices.py` has those on devices."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from fedweave.cli.main import main
from fedweave.engines.local import FIRST_NODE_ID
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.mask_messages import MASKED, MaskOrder
from fedweave.server_app.app import serve
from fedweave.store.run_folder import RunFolder
from fedweave.strategies.fedavg import FedAvg
from tests.federation.test_sums import NEED_SINGLE_UPLOADS
from tests.support.federation import TappedGrid, is_training, run_on, step_of
from tests.support.runs import (
    SMALL,
    STRATEGIES,
    metrics,
    mostly_exhaustive,
    outcome,
    refusal,
    run,
    saved_bits,
    summary,
    without_costs,
    words_for,
)
from tests.support.sites import CLASSES, in_simulation, write_sites

TINY = (*SMALL, "dataset=digits", "strategy=fedavg", "rounds=2")
SUMMING = sorted(set(STRATEGIES) - NEED_SINGLE_UPLOADS - {"closed_form"})


@dataclass(kw_only=True, eq=False)
class TellsClientsApart(FedAvg):
    def send(self, client):
        return {"model": {name: each + client for name, each in self.state["model"].items()}}

    def apply(self, total):
        super().apply(total)


def results(folder):
    """All that masks must leave as it is. They do make the uploads larger."""
    return saved_bits(folder), [each | {"bytes_up": 0} for each in without_costs(metrics(folder))]


def both(*words):
    """The same run with masks and without."""
    masked, plain = run("masked", *words, "secure=true", base=TINY), run("plain", *words, base=TINY)
    assert (summary(masked)["masked"], summary(plain)["masked"]) == (True, False)
    return masked, plain


def client_of(request):
    return request.metadata.dst_node_id - FIRST_NODE_ID


@pytest.mark.parametrize("strategy", mostly_exhaustive(SUMMING, "fedprior", "dbe", "fedproto"))
def test_masks_change_no_bit(strategy):
    masked, plain = both(*words_for(strategy))
    assert results(masked) == results(plain)
    assert not RunFolder(masked).masks.exists()


@pytest.mark.parametrize(
    "words",
    [
        ("clients=7", "faults.dropout=0.2", "rounds=3"),
        ("faults.corrupt=0.25", "faults.kind=nans"),
        ("faults.corrupt=0.25", "faults.kind=sign_flip"),
        ("strategy=fedprior", "clients=5", "partition.newcomers=0.2", "eval.after_training=true"),
        ("clients=6", "participation=0.5", "transfer=float16", "eval.every=2"),
    ],
    ids=lambda words: words[1],
)
@pytest.mark.exhaustive
def test_masks_change_no_bit_under_other_settings(words):
    masked, plain = both(*words)
    assert results(masked) == results(plain)
    loses_some = "faults.dropout=0.2" in words or "faults.kind=nans" in words
    assert bool(summary(masked)["lost_updates"]) == loses_some


@pytest.mark.parametrize("strategy", mostly_exhaustive(["dbe", "fedcp", "fedprior"], "dbe"))
@pytest.mark.exhaustive
def test_a_site_with_only_test_images_is_scored_as_without_masks(strategy):
    sites = write_sites("sites", (*CLASSES, CLASSES[0]))
    shutil.rmtree(sites / "site3/train")
    words = *in_simulation(sites), f"strategy={strategy}", "rounds=1", "train.epochs=1"
    assert results(run("masked", "secure=true", base=words)) == results(run("plain", base=words))
    assert metrics("masked")[0]["client_accuracy"][3] is not None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_worker_processes_give_the_same_bits():
    pooled = run("pooled", "secure=true", "engine.workers=2", base=TINY)
    assert results(pooled) == results(run("plain", base=TINY))


def test_no_update_loss_or_statistic_travels_beside_the_masks():
    seen = []
    grid = TappedGrid(4, lambda request, reply: seen.append((request, reply)) or reply)
    run_on(grid, "run", "strategy=dbe", "secure=true", base=TINY)
    assert {part for _, reply in seen for part in reply.content.array_records} == {MASKED}
    told = {key for _, reply in seen for key in reply.content.get("metrics", ())}
    assert not [key for key in told if any(word in key for word in ("loss", "classes", "bins"))]
    uploads = [reply for request, reply in seen if is_training(request)]
    assert len(uploads) == 8
    for reply in uploads:  # uniform bytes have a mean of 127.5, and a deviation of 73.9
        data = reply.content[MASKED]["words"].numpy().view(np.uint8)
        assert abs(data.mean(axis=0) - 127.5).max() < 6 * 73.9 / math.sqrt(len(data))


@pytest.mark.parametrize(
    ("step", "is_in_the_sum"),
    [("keys", False), ("shares", False), ("upload", False), ("confirmation", True)],
)
def test_a_client_may_be_lost_at_any_step(step, is_in_the_sum):
    def lose(request, reply):
        return None if (client_of(request), step_of(request)) == (1, (step, "train", 2)) else reply

    def lose_upload(request, reply):
        return None if is_training(request, 1, 2) and not is_in_the_sum else reply

    words = "strategy=fedper", "deadline=600"
    masked = run_on(TappedGrid(4, lose), "masked", *words, "secure=true", base=TINY)
    plain = run_on(TappedGrid(4, lose_upload), "plain", *words, base=TINY)
    assert saved_bits(masked) == saved_bits(plain)
    assert metrics(masked)[1].get("failures") == (
        None if is_in_the_sum else {"1": protocol.TOO_LATE}
    )


def test_a_round_with_too_few_uploads_is_never_unmasked():
    steps = []

    def lose(request, reply):
        steps.append(step_of(request))
        return None if is_training(request, server_round=2) and client_of(request) < 3 else reply

    with pytest.raises(RunError, match="Round 2: 3 of 6 answered, and a masked sum needs 4"):
        run_on(TappedGrid(6, lose), "run", "clients=6", "secure=true", "deadline=600", base=TINY)
    assert steps.count(("upload", "train", 2)) == 3 * 6
    assert {step for step, *slot in filter(None, steps) if slot == ["train", 2]} == {
        *("keys", "shares", "upload")
    }


def test_clients_are_told_the_quorum_as_the_fewest_survivors():
    least = set()

    def lose(request, reply):
        if is_training(request):
            least.add(MaskOrder.of(request).ask.setup.needed(5))
        return None if is_training(request, 0) else reply

    words = "clients=5", "quorum=0.9", "secure=true", "deadline=600"
    with pytest.raises(RunError, match=r"4 of 5 answered, and quorum=0\.9 needs 5"):
        run_on(TappedGrid(5, lose), "run", *words, base=TINY)
    assert least == {5}


@pytest.mark.exhaustive
def test_a_resumed_simulation_draws_the_faults_of_an_unbroken_one():
    def die(request, reply):
        if step_of(request) == ("confirmation", "scores", 2):
            raise KeyboardInterrupt
        return reply

    words = "clients=7", "faults.dropout=0.2", "rounds=3", "secure=true", "strategy=dbe"
    with pytest.raises(KeyboardInterrupt):
        run_on(TappedGrid(7, die), "run", *words, base=TINY)
    serve(TappedGrid(7), RunFolder("run"))
    assert outcome("run") == outcome(run("unbroken", *words, base=TINY))


def test_a_round_draws_at_least_three_clients_and_says_so(capsys):
    folder = run("run", "secure=true", "clients=6", "participation=0.2", base=TINY)
    assert [record["sampled"] for record in metrics(folder)] == [3, 3]
    shown = capsys.readouterr().out
    assert "draws more than participation asks" in shown
    assert "waits for all 3 of its clients" in shown


def test_two_clients_still_mask_and_are_told_what_that_leaves(capsys):
    masked, plain = both("clients=2")
    assert results(masked) == results(plain)
    assert capsys.readouterr().out.count("each can work out the other's update") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["strategy=fedapa"], "strategy=fedapa needs each client's own upload"),
        (["strategy=centralized"], "is not federated"),
        (["privacy.noise_multiplier=1"], "has the server clip each upload"),
        (["clients=1"], "no others to hide behind"),
        (["partition.newcomers=0.5"], "needs 3 clients with training data, and the run has 2"),
    ],
)
def test_what_cannot_be_masked_is_refused(capsys, words, message):
    assert message in refusal(capsys, "run", *TINY, *words, "secure=true", "out=run")
    assert not Path("run").exists()


def test_a_method_that_sends_clients_different_models_is_stopped(capsys):
    server = f"strategy.server={__name__}.TellsClientsApart"
    assert main(["run", *TINY, server, "secure=true", "engine.workers=0", "out=run"])
    assert "other tensors than the rest" in capsys.readouterr().err
