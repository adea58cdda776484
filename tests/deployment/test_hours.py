"""A site's hours: how they are read, and what the server's status makes of them."""

import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from fedweave.cli.main import main
from fedweave.core.settings.hours import Hours
from fedweave.deployment.admission import Admission
from fedweave.deployment.kit import Kit, ServerSettings
from fedweave.deployment.node import run_device
from fedweave.deployment.status import read_status
from tests.support.kit import site_with_data
from tests.support.processes import PATIENCE


@pytest.fixture
def _in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def kit():
    return Kit.create(Path("kit"), ServerSettings.of("127.0.0.1:8443", "site", None), 2)


@pytest.mark.usefixtures("_in_berlin")
@pytest.mark.parametrize(
    ("hours", "now", "opens"),
    [
        ("22:00-06:00", "2026-01-10T04:59:59Z", None),
        ("22:00-06:00", "2026-01-10T05:00:00Z", "2026-01-10T22:00:00+01:00"),
        ("22:00-06:00", "2026-01-10T21:00:00Z", None),
        ("0:00 – 7:30,19:00-24:00", "2026-07-10T05:30:10Z", "2026-07-10T19:00:00+02:00"),
        ("19:00-00:00", "2026-07-10T22:00:00Z", "2026-07-11T19:00:00+02:00"),
        ("00:00-24:00", "2026-07-10T21:59:00Z", None),
        # The clocks go from 02:00 to 03:00 in this night.
        ("02:30-04:00", "2026-03-28T22:00:00Z", "2026-03-29T03:00:00+02:00"),
    ],
)
def test_hours_go_by_the_local_clock(hours, now, opens):
    hours, now = Hours.parse(hours), datetime.fromisoformat(now)
    assert hours.include(now) == (opens is None)
    assert opens is None or hours.next_opening(now).isoformat() == opens


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ('"10pm-6am"', 'a window such as "22:00-06:00"'),
        ('"22:00-06:00,"', "a window such as"),
        ('"22:60-06:00"', "a window such as"),
        ('""', "a window such as"),
        ('["22:00-06:00"]', "a window such as"),
        ("22:00:00", "a window such as"),
        ('"22:00-25:00"', "between 00:00 and 24:00"),
        ('"08:00-08:00"', "the empty window 08:00-08:00"),
    ],
)
def test_a_device_with_unclear_hours_does_not_start(kit, capsys, value, cause):
    folder = kit.device_folder(0)
    folder.config.write_text(f"hours = {value}\n{folder.config.read_text()}")
    assert main(["deploy", "start", str(folder.path)]) != 0
    error = capsys.readouterr().err
    assert "device.toml: hours=" in error
    assert cause in error


def test_the_status_says_that_a_device_is_outside_its_hours_only_while_it_is(kit, capsys):
    def state_after(**told):
        about = json.dumps({"name": "", "version": "1"} | told)
        Admission(kit.server).note_call("activate-node", 1, "127.0.0.1", 200, about)
        assert main(["deploy", "status", "kit"]) == 0
        return next(line for line in capsys.readouterr().out.splitlines() if line[:2] == "1 ")

    later = datetime.now(UTC) + timedelta(hours=3)
    away = f"outside its hours until {later.astimezone():%H:%M}"
    assert away in state_after(away_until=later.isoformat())
    assert "offline" in state_after()  # it has come since, and gone without a word
    for until in ((later - timedelta(hours=4)).isoformat(), "soon", "2999-01-01T00:00", 7):
        assert "offline" in state_after(away_until=until)


@pytest.mark.deployment
@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_real_device_leaves_when_its_hours_end_and_returns_when_they_begin(tmp_path, monkeypatch):
    noon = datetime.now(UTC).astimezone().replace(hour=12)
    night, give_up = noon.replace(hour=23), time.monotonic() + PATIENCE
    # The time on the device, until the server sees it online or not, and away or not.
    steps = [(noon, (True, False)), (night, (False, True)), (noon, (True, False))]

    def now():
        assert time.monotonic() < give_up, steps
        device = read_status(site.kit.server)["devices"][0]
        if (device["online"], bool(device["away_until"])) == steps[0][1]:
            steps.pop(0)
        if not steps:
            raise KeyboardInterrupt
        return steps[0][0]

    with site_with_data(tmp_path) as site:
        site.configure(0, '# hours = "22:00-06:00"', 'hours = "08:00-18:00"')
        site.start_server()
        monkeypatch.setattr("fedweave.deployment.node._now", now)
        with pytest.raises(KeyboardInterrupt):
            run_device(site.kit.device_folder(0))
        told = [line.get("away_until", "")[11:16] for line in site.audit("joined")]
    assert told == ["", "08:00", ""]
