"""`model.tune`: freezes a body, and gives it low-rank adapters (Hu et al., 2021) to learn with."""

import hashlib
import re

from torch import Tensor, nn

from fedweave.core.settings.inputs import ModelSettings
from fedweave.core.tensors import Tensors, as_bytes, omit
from fedweave.datasets.inputs import Inputs, TableRows
from fedweave.errors import UsageError, require_extra
from fedweave.models.network import Network

ATTENTION = re.compile(r"(^|\.)(self_)?(attn|attention)\.")
DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"  # as peft names an adapter's tensors


class FrozenBody(nn.Module):
    """Always in evaluation mode. Given the features that it computed before, it passes them on."""

    def __init__(self, body: nn.Module, takes_rows: bool) -> None:
        super().__init__()
        self.inner = body.eval()
        self._takes_rows = takes_rows  # which look like features, so none are kept for them

    def train(self, mode: bool = True) -> "FrozenBody":
        self.training = mode
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        are_features = inputs.ndim == 2 and not self._takes_rows
        features: Tensor = inputs if are_features else self.inner(inputs)
        return features


def freeze_body(
    network: Network, settings: ModelSettings, adapters: Tensors, inputs: Inputs
) -> None:
    """`adapters` are the weights that they start with, if not their usual ones."""
    if settings.tune == "lora":
        _add_adapters(network.body, settings)
        network.body.load_state_dict(adapters, strict=False)
    else:
        network.body = FrozenBody(network.body, isinstance(inputs, TableRows))
        network.body.requires_grad_(False)
    body = (name for name in network.state_dict() if name.startswith("body."))
    network.frozen = frozenset(name for name in body if not name.endswith((DOWN, UP)))


def _add_adapters(body: nn.Module, settings: ModelSettings) -> None:
    """To the projections of attention, or in a network without those to every layer."""
    require_extra("peft", "lora", "model.tune=lora")
    from peft import LoraConfig, inject_adapter_in_model

    layers = [
        name
        for name, layer in body.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    if not (targets := list(filter(ATTENTION.search, layers)) or layers):
        raise UsageError(f"model.tune=lora: the body of {settings.name} has no layer to adapt.")
    # With α equal to the rank, an adapter's product is added as it is.
    exactly = "|".join(map(re.escape, targets))
    config = LoraConfig(r=settings.rank, lora_alpha=settings.rank, target_modules=exactly)
    inject_adapter_in_model(config, body)


def split_adapters(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The plain network's tensors, and the adapters'."""
    adapters = {name: tensor for name, tensor in tensors.items() if name.endswith((DOWN, UP))}
    return omit(tensors, adapters), adapters


def with_trained(frozen: Tensors, trained: Tensors) -> Tensors:
    """The plain network's weights, with each adapter merged into its layer."""
    whole = frozen | split_adapters(trained)[0]
    for layer in (name.removesuffix(DOWN) for name in trained if name.endswith(DOWN)):
        weight, down, up = whole[f"{layer}.weight"], trained[layer + DOWN], trained[layer + UP]
        whole[f"{layer}.weight"] = weight + (up.flatten(1) @ down.flatten(1)).view(weight.shape)
    return whole


def digest_of(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(as_bytes(tensors[name]))
    return digest.hexdigest()
