"""A user's text file, in whatever encoding it was saved."""

import math
import re
from pathlib import Path

from fedweave.datasets.notes import note, warn
from fedweave.errors import UsageError

# A few labels are too little to tell one code page from another, and a wrong guess would rename
# classes. So Latin-1 stands for them all, and is read as Windows-1252, as browsers read it.
CANDIDATES = [
    "utf_8",
    "latin_1",
    *(f"utf_{n}{end}" for n in (16, 32) for end in ("", "_le", "_be")),
]
WORD_BEYOND_ASCII = re.compile(r"[a-zA-Z]{0,20}[^\0-\x7f][^\s,;|/\"]{0,20}")


def read_text(path: Path, encoding: str | None = None) -> str:
    """`encoding` is the value of `dataset.encoding`. The notes name any that is not UTF-8."""
    content = path.read_bytes()
    used = encoding or _detect(content)
    try:
        text = content.decode(used, "strict" if encoding else "backslashreplace")
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {used} text: {error}. Correct dataset.encoding, or leave it out."
        ) from error
    if not encoding and used == "cp1252" and (word := WORD_BEYOND_ASCII.search(text)):
        warn(
            f"{path.name} is not UTF-8, and is read as cp1252 (Windows-1252), which gives "
            f"{word[0]!r}. Set dataset.encoding=cp1252 if that is right, or else name its "
            "encoding, such as cp1250, cp1251, gbk or shift_jis."
        )
    elif used != "utf-8":
        note(f"{path.name} is read as {used}.")
    return text.removeprefix("\ufeff")


def _detect(content: bytes) -> str:
    from charset_normalizer import from_bytes

    # The library's own ranking is made for prose, where ours is a list of file names.
    possible = from_bytes(content, cp_isolation=CANDIDATES, threshold=math.inf)
    best = max(possible, key=lambda match: _share_of_ascii(str(match)))
    return best.encoding.replace("latin_1", "cp1252").replace("_", "-")


def _share_of_ascii(text: str) -> float:
    return (len(text.encode("ascii", "ignore")) - text.count("\0")) / max(len(text), 1)
