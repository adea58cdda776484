"""Runs of the methods that are given only the total of a round's uploads."""

import gc
import tracemalloc
from dataclasses import dataclass, replace
from pydoc import locate

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from fedweave.conf.compose import CONFIG_DIR, compose_settings
from fedweave.core.tensors import count_bytes
from fedweave.engines.local import FIRST_NODE_ID, LocalGrid
from fedweave.engines.pool import InProcess
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.codecs.uploads import payload_name
from fedweave.server_app.app import serve
from fedweave.server_app.plan import create_run
from fedweave.strategies import Layout, average
from fedweave.strategies.fedavg import FedAvg
from fedweave.strategies.replies import Responder
from tests.federation.test_failures import SPOILERS, one_bad_value, only, replacing
from tests.support.federation import TappedGrid, is_training, run_on
from tests.support.learning import opened, play_round, random_weights, tiny_network
from tests.support.runs import SMALL, STRATEGIES, metrics, outcome, run, saved_bits, summary

NEED_SINGLE_UPLOADS = {
    *("apple", "centralized", "cfl", "fedamp", "fedapa", "fedapa_plus", "fedapa_prior", "fedgh"),
    *("fedmedian", "fedpac", "fedtrimmedavg", "ifca", "multikrum", "pfedgraph", "pfedhn", "pfedla"),
}
POOLED = {"train_loss", "accuracy", "validation_accuracy", "validation_loss", "macro_f1"}
FEDAVG = ("strategy=fedavg", "rounds=2")


@dataclass(kw_only=True, eq=False)
class Looking(FedAvg):
    def update(self, uploads):
        assert [upload.client for upload in uploads] == [0, 1, 2, 3]
        assert_close(uploads[0].sent["model"], self.state["model"], rtol=0, atol=0)
        super().update(uploads)


@dataclass(kw_only=True, eq=False)
class PlainMean(FedAvg):
    def update(self, uploads):
        self.state["model"] = average([up.returned["model"] for up in uploads], [1] * len(uploads))


def global_model(folder):
    return load_file(folder / "models/global.safetensors")


def test_the_methods_that_need_only_sums_say_so():
    layout, single = Layout.of(tiny_network(norm=True)), set()
    for name in STRATEGIES:
        server = yaml.safe_load((CONFIG_DIR / "strategy" / f"{name}.yaml").read_bytes())["server"]
        if not locate(server)(layout=layout, clients=2).needs_only_sums:
            single.add(name)
    assert single == NEED_SINGLE_UPLOADS


@pytest.mark.parametrize(
    "method", ["update", "send", "send_to_each", "send_for_scoring", "statistics_form"]
)
def test_a_subclass_that_may_tell_clients_apart_is_not_summed(method):
    layout, statistics = Layout.of(tiny_network()), {"own": {"x": torch.zeros(1)}}
    changed = type("Changed", (FedAvg,), {method: lambda *_: statistics})
    assert not changed(layout=layout, clients=2).needs_only_sums
    assert type("Same", (FedAvg,), {})(layout=layout, clients=2).needs_only_sums


@pytest.mark.parametrize("transfer", ["float32", "float16"])
def test_the_model_is_the_mean_of_what_was_uploaded(transfer):
    uploads, sizes, losses = [], [], []

    def tap(request, reply):
        if is_training(request):
            found = protocol.read_bundle(reply, transfer)
            changes = found.get(payload_name("model"), {})  # float16 sends 1,024 times the change
            start = plan.strategy.state["model"]
            uploads.append(found["model"] | {n: start[n] + c / 1024 for n, c in changes.items()})
            sizes.append(reply.content["metrics"]["num-examples"])
            losses.append(sizes[-1] * reply.content["metrics"]["train-loss"])
        return reply

    words = (*SMALL, *FEDAVG, "rounds=1", f"transfer={transfer}", "out=run")
    plan = create_run(compose_settings(words))
    serve(TappedGrid(4, tap), plan.folder, plan)
    for name, found in plan.strategy.state["model"].items():
        weighted = (n * upload[name].double() for n, upload in zip(sizes, uploads, strict=True))
        assert_close(found, (sum(weighted) / sum(sizes)).float(), rtol=2e-7, atol=1e-10)
    assert metrics("run")[0]["train_loss"] == pytest.approx(sum(losses) / sum(sizes), rel=1e-12)


class Backwards(TappedGrid):
    def send_and_receive(self, messages, *, timeout=None):
        return super().send_and_receive(messages, timeout=timeout)[::-1]


@pytest.mark.parametrize("strategy", ["fedprior", "dbe", "fedproto"])
def test_the_order_of_the_replies_changes_no_bit(strategy):
    words = (f"strategy={strategy}", "rounds=2")
    assert outcome(run_on(Backwards(4), "back", *words)) == outcome(run("forth", *words))


class Weighing(LocalGrid):
    """Notes the bytes that the process holds whenever the server has read an upload of round 2."""

    def __init__(self, clients):
        super().__init__(InProcess(), clients)
        self.held = []

    def send_and_receive(self, messages, *, timeout=None):
        for reply in super().send_and_receive(messages, timeout=timeout):
            is_upload = reply.metadata.message_type == "train" and reply.metadata.group_id == "2"
            if is_upload and not tracemalloc.is_tracing():
                tracemalloc.start()
            yield reply
            if is_upload:
                self.held.append(self._weigh())
        tracemalloc.stop()

    def _weigh(self):
        """tracemalloc sees messages and arrays, but no tensors."""
        found = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor)
        tensors = sum({each.data_ptr(): each.nbytes() for each in found}.values())
        return tensors + tracemalloc.get_traced_memory()[0]


@pytest.mark.parametrize(("strategy", "least", "most"), [("fedprior", -1, 1), ("fedmedian", 9, 12)])
def test_the_server_holds_no_upload_unless_its_method_needs_each(strategy, least, most):
    grid, many = Weighing(12), ("clients=12", "partition.alpha=9", "rounds=2", "eval.every=2")
    folder = run_on(grid, "run", f"strategy={strategy}", *many)
    assert len(grid.held) == 12
    models = (grid.held[-1] - grid.held[1]) / count_bytes({"model": global_model(folder)})
    assert least < models < most


TOO_LARGE = {"has reached 5e+03, and a sum has room for 1024": replacing(one_bad_value(5000))}


@pytest.mark.parametrize("reason", SPOILERS | TOO_LARGE)
def test_a_bad_upload_stops_a_summed_run_and_is_named(reason):
    spoil = only((SPOILERS | TOO_LARGE)[reason], client=2)
    with pytest.raises(RunError, match=r"(?i)round 1.*Client 2") as raised:
        run_on(TappedGrid(4, spoil), "run", *FEDAVG)
    assert reason in str(raised.value)


def test_a_spoiled_upload_leaves_nothing_in_the_sum():
    faults = ("faults.corrupt=0.25", "faults.kind=nans")
    spoiled = run("spoiled", *FEDAVG, *faults)
    (client,) = summary(spoiled)["clients_with_lost_updates"]
    lost = TappedGrid(4, only(lambda *_: None, client=client))
    assert saved_bits(spoiled) == saved_bits(run_on(lost, "lost", *FEDAVG, *faults, "deadline=600"))


def test_a_round_that_is_asked_again_starts_its_sum_anew():
    unanswered = iter([True])
    grid = TappedGrid(4, only(lambda _, reply: None if next(unanswered, False) else reply))
    again = run_on(grid, "again", *FEDAVG, "quorum=1", "deadline=600")
    assert saved_bits(again) == saved_bits(run("once", *FEDAVG))


def test_a_subclass_with_its_own_update_gets_each_upload():
    summed, ours = run("summed", *FEDAVG), f"strategy.server={__name__}"
    assert outcome(run("looking", *FEDAVG, f"{ours}.Looking"))[1] == outcome(summed)[1]
    assert_close(global_model(summed.with_name("looking")), global_model(summed), rtol=0, atol=0)
    plain = global_model(run("plain", *FEDAVG, f"{ours}.PlainMean"))
    assert not torch.equal(plain["conv1.bias"], global_model(summed)["conv1.bias"])


@pytest.mark.parametrize("scale", [1, 1e20])
def test_a_subclass_may_pass_on_uploads_with_weights_and_parts_of_its_own(scale):
    class Reweighting(FedAvg):
        def update(self, uploads):
            first, second = uploads
            second = replace(second, returned={"model": second.returned["model"]})
            super().update([replace(first, examples=3e-9), replace(second, examples=1e-9)])

    one, other = ({n: scale * t for n, t in random_weights(seed).items()} for seed in (1, 2))
    server = opened(Reweighting, [5, 5])
    play_round(server, {0: {"extra": {"x": torch.ones(2)}, "model": one}, 1: {"model": other}})
    expected = {name: 0.75 * one[name] + 0.25 * other[name] for name in one}
    assert_close(server.state["model"], expected, rtol=1e-6, atol=1e-7 * scale)


def keeping_scores(monkeypatch, *clients):
    monkeypatch.setattr(Responder, "shares_scores", property(lambda own: own.client not in clients))


def test_without_masks_a_site_that_keeps_its_scores_tells_only_its_sizes(monkeypatch):
    told, everyone = [], metrics(run("all", *FEDAVG))[-1]

    def tap(request, reply):
        if (request.metadata.message_type, reply.metadata.src_node_id) == (
            "evaluate",
            FIRST_NODE_ID + 1,
        ):
            told.append(set(reply.content["metrics"]))
        return reply

    keeping_scores(monkeypatch, 1)
    folder = run_on(TappedGrid(4, tap), "run", *FEDAVG)
    assert told == [{"test-examples", "validation-examples", "keeps-scores"}] * 2
    last, sizes = metrics(folder)[-1], summary(folder)["client_images"]["test"]
    shown = [None if at == 1 else each for at, each in enumerate(everyone["client_accuracy"])]
    assert (last["client_accuracy"], last["scores_withheld"]) == (shown, [1])
    right = sum(shown[at] * sizes[at] for at in (0, 2, 3))
    assert last["accuracy"] == pytest.approx(right / (sum(sizes) - sizes[1]))
    assert summary(folder)["selected_round"]


def test_a_run_without_masks_or_scores_finishes_and_claims_no_accuracy(monkeypatch):
    keeping_scores(monkeypatch, 0, 1, 2, 3)
    result = summary(run("run", *FEDAVG))
    assert (result["status"], result["accuracy"], result["selected_round"]) == (
        "finished",
        None,
        None,
    )


@pytest.mark.parametrize("keeping", [(1,), (0, 1, 2, 3)])
def test_under_masks_the_totals_select_the_round_and_no_site_tells_if_one_keeps_its_scores(
    keeping, monkeypatch
):
    def pooled(folder):
        return [{k: v for k, v in each.items() if k in POOLED} for each in metrics(folder)]

    told, open_run = set(), run("open", *FEDAVG)

    def tap(request, reply):
        if request.metadata.message_type == "evaluate":
            told.update(reply.content["metrics"])
        return reply

    keeping_scores(monkeypatch, *keeping)
    masked = run_on(TappedGrid(4, tap), "masked", *FEDAVG, "secure=true")
    assert told == {"test-examples", "validation-examples", "keeps-scores"}
    assert metrics(masked)[-1]["client_accuracy"] == [None] * 4
    assert pooled(masked) == pooled(open_run)
    assert all(each.keys() == POOLED and None not in each.values() for each in pooled(masked))
    assert summary(masked)["selected_round"] == summary(open_run)["selected_round"]
