from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch.testing import assert_close

import fedweave
from fedweave.errors import UsageError
from tests.support.images import load
from tests.support.learning import learner_for, random_examples
from tests.support.networks import Net, build_anew
from tests.support.runs import SMALL, refusal, run, summary

NET = "tests.support.networks.Net"
DIGIT = (24, 24, 1)


@pytest.mark.parametrize(
    ("name", "head"),
    [("mobilenet_v3_small", "classifier.3"), ("shufflenet_v2_x0_5", "fc"), ("googlenet", "fc")],
)
def test_a_torchvision_classifier_trains_and_loads_back_into_torchvision(name, head):
    model = build_anew(name)
    learner = learner_for(model.network, random_examples(8, (32, 32, 3)), lr=0.01)
    learner.fit()
    model.save(learner.weights(), Path("model.safetensors"), 1)
    plain = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    stock = torchvision.models.get_model(name, num_classes=10, **plain)
    stock.load_state_dict(load_file("model.safetensors"))
    images = torch.randn(4, 3, 32, 32)
    assert model.architecture.head == head
    for ours in (model.network, fedweave.load_model("model.safetensors").network):
        assert_close(ours.eval()(images), stock.eval()(images), rtol=1e-4, atol=1e-4)


def test_imagenet_weights_come_for_any_torchvision_classifier(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    Path("torch/hub/checkpoints").mkdir(parents=True)
    weights = torchvision.models.mnasnet0_5().state_dict()
    name = Path(torchvision.models.MNASNet0_5_Weights.IMAGENET1K_V1.url).name
    torch.save(weights, f"torch/hub/checkpoints/{name}")
    model = build_anew("mnasnet0_5", pretrained="imagenet")
    assert torch.equal(model.initial["body.layers.0.weight"], weights["layers.0.weight"])
    assert model.mean == (0.485, 0.456, 0.406)


def test_an_own_network_trains_and_is_imported_again_only_when_trusted(capsys):
    own = (f"model={NET}", "model.head=out", "model.args.width=6", "strategy=fedavg")
    folder = run("run", *own, "train.epochs=4")
    stock = Net(1, width=6)
    stock.out = torch.nn.Linear(32, 10)
    stock.load_state_dict(load_file(folder / "models/global.safetensors"))
    test = load(None, "digits").test.first(80)
    guesses = stock(torch.tensor(test.images).reshape(80, 1, 24, 24) / 127.5 - 1).argmax(dim=1)
    assert summary(folder)["accuracy"] == (guesses.numpy() == test.labels).mean() > 0.5
    trusted = fedweave.load_model(folder, trust=NET)
    assert trusted.predict(test.images) == list(map(str, guesses.tolist()))
    assert f"--trust '{NET}'" in refusal(capsys, "predict", folder, "a.png", "--trust", "other.Net")


def test_the_seed_decides_lazy_layers_too():
    first, again = (build_anew("tests.support.networks.lazy", DIGIT).initial for _ in range(2))
    assert_close(first, again, rtol=0, atol=0)
    assert first["head.weight"].shape == (10, 8)


def test_a_head_without_a_bias_gets_one_of_zero():
    model = build_anew(NET, DIGIT, tuple(map(str, range(1000))), args={"quirk": "no bias"})
    assert model.initial["head.bias"].tolist() == [0] * 1000


def test_frozen_layers_stay_as_they_are():
    model = build_anew(NET, DIGIT, args={"quirk": "frozen"})
    learner = learner_for(model.network, random_examples(8, DIGIT), weight_decay=0.1)
    learner.fit()
    changed = {n for n, t in learner.weights().items() if not torch.equal(t, model.initial[n])}
    assert changed == {"body.hidden.weight", "body.hidden.bias", "head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("nowhere.Net", {}, "cannot be imported: ModuleNotFoundError"),
        ("math.pi", {}, "neither a class nor a function"),
        ("builtins.dict", {}, "gives a dict, not an nn.Module"),
        ("torch.nn.Flatten", {}, "needs a body, and then an nn.Linear"),
        (NET, {"head": "hidden"}, "not the last nn.Linear .* That is out"),
        (NET, {"args": {"depth": 2}}, "cannot be built: TypeError.*'depth'"),
        (NET, {"args": {"in_channels": 3}}, "cannot take grey images of 24×24 pixels"),
        (NET, {"args": {"quirk": "softmax"}}, "Remove what follows the head"),
        (NET, {"args": {"quirk": "in place"}}, "Remove what follows the head"),
        (NET, {"args": {"quirk": "shared"}}, "alias.bias under a second name"),
        ("vit_b_16", {}, "cannot be built.*dataset.size"),
    ],
)
def test_a_network_that_does_not_fit_is_refused_with_the_reason(name, settings, message):
    with pytest.raises(UsageError, match=message):
        build_anew(name, DIGIT, **settings)


def test_a_dense_layer_too_large_for_memory_is_refused_before_it_is_made():
    with pytest.raises(UsageError, match="2048×2048 are too large"):
        build_anew("cnn4", (2048, 2048, 3))


def test_a_network_from_a_notebook_runs_without_workers(monkeypatch):
    monkeypatch.setattr("__main__.Net", Net, raising=False)
    result = fedweave.run(*SMALL, "model=__main__.Net", "engine.workers=0", "rounds=1")
    assert result.model(0, trust="__main__.Net").network.head.out_features == 10
