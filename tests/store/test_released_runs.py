"""The runs and models that each release stored open, predict, report and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from pydantic import BaseModel

import fedweave
from fedweave.cli.main import main
from fedweave.core.settings.run import deciding
from fedweave.datasets.loading import load_dataset
from fedweave.server_app.checkpoint import run_identity
from fedweave.server_app.plan import make_plan
from fedweave.store.formats import SETTINGS
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_metadata
from fedweave.strategies.loading import build_client_half, hyperparameters
from tests.formats import IMAGES, NETWORK
from tests.store.released import RELEASES, RUNS, assert_predicts, contents, replace_in, unpack
from tests.support.runs import metrics, refusal, run, summary

MISREAD = {
    ("0.1", "masks"): "took masks for images",
    ("0.1", "by_site"): "images of other clients' sites",
    ("0.2", "masks_as_0.1"): "took masks for images",
}


def faults_of(path):
    folder = RunFolder.open(path)
    return folder.known_faults(load_dataset(folder.read_settings().dataset))


@pytest.mark.parametrize("release", RELEASES)
def test_every_model_predicts_as_the_release_did_and_reading_writes_nothing(release):
    expected = unpack(release)["stored"]
    before = contents(".")
    for path in (*before, Path()):  # which does not bind root, so the contents are compared too
        path.chmod(0o555)
    try:
        for top in {file.partition("/")[0] for file in expected}:
            assert_predicts(expected, top, 1e-5)
        for config in Path().rglob("config.yaml"):
            opened = fedweave.open_run(config.parent)
            assert opened.settings["rounds"] == opened.summary["rounds"] == len(opened.metrics) == 2
            assert not RunFolder(config.parent).changed_results()
        assert contents(".") == before
    finally:
        for path in (Path(), *before):
            path.chmod(0o755)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.exhaustive
def test_every_run_reports_and_is_left_as_it_was(release, capsys):
    unpack(release)
    shutil.rmtree("data")
    before = contents("runs")
    for folder in (*Path("runs").iterdir(), Path("on_devices")):
        assert main(["report", str(folder), f"out=reports/{folder.name}"]) == 0
        printed = capsys.readouterr().out
        if (release, folder.name) != ("0.2", "masks"):  # whose few images leave none to test
            stored = summary(folder)
            accuracy = stored["selected_accuracy" if stored["selected_round"] else "accuracy"]
            tables = Path("reports", folder.name, "results.md").read_text(encoding="utf-8")
            assert f"{100 * accuracy:.1f}" in tables
        assert ("DBE without its bias" in printed) == ((release, folder.name) == ("0.1", "dbe"))
    assert contents("runs") == before


@pytest.mark.parametrize(("release", "name"), [each for each in RUNS if each not in MISREAD])
def test_a_run_resumes_to_where_the_release_took_it(release, name):
    expected, folder = unpack(release)["resumed"], f"runs/{name}"
    logged = metrics(folder)
    assert main(["resume", folder, "rounds=3"]) == 0
    assert metrics(folder)[:2] == logged
    if name == "private":  # whose noise is secret
        assert summary(folder)["privacy"]["releases"] == 3
    elif name != "hard_groups":  # which goes on with learned weights
        assert_predicts(expected, folder, 1e-4)
    assert main(["resume", folder, "rounds=4"]) == 0
    is_wrong = (release, name) == ("0.1", "dbe")
    assert ["DBE without its bias" in each for each in faults_of(folder)] == [True] * is_wrong
    assert not RunFolder(folder).changed_results()


@pytest.mark.parametrize(("release", "name"), MISREAD)
def test_a_run_on_misread_data_is_known_to_be_wrong_and_does_not_resume(release, name, capsys):
    unpack(release)
    folder, reason = f"runs/{name}", MISREAD[release, name]
    Path(folder, "checkpoint/lock").touch()
    before = {path: each and each[0] for path, each in contents(folder).items()}
    (fault,) = faults_of(folder)
    assert reason in fault
    assert reason in refusal(capsys, "resume", folder, "rounds=3").splitlines()[-1]
    assert {path: each and each[0] for path, each in contents(folder).items()} == before


@pytest.mark.parametrize(("name", "code"), [("photos", 0), ("masks", 2), ("by_site", 2)])
def test_a_first_release_run_without_a_checkpoint_resumes_only_on_its_right_rows(name, code):
    unpack("0.1")
    Path(f"runs/{name}/metrics.jsonl").unlink()
    shutil.rmtree(f"runs/{name}/checkpoint")
    assert main(["resume", f"runs/{name}"]) == code


def test_changed_files_are_not_blamed_on_a_release_that_read_them_rightly(capsys):
    unpack("0.2")
    Image.new("L", (8, 8)).save("data/photos/site0/train/top/0.png")
    assert not faults_of("runs/photos")
    assert "dataset is not what the run started with" in refusal(capsys, "resume", "runs/photos")


@pytest.mark.parametrize("release", RELEASES)
def test_no_setting_of_a_stored_run_comes_from_a_default(release):
    """This fails when a key is added without a step."""
    unpack(release)
    for config in Path().rglob("config.yaml"):
        stored = SETTINGS.upgrade(yaml.safe_load(config.read_text()), config)
        settings = RunFolder(config.parent).read_settings()
        assert stored == settings.as_dict()
        half = type(build_client_half(settings.strategy))
        assert hyperparameters(half).model_fields.keys() <= stored["strategy"].keys()


@pytest.mark.parametrize("release", RELEASES)
def test_other_defaults_change_no_stored_run(release, monkeypatch):
    expected = unpack(release)["resumed"]
    run("new", "rounds=1", "dataset.size=16")
    folders = [RunFolder(each) for each in ("runs/fedproto", "runs/photos", "new")]
    before = [folder.read_settings().as_dict() for folder in folders]
    settings = folders[0].read_settings()
    others = {
        type(settings.train): {"optimizer": "adam", "steps": 1, "schedule": "cosine"},
        type(settings.model): {"tune": "head", "size": 12},
        type(settings.partition): {"merge": True, "balance": True},
        type(settings.dataset): {"max_size": 4, "pixel_range": (0.0, 9.0)},
        type(settings): {"init": "elsewhere"},
    }
    try:
        with monkeypatch.context() as patch:
            for section, defaults in others.items():
                for key, value in defaults.items():
                    patch.setattr(section.model_fields[key], "default", value)
            rebuild(others)
            assert type(settings.train)().optimizer == "adam"
            assert [folder.read_settings().as_dict() for folder in folders] == before
            assert main(["resume", "runs/fedproto", "rounds=3"]) == 0
    finally:
        rebuild(others)
    assert_predicts(expected, "runs/fedproto", 1e-4)


def rebuild(sections: dict[type[BaseModel], object]):
    for section in sections:
        section.model_rebuild(force=True)


@pytest.mark.parametrize(
    ("release", "typed", "native"),
    [("0.1", "true", False), ("0.2", "true", False), ("0.2", "all", True)],
)
def test_a_squeezenet_run_keeps_the_kernels_that_it_had(release, typed, native):
    unpack(release)
    folder = RunFolder(f"kernels/{typed}")
    settings = folder.read_settings()
    assert settings.train.native is native
    stored = deciding(load_metadata(folder.checkpoint)["identity"]["settings"])
    now = deciding(run_identity(make_plan(settings))["settings"])
    assert stored["train.native"] is native
    assert [key for key in now if stored.get(key) != now[key]] == ["format"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("lr: 0.2", "lr: 0.3", "train.lr"),
        ("train:", "train:\n  optimizer: adam", "train.optimizer"),
    ],
)
def test_a_migrated_checkpoint_still_notices_other_settings(release, old, new, named, capsys):
    unpack(release)
    replace_in("runs/fedapa/config.yaml", old, new)
    assert f"{named} is not what the run started with" in refusal(capsys, "resume", "runs/fedapa")


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_summary_and_its_metrics_have_the_keys_of_a_new_run(release):
    unpack(release)
    old = fedweave.open_run("runs/fedapa")
    new = fedweave.open_run(run("new", "rounds=2", "dataset.size=16"))
    assert new.summary.keys() - old.summary.keys() <= {"checksums", "crc32"}
    assert new.summary["hardware"].keys() == old.summary["hardware"].keys()
    assert new.metrics[-1].keys() == old.metrics[-1].keys()
    rows = json.loads(Path("runs/fedapa/partition.json").read_text())
    assert old.summary["client_images"] == {split: list(map(len, rows[split])) for split in rows}
    assert old.summary["client_names"] == ["0", "1"]
    assert (old.summary["requested_updates"], old.summary["lost_updates"]) == (4, 0)
    files = ("runs/fedapa/models/client-0.safetensors", "new/models/client-0.safetensors")
    assert load_metadata(Path(files[0])).keys() == load_metadata(Path(files[1])).keys()


def test_stored_shared_parts_give_the_newcomer_that_the_release_gave():
    expected = unpack("0.2")["stored"]
    shutil.rmtree("newcomer/own")
    words = ["dataset.path=data/photos/site0", "device=cpu", "out=newcomer/own", "--trust", NETWORK]
    assert main(["personalize", "newcomer/shared.safetensors", *words]) == 0
    assert_predicts(expected, "newcomer", 1e-3)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_starts_a_new_one_and_serves_a_newcomer(release):
    expected = unpack(release)["stored"]["runs/photos/models/global.safetensors"]
    own = ["dataset.path=data/photos/site0", "device=cpu", "train.lr=1e-9"]
    assert main(["personalize", "runs/photos", *own, "--round=last", "out=served"]) == 0
    base = ("dataset=folder", "dataset.size=8", "strategy=fedavg", "clients=2", "rounds=1")
    run("next", "init=runs/photos", "init_round=last", *own, base=base)
    for folder in ("served", "next"):  # at that rate, neither has left the stored model
        found = fedweave.load_model(folder, trust=NETWORK).probabilities(IMAGES)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    run("from_best", "init=runs/photos", *own, base=base)
    selected = fedweave.load_model("runs/photos", trust=NETWORK).probabilities(IMAGES)
    found = fedweave.load_model("from_best", trust=NETWORK).probabilities(IMAGES)
    np.testing.assert_allclose(found, selected, atol=1e-5)


def test_a_refusal_of_other_data_names_the_corrections_only_for_a_stored_run(capsys):
    unpack("0.2")
    base = ("dataset=folder", "dataset.path=data/photos", "strategy=fedavg", "rounds=1")
    run("new", "dataset.size=16", base=base)
    photo = Path("data/photos/site0/train/top/0.png")
    Image.fromarray(255 - np.asarray(Image.open(photo))).save(photo)
    assert "fedweave 0.1 or 0.2 misread" in refusal(capsys, "resume", "runs/photos", "rounds=3")
    message = refusal(capsys, "resume", "new", "rounds=2")
    assert "dataset is not what the run started with" in message
    assert "misread" not in message
