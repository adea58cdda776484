"""`model=timm:...` and `model=hf:...`, against what their own libraries compute."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import interpolate

from fedweave import load_model, open_run
from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.conf.overrides import expand_sweeps
from fedweave.datasets.loading import load_dataset
from fedweave.models.model import build_model
from fedweave.models.preprocessing import measure
from tests.support.backbones import BACKBONES, MEAN, STD, write_backbone
from tests.support.images import write
from tests.support.runs import SMALL, metrics, outcome, refusal, run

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
    model = built(override, "model.framing=null")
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


@pytest.mark.parametrize(("depth", "cause"), [(3, "its weights lack"), (1, "has no place for")])
@pytest.mark.parametrize("name", ["hf:vit", "timm:test_vit"])
def test_weights_with_a_layer_too_few_or_too_many_are_refused(name, depth, cause, capsys):
    override, _ = write_backbone(name, ".")
    file = Path(override.partition(":")[2], "config.json")
    config = json.loads(file.read_text())
    config.get("model_args", config).update(
        {"depth" if name.startswith("timm") else "num_hidden_layers": depth}
    )
    file.write_text(json.dumps(config))
    assert cause in refusal(capsys, "run", *SMALL, override)


def test_weights_that_lack_one_statistic_are_refused(capsys):
    override, _ = write_backbone("timm:test_resnet", ".")
    weights = load_file(file := Path(override.partition(":")[2], "model.safetensors"))
    del weights["bn1.running_var"]
    save_file(weights, file)
    assert "its weights lack bn1.running_var" in refusal(capsys, "run", *SMALL, override)


SQUARE = {"height": 16, "width": 16}
PROCESSORS = {
    "bgr": ("MobileViT", {"size": {"shortest_edge": 16}, "crop_size": SQUARE}),
    "unscaled": ("ViT", {"size": SQUARE, "do_rescale": False, "image_std": [50, 60, 70]}),
    "normalized twice": ("EfficientNet", {"size": SQUARE, "rescale_offset": True}),
}


def with_processor(kind):
    """A backbone's override, its library's network, and the processor that is saved with it."""
    import transformers

    override, theirs = write_backbone("hf:vit", ".")
    family, options = PROCESSORS[kind]
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    processor.save_pretrained(override.partition(":")[2])
    return override, theirs, processor


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_saved_model_and_its_onnx_file_take_what_the_librarys_processor_makes(kind):
    import onnxruntime

    override, theirs, processor = with_processor(kind)
    pixels = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8)
    write({f"{n % 2}/{n}.png": Image.fromarray(each) for n, each in enumerate(pixels)}, "photos")
    words = ("dataset=folder", "dataset.path=photos", "clients=2", "engine.workers=0", "rounds=1")
    run("run", override, "strategy=fedavg", base=words)
    head = load_file(open_run("run").path / "models/global.safetensors")
    inputs = processor(list(map(Image.fromarray, pixels)), return_tensors="pt")["pixel_values"]
    features = what_the_classifier_takes(theirs, inputs.float()).detach()
    wanted = (features @ head["head.weight"].T + head["head.bias"]).softmax(dim=1)
    np.testing.assert_allclose(load_model("run").probabilities(list(pixels)), wanted, atol=1e-3)
    if kind == "bgr":
        assert main(["export", "run", "--out", "net.onnx"]) == 0
        (exported,) = onnxruntime.InferenceSession("net.onnx").run(None, {"images": pixels})
        np.testing.assert_allclose(exported, wanted, atol=1e-3)


def test_a_processor_that_does_more_than_scale_and_shift_is_refused():
    def with_gamma(image):
        return torch.tensor(np.asarray(image) / 255).permute(2, 0, 1) ** 2.2

    with pytest.raises(ValueError, match="does more to a pixel"):
        measure(with_gamma)


@pytest.mark.parametrize("tune", ["head", "all", "lora"])
@pytest.mark.exhaustive
def test_a_run_resumes_to_the_same_bits_without_its_backbones_folder(tune):
    override, _ = write_backbone("timm:test_vit", "weights")
    words = (override, f"model.tune={tune}", "strategy=local", "dataset.train_limit=60")
    run("run", *words, "rounds=1")
    unbroken = outcome(run("unbroken", *words, "rounds=2"))
    shutil.rmtree("weights")
    assert main(["resume", "run", "rounds=2"]) == 0
    assert outcome("run") == unbroken


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("strategy=fedavg", ("head", 0.02, None)),
        ("strategy=fedper", ("all", 0.001, 1)),
        ("strategy=fedbn", ("all", 0.001, 1)),
        ("strategy=fedavg model.tune=all", ("all", 0.001, 1)),
        ("strategy=fedavg model.tune=lora", ("lora", 0.02, 1)),
        ("strategy=fedavg train.optimizer=adamw", ("all", 0.00003, None)),
        ("strategy=fedavg train.lr=0.1", ("all", 0.1, None)),
        ("strategy=fedavg model=resnet18 model.pretrained=imagenet", ("all", 0.001, 1)),
    ],
)
def test_a_pretrained_body_is_frozen_or_trained_gently_by_default(words, wanted):
    backbone = [] if "model=" in words else [write_backbone("timm:test_resnet", ".")[0]]
    settings = compose_settings([*backbone, *words.split()])
    assert (settings.model.tune, settings.train.lr, settings.train.max_grad_norm) == wanted
