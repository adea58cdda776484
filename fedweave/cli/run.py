"""`fedweave run`. It imports torch late, since `--cfg` can do without."""

import shlex
from argparse import Namespace

from fedweave.conf.compose import compose_settings
from fedweave.engines.fork_server import fork_server
from fedweave.errors import RunError
from fedweave.experiments.grid import expand_multirun
from fedweave.run_folder import RunFolder, to_yaml
from fedweave.settings.run import Settings
from fedweave.startup import importing_torch


def main(options: Namespace) -> None:
    if options.multirun:
        runs = expand_multirun(options.overrides)
    else:
        runs = [("", compose_settings(options.overrides))]
    if options.cfg:
        print("---\n".join(to_yaml(settings) for _, settings in runs), end="")
    elif options.multirun:
        with importing_torch():
            from fedweave.experiments.sweep import Job, run_in_turn

        if failures := run_in_turn([Job(label, settings) for label, settings in runs], _train):
            raise RunError(f"{failures} of {len(runs)} runs failed.")
    else:
        _train(runs[0][1])


def execute_resumably(folder: RunFolder) -> None:
    from fedweave.engines.launch import execute

    try:
        execute(folder)
    except KeyboardInterrupt:
        hint = f"Carry on with: fedweave resume {shlex.quote(str(folder.path))}"
        raise KeyboardInterrupt(hint) from None


def _train(settings: Settings) -> RunFolder:
    if settings.engine.name == "local" and settings.engine.workers != 0:
        fork_server.warm_up()  # the workers' imports run beside this process's own
    with importing_torch():
        from fedweave.engines.launch import prepare_new

    folder = prepare_new(settings)
    execute_resumably(folder)
    return folder
