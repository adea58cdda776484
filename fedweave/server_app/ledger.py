"""Stores the noised releases that a run has made, in `checkpoint/privacy.json`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedweave.core.files import checksum_of_json, write_text
from fedweave.errors import UsageError
from fedweave.store.formats import PRIVACY
from fedweave.training.mechanisms import Release

Times = NDArray[np.int64]
"""Counts a release for each client, or has one count for all."""


@dataclass
class Ledger:
    spent: dict[Release, Times] = field(default_factory=dict)
    exchanges: int = 0  # that have been charged
    is_draw_biased: bool = False  # the next cohort replaces one that failed
    # The noise of each question on scales. They are in `spent` too.
    encoding: list[float] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> Self:
        if not file.exists():
            return cls()
        try:
            content = PRIVACY.upgrade(dict(json.loads(file.read_bytes())), file)
            if content["checksum"] != checksum_of_json(account := content["account"]):
                raise ValueError("its content does not match its checksum")
            ledger = cls({}, account["exchanges"], account["is_draw_biased"])
            ledger.encoding = account.get("encoding", [])
            for *release, times in account["spent"]:
                ledger.add(Release(*release), np.array(times))
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{file} is damaged, so the privacy spent is lost.") from error
        return ledger

    def add(self, release: Release, times: Times) -> None:
        self.spent[release] = self.spent.get(release, 0) + times

    def write(self, file: Path) -> None:
        account = {
            "spent": [[*release, times.tolist()] for release, times in self.spent.items()],
            "exchanges": self.exchanges,
            "is_draw_biased": self.is_draw_biased,
            **({"encoding": self.encoding} if self.encoding else {}),
        }
        content = PRIVACY.stamp({"account": account, "checksum": checksum_of_json(account)})
        write_text(file, json.dumps(content) + "\n")
