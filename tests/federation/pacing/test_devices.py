"""Over-selection and buffered rounds on devices, of which one is slow."""

import pytest

from fedweave.errors import RunError
from fedweave.federation.pacing.scoring import NOT_AWAITED
from fedweave.server_app.app import serve
from fedweave.store.run_folder import RunFolder
from tests.support.fleet import Fleet, deploy, kinds, model_on, requests_in, trains
from tests.support.runs import metrics, summary
from tests.support.sites import write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

SLOW = 1
SHORT = ("rounds=5", "train.epochs=1", "deadline=60")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


class WithSlowDevice(Fleet):
    """Holds back one device's first update until the others are asked to train in some round."""

    def __init__(self, sites, until):
        super().__init__(sites)
        self._until, self._held = until, set()

    def after(self, client, message, reply):
        if client == SLOW and trains(message, 1):
            self._held.add(message.metadata.message_id)
        elif trains(message, self._until):
            self._held.clear()

    def pull_messages(self, message_ids):
        keys = sorted(set(message_ids) - self._held, key=list(message_ids).index)
        return super().pull_messages(keys)


@pytest.mark.parametrize(
    "pacing",
    [("pacing=buffered",), ("pacing.over_select=1.3", "participation=0.67", "secure=false")],
)
@pytest.mark.exhaustive
def test_the_fast_never_wait_for_a_slow_device(sites, capsys, pacing):
    fleet = WithSlowDevice(sites, until=None)
    *during, last = metrics(deploy(fleet, *SHORT, *pacing))
    assert [record["arrived"] for record in (*during, last)] == [[0, 2]] * 5
    for record in during:
        assert record["unscored"] == {str(SLOW): NOT_AWAITED}
        assert [each is None for each in record["client_accuracy"]] == [False, True, False]
    assert "unscored" not in last
    asked = [kind for client, message in fleet.asked if client == SLOW for kind in kinds(message)]
    assert (asked.count("train"), asked.count("evaluate")) == (1, 1)
    assert all(model_on(client).exists() for client in range(3))
    assert summary("run")["client_updates"] == [5, 0, 5]


def test_a_slow_devices_update_counts_when_it_comes_and_its_state_with_it(sites, capsys):
    fleet = WithSlowDevice(sites, until=3)
    records = metrics(deploy(fleet, *SHORT, "pacing=buffered"))
    assert dict(zip(records[2]["arrived"], records[2]["staleness"], strict=True))[SLOW] == 2
    requests = [r for client, each in fleet.asked if client == SLOW for r in requests_in(each)]
    assert [r.state.current for r in requests if r.kind == "train"][:2] == [0, 1]
    first_lines = capsys.readouterr().out.partition("round 1/")[0]
    assert "Not masked: pacing=buffered" in first_lines
    assert not list(RunFolder("run").in_flight.iterdir())


def test_a_device_that_insists_on_masks_takes_no_part(sites):
    fleet = Fleet(sites)
    fleet.configs[SLOW]["policy"] = {"uploads": "masked"}
    deploy(fleet, "rounds=2", "train.epochs=1", "pacing=buffered", "clients=3")
    assert (summary("run")["rounds"], summary("run")["client_updates"][SLOW]) == (2, 0)
    assert not [each for client, each in fleet.asked if client == SLOW and "train" in kinds(each)]


def test_a_resume_starts_the_work_in_flight_anew(sites):
    def fail(fleet, client, message):
        if trains(message, 4):
            raise RunError("the server stops")

    fleet = WithSlowDevice(sites, until=None)
    fleet.before = fail
    with pytest.raises(RunError, match="the server stops"):
        deploy(fleet, *SHORT, "pacing=buffered")
    done, fleet.before = len(metrics("run")), lambda *_: False
    serve(fleet, RunFolder("run"))
    assert [record["sampled"] for record in metrics("run")][1 : done + 1] == [2] * (done - 1) + [3]
    assert (summary("run")["status"], summary("run")["rounds"]) == ("finished", 5)
