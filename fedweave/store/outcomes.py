"""Stores on the server what each device did with a run's model, in the run's `outcomes.json`."""

from typing import ClassVar

from pydantic import Field

from fedweave.store.documents import Document
from fedweave.store.formats import RUN_FILE

OUTCOMES_FILE = "outcomes.json"

OUTCOMES = {
    "promoted": "put the new model into service",
    "worse": "kept its model, since the new one is clearly worse",
    "unjudged": "kept its model, since it could not compare the two",
    "private": "decided, and does not tell what, since the run is private",
    "missed": "missed the run's end, which `fedweave resume` sends again",
}


class Outcomes(Document):
    format: ClassVar = RUN_FILE

    round: int = 0  # the run's last
    time: str = ""
    devices: dict[str, str] = Field(default_factory=dict)  # a key of `OUTCOMES`, by number
