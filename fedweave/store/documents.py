"""Reads and writes small JSON files whose content is checked."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar, Self

from fedweave.core.files import write_text
from fedweave.core.settings.values import Section
from fedweave.errors import DamagedFileError
from fedweave.store.versioning import Format


class Document(Section):
    """A small JSON file, which reads as its defaults while there is none."""

    format: ClassVar[Format]

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            content = json.loads(file.read_bytes()) if file.exists() else cls.format.stamp({})
            return cls.model_validate(cls.format.upgrade(dict(content), file))
        except (ValueError, TypeError) as error:
            raise DamagedFileError(f"{file} is damaged. Put back a copy, or delete it.") from error

    def write(self, file: Path) -> None:
        write_text(file, json.dumps(self.format.stamp(self.model_dump()), indent=1) + "\n")


def now() -> str:
    """Return the time, finely enough to order two runs' ends."""
    return datetime.now(UTC).isoformat(timespec="microseconds")
