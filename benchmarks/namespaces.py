"""Puts each device into a network namespace of its own, behind a link with delay. Linux only."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from tests.support.slow_link import SlowLink

SERVER = "10.77.255.1"  # which exists only in these namespaces
INSIDE = "FEDWEAVE_IN_NAMESPACE"


def isolate() -> None:
    """Start this program again without a network. There it may make links, and needs no root."""
    if not os.environ.get(INSIDE):
        unshare = "unshare --map-root-user --net --pid --fork --mount-proc --kill-child"
        # The shell stays, since a namespace's first process must reap its orphans.
        command = [*unshare.split(), "sh", "-c", '"$@"; exit $?', "sh", *sys.orig_argv]
        os.execvpe("unshare", command, os.environ | {INSIDE: "1"})
    _ip("link set lo up", f"address add {SERVER}/32 dev lo")


@dataclass(frozen=True)
class Line:
    """Joins one device's namespace to the server's: a veth pair, and then the delay."""

    name: str
    enter: list[str]  # the words before a command that is to run on the device
    link: SlowLink

    def carried(self) -> tuple[int, int]:
        """Count the bytes down and up so far, with all headers from Ethernet's on."""
        counters = psutil.net_io_counters(pernic=True)[self.name]
        return counters.bytes_sent, counters.bytes_recv

    def plug(self, is_in: bool) -> None:
        """Plug the cable in or pull it, after which packets vanish without a word."""
        _ip(f"link set {self.name} {'up' if is_in else 'down'}")


@contextmanager
def line_for(client: int, server_port: int, mbit: float, delay: float) -> Iterator[Line]:
    name, net = f"device{client}", f"10.77.{client}"
    keep = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # until its input is closed
    with (
        subprocess.Popen(keep, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper,
        SlowLink(server_port, mbit, delay, SERVER) as link,
    ):
        assert keeper.stdout
        keeper.stdout.readline()
        enter = ["nsenter", "--net", "--target", str(keeper.pid)]
        _ip(
            f"link add name {name} type veth peer name uplink netns {keeper.pid}",
            *(f"address add {net}.1/24 dev {name}", f"link set {name} up"),
        )
        _ip(
            *("link set lo up", f"address add {net}.2/24 dev uplink", "link set uplink up"),
            f"route add {SERVER} via {net}.1",
            enter=enter,
        )
        yield Line(name, enter, link)


def _ip(*commands: str, enter: list[str] | None = None) -> None:
    ip = [*(enter or ()), "ip", "-batch", "-"]
    subprocess.run(ip, input="\n".join(commands) + "\n", text=True, check=True)
