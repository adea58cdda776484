"""Clients that send nonsense, stall, die or mistake who they are."""

import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, Error, Message

from fedweave.cli.main import main
from fedweave.engines.local import FIRST_NODE_ID, LocalGrid
from fedweave.engines.pool import InProcess, WorkerPool
from fedweave.errors import RunError
from fedweave.server_app.app import serve
from fedweave.store.run_folder import RunFolder
from tests.support.federation import TappedGrid, is_training, run_on
from tests.support.runs import SMALL, SMALL_RUN, metrics, outcome, run, saved_bits, summary

BIAS = "body.conv1.bias"


def replacing(array, name=BIAS):
    def spoil(request, reply):
        reply.content["model"][name] = array
        return reply

    return spoil


def claiming(key, value):
    def spoil(request, reply):
        reply.content["metrics"][key] = value
        return reply

    return spoil


def dropping_a_tensor(request, reply):
    del reply.content["model"][BIAS]
    return reply


def only(spoil, **when):
    return lambda request, reply: spoil(request, reply) if is_training(request, **when) else reply


def one_bad_value(value):
    return Array(np.array([0, 0, value, 0, 0, 0], np.float32))


def with_a_further_byte(array):
    return Array(array.dtype, array.shape, array.stype, array.data + b"0")


def of_objects(count):
    """Make an array whose bytes, read as its header says, would be addresses."""
    data = Array(np.ones(count, np.int64)).data.replace(b"'<i8',", b"'|O',").replace(b"}", b"} ")
    return Array("object", (count,), "numpy.ndarray", data)


SPOILERS = {
    "holds NaN": replacing(one_bad_value(np.nan)),
    "or infinity": replacing(one_bad_value(-np.inf)),
    r"(7,)": replacing(Array(np.zeros(7, np.float32))),
    "float64": replacing(Array(np.zeros(6))),
    "cannot be decoded": replacing(Array("float32", (6,), "numpy.ndarray", b"junk")),
    "not of the type and shape that it states": replacing(with_a_further_byte(one_bad_value(0))),
    "holds objects": replacing(of_objects(6)),
    "extra is unexpected": replacing(Array(np.zeros(1)), "extra"),
    "is missing": dropping_a_tensor,
    "num-examples is 1000000": claiming("num-examples", 10**6),
    "train-loss is nan": claiming("train-loss", float("nan")),
    "train-loss is 1e+12": claiming("train-loss", 1e12),
    "out of disk": lambda request, _: Message(Error(2, "out of disk"), reply_to=request),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_a_bad_update_that_nothing_asked_for_stops_the_run_and_is_named(reason):
    with pytest.raises(RunError, match=f"(?i)round 2.*Client 2.*{re.escape(reason)}"):
        run_on(TappedGrid(4, only(SPOILERS[reason], client=2, server_round=2)), "run")
    assert (summary("run")["status"], summary("run")["rounds"]) == ("failed", 1)


def test_an_update_that_was_to_be_spoiled_is_named_and_counts_as_none(caplog):
    spoiled = run("spoiled", "faults.corrupt=0.25", "faults.kind=nans")
    (client,) = summary(spoiled)["clients_with_lost_updates"]
    assert "holds NaN" in metrics(spoiled)[1]["failures"][str(client)]
    assert f"Round 2: client {client} is left out" in caplog.text
    lost = run_on(TappedGrid(4, only(lambda *_: None, client=client)), "lost", "deadline=600")
    assert saved_bits(spoiled) == saved_bits(lost)


def failing_with(text):
    return lambda request, _: Message(Error(2, text), reply_to=request)


@pytest.mark.parametrize("text", ["it dropped out", "no reply by the deadline", "it is offline"])
def test_an_error_that_reads_like_an_absence_is_none(text):
    with pytest.raises(RunError, match=f"Round 1 stopped.*Client 1 failed: {text}"):
        run_on(TappedGrid(4, only(failing_with(text), client=1)), "run")


@pytest.mark.parametrize("kind", ["train", "evaluate", "evaluate.save_model"])
def test_asking_for_faults_excuses_no_error(kind):
    def tap(request, reply):
        is_hit = request.metadata.message_type == kind and not reply.has_error()
        return failing_with("a bug")(request, reply) if is_hit else reply

    with pytest.raises(RunError, match="failed: a bug"):
        run_on(TappedGrid(4, tap), "run", "faults.corrupt=1", "faults.dropout=0.1", "deadline=600")


def test_a_stopped_run_resumes_from_the_last_good_state():
    with pytest.raises(RunError, match="diverged in round 3"):
        run_on(TappedGrid(4, only(SPOILERS["holds NaN"], server_round=3)), "run")
    assert (summary("run")["status"], summary("run")["rounds"]) == ("failed", 2)
    assert main(["resume", "run", "engine.workers=0"]) == 0
    assert outcome("run") == outcome(run("unbroken"))


def test_a_run_that_diverges_exits_non_zero_without_a_traceback(capsys):
    assert main(["run", *SMALL_RUN, "engine.workers=0", "train.lr=1e30", "out=run"]) == 1
    assert "The run diverged in round 1" in capsys.readouterr().err
    assert summary("run")["status"] == "failed"


def test_an_exploding_loss_is_a_result_only_under_an_attack_and_while_it_is_finite():
    attack = ("faults.corrupt=0.25", "rounds=1")
    exploding = run_on(TappedGrid(4, only(claiming("train-loss", 1e12))), "run", *attack)
    assert summary(exploding)["status"] == "finished"
    with pytest.raises(RunError, match=r"diverged in round 1.*under the attack"):
        run_on(TappedGrid(4, only(claiming("train-loss", float("inf")))), "other", *attack)


def test_only_the_stalled_client_is_absent_after_the_deadline_and_it_takes_part_again():
    slow = ("strategy.client=tests.support.faulty.Stalls", "deadline=3", "engine.workers=1")
    records = metrics(run("run", *slow))
    assert [record.get("failures") for record in records] == [
        None,
        {"1": "no reply by the deadline"},
        None,
    ]
    assert records[1]["seconds"] >= 3


def test_a_worker_that_dies_is_replaced_and_its_client_redone(caplog):
    folder = run("run", "strategy.client=tests.support.faulty.DiesOnce", "engine.workers=1")
    assert Path("died").exists()
    assert "A worker died" in caplog.text
    assert outcome(folder) == outcome(run("unbroken"))


@pytest.mark.parametrize("secure", ["false", "true"])
def test_a_worker_that_dies_with_requests_sent_ahead_changes_no_bit(monkeypatch, caplog, secure):
    monkeypatch.setattr("fedweave.engines.pool.AHEAD_SECONDS", 1e6)
    many = ("strategy=fedper", "clients=12", "partition.alpha=100", "rounds=2", f"secure={secure}")
    dying = (*many, "strategy.client=tests.support.faulty.DiesOnce")
    folder = run("run", *dying, "engine.workers=1")
    assert caplog.text.count("A worker died") == 1
    assert outcome(folder) == outcome(run("unbroken", *dying))


BREAKING = "strategy.client=tests.support.faulty.BreaksItsProcess"


def test_a_worker_with_a_lasting_gpu_error_is_replaced_by_one_with_fewer_streams(caplog):
    Path("breakages").write_text("xx")
    with closing(WorkerPool(1, [], streams=4)) as pool:
        folder = run_on(LocalGrid(pool, 4), "run", BREAKING)
    assert re.findall(r"cuda.streams=(\d): CUDA error: an illegal", caplog.text) == ["2", "1"]
    assert outcome(folder) == outcome(run("unbroken"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_gpu_error_that_no_new_worker_cures_stops_the_run_resumably(workers):
    Path("breakages").write_text("x" * (1 + workers))
    assert main(["run", *SMALL_RUN, BREAKING, f"engine.workers={workers}", "out=run"]) == 1
    assert summary("run")["error"].endswith("an illegal memory access was encountered")
    assert main(["resume", "run", "engine.workers=0"]) == 0
    assert outcome("run") == outcome(run("unbroken"))


def test_a_comparison_does_not_reuse_a_process_whose_run_failed():
    Path("pids.py").write_text(
        "import os\nfrom fedweave.strategies.fedavg import FedAvgClient\n"
        "class Client(FedAvgClient):\n"
        "    def train(self, learner, received, state):\n"
        "        open(f'pid {os.getpid()}', 'w').close()\n"
        "        raise RuntimeError('CUDA error: unspecified launch failure')\n"
    )
    grid = ["strategies=[fedavg]", "seeds=[0,1]", "jobs=1", "fedavg.client=pids.Client"]
    assert main(["compare", *SMALL, *grid, "engine.workers=0", "out=both"]) == 1
    assert len(list(Path().glob("pid *"))) == 2


def test_a_client_that_cannot_be_scored_or_saved_is_named_and_leaves_no_older_model():
    def lose_client_1(request, reply):
        lost = request.metadata.message_type.startswith("evaluate")
        return None if lost and request.metadata.dst_node_id == FIRST_NODE_ID + 1 else reply

    folder = RunFolder(run("run"))
    folder.write_settings(folder.read_settings().model_copy(update={"rounds": 9, "deadline": 600}))
    serve(TappedGrid(4, lose_client_1), folder)
    assert summary("run")["unscored_clients"] == [1]
    # The rounds without client 1 still count, and the run improves in them.
    without = {each["round"]: each["validation_accuracy"] for each in metrics("run")[3:]}
    assert without[summary("run")["selected_round"]] == max(without.values())
    assert "client 1 is not scored" in folder.read_warnings()
    last = sorted(name for name in saved_bits("run") if "/" not in name)
    assert last[:2] == ["client-0.safetensors", "client-2.safetensors"]


class Renumbered(InProcess):
    def __init__(self, client_ids):
        self._client_ids = client_ids

    def submit(self, request, context):
        context.node_config["partition-id"] = self._client_ids[context.node_config["partition-id"]]
        return super().submit(request, context)


def test_the_order_in_which_nodes_join_changes_nothing():
    shuffled = run_on(TappedGrid(5, pool=Renumbered([2, 4, 0, 3, 1])), "run", "participation=0.75")
    assert outcome(shuffled) == outcome(run("plain", "participation=0.75"))


@pytest.mark.parametrize(
    ("client_ids", "message"),
    [([0, 1, 1, 3], "both claim to be client 1"), ([0, 1, 7, 3], "No node is client 2")],
)
def test_confused_client_ids_are_refused(client_ids, message):
    with pytest.raises(RunError, match=message):
        run_on(TappedGrid(4, pool=Renumbered(client_ids)), "run")
