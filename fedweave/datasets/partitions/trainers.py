"""Says which of a simulation's clients train."""

from fedweave.core.settings.run import Settings
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partitioners import newcomers_of


def trainers_of(partition: Partition, settings: Settings) -> list[int]:
    """List the clients that have training rows, and are no newcomers."""
    newcomers = newcomers_of(settings)
    return [c for c, rows in enumerate(partition.train) if len(rows) and c not in newcomers]
