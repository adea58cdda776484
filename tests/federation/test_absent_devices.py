"""Runs on a fleet whose devices come and go."""

import pytest

from fedweave.errors import RunError
from tests.support.fleet import PLAIN, Fleet, deploy, kinds, trains
from tests.support.runs import metrics
from tests.support.sites import write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

QUICK = ("strategy=fedavg", "train.epochs=1", "train.augment=false")


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), [("zero", "one")] * 6)


def leaving(count):
    """The first devices that are asked to train go offline, and do not answer."""

    def before(fleet, client, message):
        if leaves := "train" in kinds(message) and len(fleet.online) > len(fleet.configs) - count:
            fleet.online.discard(client)
        return leaves

    return before


def trainers(fleet, server_round):
    return {client for client, message in fleet.asked if trains(message, server_round)}


@pytest.mark.parametrize(
    ("words", "gone", "drawn"),
    [((PLAIN, "participation=0.1"), 2, 1), (("participation=0.5",), 3, 3)],
    ids=["plain", "masked"],
)
def test_devices_that_are_online_stand_in_for_those_that_are_not(six, words, gone, drawn):
    fleet = Fleet(six, leaving(gone))
    records = metrics(deploy(fleet, *QUICK, *words, "quorum=1", "deadline=0.3"))
    assert len(fleet.online) == 6 - gone
    assert [(each["sampled"], each["failed"]) for each in records] == [(drawn, 0)] * 3
    assert trainers(fleet, 2) | trainers(fleet, 3) <= fleet.online
    assert len(records[-1]["unscored"]) == gone
    assert records[-1]["accuracy"] is not None


def test_the_quorum_is_a_share_of_the_round_that_was_asked_for(six):
    with pytest.raises(RunError, match=r"4 of 6 answered, and quorum=0\.8 needs 5"):
        deploy(Fleet(six, leaving(2)), *QUICK, PLAIN, "quorum=0.8", "deadline=0.3")
