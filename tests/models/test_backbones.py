"""`model=timm:...` and `model=hf:...`, against what their own libraries compute."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

from fedweave import load_model, open_run
from fedweave.conf.compose import compose_settings
from fedweave.conf.overrides import expand_sweeps
from fedweave.datasets.sources import load_dataset
from fedweave.models.model import build_model
from tests.support.backbones import BACKBONES, MEAN, STD, write_backbone
from tests.support.images import write
from tests.support.runs import SMALL, metrics, refusal, run

pytestmark = pytest.mark.slow


def built(*overrides, shape=(8, 8, 3)):
    return build_model(compose_settings(overrides).model, shape, tuple("abc"), seed=0)


def what_the_classifier_takes(library_network, images):
    taken = []
    is_timms = hasattr(library_network, "get_classifier")
    head = library_network.get_classifier() if is_timms else library_network.classifier
    head.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0].flatten(1)))
    library_network(images)
    return taken[0]


@pytest.mark.parametrize("name", BACKBONES)
@torch.no_grad()
def test_a_backbone_has_its_own_weights_size_and_normalization(name):
    override, theirs = write_backbone(name, ".")
    model = built(override)
    assert (model.settings.size, list(model.mean), list(model.std)) == (16, MEAN, STD)
    images = torch.randn(3, 3, 8, 8)
    wanted = what_the_classifier_takes(theirs, interpolate(images, 16, mode="bilinear"))
    torch.testing.assert_close(model.network.eval().body(images), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_trains_at_another_size_and_predicts_without_its_folder(name, capsys):
    override, _ = write_backbone(name, "weights")
    few = ("dataset.train_limit=60", "rounds=1", "clients=2", "train.lr=0.001")
    folder = run("run", override, "model.size=24", "strategy=fedper", *few)
    assert " at 24×24 pixels" in capsys.readouterr().out
    assert not (folder / "warnings.log").exists()
    shutil.rmtree("weights")
    test = load_dataset(compose_settings([]).dataset).test
    rows = json.loads((folder / "partition.json").read_text())["test"][1]
    predicted = load_model(folder, 1).probabilities(list(test.images[rows])).argmax(axis=1)
    assert np.mean(predicted == test.labels[rows]) == metrics(folder)[-1]["client_accuracy"][1]


def test_large_photos_are_kept_at_the_backbones_size_and_small_ones_as_they_are():
    override, _ = write_backbone("timm:test_resnet", ".")

    def kept_size(root, *sizes):
        images = (Image.new("RGB", size, (9 * n, 0, 200)) for n, size in enumerate(sizes * 4))
        write({f"{'ab'[n % 2]}/{n}.png": image for n, image in enumerate(images)}, root)
        words = [override, "model.size=100", "dataset=folder", f"dataset.path={root}"]
        return load_dataset(compose_settings(words).dataset).shape[:2]

    assert kept_size("camera", (2400, 90)) == (100, 100)
    assert kept_size("mixed", (90, 90), (300, 200), (250, 400)) == (100, 100)
    assert kept_size("small", (40, 30)) == (30, 40)
    assert compose_settings([override, "dataset=devices"]).dataset.size == 16


def test_a_relative_folder_is_stored_whole_and_several_models_are_a_sweep():
    write_backbone("timm:test_resnet", "a,b")
    override = "model=timm:a,b/test_resnet (local)"
    assert expand_sweeps([override]) == [[override]]
    folder = run("run", override, "rounds=1")
    assert open_run(folder).settings["model"]["name"] == f"timm:{Path.cwd()}/{override[11:]}"
    assert expand_sweeps(["model=hf:a/b,lenet5"]) == [["model=hf:a/b"], ["model=lenet5"]]


def test_without_a_network_it_says_what_to_download(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    message = refusal(capsys, "run", "model=timm:resnet18")
    assert "model.safetensors from https://huggingface.co/timm/resnet18.a1_in1k into" in message
    assert "model=timm:./FOLDER" in message
    assert "preprocessor_config.json from" in refusal(capsys, "run", "model=hf:some/vit")
    assert "Did you mean resnet18.a1_in1k?" in refusal(capsys, "run", "model=timm:resnet18.a1_in1")


def test_no_code_that_a_config_names_is_run(capsys):
    override, _ = write_backbone("hf:vit", ".")
    folder = Path(override.partition(":")[2])
    (folder / "own.py").write_text("open('ran', 'w')")
    config = json.loads((folder / "config.json").read_text()) | {
        "auto_map": {"AutoModelForImageClassification": "own.Model", "AutoConfig": "own.Config"},
        "_attn_implementation_internal": "no-such/kernel",
        "attn_implementation": "no-such/kernel",
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert built(override).network.head.in_features == 32
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    assert "no code of its own for a own" in refusal(capsys, "run", *SMALL, override)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", None, "should be a folder with config.json"),
        ("config.json", "{", "cannot be loaded: JSONDecodeError"),
        ("config.json", '{"architecture": "resnet18"}', "Try model=timm:"),
        ("preprocessor_config.json", None, "says how to normalize"),
        ("model.safetensors", "cut short", "cannot be loaded"),
    ],
)
def test_a_folder_that_is_not_whole_is_refused(file, content, cause, capsys):
    override, _ = write_backbone("hf:vit", ".")
    path = Path(override.partition(":")[2], file)
    path.write_text(content) if content else path.unlink()
    assert cause in refusal(capsys, "run", *SMALL, override)


def test_weights_that_lack_a_layer_are_refused(capsys):
    override, _ = write_backbone("hf:vit", ".")
    config = Path(override.partition(":")[2], "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    assert "its weights lack" in refusal(capsys, "run", *SMALL, override)
