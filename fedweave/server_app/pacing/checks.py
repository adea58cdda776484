"""Refuses over-selection and buffering where they cannot work, or would do nothing."""

from collections.abc import Callable
from typing import cast

from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.federation.pacing.staleness import stale_rules
from fedweave.federation.state import cohort_size
from fedweave.federation.strategy import SummingStrategy
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import ServerHalf


def check_pacing(settings: Settings, half: ClientHalf, begun: Callable[[], ServerHalf]) -> None:
    """`begun` builds the server half in its initial state."""
    if not (key := settings.pacing.key):
        return
    strategy = begun()
    if obstacle := _obstacle(strategy, half):
        raise UsageError(
            f"strategy={settings.strategy.name} cannot have {key}: {obstacle}. "
            "Use a method that sums in every round, such as fedprior or fedavg."
        )
    if (privacy := settings.privacy).is_on:
        why = (
            "its account rests on a random draw of each round's clients, and not on their speed"
            if privacy.per_client
            else "its noise is planned for the rounds that each client is drawn for, which would "
            "then depend on the clients' speeds"
        )
        raise UsageError(f"{privacy.key} cannot be kept under {key}: {why}. Leave one out.")
    if settings.pacing.is_buffered:
        _check_parts(cast(SummingStrategy, strategy))
    _check_counts(settings, strategy)


def _obstacle(strategy: ServerHalf, half: ClientHalf) -> str | None:
    if not strategy.is_federated:
        return "it is not federated"
    if strategy.planned_rounds or half.follow_ups or _overrides(strategy, "wanted", "follow_up"):
        return "it chooses the clients that it waits for"
    if not strategy.needs_only_sums:
        return "it needs each client's own upload, and not only their sum"
    return None


def _overrides(strategy: ServerHalf, *methods: str) -> bool:
    return any(getattr(type(strategy), each) is not getattr(ServerHalf, each) for each in methods)


def _check_parts(strategy: SummingStrategy) -> None:
    if unclear := strategy.upload_form().keys() - stale_rules(strategy).keys():
        raise UsageError(
            f"pacing=buffered cannot tell what a stale {min(unclear)!r} counts for. Have "
            f"{type(strategy).__name__} send a part of that name to train from, or set "
            f'when_stale = {{{min(unclear)!r}: "change"}} or "as_is" in the class.'
        )


def _check_counts(settings: Settings, strategy: ServerHalf) -> None:
    pacing, clients, shares = settings.pacing, settings.clients, strategy.participation
    least = shares[0] if isinstance(shares, tuple) else shares
    is_counted = settings.dataset.devices or not settings.dataset.is_on_devices
    if is_counted and (pacing.buffer or 0) > clients:
        raise UsageError(
            f"pacing.buffer={pacing.buffer} can never fill: a round takes one update from a "
            f"client, and the run has {clients}. Lower it, or leave it out."
        )
    draws_all = least == 1 or (is_counted and cohort_size(least, clients, 1) == clients)
    if draws_all and not pacing.is_buffered:
        remedy = "Lower participation to the share of the clients that a round should wait for."
        if strategy.participation != settings.participation:
            remedy = f"strategy={settings.strategy.name} ignores participation."
        raise UsageError(f"pacing.over_select has no effect if a round needs all clients. {remedy}")
