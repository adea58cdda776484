"""`fedweave run`. It imports torch late, since `--cfg` can do without."""

import shlex
from argparse import Namespace
from typing import TYPE_CHECKING

from fedweave.conf.compose import compose_settings
from fedweave.datasets.sources import listing_once
from fedweave.engines.fork_server import fork_server
from fedweave.errors import RunError
from fedweave.experiments.grid import expand_multirun
from fedweave.run_folder import RunFolder, to_yaml
from fedweave.settings.run import Settings
from fedweave.startup import importing_torch

if TYPE_CHECKING:
    from fedweave.server_app.plan import Plan


def main(options: Namespace) -> None:
    if options.multirun:
        _sweep(expand_multirun(options.overrides), show_only=options.cfg)
    elif options.cfg:
        print(to_yaml(compose_settings(options.overrides)), end="")
    else:
        with listing_once():
            _train(compose_settings(options.overrides))


def _sweep(runs: list[tuple[str, Settings]], show_only: bool) -> None:
    if show_only:
        print("---\n".join(to_yaml(settings) for _, settings in runs), end="")
        return
    with importing_torch():
        from fedweave.experiments.sweep import Job, run_in_turn

    if failures := run_in_turn([Job(label, settings) for label, settings in runs], _train):
        raise RunError(f"{failures} of {len(runs)} runs failed.")


def execute_resumably(plan: "Plan") -> None:
    from fedweave.engines.launch import execute

    try:
        execute(plan)
    except KeyboardInterrupt:
        hint = f"Carry on with: fedweave resume {shlex.quote(str(plan.folder.path))}"
        raise KeyboardInterrupt(hint) from None


def _train(settings: Settings) -> RunFolder:
    if settings.engine.name == "local" and settings.engine.workers != 0:
        fork_server.warm_up()  # the workers' imports run beside this process's own
    with importing_torch():
        from fedweave.engines.launch import prepare_new

    execute_resumably(plan := prepare_new(settings))
    return plan.folder
