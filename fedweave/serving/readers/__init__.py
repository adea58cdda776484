"""Turns what a user hands to a model into its network's inputs: images, rows or windows."""

from fedweave.models.saved import ModelData
from fedweave.serving.readers.base import Reader
from fedweave.serving.readers.images import ImageReader
from fedweave.serving.readers.signals import SignalReader
from fedweave.serving.readers.tables import TableReader

READERS: dict[str, type[Reader]] = {
    "image": ImageReader,
    "table": TableReader,
    "signal": SignalReader,
}


def reader_for(model: ModelData, framing: str | None) -> Reader:
    return READERS[model.inputs.kind](model, framing)
