"""Parses the command line. Commands are imported only when they run, to keep --help quick."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from fedweave import __version__
from fedweave.core.startup import importing_torch
from fedweave.errors import RunError, UsageError, describe_os_error, system_fault

CONFIG_DIR = Path(__file__).parents[1] / "conf"
INTERRUPTED = 130

COMPARE_HELP = """\
Takes the keys of `fedweave run`, and:
  strategies=[local,fedavg,fedapa,fedprior] seeds=[0,1,2]
  preset=dirichlet           one of the published comparisons; further overrides change it
  partition.alpha=0.1,0.5    several values make an axis, with a table for each
  strategies=[fedavg] transfer=float32,compressed    with one strategy, a row for each
  fedprox.mu=0.01,0.1        candidates for one strategy, chosen on validation data
  tune.train.lr=0.01,0.05    candidates for every strategy
  tune_seeds=[9] tune_rounds=10    try the candidates cheaply, and run only the choice in full
  strategies=[fedapa,fedapa@slow] fedapa@slow.lr=0.001    a variant, in a row of its own
  folds=5                    cross-validate by subject, so that every example is tested once
  baseline=NAME              for the paired differences; the first strategy by default
  target=0.8                 the accuracy that time and bytes are counted to; or target=baseline
  jobs=N                     runs at a time; one per core by default
  hydra/launcher=submitit_slurm hydra.launcher.timeout_min=60    a cluster's job for each run
  keep=metrics               delete each run's models and state when it has finished
"""
DISPLAY_HELP = """\
  metric=macro_f1            what ranks: also balanced_accuracy, loss, global_accuracy and more
  round=last                 show each run's last round, and not the one that validation selected
  rows=[transfer,pacing]     show these axes as rows of one table
  spread=interval            in table.tex, in place of the standard deviation
  best_test_round=true       add a column with it; it selects nothing
  caption=TEXT label=tab:x   of table.tex"""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    # Batch systems stop a job with SIGTERM, and shells start background jobs deaf to SIGINT.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for a strategy or a network in the user's own module
    try:
        with importing_torch():
            from fedweave.server_app.console import show_warnings

            show_warnings()
            command = importlib.import_module(f"fedweave.cli.{options.command}")
        command.main(options)
    except (UsageError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. {interrupt}".strip(), file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as in `fedweave partition | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except PermissionError as error:
        print(f"Error: {describe_os_error(error)}", file=sys.stderr)
        return 2
    except Exception as error:
        if not (fault := system_fault(error)):
            raise
        print(f"Error: {fault}", file=sys.stderr)
        return 1
    return 0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="fedweave", description="Personalized federated learning on Flower."
    )
    parser.add_argument("--version", action="version", version=f"fedweave {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, purpose: str, epilog: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    run = add_command("run", "Train a federation.", _settings_help())
    run.add_argument("--cfg", choices=["job"], help="print the settings and do not run")
    run.add_argument(
        "-m", "--multirun", action="store_true", help="run each combination, as in seed=0,1,2"
    )
    resume = add_command(
        "resume",
        "Carry on with a run, or add rounds to it.",
        "Keys that may change: rounds, eval.patience, deadline, quorum, device, engine.*, "
        "dataset.path, wandb.*",
    )
    resume.add_argument("folder", type=Path, metavar="RUN_DIR")
    partition = add_command(
        "partition",
        "Show who gets what, without training.",
        "Takes the keys of `fedweave run`, and writes partition.png and partition.json into `out`.",
    )
    compare = add_command(
        "compare",
        "Run a grid of strategies and seeds, and report on it.",
        COMPARE_HELP + DISPLAY_HELP,
    )
    report = add_command(
        "report",
        "Build the tables and plots from existing runs.",
        f"Also takes baseline=NAME, target=0.8, out=FOLDER, and:\n{DISPLAY_HELP}",
    )
    report.add_argument("overrides", nargs="+", metavar="DIR")
    predict = add_command(
        "predict",
        "Give a model's answers for images, rows or signals.",
        "Prints CSV. For the classes of images, it prints each path, class and probability\n"
        "between tabs. dataset.types, .missing and .encoding say how a table is written.",
    )
    predict.add_argument("folder", type=Path, metavar="RUN_DIR", help="or a model file")
    predict.add_argument(
        "overrides", nargs="+", metavar="PATH", help="images, CSV, Parquet, npy or npz, or a folder"
    )
    predict.add_argument("--out", type=Path, metavar="FILE.csv", help="write CSV into this file")
    predict.add_argument("--top", type=int, metavar="N", help="print an image's best N classes")
    predict.add_argument(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="of images with more than 8 bits, if not the model's",
    )
    export = add_command(
        "export",
        "Write a run's model as an ONNX file, from raw inputs to its answers.",
    )
    export.add_argument("folder", type=Path, metavar="RUN_DIR", help="or a model file")
    export.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FILE.onnx",
        help="or a folder, which gets a file for each client",
    )
    evaluate = add_command(
        "evaluate",
        "Score a run's models on labelled data, beside the trivial baseline.",
        "dataset.path=PATH names other data than the run's own test examples. It also takes\n"
        "the dataset.* keys that say how to read it. out=DIR replaces RUN_DIR/evaluation.",
    )
    evaluate.add_argument("folder", type=Path, metavar="RUN_DIR", help="or a model file")
    evaluate.add_argument(
        "--include-seen", action="store_true", help="also score what the run trained on"
    )
    for command in (predict, export, evaluate):
        command.add_argument(
            "--client",
            metavar="ID|NAME",
            help="use this client's own model; name:1 or number:1 where 1 could be either",
        )
        command.add_argument("--trust", metavar="MODULE.CLASS", help="let it import your own code")
    personalize = add_command(
        "personalize",
        "Make a model for a client that never took part, from a run and its own data.",
        "Takes dataset.path=PATH and out=OUT. Also the other dataset.* keys but the size and the\n"
        "channels, the train.* keys but the schedule, device and threads.",
    )
    personalize.add_argument("folder", type=Path, metavar="RUN_DIR", help="or a file of --pack")
    personalize.add_argument(
        "--pack", type=Path, metavar="FILE", help="only write the run's shared parts into FILE"
    )
    personalize.add_argument("--trust", metavar="MODULE.CLASS", help="let a file import this code")
    for command in (predict, evaluate, personalize):
        command.add_argument(
            "--absent",
            action="append",
            default=[],
            metavar="COLUMN",
            help="let the table lack this column, whose values then count as missing",
        )
    for command in (predict, export, evaluate, personalize):
        command.add_argument(
            "--round",
            choices=["best", "last"],
            help="the best by validation (default), or the last",
        )
    _add_deploy_actions(add_command("deploy", "Set up and run a server and real devices."))
    study = add_command(
        "study",
        "Measure why federated training works, in a setting of your own.",
        "Writes results.csv, plots and a report into `out`. `--cfg job` lists a study's keys.",
    )
    study.add_argument("name", choices=["signal_noise", "pretraining", "ntk"])
    study.add_argument("--cfg", choices=["job"], help="print the settings and do not run")
    for command in (run, resume, partition, compare, study, personalize, evaluate):
        command.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    for command in (run, partition, compare):
        command.add_argument(
            "--config-dir",
            type=Path,
            metavar="DIR",
            help="your own YAML files, as DIR/strategy/mine.yaml",
        )

    # argparse stops collecting overrides at the first flag among them.
    options, rest = parser.parse_known_args(arguments)
    if flags := [word for word in rest if word.startswith("-")]:
        parser.error(f"unknown option {flags[0]}; settings are written KEY=VALUE")
    if rest and not hasattr(options, "overrides"):
        parser.error(f"unexpected argument {rest[0]}")
    options.overrides = getattr(options, "overrides", []) + rest
    if getattr(options, "top", None) is not None and options.top < 1:
        parser.error("--top should be 1 or more")
    if own := getattr(options, "config_dir", None):
        if not own.is_dir():
            parser.error(f"--config-dir {own} is not a folder")
        quoted = str(own.absolute()).replace("'", r"\'")
        options.overrides.append(f"hydra.searchpath=['file://{quoted}']")
    return options


def _add_deploy_actions(deploy: argparse.ArgumentParser) -> None:
    actions = deploy.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add_action(
        name: str, purpose: str, folder: str = "KIT", first: str = ""
    ) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=purpose, description=purpose)
        if first:
            action.add_argument(first.lower(), metavar=first)
        optional = None if folder == "KIT" else "?"
        action.add_argument("folder", type=Path, metavar=folder, nargs=optional, default=Path())
        return action

    init = add_action("init", "Write keys, scripts and units for a server and its devices.")
    init.add_argument("--devices", type=int, required=True, metavar="N")
    init.add_argument(
        "--address", required=True, metavar="HOST:PORT", help="as the devices reach the server"
    )
    init.add_argument("--name", default="site", help="of the Flower connection (site)")
    init.add_argument(
        "--control-port", type=int, metavar="PORT", help="on the server's loopback (PORT + 1)"
    )
    init.add_argument(
        "--label-column", metavar="NAME", help="for devices with a table: its target, or [a,b]"
    )
    add = add_action("add", "Admit one more device, or a revoked one with a new key.")
    add.add_argument("device", type=int, nargs="?", metavar="ID")
    for action, whose in ((init, "of every device"), (add, "where it differs from the kit's")):
        policy = action.add_argument_group(f"the [policy] {whose}")
        policy.add_argument("--uploads", choices=["any", "masked"], help="what may leave it")
        policy.add_argument("--max-epsilon", type=float, metavar="EPSILON", help="over all runs")
        policy.add_argument("--strategies", metavar="NAME,...", help="the only ones that may run")
        policy.add_argument(
            "--share-scores",
            action=argparse.BooleanOptionalAction,
            help="its own accuracy and class names",
        )
    add_action("revoke", "Turn a device's key away.").add_argument("device", type=int, metavar="ID")
    withdraw = add_action("withdraw", "Revoke a device, and purge what the server holds of it.")
    withdraw.add_argument("device", type=int, metavar="ID")
    withdraw.add_argument(
        "--run", type=Path, action="append", default=[], help="a run that was moved or copied"
    )
    withdraw.add_argument("--yes", action="store_true", help="do not ask")
    add_action("renew", "Sign a new server certificate, and the roster of devices.")
    add_action("start", "Run the server or the device whose folder this is.", "FOLDER")
    add_action("check", "On a device: check its data, key, connection and versions.", "FOLDER")
    status = add_action("status", "Show the devices, the running run and the certificates.")
    models = add_action("models", "On a device: list its models, and the one in service.", "FOLDER")
    for action in (status, models):
        action.add_argument("--json", action="store_true", help="print it as JSON")
    add_action("promote", "On a device: put a run's model into service.", "FOLDER", first="RUN")
    add_action("rollback", "On a device: go back to the model that served before.", "FOLDER")
    prune = add_action("prune", "Free the old runs of a device, or of a kit's server.", "FOLDER")
    prune.add_argument("--yes", action="store_true", help="delete without asking")
    for flag, what in (("--keep", "keep this run too"), ("--abandon", "give up an unfinished run")):
        prune.add_argument(flag, action="append", default=[], metavar="RUN", help=what)
    purpose = "Start a server and devices on this machine, train, and end them all."
    demo = actions.add_parser(
        "demo",
        help=purpose,
        description=purpose,
        epilog="Takes the keys of `fedweave run`. Each client of the partition becomes a device.",
    )
    demo.add_argument("--devices", type=int, metavar="N", help="3, unless the partition says")
    demo.add_argument("overrides", nargs="*", metavar="KEY=VALUE")


def _settings_help() -> str:
    groups = sorted(folder for folder in CONFIG_DIR.iterdir() if any(folder.glob("*.yaml")))
    choices = (
        f"  {group.name}={'|'.join(sorted(file.stem for file in group.glob('[!_]*.yaml')))}"
        + (
            "|<any of torchvision's>|timm:<name>|hf:<repo>|<module.Class>"
            if group.name == "model"
            else ""
        )
        for group in groups
    )
    return "\n".join(["groups:", *choices, "\ndefaults:", (CONFIG_DIR / "config.yaml").read_text()])
