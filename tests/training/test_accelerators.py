import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.engines import resources
from fedweave.engines.flower import federation_config
from fedweave.engines.process_pool import ProcessPool, Worker
from fedweave.serving import personalizing
from fedweave.strategies import Examples, Recipe
from fedweave.training import accelerators
from fedweave.training.accelerators import memory_format
from tests.support.devices import OneDevice, meta_learner
from tests.support.images import plain, write
from tests.support.runs import refusal, run

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def test_the_stand_in_catches_a_mix_up_and_a_wait():
    on_device = torch.empty(4, device="meta")
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        on_device[torch.tensor([0, 1])]
    with pytest.raises(RuntimeError):
        on_device.sum().item()


@pytest.mark.parametrize("name", ["lenet5", "cnn4", "squeezenet", "resnet18"])
def test_an_epoch_copies_only_its_random_draws_and_never_waits(name):
    learner = meta_learner(name)
    with OneDevice() as mode:
        assert learner.fit() == 4
        assert learner.count_correct(learner.data.test).is_meta
    assert mode.transfers == 1  # the order of the rows, with the crops


@without_gpu
@pytest.mark.parametrize("overrides", [["device=cuda"], ["engine=flower", "engine.gpu_share=0.25"]])
def test_a_gpu_that_is_not_there_is_refused_by_name(capsys, tmp_path, overrides):
    assert overrides[-1] in refusal(capsys, "run", *overrides, "out=run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def _three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.usefixtures("_three_gpus")
def test_flowers_workers_fit_on_the_gpus():
    assert federation_config(compose_settings(["engine=flower", "clients=20"])) == {
        "num-supernodes": 20,
        "client-resources-num-cpus": 1,
        "client-resources-num-gpus": 0.3333,
        "init-args-num-cpus": 8,
        "init-args-num-gpus": 3,
    }


@pytest.mark.usefixtures("_three_gpus")
def test_local_workers_take_the_visible_gpus_in_turn():
    with closing(ProcessPool(4, resources.visible_gpus(compose_settings([])))) as pool:
        given = [
            pool.submit(Worker.call, os.getenv, "CUDA_VISIBLE_DEVICES").result() for _ in range(4)
        ]
    assert given == ["4", "5", "7", "4"]


@pytest.mark.usefixtures("_three_gpus")
@pytest.mark.parametrize(
    ("overrides", "workers", "streams"),
    [
        ("clients=100", 3, 16),
        ("clients=100 strategy=fedapa model=resnet18", 3, 16),
        ("clients=100 strategy.client=tests.support.faulty.ReadsItsLoss strategy=fedavg", 8, 1),
        ("clients=100 model=torchvision.models.resnet18", 8, 1),
        ("clients=100 privacy.epsilon=1", 8, 1),
        ("clients=100 train.compile=true", 8, 1),
        ("clients=100 train.compile=true cuda.graphs=true", 3, 16),
        ("clients=10 cuda.graphs=true", 3, 4),
        ("clients=100 engine.workers=6 cuda.streams=2", 6, 2),
        ("clients=100 cuda.graphs=true deadline=60", 8, 1),
        ("clients=100 cuda.graphs=false", 8, 1),
        ("clients=100 device=cpu cuda.streams=4", 8, 1),
    ],
)
def test_clients_share_a_gpu_on_streams_or_else_in_processes(overrides, workers, streams):
    settings = compose_settings(overrides.split())
    gpus = len(resources.visible_gpus(settings))
    assert resources.count_workers(settings, gpus) == workers
    assert resources.count_streams(settings, workers, gpus) == streams


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        accelerators.installed_gpus.cache_clear()

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    yield install
    accelerators.installed_gpus.cache_clear()


@pytest.mark.usefixtures("_three_gpus")
def test_a_gpu_in_exclusive_mode_gets_one_process(nvidia_smi, capsys):
    nvidia_smi("NVIDIA A100, 580.1, Exclusive_Process")
    assert resources.count_workers(compose_settings(["cuda.graphs=false"]), gpus=3) == 3
    assert federation_config(compose_settings(["engine=flower"]))["client-resources-num-gpus"] == 1
    assert "exclusive-process" in refusal(capsys, "run", "engine.workers=4", "out=run")
    assert not Path("run").exists()


@without_gpu
@pytest.mark.parametrize(
    ("cuda", "cause"),
    [
        ("13.0", "driver 550.54.15, and torch's CUDA 13.0 needs 580"),
        (None, "built without CUDA"),
        ("12.6", "torch cannot open the NVIDIA L4"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named(cuda, cause, nvidia_smi, monkeypatch, capsys):
    nvidia_smi("NVIDIA L4, 550.54.15, Default")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert cause in refusal(capsys, "run", "device=cuda")
    assert cause in (run("run", "device=auto", "rounds=1") / "warnings.log").read_text()
    assert "on CPU (float32, C kernels)" in capsys.readouterr().out.splitlines()[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert accelerators.why_cuda_is_unusable() is None


@pytest.mark.usefixtures("_three_gpus")
@pytest.mark.parametrize(("name", "capability"), [("Tesla V100", (7, 0)), ("RTX 5090", (12, 0))])
def test_a_gpu_that_the_build_has_no_kernels_for_is_refused_before_training(
    name, capability, monkeypatch, capsys
):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert accelerators.why_cuda_is_unusable() is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    cause = "no kernels for the {} (sm_{}{})".format(name, *capability)
    assert cause in refusal(capsys, "run", "device=cuda")
    assert resources.visible_gpus(compose_settings([])) == []


@without_gpu
def test_a_new_card_on_an_old_driver_is_told_to_update_the_driver(nvidia_smi, monkeypatch):
    nvidia_smi("NVIDIA B200, 570.86.15, Default")  # for which no build of CUDA 12.6 would do
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    advice = accelerators.why_cuda_is_unusable()
    assert "needs 580 or later; update the driver" in advice
    assert "12.6" not in advice


def claim_a_gpu(monkeypatch):
    """Make torch report a GPU, any use of which raises."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(accelerators, "why_cuda_is_unusable", lambda: None)


@without_gpu
@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_a_run_from_a_cpu_is_served_there_in_its_precision(device, monkeypatch):
    run("run", "rounds=1", "strategy=fedavg", f"device={device}")
    write({f"{n % 2}/{n}.png": plain(40 * n, (8, 8)) for n in range(4)}, "own")
    claim_a_gpu(monkeypatch)
    newcomer = ["dataset.path=own", "train.steps=1", "device=cpu", "out=newcomer"]
    monkeypatch.setattr(personalizing, "newcomer_steps", lambda *_, **__: 1)
    for command in (["evaluate", "run"], ["personalize", "run", *newcomer]):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        assert main(command) == 0
        assert not torch.backends.cudnn.allow_tf32
    assert main(["predict", "run", "own/0/0.png"]) == 0


@without_gpu
def test_attention_on_cuda_is_made_of_operations_whose_gradients_repeat(monkeypatch):
    def is_fused(device):
        accelerators.prepare_device(device, Recipe())
        tokens = torch.ones(1, 2, 4, 8, requires_grad=True)  # torch's switches also bind a CPU
        return "Attention" in scaled_dot_product_attention(tokens, tokens, tokens).grad_fn.name()

    claim_a_gpu(monkeypatch)
    assert [is_fused("cuda"), is_fused("cpu")] == [False, True]


def test_apples_gpu_gets_two_workers_and_contiguous_tensors(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 12)
    assert resources.count_workers(compose_settings(["device=mps"]), gpus=0) == 2
    assert memory_format(torch.device("mps")) == torch.contiguous_format


def test_images_that_stay_on_the_host_are_uploaded_a_block_at_a_time_and_never_waited_for():
    images = torch.zeros(50, 256, 256, 3, dtype=torch.uint8)  # 42 of them fill a block
    examples = Examples.of(images, torch.empty(50, dtype=torch.int64, device="meta"))
    with OneDevice() as mode:
        batches = list(examples.batches(2, np.random.default_rng(0)))
    assert [images.is_meta for images, _ in batches] == [True] * 25
    assert mode.transfers == 3  # the rows once, and the pixels of two blocks
