"""Real SuperLinks, and Flower's Ray runtime."""

import signal
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import psutil
import pytest
import yaml

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.engines.flower import federation_config
from fedweave.engines.launch import check_new
from tests.support.processes import (
    PATIENCE,
    PROJECT,
    fedweave,
    flwr_run,
    living,
    python_path,
    started,
    started_with,
    wait_for_round,
    wait_until,
)
from tests.support.runs import SMALL, metrics, outcome, run, summary

pytestmark = pytest.mark.flower

RANDOM = ("model=squeezenet", "train.augment=true", "participation=[0.5,1.0]", "train.lr=0.005")
ONE_ACTOR = ("engine=flower", "engine.workers=1")  # each takes seconds to start


def test_a_bare_flwr_run_follows_the_nodes_present(flower_env):
    output = flwr_run(env=flower_env)
    (folder,) = Path("runs").absolute().iterdir()
    assert f"Results are in {folder}" in output
    assert yaml.safe_load((folder / "config.yaml").read_text())["clients"] == 2
    assert summary(folder)["accuracy"] > 0.85


def test_flwr_run_gives_the_bits_of_the_local_engine(flower_env):
    overrides = " ".join([*SMALL, *RANDOM, f"out={Path('run').absolute()}"])
    nodes = "num-supernodes=5 client-resources-num-cpus=1"  # one more than there are clients
    output = flwr_run(
        "-c", f"overrides='{overrides}'", "--federation-config", nodes, env=flower_env
    )
    assert "Results are in" in output
    assert outcome("run") == outcome(run("local", *RANDOM))


def test_too_few_nodes_are_refused_with_the_remedy(flower_env):
    output = flwr_run("-c", "overrides='clients=5'", env=flower_env)
    assert 'Flower has 2 nodes. Add --federation-config "num-supernodes=5"' in output
    assert not Path("runs").exists()


def test_the_launcher_gives_the_same_bits_and_leaves_no_process(flower_env):
    name = 'it\'s a "run", ü'
    words = ("strategy=fedavg", "train.native=true")
    arguments = ["run", *SMALL, *words, "engine=flower", f"out={name}"]
    done = fedweave(*arguments, env=flower_env | {"PATH": "/usr/bin:/bin"})
    assert done.returncode == 0, done.stderr
    assert not started_with(flower_env)
    assert done.stdout.splitlines()[0].endswith("3 rounds, on CPU (float32, C kernels)")
    assert [line.split()[1] for line in done.stdout.splitlines()[1:4]] == ["1/3", "2/3", "3/3"]
    assert outcome(name) == outcome(run("local", *words))


def test_a_ray_actor_that_dies_stops_the_run_and_loses_no_client(flower_env):
    dying = "strategy.client=tests.support.faulty.DiesOnce"
    environment = flower_env | python_path(PROJECT)
    done = fedweave("run", *SMALL, dying, *ONE_ACTOR, "out=run", env=environment)
    assert done.returncode == 1
    assert "Round 2 stopped" in done.stderr
    assert [record["failed"] for record in metrics("run")] == [0]


def test_the_launcher_fails_when_the_run_does(flower_env):
    done = fedweave("run", *SMALL, *ONE_ACTOR, "train.lr=1e30", "out=run", env=flower_env)
    assert done.returncode == 1
    assert "every client failed" in done.stderr
    assert "Traceback" not in done.stderr
    assert not started_with(flower_env)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_launcher_leaves_no_process_and_a_run_that_resumes(flower_env, stop):
    arguments = ["run", *SMALL, *ONE_ACTOR, "rounds=10000", "out=run"]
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


def test_on_a_ray_cluster_a_clients_state_follows_it_between_nodes(flower_env):
    setting = ("rounds=12", "eval.every=12", "participation=0.75")
    telling = "strategy.client=tests.support.faulty.TellsItsRayNode"
    environment = flower_env | python_path(PROJECT)
    command = [sys.executable, "-m", "tests.support.ray_cluster"]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        arguments = ["run", *SMALL, *setting, telling, "engine=flower", "out=run"]
        done = fedweave(*arguments, env=environment | {"RAY_ADDRESS": address})
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (environment | {"RAY_ADDRESS": address}).items():
                patch.setenv(name, value)
            on_gpus = compose_settings(["engine=flower", "device=cuda"])
            check_new(on_gpus)
            assert federation_config(on_gpus)["client-resources-num-gpus"] == 0.25
        cluster.communicate()
    assert done.returncode == 0, done.stderr
    visited = [
        set(file.read_text().split()) for file in Path(flower_env["HOME"]).glob("nodes of *")
    ]
    assert max(map(len, visited)) == 2
    assert outcome("run") == outcome(run("local", *setting))
