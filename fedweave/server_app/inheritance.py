"""`init=RUN`: how much a new run can take over, beyond the weights that all clients start from."""

from dataclasses import dataclass, field

import numpy as np

from fedweave.datasets.cache import CachedSet
from fedweave.datasets.partition import Partition
from fedweave.datasets.partition_file import read_partition_file
from fedweave.datasets.partitioners import client_names
from fedweave.earlier_run import EarlierRun
from fedweave.errors import UsageError
from fedweave.settings.run import Settings
from fedweave.storage import load_bundle, load_facts
from fedweave.strategies.base.server import ServerHalf
from fedweave.strategies.loading import build_client_half
from fedweave.tensors import Bundle


@dataclass(frozen=True)
class Inheritance:
    own_models: bool = False  # each client starts from its model of the earlier run
    state: Bundle | None = None  # the server's, if the same method goes on
    versions: list[int] = field(default_factory=list)  # of the clients' states, likewise
    warnings: tuple[str, ...] = ()


def inheritance(
    settings: Settings, data: CachedSet, partition: Partition, strategy: ServerHalf
) -> Inheritance:
    """`strategy` has its initial state, by which the earlier run's is judged."""
    earlier = EarlierRun.open(str(settings.init))
    folder, subject = earlier.folder, f"init={settings.init}"
    facts = load_facts(folder.checkpoint) if folder.checkpoint.exists() else {}
    has_same_images = facts.get("identity", {}).get("dataset") == data.digest
    before = Partition(**read_partition_file(folder.partition))
    warnings = [f"{subject} {each}" for each in _doubts(earlier, settings, data)]
    if has_same_images and _trained_on_held_out(before, partition):
        warnings.append(f"{subject} trained on images that this run validates with.")

    is_same = has_same_images and _hold_same_rows(before, partition)
    obstacle = _obstacle_to_own_models(earlier, settings, data, partition, is_same)
    is_personal = folder.read_summary()["scored"] == "personal"
    if obstacle and is_personal:
        warnings.append(f"{subject}: {obstacle}, so all clients start from one model.")
    own_models = is_personal and not obstacle
    if own_models and not settings.dataset.is_on_devices:
        clients = range(settings.clients)
        if lacking := [each for each in clients if not folder.client_model(each).exists()]:
            warnings.append(f"{subject} has no model of clients {lacking}, which start afresh.")

    if facts and not obstacle and _is_same_method(earlier.settings, settings):
        state = load_bundle(folder.checkpoint)[0]
        if _form(state) == _form(strategy.state):
            return Inheritance(own_models, state, facts["versions"], tuple(warnings))
    if earlier.settings.dataset.is_on_devices and not folder.global_model.exists():
        raise UsageError(
            f"{subject} left its models on the devices, so only the same strategy and model, "
            "with the same devices, can start from it."
        )
    return Inheritance(own_models, warnings=tuple(warnings))


def _doubts(earlier: EarlierRun, settings: Settings, data: CachedSet) -> list[str]:
    doubts = []
    if tuple(earlier.folder.read_holdings()[0]) != data.classes:
        doubts.append("has other classes, so the head starts afresh.")
    if (size := earlier.settings.model.size) != settings.model.size:
        doubts.append(f"has model.size={size or 'null'}, and its weights suit another size less.")
    if settings.privacy.noise_multiplier:
        doubts.append("is not covered by this run's ε.")
    return doubts


def _obstacle_to_own_models(
    earlier: EarlierRun, settings: Settings, data: CachedSet, partition: Partition, same_rows: bool
) -> str | None:
    before, names = earlier.settings, client_names(data, partition, settings)
    if settings.dataset.is_on_devices:
        same_clients = before.dataset.is_on_devices and before.clients == settings.clients
    else:
        same_sites = names and names == earlier.folder.read_summary().get("client_names")
        same_clients = same_rows or bool(same_sites)
    if not same_clients or tuple(earlier.folder.read_holdings()[0]) != data.classes:
        return "its clients or its classes are not this run's"
    old, new = before.model, settings.model
    if not (new.tune == "all" or old.tune == "head" or earlier.shares_adapters_with(new)):
        return f"its clients trained weights that model.tune={new.tune} holds in common"
    return None


def _is_same_method(before: Settings, now: Settings) -> bool:
    def method(settings: Settings) -> tuple[object, ...]:
        model, strategy = settings.model, settings.strategy
        shapes = model.tune, model.rank, model.fold, model.size, settings.dataset.size
        return strategy.server, strategy.client, *shapes

    # Sums over the earlier run's images would stand in for this run's.
    return method(before) == method(now) and not build_client_half(now.strategy).needs_frozen_body


def _hold_same_rows(before: Partition, now: Partition) -> bool:
    def held(partition: Partition) -> list[list[int]]:
        parts = zip(partition.train, partition.validation, strict=True)
        return [sorted(np.concatenate(each).tolist()) for each in parts]

    return held(before) == held(now)


def _trained_on_held_out(before: Partition, now: Partition) -> bool:
    return bool(np.isin(np.concatenate(now.validation), np.concatenate(before.train)).any())


def _form(state: Bundle) -> dict[str, object]:
    return {f"{part}/{name}": t.shape for part in state for name, t in state[part].items()}
