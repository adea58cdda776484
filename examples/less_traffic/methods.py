import math

import torch

from fedweave.strategies import ClientHalf, Codec, ServerHalf


class TopK(Codec):  # sends the largest hundredth of a change, and owes the rest
    def encode(self, change, memory, random):
        owed = torch.cat([change[n].flatten() for n in sorted(change)]) + memory.get("owed", 0)
        at = owed.abs().topk(math.ceil(len(owed) / 100)).indices
        return {"at": at.int(), "values": owed[at]}, {"owed": owed.index_fill(0, at, 0)}

    def decode(self, payload, schema):
        sizes = [schema[n].numel() for n in sorted(schema)]
        flat = torch.zeros(sum(sizes)).put_(payload["at"].long(), payload["values"])
        return {n: flat.split(sizes)[at].view_as(schema[n]) for at, n in enumerate(sorted(schema))}


def corner(name, tensor, client):  # a client has all, a half or a quarter of each hidden layer
    rows, *rest = [slice(math.ceil(size / 2 ** (client % 3))) for size in tensor.shape[:2]]
    return (slice(None) if name.startswith("head.") else rows, *([] if "conv1" in name else rest))


class Nested(ServerHalf):  # HeteroFL: each weight is the mean over the clients that hold it
    def initial_state(self):
        return {"model": dict(self.initial)}

    def send(self, client):
        return {"model": {n: t[corner(n, t, client)] for n, t in self.state["model"].items()}}

    upload_form_of = send

    def update(self, uploads):
        for name, old in self.state["model"].items():
            total, weight = torch.zeros_like(old), torch.zeros_like(old)
            for up in uploads:
                total[corner(name, old, up.client)] += up.examples * up.returned["model"][name]
                weight[corner(name, old, up.client)] += up.examples
            self.state["model"][name] = torch.where(weight > 0, total / weight, old)


class NestedClient(ClientHalf):
    def model(self, learner, received, state):  # units of zeros stay zero under ReLU and SGD
        model = {name: torch.zeros_like(each) for name, each in learner.weights().items()}
        for name, part in received["model"].items():
            model[name][corner(name, model[name], learner.client)] = part
        return model

    def train(self, learner, received, state):
        learner.load(self.model(learner, received, state))
        learner.fit(effort=1 / 4 ** ((client := learner.client) % 3))
        return {"model": {n: t[corner(n, t, client)] for n, t in learner.weights().items()}}, {}
