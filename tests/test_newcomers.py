"""`fedweave personalize`: a model for a client that never took part."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from scipy.optimize import minimize_scalar
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedweave import load_model, open_run
from fedweave.cli.main import main
from fedweave.store.tensor_files import load_bundle
from fedweave.strategies.closed_form import ClosedFormClient
from fedweave.strategies.fedavg import FedAvgClient
from tests.support.backbones import write_backbone
from tests.support.by_hand import BODY, HEAD, LABELS, descend, fit, new_learner, part, scores
from tests.support.fleet import Fleet, deploy
from tests.support.learning import random_weights
from tests.support.runs import metrics, refusal, run, summary
from tests.support.sites import in_simulation, write_sites

LONGER = ("train.steps=80", "train.augment=false")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture(scope="module")
def trained(sites, tmp_path_factory):
    return run(
        tmp_path_factory.mktemp("run"), "strategy=fedapa", "rounds=3", base=in_simulation(sites)
    )


def personalize(source, data, out, *words):
    assert main(["personalize", str(source), f"dataset.path={data}", *words, f"out={out}"]) == 0
    return Path(out, "models/client-0.safetensors")


def test_the_default_fine_tunes_and_first_fits_a_head_that_was_not_shared():
    shared, start = random_weights(1), new_learner().initial
    whole = FedAvgClient().serve_newcomer(new_learner(), {"model": shared})
    assert_close(whole.weights, descend(fit, shared))
    body = FedAvgClient().serve_newcomer(new_learner(), {"model": part(shared, BODY)})
    assert_close(body.weights, descend(fit, descend(fit, start | part(shared, BODY), only=HEAD)))
    assert_close(FedAvgClient().serve_newcomer(new_learner(), {}).weights, descend(fit, start))


def test_closed_form_scales_down_a_head_that_is_too_sure():
    weights, learner = random_weights(1), new_learner()
    learner.load(weights)
    sure = {name: 8 * weights[name] for name in HEAD}
    head = ClosedFormClient().serve_newcomer(learner, {"model": sure}).weights
    counts = LABELS.bincount() + 0.1

    def loss(scale):
        return float(cross_entropy(8 * scale * scores(weights) + counts.log(), LABELS))

    best = minimize_scalar(loss, bounds=(1 / 32, 1)).x
    assert best < 0.5
    assert_close(head["head.weight"], best * sure["head.weight"], rtol=0.1, atol=0)


def test_the_model_predicts_as_reported_and_the_packed_file_gives_the_same(trained, sites, capsys):
    model = personalize(trained, sites / "site2", "own", *LONGER)
    assert "alone, on 48 images" in capsys.readouterr().out
    assert main(["predict", "own", str(sites / "site2/test")]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    right = [Path(path).parent.name == label for path, label, _ in lines]
    assert summary("own")["test"]["accuracy"] == sum(right) / 12 > 0.7

    assert main(["personalize", str(trained), "--pack", "shared.safetensors"]) == 0
    again = personalize("shared.safetensors", sites / "site2", "again", *LONGER)
    assert (again.read_bytes(), summary("again")) == (model.read_bytes(), summary("own"))


def test_fedapa_hands_over_the_mean_of_the_bodies_and_no_head(trained):
    assert main(["personalize", str(trained), "--pack", "shared.safetensors"]) == 0
    parts = load_bundle(Path("shared.safetensors"))[0]
    assert {name: bool(tensors) for name, tensors in parts.items()} == {
        "model": True,
        "starting weights": False,
    }
    sizes = list(map(sum, json.loads((trained / "holdings.json").read_text())["train"]))
    own = [load_file(trained / f"models/best/client-{client}.safetensors") for client in range(3)]
    mean = {
        f"body.{name}": sum(size * each[name] for size, each in zip(sizes, own, strict=True))
        / sum(sizes)
        for name in own[0]
        if not name.startswith("fc3")
    }
    assert_close(parts["model"], mean)


def test_a_run_on_devices_serves_a_newcomer_that_has_no_test_images(sites):
    folder = deploy(Fleet(sites), "strategy=fedper", "rounds=1")
    shutil.copytree(sites / "site1/train/two", "photos/TWO")
    shutil.copytree(sites / "site1/train/three", "photos/three")
    personalize(folder, "photos", "own", "train.steps=5")
    assert (summary("own")["validation"]["images"], "test" in summary("own")) == (26, False)
    assert load_model("own").classes == ("five", "four", "one", "three", "two", "zero")


def test_rare_classes_may_each_be_in_one_split_if_the_run_knows_them(trained, sites):
    for name in ("train/one", "train/two", "test/two", "test/zero"):
        shutil.copytree(sites / "site0" / name, f"photos/{name}")
    personalize(trained, "photos", "own")
    assert summary("own")["test"]["images"] == 8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_closed_form_adds_the_newcomers_prior_without_the_hub_and_exports(sites):
    backbone, _ = write_backbone("timm:test_resnet", "weights")
    folder = run("run", "strategy=closed_form", backbone, base=in_simulation(sites))
    shutil.rmtree("weights")
    own = load_file(personalize(folder, sites / "site1", "own"))
    shared = load_bundle(folder / "checkpoint/server.safetensors")[0]["model"]
    scale = own["head.weight"].norm() / shared["head.weight"].norm()
    prior = torch.tensor([0.1, 0.1, 0.1, 13.1, 13.1, 0.1]) / 26.6
    assert_close(own["head.weight"], scale * shared["head.weight"])
    assert_close(own["head.bias"], scale * shared["head.bias"] + prior.log(), rtol=1e-4, atol=1e-3)
    assert main(["export", "own", "--out", "own.onnx"]) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs dataset.path"),
        (["dataset.path=photos"], "The run has no class 'cat'"),
        (["dataset.path=photos", "rounds=3"], "takes no rounds"),
        (["dataset.path=photos", "dataset.size=8"], "takes no dataset.size"),
        (["dataset=digits"], "is one of folder"),
        (["--pack", "photos"], "--pack takes no out"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(trained, sites, capsys, words, message):
    shutil.copytree(sites / "site0/train/one", "photos/cat")
    shutil.copytree(sites / "site0/train/two", "photos/two")
    assert message in refusal(capsys, "personalize", trained, *words, "out=own")
    assert not Path("own").exists()


def test_a_file_runs_foreign_code_only_if_it_is_trusted(trained, sites, capsys):
    half, data = "tests.support.faulty.Scripted", f"dataset.path={sites}/site0"
    run("run", "strategy=fedapa", f"strategy.client={half}", "rounds=1", base=in_simulation(sites))
    assert main(["personalize", "run", "--pack", "shared"]) == 0
    assert "exists already" in refusal(capsys, "personalize", "run", "--pack", "shared")
    assert f"--trust '{half}'" in refusal(capsys, "personalize", "shared", data, "out=own")
    model = trained / "models/client-0.safetensors"
    assert "not a file that" in refusal(capsys, "personalize", model, data, "out=own")
    personalize("shared", sites / "site0", "own", "--trust", half, "dataset.train_limit=2")


@pytest.mark.parametrize("strategy", ["fedapa", "local", "centralized"])
def test_a_simulated_newcomer_gets_the_model_that_personalize_gives(sites, strategy):
    words = (f"strategy={strategy}", "partition.newcomers=0.3", "rounds=2", "eval.every=2")
    folder = run("run", *words, base=in_simulation(sites))
    last, client = metrics(folder)[-1], summary(folder)["client_images"]["train"].index(0)
    own = load_file(personalize(folder, sites / f"site{client}", "own"))
    assert_close(load_file(folder / f"models/client-{client}.safetensors"), own, rtol=0, atol=0)
    assert last["newcomer_accuracy"] == summary("own")["test"]["accuracy"]
    assert [share is None for share in last["client_accuracy"]] == [c == client for c in range(3)]


@pytest.mark.parametrize("strategy", ["fedapa", "pfedla", "dbe", "apple", "fedapa_plus"])
def test_newcomers_have_no_part_in_training_or_in_the_members_metrics(sites, strategy):
    def run_from(data, *rows):
        words = (f"strategy={strategy}", "partition.newcomers=0.3", "rounds=2", "eval.every=2")
        return run(data.name + "-run", *rows, *words, "train.epochs=1", base=in_simulation(data))

    first, changed = run_from(sites), shutil.copytree(sites, Path("changed").absolute())
    client = summary(first)["client_images"]["train"].index(0)
    for file in changed.glob(f"site{client}/*/*/*"):
        ImageOps.invert(Image.open(file)).save(file)
    # On the same rows, since look-alikes at two sites are held out together.
    second = run_from(changed, "partition=file", f"partition.path={first}/partition.json")
    ours, theirs = (metrics(each)[-1] for each in (first, second))
    assert {key for key in ours if ours[key] != theirs[key]} <= {
        *("seconds", "newcomer_accuracy", "client_newcomer_accuracy")
    }
    if (mixing := open_run(first).mixing) is not None:
        assert not np.delete(mixing[:, client], client).any()
