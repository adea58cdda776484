"""The launcher of Flower's programs, with shell scripts in their place."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fedweave.engines.programs import running
from fedweave.errors import UsageError
from tests.support.processes import PATIENCE, living, wait_until

STUBBORN_CHILD = "(trap '' INT TERM; exec sleep 600) & echo $! > new; mv new pid"


def child():
    wait_until(Path("pid").exists, pause=0.05)
    return psutil.Process(int(Path("pid").read_text()))


@pytest.mark.slow
def test_what_a_killed_program_started_is_ended_even_if_it_ignores_signals():
    with running(["sh", "-c", f"{STUBBORN_CHILD}; sleep 3; kill -9 $$"], os.environ) as program:
        orphan = child()
        assert living([orphan])
        assert program.wait(PATIENCE) == -signal.SIGKILL
    assert not living([orphan])


def test_nothing_outlives_a_launcher_that_is_killed_outright():
    script = (
        "import os, sys; from fedweave.engines.programs import running\n"
        "with running(['sh', '-c', sys.argv[1]], os.environ) as program: program.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script, f"{STUBBORN_CHILD}; wait"]) as launcher:
        orphan = child()
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    assert orphan in family
    wait_until(lambda: not living(family), pause=0.05)


def test_a_program_has_time_to_end_in_good_order():
    script = f"trap 'sleep 0.5; kill -9 $! && exit 7' TERM; {STUBBORN_CHILD}; wait"
    with running(["sh", "-c", script], os.environ) as program:
        child()
    assert program.returncode == 7


def test_a_missing_program_is_named():
    with pytest.raises(UsageError, match="flower-absent"), running(["flower-absent"], os.environ):
        pass
