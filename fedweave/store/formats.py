"""Lists the version of each kind of stored thing, and the steps that lead to it.

To change what is stored, raise the kind's version, and give each document that changes a step to
that version. A step writes in literal values, and never today's defaults. Each file records its
own version, since a resume rewrites some files of a run and not others.

A checkpoint and a newcomer's shared parts hold settings, so a step of `SETTINGS` covers them too.
They hold only some of the keys. The step of a tensor file finds the tensors under "tensors".
A device.toml lists only the keys that its owner set, so a new default there takes a step too.
"""

from pathlib import Path

from fedweave.errors import UsageError
from fedweave.store import format_1, format_2, format_3
from fedweave.store.versioning import Content, Format

RUN_VERSION = 4
SETTINGS = Format(
    "run", RUN_VERSION, {2: format_1.settings, 3: format_2.settings, 4: format_3.settings}
)
SUMMARY = Format("run", RUN_VERSION, {2: format_1.summary, 4: format_3.summary})
CHECKPOINT = Format(
    "run", RUN_VERSION, {2: format_1.checkpoint, 3: format_2.state}, {"identity.settings": SETTINGS}
)
PRIVACY = Format("run", RUN_VERSION, {2: format_1.privacy})
RUN_FILE = Format("run", RUN_VERSION, {3: format_2.state})  # any other, such as a client's state

MODEL_VERSION = 2
MODEL = Format("model", MODEL_VERSION, {2: format_1.model})
WEIGHTS = Format("model", MODEL_VERSION)  # frozen or pretrained
SHARED_PARTS = Format("model", MODEL_VERSION, holds={"shared_parts": SETTINGS})

KIT = Format("kit", 1)
DEVICE = Format("device folder", 2, {2: format_1.device})

TENSOR_FILES = {
    "checkpoint": CHECKPOINT,
    "state": RUN_FILE,
    "model": MODEL,
    "weights": WEIGHTS,
    "shared parts": SHARED_PARTS,
}
"""The formats of tensor files, by the `kind` in their metadata."""


def upgrade_tensor_file(content: Content, file: Path) -> Content:
    """Bring a tensor file's metadata and "tensors" up to date, by the format of its kind."""
    kind = str(content.get("kind") or format_1.kind_of(content))
    if kind not in TENSOR_FILES:
        raise UsageError(f"{file} is of the unknown kind {kind!r}. Upgrade fedweave to open it.")
    return TENSOR_FILES[kind].upgrade(content, file) | {"kind": kind}


def upgrade_record(record: Content) -> Content:
    """Return a line of metrics.jsonl with every key.

    The lines record no version, so whatever is applied here must leave a newer line as it is.
    """
    return format_3.with_costs(format_1.record(record))
