"""Builds the attack that `faults.kind` names, and refuses a run that it does not suit."""

from fedweave.attacks.backdoor import Backdoor, Control
from fedweave.attacks.base import Attack
from fedweave.attacks.untargeted import LabelFlip, NaNs, Noise, SignFlip
from fedweave.core.plugins import build_plugin, import_plugin
from fedweave.core.settings.run import Settings
from fedweave.datasets.metadata import DataMetadata
from fedweave.errors import UsageError

ATTACKS: dict[str, type[Attack]] = {
    "sign_flip": SignFlip,
    "noise": Noise,
    "nans": NaNs,
    "label_flip": LabelFlip,
    "backdoor": Backdoor,
    "control": Control,
}


def build_attack(settings: Settings, data: DataMetadata) -> Attack:
    faults = settings.faults
    kind = ATTACKS.get(faults.kind) or import_plugin("faults.kind", faults.kind, Attack)
    return build_plugin(kind, "faults.args", faults.args, faults=faults, data=data)


def check_attack(settings: Settings, data: DataMetadata) -> None:
    attack, faults = build_attack(settings, data), settings.faults
    attackers = round(faults.corrupt * settings.clients)
    share = f"faults.corrupt={faults.corrupt:g} of {settings.clients} clients"
    if faults.corrupt and not attackers:
        raise UsageError(f"{share} is nobody. Raise faults.corrupt or clients.")
    if attackers == settings.clients and attack.defines("poison"):
        raise UsageError(f"{share} leaves no honest one to score. Lower faults.corrupt.")
    if attack.defines("trigger"):
        if data.task != "classes":
            raise UsageError(
                f"faults.kind={faults.kind} aims at a class, and task={data.task} has none. "
                "Use faults.kind=label_flip."
            )
        _ = attack.target  # which refuses an unknown one
    attack.check()
