"""Sweeps that go to Hydra's launchers, and sweeps that keep only their metrics."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fedweave.cli.main import main
from fedweave.comparisons.launcher import Launcher
from fedweave.store.run_folder import RunFolder
from tests.support.processes import PATIENCE, PROJECT, python_path, started, wait_until
from tests.support.runs import SMALL, metrics, outcome, summary

IN_PROCESS = "hydra/launcher=here"
SUBMITIT = "hydra/launcher=submitit_local"
GRID = ("strategies=[fedavg,fedper]", "seeds=[0]")
SWEEPS = {
    "compare": ("compare", *GRID),
    "multirun": ("run", "-m", "strategy=fedavg,fedper", "engine.workers=0"),
}


@pytest.fixture
def own_launcher():
    """A user's launcher, which is Hydra's own under another name."""
    (file := Path("conf/hydra/launcher/here.yaml")).parent.mkdir(parents=True)
    file.write_text("_target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher")
    return IN_PROCESS, "--config-dir", "conf"


def runs_in(out):
    """The run folders, in the order of their strategies."""
    return sorted(file.parent for file in Path(out).rglob("summary.json"))


def outcomes(out):
    return list(map(outcome, runs_in(out)))


@pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
def test_a_launcher_gives_the_bits_of_this_machine_and_gets_no_finished_run(
    sweep, own_launcher, capsys
):
    out = "it's ${a} b,c"
    assert main([*sweep, *SMALL, *own_launcher, f"out={out}"]) == 0
    assert re.search(r"\[2/2\] .*fedper.*: done", capsys.readouterr().out)
    assert main([*sweep, *SMALL, "out=here"]) == 0
    assert len(outcomes(out)) == 2
    assert outcomes(out) == outcomes("here")
    assert main([*sweep, *SMALL, *own_launcher, f"out={out}"]) == 0
    assert "They go to" not in capsys.readouterr().out
    assert main(["report", out, "out=report"]) == 0
    assert "launcher" not in capsys.readouterr().err


@pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
def test_a_job_checks_for_its_gpu_and_the_login_node_does_not(sweep, own_launcher, capsys):
    words = [each for each in SMALL if not each.startswith("device=")]
    assert main([*sweep, *words, "device=mps", *own_launcher, "out=out"]) == 1
    assert re.search(r"\[1/2\] .*failed: device=mps, but", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", SUBMITIT], "hydra/launcher is for `fedweave compare` and `--multirun`"),
        (["run", "keep=metrics"], "keep is for `fedweave compare` and `--multirun`"),
        (["run", "-m", "hydra/sweeper=basic"], "hydra/sweeper has no effect"),
        (["study", "ntk", SUBMITIT], "hydra/launcher"),
        (["compare", "hydra/launcher=slurm"], "hydra/launcher=slurm is not known.*submitit_slurm"),
        (["compare", "hydra.launcher.timeout_min=5"], "timeout_min needs a launcher"),
        (["compare", SUBMITIT, "hydra.launcher.timeout=5"], "timeout"),
        (["compare", SUBMITIT, "hydra.launcher.mem_gb=1,2"], "all runs share a launcher"),
        (["compare", SUBMITIT, "jobs=2"], "jobs is for runs on this machine"),
        (["compare", "keep=some"], "keep=some is not known"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(words, message, capsys):
    assert main([*words, "out=out"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("out").exists()


def test_a_job_that_crashes_tells_its_error_and_is_not_submitted_again(
    own_launcher, capsys, monkeypatch
):
    monkeypatch.setattr("fedweave.comparisons.multirun.execute", lambda plan: 1 / 0)
    assert main([*SWEEPS["multirun"], *SMALL, *own_launcher, "out=out"]) == 1
    said = capsys.readouterr().out
    assert said.count("failed: ZeroDivisionError") == 2
    assert "once more" not in said


def test_without_slurm_nothing_is_trained(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["compare", *GRID, *SMALL, "hydra/launcher=submitit_slurm", "out=out"]) == 2
    assert re.search("submitit_slurm started no run.*srun", capsys.readouterr().err)
    assert not runs_in("out")


def complain():
    os.write(2, b"a traceback")
    return ""


def test_what_a_launchers_processes_complain_of_goes_to_its_logs(own_launcher, capfd):
    launcher, _ = Launcher.take_from([IN_PROCESS, f"hydra.searchpath=[file://{Path.cwd()}/conf]"])
    assert launcher.run({str(Path("runs/a").absolute()): complain}, lambda *_: None) == {}
    os.write(2, b"afterwards")
    assert capfd.readouterr().err == "afterwards"
    assert Path("runs/launcher/launcher.err").read_text() == "a traceback"


def jobs_of(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return [job for job in family if "submitit.core._submit" in (ask(job, "cmdline") or ())]


def ask(process, what):
    """None if it has ended."""
    with suppress(psutil.Error):
        return getattr(process, what)()
    return None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_killed_job_and_a_pre_empted_one_resume_to_the_bits_of_one_machine(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path(PROJECT)["PYTHONPATH"])
    words = ["compare", *GRID, *SMALL, "rounds=60", "eval.every=20"]
    stops, stopped_at = [signal.SIGKILL, signal.SIGUSR2], {}

    def stop_each_in_mid_run():
        assert process.poll() is None, Path("process.log").read_text()
        for job in jobs_of(process):
            files = [Path(file.path) for file in ask(job, "open_files") or ()]
            locks = [file for file in files if file.match("launcher/*.lock")]
            for run in (Path("out/runs", lock.stem) for lock in locks):
                if run not in stopped_at and (done := len([*RunFolder(run).read_metrics()])) > 2:
                    stopped_at[run] = done
                    job.send_signal(stops.pop())
        return not stops

    with started(*words, SUBMITIT, "out=out") as process:
        wait_until(stop_each_in_mid_run, pause=0.05)
        assert process.wait(PATIENCE) == 0, Path("process.log").read_text()
    assert max(stopped_at.values()) < 60
    assert "1 did not end, and will be handed over once more" in Path("process.log").read_text()
    assert any("Requeued job" in log.read_text() for log in Path("out").rglob("*_log.out"))
    assert main([*words, "jobs=1", "out=here"]) == 0
    assert outcomes("out") == outcomes("here")
    assert Path("out/table.tex").read_text() == Path("here/table.tex").read_text()


@pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
def test_a_sweep_that_keeps_its_metrics_has_no_tensors_and_is_not_run_again(sweep, capsys):
    words = [*sweep, *SMALL, "out=out"]
    assert main([*words, "keep=metrics"]) == 0
    assert not list(Path("out").rglob("*.safetensors"))
    first, second = runs_in("out")
    before = metrics(first), summary(second)
    assert main(words) == 0
    assert (metrics(first), summary(second)) == before
    assert runs_in("out") == [first, second]
    assert main(["report", "out", "out=report"]) == 0
    capsys.readouterr()
    for command in ("resume", "evaluate", "predict"):
        assert main([command, str(first), *["a.png"] * (command == "predict")]) == 2
        assert "keep=metrics has deleted the models" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_models_that_an_earlier_command_kept_stay():
    assert main(["compare", "strategies=[fedavg]", "seeds=[0]", *SMALL, "out=out"]) == 0
    assert main(["compare", *GRID, *SMALL, "keep=metrics", "out=out"]) == 0
    assert [any(run.rglob("*.safetensors")) for run in runs_in("out")] == [True, False]
