"""Averages uploads with client-level differential privacy (McMahan et al., 2018).

    θ ← θ + (Σ_k clip(θ_k − θ, C) + N(0, z²C²)) / (q · clients)

Each client takes part with probability q. Adding or removing one moves the sum by at most C.
Both the draw of the clients and the noise come from the operating system: whoever knew the seed
could take the noise off again, and would gain nothing from not knowing who took part.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import compress

from fedweave.core.tensors import Packing, Tensors
from fedweave.federation.strategy import Strategy, Upload
from fedweave.training.mechanisms import secret_normal, secret_uniform

UNPAID = "unpaid"  # in a round's record: the clients that were not asked, for want of budget


def sample_in_secret(candidates: Sequence[int], rate: float) -> list[int]:
    return list(compress(candidates, secret_uniform(len(candidates)) < rate))


def private_upload(
    strategy: Strategy, uploads: Sequence[Upload], expected: float, noise: float
) -> Upload:
    """Make the one upload that the strategy sees, so that all it does is post-processing."""
    sent = strategy.send_to_each([0])[0]
    trained = (upload.returned["model"] for upload in uploads)
    mean = noisy_average(sent["model"], trained, expected, noise, strategy.privacy.clip)
    return Upload(0, 1, math.nan, sent, {"model": mean})


def noisy_average(
    current: Tensors, trained: Iterable[Tensors], expected: float, noise: float, clip: float
) -> Tensors:
    """Clip, sum and noise the changes, and divide by the `expected` number of clients.

    The true number is itself a secret.
    """
    packing = Packing(current, current)
    start = packing.pack(current).double()
    total = noise * clip * secret_normal(packing.size)
    for model in trained:
        change = packing.pack(model) - start
        total += change / max(1.0, float(change.norm()) / clip)
    return packing.unpack(start + total / expected)
