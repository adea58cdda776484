"""The first file in the folder of a multirun or a study, which says what settings it is for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedweave.errors import UsageError
from fedweave.experiments.folder import check_own, holding
from fedweave.files import write_text
from fedweave.storage import FORMAT, check_format


@dataclass(frozen=True)
class Marker:
    out: Path
    kind: str
    name: str
    settings: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.out / f"{self.kind}.json"

    def check(self) -> None:
        """Refuse a folder with anything in it but work under the same settings."""
        check_own(self.out, self.path.name)
        if not self.path.exists() or not self.path.stat().st_size:  # fedweave 0.1 wrote in place
            return
        try:
            found = dict(json.loads(self.path.read_bytes()))
            check_format(found.get("format"), self.path)
            settings = dict(found["settings"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{self.path} is damaged. Choose another folder.") from error
        if settings | {"out": None} != self.settings | {"out": None}:  # it may have been moved
            raise UsageError(
                f"out={self.out} already holds a {self.kind} with other settings. "
                "Choose another folder."
            )

    @contextmanager
    def claiming(self) -> Iterator[None]:
        content = {"format": FORMAT, self.kind: self.name, "settings": self.settings}
        with holding(self.out, self.kind):
            self.check()  # now that nobody else can write
            write_text(self.path, json.dumps(content, indent=2) + "\n")
            yield
