"""Networks for 6×6 grey images, each with a habit that users' networks have."""

import random
import threading
from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Plain(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8)
        self.fc = nn.Linear(8, num_classes)

    def maps(self, images):
        return self.norm(self.conv(images)).tanh()

    def features(self, images):
        return self.maps(images).amax(dim=(2, 3))

    def forward(self, images):
        return self.fc(self.features(images))


class Reparametrized(Plain):
    def __init__(self, num_classes, how, outputs=None):
        super().__init__(outputs or num_classes)
        change = {
            "weight norm": parametrizations.weight_norm,
            "older weight norm": nn.utils.weight_norm,
            "fixed lengths": nn.utils.weight_norm,
            "spectral norm": nn.utils.spectral_norm,
            "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        }[how]
        change(self.conv), change(self.fc)
        if how == "fixed lengths":
            self.fc.weight_g.requires_grad = False


class CosineLinear(nn.Linear):
    def forward(self, features):
        return functional.linear(functional.normalize(features), functional.normalize(self.weight))


class CosineHead(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.fc = CosineLinear(8, num_classes)


class FreezesNorm(Plain):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


class FreezesStage(Plain):
    """As OpenMMLab's backbones do: only in train(), which returns nothing."""

    def train(self, mode=True):
        super().train(mode)
        if mode:
            self.norm.eval()
            self.conv.requires_grad_(False)


class FreezesInEvaluation(Plain):
    def train(self, mode=True):
        return super().train(mode).requires_grad_(mode)


class BodyWithoutGradients(Plain):
    @torch.no_grad()
    def features(self, images):
        return super().features(images)


class MaxNorm(Plain):
    """EEGNet's constraint, and a running mean that is assigned anew."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("brightness", torch.zeros(()))

    def maps(self, images):
        if self.training:
            self.conv.weight.data = torch.renorm(self.conv.weight.data, 2, 0, 0.25)
            self.brightness = 0.5 * self.brightness + images.abs().mean()
        return super().maps(images)


class KeepsMaps(Plain):
    def maps(self, images):
        self.kept = [super().maps(images)]
        return self.kept[0]


class AsksItsHead(Plain):
    def features(self, images):
        return super().features(images).view(-1, self.fc.in_features)


class Squeezes(Plain):
    def __init__(self, num_classes, where):
        super().__init__(num_classes)
        self.where, self.flat_norm = where, nn.BatchNorm1d(8)

    def forward(self, images):
        pooled = functional.adaptive_max_pool2d(self.maps(images), 1)
        if self.where == "before a norm":
            return self.fc(self.flat_norm(pooled.squeeze()))
        features = self.flat_norm(pooled.flatten(1))
        return (
            self.fc(features).squeeze() if self.where == "scores" else self.fc(features.squeeze())
        )


Named = namedtuple("Named", "logits aux_logits")


@dataclass
class Output:
    side: torch.Tensor
    logits: torch.Tensor


class TwoHeads(Plain):
    def __init__(self, num_classes, form="tuple", always=False, outputs=None):
        super().__init__(outputs or num_classes)
        self.early = nn.Linear(8 * 16, outputs or num_classes)
        self.form, self.always = form, always

    def forward(self, images):
        maps = self.maps(images)
        scores = self.fc(maps.amax(dim=(2, 3)))
        if not (self.training or self.always):
            return scores
        side = self.early(maps.view(len(maps), -1))
        return {
            "tuple": (scores, side),
            "named": Named(scores, side),
            "side first": [[side], scores],
            "dict": {"out": scores, "aux": side},
            "dataclass": Output(side, scores),
        }[self.form]


class ReturnsMore(Plain):
    """MOON's form, with probabilities beside it."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.projection = nn.Linear(8, 8)

    def forward(self, images):
        features = self.features(images)
        projected = self.projection(features)
        scores = self.fc(projected)
        return features, projected, scores, scores.softmax(dim=1)


class Closure(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.maps = lambda images: self.norm(self.conv(images))


class Faulty(Plain):
    def __init__(self, num_classes, fault):
        super().__init__(num_classes)
        self.fault, self.steps = fault, 0
        self.lock = threading.Lock() if fault == "lock" else None
        self.spare = nn.Linear(2, 2) if fault == "spare layer" else None
        self.register_buffer("mask", torch.tensor(-torch.inf) if fault == "infinite" else None)

    def train(self, mode=True):
        if self.fault == "merges" and mode != self.training:
            self.conv.weight.data += 1 if mode else -1
        return super().train(mode)

    def forward(self, images, labels=None):
        features = self.features(images)
        match self.fault, self.training:
            case "needs labels", True:
                features = features + labels.sum()
            case "in place", True:
                features = features.sigmoid().mul_(2)
            case "reentrant", True if torch.is_grad_enabled():
                features = checkpoint(torch.sin, features, use_reentrant=True)
            case "scaled scores", True:
                return self.fc(features) / 2
            case "even batches", False if len(images) > 2:
                features = features.view(-1, 2, 8).flatten(0, 1)
            case "batch statistics", _:
                features = features - features.mean(dim=0)
            case "counts steps", _:
                self.steps += self.training
                features = features * (1 + self.steps)
            case "draws", True:
                features = functional.dropout(features) * random.random()
        return self.fc(features)


class TrainsItself(Plain):
    def train(self, loader, epochs):
        pass


class WithExtraState(Plain):
    def get_extra_state(self):
        return {"version": 2}
