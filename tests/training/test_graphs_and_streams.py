"""The GPU's fast paths, as far as a CPU can follow them. `test_cuda.py` has the real ones."""

import queue
from contextlib import closing
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedweave.client_app.simulation import Simulation
from fedweave.conf.compose import compose_settings
from fedweave.core import transfers
from fedweave.engines.local import LocalGrid
from fedweave.engines.pool import WorkerPool
from fedweave.models.kernels.folding import folded
from fedweave.strategies import ClientData, Learner, Recipe
from fedweave.training.graphs import Graphs
from fedweave.training.streams import interleave, stream_number, wait_for_stream
from tests.support.devices import OneDevice, Tape, meta_learner
from tests.support.federation import run_on
from tests.support.learning import random_examples, tiny_network
from tests.support.runs import outcome, run

# Those that vary the loss, the gradients or the tensors that are trained; and one that does not.
OWN_STEPS = (
    *("apple", "dbe", "ditto", "fedala", "fedamp", "fedapa", "fedavg_ft", "fedpac"),
    *("fedphp", "fedproto", "fedprox", "fedrep", "fedrod", "moon", "scaffold", "fedapa_prior"),
    *("fedbabu", "fedcp", "gpfl", "per_fedavg", "pfedfda", "pfedgraph", "pfedme"),
)


@pytest.mark.parametrize("strategy", OWN_STEPS)
def test_a_replayed_step_gives_the_bits_of_one_that_is_run(strategy, monkeypatch):
    overrides = f"strategy={strategy}", "rounds=2", "clients=2", "dataset.train_limit=160"
    overrides += ("train.native=false",)  # a tape would not see the calls into C
    eager = run("eager", *overrides)
    monkeypatch.setattr(Simulation, "_graphs", lambda _: Graphs(Tape))
    monkeypatch.setattr(Tape, "replays", 0)
    assert outcome(run("replayed", *overrides)) == outcome(eager)
    assert Tape.replays


def test_clients_with_other_priors_replay_one_recording(monkeypatch):
    words = "strategy=fedprior", "rounds=2", "train.native=false", "train.drop_last=true"
    eager, recorded = run("eager", *words), []
    graphs = Graphs(lambda work: recorded.append(work) or Tape(work))
    monkeypatch.setattr(Simulation, "_graphs", lambda _: graphs)
    assert outcome(run("replayed", *words)) == outcome(eager)
    assert len(recorded) == 1


def test_graphs_serve_clients_of_unequal_sizes_under_batchnorm(monkeypatch):
    monkeypatch.setattr(Tape, "replays", 0)
    recipe = Recipe(epochs=4, batch_size=16, weight_decay=0.01, max_grad_norm=1.0)
    eager = Learner(tiny_network(norm=True), recipe)
    graphed = Learner(tiny_network(norm=True), recipe, graphs=Graphs(Tape))
    turns = [(35, {}), (3, {}), (58, {}), (35, {"lr": 0.5}), (19, {"momentum": 0.0}), (35, {})]
    for client, (size, changes) in enumerate(turns):
        examples = random_examples(size, seed=client)
        for learner in (eager, graphed):
            learner.begin(ClientData(examples, examples, examples), client, 0, 1, "train")
            learner.fit(**changes)
        torch.testing.assert_close(graphed.weights(), eager.weights(), rtol=0, atol=0)
        assert graphed.mean_loss == eager.mean_loss
    # All steps but the first three on each size of batch. Only another momentum records anew.
    assert Tape.replays == (5 + 1) + 4 + (12 + 1) + (8 + 4) + (1 + 1) + (8 + 4)


def test_the_cuda_keys_do_not_make_a_run_another():
    changed = compose_settings(["cuda.graphs=false", "cuda.streams=2"])
    assert changed.deciding() == compose_settings([]).deciding()


def test_jobs_take_turns_and_each_keeps_its_random_stream_and_its_mode():
    jobs, order, drawn = queue.SimpleQueue(), [], {}

    def job(seed):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(seed == 1):
            for _ in range(3):
                order.append((seed, stream_number()))
                drawn.setdefault(seed, []).append(torch.rand(()).item())
                wait_for_stream()
                assert torch.is_grad_enabled() == (seed == 1)

    for each in (partial(job, 0), partial(job, 1), partial(job, 2), None):
        jobs.put(each)
    interleave(jobs, most=2)
    assert [seed for seed, _ in order[:4]] == [0, 0, 1, 0]
    assert set(order) == {(0, 0), (1, 1), (2, 0)}
    for seed, numbers in drawn.items():
        generator = torch.Generator().manual_seed(seed)
        assert numbers == [torch.rand((), generator=generator).item() for _ in range(3)]


@pytest.mark.slow
def test_clients_that_share_a_process_give_the_bits_of_clients_in_turn():
    # Two pauses in the middle of training, with dropout before and after each.
    overrides = ("model=tests.support.networks.with_dropout", "train.batch_size=1", "rounds=2")
    overrides += ("train.lr=0.001",)  # single images diverge at the default
    with closing(WorkerPool(1, [], streams=3)) as pool:
        shared = run_on(LocalGrid(pool, 4), "shared", *overrides)
    assert outcome(shared) == outcome(run("in turn", *overrides))


FORMS = st.tuples(
    st.lists(st.integers(0, 9), max_size=4),
    st.sampled_from([torch.float32, torch.int64, torch.uint8, torch.bool, torch.bfloat16]),
)


@given(st.lists(FORMS, min_size=1, max_size=6))
def test_tensors_of_any_form_come_out_of_one_buffer_as_they_went_in(forms):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randint(200, shape, generator=generator).to(kind) for shape, kind in forms]
    tensors = [tensor.transpose(0, -1) for tensor in tensors]
    flat = transfers.pack(tensors)
    found = transfers.unpack(flat.clone(), tensors)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert all(each.is_contiguous() for each in found)
    assert not any(each.storage_offset() * each.itemsize % 512 for each in found)


def test_one_tensor_of_a_buffer_may_change_while_autograd_holds_another():
    tensors = [torch.full((3,), 2.0), torch.zeros(3)]
    held, running = transfers.unpack(transfers.pack(tensors), tensors)
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * held).sum()
    running.add_(1)
    assert torch.autograd.grad(loss, weight)[0].tolist() == [2, 2, 2]


def test_a_whole_model_is_uploaded_in_one_copy():
    weights, learner = meta_learner("resnet18", device="cpu").weights(), meta_learner("resnet18")
    with OneDevice() as mode:
        learner.load(learner.to_device(weights))
    assert mode.transfers == 1


def test_a_gpus_folded_convolution_picks_the_same_taps():
    layer = folded(torch.nn.Conv2d(3, 5, 3, padding=1), (2, 2))
    assert torch.equal(layer.one_hot @ layer.weight, layer.weight[:, layer.order])
