"""`fedweave deploy withdraw`, on a kit whose devices run in this process."""

import io
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.server_app.app import serve
from fedweave.server_app.plan import create_run
from fedweave.store.fleet_records import FleetRecords
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_bundle, load_tensors, save_bundle
from tests.store.released import RELEASES, contents, unpack
from tests.support.fleet import kinds
from tests.support.members import fleet_of_a_kit, train
from tests.support.processes import free_port
from tests.support.runs import metrics, mostly_exhaustive, refusal, summary
from tests.support.sites import write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

WITHDRAW = ("deploy", "withdraw", "kit", "1", "--yes")
OWN_ROWS = {  # where each keeps what is device 1's alone
    "fedapa": lambda state: state["bank"]["models"][1],
    "fedapa_prior": lambda state: state["averages"]["head.weight"][1],
    "fedpac": lambda state: state["heads"]["head.weight"][1],
    "pfedhn": lambda state: state["hypernetwork"]["embeddings"][1],
    "pfedla": lambda state: state["hypernetwork 1"]["output"],
    "pfedgraph": lambda state: state["bank"]["models"][1],
}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), [("zero", "one")] * 3)


@pytest.fixture
def fleet(sites, monkeypatch):
    return fleet_of_a_kit(sites, monkeypatch)


def withdraw(fleet, *words):
    fleet.online.discard(1)
    return main([*WITHDRAW, *words])


def state_of(run):
    return load_bundle(RunFolder(run).checkpoint)[0]


def files_with(data, *folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if data in file.read_bytes()]


def add_a_round(fleet, run):
    settings = (folder := RunFolder(run)).read_settings()
    folder.write_settings(settings.model_copy(update={"rounds": settings.rounds + 1}))
    serve(fleet, folder)
    assert (summary(run)["status"], metrics(run)[-1]["failed"]) == ("finished", 0)


@pytest.mark.parametrize("strategy", mostly_exhaustive(list(OWN_ROWS), "fedapa"))
def test_a_sites_row_goes_from_every_copy_and_the_runs_go_on(fleet, strategy, capsys):
    words = (f"strategy={strategy}", "transfer=compressed")
    train(fleet, "first", *words, "rounds=2")
    train(fleet, "second", *words, "init=first")
    runs = ("first", "second", "second/checkpoint/init")
    rows = [OWN_ROWS[strategy](state_of(run)).numpy().tobytes() for run in runs]
    assert all(files_with(data, "first", "second") for data in (*rows, b"clinic-1"))
    assert Path("first/checkpoint/sent").exists()
    before = metrics("first")
    capsys.readouterr()
    assert withdraw(fleet) == 0
    said = capsys.readouterr().out
    assert f"{Path('second').absolute()}: it took part" in said
    assert "still bear the influence of device 1" in said
    for data in (*rows, b"clinic-1"):
        assert not files_with(data, "first", "second", "kit/server/status")
    assert not Path("first/checkpoint/sent").exists()
    for old, new in zip(before, metrics("first"), strict=True):
        assert new["client_accuracy"] == [
            old["client_accuracy"][0],
            None,
            old["client_accuracy"][2],
        ]
    assert summary("first")["client_images"]["train"][1] == 0
    assert not RunFolder("first").changed_results()
    add_a_round(fleet, "second")
    assert metrics(train(fleet, "third", *words, "init=first"))[0]["sampled"] == 2


def test_the_other_sites_keep_their_rows_and_the_run_still_reports(fleet):
    before = state_of(train(fleet, "run", "strategy=fedapa", "strategy.lr=100", "rounds=2"))
    Path("run/report.html").write_text("clinic-1")
    assert withdraw(fleet) == 0
    after = state_of("run")
    assert after["bank"]["models"][[0, 2]].equal(before["bank"]["models"][[0, 2]])
    assert before["server"]["weights"][0, 1] > 0 == after["server"]["weights"][0, 1]
    torch.testing.assert_close(after["server"]["weights"].sum(dim=1), torch.ones(3))
    assert not Path("run/report.html").exists()
    assert main(["report", "run"]) == 0


def test_a_global_model_that_is_the_sites_own_is_replaced(fleet):
    train(fleet, "run", "strategy=fedapa_prior", "rounds=2")
    own = state_of("run")["averages"]["head.weight"]
    file = RunFolder("run").global_model
    assert load_tensors(file)[0]["fc3.weight"].equal(own[0])
    assert main(["deploy", "withdraw", "kit", "0", "--yes"]) == 0
    assert not files_with(own[0].numpy().tobytes(), "run")
    assert load_tensors(file)[0]["fc3.weight"].equal(own[1])


def test_a_users_strategy_is_purged_as_far_as_can_be_told(fleet, capsys):
    own = ("strategy=fedavg", "strategy.server=tests.support.members.Remembering")
    before = state_of(train(fleet, "known", *own))["own"]
    train(fleet, "unknown", own[0], "strategy.server=tests.support.members.Hoarding")
    assert withdraw(fleet) == 1
    error = capsys.readouterr().err
    assert "unknown: It cannot be told whose these parts of the state are: hoard" in error
    assert "/known" not in error
    after = state_of("known")["own"]
    assert after["losses"].equal(before["losses"] * torch.tensor([1, 0, 1]))
    assert before["bias of 1"].any()
    assert not after["bias of 1"].any()
    assert after["bias of 2"].equal(before["bias of 2"])


def test_it_lists_only_runs_that_learnt_from_the_site_and_finds_moved_ones(fleet, capsys):
    train(fleet, "first", "strategy=fedavg")
    fleet.online.discard(1)
    train(fleet, "apart", "strategy=fedavg")
    train(fleet, "later", "strategy=fedavg", "init=first")
    Path("first").rename("moved")
    capsys.readouterr()
    assert withdraw(fleet) == 0
    said = capsys.readouterr().out
    assert "later: it started from a run that may have learnt from the device" in said
    assert "apart" not in said
    assert f"with --run:\n  {Path('first').absolute()}" in said
    assert summary("moved")["client_names"][1] == "clinic-1"
    assert withdraw(fleet, "--run", "moved") == 0
    assert summary("moved")["client_names"][1] == "1"


def test_nothing_changes_after_a_no_or_while_a_run_is_going(fleet, capsys, monkeypatch):
    monkeypatch.setattr("fedweave.store.run_folder.LOCK_PATIENCE_SECONDS", 0)
    train(fleet, "run", "strategy=fedavg")
    before = contents("kit"), Path("run/metrics.jsonl").read_bytes()
    monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
    main(list(WITHDRAW[:-1]))
    assert "its own scores" in capsys.readouterr().out
    with RunFolder("run").locked():
        assert "still going. Nothing is withdrawn" in refusal(capsys, *WITHDRAW)
    assert "has no device 7" in refusal(capsys, "deploy", "withdraw", "kit", "7", "--yes")
    assert (contents("kit"), Path("run/metrics.jsonl").read_bytes()) == before
    assert main(list(WITHDRAW[:-1])) == 0  # as from a script, since the input has ended
    assert "Device 1 is withdrawn" in capsys.readouterr().out
    assert Path("run/metrics.jsonl").read_bytes() != before[1]


def test_a_kill_at_any_step_leaves_a_run_that_resumes(fleet, monkeypatch):
    train(fleet, "run", "strategy=fedapa")
    replace, copies = Path.replace, []

    def copy_as_a_kill_leaves_it(file, target):
        if Path("run").absolute() in file.parents:
            copies.append(shutil.copytree("run", f"killed{len(copies)}"))
        return replace(file, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_as_a_kill_leaves_it)
        assert withdraw(fleet) == 0
    outcomes = set()
    for copy in copies:
        with (folder := RunFolder(copy)).locked():
            assert not folder.changed_results()
            assert load_bundle(folder.checkpoint)[1]["metrics"] == folder.metrics_checksum()
        outcomes.add(summary(copy)["client_names"][1])
    assert outcomes == {"clinic-1", "1"}
    add_a_round(fleet, copies[-3])


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_run_is_purged_and_still_opens(release):
    unpack(release)
    config = Path("kit/server/server.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"control_port": free_port()}))
    assert main([*WITHDRAW, "--run", "on_devices"]) == 0
    folder = RunFolder("on_devices")
    assert [each["client_accuracy"][1] for each in folder.read_metrics()] == [None, None]
    assert load_bundle(folder.checkpoint)[1]["metrics"] == folder.metrics_checksum()
    assert not folder.changed_results()
    words = ("dataset=devices", "strategy=fedper", "init=on_devices", "clients=2", "out=next")
    assert create_run(compose_settings([*words, "dataset.channels=1"])).folder.init.is_dir()


def test_only_a_cluster_that_is_the_sites_alone_loses_its_model(fleet):
    folder = RunFolder(train(fleet, "run", "strategy=ifca"))
    state, noted = load_bundle(folder.checkpoint)
    state["clusters"]["of_client"] = torch.tensor([0, 1, 0])
    state["model 1"]["head.weight"] += 1
    save_bundle(folder.checkpoint, state, noted)
    assert withdraw(fleet) == 0
    for part in ("model", "model 1"):
        assert state_of("run")[part]["head.weight"].equal(state["model"]["head.weight"])


def test_a_run_is_cleared_only_if_it_surely_used_nothing_of_the_site(fleet, capsys):
    def leave_after_the_handshake(fleet, client, message):
        if client == 1 and "train" in kinds(message):
            fleet.online.discard(1)
            return True
        return False

    train(fleet, "whole", "strategy=fedavg")
    fleet.before = leave_after_the_handshake
    for out, *words in (
        ("lost", "strategy=fedavg"),
        ("after_lost", "strategy=fedavg", "init=lost"),
        ("after_whole", "strategy=fedavg", "init=whole"),
        ("statistics", "strategy=dbe"),
    ):
        fleet.online.add(1)
        fleet.starts[1] += 1
        assert summary(train(fleet, out, *words))["clients_with_lost_updates"] == [1]
    assert files_with(b"clinic-1", "lost")
    for _ in range(2):  # the purged records still prove it
        capsys.readouterr()
        assert withdraw(fleet) == 0
        lists = capsys.readouterr().out.partition("This revokes")[0].split("used none of its")
        learnt, cleared = ({*re.findall(r"^  /.*/(\w+)", each, re.MULTILINE)} for each in lists)
        assert learnt == {"whole", "after_whole", "statistics"}
        assert cleared == {"lost", "after_lost"}
    assert not files_with(b"clinic-1", "lost", "after_lost")


def test_the_logs_and_later_output_neither_tell_of_the_site_nor_misstate_it(fleet, capsys):
    folder = RunFolder(train(fleet, "run", "strategy=fedavg"))
    folder.flower_log.write_text(printed := capsys.readouterr().out)
    assert "rests on" in printed
    others = "Devices 0, 10 kept their model.\n"
    folder.warnings.write_text(f"Devices 0 (a), 1 kept their model.\nDevices [1] keep.\n{others}")
    assert withdraw(fleet) == 0
    assert "its scores and its sizes" in capsys.readouterr().out
    assert "test images" not in folder.flower_log.read_text()
    assert folder.warnings.read_text() == others
    serve(fleet, folder)
    assert main(["report", "run"]) == 0
    said = " ".join(capsys.readouterr().out.split()) + Path("run/results.md").read_text("utf-8")
    assert "still includes withdrawn client 1." in said
    assert "still include withdrawn sites: 1." in said
    assert "no test images" not in said
    assert "rests on" not in said
    add_a_round(fleet, "run")
    assert "no test images" not in capsys.readouterr().out


def test_a_run_says_of_a_device_outside_its_hours_what_status_says(fleet):
    FleetRecords.of_this_server().update_device(2, away_until="2999-01-01T12:00:00+00:00")
    fleet.online.discard(2)
    said = RunFolder(train(fleet, "run", "strategy=fedavg")).read_warnings()
    assert "Device 2 is outside its hours until" in said
    assert "not connected" not in said
