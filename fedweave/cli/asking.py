"""Asks before a command deletes anything."""


def confirm(question: str, yes: bool, unattended: bool = False) -> bool:
    """Tell whether the user agrees, by `--yes` or by an answer. Say so if not.

    `unattended` is the answer where nobody is there to give one.
    """
    try:
        yes = yes or input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except (EOFError, OSError):
        print()
        yes = unattended
    if not yes:
        print("Nothing is deleted. With --yes, it does not ask.")
    return yes
