"""Real SuperLinks, and Flower's Ray runtime."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import psutil
import pytest

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.engines.flower import federation_config
from fedweave.engines.launch import check_new
from tests.support.processes import (
    PATIENCE,
    PROJECT,
    SITE,
    copy_project,
    flower_environment,
    flwr_run,
    kill_all,
    living,
    python_path,
    started,
    started_with,
    wait_for_round,
    wait_until,
)
from tests.support.runs import SMALL_RUN, metrics, mostly_exhaustive, outcome, run, summary

pytestmark = [pytest.mark.flower, pytest.mark.slow]

RANDOM = ("model=squeezenet", "train.augment=true", "participation=[0.5,1.0]", "train.lr=0.005")
ONE_ACTOR = ("engine=flower", "engine.workers=1")  # each takes seconds to start


def last_logged(output):
    """The run's last line. `flwr` has one of its own on stderr, which `output` ends with."""
    return [line for line in output.splitlines() if line and "logstream" not in line][-1]


class TestFlwrRun:
    """The first `flwr run` starts a SuperLink, whose apps keep that command's working folder."""

    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("flwr")
        env = flower_environment(folder / "home")
        yield folder, copy_project(folder / "project"), env
        kill_all(env)

    @pytest.fixture
    def submit(self, shared, monkeypatch):
        folder, project, env = shared
        monkeypatch.chdir(folder)
        yield lambda *arguments: flwr_run(project, *arguments, env=env)
        shutil.rmtree("runs", ignore_errors=True)

    def test_the_usual_keys_give_the_local_engines_bits_on_flowers_two_nodes(self, submit):
        limits = ("dataset.train_limit=240", "dataset.test_limit=80", "device=cpu")
        usual = "strategy='fedper' alpha=0.5 num-clients=5 num-server-rounds=2 fraction-train=0.8"
        output = submit("-c", f"{usual} overrides='{' '.join(limits)}'")
        (folder,) = Path("runs").absolute().iterdir()
        assert f"Results are in {folder}" in output
        same = "strategy=fedper partition.alpha=0.5 clients=5 rounds=2 participation=0.8"
        assert outcome(folder) == outcome(run("runs/local", *same.split(), base=limits))

    @pytest.mark.exhaustive
    def test_a_table_gives_the_local_engines_bits(self, submit):
        rows = (f"{'ab'[n % 2]},{n * 7 % 31},{n * 0.37:.2f},{n % 9 + 0.5}" for n in range(90))
        Path("data.csv").write_text("\n".join(["site,dose,weight,hours", *rows]))
        keys = "dataset.label_column=[weight,hours] rounds=2 device=cpu"
        submit("-c", f"dataset='table' dataset-path='data.csv' overrides='{keys}'")
        (folder,) = Path("runs").absolute().iterdir()
        table = ("dataset=table", "dataset.path=data.csv")
        assert outcome(folder) == outcome(run("runs/local", *keys.split(), base=table))

    @pytest.mark.exhaustive
    def test_a_mistake_ends_in_one_line_and_a_failed_run(self, submit, shared):
        output = submit("-c", "learning-rate=-1")
        assert "learning-rate=-1 is refused" in last_logged(output)
        assert "Traceback" not in output
        number = re.search(r"started run (\d+)", output)[1]
        command = ["flwr", "ls", "--run-id", number, "--format", "json"]
        (listed,) = json.loads(subprocess.check_output(command, env=shared[2]))["runs"]
        assert listed["status"] == "finished:failed"
        assert not Path("runs").exists()

    @pytest.mark.exhaustive
    def test_a_gpu_that_the_clients_are_not_given_is_named_with_the_remedy(self, submit):
        with_gpu = "--federation-config", "init-args-num-gpus=1"  # Ray takes its word for it
        remedy = 'no GPU. Add --federation-config "client-resources-num-gpus=0.25".'
        assert remedy in last_logged(submit("-c", "overrides='device=cuda'", *with_gpu))
        short = "-c", "num-server-rounds=1 num-clients=2"
        assert remedy in submit(*short, *with_gpu)
        given = submit(*short, with_gpu[0], f"{with_gpu[1]} client-resources-num-gpus=0.25")
        assert "Results are in" in given
        assert remedy not in given

    @pytest.mark.exhaustive
    def test_overrides_give_the_local_engines_bits_with_a_spare_node(self, submit):
        overrides = " ".join([*SMALL_RUN, *RANDOM, f"out={Path('run').absolute()}"])
        nodes = "num-supernodes=5 client-resources-num-cpus=1"  # one more than there are clients
        output = submit("-c", f"overrides='{overrides}'", "--federation-config", nodes)
        assert "Results are in" in output
        assert outcome("run") == outcome(run("local", *RANDOM))


@pytest.fixture
def launch(flower_env, monkeypatch, capsys):
    """`fedweave run` in this process, which has torch already. Gives its exit code and errors."""
    for name, value in flower_env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(SITE)
    return lambda *overrides: (main(["run", *SMALL_RUN, *overrides]), capsys.readouterr().err)


def install_wheel(folder):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, str(PROJECT)], check=True)
    target = ["--no-compile", f"--target={folder}"]
    subprocess.run([*pip, "install", *offline, *target, *Path().glob("*.whl")], check=True)
    return Path(folder).absolute()


@pytest.mark.exhaustive
def test_a_wheels_launcher_gives_the_same_bits_and_leaves_no_process(flower_env):
    env = flower_env | python_path(install_wheel("site")) | {"PATH": "/usr/bin:/bin"}
    where = [sys.executable, "-c", "import fedweave; print(fedweave.__file__)"]
    assert Path(subprocess.check_output(where, env=env, text=True)).is_relative_to(Path.cwd())
    name = 'it\'s a "run", ü'
    overrides = ("strategy=fedavg", "train.native=true")
    command = ["site/bin/fedweave", "run", *SMALL_RUN, *overrides, "engine=flower", f"out={name}"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert not started_with(env)
    assert summary(name)["status"] == "finished"
    assert done.stdout.splitlines()[0].endswith("3 rounds, on CPU (float32, C kernels)")
    assert [line.split()[1] for line in done.stdout.splitlines()[1:4]] == ["1/3", "2/3", "3/3"]
    assert outcome(name) == outcome(run("local", *overrides))


@pytest.mark.exhaustive
def test_a_ray_actor_that_dies_fails_the_run_and_loses_no_client(launch, flower_env):
    code, errors = launch("strategy.client=tests.support.faulty.DiesOnce", *ONE_ACTOR, "out=run")
    assert code == 1
    assert "Round 2 stopped" in errors
    assert "Traceback" not in errors
    assert not started_with(flower_env)
    assert [record["failed"] for record in metrics("run")] == [0]


@pytest.mark.exhaustive
def test_a_first_actor_that_ray_ends_for_memory_is_the_runs_error(launch, monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "50")
    code, errors = launch(*ONE_ACTOR, "out=run")
    assert code == 1
    assert re.search("The first node did not start: .*low on memory", errors)
    assert summary("run")["status"] == "failed"


@pytest.mark.parametrize("stop", mostly_exhaustive([signal.SIGINT, signal.SIGKILL], signal.SIGINT))
@pytest.mark.exhaustive
def test_a_stopped_launcher_leaves_no_process_and_a_run_that_resumes(flower_env, stop):
    arguments = ["run", *SMALL_RUN, *ONE_ACTOR, "rounds=10000", "out=run"]
    with started(*arguments, env=flower_env) as process:
        wait_for_round(process, "run", 2)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        code = process.wait(PATIENCE)
    if stop == signal.SIGINT:
        assert (code, summary("run")["status"], living(family)) == (130, "interrupted", [])
    wait_until(lambda: not living(family))
    rounds = f"rounds={len(metrics('run')) + 2}"
    assert main(["resume", "run", rounds, "engine=local", "engine.workers=0"]) == 0
    assert outcome("run") == outcome(run("unbroken", rounds))


@pytest.mark.exhaustive
def test_on_a_ray_cluster_a_clients_state_follows_it_between_nodes(launch, flower_env, monkeypatch):
    setting = ("rounds=12", "eval.every=12", "participation=0.75")
    telling = "strategy.client=tests.support.faulty.TellsItsRayNode"
    command = [sys.executable, "-m", "tests.support.ray_cluster"]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=flower_env) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        monkeypatch.setenv("RAY_ADDRESS", address)
        code, errors = launch(*setting, telling, "engine=flower", "out=run")
        on_gpus = compose_settings(["engine=flower", "device=cuda"])
        check_new(on_gpus)
        assert federation_config(on_gpus)["client-resources-num-gpus"] == 0.25
        cluster.communicate()
    assert code == 0, errors
    visited = [
        set(file.read_text().split()) for file in Path(flower_env["HOME"]).glob("nodes of *")
    ]
    assert max(map(len, visited)) == 2
    assert outcome("run") == outcome(run("local", *setting))


@pytest.mark.exhaustive
def test_masks_and_drop_outs_on_a_ray_cluster_give_the_local_bits(launch, flower_env, monkeypatch):
    setting = ("strategy=dbe", "clients=6", "rounds=2", "secure=true", "faults.dropout=0.2")
    command = [sys.executable, "-m", "tests.support.ray_cluster"]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=flower_env) as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.stdout.readline().strip())
        code, errors = launch(*setting, "engine=flower", "out=run")
        cluster.communicate()
    assert code == 0, errors
    assert any(record["failed"] for record in outcome("run")[1])
    assert outcome("run") == outcome(run("local", *setting))
