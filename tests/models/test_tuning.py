"""`model.tune`, `model.size` and `model.stem`."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fedweave import FedweaveError, load_model
from fedweave.cli.main import main
from fedweave.client_app.simulation import open_simulation
from fedweave.core.settings.inputs import ModelSettings
from fedweave.models.model import build_model
from tests.support.backbones import write_backbone
from tests.support.federation import TappedGrid, run_on
from tests.support.learning import learner_for, random_examples
from tests.support.runs import SMALL, STRATEGIES, metrics, refusal, run, summary

HEAD = ("strategy=fedavg", "model.tune=head")
HEAD_BYTES = 4 * (84 * 10 + 10)  # of LeNet-5
REFUSED = {
    "head": {"fedper", "fedrep", "fedapa", "fedapa_plus", "moon", "fedbabu", "gpfl", "pfedfda"}
    | {"fedbn"},
    "lora": {"closed_form", "fedbn"},
}


@pytest.mark.parametrize("tune", ["head", pytest.param("lora", marks=pytest.mark.slow)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_works_with_a_frozen_body_or_refuses_beforehand(strategy, tune, capsys):
    words = (f"strategy={strategy}", f"model.tune={tune}", "rounds=2", "dataset.train_limit=80")
    if strategy in REFUSED[tune]:
        assert main(["run", *SMALL, *words, "out=run"]) == 2
        cause = "no norm layers" if strategy == "fedbn" else "model.tune=head"
        assert cause in capsys.readouterr().err
        assert not Path("run").exists()
        return
    folder = run("run", *words)
    assert not any(record["failed"] or "unscored" in record for record in metrics(folder))
    for file in {*folder.rglob("*.safetensors")} - {folder / "models/frozen.safetensors"}:
        assert not any(name.endswith(("conv1.weight", "layer.weight")) for name in load_file(file))


def test_only_the_head_travels():
    for record in metrics(run("run", *HEAD)):
        assert record["bytes_up"] == record["bytes_down"] == 4 * HEAD_BYTES


def test_fedapa_can_mix_heads_alone():
    folder = run("run", "strategy.share_head=true", "model.tune=head")
    assert metrics(folder)[-1]["bytes_up"] == 4 * HEAD_BYTES


def test_stored_features_train_the_head_as_the_images_would(monkeypatch):
    stored = load_file(run("stored", *HEAD) / "models/global.safetensors")
    monkeypatch.setattr("fedweave.client_app.runtime.trains_on_features", lambda *_: False)
    computed = load_file(run("computed", *HEAD) / "models/global.safetensors")
    torch.testing.assert_close(stored, computed, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("tune", ["head", pytest.param("lora", marks=pytest.mark.slow)])
def test_training_changes_no_frozen_weight_and_no_statistic(tune):
    network = build_model(ModelSettings(name="resnet18", tune=tune), (8, 8, 3), "abc", 0).network
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    learner = learner_for(network, random_examples(16, (8, 8, 3)), epochs=2, weight_decay=0.1)
    learner.fit()
    changed = {name for name, t in network.state_dict().items() if not torch.equal(t, before[name])}
    assert changed == set(learner.layout.names)
    assert all(name.startswith("head.") or ".lora_" in name for name in changed)
    copy = learner.frozen_body({})
    assert next(copy.parameters()) is next(network.parameters())  # held once


@pytest.mark.slow
def test_lora_on_a_vit_learns_more_than_its_head_and_sends_under_two_percent():
    wide = {"hidden_size": 192, "intermediate_size": 768, "patch_size": 8}
    override, theirs = write_backbone("hf:vit", ".", **wide)
    words = (
        override,
        "strategy=fedavg",
        "partition.alpha=100",
        "clients=2",
        "train.optimizer=adamw",
    )
    words += ("train.lr=0.003", "rounds=4", "dataset.train_limit=300")
    lora, head = (run(tune, *words, f"model.tune={tune}") for tune in ("lora", "head"))
    assert metrics(lora)[-1]["train_loss"] < metrics(head)[-1]["train_loss"]
    assert summary(lora)["accuracy"] > 0.5
    whole = 4 * sum(weight.numel() for weight in theirs.parameters())
    assert metrics(lora)[0]["bytes_up"] / 2 < 0.02 * whole


@pytest.mark.slow
def test_a_saved_model_has_its_adapters_merged():
    settings = ModelSettings(name="lenet5", tune="lora", rank=3)
    model = build_model(settings, (16, 16, 3), tuple("abc"), 0)
    learner = learner_for(model.network, random_examples(12, (16, 16, 3)))
    learner.load(trained := {name: torch.randn_like(t) / 4 for name, t in model.initial.items()})
    save_file(model.starting_weights(), "frozen.safetensors")
    model.save(trained, Path("model.safetensors"), 1)
    plain, images = load_model("model.safetensors").network, torch.randn(4, 3, 16, 16)
    assert not any("lora" in name for name in plain.state_dict())
    torch.testing.assert_close(plain(images), model.network(images), rtol=1e-4, atol=1e-4)


def test_a_model_is_refused_without_its_own_frozen_weights():
    folder, other = run("run", *HEAD, "rounds=1"), run("other", *HEAD, "rounds=1", "seed=1")
    shutil.copy(folder / "models/global.safetensors", ".")
    with pytest.raises(FedweaveError, match=r"Put its run's frozen\.safetensors beside it"):
        load_model("global.safetensors")
    shutil.copyfile(other / "models/frozen.safetensors", "frozen.safetensors")
    with pytest.raises(FedweaveError, match="does not hold the weights that"):
        load_model("global.safetensors")
    shutil.copyfile(folder / "models/frozen.safetensors", "frozen.safetensors")
    assert load_model("global.safetensors").classes == tuple("0123456789")


def test_a_worker_with_other_frozen_weights_stops_the_run():
    start = run("start", "strategy=fedavg", "rounds=1") / "models/global.safetensors"

    def change_the_weights(request, reply):
        save_file({name: 2 * t for name, t in weights.items()}, start)
        open_simulation.cache_clear()
        return reply

    weights = {name: tensor.clone() for name, tensor in load_file(start).items()}
    with pytest.raises(FedweaveError, match="pretrained has changed since the run started"):
        run_on(TappedGrid(4, change_the_weights), "run", *HEAD, f"model.pretrained={start}")


def test_freezing_random_weights_is_warned_of_and_a_rank_alone_is_refused(capsys):
    assert "freezes random weights" in (run("run", *HEAD, "rounds=1") / "warnings.log").read_text()
    assert "model.tune=lora" in refusal(capsys, "run", "model.rank=8")


def test_model_size_resizes_batches_and_is_saved():
    folder = run("run", "strategy=fedavg", "model.size=40", "rounds=1")
    assert load_file(folder / "models/global.safetensors")["fc1.weight"].shape == (120, 16 * 7 * 7)
    model = load_model(folder)
    assert model.image_shape == (24, 24, 1)
    assert model.network(torch.zeros(1, 1, 24, 24)).shape == (1, 10)


@pytest.mark.parametrize(
    ("name", "last_layer", "side", "parameters"),
    [("resnet18", "layer4", 4, 11_173_962), ("squeezenet", "features", 4, 727_626)],
)
def test_the_cifar_stem_keeps_the_image_large(name, last_layer, side, parameters):
    model = build_model(ModelSettings(name=name, stem="cifar"), (32, 32, 3), tuple("0123456789"), 0)
    assert sum(each.numel() for each in model.network.parameters()) == parameters
    shapes = []
    layer = model.network.body.get_submodule(last_layer)
    layer.register_forward_hook(lambda _, __, maps: shapes.append(maps.shape[-1]))
    model.network(torch.zeros(1, 3, 32, 32))
    assert shapes == [side]
    model.save({}, Path("model.safetensors"), 1)
    images = torch.randn(2, 3, 32, 32)
    saved = load_model("model.safetensors").network(images).softmax(1)
    torch.testing.assert_close(saved, model.network(images).softmax(1))
