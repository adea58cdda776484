"""Finds the head and the side heads of a network that others wrote."""

import re
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor, nn

from fedweave.core.settings.inputs import ModelSettings
from fedweave.errors import UsageError
from fedweave.models.architectures import Dimensions
from fedweave.models.named import described
from fedweave.models.tracing import Trace, keeping_random_streams, trace

NAMED_AS_SIDE_HEAD = re.compile(r"aux|side", re.IGNORECASE)
HOW_TO_FIT = {
    "image": "Set dataset.size and dataset.channels to what it expects.",
    "table": "Give it a parameter in_features, since a category takes several inputs.",
    "signal": "Give it a parameter in_channels or input_shape.",
}


@dataclass(frozen=True)
class Heads:
    main: str
    sides: tuple[str, ...] = ()
    is_wrapped: bool = False  # the scores come in a tuple, a dict or the like
    needs_two_images: bool = False
    why_untrainable: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.main, *self.sides


def find_head(
    module: nn.Module, sample: Tensor, dims: Dimensions, settings: ModelSettings
) -> Heads:
    """The layer that `module`, which is in evaluation mode, predicts with."""
    name, classes = settings.name, dims.outputs
    try:
        seen = trace(module, sample)
    except Exception as error:  # it is not our code
        raise UsageError(
            f"model={name} cannot take {dims.inputs.describe_encoded()}, in batches of shape "
            f"{tuple(sample.shape)}: {described(error)}. {HOW_TO_FIT[dims.inputs.kind]}"
        ) from error
    if not seen.calls:
        raise UsageError(f"model={name} needs a body, and then an nn.Linear as its head.")
    candidates = [settings.head] if settings.head in seen.returned else _likely_heads(seen, classes)
    if not candidates:
        raise UsageError(_not_returned(name, seen.calls[-1].layer))
    head, *others = candidates
    if others:
        raise UsageError(
            f"model={name} returns the scores of {' and '.join(candidates)}. "
            f"Name the one that predicts, as in model.head={head}."
        )
    if settings.head not in (None, head):
        raise UsageError(
            f"model.head={settings.head} is not the last nn.Linear of {name}. That is {head}."
        )
    if seen.times_run(head) > 1:
        raise UsageError(f"The head {head} of model={name} should run only once.")
    return Heads(head, is_wrapped=seen.is_wrapped)


@keeping_random_streams()
def heads_in_training(twin: nn.Module, sample: Tensor, found: Heads, name: str) -> Heads:
    """What training mode and a single image add to `found`. It spoils `twin`, a copy."""
    head = found.main
    twin.train()
    seen = _try_trace(twin, sample)
    if not seen or not seen.times_run(head):  # the trial before a run says what is wrong, if any
        return found
    if head not in seen.returned or seen.times_run(head) > 1:
        return Heads(head, (), found.is_wrapped, False, f"In training, {_not_returned(name, head)}")
    main = seen.returned[head]
    sides = tuple(
        layer
        for layer, call in seen.returned.items()
        if layer != head
        and call.scores.shape == main.scores.shape
        and call.scores is not main.features
    )
    is_wrapped = found.is_wrapped or seen.is_wrapped
    return Heads(head, sides, is_wrapped, not _takes_one_image(twin, sample[:1], (head, *sides)))


def _likely_heads(seen: Trace, classes: int) -> list[str]:
    if not seen.is_wrapped:
        return list(seen.returned)
    # An embedding may be returned too, but has another width than the scores.
    widths = [call.scores.shape[-1] for call in seen.calls]
    width = classes if classes in widths else widths[-1]
    alike = [layer for layer, call in seen.returned.items() if call.scores.shape[-1] == width]
    return [layer for layer in alike if not NAMED_AS_SIDE_HEAD.search(layer)]


def _takes_one_image(twin: nn.Module, image: Tensor, heads: tuple[str, ...]) -> bool:
    for layer in twin.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()  # as in a step on so few
    training = _try_trace(twin, image)
    twin.eval()
    scoring = _try_trace(twin, image)
    if not (training and scoring):
        return False
    return set(heads) <= training.returned.keys() and heads[0] in scoring.returned


def _try_trace(module: nn.Module, images: Tensor) -> Trace | None:
    with suppress(Exception):  # it is not our code
        return trace(module, images)
    return None


def _not_returned(name: str, head: str) -> str:
    return (
        f"model={name} should return the output of its head {head} as it is, with a row for "
        "each example. Remove what follows the head, such as a softmax or a squeeze."
    )
