"""Makes runs inside the test process, and reads what they leave."""

import hashlib
import json
from pathlib import Path

import pytest

from fedweave.cli.main import main
from fedweave.conf.compose import CONFIG_DIR

STRATEGIES = sorted(file.stem for file in (CONFIG_DIR / "strategy").glob("*.yaml"))
FEDERATED = [name for name in STRATEGIES if name != "centralized"]
NORMED = "tests.support.networks.with_norm"  # for FedBN, which refuses LeNet-5

SMALL = (
    *("clients=4", "rounds=3", "dataset.train_limit=240", "dataset.test_limit=80"),
    *("partition.alpha=0.5", "train.epochs=1", "train.batch_size=16", "device=cpu"),
)
SMALL_RUN = (*SMALL, "strategy=fedapa")  # a comparison takes no `strategy`


def words_for(strategy):
    """The strategy, and a model that it accepts."""
    model = [f"model={NORMED}"] if strategy == "fedbn" else []
    return [f"strategy={strategy}", *model]


def mostly_exhaustive(values, *always):
    """Parameters of a test, of which `make test` runs only these."""
    return [pytest.param(v, marks=[] if v in always else pytest.mark.exhaustive) for v in values]


def run(out, *overrides, base=SMALL_RUN):
    assert main(["run", *base, "engine.workers=0", *overrides, f"out={out}"]) == 0
    return Path(out)


def refusal(capsys, *arguments):
    """The message with which the command line turns a mistake down."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 2
    message = capsys.readouterr().err
    assert 1 <= len(message.splitlines()) <= 2, message
    return message


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def saved_bits(folder):
    files = [*Path(folder, "models").rglob("*.*"), *Path(folder).glob("mixing.npy")]
    assert files
    return {
        file.relative_to(folder).as_posix().removeprefix("models/"): hashlib.sha256(
            file.read_bytes()
        ).hexdigest()
        for file in files
    }


def without_costs(records):
    """Blank what differs between two ways to the same result, such as with masks and without."""
    costs = dict.fromkeys(("seconds", "wire_up", "wire_down", "simulated_seconds"))
    return [record | costs for record in records]


def outcome(folder):
    """All that two runs must have in common to count as the same."""
    return saved_bits(folder), [record | {"seconds": None} for record in metrics(folder)]
