"""Fits a network that others wrote to what the strategies expect, or says why it does not fit."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fedweave.errors import UsageError
from fedweave.models.architectures import Task
from fedweave.models.named import described
from fedweave.settings.inputs import ModelSettings


@torch.no_grad()
def adapt(module: nn.Module, task: Task, settings: ModelSettings) -> str:
    """Try `module` on two images, give its head the task's classes, and return the head's name."""
    shape = (2, task.channels, task.height, task.width)
    sample = torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape)
    head = _find_head(module.eval(), sample, settings)
    classes, features = module.get_parameter(f"{head}.weight").shape
    if classes != task.classes:
        module.set_submodule(head, nn.Linear(features, task.classes))
    elif (layer := module.get_submodule(head)).bias is None:  # some strategies work through it
        layer.bias = nn.Parameter(torch.zeros(classes))
    if settings.is_imported:
        _check_unshared(module, settings)
        _keep_frozen(module, head)
        if not _takes_channels_last(module, sample):
            _keep_contiguous(module)
    return head


def _find_head(module: nn.Module, sample: Tensor, settings: ModelSettings) -> str:
    name = settings.name
    layers: dict[nn.Module, str] = {
        layer: key for key, layer in module.named_modules() if isinstance(layer, nn.Linear)
    }
    calls: list[tuple[nn.Module, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: calls.append((layer, output)))
        for layer in layers
    ]
    try:
        scores = module(sample)
    except Exception as error:  # it is not our code
        _, channels, height, width = sample.shape
        raise UsageError(
            f"model={name} cannot take {width}×{height} images with {channels} channel(s): "
            f"{described(error)}. Set dataset.size and dataset.channels to what it expects."
        ) from error
    for hook in hooks:
        hook.remove()
    if not calls or not (head := layers[calls[-1][0]]):
        raise UsageError(f"model={name} needs a body, and then an nn.Linear as its head.")
    layer, output = calls[-1]
    if settings.head not in (None, head):
        raise UsageError(
            f"model.head={settings.head} is not the last nn.Linear of {name}. That is {head}."
        )
    if scores is not output or output._version or output.dim() != 2:
        raise UsageError(
            f"model={name} should return the output of its head {head} as it is, with a row for "
            "each image. Remove what follows the head, such as a softmax."
        )
    if sum(called is layer for called, _ in calls) > 1:
        raise UsageError(f"The head {head} of model={name} should run only once.")
    return head


def _check_unshared(module: nn.Module, settings: ModelSettings) -> None:
    every = dict(module.named_parameters(remove_duplicate=False))
    if shared := every.keys() - dict(module.named_parameters()).keys():
        raise UsageError(
            f"model={settings.name} has {min(shared)} under a second name too, and strategies "
            "match tensors by name. Keep each layer in one attribute."
        )


def _keep_frozen(module: nn.Module, head: str) -> None:
    """Every parameter is trained, so the body's frozen ones become buffers."""
    module.get_submodule(head).requires_grad_()
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, parameter.data)


def _takes_channels_last(module: nn.Module, sample: Tensor) -> bool:
    """Training lays maps out channels-last, on which the common `x.view(-1, 400)` fails."""
    twin = copy.deepcopy(module).to(memory_format=torch.channels_last)
    try:
        twin(sample.to(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def _keep_contiguous(module: nn.Module) -> None:
    def plain_input(_: nn.Module, inputs: Any) -> Tensor:
        images: Tensor = inputs[0]
        return images.contiguous()

    module.register_forward_pre_hook(plain_input)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.register_forward_hook(lambda _layer, _inputs, maps: maps.contiguous())
