"""Tiny photos whose class is their colour, which a linear network learns in one round."""

import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
NETWORK, WITNESSED = f"{__name__}.Colours", f"{__name__}.Witnessed"
WITNESS_FILE = "trained-on.txt"
RECIPE = ("train.lr=0.05", "train.epochs=3", "train.batch_size=4")
LEARNS = (f"model={NETWORK}", "dataset.size=8", *RECIPE, "rounds=1")


class Colours(nn.Module):
    def __init__(self, num_classes=10):
        super().__init__()
        self.body = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 8))
        self.head = nn.Linear(8, num_classes)

    def forward(self, images):
        return self.head(self.body(images))


def take_photos(folder, colours, count, seed):
    """Each `seed` gives other photos, under other names."""
    for colour in colours:
        Path(folder, colour).mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng([seed, list(COLOURS).index(colour)])
        for number in range(count):
            pixels = np.add(COLOURS[colour], random.integers(-40, 41, (8, 8, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, colour, f"{seed}-{number}.png"))


def fingerprint(channel):
    """The order of a photo's red values, which normalizing does not change."""
    return zlib.crc32(np.argsort(channel, axis=None, kind="stable").astype(np.uint8).tobytes())


class Witness(nn.Module):
    """Writes down each photo that a gradient is taken on, in the working folder."""

    def forward(self, images):
        if self.training and torch.is_grad_enabled():
            with Path(WITNESS_FILE).open("a") as file:
                file.writelines(f"{fingerprint(each[0].numpy())}\n" for each in images)
        return images


class Witnessed(Colours):
    def __init__(self, num_classes=10):
        super().__init__(num_classes)
        self.body.insert(0, Witness())
