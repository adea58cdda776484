"""A kit's server whose one port is tapped: `python -m tests.support.tap SERVER_FOLDER TAP_FOLDER`.

It records every call that a device makes. Files in the tap's folder hold a device's replies back,
so that a test can kill a process at an exact step.
"""

import asyncio
import pickle
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import httpx
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.supercore.inflatable.inflatable_object import get_object_id, iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedweave.cli.main import main
from fedweave.deployment.gateway import Gateway

STEP_OF_TRAINING = re.compile(rb'"purpose":"train","round":(\d+)\}[^{}]*\},"step":"(\w+)"')


class Tap:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(exist_ok=True)

    def trap(self, client, step, server_round):
        """While this file exists, the device's answer to that step waits. Then it is lost."""
        return self.folder / f"trap-{client}-{step}-{server_round}"

    def brake(self, client):
        """While this file exists, the device's replies wait."""
        return self.folder / f"brake-{client}"

    def calls(self):
        """The device, the name and the body of every call so far."""
        return [record[:3] for record in self._records()]

    def _records(self):
        return [pickle.loads(file.read_bytes()) for file in sorted(self.folder.glob("*.call"))]

    def replies(self):
        """Each message that has come whole, with its device."""
        trees, pieces = {}, defaultdict(bytearray)
        for client, call, body, offset in self._records():
            if call == "push-messages":
                announced = PushMessagesRequest.FromString(body).message_object_trees
                trees |= {tree.object_id: (client, tree) for tree in announced}
            elif call == "push-object":
                piece = PushObjectRequest.FromString(body)
                end = offset + len(piece.object_content)
                pieces[piece.object_id][offset:end] = piece.object_content
        parts = {key: bytes(each) for key, each in pieces.items() if get_object_id(each) == key}
        whole = []
        for name, (client, tree) in trees.items():
            if (needed := {each.object_id for each in iterate_object_tree(tree)}) <= parts.keys():
                contents = {key: parts[key] for key in needed}
                whole.append((client, inflate_object_from_contents(name, contents)))
        return whole

    def clear(self):
        for file in self.folder.glob("*.call"):
            file.unlink()


def tapped_gateway(tap):
    sprung = defaultdict(list)  # the traps of each device's latest request

    class TappedGateway(Gateway):
        async def _forward(self, call, request, body, client):
            offset = int(request.query_params.get("offset", 0))
            record = tap.folder / f"{time.time_ns()}.partial"
            record.write_bytes(pickle.dumps((client, call, body, offset)))
            record.rename(record.with_suffix(".call"))
            while call == "push-messages" and tap.brake(client).exists():
                await asyncio.sleep(0.05)
            for trap in sprung[client] if call == "push-messages" else ():
                if trap.exists():
                    trap.with_suffix(".reached").touch()
                    while trap.exists():
                        await asyncio.sleep(0.05)
                    raise httpx.ReadError("lost")
            answer = await super()._forward(call, request, body, client)
            for server_round, step in STEP_OF_TRAINING.findall(answer.content):
                sprung[client].append(tap.trap(client, step.decode(), int(server_round)))
            return answer

    return TappedGateway


if __name__ == "__main__":
    with patch("fedweave.deployment.server.Gateway", tapped_gateway(Tap(sys.argv[2]))):
        sys.exit(main(["deploy", "start", sys.argv[1]]))
