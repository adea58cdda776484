import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from fedweave.core.flower_internals import assume_identity
from tests.support.processes import flower_environment

LARGE_BYTES = 50_000

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests mostly wait, so they go first and the others fill their time."""
    items.sort(key=lambda item: not item.get_closest_marker("deployment"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cifar") and not os.environ.get("FEDWEAVE_TEST_CIFAR10"):
        pytest.skip("set FEDWEAVE_TEST_CIFAR10 to a copy of CIFAR-10")


@pytest.fixture(scope="session", autouse=True)
def _isolated_session(tmp_path_factory):
    # The collector need not walk the libraries again and again.
    gc.freeze()
    gc.set_threshold(100_000)
    torch.set_num_threads(1)
    assume_identity(run_id=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDWEAVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    """Large files go afterwards, as CI keeps them in memory. Imported modules must stay."""
    monkeypatch.chdir(tmp_path)
    yield
    for folder, _, names in os.walk(tmp_path):
        for file in (Path(folder, name) for name in names):
            with suppress(OSError):
                if file.lstat().st_size > LARGE_BYTES:
                    file.unlink()


@pytest.fixture
def _no_waiting(monkeypatch):
    """For devices in this process, which answer at once or never."""
    monkeypatch.setattr("fedweave.federation.transports.nodes.LONGEST_POLL_SECONDS", 0)
    monkeypatch.setattr("fedweave.federation.transports.devices.NODE_PATIENCE_SECONDS", 0)
    monkeypatch.setattr("fedweave.federation.transports.nodes.LOOK_SECONDS", 0)


@pytest.fixture
def flower_env(tmp_path):
    return flower_environment(tmp_path / "home")


@pytest.fixture
def cifar10():
    return f"dataset.path={os.environ['FEDWEAVE_TEST_CIFAR10']}"
