"""Over-selection and buffered rounds in a simulation."""

import math
from pathlib import Path

import pytest
import torch

from fedweave.cli.main import main
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_bundle
from tests.server_app.test_resume import set_clock
from tests.support.federation import TappedGrid, run_on
from tests.support.runs import NORMED, SMALL, metrics, outcome, refusal, run, summary
from tests.support.stepping import STEPPING

BUFFERED = ("pacing=buffered", "fleet=phones", "clients=6", "participation=0.7")
OVER_SELECTED = ("pacing.over_select=1.5", "fleet=phones", "clients=6", "participation=0.5")
EVEN = ("partition=iid", "clients=3", "rounds=5", "eval.every=99", "train.epochs=1")
EVEN += ("dataset.train_limit=60", "dataset.test_limit=30", "validation=0")


def walk(*overrides, turns=(10, 24, 47)):
    """Run `Walk` with clients whose turns take these times, in a unit that dwarfs the latency."""
    rows = [f"{client},{0.01 / turn},1e9" for client, turn in enumerate(turns)]
    Path("fleet.csv").write_text("\n".join(["client,uplink,downlink", *rows]))
    return run("run", *STEPPING, "fleet=fleet.csv", *overrides, base=EVEN)


def column(folder, key):
    return [record[key] for record in metrics(folder)]


def test_a_buffered_round_adds_each_change_by_its_staleness(capsys):
    # Client 0 arrives at 10, 20, 30 and 40, client 1 at 24, and client 2 at 47.
    folder = walk("pacing=buffered", "pacing.buffer=1", "rounds=6")
    assert column(folder, "arrived") == [[0], [0], [1], [0], [0], [2]]
    assert column(folder, "staleness") == [[0], [0], [2], [1], [0], [5]]
    steps = torch.tensor([1, 1, 2 / math.sqrt(3), 1 / math.sqrt(2), 1, 3 / math.sqrt(6)])
    assert column(folder, "place") == pytest.approx(steps.cumsum(0).tolist())
    times = column(folder, "simulated_seconds")
    assert [10 * each / times[0] for each in times] == pytest.approx([10, 20, 24, 30, 40, 47], 0.02)
    assert summary(folder)["client_updates"] == [4, 1, 1]
    assert summary(folder)["client_staleness"] == [0.25, 2, 5]
    assert "1.3 rounds stale on average, most of all those of clients 2 (5.0), 1 (2.0)" in (
        capsys.readouterr().out
    )


def test_a_client_that_finishes_is_replaced_before_the_round_ends():
    # Two train at a time, and the third starts when the first of them is done.
    folder = walk("pacing=buffered", "participation=0.67", "pacing.buffer=3", turns=(10, 10, 10))
    alone = run("alone", *STEPPING, "fleet=fleet.csv", "rounds=1", base=EVEN)
    (turn,) = column(alone, "simulated_seconds")
    assert column(folder, "simulated_seconds")[0] == pytest.approx(2 * turn)
    assert column(folder, "arrived")[0] == [0, 1, 2]


def test_over_selection_sums_the_first_and_names_the_others(capsys):
    folder = walk("pacing.over_select=1.3", "participation=0.67", turns=(24, 47, 10))
    assert column(folder, "arrived") == [[0, 2]] * 5
    assert column(folder, "left_out") == [[1]] * 5
    assert column(folder, "place") == [2, 4, 6, 8, 10]
    assert (summary(folder)["client_left_out"], summary(folder)["lost_updates"]) == ([0, 5, 0], 0)
    said = capsys.readouterr().out
    assert "Not masked: pacing.over_select" in said
    assert "5 of 15 updates came too late" in said
    assert "The model has no update from client 1." in said


def test_clients_that_arrive_together_are_left_out_by_turns():
    folder = walk("pacing.over_select=1.3", "participation=0.67", "rounds=20", turns=(10, 10, 10))
    assert sum(counts := summary(folder)["client_left_out"]) == 20
    assert min(counts) >= 2


def test_a_buffer_takes_clients_that_arrive_together_in_an_order_that_a_resume_keeps():
    words = (*STEPPING, "clients=6", "pacing=buffered", "pacing.buffer=1")
    whole = run("whole", *words, "rounds=6", base=EVEN)
    order = [client for (client,) in column(whole, "arrived")]
    assert len(set(column(whole, "simulated_seconds"))) == 1
    assert order != sorted(order) == list(range(6))
    run("cut", *words, "rounds=2", base=EVEN)
    assert main(["resume", "cut", "rounds=6", "engine.workers=0"]) == 0
    assert column("cut", "arrived") == column(whole, "arrived")


def test_a_deadline_frees_a_slow_clients_place():
    (turn,) = column(walk("rounds=1", turns=(10, 10, 10)), "simulated_seconds")
    Path("run").rename("timed")
    folder = walk("pacing=buffered", "pacing.buffer=1", f"deadline={3.5 * turn}", "rounds=7")
    assert summary(folder)["client_updates"] == [5, 2, 0]
    assert metrics(folder)[4]["failures"] == {"2": "no reply by the deadline"}


def test_a_round_that_no_client_can_finish_stops_the_run(capsys):
    words = (*SMALL, *STEPPING, *BUFFERED, "deadline=0.01", "engine.workers=0", "out=run")
    assert main(["run", *words]) == 1
    assert "0 of the 1 updates that it needs came" in capsys.readouterr().err


@pytest.mark.parametrize("strategy", ["fedprior", "fedproto", "gpfl"])
def test_a_buffer_of_all_clients_is_the_synchronous_round(strategy):
    words = (f"strategy={strategy}", "rounds=2")
    buffered = run("buffered", *words, "pacing=buffered", "pacing.buffer=4")
    states = [
        load_bundle(RunFolder(each).checkpoint)[0] for each in (buffered, run("sync", *words))
    ]
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)


@pytest.mark.exhaustive
def test_the_default_strategy_learns_from_very_stale_updates():
    """With all of its own momentum, it stays near a half."""
    words = ("seed=10", "fleet=phones", "train.epochs=2", "train.batch_size=16", "validation=0.25")
    folder = run(
        "run", "pacing=buffered", "pacing.buffer=1", "rounds=100", "eval.every=100", base=words
    )
    assert summary(folder)["validation_accuracy"] > 0.85


def test_scaffolds_variate_stays_the_mean_of_those_that_were_accepted():
    folder = RunFolder(run("run", "strategy=scaffold", *BUFFERED, "faults.dropout=0.2", "rounds=8"))
    state, noted = load_bundle(folder.checkpoint)
    assert noted["in_flight"]
    assert summary("run")["lost_updates"]
    assert max(map(max, column("run", "staleness"))) > 1
    sizes, mean = summary("run")["client_images"]["train"], 0
    for client, version in enumerate(noted["versions"]):
        if version:
            own = load_bundle(folder.client_state(client) / f"{version}.safetensors")[0]
            mean += sizes[client] / sum(sizes) * own["control"]["head.weight"]
    torch.testing.assert_close(state["control"]["head.weight"], mean)


@pytest.mark.parametrize("transfer", ["float32", "compressed"])
@pytest.mark.exhaustive
def test_a_longer_run_goes_on_with_the_work_in_flight(transfer):
    words = ("strategy=fedprior", *BUFFERED, "faults.dropout=0.1", f"transfer={transfer}")
    words += ("eval.every=2",)
    short = run("short", *words, "rounds=4")
    assert len(list(RunFolder(short).in_flight.iterdir())) in (1, 2, 3)
    assert main(["resume", "short", "rounds=8", "engine.workers=0"]) == 0
    assert outcome(short) == outcome(run("long", *words, "rounds=8"))


@pytest.mark.parametrize("during", ["train", "evaluate"])
def test_an_interrupted_run_resumes_to_the_same_bits(monkeypatch, during):
    """It is committed at round 6, or else only at round 1, whose updates have long been used."""

    def interrupt(request, reply):
        if (request.metadata.message_type, request.metadata.group_id) == (during, "7"):
            raise KeyboardInterrupt
        return reply

    words = ("strategy=fedper", f"model={NORMED}", *BUFFERED, "rounds=9", "eval.every=7")
    set_clock(monkeypatch, math.inf)
    with pytest.raises(KeyboardInterrupt):
        run_on(TappedGrid(6, interrupt), "run", *words)
    assert len(list(RunFolder("run").in_flight.iterdir())) <= 3 + 3 + 2
    assert main(["resume", "run", "engine.workers=0"]) == 0
    assert outcome("run") == outcome(run("unbroken", *words))


def test_a_damaged_update_in_flight_is_refused(capsys):
    folder = RunFolder(walk("pacing=buffered", "pacing.buffer=1"))
    (file := next(folder.in_flight.iterdir())).write_bytes(b"")
    assert f"{file} is missing or damaged" in refusal(capsys, "resume", "run", "rounds=9")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("pacing", [BUFFERED, OVER_SELECTED], ids=["buffered", "over-selected"])
def test_neither_workers_nor_scoring_change_the_result(pacing):
    words = ("strategy=fedprior", *pacing, "rounds=6", "validation=0")
    alone, shared = run("alone", *words), run("shared", *words, "engine.workers=2", "eval.every=6")
    assert outcome(alone)[0] == outcome(shared)[0]
    assert column(alone, "simulated_seconds") == column(shared, "simulated_seconds")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("pacing=buffered strategy=fedapa", "needs each client's own upload"),
        ("pacing.over_select=1.3 strategy=fedmedian", "needs each client's own upload"),
        ("pacing=buffered strategy=closed_form", "chooses the clients that it waits for"),
        ("pacing=buffered strategy=centralized", "not federated"),
        ("pacing=buffered secure=true", "pacing=buffered does not wait for all"),
        ("pacing=buffered privacy.noise_multiplier=1", "rests on a random draw"),
        ("pacing=buffered privacy.epsilon=8", "its noise is planned"),
        ("pacing=buffered pacing.buffer=5", "can never fill"),
        ("pacing=buffered pacing.over_select=1.3", "no effect under pacing=buffered"),
        ("pacing.buffer=2", "no effect without pacing=buffered"),
        ("pacing.over_select=1.3", "no effect if a round needs all clients"),
        ("pacing.over_select=0.5", "pacing.over_select"),
        (
            f"pacing=buffered {' '.join(STEPPING)} strategy.server=tests.support.stepping.Unclear",
            "cannot tell what a stale 'step' counts for",
        ),
    ],
)
def test_what_cannot_work_is_refused(capsys, words, reason):
    assert reason in refusal(capsys, "run", *SMALL, *words.split(), "out=run")
    assert not Path("run").exists()
