"""Runs `engine=local`: the ServerApp in this process, and the ClientApp in a pool of workers."""

import queue
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import count, islice

from flwr.app import Context, Message, RecordDict
from flwr.supercore.run import Run

from fedweave.core.flower_internals import assign_id, assume_identity
from fedweave.core.settings.run import Settings
from fedweave.engines.pool import InProcess, WorkerPool
from fedweave.engines.resources import count_streams, count_workers, visible_gpus
from fedweave.errors import UsageError
from fedweave.federation.shared_nodes import FIRST_NODE_ID
from fedweave.federation.transports.simulated import StreamingGrid
from fedweave.server_app.app import serve
from fedweave.server_app.console import show_warnings
from fedweave.server_app.plan import Plan


class LocalGrid(StreamingGrid):
    """Implements Flower's Grid over a pool, with a node for each client."""

    def __init__(self, pool: WorkerPool | InProcess, clients: int) -> None:
        self._pool, self._clients = pool, clients
        self._run = Run.create_empty(run_id=secrets.randbits(63))
        self._pending: dict[str, Future[Message]] = {}
        self._message_ids = count()
        assume_identity(self._run.run_id)

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self._clients)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            node = message.metadata.dst_node_id
            place = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self._clients}
            context = Context(self._run.run_id, node, {**place}, RecordDict(), {})
            ids.append(assign_id(message, str(next(self._message_ids))))
            self._pending[ids[-1]] = self._pool.submit(message, context)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ready = [key for key in message_ids if key in self._pending and self._pending[key].done()]
        return [self._pending.pop(key).result() for key in ready]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        self._pool.begin(timeout)
        requests, unread, ready = iter(messages), 0, None
        arrived: queue.SimpleQueue[str] = queue.SimpleQueue()

        def note(key: str, _: Future[Message]) -> None:
            arrived.put(key)

        while True:
            # A worker gets its next request before its reply is read, and so works meanwhile.
            for key in self.push_messages(islice(requests, self._pool.room(unread))):
                self._pending[key].add_done_callback(partial(note, key))
                unread += 1
            if ready:
                yield from self.pull_messages([ready])
                ready, unread = None, unread - 1
            elif unread:
                ready = arrived.get()
            else:
                return


def check_local(settings: Settings) -> None:
    if settings.real_deadline and settings.engine.workers == 0:
        raise UsageError("deadline needs worker processes to stop. Raise engine.workers above 0.")
    count_workers(settings, len(visible_gpus(settings)))


def run_locally(plan: Plan) -> None:
    show_warnings()
    settings = plan.settings
    gpus = visible_gpus(settings)
    workers = count_workers(settings, len(gpus))
    streams = count_streams(settings, workers, len(gpus))
    with closing(WorkerPool(workers, gpus, streams) if workers else InProcess()) as pool:
        serve(LocalGrid(pool, settings.clients), plan.folder, plan)
