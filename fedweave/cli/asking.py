"""Asks before a command deletes anything."""

from contextlib import suppress


def confirm(question: str, yes: bool) -> bool:
    """Tell whether the user agrees, by `--yes` or by an answer. Say so if not."""
    if not yes:
        with suppress(EOFError, OSError):  # nobody is there to answer
            yes = input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    if not yes:
        print("\nNothing is deleted. With --yes, it does not ask.")
    return yes
