"""The keys of `flwr run -c`, given to the ServerApp on a grid in this process."""

import re
import tomllib
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict
from flwr.common.config import fuse_dicts, parse_config_args

import fedweave
from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings, flatten
from fedweave.conf.run_config import SETTING_OF, RunConfig
from fedweave.engines.local import LocalGrid
from fedweave.engines.pool import InProcess
from fedweave.errors import RunError, UsageError
from fedweave.server_app.app import app
from tests.support.processes import PROJECT
from tests.support.runs import SMALL_RUN, metrics, outcome, run

PYPROJECT = (PROJECT / "pyproject.toml").read_text()
DECLARED = tomllib.loads(PYPROJECT)["tool"]["flwr"]["app"]["config"]
SHORT = "num-server-rounds=1 local-epochs=1"


def run_config(typed):
    """As Flower makes it of `-c TYPED`."""
    return fuse_dicts(DECLARED, parse_config_args([typed]))


def settings_of(typed):
    values = flatten(compose_settings(RunConfig.parse(run_config(typed)).overrides).as_dict())
    return values | {group: values[f"{group}.name"] for group in ("strategy", "model", "dataset")}


def serve(typed, nodes=2):
    app(LocalGrid(InProcess(), nodes), Context(1, 0, {}, RecordDict(), run_config(typed)))


def test_every_key_is_declared_empty():
    assert dict.fromkeys([*SETTING_OF, "overrides", "resume"], "") == DECLARED


def test_the_comments_give_the_real_defaults():
    commented = dict(re.findall(r'^([\w-]+) = "" +# ([\w.]+)(?::|$)', PYPROJECT, re.MULTILINE))
    assert SETTING_OF.keys() - commented.keys() == {"experiment", "dataset-path", "out"}
    defaults = settings_of("")
    assert commented == {key: str(defaults[SETTING_OF[key]]) for key in commented}


@pytest.mark.parametrize("experiment", ["experiment='pfllib'", "overrides='experiment=pfllib'"])
def test_each_given_value_wins_over_the_experiments(experiment):
    found = settings_of(
        f"{experiment} strategy='fedapa' model='lenet5' dataset='digits' alpha=1 num-clients=10 "
        "num-server-rounds=20 fraction-train=0.5 local-epochs=2 batch-size=32 learning-rate=1e-5 "
        "seed=7 wandb-mode='offline'"
    )
    expected = {
        "strategy": "fedapa",
        "model": "lenet5",
        "dataset": "digits",
        "partition.alpha": 1,
        "clients": 10,
        "rounds": 20,
        "participation": 0.5,
        "train.epochs": 2,
        "seed": 7,
        "train.batch_size": 32,
        "train.lr": 1e-5,
        "wandb.mode": "offline",
        "train.momentum": 0,  # the experiment's
    }
    assert {key: found[key] for key in expected} == expected


def test_zero_is_a_value():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nseed: 3\n")
    mine = f"experiment='mine' overrides='hydra.searchpath=[file://{Path('conf').absolute()}]'"
    assert [settings_of(typed)["seed"] for typed in (mine, f"{mine} seed=0")] == [3, 0]


def test_a_number_may_stand_between_the_declared_quotes():
    found = settings_of("alpha='0.5' num-server-rounds='3'")
    assert (found["partition.alpha"], found["rounds"]) == (0.5, 3)


@pytest.mark.parametrize("name", ["a b,c=d [1] ${oc.env:HOME} 'x' \\ #?", "null", "'a'", "007"])
def test_a_path_stays_as_it_was_typed(name):
    settings = compose_settings(RunConfig.parse({"out": name, "dataset-path": name}).overrides)
    assert settings.out == settings.dataset.path == str(Path.cwd() / name)


def test_the_same_value_may_be_given_twice():
    twice = "alpha=0.5 strategy='local' overrides='partition.alpha=5e-1 strategy=local'"
    assert settings_of(f"{twice} out='x'") == settings_of("alpha=0.5 strategy='local' out='x'")


@pytest.mark.parametrize(
    ("typed", "start"),
    [
        ("strategy='fedavgg'", "strategy=fedavgg is not known. Did you mean fedavg?"),
        ("model='resnet5'", "model=resnet5 is not known. Did you mean resnet50?"),
        ("dataset='10'", "dataset=10 is not known."),
        ("experiment='paper'", "experiment=paper is not known."),
        ("wandb-mode='on'", "wandb-mode=on is refused"),
        ("alpha=0", "alpha=0 is refused"),
        ("alpha=nan", "alpha=nan is refused"),
        ("alpha=1 overrides='partition=iid'", "alpha is not a setting of partition=iid."),
        ("alpha=1 dataset='devices'", "alpha is for simulations."),
        ("num-server-rounds=0", "num-server-rounds=0 is refused"),
        ("num-server-rounds=2.5", "num-server-rounds=2.5 is refused"),
        ("overrides='rounds=0'", "rounds=0 is refused"),
        ("overrides='train.lr=0'", "train.lr=0 is refused"),
        ("num-clients=2000", "num-clients=2000 is more than the 1442"),
        ("fraction-train=50", "fraction-train=50 is refused"),
        ("local-epochs=true", "local-epochs=true is refused: it should be a number."),
        ("batch-size=0", "batch-size=0 is refused"),
        ("learning-rate=-1", "learning-rate=-1 is refused"),
        ("dataset='folder'", "dataset=folder needs dataset-path"),
        ("seed='1,2'", "seed='1,2' is refused: it should be a number."),
        ("seed='${clients}'", "seed='${clients}' is refused"),
        ("strategy='fedavg,local'", "strategy='fedavg,local' is refused"),
        ("strategy='fedavg rounds=1'", "strategy='fedavg rounds=1' is refused"),
        ("wandb-mode='${oc.env:HOME}'", "wandb-mode='${oc.env:HOME}' is refused"),
        ("model=18", "model=18 is refused: it should be text"),
        ("alpha=1 overrides='partition.alpha=2'", "alpha=1 contradicts partition.alpha=2 in"),
        ("seed=0 overrides='++seed=1'", "seed=0 contradicts ++seed=1 in"),
        ("out='a' overrides='out=b'", "out='a' contradicts out=b in"),
        ("overrides='out=\"a'", "overrides='out=\"a' cannot be split"),
        ("resume='run' seed=0", "resume carries a run on as it is, so leave out seed."),
    ],
)
def test_a_mistake_is_named_as_it_was_typed_and_nothing_is_written(typed, start):
    with pytest.raises(UsageError) as raised:
        serve(typed)
    assert str(raised.value).startswith(start)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("nodes", "typed", "clients"),
    [
        (2, "", 10),
        (2, "experiment='fedapa_paper' dataset='digits'", 20),
        (2, "num-clients=2", 2),
        (3, "", 3),
        (3, "num-clients=4", 4),
    ],
)
def test_the_clients_follow_the_nodes_only_if_those_were_chosen(nodes, typed, clients):
    serve(f"{SHORT} {typed} overrides='participation=1 dataset.train_limit=600' out='run'", nodes)
    assert fedweave.open_run("run").settings["clients"] == metrics("run")[0]["sampled"] == clients


def test_a_fleet_file_gives_the_local_engines_time_and_bytes():
    Path("fleet.csv").write_text("speed,availability\n1,0.7\n0.001,1\n2,1")
    words = "fleet=fleet.csv", "deadline=5"
    serve(f"out='run' overrides='{' '.join((*SMALL_RUN, *words))}'", nodes=1)
    assert all(record["failed"] == 1 for record in metrics("run"))
    assert outcome("run") == outcome(run("local", *words))


def test_clients_that_share_a_node_have_their_own_bits_also_after_a_resume(capsys):
    lossy = "faults.dropout=0.3"  # an error has to come back as its own client's too
    serve(f"out='run' overrides='{' '.join(SMALL_RUN)} {lossy}'", nodes=1)
    assert f"Relative paths start at {Path.cwd()}," in capsys.readouterr().out
    assert sum(record["failed"] for record in metrics("run"))
    assert outcome("run") == outcome(run("local", lossy))

    stored = Path("run/config.yaml")
    stored.write_text(stored.read_text().replace("\nrounds: 3\n", "\nrounds: 5\n"))
    serve(f"resume='{Path('run').absolute()}'", nodes=3)
    assert "Relative" not in capsys.readouterr().out
    assert main(["resume", "local", "rounds=5"]) == 0
    assert outcome("run") == outcome("local")


def test_a_run_that_fails_later_is_an_error_for_flower_too():
    with pytest.raises(RunError):
        serve(f"{SHORT} learning-rate=1e30 out='run'")
    assert fedweave.open_run("run").summary["status"] == "failed"
