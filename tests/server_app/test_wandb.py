import socket
import sys
from pathlib import Path

import pytest

from fedweave.conf.compose import compose_settings
from fedweave.server_app.shareable import shareable_settings, shareable_table
from fedweave.server_app.tracking import Tracker
from fedweave.store.run_folder import RunFolder
from tests.support.processes import fedweave, free_port
from tests.support.runs import SMALL, metrics, summary
from tests.support.wandb_files import history, records


@pytest.fixture
def env(flower_env):
    """No key, and a server address at which nothing listens."""
    plain = {key: value for key, value in flower_env.items() if not key.startswith("WANDB_")}
    unreachable = f"http://127.0.0.1:{free_port()}"
    return plain | {"WANDB_BASE_URL": unreachable, "WANDB_ERROR_REPORTING": "false"}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_offline_mode_records_each_round_once_under_one_id_across_a_resume(env):
    assert fedweave("run", *SMALL, "wandb.mode=offline", "out=run", env=env).returncode == 0
    assert fedweave("resume", "run", "rounds=5", "engine.workers=0", env=env).returncode == 0
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2  # none from a client
    assert files[0].name == files[1].name
    starts = [each.run for each in records(files[1]) if each.HasField("run")]
    assert starts[0].resume  # or `wandb sync` would let it replace the first
    logged = [(row["round"], row["personal/accuracy"]) for file in files for row in history(file)]
    assert logged == [(record["round"], record["accuracy"]) for record in metrics("run")]


@pytest.mark.slow
@pytest.mark.parametrize("key", [{}, {"WANDB_API_KEY": "0" * 40}], ids=["no key", "no network"])
@pytest.mark.exhaustive
def test_online_mode_falls_back_and_the_run_finishes(env, key):
    done = fedweave(
        "run", *SMALL, "engine.workers=0", "wandb.mode=online", "out=run", env=env | key
    )
    assert done.returncode == 0
    assert "logs offline" in done.stderr
    assert (summary("run")["status"], len(metrics("run"))) == ("finished", 3)
    assert len(history(next(Path("run/wandb").glob("offline-run-*/*.wandb")))) == 3


def typed_everywhere(text):
    """Settings in which each key that takes free text has this one."""
    usual = compose_settings([*SMALL, "strategy=fedprox", "wandb.mode=offline", "out=run"])
    keys = ("path", "root", "layout", "label_column", "group_pattern")
    dataset = {"name": "folder", "ignore": [text], **dict.fromkeys(keys, text)}
    model = {"name": f"hf:{text}", "pretrained": text, "head": text, "args": {text: 1}}
    parts = {"dataset": dataset, "model": model, "strategy": {"client": text, "table": text}}
    changed = {key: getattr(usual, key).model_copy(update=each) for key, each in parts.items()}
    return usual.model_copy(update=changed | {"out": text, "init": text})


def test_wandb_gets_no_path_no_typed_text_and_nothing_of_the_machine(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["Jane_Doe.py", "dataset.path=Jane_Doe"])
    monkeypatch.setattr(socket, "gethostname", lambda: "Jane_Doe")
    (folder := RunFolder("Jane_Doe")).make()
    with Tracker(folder, typed_everywhere("Jane_Doe")) as tracker:
        tracker.log({"round": 1, "scored": "global", "accuracy": 0.5, "failures": {1: "Jane_Doe"}})
    (file,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    sent = "".join(map(str, records(file)))
    assert "fedprox" in sent
    assert history(file)[0]["global/accuracy"] == 0.5
    assert [each for each in ("Jane_Doe", str(Path.cwd()), sys.prefix) if each in sent] == []
    assert not [each for each in (file.parent / "files").rglob("*") if each.is_file()]


def test_wandb_gets_the_bytes_so_far_also_after_a_resume():
    costs = {"wire_up": 5, "wire_down": 7, "simulated_seconds": 1.5}
    (folder := RunFolder("run")).make()
    folder.append_metrics({"round": 1, **costs})
    with Tracker(folder, typed_everywhere("text")) as tracker:
        tracker.log({"round": 2, **costs})
    (logged,) = history(next(folder.path.glob("wandb/offline-run-*/*.wandb")))
    assert logged.items() >= (costs | {"total/wire_up": 10, "total/wire_down": 14}).items()


def test_numbers_and_our_own_words_go_and_class_names_do_not():
    words = [
        "dataset=devices",
        "dataset.classes=[cpu,adam]",
        "train.optimizer=adam",
        "train.lr=0.5",
    ]
    told = shareable_settings(compose_settings([*words, "model=lenet5", "out=run"]))
    assert (told["train"]["optimizer"], told["train"]["lr"]) == ("adam", 0.5)
    assert (told["model"]["name"], told["dataset"]["name"]) == ("lenet5", "devices")
    assert "classes" not in told["dataset"]


def test_a_table_keeps_its_rows_apart_without_their_paths():
    row = {"strategy": "fedavg", "tuned": "train.lr=0.1", "partition.alpha": "0.5", "accuracy": 0.5}
    rows = [row | {"dataset.path": p, "error": p, "folder": p} for p in ("/a", "1961", "/a")]
    assert shareable_table(rows) == [row | {"dataset.path": f"value {n}"} for n in (1, 2, 1)]
