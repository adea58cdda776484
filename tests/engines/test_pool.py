"""How much the local pool asks of its workers at a time, and when a worker ends."""

import time
from concurrent.futures import Future
from contextlib import closing

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedweave.core.flower_internals import assume_identity
from fedweave.engines.pool import WorkerPool
from fedweave.engines.process_pool import ProcessPool
from fedweave.federation.mask_messages import MASKS


@pytest.mark.parametrize(
    ("seconds", "deadline", "record", "room"),
    [(1e6, None, "a", 9), (0, None, "a", 1), (1e6, 600, "a", 1), (1e6, None, MASKS, 1)],
)
def test_only_quick_requests_without_a_deadline_or_masks_are_sent_ahead(
    monkeypatch, seconds, deadline, record, room
):
    monkeypatch.setattr("fedweave.engines.pool.AHEAD_SECONDS", seconds)
    assume_identity(1)
    request = Message(RecordDict({record: ConfigRecord()}), 100, "train")
    with closing(WorkerPool(1, [])) as pool:
        pool.begin(deadline)
        assert pool.room(unread=0) == 1
        pool.submit(request, Context(1, 100, {}, RecordDict(), {})).result()
        assert pool.room(unread=1) == room
        assert pool.room(unread=room + 1) == 0


def test_a_worker_ends_in_the_middle_of_a_call_once_its_input_closes():
    with closing(ProcessPool(1, [])) as pool:
        (worker,), result = pool.workers, Future()
        worker.start(result.set_result, time.sleep, 600)
        worker._stdin.close()  # as when its parent is killed
        assert result.result(timeout=60) is None
