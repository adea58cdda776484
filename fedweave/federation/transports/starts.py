"""Names a run's starting weights by their content, so that a device is sent only those it lacks.

A handshake brings a `Manifest`. A device that cannot find all its tensors answers with the names
of those that it lacks, and the next handshake brings these.
"""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from fedweave.core.settings.values import Section
from fedweave.core.tensors import Tensors, as_bytes, omit
from fedweave.errors import RefusalError
from fedweave.federation import protocol
from fedweave.federation.version import KEY_PREFIX
from fedweave.models.libraries.base import Backbone
from fedweave.models.model import Model
from fedweave.models.pretrained import Pretrained, with_metadata

MANIFEST, WEIGHTS = "manifest", "pretrained"  # records beside a handshake
LACKING = f"{KEY_PREFIX}lacking"  # the record that a device answers with in place of a reply
LEFT_OUT = f"{KEY_PREFIX}left-out"  # in a request: by part, the tensors that are still the start's


def tensor_digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(as_bytes(tensor))
    return digest.hexdigest()


class Manifest(Section):
    """Holds the digest of each starting tensor, by its name."""

    body: dict[str, str]  # the same for every seed and set of classes
    rest: dict[str, str]  # the head, and any adapters
    backbone: Backbone | None

    @classmethod
    def read(cls, records: RecordDict, digest: str) -> Self | None:
        """Return the manifest beside a handshake, which must be the one that the run names."""
        if MANIFEST not in records.config_records:
            return None
        try:
            manifest = cls.model_validate(json.loads(str(records[MANIFEST].get("json"))))
        except ValueError as error:
            raise RefusalError("it cannot read the list of the starting weights") from error
        if manifest.digest != digest:
            raise RefusalError("the starting weights that it is offered are not those of the run")
        return manifest

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), sort_keys=True)

    @property
    def digest(self) -> str:
        return _digest_of_text(self.to_json())

    @property
    def body_digest(self) -> str:
        return _digest_of_text(json.dumps(self.body, sort_keys=True))


@dataclass(frozen=True)
class Start:
    """Holds a run's starting weights, under the names of the plain network."""

    body: Tensors
    rest: Tensors
    backbone: Backbone | None

    @classmethod
    def of(cls, model: Model) -> Self:
        whole, head = model.starting_weights(), f"{model.architecture.head}."
        own = model.stock_weights({}) if model.frozen else [n for n in whole if n.startswith(head)]
        return cls(omit(whole, own), {name: whole[name] for name in own}, model.backbone)

    @cached_property
    def manifest(self) -> Manifest:
        body, rest = (
            {name: tensor_digest(tensor) for name, tensor in part.items()}
            for part in (self.body, self.rest)
        )
        return Manifest(body=body, rest=rest, backbone=self.backbone)

    @property
    def metadata(self) -> dict[str, object]:
        return {"kind": "weights", "backbone": self.backbone and self.backbone.model_dump()}

    def as_pretrained(self) -> Pretrained:
        weights = with_metadata({"": self.body | self.rest}, self.metadata)
        return replace(weights, source="the run's starting weights")

    def offer(self, lacking: Collection[str] = ()) -> RecordDict:
        """Return the records for a handshake with a device that is known to lack these tensors."""
        records = RecordDict({MANIFEST: ConfigRecord({"json": self.manifest.to_json()})})
        if sent := {name: t for name, t in (self.body | self.rest).items() if name in lacking}:
            records[WEIGHTS] = protocol.to_record(sent)
        return records


def tell_lacking(names: list[str]) -> RecordDict:
    return RecordDict({LACKING: ConfigRecord({"names": names})})


def read_lacking(reply: RecordDict) -> set[str]:
    return set(protocol.read_texts(reply.config_records.get(LACKING, ConfigRecord()), "names"))


def initial_body(model: Model) -> ArrayRecord:
    """Return the tensors of a request that a device has from its starting weights, bit for bit."""
    return protocol.to_record({n: t for n, t in model.initial.items() if n.startswith("body.")})


def leave_out(request: RecordDict, body: ArrayRecord) -> RecordDict:
    """Return a request without the tensors that equal those in `body`, as in round 1."""
    lean, left_out = RecordDict(dict(request)), ConfigRecord()
    for part, record in request.array_records.items():
        if same := {n for n, array in record.items() if n in body and body[n].data == array.data}:
            lean[part] = ArrayRecord({n: array for n, array in record.items() if n not in same})
            left_out[part] = [_digest_of_arrays(record, same), *sorted(same)]
    if left_out:
        lean[LEFT_OUT] = left_out
    return lean


def put_back(request: RecordDict, model: Model) -> None:
    """Undo `leave_out`."""
    body, left_out = initial_body(model), request.config_records[LEFT_OUT]
    for part in left_out:
        digest, *names = protocol.read_texts(left_out, part)
        if not body.keys() >= set(names) or _digest_of_arrays(body, names) != digest:
            raise RefusalError("its starting weights are not those that the server has")
        sent = request.array_records.get(part, ArrayRecord())
        request[part] = ArrayRecord({**sent, **{name: body[name] for name in names}})
    del request[LEFT_OUT]


def _digest_of_arrays(record: ArrayRecord, names: Collection[str]) -> str:
    digest = hashlib.sha256()
    for name in sorted(names):
        digest.update(record[name].data)
    return digest.hexdigest()


def _digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
