"""The networks, under the tensor names that their saved files use."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedweave.core.settings.inputs import InputKind, ModelSettings
from fedweave.datasets.inputs import Inputs
from fedweave.errors import UsageError

NORM_GROUPS = 2
MAX_DENSE_WEIGHTS = 250_000_000
MLP_WIDTH = 64
MOST_POSITIONS = 16  # that reach the dense layer of cnn1d, however long the signal
ANY_INPUT: tuple[InputKind, ...] = ("image", "table", "signal")


@dataclass(frozen=True)
class Dimensions:
    """Says what a network takes, and how many outputs it gives."""

    inputs: Inputs  # images are at the size and with the channels that the network sees
    outputs: int

    @property
    def channels(self) -> int:
        return self.inputs.network_shape[0]

    @property
    def height(self) -> int:
        return self.inputs.network_shape[-2]

    @property
    def width(self) -> int:
        """The last axis: an image's width, a signal's length, or the numbers in a row."""
        return self.inputs.network_shape[-1]

    @property
    def numbers(self) -> int:
        return math.prod(self.inputs.shape)


def linear(dims: Dimensions, _: ModelSettings) -> nn.Module:
    """Logistic or linear regression: the features are the inputs themselves."""
    return _in_order(flatten=nn.Flatten(), fc=nn.Linear(dims.numbers, dims.outputs))


def mlp(dims: Dimensions, _: ModelSettings) -> nn.Module:
    return _in_order(
        flatten=nn.Flatten(),
        fc1=nn.Linear(dims.numbers, MLP_WIDTH),
        relu1=nn.ReLU(),
        fc2=nn.Linear(MLP_WIDTH, MLP_WIDTH),
        relu2=nn.ReLU(),
        fc3=nn.Linear(MLP_WIDTH, dims.outputs),
    )


def cnn1d(dims: Dimensions, _: ModelSettings) -> nn.Module:
    """Three convolutions that each halve the length, and a dense layer over a few positions."""
    length = math.ceil(dims.width / 8)
    window = math.ceil(length / MOST_POSITIONS)
    body = {
        "conv1": nn.Conv1d(dims.channels, 32, 9, stride=2, padding=4),
        "relu1": nn.ReLU(),
        "conv2": nn.Conv1d(32, 64, 5, stride=2, padding=2),
        "relu2": nn.ReLU(),
        "conv3": nn.Conv1d(64, 64, 5, stride=2, padding=2),
        "relu3": nn.ReLU(),
        "pool": nn.MaxPool1d(window, ceil_mode=True) if window > 1 else nn.Identity(),
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(64 * math.ceil(length / window), 128),
        "relu4": nn.ReLU(),
    }
    for layer in body.values():
        if isinstance(layer, nn.Conv1d | nn.Linear):  # or the signal fades, without norm layers
            nn.init.kaiming_normal_(layer.weight)
    return _in_order(**body, fc2=nn.Linear(128, dims.outputs))


def har_cnn(dims: Dimensions, _: ModelSettings) -> nn.Module:
    """The network of GPFL's table on human activity recognition."""
    length = ((dims.width - 8) // 2 - 8) // 2
    if not 0 < 64 * length * 1024 <= MAX_DENSE_WEIGHTS:
        raise UsageError(f"model=har_cnn cannot take {dims.inputs.describe()}. Use model=cnn1d.")
    return _in_order(
        conv1=nn.Conv1d(dims.channels, 32, 9),
        pool1=nn.MaxPool1d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv1d(32, 64, 9),
        pool2=nn.MaxPool1d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(64 * length, 1024),
        relu3=nn.ReLU(),
        fc2=nn.Linear(1024, 512),
        relu4=nn.ReLU(),
        fc3=nn.Linear(512, dims.outputs),
    )


def lenet5(dims: Dimensions, _: ModelSettings) -> nn.Module:
    return _in_order(
        **_small_cnn_body(dims, filters=(6, 16), features=120),
        fc2=nn.Linear(120, 84),
        relu4=nn.ReLU(inplace=True),
        fc3=nn.Linear(84, dims.outputs),
    )


def cnn4(dims: Dimensions, _: ModelSettings) -> nn.Module:
    """The CNN of the FedAvg paper, without padding, as personalized benchmarks use it."""
    body = _small_cnn_body(dims, filters=(32, 64), features=512)
    return _in_order(**body, fc2=nn.Linear(512, dims.outputs))


def resnet18(dims: Dimensions, settings: ModelSettings) -> nn.Module:
    from torchvision import models

    norm = partial(nn.GroupNorm, NORM_GROUPS) if settings.norm == "group" else nn.BatchNorm2d
    module: nn.Module = models.resnet18(num_classes=dims.outputs, norm_layer=norm)
    if settings.stem == "cifar":  # the first stage sees the image at its full size
        first = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(first.weight, mode="fan_out")
        module.conv1, module.maxpool = first, nn.Identity()
    return module


def squeezenet(
    dims: Dimensions, settings: ModelSettings, version: str = "squeezenet1_1"
) -> nn.Module:
    """SqueezeNet without the ReLU on its class scores.

    Under that ReLU, a class that a client never sees is pushed below zero and gets no gradient
    again. Without it, the last 1×1 convolution is a linear head on the pooled features.
    """
    from torchvision import models

    stock = models.get_model(version, num_classes=dims.outputs)
    if settings.stem == "cifar":
        first = stock.features[0]
        first.stride, first.padding = (1, 1), (first.kernel_size[0] // 2,) * 2
    dropout, scores, _relu, pool = stock.classifier
    head = nn.Linear(scores.in_channels, dims.outputs)
    with torch.no_grad():
        head.weight.copy_(scores.weight.flatten(1))
        head.bias.zero_()
        # With no norm layers, the mean of each ReLU's output would build up until all images look
        # alike to the head. Filters that start with a sum of zero do not pass it on.
        for layer in stock.features[1:].modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight -= layer.weight.mean(dim=1, keepdim=True)
    pooled = nn.Sequential(dropout, pool, nn.Flatten())
    return _in_order(features=stock.features, classifier=nn.Sequential(pooled, head))


def squeezenet_head(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The head as torchvision's convolution, with scores that sum to zero.

    That changes no probability, and the best score is then never negative: torchvision's network
    predicts the same class, ReLU and all.
    """
    return (weight - weight.mean(dim=0))[..., None, None], bias - bias.mean()


def _small_cnn_body(
    dims: Dimensions, filters: tuple[int, int], features: int
) -> dict[str, nn.Module]:
    """Two stages of a 5×5 convolution and a pooling, then a layer that grows with the image."""
    height, width = (((side - 4) // 2 - 4) // 2 for side in (dims.height, dims.width))
    if min(height, width) < 1 or filters[1] * height * width * features > MAX_DENSE_WEIGHTS:
        raise UsageError(
            f"Images of {dims.width}×{dims.height} are too "
            f"{'small' if min(height, width) < 1 else 'large'} for this model. "
            "Set dataset.size, as in dataset.size=32, or use model=resnet18."
        )
    return {
        "conv1": nn.Conv2d(dims.channels, filters[0], 5),
        "pool1": nn.MaxPool2d(2),  # it commutes with the ReLU, and leaves it a quarter of the work
        "relu1": nn.ReLU(),
        "conv2": nn.Conv2d(*filters, 5),
        "pool2": nn.MaxPool2d(2),
        "relu2": nn.ReLU(),
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(filters[1] * height * width, features),
        "relu3": nn.ReLU(inplace=True),
    }


def _in_order(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


@dataclass(frozen=True)
class Architecture:
    build: Callable[[Dimensions, ModelSettings], nn.Module]
    head: str | None  # None if it has to be found
    imagenet_weights: str | None = None  # torchvision's name for them
    stock_head: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # if not ours
    takes: tuple[InputKind, ...] = ("image",)


ARCHITECTURES = {
    "lenet5": Architecture(lenet5, head="fc3"),
    "cnn4": Architecture(cnn4, head="fc2"),
    "resnet18": Architecture(resnet18, "fc", "ResNet18_Weights.IMAGENET1K_V1"),
    "squeezenet": Architecture(
        squeezenet, "classifier.1", "SqueezeNet1_1_Weights.IMAGENET1K_V1", squeezenet_head
    ),
    "linear": Architecture(linear, head="fc", takes=ANY_INPUT),
    "mlp": Architecture(mlp, head="fc3", takes=ANY_INPUT),
    "cnn1d": Architecture(cnn1d, head="fc2", takes=("signal",)),
    "har_cnn": Architecture(har_cnn, head="fc3", takes=("signal",)),
}
