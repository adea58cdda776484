"""Defines `Attack`, the base of all that `faults.kind` can name."""

from dataclasses import dataclass

from numpy.random import Generator
from torch import Tensor

from fedweave.core.settings.protection import FaultSettings
from fedweave.datasets.metadata import DataMetadata
from fedweave.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Attack:
    """Decides what a corrupt client trains on, and what it uploads. It keeps no state.

    Inputs come as they are stored: images as bytes of count × height × width × channels, before
    any crop or normalization, and rows and signals as scaled floats. They are copies.
    """

    faults: FaultSettings
    data: DataMetadata

    def check(self) -> None:
        """Refuse a run, before any training, if the attack does not suit its data."""

    def poison(self, inputs: Tensor, targets: Tensor, random: Generator) -> tuple[Tensor, Tensor]:
        """Return what takes the place of the share `faults.poisoned` of the training examples."""
        return inputs, targets

    def corrupt(self, change: Tensor, random: Generator) -> Tensor:
        """Return the change to report for one uploaded tensor, given the true one."""
        return self.faults.scale * change

    def trigger(self, inputs: Tensor) -> Tensor:
        """Return inputs that are to be taken for `target`. `attack_success` is scored on them."""
        return inputs

    @property
    def target(self) -> int:
        """The number of the class that `faults.target` names, which is the first by default."""
        wanted, classes = self.faults.target, self.data.classes
        if wanted is None:
            return 0
        if str(wanted) in classes:
            return classes.index(str(wanted))
        if isinstance(wanted, int) and wanted < len(classes):
            return wanted
        some = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
        raise UsageError(
            f"faults.target={wanted} is no class. Give a name ({some}), or a number from 0 to "
            f"{len(classes) - 1}."
        )

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Attack, method)
