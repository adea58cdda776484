"""Changes several files of a run together, so that a kill leaves all of the change or none."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedweave.core.files import link_or_copy

STAGED, INCOMPLETE = Path("checkpoint", "staged"), Path("checkpoint", "staged.incomplete")


@contextmanager
def staging(run: Path, files: Iterable[Path]) -> Iterator[Path]:
    """Yield a folder with a copy of these files of the run, which then take the originals' place.

    The caller holds the run's lock, and only ever replaces a file whole.
    """
    try:
        for file in files:
            link_or_copy(file, run / INCOMPLETE / file.relative_to(run))
        yield run / INCOMPLETE
        (run / INCOMPLETE).rename(run / STAGED)
    finally:
        finish_staged(run)


def finish_staged(run: Path) -> None:
    """Put a change that is whole into place, and drop one that is not."""
    for file in sorted(filter(Path.is_file, (run / STAGED).rglob("*"))):
        file.replace(run / file.relative_to(run / STAGED))
    for folder in filter(Path.exists, (run / STAGED, run / INCOMPLETE)):
        shutil.rmtree(folder)
