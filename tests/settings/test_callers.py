"""Commands that start together, sweeps that are too large, and callers with their own Hydra."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

import fedweave
from fedweave.conf import default_out
from fedweave.conf.compose import CONFIG_DIR, compose_settings, composing_new
from fedweave.conf.composer import compose_config
from fedweave.errors import UsageError
from tests.support.runs import SMALL, refusal


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("compare train.lr=range(1,101) partition.alpha=range(1,101)", "120,000 runs"),
        ("compare tune.train.lr=range(1,1001) fedapa.lr=1,2", "15,000 runs"),
        ("run -m seed=range(10001)", "10,001 runs, and the limit is 10,000"),
        ("run -m seed=range(99999999999999999999)", "99,999,999,999,999,999,999 runs"),
        ("run -m seed=range(3,3)", "nothing to run"),
        ("run -m seed=range(1,5,0)", "a step other than 0"),
        ("compare seeds=[]", "seeds=[]"),
    ],
)
def test_a_sweep_is_counted_before_it_is_expanded(capsys, command, expected):
    assert expected in refusal(capsys, *command.split())
    assert not list(Path().iterdir())


def test_runs_of_the_same_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr(default_out, "default_out", lambda _: Path("runs/now").absolute())

    def start(_):
        with composing_new([]) as settings:
            Path(settings.out, "config.yaml").touch(exist_ok=False)
            return Path(settings.out).name

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(start, range(4))) == ["now", "now-2", "now-3", "now-4"]


@dataclass
class TheirSchema:
    answer: int = 42


@pytest.mark.exhaustive
def test_a_run_inside_a_hydra_app_leaves_it_working(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", TheirSchema)  # the name of fedweave's own primary config
    store.store("fedavg", TheirSchema, group="strategy")
    monkeypatch.setattr("sys.argv", ["app", "hydra/job_logging=none", "hydra/hydra_logging=none"])
    seen = []

    @hydra.main(config_name="config", version_base="1.3")
    def app(config):
        job = HydraConfig.get().job.name
        # The interpolation takes it through Hydra even if these files were merged before.
        overrides = "strategy=fedavg", "rounds=1", "seed=${rounds}", "engine.workers=0"
        seen.append(fedweave.run(*SMALL, *overrides).summary["status"])
        with pytest.raises(UsageError, match="Did you mean fedapa"):
            fedweave.run("strategy=fedapaa")
        seen.extend([config.answer, hydra.compose("config").answer])
        seen.append(HydraConfig.get().job.name == job)

    app()
    assert seen == ["finished", 42, 42, True]


@pytest.mark.parametrize(
    "overrides",
    [
        "rounds=3 experiment=fedapa_paper strategy=fedprox strategy.mu=1e-3",
        "train.lr=1 train.lr=0.5 participation=[0.5,1] deadline=null transfer='float16'",
        "model=resnet18 model.norm=group model=lenet5 model=resnet18 dataset.size=[32,48]",
    ],
)
def test_remembered_files_give_what_hydra_gives(overrides):
    with hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        expected = hydra.compose("config", overrides.split())
    for _ in range(2):
        values = compose_config(CONFIG_DIR / "config.yaml", overrides.split())
        assert values == expected
        values["train"].clear()
    assert compose_settings([]).rounds == 20


def test_the_number_of_nodes_does_not_change_an_experiment_unasked():
    experiment = ["experiment=fedapa_paper", "dataset=digits"]
    with pytest.raises(UsageError, match="Add clients=20 or clients=5"):
        compose_settings(experiment, nodes=5)
    assert compose_settings([*experiment, "clients=20"], nodes=5).clients == 20
    assert compose_settings(experiment, nodes=20).clients == 20
