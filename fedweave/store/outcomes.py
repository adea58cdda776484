"""Stores on the server what each device did with a run's model, in the run's `outcomes.json`."""

from typing import ClassVar

from pydantic import Field

from fedweave.store.documents import Document
from fedweave.store.formats import RUN_FILE

OUTCOMES_FILE = "outcomes.json"

OUTCOMES = {
    "promoted": "put the new model into service",
    "worse": "kept {its} model, since the new one is clearly worse",
    "unjudged": "kept {its} model, since the two could not be compared",
    "private": "decided without telling what, since the run is private",
    "missed": "missed the run's end, which `fedweave resume` sends again",
}


def describe_outcome(outcome: str, who: str, count: int) -> str:
    """Say what `count` devices did, which `who` lists."""
    noun, its = ("device", "its") if count == 1 else ("devices", "their")
    return f"{noun} {who} {OUTCOMES[outcome].format(its=its)}"


class Outcomes(Document):
    format: ClassVar = RUN_FILE

    round: int = 0  # the run's last
    time: str = ""
    devices: dict[str, str] = Field(default_factory=dict)  # a key of `OUTCOMES`, by number
