"""The gateway's thread."""

import asyncio
import socket
import threading

import uvicorn

from fedweave.deployment.server import serving


def test_its_thread_ends_with_the_server_although_a_request_is_open():
    was_asked = threading.Event()

    async def never_answer(_scope, _receive, _send):
        was_asked.set()
        await asyncio.Event().wait()

    config = uvicorn.Config(never_answer, lifespan="off", interface="asgi3", log_config=None)
    before = set(threading.enumerate())
    with socket.socket() as port, socket.socket() as device:
        port.bind(("127.0.0.1", 0))
        with serving(config, port):
            device.connect(port.getsockname())
            device.sendall(b"GET / HTTP/1.1\r\nHost: server\r\n\r\n")
            assert was_asked.wait(60)
        assert set(threading.enumerate()) <= before
