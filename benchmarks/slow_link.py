"""Times SqueezeNet's rounds on three real devices, of which one has a link of 0.4 Mbit/s.

Each device has 100 training images of CIFAR-10. Arguments such as `dataset.path=DIR` say where
that is. It takes about ten minutes, nearly all of them waiting.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from PIL import Image
from tabulate import tabulate

from fedweave.conf.compose import compose_settings
from fedweave.datasets.loading import load_dataset
from tests.support.kit import Site
from tests.support.processes import PATIENCE, flower_environment, kill_all, started
from tests.support.runs import metrics
from tests.support.slow_link import SlowLink

MBIT, DEVICES = 0.4, 3
DATA = ("dataset=cifar10", "dataset.train_limit=300", "dataset.test_limit=60")
# Each run is stopped early, so that every round that is timed is one training and no scoring.
SETTING = (
    *("engine=flower", "engine.connection=site", f"clients={DEVICES}", "strategy=fedavg"),
    *("model=squeezenet", "train.epochs=1", "validation=0", "rounds=1000", "eval.every=1000"),
)
ROUNDS = {
    "secure=false transfer=compressed": 4,
    "secure=false": 1,
    "secure=true transfer=compressed": 4,
    "secure=true": 1,
    "secure=false deadline=35": 2,
    "secure=false pacing=buffered pacing.buffer=2": 10,
}
HEADERS = ("", "s, round 1", "s, later", "MB up", "link's", "MB down", "link's", "failed")
SETTLING_SECONDS = 10  # for the last piece of a run that was stopped


def give_data(site: Site, overrides: Sequence[str]) -> None:
    data = load_dataset(compose_settings([*DATA, *overrides]).dataset)
    for name, split in (("train", data.train), ("test", data.test)):
        for row, label in enumerate(split.labels):
            folder = (
                site.kit.device_folder(row % DEVICES).path / "data" / name / data.classes[label]
            )
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(split.images[row]).save(folder / f"{row}.png")


@contextmanager
def fleet(site: Site, port: int) -> Iterator[SlowLink]:
    """Start the server and the devices, of which the first calls `port` over the slow link."""
    with SlowLink(port, MBIT) as link:
        site.configure(0, site.kit.server.settings().address, link.address)
        try:
            site.start_server()
            for client in range(DEVICES):
                site.start_device(client)
            yield link
        finally:
            kill_all(site.env)


def measure(site: Site, link: SlowLink, words: str) -> list[object]:
    """Play some rounds. Set a device's share of `wire_*` beside what the link has carried."""
    out, rounds = Path(words.replace("=", "-")), ROUNDS[words]
    log, before = out / "metrics.jsonl", (link.up.bytes, link.down.bytes)
    with started("run", *SETTING, *words.split(), f"out='{out}'", env=site.env) as launcher:
        while not log.exists() or log.read_bytes().count(b"\n") < rounds:
            if launcher.poll() is not None:
                sys.exit(Path("process.log").read_text())
            time.sleep(0.05)
        up, down = link.up.bytes - before[0], link.down.bytes - before[1]
        launcher.terminate()
        launcher.wait(PATIENCE)
    first, *later = records = metrics(out)[:rounds]
    sent, received = (sum(r[key] for r in records) / DEVICES for key in ("wire_up", "wire_down"))
    seconds = first["seconds"], mean(each["seconds"] for each in later) if later else None
    megabytes = [each / 1e6 for each in (sent, up, received, down)]
    failed = sum(each["failed"] for each in records)
    is_even = not failed and "buffered" not in words  # or the slow device has moved less
    return [words, *seconds, *(each if is_even else None for each in megabytes), failed]


def main(overrides: list[str]) -> None:
    rows = []
    with TemporaryDirectory() as folder:
        site = Site(Path(folder, "kit"), flower_environment(Path(folder, "home")))
        give_data(site, overrides)
        with chdir(folder), fleet(site, site.kit.server.settings().port) as link:
            for words in ROUNDS:
                time.sleep(SETTLING_SECONDS)
                rows.append(measure(site, link, words))
    print(tabulate(rows, HEADERS, floatfmt=".2f"))


if __name__ == "__main__":
    main(sys.argv[1:])
