"""Asks before a command deletes anything."""

import sys


def confirm(question: str, yes: bool) -> bool:
    """Tell whether the user agrees, by `--yes` or by an answer. Say so if not."""
    if not yes:
        print(f"{question} [y/N] ", end="", flush=True)
        yes = sys.stdin.isatty() and sys.stdin.readline().strip().lower() in ("y", "yes")
    if not yes:
        print("\nNothing is deleted. With --yes, it does not ask.")
    return yes
