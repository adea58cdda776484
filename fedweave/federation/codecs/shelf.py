"""Keeps the rounded models that later changes build on, by their digests."""

from collections.abc import Collection

from fedweave.federation.codecs.grids import NOTHING, Rounded

IN_MEMORY = 4  # two models and their bases


class Shelf:
    """Holds only the latest few models, in memory. `FolderShelf` holds them for good."""

    is_lasting = False

    def __init__(self) -> None:
        self._recent: dict[str, Rounded] = {}

    def recall(self, digest: str) -> Rounded | None:
        """Return a model if it is in memory."""
        return NOTHING if digest == NOTHING.digest else self._recent.get(digest)

    def remember(self, model: Rounded) -> Rounded:
        self._recent.pop(model.digest, None)
        self._recent = dict([*self._recent.items(), (model.digest, model)][-IN_MEMORY:])
        return model

    def get(self, digest: str) -> Rounded | None:
        return self.recall(digest)

    def add(self, model: Rounded) -> None:
        self.remember(model)

    def keep_only(self, digests: Collection[str]) -> None:
        """Delete the other models that it holds for good."""

    def make_durable(self, digests: Collection[str]) -> None:
        """See that these models outlast a power cut."""
