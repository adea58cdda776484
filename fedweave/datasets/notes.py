"""What the reading of a data set guessed or left out. Any source or decoder may add to it.

The notes are kept with the data set, also in the cache, and are shown before training.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Note(NamedTuple):
    text: str  # whole sentences
    is_warning: bool


_notes: ContextVar[list[Note]] = ContextVar("notes")


def note(text: str) -> None:
    """Say what was chosen for the user, or left out for a plain reason."""
    _add(Note(text, is_warning=False))


def warn(text: str) -> None:
    """Say what may well make the result wrong, and which key changes it."""
    _add(Note(text, is_warning=True))


def repeat(notes: Iterable[Note]) -> None:
    for each in notes:
        _add(each)


@contextmanager
def collecting_notes() -> Iterator[list[Note]]:
    notes: list[Note] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def _add(new: Note) -> None:
    if new not in (notes := _notes.get([])):
        notes.append(new)
