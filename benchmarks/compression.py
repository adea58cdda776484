"""The codec's share of a round: `python -m benchmarks.compression dataset=cifar10`.

FedAvg trains ResNet18 on 10 clients of 500 images, in one process. The figures are CPU time, and
the median of the rounds that are neither the first nor the last, so that none scores. Further
words are overrides of the run.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from tabulate import tabulate

from fedweave import run
from fedweave.federation.codecs.downlink import Downlink
from fedweave.federation.codecs.uploads import Uplink
from fedweave.server_app.loop import RoundLoop
from fedweave.strategies import replies

WORDS = (
    *("strategy=fedavg", "model=resnet18", "transfer=compressed", "clients=10", "partition=iid"),
    *("dataset.train_limit=5000", "dataset.test_limit=10", "validation=0", "train.epochs=1"),
    *("rounds=5", "eval.every=5", "device=cpu", "engine.workers=0"),
)
STAGES: dict[str, list[tuple[object, str]]] = {
    "server encodes": [(Downlink, "prepare"), (Downlink, "deliver"), (Downlink, "note_trained")],
    "clients decode": [(replies, "receive")],
    "clients encode": [(Uplink, "pack")],
    "server decodes": [(Uplink, "read")],
}
ROUND = "round"


def main() -> None:
    rounds: list[defaultdict[str, float]] = []

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            if stage == ROUND:
                rounds.append(defaultdict(float))
            started, result = time.process_time(), function(*arguments)
            if rounds:
                rounds[-1][stage] += time.process_time() - started
            return result

        return wrapper

    with TemporaryDirectory() as scratch, ExitStack() as stack, redirect_stdout(StringIO()):
        for stage, places in (STAGES | {ROUND: [(RoundLoop, "_play_round")]}).items():
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        run(*WORDS, *sys.argv[1:], f"out={scratch}/run")
    seconds = {stage: median(each[stage] for each in rounds[1:-1]) for stage in (*STAGES, ROUND)}
    seconds["codec"] = sum(seconds[stage] for stage in STAGES)
    rows = [(stage, each, each / seconds[ROUND]) for stage, each in seconds.items()]
    print(tabulate(rows, ("", "s", "share"), floatfmt=("", ".3f", ".1%")))


if __name__ == "__main__":
    main()
