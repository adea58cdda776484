"""`fedweave partition`."""

import importlib.util
import logging
from argparse import Namespace

from fedweave.conf.compose import compose_settings, unused_run_folder
from fedweave.datasets.partitioners import make_partition
from fedweave.datasets.sources import load_dataset
from fedweave.errors import UsageError
from fedweave.files import write_text
from fedweave.reports.partition import Holdings, holdings_picture
from fedweave.run_folder import RunFolder

log = logging.getLogger(__name__)


def main(options: Namespace) -> None:
    settings = compose_settings([f"out={unused_run_folder('partition')}", *options.overrides])
    if settings.dataset.is_on_devices:
        raise UsageError("Devices keep their data to themselves, so there is no partition to show.")
    folder = RunFolder(settings.out)
    folder.check_unused()
    data = load_dataset(settings.dataset)
    holdings = Holdings.of(data, make_partition(data, settings), settings.partition)
    folder.make()
    write_text(folder.partition, holdings.partition.to_json())
    saved = [folder.partition]
    if importlib.util.find_spec("matplotlib"):
        saved.append(folder.path / "partition.png")
        holdings_picture(data.classes, holdings.train.T).savefig(saved[-1], dpi=150)
    else:
        log.warning('The plot needs matplotlib. In the checkout, run: pip install ".[plots]"')
    print(holdings.table(), *(f"Saved {path}" for path in saved), sep="\n")
