"""What only a real GPU can show."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedweave.cli.main import main
from fedweave.client_app.runtime import make_learner
from fedweave.core.settings.inputs import ModelSettings
from fedweave.datasets.batches import resident
from fedweave.models.model import build_model
from fedweave.strategies import ClientData, Examples, Recipe
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.accelerators import prepare_device
from fedweave.training.graphs import CudaRecorder, Graphs
from tests.support.backbones import write_backbone
from tests.support.learning import as_floats, random_examples
from tests.support.processes import fedweave
from tests.support.runs import SMALL_RUN, STRATEGIES, metrics, outcome, run, summary, words_for

pytestmark = pytest.mark.cuda

EAGER = ("device=cuda", "cuda.graphs=false")
FAST = ("device=cuda", "engine.workers=1", "cuda.streams=3", "cuda.graphs=true")
RANDOM = ("dataset.size=32", "train.augment=true", "train.epochs=3", "train.lr=0.002")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cuda_agrees_with_the_cpu_and_its_fast_paths_change_no_bit(strategy):
    overrides = words_for(strategy)
    cpu, eager = run("cpu", *overrides), run("eager", *overrides, *EAGER)
    assert summary(eager)["hardware"]["gpus"]
    assert metrics(eager)[-1]["train_loss"] == pytest.approx(
        metrics(cpu)[-1]["train_loss"], rel=0.05
    )
    assert outcome(run("fast", *overrides, *FAST)) == outcome(eager)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=squeezenet",
        "model=resnet18 eval.after_training=true",
        "model=resnet18 model.norm=group strategy=fedrep train.precision=tf32",
        "model=resnet18 strategy=moon train.precision=bf16",
        "model=cnn4 strategy=ditto partition.groups=4 train.max_grad_norm=1 transfer=float16",
    ],
)
def test_workers_streams_graphs_and_a_resume_change_no_bit(overrides):
    overrides = (*overrides.split(), *RANDOM)
    run("fast", *overrides, *FAST, "rounds=2")
    assert main(["resume", "fast", "rounds=3", "engine.workers=0"]) == 0
    assert outcome("fast") == outcome(run("eager", *overrides, *EAGER))
    assert not any(record["failed"] for record in metrics("fast"))


@pytest.mark.parametrize("tune", ["all", "lora"])
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_transformer_that_is_trained_repeats_its_bits(tune, precision):
    model, _ = write_backbone("timm:test_vit", "weights")
    # With 257 tokens, fused attention would split its keys among several blocks.
    words = (model, "model.size=64", f"model.tune={tune}", f"train.precision={precision}")
    words += ("strategy=fedavg", "rounds=1", *EAGER)
    assert outcome(run("first", *words)) == outcome(run("second", *words))


@pytest.mark.parametrize("name", ["lenet5", "resnet18"])
def test_replayed_steps_equal_a_textbook_loop_in_float64(name):
    def build():
        return build_model(ModelSettings(name=name), (32, 32, 3), tuple("abc"), 0)

    examples, recipe = random_examples(48, (32, 32, 3)), Recipe(epochs=5, batch_size=48, lr=1e-4)
    plain, (images, labels) = build().network.double().train(), as_floats(examples)
    optimizer = torch.optim.SGD(plain.parameters(), lr=recipe.lr, momentum=recipe.momentum)
    for _ in range(recipe.epochs):
        optimizer.zero_grad()
        cross_entropy(plain(images.double()), labels).backward()
        optimizer.step()
    device, model = prepare_device("cuda", recipe), build()
    graphs = Graphs(CudaRecorder(torch.cuda.current_stream()))
    learner = make_learner(model, recipe, FedAvgClient(), device, graphs)
    there = Examples.of(examples.images.to(device), examples.labels.to(device))
    learner.begin(ClientData(there, there, there), 0, 0, 1, "train")
    learner.fit()

    def change(weights):
        names = learner.layout.parameters
        return torch.cat([(weights[n].cpu() - model.initial[n]).flatten() for n in names])

    found, expected = change(learner.weights()), change(plain.state_dict())
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("precision", "is_exact"), [("float32", True), ("tf32", False)])
def test_convolutions_and_products_have_the_one_precision_that_is_asked(precision, is_exact):
    device = prepare_device("cuda", Recipe(precision=precision))
    generator = torch.Generator().manual_seed(0)
    maps, kernels = (torch.randn(64, 64, side, side, generator=generator) for side in (16, 3))
    for operation, *inputs in (
        (torch.conv2d, maps, kernels),
        (torch.mm, maps.view(256, -1), maps.view(-1, 256)),
    ):
        exact = operation(*(each.double() for each in inputs))
        error = operation(*(each.to(device) for each in inputs)).cpu() - exact
        assert (error.norm() < 2e-5 * exact.norm()) == is_exact


def test_images_that_stay_on_the_host_give_the_same_bits_and_no_step_waits(monkeypatch):
    on_gpu = run("on gpu", *RANDOM, "device=cuda")
    monkeypatch.setattr(resident, "MOST_RESIDENT_BYTES", 0)
    assert outcome(run("on host", *RANDOM, "device=cuda")) == outcome(on_gpu)
    raw = random_examples(40)
    examples = Examples.of(raw.images, raw.labels.cuda())
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(examples.batches(8, np.random.default_rng(0), augment=True))) == 5
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_worker_whose_context_is_spoiled_is_replaced_and_no_client_is_lost(caplog):
    spoiling = "strategy.client=tests.support.faulty.SpoilsCudaOnce"
    folder = run("run", spoiling, *FAST)
    assert Path("spoiled").exists()
    assert "device-side assert" in caplog.text
    assert outcome(folder) == outcome(run("unbroken", *EAGER))


def test_a_step_that_cannot_be_recorded_stops_the_run_with_the_remedy():
    waiting = "strategy.client=tests.support.faulty.ReadsItsLoss"
    overrides = [waiting, "device=cuda", "engine.workers=1", "cuda.streams=1", "cuda.graphs=true"]
    assert main(["run", *SMALL_RUN, *overrides, "out=run"]) == 1
    assert "cuda.graphs=false" in summary("run")["error"]
    assert main(["resume", "run", "cuda.graphs=false"]) == 0


@pytest.mark.parametrize("engine", ["local", pytest.param("flower", marks=pytest.mark.flower)])
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_resnet18_learns_on_cuda(engine, precision, flower_env):
    overrides = [f"engine={engine}", f"train.precision={precision}", "model=resnet18", "rounds=15"]
    done = fedweave("run", *SMALL_RUN, *overrides, "device=cuda", "out=run", env=flower_env)
    assert done.returncode == 0, done.stderr
    assert summary("run")["accuracy"] > 0.6
