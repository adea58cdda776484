"""Writes and maintains a kit, which has a folder for the server and one for each device."""

import ipaddress
import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from annotated_types import Ge, Le
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from pydantic import ValidationError

from fedweave.core.files import write_text
from fedweave.core.settings.values import Section
from fedweave.deployment import credentials, templates
from fedweave.engines.connection import write_connection
from fedweave.engines.programs import LOOPBACK
from fedweave.errors import DamagedFileError, UsageError
from fedweave.federation.signing.identities import ROSTER_FILE, admitted_keys
from fedweave.federation.signing.roster import Roster
from fedweave.store.device_folder import DeviceFolder, Policy
from fedweave.store.fleet_records import FleetRecords
from fedweave.store.formats import KIT
from fedweave.store.run_folder import RunFolder

MAX_DEVICES = 10_000

Port = Annotated[int, Ge(1), Le(65535)]


class ServerSettings(Section):
    connection: str  # its name for `flwr run`
    host: str
    port: Port  # for the devices
    control_port: Port  # on loopback alone
    listen: str
    policy: Policy = templates.USUAL_POLICY  # that a new device is given
    label_column: str | None = None  # if a new device is to read a table

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def control_address(self) -> str:
        return f"{LOOPBACK}:{self.control_port}"

    @classmethod
    def of(cls, address: str, connection: str, control_port: int | None) -> Self:
        parts = re.fullmatch(
            r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]*)):(\d{1,5})", address
        )
        if not parts or not 0 < int(parts[3]) < 65535:
            raise UsageError(f"--address {address} should be HOST:PORT, as the devices reach it.")
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", connection) or connection == "default":
            raise UsageError(
                f"--name {connection} should be letters, digits, - and _, and not default."
            )
        host, port = parts[1] or parts[2], int(parts[3])
        control_port = port + 1 if control_port is None else control_port
        if control_port == port or not 0 < control_port <= 65535:
            raise UsageError(f"--control-port {control_port} should be another port than {port}.")
        return cls(
            connection=connection,
            host=host,
            port=port,
            control_port=control_port,
            listen=_interface_for(host),
        )


class ServerFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "server.json"
        self.authority = path / "ca.crt"
        self.certificate = path / "server.crt"
        self.key = path / "server.key"
        self.roster = path / ROSTER_FILE
        self.flower_home = path / "flower"
        self.records = FleetRecords(path)
        self.keys = self.records.keys

    def public_key(self, client: int, revoked: bool = False) -> Path:
        return self.keys / f"{client}.{'revoked' if revoked else 'pub'}"

    def clients(self, revoked: bool = False) -> list[int]:
        return self.records.clients(revoked)

    def clients_by_key(self, revoked: bool = False) -> dict[bytes, int]:
        """Return each key's client, whose number is the name of the key's file."""
        by_key: dict[bytes, int] = {}
        for client in self.clients(revoked):
            key = credentials.read_public_key(self.public_key(client, revoked))
            if by_key.setdefault(key, client) != client and not revoked:
                raise UsageError(f"Devices {by_key[key]} and {client} have one key. Revoke either.")
        return by_key

    def settings(self) -> ServerSettings:
        try:
            content = dict(json.loads(self.config.read_bytes()))
            return ServerSettings(**KIT.upgrade(content, self.config))
        except (OSError, ValueError, TypeError, ValidationError) as error:
            raise UsageError(f"{self.config} is missing or damaged.") from error

    def write_connection(self) -> None:
        """Write Flower's connection. It holds an absolute path, so each start writes it again."""
        settings = self.settings()
        link = {"address": settings.control_address, "root-certificates": str(self.authority)}
        write_connection(self.flower_home, settings.connection, link)


class Kit:
    def __init__(self, path: Path) -> None:
        self.path = RunFolder(path).path
        self.authority_key = self.path / "authority" / "ca.key"
        self.server = ServerFolder(self.path / "server")

    @classmethod
    def create(cls, path: Path, settings: ServerSettings, devices: int) -> Self:
        if not 0 < devices <= MAX_DEVICES:
            raise UsageError(f"--devices {devices} should be from 1 to {MAX_DEVICES:,}.")
        kit = cls(path)
        if kit.path.exists() and (not kit.path.is_dir() or any(kit.path.iterdir())):
            raise UsageError(f"{kit.path} is not an empty folder, and keys are never overwritten.")
        server = kit.server
        for folder in (kit.authority_key.parent, server.path, server.keys):
            folder.mkdir(mode=0o700, parents=True)
        (kit.path / ".gitignore").write_text("*\n")  # which also keeps it out of Flower's bundle
        content = KIT.stamp(settings.model_dump())
        write_text(server.config, json.dumps(content, indent=2) + "\n")
        credentials.make_authority(kit.authority_key, server.authority)
        kit._certify()
        server.write_connection()
        _write_start_files(server.path, "server", "kit/server")
        folders = [kit._admit(client) for client in range(devices)]
        kit._sign_roster(kit._authority())
        for device in folders:
            kit._hand_roster(device)
        return kit

    @classmethod
    def open(cls, path: Path) -> Self:
        kit = cls(path)
        if not kit.server.config.exists():
            raise UsageError(f"{kit.path} is not a kit: it has no server/server.json.")
        return kit

    def renew(self) -> None:
        """Sign a new certificate for the server, and the roster as it is now."""
        self._certify()
        self._sign_roster(self._authority())

    def _certify(self) -> None:
        server = self.server
        hosts = list(dict.fromkeys([server.settings().host, LOOPBACK]))
        credentials.make_server_certificate(
            self.authority_key, server.authority, hosts, server.key, server.certificate
        )

    def next_client(self) -> int:
        return max([-1, *self.server.clients(), *self.server.clients(revoked=True)]) + 1

    def device_folder(self, client: int) -> DeviceFolder:
        return DeviceFolder(self.path / "devices" / str(client))

    def add(self, client: int, policy: Policy | None = None) -> DeviceFolder:
        """Give a key to a new client, or to one whose key was revoked.

        Without the authority's key it stays out of the roster, which `renew` then has to sign.
        """
        admitted_keys(self.server.keys)  # so that a bad key stops this before anything changes
        device = self._admit(client, policy)
        with suppress(UsageError):  # the key may be kept offline
            self._sign_roster(self._authority())
        if self.server.roster.exists():
            self._hand_roster(device)
        return device

    def can_mask(self, client: int) -> bool:
        """Say whether the roster has a device's key. A kit that has no roster yet lists all."""
        roster, admitted = Roster.load(self.server.roster, KIT), admitted_keys(self.server.keys)
        return roster is None or roster.keys.get(client) == admitted[client]

    def _admit(self, client: int, policy: Policy | None = None) -> DeviceFolder:
        server, device = self.server, self.device_folder(client)
        if not 0 <= client < MAX_DEVICES:
            raise UsageError(f"A device's number should be from 0 to {MAX_DEVICES - 1:,}.")
        if server.public_key(client).exists():
            raise UsageError(f"Device {client} has a key. Revoke that first.")
        device.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not device.config.exists():
            settings = server.settings()
            text = templates.node_config(
                client, settings.address, policy or settings.policy, settings.label_column
            )
            device.config.write_text(text, encoding="utf-8")
        shutil.copyfile(server.authority, device.authority)
        _write_start_files(device.path, "device", "device")
        _write_script(device.path / "install.sh", templates.INSTALL_SCRIPT)
        credentials.make_device_key(device.key, server.public_key(client))
        key = credentials.fingerprint(credentials.read_public_key(device.key))
        server.records.audit("admitted", device=client, key=key)
        return device

    def revoke(self, client: int) -> bool:
        """Turn a device away. False if it stays in the roster, which `renew` then has to sign."""
        if not self.server.public_key(client).exists():
            raise UsageError(f"Device {client} has no key to revoke.")
        self.server.public_key(client).replace(self.server.public_key(client, revoked=True))
        self.server.records.audit("revoked", device=client)
        try:
            self._sign_roster(self._authority())
        except UsageError:  # shutting a device out must not wait for a key that is kept offline
            return False
        return True

    def _authority(self) -> EllipticCurvePrivateKey:
        return credentials.read_authority_key(
            self.authority_key, self.server.authority, "the roster of devices"
        )

    def _sign_roster(self, authority: EllipticCurvePrivateKey) -> None:
        """List the admitted keys, for the server to show its devices."""
        file, serial = self.server.roster, time.time_ns()  # which outranks a roster that was lost
        with suppress(DamagedFileError):
            if (earlier := Roster.load(file, KIT)) is not None:
                serial = max(serial, earlier.serial + 1)
        Roster.signed(admitted_keys(self.server.keys), serial, authority).save(file, KIT)

    def _hand_roster(self, device: DeviceFolder) -> None:
        (copy := device.path / ROSTER_FILE).unlink(missing_ok=True)
        try:
            copy.hardlink_to(self.server.roster)  # or a kit grows with the square of its devices
        except OSError:
            shutil.copy(self.server.roster, copy)


def _write_start_files(folder: Path, role: str, installed_at: str) -> None:
    _write_script(folder / "start.sh", templates.START_SCRIPT)
    (folder / f"fedweave-{role}.service").write_text(templates.unit(role, installed_at))


def _write_script(file: Path, text: str) -> None:
    file.write_text(text)
    file.chmod(0o755)


def _interface_for(host: str) -> str:
    """Choose the interface to listen on: all, unless the kit is for one machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if ":" in host:
            raise UsageError(f"--address has {host}, which is not an IPv6 address.") from None
        return LOOPBACK if host == "localhost" else "0.0.0.0"
    if address.is_unspecified:
        raise UsageError(
            f"--address has {host}. Give the server's name or number, as the devices reach it."
        )
    return host if address.is_loopback else {4: "0.0.0.0", 6: "::"}[address.version]
