"""Refuses a private run whose ε would not cover the models that it hands over.

It also words why such a run cannot go on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fedweave.core.settings.inputs import OWN_SOURCES, ModelSettings
from fedweave.core.settings.protection import PrivacySettings
from fedweave.core.settings.run import Settings
from fedweave.datasets.images import ImageSet
from fedweave.datasets.partitions.partition import Partition
from fedweave.errors import RunError, UsageError
from fedweave.federation.protocol import DIVERGED
from fedweave.models.earlier_run import EarlierRun
from fedweave.server_app.accountant import PrivacyAccountant
from fedweave.store.run_folder import RunFolder
from fedweave.strategies.base.client import ClientHalf


def check_private_method(settings: Settings, half: ClientHalf) -> None:
    privacy = settings.privacy
    subject = f"strategy={settings.strategy.name} cannot have {privacy.key}"
    if privacy.is_on and half.stores_examples:
        raise UsageError(
            f"{subject}: its models hold the features of every training example. Use fedavg_ft."
        )
    if (
        privacy.per_record
        and half.obstacle_to_dp_sgd
        and not (half.noises_sums or half.trains_alone)
    ):
        raise UsageError(
            f"{subject} for records: {half.obstacle_to_dp_sgd}. Use fedprior or fedavg."
        )


def without_statistics(model: ModelSettings) -> str:
    """Advise how this network can train without statistics such as BatchNorm's."""
    if model.name == "resnet18":
        return "Use model.norm=group"
    if model.tune == "all" and (model.is_backbone or model.pretrained):
        return "Freeze them by model.tune=head or model.tune=lora"
    return "Use a network with GroupNorm or LayerNorm"


def check_private_inputs(settings: Settings, data: ImageSet | None, partition: Partition) -> None:
    if settings.privacy.per_record and data:
        _check_subjects_stay_together(data, partition)
    if settings.privacy.is_on and settings.init and not _starts_from_public_data(settings):
        _check_init(settings)


def why_not_resumable(settings: Settings) -> str | None:
    """Say why the privacy of a stored run does not let it go on under these settings."""
    if not (accountant := PrivacyAccountant.of(settings)):
        return None
    folder = RunFolder(settings.out)
    if accountant.is_behind():
        return f"{folder.privacy} is missing or older, so the privacy spent is not known."
    budget, planned = settings.privacy.epsilon, folder.read_settings().rounds
    if budget and accountant.releases and settings.rounds > planned:
        return (
            f"privacy.epsilon={budget:g} was spread over its {planned} rounds. For more, start a "
            f"run with init={folder.path}, and the budget of both runs together."
        )
    return None


@contextmanager
def blaming_noise(privacy: PrivacySettings, accountant: PrivacyAccountant | None) -> Iterator[None]:
    """Name the noise as the likely cause, if a run diverges after it has had some."""
    try:
        yield
    except RunError as error:
        if accountant and accountant.releases and DIVERGED in str(error):
            error.args = (str(error).replace(DIVERGED, f". {_advice_on_noise(privacy)}"),)
        raise


def _advice_on_noise(privacy: PrivacySettings) -> str:
    cause = f"The likely cause is the noise of {privacy.key}"
    if privacy.per_client:
        return (
            f"{cause}, which hides a whole client and drowns a model with few. "
            "Lower privacy.clip, add clients, or use privacy.unit=record."
        )
    return f"{cause}. Lower privacy.clip or train.lr, or raise train.batch_size."


def _check_subjects_stay_together(data: ImageSet, partition: Partition) -> None:
    """Refuse a subject at several clients, each of which would spend the whole budget on it."""
    if (identities := data.train.identities) is None:
        return
    held = np.concatenate([np.unique(identities["subject"][rows]) for rows in partition.train])
    if count := (np.unique(held[held != 0], return_counts=True)[1] > 1).sum():
        raise UsageError(
            f"privacy.unit=record protects a subject at one client, and {count} subjects are at "
            "several. Use fewer clients, or a partition that keeps each subject whole."
        )


def _check_init(settings: Settings) -> None:
    privacy = settings.privacy
    if reason := _why_not_covered(EarlierRun.of(settings), settings):
        raise UsageError(
            f"{privacy.key} cannot cover init={settings.init}: {reason}. If its data is public, "
            "name its model file in model.pretrained."
        )
    if (accountant := PrivacyAccountant(settings)).is_spent:
        raise UsageError(
            f"init={settings.init} has spent ε {accountant.epsilon:.3g}, which counts towards "
            f"privacy.epsilon={privacy.epsilon:g}. Raise it to what both runs may spend together."
        )


def _starts_from_public_data(settings: Settings) -> bool:
    """Tell whether `init` has learnt only from built-in data that this run does not train on."""
    before = EarlierRun.of(settings).settings
    is_own = before.dataset.is_on_devices or before.dataset.name in OWN_SOURCES
    is_public = not is_own and before.dataset.name != settings.dataset.name
    return is_public and not (before.init or before.privacy.is_on)


def _why_not_covered(earlier: EarlierRun, settings: Settings) -> str | None:
    before, unit = earlier.settings, settings.privacy.unit
    if not (before.privacy.is_on and before.privacy.unit == unit):
        return f"it was trained without noise that hides a {unit}"
    if earlier.served.is_best or before.eval.patience:
        return "exact validation counts chose its round"
    if not earlier.served.global_model.exists():
        return "it has only personal models, which no ε covers"
    if not earlier.folder.privacy.exists():
        return f"{earlier.folder.privacy} is missing, so what it spent is not known"
    # Only a summary that names its unit has counted its own `init`.
    if before.init and "unit" not in earlier.folder.read_summary()["privacy"]:
        return "its ε leaves out the run that it started from"
    return None
