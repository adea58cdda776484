"""Runs a kit's server: a SuperLink on loopback that knows the admitted keys, and the gateway."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import uvicorn
from filelock import FileLock
from flwr.proto import control_pb2 as control

from fedweave import __version__
from fedweave.core.files import close_to_others
from fedweave.core.flower_internals import control_client
from fedweave.deployment.gateway import Gateway
from fedweave.deployment.kit import ServerFolder
from fedweave.engines.programs import flower_environment, is_listening, running_superlink
from fedweave.errors import RunError, UsageError
from fedweave.store.fleet_records import NODE_NAME, SERVER_VARIABLE

GRACE_SECONDS, STOP_SECONDS = 1, 10


def serve_devices(server: ServerFolder) -> None:
    settings = server.settings()
    if is_listening(settings.control_port):
        raise UsageError(f"Port {settings.control_port} is in use. Is the server running already?")
    close_to_others(server.path)
    server.write_connection()
    # No database: keys are registered at each start, and all that a resume needs is in the run.
    options = [
        *("--ssl-ca-certfile", str(server.authority), "--ssl-certfile", str(server.certificate)),
        *("--ssl-keyfile", str(server.key), "--enable-supernode-auth"),
    ]
    environment = flower_environment(os.environ, server.flower_home)
    environment[SERVER_VARIABLE] = str(server.path)
    server.records.forget_runs()
    with (
        _bind(settings.listen, settings.port) as port,
        running_superlink(settings.control_port, options, environment) as superlink,
    ):
        if not register_keys(server):
            raise RunError("The SuperLink did not start.")
        gateway = uvicorn.Config(
            Gateway(server).app(),
            ssl_certfile=server.certificate,
            ssl_keyfile=server.key,
            log_level="warning",
            server_header=False,
            lifespan="off",
        )
        with serving(gateway, port):
            server.records.audit("server_started", fedweave=__version__)
            print(f"Serving {len(server.clients())} devices at {settings.address}.", flush=True)
            raise RunError(f"The SuperLink ended with code {superlink.wait()}.")


@contextmanager
def serving(config: uvicorn.Config, port: socket.socket) -> Iterator[None]:
    """Serve in a thread, and stop it. An event loop that outlives the interpreter crashes it."""
    config.timeout_graceful_shutdown = GRACE_SECONDS
    logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
    server = uvicorn.Server(config)
    port.listen()
    thread = threading.Thread(target=server.run, args=([port],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True
        thread.join(STOP_SECONDS)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """Leave out the traceback of each poll that is still held when the server stops."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def register_keys(server: ServerFolder) -> bool:
    """Make the SuperLink admit the kit's keys and no others. False if it is not running.

    Each key is registered under its device's number, which a ServerApp then holds it to.
    """
    address = server.settings().control_address
    client = control_client(address, server.authority)
    try:
        with FileLock(server.path / ".lock"), client:
            nodes = client.ListNodes(control.ListNodesRequest()).nodes_info
            known = {node.public_key: node.node_id for node in nodes if not node.unregistered_at}
            admitted = server.clients_by_key()
            for key in known.keys() - admitted:
                client.UnregisterNode(control.UnregisterNodeRequest(node_id=known[key]))
            for key in admitted.keys() - known:
                name = f"{NODE_NAME}{admitted[key]}"
                client.RegisterNode(control.RegisterNodeRequest(public_key=key, name=name))
    except httpx.ConnectError:
        return False
    except httpx.HTTPError as error:
        raise RunError(f"The SuperLink at {address} did not take the keys: {error}") from error
    return True


def _bind(interface: str, port: int) -> socket.socket:
    """Bind the port without listening yet, so that no device comes before its key is registered."""
    bound = socket.socket(
        socket.AF_INET6 if ":" in interface else socket.AF_INET,
        socket.SOCK_STREAM,
        socket.IPPROTO_TCP,
    )
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((interface, port))
    except OSError as error:
        bound.close()
        raise UsageError(f"Port {port} cannot be used: {error.strerror}.") from error
    return bound
