"""Builds the networks of `client_models`, and refuses a strategy that needs them to be alike."""

from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.models.model import Model, model_for
from fedweave.server_app.trial import try_network
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.server import ServerHalf


def client_models(settings: Settings, first: Model) -> list[Model]:
    """Return each network that clients have. The first is the run's `model`."""
    others = (settings.client_models or [])[1:]
    return [first, *(model_for(each, first.data, settings.seed) for each in others)]


def check_differing_clients(
    settings: Settings, first: Model, strategy: ServerHalf, half: ClientHalf
) -> None:
    for key, listed in {
        "client_models": settings.client_models,
        "train.client_epochs": settings.train.client_epochs,
        "train.client_steps": settings.train.client_steps,
    }.items():
        if listed and len(listed) > settings.clients and not settings.awaits_devices:
            raise UsageError(
                f"{key} lists {len(listed)}, and there are {settings.clients} clients."
            )
    if not settings.client_models:
        return
    subject = f"strategy={settings.strategy.name}"
    if strategy.needs_alike == "networks":
        raise UsageError(
            f"{subject} cannot have client_models, since it needs the same network at every "
            "client. Use fedproto, fedgh or local."
        )
    if settings.is_compressed and strategy.shared():
        raise UsageError(
            f"{subject} cannot have client_models with transfer={settings.transfer}, which codes "
            "what is sent by the layers of one network. Use transfer=float16."
        )
    models = client_models(settings, first)
    heads = [model.network.head for model in models]
    if strategy.needs_alike and len({(h.in_features, h.bias is None) for h in heads}) > 1:
        widths = (
            f"{model.settings.name} has {head.in_features}{' and no bias' * (head.bias is None)}"
            for model, head in zip(models, heads, strict=True)
        )
        raise UsageError(
            f"{subject} needs heads of the same number of features, and {', '.join(widths)}."
        )
    for model in models[1:]:
        try_network(model, settings, half)
