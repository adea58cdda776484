"""Whose models a run's clients ended up with, from its mixing weights."""

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.groups import group_of
from fedweave.reports.entries import Entry


def peer_weight(run: Entry) -> float | None:
    """The sum of a mix's weights on other clients, averaged over the clients."""
    peers = _peer_weights(run)
    return None if peers is None else float(peers.sum(axis=1).mean())


def in_group_share(run: Entry) -> float | None:
    """Of all the weight on peers, the share on those of a client's own hidden group."""
    peers = _peer_weights(run)
    if peers is None or not peers.sum():
        return None
    scheme = run.folder.read_settings().partition
    if len(scheme.group_sizes) == 1:
        return None
    groups = np.array([group_of(client, len(peers), scheme) for client in range(len(peers))])
    return float(peers[groups[:, None] == groups].sum() / peers.sum())


def _peer_weights(run: Entry) -> NDArray[np.float64] | None:
    if run.mixing is None:
        return None
    weights = run.mixing.astype(np.float64)
    np.fill_diagonal(weights, 0)
    return weights
