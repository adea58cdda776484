"""Labels images with a saved model. The model's file is all that it needs."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedweave.datasets.decoding import ImageLike, Pixels, UnreadableError, decode_image
from fedweave.datasets.depth import Scale
from fedweave.datasets.examples import Examples
from fedweave.datasets.images import ImageShape
from fedweave.errors import UsageError
from fedweave.model_files import model_file
from fedweave.models.decision_rule import WithRule
from fedweave.models.model import restore_model
from fedweave.models.saved import ModelFacts
from fedweave.settings.inputs import PixelRange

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
            scores.append(scores_of(self, np.stack(pixels)))
        _warn_of_other_range(scale)
        return torch.cat(scores).float().softmax(dim=1).numpy()

    def _read(self, image: ImageLike, number: int, scale: Scale) -> Pixels:
        height, width, channels = self.image_shape
        try:
            return decode_image(image, (height, width), channels, scale)
        except UnreadableError as error:
            name = image if isinstance(image, str | Path) else f"Image {number}"
            raise UsageError(f"{name} {error}.") from error


@torch.no_grad()
def scores_of(model: Classifier, pixels: Pixels) -> Tensor:
    """Of one batch that is in the model's shape, before the softmax."""
    images, no_labels = torch.from_numpy(pixels), torch.zeros(len(pixels))
    ((batch, _),) = Examples.of(images, no_labels, model.mean, model.std).batches(len(pixels))
    scores: Tensor = model.network(batch)
    return scores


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
    path: str | os.PathLike[str],
    client: int | str | None = None,
    trust: str | None = None,
    round: Literal["last", "best"] = "last",
) -> Classifier:
    """The model in a file, or a run folder's global model or that of `client`, a number or a name.

    It is that of the last round, or of the best by validation. A network or a decision rule of your
    own is imported only if `trust` repeats its import path. For both, it has a comma between them.
    """
    return load_file(model_file(Path(path), client, round), trust)


def load_file(file: Path, trust: str | None, fold: bool = True) -> Classifier:
    facts = ModelFacts.of(file)
    if not set(facts.imports) <= set((trust or "").split(",")):
        paths = ",".join(facts.imports)
        raise UsageError(
            f"{file} needs {paths!a}, and loading it runs that code. "
            f"If you trust it, add --trust {paths!a}, or trust={paths!a} in Python."
        )
    model, rule = restore_model(facts.model_copy(update={"fold": fold and facts.fold}), file)
    network = WithRule(model.network, rule) if rule else model.network
    preprocessing = (model.image_shape, model.mean, model.std, facts.pixel_range)
    return Classifier(network.eval(), model.classes, *preprocessing)
