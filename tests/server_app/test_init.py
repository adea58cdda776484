"""`init=RUN`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from fedweave import open_run
from fedweave.cli.main import main
from fedweave.models.class_change import ClassChange
from tests.support.federation import TappedGrid, run_on, validating_as
from tests.support.runs import (
    SMALL,
    STRATEGIES,
    metrics,
    mostly_exhaustive,
    outcome,
    refusal,
    run,
    summary,
    words_for,
)
from tests.support.sites import in_simulation, write_sites

ON_LENET = [name for name in STRATEGIES if name != "fedbn"]  # which needs norm layers
LEARN = ("rounds=4", "train.epochs=8")
STAY = ("rounds=1", "train.lr=1e-20")
LORA = pytest.mark.slow


def scores(folder):
    return metrics(folder)[-1]["client_accuracy"]


def warnings(folder):
    return (folder / "warnings.log").read_text()


@pytest.fixture(scope="module")
def personal(tmp_path_factory):
    return run(tmp_path_factory.mktemp("personal"), "strategy=fedper", *LEARN)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", mostly_exhaustive(ON_LENET, "fedavg", "fedprior", "fedapa_prior", "scaffold")
)
def test_any_strategy_starts_from_another(strategy, personal):
    folder = run("run", f"strategy={strategy}", f"init={personal}", "rounds=1")
    assert not any(record["failed"] or "unscored" in record for record in metrics(folder))


@pytest.mark.parametrize("strategy", ["local", "fedrep", "fedapa", "fedapa_plus"])
def test_each_client_starts_from_its_own_model(strategy, personal):
    assert metrics(personal)[-1]["accuracy"] > 0.5
    folder = run("run", f"strategy={strategy}", f"init={personal}", *STAY)
    assert scores(folder) == scores(personal)
    assert not (folder / "warnings.log").exists()


@pytest.mark.parametrize("strategy", ["fedapa", "ditto", "fedproto", "fedamp"])
def test_the_same_method_goes_on_from_its_state_on_both_sides(strategy):
    """With whole batches, the numbering of the rounds changes only the order of a sum."""
    words = (f"strategy={strategy}", "train.batch_size=1000", "train.lr=0.1", "train.epochs=2")
    selected = summary(run("first", *words, "rounds=3"))["selected_round"]
    second, whole = (
        run("second", *words, "init=first", "rounds=2"),
        run("whole", *words, f"rounds={selected + 2}"),
    )
    for name in ("models/client-0.safetensors", "models/client-3.safetensors"):
        ours, theirs = (load_file(each / name) for each in (second, whole))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("strategy=closed_form", "model.tune=head"),
        ("strategy=closed_form", "model.tune=all"),
        ("strategy=local model=squeezenet rounds=1 train.epochs=1", "model.tune=all"),
        pytest.param("strategy=closed_form", "model.tune=lora", marks=LORA),
        pytest.param("strategy=fedper model.tune=lora model.rank=2", "model.tune=lora", marks=LORA),
        pytest.param("strategy=local model.tune=lora", "model.tune=all", marks=LORA),
    ],
)
@pytest.mark.exhaustive
def test_the_models_survive_a_change_of_what_is_trained(first, second):
    before = open_run(run("first", *LEARN, *first.split()))
    after = open_run(run("second", "strategy=local", "init=first", second, *STAY))
    images = torch.randn(5, len(before.model(1).mean), 24, 24)
    ours, theirs = (each.model(1).network(images).softmax(dim=1) for each in (before, after))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_the_shared_start_is_the_global_model_or_the_mean_by_size(personal):
    start = load_file(
        run("run", "strategy=fedavg", f"init={personal}", *STAY) / "models/global.safetensors"
    )
    sizes = torch.tensor(
        list(map(sum, json.loads((personal / "holdings.json").read_text())["train"]))
    )
    heads = [load_file(personal / f"models/client-{c}.safetensors")["fc3.bias"] for c in range(4)]
    torch.testing.assert_close(start["fc3.bias"], sizes / sizes.sum() @ torch.stack(heads))
    again = run("again", "strategy=fedprox", "init=run", *STAY)
    torch.testing.assert_close(load_file(again / "models/global.safetensors"), start)


def test_what_cannot_be_taken_over_is_said(personal):
    other = warnings(run("other", f"init={personal}", "seed=1", *STAY))
    assert "its clients are not this run's" in other
    frozen = run("frozen", f"init={personal}", "strategy=local", "model.tune=head", *STAY)
    assert "model.tune=head holds in common" in warnings(frozen)


def test_sites_are_known_by_name_when_their_images_have_changed():
    base = in_simulation(write_sites("sites"))
    first = run("first", "strategy=local", "rounds=3", base=base)
    next(first.parent.glob("sites/site0/train/*/*.png")).unlink()
    assert scores(run("second", "strategy=local", "init=first", *STAY, base=base)) == scores(first)


@pytest.mark.parametrize("strategy", ["fedper", "fedrep"])
def test_a_resume_gives_the_same_bits_whatever_becomes_of_the_start(strategy, personal):
    shutil.copytree(personal, "start")
    words = (f"strategy={strategy}", "init=start", "participation=0.25")
    run("run", *words, "rounds=1")
    unbroken = outcome(run("unbroken", *words))
    assert main(["resume", "start", "rounds=5"]) == 0
    assert main(["resume", "run", "rounds=2"]) == 0
    shutil.rmtree("start")
    assert main(["resume", "run", "rounds=3"]) == 0
    assert outcome("run") == unbroken


def test_it_starts_from_the_selected_round_unless_told_otherwise():
    grid = TappedGrid(4, validating_as(0, 1, 0))
    first = run_on(grid, Path("first").absolute(), "strategy=fedavg", "rounds=3")
    best, last = (load_file(first / f"models/{each}global.safetensors") for each in ("best/", ""))
    assert not torch.equal(best["fc3.bias"], last["fc3.bias"])
    for wanted, words in ((best, ()), (last, ("init_round=last",))):
        folder = run(f"run{len(words)}", "strategy=fedavg", "init=first", *words, *STAY)
        torch.testing.assert_close(load_file(folder / "models/global.safetensors"), wanted)


def add_class(sites, name):
    """Give the first site a further class, of its own first class's images turned negative."""
    for file in sorted(sites.glob("site0/train/*/*.png"))[:6]:
        (copy := file.parent.with_name(name) / file.name).parent.mkdir(exist_ok=True)
        ImageOps.invert(Image.open(file)).save(copy)


@pytest.mark.parametrize("strategy", ["fedavg", "fedapa", "ditto", "local"])
def test_a_new_class_grows_the_head_and_leaves_the_other_classes_as_they_were(strategy):
    base = in_simulation(sites := write_sites("sites"))
    first = run("first", f"strategy={strategy}", "rounds=2", base=base)
    add_class(Path(sites), "0 comes first")
    second = run("second", f"strategy={strategy}", "init=first", *STAY, base=base)
    before, after = (open_run(each).model(1) for each in (first, second))
    kept = [after.classes.index(name) for name in before.classes]
    assert len(after.classes) == len(kept) + 1
    heads = before.network.head, after.network.head
    torch.testing.assert_close(heads[1].weight[kept], heads[0].weight)
    assert scores(second)[1:] == scores(first)[1:]


def test_a_class_that_is_removed_or_spelt_anew_leaves_the_rest_of_the_head():
    base = in_simulation(sites := write_sites("sites"))
    before = open_run(run("first", "strategy=fedavg", "rounds=2", base=base)).model(1)
    for split in ("train", "test"):
        shutil.rmtree(sites / "site2" / split / "five")
        (sites / "site1" / split / "three").rename(sites / "site1" / split / "Three")
    after = open_run(run("second", "strategy=fedavg", "init=first", *STAY, base=base)).model(1)
    kept = [before.classes.index(name.lower()) for name in after.classes]
    assert len(kept) == 5
    torch.testing.assert_close(after.network.head.weight, before.network.head.weight[kept])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", mostly_exhaustive(STRATEGIES, "scaffold", "gpfl", "fedproto"))
def test_any_strategy_goes_on_after_a_class_is_added(strategy):
    base = in_simulation(sites := write_sites("sites"))
    run("first", *words_for(strategy), "rounds=1", base=base)
    add_class(Path(sites), "added")
    folder = run("second", *words_for(strategy), "init=first", "rounds=1", base=base)
    assert not any(record["failed"] or "unscored" in record for record in metrics(folder))


def test_a_state_is_grown_only_where_its_classes_can_be_told():
    change = ClassChange.between(["cat", "sea_lion"], ["ant", "cat", "sea lion"])
    heads = {"own": {"head.bias": torch.tensor([[1.0, 3.0], [0.0, 8.0]])}}
    assert change.grow_state(heads)["own"]["head.bias"].tolist() == [[2, 1, 3], [4, 0, 8]]
    counts = {"server": {"counts": torch.tensor([5, 7]), "mixing": torch.eye(2)}}
    assert change.grow_state(counts) is None
    fresh = {"server": {"counts": torch.zeros(3, dtype=torch.int64), "mixing": torch.zeros(2, 2)}}
    grown = change.grow_state(counts, fresh)["server"]
    assert (grown["counts"].tolist(), grown["mixing"].tolist()) == ([0, 5, 7], [[1, 0], [0, 1]])
    assert ClassChange.between(["cat"], ["dog"]) is None


def test_validation_images_that_the_start_trained_on_are_refused(personal, capsys):
    rows = json.loads((personal / "partition.json").read_text())
    rows["train"], rows["validation"] = rows["validation"], rows["train"]
    Path("swapped.json").write_text(json.dumps(rows))
    words = ("partition=file", "partition.path=swapped.json", f"init={personal}")
    small = (word for word in SMALL if "alpha" not in word)
    assert "of this run's validation examples" in refusal(capsys, "run", *small, *words)


def test_a_run_without_its_copy_is_refused_if_the_start_has_lost_its_checkpoint(personal, capsys):
    shutil.copytree(personal, "start")
    run("run", "strategy=fedper", "init=start", "participation=0.25", "rounds=1")
    shutil.rmtree("run/checkpoint/init")
    Path("start/checkpoint").rename("elsewhere")
    assert "has lost its checkpoint" in refusal(capsys, "resume", "run", "rounds=2")
    Path("elsewhere").rename("start/checkpoint")
    assert main(["resume", "run", "rounds=2"]) == 0
    assert Path("run/checkpoint/init").is_dir()


def test_a_start_that_cannot_serve_is_refused(personal, capsys):
    assert "is not a run folder" in refusal(capsys, "run", *SMALL, "init=nowhere")
    message = refusal(capsys, "run", *SMALL, f"init={personal}", "model=cnn4")
    assert "has model.name=lenet5, and this run has cnn4" in message
    message = refusal(capsys, "run", *SMALL, f"init={personal}", "dataset.size=32")
    assert f"init={personal} does not fit model=lenet5: fc1.weight has shape" in message
    shutil.copytree(personal, "start")
    summary = open_run("start").path / "summary.json"
    summary.write_text(summary.read_text().replace("finished", "interrupted"))
    assert "has not finished" in refusal(capsys, "run", *SMALL, "init=start")
