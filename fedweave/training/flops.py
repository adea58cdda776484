"""Counts the floating-point operations of a forward pass.

torch's own counter imports its compiler, which would add seconds to the start of every run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fedweave.datasets.batches.examples import Examples
from fedweave.models.model import Model
from fedweave.models.tracing import keeping_random_streams
from fedweave.training.work import Flops


@torch.no_grad()
def count_flops(model: Model) -> Flops:
    network, noise = model.network, torch.from_numpy(model.inputs.noise(1))
    ((inputs, _),) = Examples.of(noise, torch.zeros(1), model.mean, model.std).batches(1)
    was_training = network.training
    with keeping_random_streams(), _Counter() as counter:
        network.eval().body(inputs)
    network.train(was_training)
    return Flops(2 * counter.products, 2 * network.head.in_features * network.head.out_features)


class _Counter(TorchFunctionMode):
    products = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in (*args, *(kwargs or {}).values()) if torch.is_tensor(each)]
        match getattr(func, "__name__", ""):
            case "conv1d" | "conv2d" | "conv3d":
                self.products += result.numel() * tensors[1].shape[1:].numel()
            case "linear" | "matmul" | "mm" | "bmm":
                self.products += result.numel() * tensors[0].shape[-1]
            case "addmm" | "baddbmm":
                self.products += result.numel() * tensors[1].shape[-1]
            case "scaled_dot_product_attention":
                self.products += (tensors[0].numel() + result.numel()) * tensors[1].shape[-2]
            case "multi_head_attention_forward":  # tokens × examples × width
                queries, keys = tensors[:2]
                projections = 2 * (queries.numel() + keys.numel()) * queries.shape[-1]
                self.products += projections + 2 * queries.numel() * len(keys)
        return result
