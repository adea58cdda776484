"""Rebuilds, on a client, the rounded models that `downlink` has coded."""

from collections.abc import Callable

import psutil
from torch import Tensor

from fedweave.core.tensors import Bundle
from fedweave.errors import RefusalError
from fedweave.federation import protocol
from fedweave.federation.codecs.base import Shapes, count_weights
from fedweave.federation.codecs.grids import Rounded
from fedweave.federation.codecs.shelf import Shelf

DIGEST_BYTES = 32
ALWAYS_FITS = 2**28  # bytes that a request may unpack to without a look at the memory


def receive(
    bundle: Bundle, shapes: Shapes, shelf: Shelf, keep: Callable[[Rounded], object]
) -> Bundle:
    """Return a request's parts with their rounded weights, each of which is handed to `keep`."""
    parts = dict(bundle)
    versions, changes = parts.pop(protocol.VERSIONS, {}), parts.pop(protocol.CODED, {})
    # A weight takes its integer, its value and the client half's copy of that.
    size = 12 * len(versions) * count_weights(shapes)
    if size > ALWAYS_FITS and size > psutil.virtual_memory().total / 2:
        raise RefusalError(f"it has no room for the {len(versions)} models that it is sent")
    for part, version in versions.items():
        model = _rebuild(digest_in(version), changes.get(part), shapes, shelf)
        keep(model)
        parts[part] = dict(sorted((parts.get(part, {}) | model.weights).items()))
    return parts


def _rebuild(digest: str, payload: Tensor | None, shapes: Shapes, shelf: Shelf) -> Rounded:
    if model := shelf.recall(digest):
        return model
    if not (base := shelf.get(digest if payload is None else digest_in(payload))):
        raise RefusalError(protocol.LOST_MODEL)
    if payload is None:
        return base
    try:
        model = base.changed_by(payload.numpy().tobytes()[DIGEST_BYTES:], shapes)
    except ValueError as error:
        raise RefusalError(f"it cannot decode the model that it is sent: {error}") from error
    if model.digest != digest:
        raise RefusalError("the model that it is sent does not match its digest")
    return shelf.remember(model)


def digest_in(tensor: Tensor) -> str:
    """Read the digest that a tensor of bytes begins with."""
    return tensor.flatten()[:DIGEST_BYTES].numpy().tobytes()[:DIGEST_BYTES].hex()
