"""What waiting costs a device, and what the server shows of it."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import ConfigRecord, RecordDict
from flwr.proto.fleet_pb2 import PullMessagesResponse

from fedweave.cli.main import main
from fedweave.deployment.held_polls import HeldPolls
from fedweave.deployment.kit import Kit, ServerSettings
from fedweave.deployment.meter import Meter
from fedweave.federation.transports.nodes import Call, Node
from fedweave.federation.transports.waiting import Waiting
from fedweave.store.waits import Wait, WaitReporter, describe_waits, read_waits
from tests.support.fleet import PLAIN, Fleet, deploy
from tests.support.sites import write_sites


def announcing(request):
    return PullMessagesResponse(messages_list=[{"metadata": {"message_id": request}}])


MESSAGE = announcing("first").SerializeToString()


class SuperLink:
    """Answers polls from a list, and then with nothing. A number is the status of an error."""

    def __init__(self, *answers, heartbeat=200):
        self.answers, self.heartbeat, self.calls = list(answers), heartbeat, []

    async def post(self, call, body):
        self.calls.append(call)
        if call == "send-node-heartbeat":
            return httpx.Response(self.heartbeat)
        answer = self.answers.pop(0) if self.answers else b""
        is_error = isinstance(answer, int)
        return httpx.Response(answer) if is_error else httpx.Response(200, content=answer)

    def poll(self, polls, seconds=60, has_left=False):
        answer = polls.answer(0, b"", self.post, seconds, lambda: asyncio.sleep(0, has_left))
        return (answer := asyncio.run(answer)).status_code, answer.content


def test_one_poll_of_a_device_stands_for_many_and_for_its_heartbeat():
    superlink = SuperLink(b"", b"", MESSAGE)
    assert superlink.poll(HeldPolls()) == (200, MESSAGE)
    assert superlink.calls == ["send-node-heartbeat", *3 * ["pull-messages"]]


@pytest.mark.parametrize("ending", [{"seconds": 0}, {"has_left": True}])
def test_no_message_is_taken_once_a_poll_is_over(ending):
    superlink = SuperLink(b"", MESSAGE)
    assert superlink.poll(HeldPolls(), **ending) == (200, b"")
    assert superlink.answers == [MESSAGE]


def test_a_poll_on_a_dead_connection_takes_nothing_once_its_device_has_called_again():
    polls, superlink = HeldPolls(), SuperLink(b"", MESSAGE)

    async def call_again():
        held = asyncio.create_task(
            polls.answer(0, b"", superlink.post, 60, lambda: asyncio.sleep(0, False))
        )
        await asyncio.sleep(0)
        polls.note_call(0, "push-messages")
        return await held

    assert asyncio.run(call_again()).content == b""


def test_a_message_is_told_again_until_its_device_fetches_it_and_to_no_one_else():
    polls, superlink = HeldPolls(), SuperLink(MESSAGE)
    assert superlink.poll(polls) == superlink.poll(polls) == (200, MESSAGE)
    assert SuperLink(heartbeat=401).poll(polls) == (401, b"")
    polls.note_call(0, "pull-object")
    assert superlink.poll(polls, seconds=0) == (200, b"")


def test_a_signature_that_expires_in_a_held_poll_does_not_end_the_device():
    assert SuperLink(b"", 401).poll(HeldPolls()) == (200, b"")
    assert SuperLink(401).poll(HeldPolls()) == (401, b"")


@pytest.fixture
def kit():
    return Kit.create(Path("kit"), ServerSettings.of("127.0.0.1:8443", "site", None), 3)


def test_the_status_follows_a_request_down_and_its_reply_up(kit, capsys, monkeypatch):
    monkeypatch.setattr("fedweave.deployment.meter.NOTE_SECONDS", 0)
    monkeypatch.setattr("fedweave.federation.transports.waiting.NOTE_SECONDS", 0)
    records, run = kit.server.records, Path("run").absolute()
    records.open_run(7, run, largest_reply=0)
    meter, waiting = Meter(records), Waiting(run, records)
    request = SimpleNamespace(
        has_error=lambda: False, content=RecordDict({"a": ConfigRecord({"b": bytes(4_000_000)})})
    )
    calls = {"first": Call(Node(11, "", client=0), request, due=0)}

    def status_after(*call):
        if call:
            meter.count(0, *call)
        waiting.note(calls, absent=[1, 2])
        assert main(["deploy", "status", "kit"]) == 0
        return capsys.readouterr().out

    with waiting:
        assert "  devices 1, 2: not connected" in (said := status_after())
        assert "  device 0: yet to fetch its request" in said
        status_after("pull-messages", b"", MESSAGE, 0)
        said = status_after("pull-object", b"", bytes(1_500_000), 0)
        assert "  device 0: receiving, 1.5 of 4.0 MB" in said
        assert "  device 0: working" in status_after("confirm-message-received", b"", b"", 0)
        status_after("push-messages", b"", b"", 900_000)
        said = status_after("push-object", bytes(300_000), b"", 0)
        assert "  device 0: sending, 300.0 of 900.0 kB" in said
    assert read_waits(run) == []


def test_a_long_wait_is_printed_again_as_it_moves(capsys, monkeypatch):
    reporter = WaitReporter()
    for second in range(100):
        monkeypatch.setattr(
            "fedweave.store.waits.time", SimpleNamespace(monotonic=lambda s=second: s)
        )
        reporter.report([Wait("0", "receiving", second, min(second, 25) * 10**6, 46 * 10**6)])
    shown = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Waiting")]
    assert shown == [f"Waiting for {seconds} s:" for seconds in (5, 15, 25, 85)]


def test_a_large_fleet_is_shown_in_a_few_lines_with_the_slowest_first():
    waits = [Wait(str(each), "sending", 9, (40 - each) * 10**6, 50 * 10**6) for each in range(30)]
    lines = describe_waits(waits).splitlines()
    assert lines[1] == "  device 29: sending, 11.0 of 50.0 MB"
    assert lines[9:] == ["  and 22 more"]


@pytest.mark.usefixtures("_no_waiting")
def test_a_run_of_one_round_is_not_announced_with_more(kit, capsys):
    run = deploy(Fleet(write_sites("sites")), "strategy=closed_form", "rounds=20", PLAIN)
    assert "3 clients, 1 round," in capsys.readouterr().out
    kit.server.records.open_run(7, run.absolute(), largest_reply=0)
    assert main(["deploy", "status", "kit"]) == 0
    assert "has done round 1 of 1." in capsys.readouterr().out
