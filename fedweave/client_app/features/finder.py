"""Gives a client's examples their features, from the run's folder, the cache or the body."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.client_app.features.cache import find_or_compute
from fedweave.client_app.features.extractor import Extractor, can_be_told_apart
from fedweave.client_app.state import storing
from fedweave.core.tensors import Tensors
from fedweave.datasets.batches.examples import ClientData, Examples
from fedweave.datasets.images import SPLITS
from fedweave.errors import DamagedFileError
from fedweave.models.model import Model
from fedweave.store.tensor_files import load_tensors, save_tensors
from fedweave.training.learner import Learner

DIGESTED_AT_A_TIME = 64  # images

Splits = dict[str, Examples]


class FeatureFinder:
    """Finds the features of one model's frozen body. `cache` is a folder that runs share."""

    def __init__(self, model: Model, cache: Path | None = None) -> None:
        self._model, self._cache = model, cache
        self._extractors: dict[bool, Extractor] = {}  # by whether they compute in bf16

    def with_features(self, data: ClientData, learner: Learner) -> ClientData:
        return _given(data, learner, self._find(_wanting(data, learner), learner))

    def with_kept_features(
        self, data: ClientData, learner: Learner, file: Path, data_digest: str
    ) -> ClientData:
        """Do the same through a file of the client's own, so that later rounds need no cache."""
        model, splits = self._model, _wanting(data, learner)
        metadata = {
            "source": f"{data_digest} {model.frozen} {model.settings.framing}",
            "sizes": {name: len(each) for name, each in splits.items()},
        }
        if (features := _read(file, metadata)) is None:
            features = self._find(splits, learner)
            with storing():
                save_tensors(file, features, metadata, durable=False)
        return _given(data, learner, features)

    def _find(self, splits: Splits, learner: Learner) -> Tensors:
        """Compute in bf16 only what is trained on, so that scores are those of `predict`."""
        if learner.recipe.precision != "bf16" or "train" not in splits:
            return self._extract(splits, learner, in_bf16=False)
        scored = {name: each for name, each in splits.items() if name != "train"}
        trained = self._extract({"train": splits["train"]}, learner, in_bf16=True)
        return trained | self._extract(scored, learner, in_bf16=False)

    def _extract(self, splits: Splits, learner: Learner, in_bf16: bool) -> Tensors:
        if in_bf16 not in self._extractors:
            self._extractors[in_bf16] = Extractor(self._model, learner, in_bf16)
        extractor = self._extractors[in_bf16]
        keys = {name: list(_keys_of(each, extractor.digest)) for name, each in splits.items()}
        places = {key: (name, at) for name in keys for at, key in enumerate(keys[name])}

        def compute(wanted: list[bytes]) -> list[bytes]:
            parts = groupby(map(places.__getitem__, wanted), itemgetter(0))
            images = [_images(splits[name], [at for _, at in part]) for name, part in parts]
            return extractor(torch.cat(images))

        cache = self._cache if can_be_told_apart(self._model) else None
        found = find_or_compute(cache, places, compute, extractor.batch)
        width = learner.layout.features
        return {name: _table([found[key] for key in keys[name]], width) for name in keys}


def _wanting(data: ClientData, learner: Learner) -> Splits:
    """Return the splits that have a use for features. Augmented images differ in every epoch."""
    skipped = "train" if learner.recipe.augment else None
    return {name: each for name, each in _splits(data).items() if name != skipped}


def _splits(data: ClientData) -> Splits:
    names = SPLITS if data.triggered is None else (*SPLITS, "triggered")
    return {name: getattr(data, name) for name in names}


def _given(data: ClientData, learner: Learner, features: Tensors) -> ClientData:
    features = learner.to_device(features)
    splits: dict[str, Any] = {
        name: replace(each, features=features.get(name)) for name, each in _splits(data).items()
    }
    return replace(data, **splits)


def _keys_of(examples: Examples, body_digest: bytes) -> Iterator[bytes]:
    """Digest each image as the client sees it, together with all that decides its features."""
    for start in range(0, len(examples), DIGESTED_AT_A_TIME):
        rows = examples.rows[start : start + DIGESTED_AT_A_TIME]
        for image in examples.pixels(rows).cpu().numpy():
            yield hashlib.sha256(body_digest + image.tobytes()).digest()


def _images(examples: Examples, positions: list[int]) -> Tensor:
    return next(examples.select(np.array(positions)).batches(len(positions)))[0]


def _table(rows: list[bytes], width: int) -> Tensor:
    return torch.tensor(np.frombuffer(b"".join(rows), np.float32)).view(len(rows), width)


def _read(file: Path, wanted: Mapping[str, object]) -> Tensors | None:
    with suppress(DamagedFileError):
        features, metadata = load_tensors(file)
        if all(metadata.get(key) == value for key, value in wanted.items()):
            return features
    return None
