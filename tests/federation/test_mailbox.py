"""Replies that arrive in parts, and the count of the bytes on the way."""

import pytest

from fedweave.federation.transports.mailbox import SuperLinkMailbox
from tests.support.fleet import PLAIN, Fleet, deploy, trains, write_weights
from tests.support.runs import metrics
from tests.support.sites import write_sites


class Store:
    """Stands for a SuperLink. The reply to a request has the id `re-` and the request's."""

    def __init__(self):
        self.new, self.whole, self.deleted = set(), set(), set()

    def announced(self, requests):
        found = self.new & set(requests)
        self.new -= found
        return {request: ["part", f"re-{request}"] for request in found}

    def take(self, parts):
        if parts[-1] in self.deleted:
            raise LookupError
        return parts[-1] if parts[-1] in self.whole else None

    def delete(self, message):
        self.deleted.add(message)


@pytest.fixture
def store():
    return Store()


def test_a_reply_that_is_still_arriving_holds_up_no_other(store):
    mailbox = SuperLinkMailbox(store)
    store.new, store.whole = {"slow", "fast", "lost"}, {"re-fast"}
    assert dict(mailbox.pull(["slow", "fast", "lost"])) == {"fast": "re-fast"}
    store.whole.add("re-slow")
    store.delete("re-lost")
    assert dict(mailbox.pull(["slow", "lost"])) == {"slow": "re-slow", "lost": None}


def test_the_reply_to_a_withdrawn_request_is_deleted_whenever_it_is_announced(store):
    mailbox = SuperLinkMailbox(store)
    store.new = {"uploading"}
    assert not list(mailbox.pull(["uploading", "training"]))
    mailbox.withdraw("uploading")
    mailbox.withdraw("training")
    assert store.deleted == {"uploading", "re-uploading", "training"}
    store.new, store.whole = {"training"}, {"re-training"}
    assert not list(mailbox.pull([]))
    assert "re-training" in store.deleted


def test_the_wire_counts_the_starting_weights_and_a_request_that_got_no_reply():
    sites = write_sites("sites")
    fleet = Fleet(sites, lambda _, client, message: client == 1 and trains(message, 2))
    words = "strategy=fedavg", "model.tune=head", "train.epochs=1", "eval.every=3", "deadline=0.05"
    first, second, _ = metrics(deploy(fleet, PLAIN, *words, write_weights("weights.pt")))
    body = 4 * (6 * 25 + 16 * 6 * 25 + 120 * 84)  # bytes of three of the frozen layers
    assert first["wire_down"] > first["bytes_down"] + 3 * body
    assert second["failed"] == 1
    assert second["bytes_down"] < second["wire_down"] < second["bytes_down"] + 20_000
    assert second["bytes_up"] < second["wire_up"] < second["bytes_up"] + 10_000
