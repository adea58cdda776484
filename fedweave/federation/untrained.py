"""Decides whether a strategy can serve a site that has no training examples."""

from collections.abc import Sequence

from fedweave.errors import UsageError
from fedweave.federation.strategy import Strategy


def hands_out_whole_model(strategy: Strategy) -> bool:
    """Tell whether a newcomer is sent a model that predicts without any training of its own."""
    sent = strategy.send_to_newcomer()
    if sent.keys() - {"model"} and strategy.global_model() is None:
        return False  # it is to choose among the parts, or to fit something, by its own images
    # A strategy that mixes its clients' models has none to send before the first round.
    return set(strategy.layout.names) <= set(sent.get("model", ()) if sent else strategy.shared())


def check_serves_untrained(strategy: Strategy, name: str, sites: Sequence[str]) -> None:
    """Refuse a strategy under which these sites would be scored with untrained weights."""
    if sites and strategy.personal and not hands_out_whole_model(strategy):
        others = f" (nor have {len(sites) - 1} more)" if len(sites) > 1 else ""
        raise UsageError(
            f"Client {sites[0]} has no training examples{others}, and strategy={name} has no "
            "whole model for such a client. Use one that has, such as fedprior or fedavg."
        )
