"""Runs the examples of docs/own-strategy.md as they are printed."""

import re
import shlex
from concurrent.futures import Future
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict

from fedweave.engines.local import LocalGrid
from fedweave.engines.pool import InProcess
from tests.support.prior import WITH_PRIOR
from tests.support.processes import PROJECT, fedweave
from tests.support.runs import metrics, refusal, run, summary

PAGE = (PROJECT / "docs" / "own-strategy.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_strategy_in_the_users_own_module_runs_and_resumes():
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    (command,) = re.findall(r"```sh\nfedweave (.*)\n", PAGE)
    for arguments in (shlex.split(command), ["resume", "runs/cautious", "rounds=21"]):
        done = fedweave(*arguments)
        assert done.returncode == 0, done.stderr
    result = summary("runs/cautious")
    assert (result["strategy"], result["rounds"]) == ("cautious", 21)
    assert result["accuracy"] > 0.85


def test_fedapa_runs_in_another_flower_app(capsys):
    apps, contexts = {}, {}
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[-1], apps)

    class TheirNodes(InProcess):
        def submit(self, request, context):
            future = Future()
            future.set_result(
                apps["client_app"](request, contexts.setdefault(context.node_id, context))
            )
            return future

    apps["server_app"](LocalGrid(TheirNodes(), 2), Context(1, 0, {}, RecordDict(), {}))
    assert "accuracy: 1.0" in capsys.readouterr().out
    assert all(set(context.state) == {"body", "head"} for context in contexts.values())


def test_a_half_may_report_its_loss_as_a_plain_number():
    folder = run("run", "rounds=1", "strategy.client=tests.support.faulty.ReportsAPlainLoss")
    assert metrics(folder)[0]["train_loss"] == 0.25


def test_a_predictor_that_no_client_would_save_is_refused(capsys):
    assert "personal = True" in refusal(capsys, "run", WITH_PRIOR[0], WITH_PRIOR[2], "out=run")
