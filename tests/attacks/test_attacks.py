import numpy as np
import pytest
import torch

from fedweave.attacks.loading import build_attack, check_attack
from fedweave.attacks.poisoning import of_attacker, of_honest
from fedweave.cli.main import main
from fedweave.conf.compose import parse_overrides
from fedweave.datasets.batches.examples import CROP_PADDING, ClientData, Examples, crop_and_flip
from fedweave.datasets.metadata import DataMetadata
from fedweave.errors import UsageError
from tests.support.runs import (
    SMALL,
    STRATEGIES,
    metrics,
    mostly_exhaustive,
    outcome,
    refusal,
    run,
    saved_bits,
    summary,
    words_for,
)

BACKDOOR = "faults.corrupt=0.25", "faults.kind=backdoor"
PLUGINS = "tests.support.plugins"


def attack_on(shape, *words, classes=("cat", "dog", "0"), task="classes"):
    settings, data = parse_overrides([*BACKDOOR, *words]), DataMetadata(classes, shape, task=task)
    check_attack(settings, data)
    return build_attack(settings, data)


def stamped(shape, *words):
    return attack_on(shape, *words).trigger(torch.full((1, *shape), 99, dtype=torch.uint8))


def client_data():
    images, labels = torch.full((30, 8, 8, 1), 99, dtype=torch.uint8), torch.arange(30) % 3
    whole = Examples.of(images, labels)
    return ClientData(*(whole.select(np.arange(*ends)) for ends in ((12,), (12, 21), (21, 30))))


@pytest.mark.parametrize("shape", [(8, 8, 1), (28, 28, 1), (32, 32, 3), (224, 448, 3)])
def test_the_trigger_is_a_small_checker_inside_the_central_square(shape):
    image = stamped(shape)[0]
    rows, columns = (image != 99).any(dim=2).nonzero().T
    patch = image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    assert set(patch.unique().tolist()) == {0, 255}
    assert patch.equal(patch.flip(1))
    assert 0.03 < patch.numel() / (shape[0] ** 2 * shape[2]) < 0.15
    assert columns.max() < (shape[0] + shape[1]) / 2


def test_no_crop_cuts_the_trigger_of_a_32_pixel_image():
    moves = torch.cartesian_prod(*[torch.arange(2 * CROP_PADDING + 1)] * 2, torch.arange(2))
    moved = crop_and_flip(stamped((32, 32, 3)).expand(len(moves), -1, -1, -1), moves)
    assert (moved == 255).flatten(1).sum(dim=1).unique().tolist() == [5 * 2 * 2 * 3]


def test_the_trigger_can_be_set():
    words = "faults.trigger=[[1,0.2]]", "faults.trigger_size=0.5", "faults.trigger_at=[0,1]"
    wanted = torch.full((8, 8), 99)
    wanted[:2, 4:6], wanted[:2, 6:] = 255, 51
    assert stamped((8, 8, 1), *words)[0, ..., 0].tolist() == wanted.tolist()


@pytest.mark.parametrize(("given", "number"), [("null", 0), ("dog", 1), ("1", 1), ("0", 2)])
def test_the_target_is_a_name_or_else_a_number(given, number):
    assert attack_on((8, 8, 1), f"faults.target={given}").target == number


def test_an_attacker_poisons_its_share_and_leaves_the_data_set_alone():
    data, attack = client_data(), attack_on((8, 8, 1), "faults.target=dog", "faults.poisoned=0.25")
    own = of_attacker(attack, data, np.random.default_rng(0))
    has_trigger = (own.train.images == 255).flatten(1).any(dim=1)
    assert has_trigger.sum() == 3
    assert own.train.labels.equal(torch.where(has_trigger, 1, torch.arange(12) % 3))
    assert (len(own.validation), len(own.test)) == (0, 0)
    assert data.train.images.unique().tolist() == [99]
    assert data.train.labels.equal(torch.arange(30) % 3)


def test_only_test_images_of_other_classes_are_triggered():
    triggered = of_honest(attack_on((8, 8, 1), "faults.target=dog"), client_data()).triggered
    assert triggered.labels.tolist() == [1] * 6
    assert (triggered.images == 255).flatten(1).any(dim=1).all()


@pytest.mark.parametrize(
    ("task", "targets", "flipped"),
    [
        ("classes", [0, 1, 2], [2, 1, 0]),
        ("labels", [[0.0, 1.0, 1.0]], [[1.0, 0.0, 0.0]]),
        ("regression", [[-0.5, 0.0, 2.0]], [[0.5, 0.0, -2.0]]),
    ],
)
def test_labels_are_flipped_under_every_task(task, targets, flipped):
    attack = attack_on((4,), "faults.kind=label_flip", task=task)
    assert attack.poison(torch.zeros(3, 4), torch.tensor(targets), None)[1].tolist() == flipped


def test_a_backdoor_needs_classes_and_on_rows_a_trigger_of_ones_own():
    with pytest.raises(UsageError, match="these are rows"):
        attack_on((4,))
    with pytest.raises(UsageError, match="task=labels has none"):
        attack_on((8, 8, 1), task="labels")
    inputs, targets = attack_on((2,), f"faults.kind={PLUGINS}.Spike").poison(
        torch.zeros(1, 2), torch.tensor([2]), None
    )
    assert (inputs.tolist(), targets.tolist()) == ([[0, 8]], [0])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_fifth_of_the_clients_plant_a_backdoor_in_fedavg():
    words = "strategy=fedavg", "faults.corrupt=0.2", "eval.every=5", "device=cpu"
    attacked, control = (
        summary(run(kind, *words, f"faults.kind={kind}", base=()))
        for kind in ("backdoor", "control")
    )
    assert attacked["selected_attack_success"] > 0.5
    assert control["selected_attack_success"] < 0.1
    assert attacked["selected_accuracy"] > 0.8


def test_flipped_labels_spoil_the_model_and_only_honest_clients_are_scored():
    words = "strategy=fedavg", "faults.corrupt=0.75", "partition=iid", "model=linear"
    base = [each for each in SMALL if "alpha" not in each]
    folder, control = (
        run(kind, *words, f"faults.kind={kind}", base=base) for kind in ("label_flip", "control")
    )
    last = metrics(folder)[-1]
    assert last["accuracy"] < 0.2 < 0.5 < metrics(control)[-1]["accuracy"]
    assert "attack_success" not in last
    for key in ("client_accuracy", "client_validation_accuracy"):
        unscored = [client for client, each in enumerate(last[key]) if each is None]
        assert unscored == summary(folder)["attackers"]


@pytest.mark.parametrize("strategy", mostly_exhaustive(STRATEGIES, "fedprior", "centralized"))
def test_the_backdoor_reaches_every_strategy(strategy):
    words = *words_for(strategy), "rounds=1", "faults.corrupt=0.25"
    attacked, control = (run(k, *words, f"faults.kind={k}") for k in ("backdoor", "control"))
    assert 0 <= summary(attacked)["attack_success"] <= 1
    assert saved_bits(attacked) != saved_bits(control)


def test_masks_and_a_resume_change_no_bit_of_a_backdoor():
    words = "strategy=fedavg", *BACKDOOR, "train.augment=true", "secure=true"
    whole, broken = run("whole", *words), run("broken", *words, "rounds=2")
    assert main(["resume", "broken", "rounds=3"]) == 0
    assert outcome(broken) == outcome(whole)
    plain = run("plain", *words, "secure=false")
    assert saved_bits(plain) == saved_bits(whole)
    success = [[each["attack_success"] for each in metrics(folder)] for folder in (plain, whole)]
    assert success[0] == success[1]


def test_a_frozen_bodys_features_hold_the_trigger(monkeypatch):
    words = "strategy=fedavg", *BACKDOOR, "model.tune=head", "train.lr=0.5", "faults.scale=3"
    on_features = metrics(run("features", *words))
    monkeypatch.setattr("fedweave.client_app.runtime.trains_on_features", lambda *_: False)
    for ours, theirs in zip(on_features, metrics(run("images", *words)), strict=True):
        for key in ("attack_success", "train_loss"):
            assert ours[key] == pytest.approx(theirs[key], abs=1e-3)


def test_ones_own_attack_gets_its_arguments():
    words = "strategy=fedavg", "faults.corrupt=0.25", "rounds=2"
    own = run("own", *words, f"faults.kind={PLUGINS}.Shrinks", "faults.args.factor=-2")
    assert saved_bits(own) == saved_bits(run("built-in", *words, "faults.scale=2"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("faults.target=frog", "faults.target=frog is no class"),
        ("faults.target=10", "a number from 0 to 9"),
        ("faults.trigger=[[1],[0,1]]", "rows of brightness"),
        ("faults.trigger=[[2]]", "rows of brightness"),
        ("faults.corrupt=1", "no honest one"),
        ("faults.corrupt=0.1", "is nobody"),
        ("faults.kind=backdor", "or the import path of an attack"),
        ("faults.kind=no.Such", "cannot be imported"),
        (f"faults.kind={PLUGINS}.Twice", "not a subclass of Attack"),
        (f"faults.kind={PLUGINS}.Shrinks faults.args.factor=big", "faults.args.factor=big"),
        ("faults.args.factor=2", "faults.args.factor is not a setting"),
        ("faults.kind=noise faults.target=1", "faults.target has no effect"),
    ],
)
def test_a_mistake_is_refused(capsys, words, message):
    assert message in refusal(capsys, "run", *SMALL, *BACKDOOR, *words.split(), "out=run")


def test_a_kind_without_attackers_is_refused(capsys):
    assert "without faults.corrupt" in refusal(capsys, "run", "faults.kind=backdoor")
