"""Runs share a frozen body's features and its file, and each still stands on its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedweave import FedweaveError, load_model
from fedweave.cli.main import main
from fedweave.client_app.simulation import open_simulation
from fedweave.models.backbones import describe_backbone
from fedweave.store.sharing import share_with_other_runs
from tests.support.backbones import write_backbone
from tests.support.fleet import Fleet, deploy
from tests.support.runs import outcome, run
from tests.support.sites import write_sites

HEAD = ("strategy=fedavg", "model.tune=head", "validation=0", "rounds=2")
FROZEN = "models/frozen.safetensors"


@pytest.fixture
def backbone():
    return write_backbone("timm:test_resnet", "weights")[0], "model.size=32", *HEAD


def resume(folder, rounds):
    open_simulation.cache_clear()
    assert main(["resume", str(folder), f"rounds={rounds}"]) == 0


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_cache_filled_by_another_partition_changes_no_bit(precision, backbone, cache, computed):
    words = (*backbone, f"train.precision={precision}")
    cold = run("cold", *words)
    assert sum(computed) == 240 + 80
    shutil.rmtree(cache / "features")
    run("other", *words, "seed=5", "clients=3", "strategy=closed_form")
    computed.clear()
    assert outcome(run("warm", *words)) == outcome(cold)
    assert sum(computed) == 0


def test_a_run_goes_on_without_the_cache_or_without_its_own_features(cache, computed):
    folder = run("run", *HEAD)
    shutil.rmtree(cache)
    resume(folder, 3)
    assert sum(computed) == 240 + 80
    (folder / "checkpoint/features/1.safetensors").write_bytes(b"damaged")
    resume(folder, 4)
    assert outcome(folder) == outcome(run("unbroken", *HEAD, "rounds=4"))


def test_augmented_images_have_no_stored_features(computed):
    run("run", *HEAD, "train.augment=true")
    assert sum(computed) == 80


def test_seeds_share_one_backbone_and_outlive_each_other(backbone, cache):
    first, second = (run(f"seed{seed}", *backbone, f"seed={seed}") for seed in (0, 1))
    assert (first / FROZEN).samefile(second / FROZEN)
    assert not (first / FROZEN).stat().st_mode & 0o222
    unbroken = outcome(run("unbroken", *backbone, "seed=1", "rounds=3"))
    for folder in (first, cache, "weights", "unbroken"):
        shutil.rmtree(folder)
    resume(second, 3)
    assert outcome(second) == unbroken


def test_damage_to_a_shared_backbone_is_noticed_and_not_passed_on(backbone):
    first, second = (run(name, *backbone) for name in ("first", "second"))
    sound = (first / FROZEN).read_bytes()
    (first / FROZEN).chmod(0o644)
    (first / FROZEN).write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(FedweaveError, match="damaged"):
        load_model(second)
    assert (run("third", *backbone) / FROZEN).read_bytes() == sound
    resume(second, 2)
    assert (second / FROZEN).samefile(Path("third", FROZEN))


def test_a_pretrained_head_is_kept_though_it_is_not_in_the_frozen_file(backbone):
    start = run("start", *backbone, "model.tune=all", "rounds=1") / "models/global.safetensors"
    words = (*backbone, f"model.pretrained={start}", "strategy=local", "participation=0.25")
    unbroken, folder = run("unbroken", *words, "rounds=3"), run("run", *words)
    head = load_file(folder / "checkpoint/start.safetensors")["head.weight"]
    assert torch.equal(head, load_file(start)["head.weight"])
    assert "head.weight" not in load_file(folder / FROZEN)
    resume(folder, 3)
    assert outcome(folder) == outcome(unbroken)


def test_files_with_other_readers_are_not_linked_and_a_lost_cache_is_no_error(cache):
    files = [Path(name) for name in ("open", "closed", "closed too", "late")]
    for file, mode in zip(files, (0o644, 0o600, 0o600, 0o600), strict=True):
        file.write_bytes(b"weights")
        file.chmod(mode)
    for file in files[:3]:
        share_with_other_runs(file)
    shutil.rmtree(cache)
    cache.touch()
    share_with_other_runs(files[3])
    assert [file.stat().st_nlink for file in files] == [1, 2, 2, 1]


@pytest.mark.usefixtures("_no_waiting")
def test_a_device_keeps_its_features_in_its_own_folder(tmp_path_factory, cache, computed):
    fleet = Fleet(write_sites(tmp_path_factory.mktemp("sites")))
    deploy(fleet, "strategy=fedavg", "model.tune=head", "rounds=1").rename("first")
    assert sum(computed) > 0
    computed.clear()
    deploy(fleet, "strategy=local", "model.tune=head", "rounds=1")
    assert sum(computed) == 0
    assert Path("device0/features/features.sqlite").exists()
    assert not (cache / "features").exists()


def test_a_backbone_is_measured_again_once_its_config_changes(backbone):
    name = backbone[0].removeprefix("model=")
    before, file = describe_backbone(name), next(Path("weights").glob("*/config.json"))
    config = json.loads(file.read_text())
    config["pretrained_cfg"]["mean"] = [0.1, 0.2, 0.3]
    file.write_text(json.dumps(config))
    assert before.mean != describe_backbone(name).mean == pytest.approx((0.1, 0.2, 0.3))
