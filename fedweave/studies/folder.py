"""A study's output folder, which holds one study with one set of settings."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedweave.conf.compose import unused_run_folder
from fedweave.errors import UsageError
from fedweave.files import locked
from fedweave.run_folder import RunFolder
from fedweave.storage import FORMAT, check_format
from fedweave.studies.settings import StudySettings

MARKER = "study.json"


def check_free(out: Path, carrying_on: dict[str, Any] | None = None) -> None:
    """Refuse a folder with anything in it, unless it is a study with the settings `carrying_on`."""
    marker = out / MARKER
    try:
        found = dict(json.loads(marker.read_bytes()))
    except (OSError, ValueError, TypeError):
        RunFolder(out).check_unused()
        return
    check_format(found.get("format"), marker)
    if carrying_on is None or found.get("settings") != carrying_on:
        other = " with other settings" if carrying_on else ""
        raise UsageError(f"out={out} already holds a study{other}. Choose another folder.")


@contextmanager
def claiming(out: Path, study: str, settings: dict[str, Any], resumable: bool) -> Iterator[None]:
    RunFolder(out).make()
    content = json.dumps({"format": FORMAT, "study": study, "settings": settings}, indent=2)
    try:
        # Exclusive, so that of two studies given the same folder only one gets it.
        with (out / MARKER).open("x", encoding="utf-8") as file:
            file.write(content + "\n")
    except FileExistsError:
        check_free(out, settings if resumable else None)
    except OSError as error:
        raise UsageError(f"out={out} cannot be written: {error.strerror}.") from error
    with locked(out / ".lock", UsageError(f"{out} is in use by a study that is still going.")):
        yield


@contextmanager
def claiming_new(study: StudySettings) -> Iterator[Path]:
    out = RunFolder(study.out or unused_run_folder(study.name)).path
    check_free(out)
    with claiming(out, study.name, study.as_dict(), resumable=False):
        yield out
