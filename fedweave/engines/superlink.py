"""`python -m fedweave.engines.superlink flower-superlink ...` runs a SuperLink for one user.

Flower's Control and Runtime APIs share one port, and ask nobody who they are. Whoever reaches it
can run code as the SuperLink's user. So this asks the operating system who is calling, which needs
no secret and no change to `flwr`.
"""

import os
import socket
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from fedweave.core.flower_internals import wait_for_slow_uploads

Address = tuple[str, int]

SOCKETS = Path("/proc/net/tcp")
ESTABLISHED = "01"
LOOKS = 3  # the table may skip a line while other sockets come and go
# Each of these would open a port of its own, without the check.
GRPC_SWITCHES = ("FLWR_INTERNAL_GRPC_CONTROL_API", "FLWR_INTERNAL_GRPC_FLEET_API")
FORBIDDEN = (
    b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-type: text/plain\r\n\r\n"
    b"Only the user that runs this SuperLink may call it.\n"
)


def trusted_users() -> set[int]:
    return {os.geteuid(), 0}  # root can read the server's keys anyway


def user_at(caller: Address, server: Address) -> int | None:
    """Return the user who holds the calling end of a connection within this machine, if known."""
    if not SOCKETS.exists():
        return _user_by_process(caller, server)
    wanted = [_as_listed(caller), _as_listed(server), ESTABLISHED]
    for _ in range(LOOKS):
        with SOCKETS.open() as table:
            for fields in map(str.split, table):
                # A socket that its owner has closed has no inode, and is listed as root's.
                if fields[1:4] == wanted and fields[9] != "0":
                    return int(fields[7])
    return None


def _as_listed(address: Address) -> str:
    return f"{int.from_bytes(socket.inet_aton(address[0]), sys.byteorder):08X}:{address[1]:04X}"


def _user_by_process(caller: Address, server: Address) -> int | None:
    """Search the processes that this user may inspect, where there is no table, as on macOS."""
    for pid in reversed(psutil.pids()):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if any((c.laddr, c.raddr) == (caller, server) for c in process.net_connections("tcp4")):
                return int(process.uids().effective)
    return None


class OwnerOnly(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """Serves HTTP to trusted users, and parses nothing that another sends."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        ends = [transport.get_extra_info(end) for end in ("peername", "sockname")]
        self._is_trusted = all(ends) and user_at(*ends) in trusted_users()

    def data_received(self, data: bytes) -> None:
        if self._is_trusted:
            super().data_received(data)
        elif not self.transport.is_closing():
            self.transport.write(FORBIDDEN)
            self.transport.close()


def main() -> None:
    for switch in GRPC_SWITCHES:
        os.environ.pop(switch, None)
    del sys.argv[0]
    wait_for_slow_uploads()
    (program,) = entry_points(group="console_scripts", name="flower-superlink")
    with patch.object(uvicorn, "run", partial(uvicorn.run, http=OwnerOnly)):
        program.load()()


if __name__ == "__main__":
    main()
