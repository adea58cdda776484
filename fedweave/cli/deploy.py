"""`fedweave deploy`: writes, checks and starts a kit and its devices."""

import json
import shlex
import sys
from argparse import Namespace

from pydantic import ValidationError

from fedweave.cli import service
from fedweave.client_app.strategy_names import check_names
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.core.settings.values import explain
from fedweave.deployment.kit import Kit, ServerFolder, ServerSettings
from fedweave.errors import RunError, UsageError
from fedweave.store.device_folder import DeviceFolder, Policy
from fedweave.store.run_folder import RunFolder

DEMO_DEVICES = 3


def main(options: Namespace) -> None:
    actions = {
        "init": _init,
        "add": _add,
        "revoke": _revoke,
        "withdraw": _withdraw,
        "renew": _renew,
        "start": _start,
        "check": _check,
        "status": _status,
        "demo": _demo,
        "models": service.models,
        "promote": service.promote,
        "rollback": service.rollback,
        "prune": service.prune,
    }
    try:
        actions[options.action](options)
    except OSError as error:
        raise UsageError(
            f"{error.filename or getattr(options, 'folder', 'demo')}: {error.strerror}."
        ) from error


def _init(options: Namespace) -> None:
    settings = ServerSettings.of(options.address, options.name, options.control_port)
    try:
        DatasetSettings(name="table", label_column=options.label_column)
    except ValidationError as error:
        raise UsageError(explain(error, "dataset")) from error
    of_devices = {"policy": _policy(options, settings.policy), "label_column": options.label_column}
    settings = settings.model_copy(update=of_devices)
    kit = Kit.create(options.folder, settings, options.devices)
    print(
        f"Wrote a kit for {options.devices} devices into {kit.path}.",
        f"Move each folder in {kit.path / 'devices'} to its device. Then, on the server:",
        f"  {shlex.quote(str(kit.server.path / 'start.sh'))} &",
        f"  export FLWR_HOME={shlex.quote(str(kit.server.flower_home))}",
        f"  fedweave run engine=flower engine.connection={settings.connection}",
        sep="\n",
    )


def _add(options: Namespace) -> None:
    kit = Kit.open(options.folder)
    client = kit.next_client() if options.device is None else options.device
    usual, config = kit.server.settings().policy, kit.device_folder(client).config
    if config.exists() and _policy_keys(options):
        raise UsageError(f"{config} is kept as it is. Change the policy there.")
    folder = kit.add(client, _policy(options, usual))
    print(f"Device {client} is admitted {_tell_server(kit)}. Move {folder.path} to it.")
    if not kit.can_mask(client):
        print(f"It can join masked runs once a new roster is signed. {_how_to_sign(kit, options)}")


def _how_to_sign(kit: Kit, options: Namespace) -> str:
    return f"With {kit.authority_key} in place, run: fedweave deploy renew {options.folder}"


def _policy_keys(options: Namespace) -> dict[str, object]:
    given = {key: getattr(options, key) for key in Policy.model_fields}
    return {key: value for key, value in given.items() if value is not None}


def _policy(options: Namespace, usual: Policy) -> Policy:
    try:
        policy = Policy.model_validate(dict(usual) | _policy_keys(options))
    except ValidationError as error:
        raise UsageError(explain(error, "policy")) from error
    check_names(policy)
    return policy


def _revoke(options: Namespace) -> None:
    kit = Kit.open(options.folder)
    is_off_roster = kit.revoke(options.device)
    print(f"Device {options.device} is turned away {_tell_server(kit)}.")
    if not is_off_roster:
        print(
            "The other devices count it as one of the fleet until a new roster is signed. "
            + _how_to_sign(kit, options)
        )


def _withdraw(options: Namespace) -> None:
    from fedweave.cli import withdraw

    withdraw.main(options, _revoke)


def _renew(options: Namespace) -> None:
    Kit.open(options.folder).renew()
    print("The server has a new certificate. Restart it; the devices need no change.")


def _start(options: Namespace) -> None:
    path = RunFolder(options.folder).path
    if ServerFolder(path).config.exists():
        from fedweave.deployment.server import serve_devices

        serve_devices(ServerFolder(path))
    else:
        from fedweave.deployment.node import run_device

        run_device(DeviceFolder.open(path))


def _check(options: Namespace) -> None:
    from fedweave.deployment.check import DeviceCheck

    if not DeviceCheck(DeviceFolder.open(RunFolder(options.folder).path)).run():
        raise RunError("This device is not ready.")


def _status(options: Namespace) -> None:
    from fedweave.deployment.status import in_words, read_status

    status = read_status(Kit.open(options.folder).server)
    text = json.dumps(status, indent=2) if options.json else in_words(status)
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _demo(options: Namespace) -> None:
    from fedweave.conf.compose import composing_new
    from fedweave.deployment.demo import run_demo

    clients = [f"clients={options.devices}"] if options.devices is not None else []
    with composing_new([*clients, *options.overrides], DEMO_DEVICES, "demo") as settings:
        run_demo(settings)


def _tell_server(kit: Kit) -> str:
    from fedweave.deployment.server import register_keys

    return "from now on" if register_keys(kit.server) else "from the server's next start"
