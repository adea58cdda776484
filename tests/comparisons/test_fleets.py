"""A comparison knows a fleet file by its content."""

from pathlib import Path

import pytest

import fedweave
from tests.support.runs import SMALL, metrics


@pytest.mark.usefixtures("_without_plots")
def test_a_moved_file_finds_its_run_and_another_under_its_name_does_not():
    def compared(name, speed):
        Path(name).write_text(f"speed\n{speed}")
        words = *SMALL, "rounds=1", "strategies=[fedavg]", "seeds=[0]", "jobs=1", f"fleet={name}"
        return metrics(fedweave.compare(*words, "engine.workers=0", "out=out").results.folder[0])

    first = compared("fleet.csv", 0.5)
    Path("fleet.csv").unlink()
    assert compared("moved.csv", 0.5) == first  # with its real seconds
    assert compared("fleet.csv", 0.25)[0]["simulated_seconds"] > first[0]["simulated_seconds"]
