"""Reads the hours in which a site lets its device work, such as "22:00-06:00, 12:00-13:00"."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

DAY_MINUTES = 24 * 60
WINDOW = re.compile(r"([0-9]{1,2}):([0-5][0-9]) *[-–] *([0-9]{1,2}):([0-5][0-9])")


@dataclass(frozen=True)
class Hours:
    minutes: frozenset[int]  # of the day, by the local clock

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read windows between commas. One that ends before it begins goes over midnight."""
        minutes: set[int] = set()
        for window in map(str.strip, text.split(",")):
            if not (found := WINDOW.fullmatch(window)):
                raise ValueError(
                    'should be a window such as "22:00-06:00", or several between commas'
                )
            begin, end = (60 * int(found[at]) + int(found[at + 1]) for at in (1, 3))
            if begin >= DAY_MINUTES or end > DAY_MINUTES:
                raise ValueError(f"should lie between 00:00 and 24:00, and {window} does not")
            if begin == end:
                raise ValueError(f"has the empty window {window}. For all day, leave hours out")
            length = (end - begin) % DAY_MINUTES or DAY_MINUTES
            minutes |= {(begin + each) % DAY_MINUTES for each in range(length)}
        return cls(frozenset(minutes))

    def include(self, moment: datetime) -> bool:
        local = moment.astimezone()
        return 60 * local.hour + local.minute in self.minutes

    def next_opening(self, moment: datetime) -> datetime:
        """Return the first minute that is included, from this one on, in local time."""
        moment = moment.astimezone().replace(second=0, microsecond=0)
        while not self.include(moment):  # by real minutes, since the clocks may change tonight
            moment += timedelta(minutes=1)
        return moment.astimezone()
