"""Gathers and words what `fedweave deploy status` tells of a kit."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import httpx
from flwr.proto.control_pb2 import ListNodesRequest
from tabulate import tabulate

from fedweave import __version__
from fedweave.core.flower_internals import control_client
from fedweave.core.settings.values import shorten
from fedweave.deployment.credentials import expiry_of
from fedweave.deployment.kit import ServerFolder
from fedweave.errors import UsageError
from fedweave.store.formats import KIT
from fedweave.store.outcomes import OUTCOMES
from fedweave.store.run_folder import RunFolder

NOTED = ("name", "last_seen", "version", "images", "last_error", "last_error_time", "decision")
RENEW_WITHIN_DAYS = 30


def read_status(server: ServerFolder) -> dict[str, Any]:
    online, admitted = online_clients(server), set(server.clients())

    def of_device(client: int) -> dict[str, Any]:
        noted = server.records.device(client)
        state = {"revoked": client not in admitted, "online": client in (online or ())}
        return {"device": client, **state, **{key: noted.get(key) or None for key in NOTED}}

    certificates = {"server": server.certificate, "authority": server.authority}
    return {
        "format": KIT.version,
        "address": server.settings().address,
        "running": online is not None,
        "version": __version__,
        "devices": list(map(of_device, sorted({*admitted, *server.clients(revoked=True)}))),
        "runs": [_progress(RunFolder(path)) for path in server.records.running()],
        "certificates": {name: expiry_of(file).isoformat() for name, file in certificates.items()},
    }


def in_words(status: dict[str, Any]) -> str:
    state = "is running" if status["running"] else "is not running"
    headers = ("Device", "Name", "State", "Last seen", "Version", "Images", "Last error")
    runs = [
        f"The run in {run['folder']} has done round {run['round']} of {run['rounds']}."
        for run in status["runs"]
    ]
    return "\n".join(
        [
            f"The server at {status['address']} {state}. It has fedweave {status['version']}.\n",
            tabulate(map(_row, status["devices"]), headers, disable_numparse=True) + "\n",
            *_decisions(status["devices"]),
            *(runs or ["No run is going."]),
            *(_expiry(name, date) for name, date in status["certificates"].items()),
        ]
    )


def online_clients(server: ServerFolder) -> set[int] | None:
    """Return the clients that are online, or None if the server is not running."""
    with (
        suppress(httpx.TransportError),
        control_client(server.settings().control_address, server.authority) as client,
    ):
        nodes = client.ListNodes(ListNodesRequest()).nodes_info
        keys = {node.public_key for node in nodes if node.status == "online"}
        return {client for key, client in server.clients_by_key().items() if key in keys}
    return None


def _progress(run: RunFolder) -> dict[str, Any]:
    with suppress(UsageError, OSError):  # its folder may have been moved
        done = sum(1 for _ in run.read_metrics())
        return {"folder": str(run.path), "round": done, "rounds": run.read_settings().rounds}
    return {"folder": str(run.path), "round": None, "rounds": None}


def _row(device: dict[str, Any]) -> list[object]:
    state = "revoked" if device["revoked"] else "online" if device["online"] else "offline"
    images = device["images"] and sum(device["images"].values())
    error = device["last_error"] and f"{_ago(device['last_error_time'])}: {device['last_error']}"
    seen = _ago(device["last_seen"]) if device["last_seen"] else "never"
    known = device["device"], device["name"], state, seen, device["version"], images
    return [*known, error and shorten(error, 120)]


def _decisions(devices: list[dict[str, Any]]) -> Iterator[str]:
    """Say what the devices did with the model of the last run that each was in."""
    alike = defaultdict(list)
    for device in devices:
        if (decision := device["decision"]) and not device["revoked"]:
            alike[decision["run"], decision["folder"], decision["outcome"]].append(device["device"])
    for (run, folder, outcome), numbers in sorted(alike.items()):
        who = ", ".join(map(str, numbers))
        yield f"After {folder} ({run}), device {who} {OUTCOMES[outcome]}."


def _ago(time: str) -> str:
    seconds = max(0, (datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds())
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"


def _expiry(name: str, date: str) -> str:
    days = (datetime.fromisoformat(date) - datetime.now(UTC)).days
    when = f"expires on {date[:10]}, in {days} days" if days >= 0 else f"expired on {date[:10]}"
    remedy = "Run `fedweave deploy renew`." if name == "server" else "Write a new kit."
    return f"The {name}'s certificate {when}." + (f" {remedy}" if days < RENEW_WITHIN_DAYS else "")
