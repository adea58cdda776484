"""Works out what a run takes over from `init=RUN`, beyond the weights that all start from."""

from dataclasses import dataclass, field

import numpy as np

from fedweave.core.settings.run import Settings
from fedweave.core.tensors import Bundle
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partition_file import read_partition_file
from fedweave.errors import UsageError
from fedweave.models.class_change import ClassChange
from fedweave.models.earlier_run import EarlierRun
from fedweave.store.participants import remaining_participants
from fedweave.store.run_folder import RunFolder
from fedweave.store.splits import Use
from fedweave.store.tensor_files import load_bundle
from fedweave.strategies.base.membership import MisfitError, carry_over
from fedweave.strategies.base.server import ServerHalf
from fedweave.strategies.loading import build_client_half

ONE_MODEL = "all clients start from one model"


@dataclass(frozen=True)
class Inheritance:
    run_options: dict[str, object] = field(default_factory=dict)  # what the clients must know
    state: Bundle | None = None  # the server's, if the same method goes on
    versions: list[int] = field(default_factory=list)  # of the clients' states, likewise
    warnings: tuple[str, ...] = ()


def inheritance(
    settings: Settings,
    data: DataMetadata,
    partition: Partition,
    client_names: list[str],
    strategy: ServerHalf,
) -> Inheritance:
    """Compare the earlier run with this one, whose `strategy` is in its initial state."""
    earlier, subject = EarlierRun.of(settings), f"init={settings.init}"
    served, summary = earlier.served, earlier.folder.read_summary()
    change = _class_change(earlier, settings, data)
    warnings = [f"{subject} {each}" for each in _doubts(earlier, settings, change)]

    difference = (
        _why_other_clients(earlier, settings, data, partition, client_names)
        or (None if change else _why_new_head(settings))
        or _why_other_weights(earlier, settings)
    )
    is_personal = summary["scored"] == "personal"
    if difference and is_personal:
        warnings.append(f"{subject}: {difference}, so {ONE_MODEL}.")
    # A client has fitted its own model without noise, and would upload what is in it.
    own_models = is_personal and not difference and not settings.privacy.per_record
    saved = set(served.personal_clients())
    # Devices look for their own models, and say so if they find none.
    if own_models and data.digest and (lacking := sorted(set(range(settings.clients)) - saved)):
        warnings.append(f"{subject} has no model of clients {lacking}, which start afresh.")
    options = {"own_start": own_models, "init_round": None if served.is_best else "last"}

    obstacle = difference or _why_other_method(earlier.settings, settings)
    if change and not obstacle:
        try:
            state, versions = _carried_over(earlier, settings, strategy, change)
        except MisfitError as error:
            obstacle = str(error)
        else:
            grown = {"init_classes": earlier.classes if earlier.classes != data.classes else ()}
            return Inheritance(options | grown, state, versions, tuple(warnings))
    if not served.has_models():
        raise UsageError(
            f"{subject} left its models on the devices, so a run can only go on from its "
            f"state. This one cannot: {obstacle}."
        )
    return Inheritance(options, warnings=tuple(warnings))


def _carried_over(
    earlier: EarlierRun, settings: Settings, strategy: ServerHalf, change: ClassChange
) -> tuple[Bundle, list[int]]:
    """Return the server's state and the versions of the clients', for this run's clients."""
    if not (checkpoint := earlier.served.checkpoint):
        raise MisfitError("its checkpoint/ folder is missing")
    stored, committed = load_bundle(checkpoint)
    before = committed["versions"]
    kept = set(range(min(len(before), settings.clients)))
    if settings.dataset.is_on_devices:
        kept &= remaining_participants(earlier.folder)
    state = carry_over(strategy, stored, len(before), change, kept)
    # A strategy may add parts as it runs. With other keys, it may instead want fewer.
    extra = state.keys() - strategy.state.keys()
    if extra and earlier.settings.strategy != settings.strategy:
        raise MisfitError(f"its state has the part {min(extra)!r}, and strategy.* has changed")
    return state, [before[client] if client in kept else 0 for client in range(settings.clients)]


def check_held_out(settings: Settings, data: CachedSet, partition: Partition) -> None:
    """Refuse a new run whose own validation examples are ones that `init` was trained on."""
    earlier, held_out = EarlierRun.of(settings), np.concatenate(partition.validation)
    if (identities := data.train.identities) is not None:
        count = np.sum(identities["use"][held_out] == Use.TRAINED)
    elif _has_same_data(earlier, data.metadata):
        count = np.isin(held_out, np.concatenate(_partition_of(earlier).train)).sum()
    else:
        return
    if count:
        raise UsageError(
            f"init={settings.init} was trained on {count} of this run's validation examples, so "
            "they could not select a round. Name validation examples that it has not trained on."
        )


def check_start_is_whole(settings: Settings) -> None:
    """Refuse to carry on a run that has no copy of `init`, if clients would now start otherwise."""
    folder = RunFolder(settings.out)
    if folder.init.is_dir() or not folder.checkpoint.exists():
        return
    earlier = EarlierRun.of(settings)
    if earlier.served.checkpoint or ONE_MODEL in folder.read_warnings():
        return
    # The checkpoint holds the clients' states, and may be all that says which data it had.
    knows_clients = earlier.folder.read_digests() or settings.partition.name == "natural"
    is_personal = earlier.folder.read_summary()["scored"] == "personal"
    if is_personal and not (_why_other_method(earlier.settings, settings) and knows_clients):
        raise UsageError(
            f"{folder.path} cannot be resumed: init={settings.init} has lost its checkpoint/ "
            "folder, from which this run's clients start. Put it back, or start anew."
        )


def _has_same_data(earlier: EarlierRun, data: DataMetadata) -> bool:
    return earlier.folder.read_digests().get("dataset") == data.digest


def _partition_of(earlier: EarlierRun) -> Partition:
    return Partition(**read_partition_file(earlier.folder.partition))


def _class_change(
    earlier: EarlierRun, settings: Settings, data: DataMetadata
) -> ClassChange | None:
    """Match the earlier classes with this run's, or return None if the head starts afresh."""
    is_kept = earlier.classes == data.classes or settings.init_head == "grow"
    return ClassChange.between(earlier.classes, data.classes) if is_kept else None


def _doubts(earlier: EarlierRun, settings: Settings, change: ClassChange | None) -> list[str]:
    doubts = []
    if not change:
        doubts.append("has other classes, so the head starts afresh.")
    if (size := earlier.settings.model.size) != settings.model.size:
        doubts.append(f"has model.size={size or 'null'}, and its weights suit another size less.")
    return doubts


def _why_other_clients(
    earlier: EarlierRun,
    settings: Settings,
    data: DataMetadata,
    partition: Partition,
    client_names: list[str],
) -> str | None:
    """Know devices by their numbers, and simulated clients by their names or their rows."""
    if (was := earlier.settings.dataset.is_on_devices) != settings.dataset.is_on_devices:
        return "it ran on devices, and this is a simulation" if was else "it is a simulation"
    if was or (client_names and client_names == earlier.folder.read_summary()["client_names"]):
        return None
    if _has_same_data(earlier, data) and _hold_same_rows(_partition_of(earlier), partition):
        return None
    return "its clients are not this run's"


def _why_new_head(settings: Settings) -> str:
    if settings.init_head == "grow":
        return "it has none of this run's classes"
    return f"it has other classes, and init_head={settings.init_head} drops its heads"


def _why_other_weights(earlier: EarlierRun, settings: Settings) -> str | None:
    old, new = earlier.settings.model, settings.model
    if not (new.tune == "all" or old.tune == "head" or earlier.shares_adapters_with(new)):
        return f"its clients trained weights that model.tune={new.tune} holds in common"
    return None


def _why_other_method(before: Settings, now: Settings) -> str | None:
    def method(settings: Settings) -> dict[str, object]:
        keys = ("tune", "rank", "fold", "size", "framing")
        return {
            "strategy.server": settings.strategy.server,
            "strategy.client": settings.strategy.client,
            **{f"model.{key}": getattr(settings.model, key) for key in keys},
            "dataset.size": settings.dataset.height_and_width,
        }

    old, new = method(before), method(now)
    if key := next((key for key in old if old[key] != new[key]), None):
        if key.startswith("strategy") and before.strategy.name != now.strategy.name:
            return f"it has strategy={before.strategy.name}, and this run has {now.strategy.name}"
        return f"it has {key}={old[key]}, and this run has {new[key]}"
    if build_client_half(now.strategy).needs_frozen_body:
        return "its sums over examples would stand in for this run's"
    return None


def _hold_same_rows(before: Partition, now: Partition) -> bool:
    def held(partition: Partition) -> list[list[int]]:
        parts = zip(partition.train, partition.validation, strict=True)
        return [sorted(np.concatenate(each).tolist()) for each in parts]

    return held(before) == held(now)
