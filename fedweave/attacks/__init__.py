"""What simulated clients can do to spoil a run, so that defences can be measured."""

from fedweave.attacks.backdoor import Backdoor
from fedweave.attacks.base import Attack
from fedweave.attacks.untargeted import LabelFlip

__all__ = ["Attack", "Backdoor", "LabelFlip"]
