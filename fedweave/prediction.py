"""Labels images with a saved model. The model's file is all that it needs."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import nn

from fedweave.datasets.decoding import ImageLike, Pixels, UnreadableError, decode_image
from fedweave.datasets.depth import Scale
from fedweave.datasets.examples import Examples
from fedweave.datasets.images import ImageShape
from fedweave.errors import UsageError
from fedweave.models.decision_rule import WithRule
from fedweave.models.model import ModelFacts, restore_model
from fedweave.run_folder import RunFolder
from fedweave.settings.inputs import PixelRange
from fedweave.storage import load_facts

BATCH = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Classifier:
    """A saved model, with the preprocessing of its run."""

    network: nn.Module  # from normalized images, count × channels × height × width, to scores
    classes: tuple[str, ...]
    image_shape: ImageShape
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pixel_range: PixelRange | None = None  # black and white, in images of more than 8 bits

    def predict(self, images: Iterable[ImageLike]) -> list[str]:
        """The likeliest class of each image."""
        return [self.classes[label] for label in self.probabilities(images).argmax(axis=1)]

    @torch.no_grad()
    def probabilities(self, images: Iterable[ImageLike]) -> NDArray[np.float32]:
        """Images × classes. Arrays have their channels last."""
        is_one_array = isinstance(images, np.ndarray) and images.shape[2:] in ((), (1,), (3,), (4,))
        if is_one_array or isinstance(images, str | bytes | Path):
            raise UsageError("Give a list of images, even if there is only one.")
        scale = Scale(self.pixel_range)
        read = (self._read(image, number, scale) for number, image in enumerate(images))
        scores = [torch.empty(0, len(self.classes))]
        while pixels := list(islice(read, BATCH)):
            stacked, no_labels = torch.from_numpy(np.stack(pixels)), torch.zeros(len(pixels))
            ((batch, _),) = Examples.of(stacked, no_labels, self.mean, self.std).batches(BATCH)
            scores.append(self.network(batch))
        _warn_of_other_range(scale)
        return torch.cat(scores).float().softmax(dim=1).numpy()

    def _read(self, image: ImageLike, number: int, scale: Scale) -> Pixels:
        height, width, channels = self.image_shape
        try:
            return decode_image(image, (height, width), channels, scale)
        except UnreadableError as error:
            name = image if isinstance(image, str | Path) else f"Image {number}"
            raise UsageError(f"{name} {error}.") from error


def _warn_of_other_range(scale: Scale) -> None:
    given = scale.pixel_range
    if odd := [each for each in scale.seen if each.is_dark(given) or each.is_glaring(given)]:
        log.warning(
            "%d images with more than 8 bits are nearly black or white in the model's range of "
            "%g to %g. If theirs is another, give it with --pixel-range BLACK WHITE.",
            len(odd),
            *(given or odd[0].usual_range),
        )


def load_model(
    path: str | os.PathLike[str], client: int | None = None, trust: str | None = None
) -> Classifier:
    """The model in a file, or a run folder's global model or that of `client`.

    A network or a decision rule of your own is imported only if `trust` repeats its import path.
    For both, it has a comma between the two.
    """
    file = _model_file(RunFolder(Path(path)), client)
    facts = _read_facts(file)
    if not set(facts.imports) <= set((trust or "").split(",")):
        paths = ",".join(facts.imports)
        raise UsageError(
            f"{file} needs {paths!a}, and loading it runs that code. "
            f"If you trust it, add --trust {paths!a}, or trust={paths!a} in Python."
        )
    model, rule = restore_model(facts, file)
    network = WithRule(model.network, rule) if rule else model.network
    preprocessing = (model.image_shape, model.mean, model.std, facts.pixel_range)
    return Classifier(network.eval(), model.classes, *preprocessing)


def _model_file(folder: RunFolder, client: int | None) -> Path:
    if folder.path.is_file():
        if client is not None:
            raise UsageError(f"{folder.path} is one model already. Leave the client out.")
        return folder.path
    if (folder.path.parent / "models") == folder.path and not (folder.path / "models").exists():
        folder = RunFolder(folder.path.parent)
    files = folder.global_model.parent.glob("client-*.safetensors")
    clients = sorted(int(n) for file in files if (n := file.stem.partition("-")[2]).isdecimal())
    # A strategy without personal models gives every client the global one.
    if folder.global_model.exists() and (client is None or not clients):
        return folder.global_model
    if not clients:
        raise UsageError(
            f"{folder.path} is neither a model file nor a folder with models/ in it. "
            "A run saves its models when it finishes."
        )
    if client in clients or (client is None and len(clients) == 1):
        return folder.client_model(clients[0] if client is None else client)
    raise UsageError(
        f"{folder.path} has no {'global model' if client is None else f'client {client}'}. "
        f"Choose a personal model with --client, from {clients[0]} to {clients[-1]}."
    )


def _read_facts(file: Path) -> ModelFacts:
    try:
        return ModelFacts.model_validate(load_facts(file))
    except ValidationError as error:
        raise UsageError(f"{file} is not a model that fedweave saved.") from error
