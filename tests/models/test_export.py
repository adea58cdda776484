"""`fedweave export`, and clients by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedweave import FedweaveError, load_model, open_run
from fedweave.cli.main import main
from tests.support.backbones import write_backbone
from tests.support.federation import TappedGrid, run_on, validating_as
from tests.support.prior import WITH_PRIOR
from tests.support.runs import metrics, refusal, run, summary
from tests.support.sites import in_simulation, write_sites

SITES = ["Bonn & Nord", "São Paulo", "york"]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    root = write_sites(tmp_path_factory.mktemp("sites"))
    for number, name in enumerate(SITES):
        (root / f"site{number}").rename(root / name)
    return root


@pytest.fixture(scope="module")
def trained(sites, tmp_path_factory):
    grid, out = TappedGrid(3, validating_as(0, 1, 0, 0, 0, 0)), tmp_path_factory.mktemp("run")
    return run_on(grid, out, "strategy=fedper", "rounds=6", base=in_simulation(sites))


def session_of(file):
    import onnxruntime

    session = onnxruntime.InferenceSession(str(file))
    return session, session.get_modelmeta().custom_metadata_map


def probabilities(file, images):
    return session_of(file)[0].run(["probabilities"], {"images": np.stack(images)})[0]


def accuracy_on(file, site):
    files = sorted(site.glob("test/*/*.png"))
    best = probabilities(file, [np.asarray(Image.open(each))[..., None] for each in files]).argmax(
        1
    )
    classes = json.loads(session_of(file)[1]["classes"])
    return np.mean([classes[n] == each.parent.name for n, each in zip(best, files, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    ["fedavg", "fedapa", "fedproto", "closed_form", "fedapa_prior", "gpfl", "fedcp", "knn_per"],
)
def test_the_file_scores_a_named_site_as_the_run_reported(strategy, sites, capsys):
    folder = run("run", f"strategy={strategy}", "rounds=5", base=in_simulation(sites))
    assert main(["export", "run", "--client", "São Paulo", "--out", "site.onnx"]) == 0
    selected = summary(folder)["selected_round"]
    assert f"round {selected} (the best by validation)" in capsys.readouterr().out
    reported = metrics(folder)[selected - 1]["client_accuracy"][1]
    assert accuracy_on("site.onnx", sites / "São Paulo") == reported


@pytest.mark.slow
def test_a_folder_gets_a_file_for_each_site_which_resizes_as_predict_does(sites, trained):
    assert summary(trained)["selected_round"] == 2
    assert main(["export", str(trained), "--round", "last", "--out", "onnx"]) == 0
    files = sorted(Path("onnx").iterdir())
    assert [file.name for file in files] == ["Bonn_Nord.onnx", "São_Paulo.onnx", "york.onnx"]
    found = [accuracy_on(file, sites / name) for file, name in zip(files, SITES, strict=True)]
    assert found == metrics(trained)[-1]["client_accuracy"]
    assert session_of(files[2])[1].items() >= {"client": "york", "round": "6"}.items()
    assert b"site-packages" not in files[2].read_bytes()
    digits = map(Image.open, sorted(sites.glob("york/test/*/*.png")))
    for size, digit in zip([(100, 61), (13, 40), (500, 500)], digits, strict=False):
        image = [np.asarray(digit.resize(size, Image.Resampling.NEAREST))[..., None]]
        wanted = load_model(trained, "york", round="last").probabilities(image)
        np.testing.assert_allclose(probabilities(files[2], image), wanted, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("hf:dinov2", 32), ("timm:test_resnet", 12)])
@pytest.mark.exhaustive
def test_a_backbone_is_exported_with_its_size_and_its_adapters(name, size, sites):
    words = (write_backbone(name, ".")[0], "model.tune=lora", f"model.size={size}", "rounds=2")
    folder = run("run", "strategy=fedper", *words, base=in_simulation(sites))
    assert main(["export", "run", "--client", "2", "--round", "last", "--out", "a.onnx"]) == 0
    assert accuracy_on("a.onnx", sites / "york") == metrics(folder)[-1]["client_accuracy"][2]
    assert b"lora" not in Path("a.onnx").read_bytes()


@pytest.mark.slow
def test_a_decision_rule_is_exported_on_trust_and_without_validation_the_last_round(sites, capsys):
    folder = run("run", *WITH_PRIOR, "rounds=2", "validation=0", base=in_simulation(sites))
    words = ["export", "run", "--client", "york", "--out", "a.onnx"]
    assert "--trust" in refusal(capsys, *words)
    assert main([*words, "--trust", "tests.support.prior.with_prior"]) == 0
    assert "client york, round 2 (the last)" in capsys.readouterr().out
    assert accuracy_on("a.onnx", sites / "york") == metrics(folder)[-1]["client_accuracy"][2]


@pytest.mark.slow
def test_a_file_that_differs_from_torch_is_not_written(trained, monkeypatch, capsys):
    def shifted(traced, pixels):  # which leaves every probability as it is
        scores = traced.network(traced.normalization(pixels)) + 1
        return scores.softmax(dim=1), scores

    monkeypatch.setattr("fedweave.serving.exporting.export._Traced.forward", shifted)
    assert main(["export", str(trained), "--client", "0", "--out", "a.onnx"]) == 1
    assert "differs from torch's" in capsys.readouterr().err
    assert not Path("a.onnx").exists()


def test_predict_takes_a_name_and_the_best_round(sites, trained, capsys):
    assert summary(trained)["client_names"] == SITES
    image = str(next(sites.glob("york/test/*/*.png")))

    def printed(*words):
        capsys.readouterr()
        assert main(["predict", *map(str, words), image, "--top", "6"]) == 0
        return capsys.readouterr().out

    last = printed(trained / "models/client-2.safetensors")
    best = printed(trained / "models/best/client-2.safetensors")
    assert last != best
    assert printed(trained, "--client", "York") == printed(trained, "--client", "2") == best
    assert printed(trained, "--client", "york", "--round", "last") == last
    assert "Did you mean york?" in refusal(capsys, "predict", trained, image, "--client", "yorck")
    assert "--client" in refusal(capsys, "export", trained, "--out", "a.onnx")


def test_digits_are_a_number_where_there_is_such_a_client(sites, capsys):
    for name, digits in zip(SITES, ["1", "2", "2019"], strict=True):
        shutil.copytree(sites / name, f"sites/{digits}")
    folder = run("run", "strategy=local", "rounds=1", base=in_simulation(Path("sites").absolute()))
    image = str(next(sites.glob("york/test/*/*.png")))
    assert main(["predict", "run", image, "--client", "2019"]) == 0
    assert main(["predict", "run", image, "--client", "number:2"]) == 0
    printed = capsys.readouterr()
    assert len(set(printed.out.splitlines()[-2:])) == 1
    assert "is the site '2019'" in refusal(capsys, "predict", "run", image, "--client", "2")
    by_name, by_number = (open_run(folder).model(c).probabilities([image]) for c in ("2", 1))
    assert (by_name == by_number).all()


def test_clients_without_names_go_by_their_numbers_and_a_partition_file_gives_names():
    assert summary(run("plain", "rounds=1"))["client_names"] == ["0", "1", "2", "3"]
    Path("rows.json").write_text('{"west": [0, 1, 2, 3], "east": [4, 5, 6, 7]}')
    folder = run("run", "partition=file", "partition.path=rows.json", "rounds=1", base=())
    Path("rows.json").unlink()
    assert main(["resume", "run", "rounds=2"]) == 0
    assert summary(folder)["client_names"] == ["west", "east"]
    with pytest.raises(FedweaveError, match="It has west, east"):
        load_model(folder, "north")


POOLING = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(in_channels, 4, 6), nn.Linear(4 * 5 + 4 * 6, num_classes)
        self.uneven, self.mean = nn.AdaptiveMaxPool2d((4, None)), nn.AdaptiveAvgPool2d((2, 3))

    def forward(self, x):
        maps = self.conv(x)  # of 19×19
        rows = nn.functional.adaptive_max_pool1d(self.uneven(maps).flatten(2), 5)
        return self.fc(torch.cat([rows.flatten(1), self.mean(maps).flatten(1)], 1))
"""


@pytest.mark.slow
def test_adaptive_pooling_is_exported_for_maps_that_it_does_not_divide(monkeypatch):
    Path("uneven_pooling.py").write_text(POOLING, "utf-8")
    monkeypatch.syspath_prepend(".")
    name = "uneven_pooling.Net"
    run("run", f"model={name}", "strategy=fedavg", "rounds=1")
    assert main(["export", "run", "--trust", name, "--out", "net.onnx"]) == 0
    images = list(np.random.default_rng(0).integers(256, size=(3, 24, 24, 1), dtype=np.uint8))
    wanted = load_model("run", trust=name).probabilities(images)
    np.testing.assert_allclose(probabilities("net.onnx", images), wanted, atol=1e-5)
