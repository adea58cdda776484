"""Decides whether a run's uploads are masked, and says what the server will see of them."""

from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.federation.masking import threshold
from fedweave.federation.registry import needed_for
from fedweave.federation.state import cohort_size
from fedweave.federation.strategy import Strategy
from fedweave.federation.transports.vouching import kit_of_this_server


def is_masked(settings: Settings, strategy: Strategy) -> bool:
    """Tell whether the run is masked. Refuses `secure=true` where it cannot be."""
    obstacle = _obstacle(settings, strategy)
    if settings.secure is True and obstacle:
        raise UsageError(f"secure=true cannot be kept: {obstacle}. {_remedy(settings, strategy)}")
    is_wanted = settings.dataset.is_on_devices if settings.secure == "auto" else settings.secure
    if is_wanted and not obstacle and settings.has_own_codec:
        why = "asked for by secure=true" if settings.secure is True else "the default on devices"
        raise UsageError(
            f"transfer={settings.transfer} cannot be masked, since its payloads cannot be added, "
            f"and masks are {why}. Use "
            "transfer=compressed, or secure=false, which shows the server each client's update."
        )
    return bool(is_wanted and not obstacle)


def check_enough_to_mask(trainers: int, least: int) -> None:
    if trainers < least:
        raise UsageError(
            f"A masked sum needs {least} clients with training data, and the run has {trainers}. "
            "Add some, or set secure=false, which shows the server each client's update."
        )


def describe_uploads(settings: Settings, strategy: Strategy) -> list[str]:
    """Say what the server sees, once the clients have joined. A plain simulation says nothing."""
    if is_masked(settings, strategy):
        return _describe_masks(settings, strategy)
    if not (settings.dataset.is_on_devices or settings.pacing.key):
        return []
    who = "device" if settings.dataset.is_on_devices else "client"
    why = "secure=false" if settings.secure is False else _obstacle(settings, strategy)
    return [f"Not masked: {why}. The server sees each {who}'s own update, loss and scores."]


def _describe_masks(settings: Settings, strategy: Strategy) -> list[str]:
    who = "device" if settings.dataset.is_on_devices else "client"
    lines = ["Masked: the server sees only sums of the updates, losses and counts."]
    if not (trainers := sum(bool(info.train) for info in strategy.members)):
        return lines
    least, shares = strategy.least_cohort, settings.participation
    low, high = shares if isinstance(shares, tuple) else (shares, shares)
    cohort = cohort_size(high, trainers, least)
    needed = max(threshold(cohort, least), needed_for(settings.quorum, cohort))
    if cohort_size(low, trainers, 1) < least:
        lines.append(f"A sum needs {least} {who}s, so a round draws more than participation asks.")
    if needed == cohort:
        lines.append(f"A round waits for all {cohort} of its {who}s, and stops if one stays away.")
    else:
        lines.append(f"A round needs {needed} of its {cohort} {who}s.")
    if settings.dataset.is_on_devices and not kit_of_this_server():
        lines.append("Without a kit, the devices take the server's word on who is in the fleet.")
    if least == 2:
        lines.append(f"With two {who}s, each can work out the other's update from the sum.")
    return lines


def _obstacle(settings: Settings, strategy: Strategy) -> str | None:
    name = f"strategy={settings.strategy.name}"
    if not strategy.is_federated:
        return f"{name} is not federated"
    if not strategy.needs_only_sums:
        return f"{name} needs each client's own upload, and not only their sum"
    if settings.privacy.per_client:
        return "privacy.unit=client has the server clip each upload"
    if settings.pacing.key:
        return f"{settings.pacing.key} does not wait for all, as each step of a masked sum must"
    is_counted = settings.dataset.devices or not settings.dataset.is_on_devices
    if is_counted and settings.clients == 1:
        return "one client has no others to hide behind"
    return None


def _remedy(settings: Settings, strategy: Strategy) -> str:
    if not (strategy.is_federated and strategy.needs_only_sums):
        return "Use a method that sums, such as fedprior or fedavg, or secure=auto."
    if settings.pacing.key:
        return f"Leave out {settings.pacing.key}, or use secure=auto."
    return (
        "Use privacy.unit=record, or secure=auto."
        if settings.privacy.per_client
        else ("Add clients, or use secure=auto.")
    )
