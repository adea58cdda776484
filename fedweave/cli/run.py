"""`fedweave run` trains a federation, or a sweep. It imports torch late, as `--cfg` needs none."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from fedweave.conf.compose import compose_settings, composing_new
from fedweave.conf.default_out import claiming_out, default_out
from fedweave.conf.overrides import separate_text
from fedweave.core.settings.run import Settings
from fedweave.core.startup import importing_torch
from fedweave.datasets.loading import listing_once
from fedweave.engines.fork_server import fork_server
from fedweave.store.run_folder import to_yaml

if TYPE_CHECKING:
    from fedweave.server_app.plan import Plan


def main(options: Namespace) -> None:
    if options.multirun:
        _sweep(options.overrides, show_only=options.cfg)
    elif options.cfg:
        print(to_yaml(compose_settings(options.overrides)), end="")
    else:
        with listing_once(), composing_new(options.overrides) as settings:
            _train(settings)


def _sweep(overrides: list[str], show_only: bool) -> None:
    from fedweave.comparisons.execution import Execution
    from fedweave.comparisons.grid import expand_multirun  # which imports scipy

    execution, overrides = Execution.take_from(overrides)
    given = separate_text(overrides)[1].get("out")
    if show_only:
        runs = expand_multirun(overrides, Path(given or default_out("multirun")))
        print("---\n".join(to_yaml(settings) for _, settings in runs), end="")
        return
    with claiming_out(given, "multirun") as out:
        runs = expand_multirun(overrides, out)
        if not execution.launcher:
            _warm_up(runs[0][1])
        with importing_torch():
            from fedweave.comparisons.multirun import run_all

        try:
            run_all(runs, out, execution)
        except KeyboardInterrupt:
            where = "" if given else f", with {shlex.quote(f'out={out}')},"
            raise KeyboardInterrupt(f"The same command{where} carries on from here.") from None


def execute_resumably(plan: "Plan") -> None:
    """Run the plan, and on Ctrl-C say how to carry on."""
    from fedweave.engines.launch import execute

    try:
        execute(plan)
    except KeyboardInterrupt:
        hint = f"Carry on with: fedweave resume {shlex.quote(str(plan.folder.path))}"
        raise KeyboardInterrupt(hint) from None


def _train(settings: Settings) -> None:
    _warm_up(settings)
    with importing_torch():
        from fedweave.engines.launch import prepare_new

    execute_resumably(prepare_new(settings))


def _warm_up(settings: Settings) -> None:
    if settings.engine.name == "local" and settings.engine.workers != 0:
        fork_server.warm_up()  # the workers' imports run beside this process's own
