"""`fedweave run`."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from fedweave.conf.compose import compose_settings, unused_run_folder
from fedweave.conf.overrides import expand_sweeps, separate_text
from fedweave.engines.fork_server import fork_server
from fedweave.errors import FedweaveError, RunError
from fedweave.run_folder import RunFolder, to_yaml
from fedweave.server_app.progress import describe_accuracy
from fedweave.settings.run import Settings
from fedweave.startup import importing_torch


def main(options: Namespace) -> None:
    if options.multirun:
        runs = _sweep(options.overrides)
    else:
        runs = [("", compose_settings(options.overrides))]
    if options.cfg:
        print("---\n".join(to_yaml(settings) for _, settings in runs), end="")
    elif options.multirun:
        _run_all(runs)
    else:
        _run(runs[0][1])


def execute_resumably(folder: RunFolder) -> None:
    from fedweave.engines.launch import execute

    try:
        execute(folder)
    except KeyboardInterrupt:
        hint = f"Carry on with: fedweave resume {shlex.quote(str(folder.path))}"
        raise KeyboardInterrupt(hint) from None


def _run(settings: Settings) -> RunFolder:
    if settings.engine.name == "local" and settings.engine.workers != 0:
        fork_server.warm_up()  # the workers' imports run beside this process's own
    with importing_torch():  # which --cfg can do without
        from fedweave.engines.launch import prepare_new

    folder = prepare_new(settings)
    execute_resumably(folder)
    return folder


def _sweep(overrides: list[str]) -> list[tuple[str, Settings]]:
    """Each run's label and settings. The runs go into numbered folders under `out`."""
    combinations = expand_sweeps(overrides)
    parent = Path(separate_text(combinations[0])[1].get("out") or unused_run_folder("multirun"))
    RunFolder(parent).check_unused()
    return [
        (
            " ".join(word for word in words if word not in overrides),
            compose_settings([*words, f"out={parent / str(number)}"]),
        )
        for number, words in enumerate(combinations)
    ]


def _run_all(runs: list[tuple[str, Settings]]) -> None:
    from fedweave.engines.launch import check_new

    for _, settings in runs:
        check_new(settings)
    outcomes, failures = [], 0
    for label, settings in runs:
        try:
            outcomes.append((label, describe_accuracy(_run(settings))))
        except FedweaveError as error:
            print(f"Error: {error}", file=sys.stderr)
            outcomes.append((label, "failed"))
            failures += 1
        print()
    width = max(len(label) for label, _ in outcomes)
    for label, outcome in outcomes:
        print(f"{label:{width}}  {outcome}")
    if failures:
        raise RunError(f"{failures} of {len(runs)} runs failed.")
