import numpy as np
import pytest

from fedweave.client_app.judging import Answers, judge


def answers(*groups):
    """Each group is a count, and words among `right`, `trained` and `lacks`."""
    rows = [words.split() for count, words in groups for _ in range(count)]
    has = {word: np.array([word in row for row in rows]) for word in ("right", "trained", "lacks")}
    return Answers(has["right"], ~has["trained"], ~has["lacks"])


RIGHT, WRONG, LEARNT, UNLEARNT = "right", "", "right trained", "trained"

CASES = {
    "equal": ([(30, RIGHT)], [(30, RIGHT)], "promoted"),
    "five points down": ([(95, RIGHT), (5, WRONG)], [(100, RIGHT)], "promoted"),
    "six points down": ([(94, RIGHT), (6, WRONG)], [(100, RIGHT)], "worse"),
    "one point down, on many": ([(990, RIGHT), (10, WRONG)], [(1000, RIGHT)], "worse"),
    "one point down, by chance": (
        [(900, RIGHT), (55, WRONG), (45, RIGHT)],
        [(955, RIGHT), (45, WRONG)],
        "promoted",
    ),
    "one of three lost": ([(2, RIGHT), (1, WRONG)], [(3, RIGHT)], "worse"),
    "lucky on three, and bad on its own training images": (
        [(3, RIGHT), (14, LEARNT), (13, UNLEARNT)],
        [(3, RIGHT), (27, LEARNT)],
        "worse",
    ),
    "too few to tell": ([(2, RIGHT), (20, LEARNT)], [(2, RIGHT), (20, LEARNT)], "unjudged"),
    "no validation images, and bad": ([(20, UNLEARNT)], [(20, LEARNT)], "worse"),
    "a new class is learnt": ([(40, RIGHT)], [(20, RIGHT), (20, "lacks")], "promoted"),
    "it calls everything the new class": (
        [(20, WRONG), (25, RIGHT)],
        [(20, RIGHT), (25, "lacks")],
        "worse",
    ),
    "another split, and as good on what it has not seen": (
        [(8, RIGHT), (2, WRONG), (90, LEARNT)],
        [(90, LEARNT), (8, RIGHT), (2, WRONG)],
        "promoted",
    ),
    "another split, and overfitted": (
        [(5, RIGHT), (5, WRONG), (90, LEARNT)],
        [(90, LEARNT), (10, RIGHT)],
        "worse",
    ),
    "overfitted, after a run that trained on everything": (
        [(5, RIGHT), (5, WRONG), (90, LEARNT)],
        [(100, LEARNT)],
        "worse",
    ),
}


@pytest.mark.parametrize(("new", "old", "verdict"), CASES.values(), ids=CASES)
def test_the_verdict(new, old, verdict):
    assert judge(answers(*new), answers(*old))[0] == verdict
