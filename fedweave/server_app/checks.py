"""Refuses a plan whose strategy, network and data do not suit each other."""

import logging
from typing import TYPE_CHECKING

from fedweave.attacks.loading import check_attack
from fedweave.datasets.description import log_warnings
from fedweave.datasets.partitions.partition import Partition
from fedweave.federation.registry import ClientInfo, client_label
from fedweave.federation.untrained import check_serves_untrained
from fedweave.server_app.client_models import check_differing_clients
from fedweave.server_app.client_selection import check_selector
from fedweave.server_app.encoding import warn_of_unused
from fedweave.server_app.pacing.checks import check_pacing
from fedweave.server_app.private_run import (
    check_private_method,
    without_statistics,
)
from fedweave.server_app.trial import try_network
from fedweave.strategies.base.server import ServerHalf, validate_strategy
from fedweave.strategies.loading import (
    build_client_half,
    build_server_half,
    check_training_suits,
)

if TYPE_CHECKING:
    from fedweave.server_app.plan import Plan

log = logging.getLogger(__name__)


def validate(plan: "Plan") -> None:
    """Refuse if the strategy does not suit the rest, and warn of what is unwise."""
    settings = plan.settings
    if plan.data:
        log_warnings(plan.data)
    check_training_suits(settings, plan.strategy, half := build_client_half(settings.strategy))
    check_pacing(settings, half, lambda: begun_twin(plan))
    check_private_method(settings, half)
    check_attack(settings, plan.model.data)
    check_selector(settings, plan.strategy)
    check_differing_clients(settings, plan.model, plan.strategy, half)
    if not plan.awaits_agreement:
        warn_of_unused(plan.metadata.encoding, settings)
    if plan.model.settings != settings.model:  # a stand-in, so the rest is checked later
        return
    advice = without_statistics(settings.model)
    validate_strategy(plan.strategy, plan.model.initial, advice, settings.strategy.name)
    for note in plan.model.notes:
        log.warning("%s", note)
    try_network(plan.model, settings, half)
    model = settings.model
    if plan.model.frozen and not (model.pretrained or model.is_backbone or settings.init):
        log.warning(
            "model.tune=%s freezes random weights. Add model.pretrained, or use a backbone such "
            "as model=timm:resnet18.a1_in1k.",
            model.tune,
        )
    if plan.model.lost_statistics:
        log.warning(
            "model.pretrained was trained with BatchNorm. GroupNorm takes over its scales and "
            "shifts but not its statistics, so the features start worse than they could."
        )


def check_sites_without_training(plan: "Plan", partition: Partition) -> None:
    sizes = enumerate(zip(partition.train, partition.test, strict=True))
    if clients := [client for client, (train, test) in sizes if len(test) and not len(train)]:
        names = dict(enumerate(plan.client_names(partition)))
        sites = [client_label(client, names.get(client, "")) for client in clients]
        check_serves_untrained(begun_twin(plan), plan.settings.strategy.name, sites)


def begun_twin(plan: "Plan") -> ServerHalf:
    """Build a second server half in its initial state, before any client has joined."""
    twin = build_server_half(plan.settings, plan.strategy.layout)
    twin.begin(plan.model.initial, [ClientInfo(0, 1, 0, 0, twin.statistics_form())] * twin.clients)
    return twin
