"""Keeps a run's encoding in its folder, so that workers, resumes and later runs have the same."""

import json

from fedweave.core.files import checksum_of_json, write_text
from fedweave.datasets.encoding.encoding import Encoding
from fedweave.errors import UsageError
from fedweave.store.formats import RUN_FILE
from fedweave.store.run_folder import RunFolder


def read_encoding(folder: RunFolder) -> Encoding | None:
    """Return the run's encoding, unless it needs none or has not yet agreed on it."""
    if not (file := folder.encoding).exists():
        return None
    try:
        content = RUN_FILE.upgrade(dict(json.loads(file.read_bytes())), file)
        if content["crc32"] != checksum_of_json(content["encoding"]):
            raise ValueError("not as it was written")
        return Encoding.model_validate(content["encoding"], strict=False)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file} is damaged. Put back a copy.") from error


def write_encoding(folder: RunFolder, encoding: Encoding) -> None:
    values = encoding.model_dump(mode="json")
    content = RUN_FILE.stamp({"encoding": values, "crc32": checksum_of_json(values)})
    write_text(folder.encoding, json.dumps(content, indent=1) + "\n")
