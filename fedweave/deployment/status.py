"""Gathers and words what `fedweave deploy status` tells of a kit."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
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
from fedweave.store.fleet_records import why_away
from fedweave.store.formats import KIT
from fedweave.store.outcomes import describe_outcome
from fedweave.store.run_folder import RunFolder
from fedweave.store.waits import Wait, describe_waits, read_waits

NOTED = ("name", "last_seen", "version", "images", "last_error", "last_error_time", "decision")
RENEW_WITHIN_DAYS = 30


def read_status(server: ServerFolder) -> dict[str, Any]:
    online, admitted = online_clients(server), set(server.clients())

    def of_device(client: int) -> dict[str, Any]:
        noted = server.records.device(client)
        state: dict[str, Any] = {
            "revoked": client not in admitted,
            "online": client in (online or ()),
        }
        state |= {"away_until": noted["away_until"] if why_away(noted) else None}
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
    runs = [line for run in status["runs"] for line in _of_run(run)]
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
    known = {"folder": str(run.path), "waiting": list(map(asdict, read_waits(run.path)))}
    with suppress(UsageError, OSError):  # its folder may have been moved
        done = sum(1 for _ in run.read_metrics())
        has_begun = run.summary.exists() and run.read_summary()["status"] != "starting"
        return known | {"round": done, "rounds": run.expected_rounds(done) if has_begun else None}
    return known | {"round": None, "rounds": None}


def _of_run(run: dict[str, Any]) -> Iterator[str]:
    of = f" of {run['rounds']}" if run["rounds"] else ""
    state = f"has done round {run['round']}{of}" if run["round"] else "has done no round yet"
    yield f"The run in {run['folder']} {state}."
    if run["waiting"]:
        yield describe_waits([Wait(**each) for each in run["waiting"]])


def _row(device: dict[str, Any]) -> list[object]:
    state = "revoked" if device["revoked"] else "online" if device["online"] else None
    state = state or why_away(device) or "offline"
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
        yield f"After {folder} ({run}), {describe_outcome(outcome, who, len(numbers))}."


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
