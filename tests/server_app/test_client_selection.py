from pathlib import Path

import pytest

from fedweave.cli.main import main
from tests.support.runs import SMALL, metrics, outcome, refusal, run
from tests.test_manual import DOCS, blocks

NEEDIEST = "selector.name=tests.support.plugins.Neediest", "participation=0.5"


def chosen_in(record):
    return {client for client, is_chosen in enumerate(record["client_chosen"]) if is_chosen}


@pytest.mark.parametrize("strategy", ["fedavg", "fedapa"])
def test_a_selector_sees_the_last_losses_also_after_a_resume(strategy):
    words = f"strategy={strategy}", *NEEDIEST
    records, last = metrics(whole := run("whole", *words, "rounds=5")), {}
    assert chosen_in(records[0]) | chosen_in(records[1]) == {0, 1, 2, 3}
    for record in records:
        losses = dict(enumerate(record["client_train_loss"]))
        assert {client for client in losses if losses[client] is not None} == chosen_in(record)
        if len(last) == 4:
            assert chosen_in(record) == set(sorted(last, key=last.get)[2:])
        last |= {client: losses[client] for client in chosen_in(record)}
        assert min(filter(None, losses.values())) < record["train_loss"] < max(last.values())
    broken = run("broken", *words, "rounds=3")
    assert main(["resume", "broken", "rounds=5"]) == 0
    assert outcome(broken) == outcome(whole)


def test_a_lost_update_gives_no_loss():
    records = metrics(run("run", *NEEDIEST, "participation=1", "faults.dropout=0.4"))
    lost = [(each, int(client)) for each in records for client in each.get("failures", ())]
    assert lost
    assert all(c in chosen_in(each) and each["client_train_loss"][c] is None for each, c in lost)


def test_the_manuals_selector_and_attack_run(monkeypatch):
    for page, module in (("clients.md", "choice.py"), ("faults.md", "my_attack.py")):
        Path(module).write_text(blocks(DOCS / page, "python")[0])
    monkeypatch.syspath_prepend(".")
    selector = "selector.name=choice.PowerOfChoice", "selector.args.pool=3"
    attack = "faults.corrupt=0.25", "faults.kind=my_attack.Relabel", "faults.args.to=3"
    records = metrics(run("run", *selector, *attack))
    assert [len(chosen_in(each)) for each in records] == [3, 3, 3]
    assert records[-1]["client_accuracy"].count(None) == 1


def test_a_wrong_choice_stops_the_run(capsys):
    words = "selector.name=tests.support.plugins.Twice", "engine.workers=0", "out=run"
    assert main(["run", *SMALL, *words]) == 1
    assert "none twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("privacy.epsilon=8", "rests on a random draw"),
        ("privacy.noise_multiplier=1", "rests on a random draw"),
        ("secure=true", "masks hide"),
        ("pacing=buffered", "speed decides"),
        ("strategy=centralized", "chooses its clients itself"),
        ("selector.name=fedweave.strategies.Selector", "does not define select"),
        ("selector.args.pool=3", "selector.args.pool is not a setting"),
    ],
)
def test_it_is_refused_where_it_would_break_something(capsys, word, message):
    assert message in refusal(capsys, "run", *SMALL, "strategy=fedavg", *NEEDIEST, word, "out=run")
