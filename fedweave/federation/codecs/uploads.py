"""Sends the models in an upload as coded changes to those that the client received.

The server adds a change to the model that it meant to send, and not to the rounded one that
arrived. So an update that is smaller than the downlink's steps is not lost.
"""

from typing import NamedTuple

from flwr.app import ConfigRecord, Message
from numpy.random import Generator

from fedweave.core.settings.run import TRANSFERS
from fedweave.core.tensors import Bundle, Parts, Tensors, omit
from fedweave.federation import protocol
from fedweave.federation.codecs.base import Codec, Shapes, weights_in
from fedweave.federation.codecs.checked import CheckedCodec
from fedweave.federation.codecs.rounding import Float16, RandomRounding
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.refusals import short_text
from fedweave.federation.requests import RunOptions

MEMORY = "codec memory of "  # before an upload's part, in a client's state
NO_BASE = ""
SAMPLE = 256  # numbers of each tensor, by which a base is chosen

# Factors on the coarseness, where rounding errors do not average out over the clients.
ALONE = 1 / 4  # an upload that the strategy sees by itself
NO_MODEL = 1 / 16  # such as a control variate, whose errors add up over the rounds


class Packed(NamedTuple):
    """Holds an upload as it travels."""

    records: Bundle  # each part's plain tensors, and its payload under `payload_name`
    bases: dict[str, str]  # for each coded part, the received part that it is a change to


def payload_name(part: str) -> str:
    return f"{protocol.CODED} {part}"


class Uplink:
    """Packs uploads on a client, and unpacks them on the server."""

    def __init__(self, options: RunOptions, shapes: Shapes, is_summed: bool) -> None:
        self._options, self._shapes, self._is_summed = options, shapes, is_summed

    def pack(
        self, upload: Bundle, received: Bundle, memory: Bundle, random: Generator
    ) -> tuple[Packed, Bundle]:
        """Return the upload as it travels, and the codec's new memory."""
        packed, memory = Packed({}, {}), dict(memory)
        for part, tensors in sorted(upload.items()):
            is_exact = part in self._options.exact_parts
            weights = {} if is_exact else weights_in(tensors, self._shapes)
            base, change = _change_from_nearest(weights, part, received, self._shapes)
            if change and (codec := self._codec(part, base)):
                key, tensors = MEMORY + part, omit(tensors, change)
                payload, memory[key] = codec.encode(change, dict(memory.get(key, {})), random)
                packed.records[payload_name(part)], packed.bases[part] = payload, base
            packed.records[part] = protocol.narrow(tensors, self._options.transfer)
        return packed, {part: tensors for part, tensors in memory.items() if tensors}

    def read(self, reply: Message, schema: Bundle, sent: Parts) -> Bundle:
        """Return a reply's upload, which is finite and matches `schema`."""
        with protocol.decoding():
            packed = Packed(protocol.read_bundle(reply), read_bases(reply))
        return protocol.checked(self.unpack(packed, schema, sent), schema)

    def unpack(self, packed: Packed, schema: Bundle, sent: Parts) -> Bundle:
        records = dict(packed.records)
        payloads = {part: records.pop(payload_name(part), {}) for part in packed.bases}
        upload = {p: protocol.widen(each, self._options.transfer) for p, each in records.items()}
        for part, base in packed.bases.items():
            plain, start = upload.get(part, {}), sent.get(base, {})
            likes = omit(schema.get(part, {}), plain)
            codec = None if part in self._options.exact_parts else self._codec(part, base)
            may_code = self._shapes if base == NO_BASE else weights_in(start, self._shapes)
            if not (codec and likes and likes.keys() <= may_code.keys()):
                raise BadReplyError(f"its {short_text(part)} is coded in a way that cannot be")
            change = _decoded(codec, payloads[part], likes)
            restored = {name: change.pop(name) + start[name] for name in likes} if base else change
            upload[part] = dict(sorted((plain | restored).items()))
        return upload

    def restore_rounding(self, sums: Bundle, sent: Parts, weight: float) -> None:
        """Move a sum of changes from the model that arrived to the one that was meant."""
        if "model" not in self._options.exact_parts:
            exact = weights_in(sent.get("model", {}), self._shapes)
            rounded = protocol.as_received({"model": exact}, self._options.transfer)["model"]
            for name in exact.keys() & sums.get("model", {}).keys():
                sums["model"][name].add_(exact[name] - rounded[name], alpha=weight)

    def _codec(self, part: str, base: str) -> Codec | None:
        transfer, coarseness = self._options.transfer, self._options.coarseness
        is_model = base != NO_BASE and part in ("model", base)
        if transfer == "float16":
            return Float16() if is_model else None
        if not is_model:
            return RandomRounding(coarseness=coarseness * NO_MODEL)
        if transfer not in TRANSFERS:
            return CheckedCodec(path=transfer, coarseness=coarseness)
        return RandomRounding(coarseness=coarseness * (1 if self._is_summed else ALONE))


def read_bases(reply: Message) -> dict[str, str]:
    bases = reply.content.get(protocol.BASES)
    return {p: str(base) for p, base in bases.items()} if isinstance(bases, ConfigRecord) else {}


def _change_from_nearest(
    weights: Tensors, part: str, received: Bundle, shapes: Shapes
) -> tuple[str, Tensors]:
    """Name the received part that is nearest to `weights`, and return their change from it.

    Weights that are nearer to zero are a change already. Those that no part has are left out.
    """
    samples = {name: each.flatten()[:SAMPLE] for name, each in weights.items()}

    def distance(start: Tensors) -> float:
        gaps = (s - start[n].flatten()[:SAMPLE] if n in start else s for n, s in samples.items())
        return sum(float(gap.square().sum()) for gap in gaps)

    found = {name: weights_in(received[name], shapes) for name in sorted(received) if weights}
    if not (starts := {name: each for name, each in found.items() if each.keys() & weights.keys()}):
        return NO_BASE, {}
    distances = {name: distance(start) for name, start in starts.items()}
    base = min(starts, key=lambda name: (distances[name], name != part))
    start, names = starts[base], [name for name in weights if name in starts[base]]
    if distance({}) < distances[base]:
        return NO_BASE, {name: weights[name] for name in names}
    return base, {name: weights[name].detach() - start[name] for name in names}


def _decoded(codec: Codec, payload: Tensors, likes: Tensors) -> Tensors:
    try:
        change = dict(codec.decode(payload, likes))
    except BadReplyError:
        raise
    except Exception as error:  # a bad payload may fail in any way
        reason = short_text(f"{type(error).__name__}: {error}")
        raise BadReplyError(f"its payload cannot be decoded ({reason})") from error
    protocol.check_schema({"change": change}, {"change": likes})
    return change
