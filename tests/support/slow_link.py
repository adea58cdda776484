"""A poor link between one device and its server, on loopback. It can also be a proxy.

The sender's socket takes megabytes before the link has carried them, as a buffering proxy does.
"""

import asyncio
import re
import ssl
import threading
import time
from contextlib import suppress

from fedweave.engines.programs import LOOPBACK

PACKET_BYTES, UNLIMITED_BYTES = 4096, 2**18
TOO_LARGE = b"HTTP/1.1 413 Content Too Large\r\ncontent-length: 0\r\n\r\n"


class Direction:
    """Carries `mbit` megabits a second for all connections together, or any number if it is 0."""

    def __init__(self, mbit):
        self.mbit, self.bytes, self._busy_until = mbit, 0, 0.0

    async def carry(self, size):
        if self.mbit:
            now = time.monotonic()
            # A little credit makes up for sleeps that end late.
            self._busy_until = max(self._busy_until, now - 0.02) + 8e-6 * size / self.mbit
            await asyncio.sleep(self._busy_until - now)
        self.bytes += size


class SlowLink:
    """Passes TCP from its `port` to `server_port`, while its `with` block lasts.

    `delay` is the seconds in each direction. Rates, the delay and limits may change at any time.
    """

    def __init__(self, server_port, mbit=0, delay=0, host=LOOPBACK):
        self._host = host
        self.up, self.down, self.delay = Direction(mbit), Direction(mbit), delay
        self._server_port, self._writers, self._back_at = server_port, set(), 0.0
        self._to_device = self._to_server = None  # TLS contexts

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._listen(started)))
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_):
        self.cut()
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    @property
    def address(self):
        return f"{self._host}:{self.port}"

    def cut(self, seconds=0):
        """Break every connection, and take no new one for so long."""
        self._back_at = time.monotonic() + seconds
        self._loop.call_soon_threadsafe(lambda: [w.transport.abort() for w in set(self._writers)])

    async def _listen(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._serve, self._host, 0, ssl=self._to_device)
        self.port = server.sockets[0].getsockname()[1]
        started.set()
        await self._stop.wait()
        server.close()

    async def _serve(self, from_device, to_device):
        writers = {to_device}
        with suppress(OSError, EOFError, asyncio.CancelledError):
            if time.monotonic() >= self._back_at:
                await self._greet(from_device, to_device)
                from_server, to_server = await asyncio.open_connection(
                    LOOPBACK, self._server_port, ssl=self._to_server
                )
                writers.add(to_server)
                self._writers |= writers
                await asyncio.gather(
                    self._pass(self._requests(from_device, to_device), to_server, self.up),
                    self._pass(_packets(from_server, self.down), to_device, self.down),
                )
        self._writers -= writers
        for writer in writers:
            writer.transport.abort()

    async def _greet(self, from_device, to_device):
        """Do what comes before the link calls the server."""

    def _requests(self, from_device, to_device):
        return _packets(from_device, self.up)

    async def _pass(self, packets, writer, direction):
        under_way = asyncio.Queue()

        async def receive():
            with suppress(OSError, EOFError):
                async for packet in packets:
                    await direction.carry(len(packet))
                    under_way.put_nowait((time.monotonic() + self.delay, packet))
            under_way.put_nowait(None)

        receiving = asyncio.create_task(receive())
        try:
            while item := await under_way.get():
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
                await writer.drain()
        finally:
            receiving.cancel()
            writer.close()


class Proxy(SlowLink):
    """An HTTP proxy that takes every host for the server, and notes what it is `asked`."""

    def __init__(self, server_port, mbit=0):
        super().__init__(server_port, mbit)
        self.asked = set()

    async def _greet(self, from_device, to_device):
        method, host, _ = (await from_device.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
        self.asked.add(f"{method} {host}")
        to_device.write(b"HTTP/1.1 200 OK\r\n\r\n")


class Balancer(SlowLink):
    """A load balancer that ends TLS with the server's certificate, and limits a request's body."""

    def __init__(self, server, largest_body):
        super().__init__(server.settings().port)
        self.largest_body = largest_body
        self._to_device = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._to_device.load_cert_chain(server.certificate, server.key)
        self._to_server = ssl.create_default_context(cafile=server.authority)

    async def _requests(self, from_device, to_device):
        while True:
            head = await from_device.readuntil(b"\r\n\r\n")
            stated = re.search(rb"content-length: (\d+)", head.lower())
            body = await from_device.readexactly(int(stated[1]) if stated else 0)
            if len(body) > self.largest_body:
                to_device.write(TOO_LARGE)
            else:
                yield head + body


async def _packets(reader, direction):
    while packet := await reader.read(PACKET_BYTES if direction.mbit else UNLIMITED_BYTES):
        yield packet
