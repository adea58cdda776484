"""Fits a network that others wrote to what the strategies expect, or says why it does not fit."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedweave.core.settings.inputs import ModelSettings
from fedweave.datasets.inputs import Images
from fedweave.errors import UsageError
from fedweave.models.architectures import Dimensions
from fedweave.models.copying import copy_of
from fedweave.models.heads import Heads, find_head, heads_in_training
from fedweave.models.named import described
from fedweave.models.tracing import keeping_random_streams


@torch.no_grad()
def adapt(module: nn.Module, dims: Dimensions, settings: ModelSettings) -> tuple[Heads, list[str]]:
    """Give the heads of `module` the task's outputs. Returns them, and what to tell the user."""
    shape = (2, *dims.inputs.network_shape)
    sample = torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape)
    _check_modes(module, settings)
    heads = find_head(module, sample, dims, settings)
    if not settings.is_stock:
        _check_state(module, settings)
        heads = heads_in_training(_copy(module, settings), sample, heads, settings.name)
    notes = [note for head in heads.names if (note := _fit_head(module, head, dims.outputs))]
    if heads.sides:
        notes.append(
            f"model={settings.name} predicts with {heads.main}. In training, the loss of "
            f"{' and '.join(heads.sides)} is added, times model.side_weight={settings.side_weight}."
        )
    if settings.is_imported:
        _check_unshared(module, settings)
        _keep_frozen(module, heads.main)
        if isinstance(dims.inputs, Images) and not _takes_channels_last(
            _copy(module, settings), sample
        ):
            _keep_contiguous(module)
    return heads, notes


def _check_modes(module: nn.Module, settings: ModelSettings) -> None:
    """Leaves it in evaluation mode."""
    try:
        module.train(True)
        module.eval()
    except Exception as error:  # it is not our code
        raise UsageError(
            f"model={settings.name} cannot switch between training and evaluation: "
            f"{described(error)}. Its train() should take a mode, as nn.Module's does."
        ) from error


def _check_state(module: nn.Module, settings: ModelSettings) -> None:
    for name, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise UsageError(
                f"model={settings.name} has {name} in its state dict, which is not a tensor. "
                "Strategies exchange only tensors, so keep it in a buffer."
            )
        if is_lazy(value):
            raise UsageError(
                f"model={settings.name} has the lazy {name}, which does not run in evaluation. "
                "Give that layer its size."
            )


def _copy(module: nn.Module, settings: ModelSettings) -> nn.Module:
    try:
        return copy_of(module)
    except Exception as error:  # it is not our code
        raise UsageError(
            f"model={settings.name} cannot be copied: {described(error)}. "
            "Keep such an object outside the network."
        ) from error


def _fit_head(module: nn.Module, head: str, classes: int) -> str | None:
    """Tells if more than the head's weights was lost."""
    layer: Any = module.get_submodule(head)
    outputs, features = layer.weight.shape
    if outputs == classes:
        if layer.bias is None:  # some strategies work through it
            layer.bias = nn.Parameter(torch.zeros(classes))
        return None
    module.set_submodule(head, nn.Linear(features, classes))
    if type(layer).forward is nn.Linear.forward and not _is_reparametrized(layer):
        return None
    return (
        f"The head {head} has {outputs} outputs for {classes} classes, so a plain nn.Linear takes "
        "its place. To keep its own form, give the network a parameter called num_classes."
    )


def _is_reparametrized(layer: nn.Module) -> bool:
    return "weight" not in layer.state_dict()


def _check_unshared(module: nn.Module, settings: ModelSettings) -> None:
    every = dict(module.named_parameters(remove_duplicate=False))
    if shared := every.keys() - dict(module.named_parameters()).keys():
        raise UsageError(
            f"model={settings.name} has {min(shared)} under a second name too, and strategies "
            "match tensors by name. Keep each layer in one attribute."
        )


def _keep_frozen(module: nn.Module, head: str) -> None:
    """Every parameter is trained, so the frozen ones become buffers."""
    module.train()  # which may freeze some
    last = module.get_submodule(head)
    # Weight norm is often used with its lengths frozen. Any other head is trained in full.
    trained = [name for name, each in last.named_parameters() if each.requires_grad]
    if not _is_reparametrized(last) or trained in ([], ["bias"]):
        last.requires_grad_()
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, parameter.data)
    module.eval()


def _takes_channels_last(twin: nn.Module, sample: Tensor) -> bool:
    """Training lays maps out channels-last, on which the common `x.view(-1, 400)` fails."""
    twin.to(memory_format=torch.channels_last)
    for is_training in (False, True):  # a side head may run only in training
        twin.train(is_training)
        try:
            with keeping_random_streams():
                twin(sample.to(memory_format=torch.channels_last))
        except RuntimeError:
            return False
        except Exception:  # not for the layout, so the trial before a run says what is wrong
            break
    return True


def _keep_contiguous(module: nn.Module) -> None:
    def plain_input(_: nn.Module, inputs: Any) -> Tensor:
        images: Tensor = inputs[0]
        return images.contiguous()

    module.register_forward_pre_hook(plain_input)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.register_forward_hook(lambda _layer, _inputs, maps: maps.contiguous())
