"""Shows and saves how the data would be divided among the clients: `fedweave partition`."""

from argparse import Namespace

from fedweave.comparisons.reports.partition import Holdings, holdings_plot
from fedweave.comparisons.reports.report import can_plot
from fedweave.conf.compose import composing_new
from fedweave.core.files import write_text
from fedweave.core.settings.run import Settings
from fedweave.datasets.description import describe_run, log_warnings, show
from fedweave.datasets.loading import listing_once
from fedweave.datasets.notes import refuse_doubts
from fedweave.datasets.partitions.merging import merged
from fedweave.datasets.partitions.partitioners import make_partition
from fedweave.datasets.partitions.run_split import load_split, marked, store_split
from fedweave.store.run_folder import RunFolder


@listing_once()
def main(options: Namespace) -> None:
    with composing_new(options.overrides, label="partition") as settings:
        _show(settings)


def _show(settings: Settings) -> None:
    folder = RunFolder(settings.out)
    folder.check_unused()
    source = load_split(settings)
    data = merged(source, settings)
    partition = marked(make_partition(data, settings), source, settings)
    holdings = Holdings.of(data, partition, settings)
    print(holdings.table())
    show(describe_run(source, settings))
    refuse_doubts(data.notes)
    log_warnings(data)
    folder.make()
    store_split(folder, source, holdings.partition, settings)
    write_text(folder.partition, holdings.partition.to_json())
    saved = [folder.partition]
    if can_plot("matplotlib"):
        saved.append(folder.path / "partition.png")
        holdings_plot(holdings.classes, holdings.train.T).savefig(saved[-1], dpi=150)
    print(*(f"Saved {path}" for path in saved), sep="\n")
