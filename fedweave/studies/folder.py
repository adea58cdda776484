"""A study's output folder, which holds one study with one set of settings."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedweave.conf.default_out import claiming_out
from fedweave.errors import UsageError
from fedweave.experiments.folder import check_own, holding
from fedweave.files import write_text
from fedweave.storage import FORMAT, check_format
from fedweave.studies.settings import StudySettings

MARKER = "study.json"


def check_free(out: Path, carrying_on: dict[str, Any] | None = None) -> None:
    """Refuse a folder with anything in it, unless it is a study with the settings `carrying_on`."""
    check_own(out, MARKER)
    marker = out / MARKER
    try:
        found = dict(json.loads(marker.read_bytes()))
    except FileNotFoundError:
        return
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{marker} is damaged. Choose another folder.") from error
    check_format(found.get("format"), marker)
    if carrying_on is None or found.get("settings") != carrying_on:
        other = " with other settings" if carrying_on else ""
        raise UsageError(f"out={out} already holds a study{other}. Choose another folder.")


@contextmanager
def claiming(out: Path, study: str, settings: dict[str, Any], resumable: bool) -> Iterator[None]:
    content = json.dumps({"format": FORMAT, "study": study, "settings": settings}, indent=2)
    with holding(out, "study"):
        check_free(out, settings if resumable else None)  # again, now that nobody else can write
        write_text(out / MARKER, content + "\n")
        yield


@contextmanager
def claiming_new(study: StudySettings) -> Iterator[Path]:
    with claiming_out(study.out, study.name) as out:
        check_free(out)
        with claiming(out, study.name, study.as_dict(), resumable=False):
            yield out
