"""Deletes what is a device's alone from the server's states of a run, and from its models."""

from collections.abc import Iterator
from pathlib import Path

from fedweave.core.tensors import Tensors
from fedweave.datasets.encoding.stored import read_encoding
from fedweave.datasets.metadata import DataMetadata
from fedweave.models.model import Model
from fedweave.models.network import Layout
from fedweave.models.start import starting_model
from fedweave.store.best_models import Candidates, ModelHistory
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import best_checkpoint
from fedweave.store.tensor_files import (
    load_bundle,
    load_metadata,
    load_tensors,
    save_bundle,
    save_tensors,
)
from fedweave.strategies.base.membership import ClientRows, begun, holding, take_out
from fedweave.strategies.base.server import ServerHalf
from fedweave.strategies.loading import build_server_half


def purge_states(run: RunFolder, into: RunFolder, client: int) -> Iterator[str]:
    """Write the run's states and models into `into` without this client. Yield what may be left."""
    kept = Candidates(run.candidates / "server", best_checkpoint(run)).all()
    if not (files := list(filter(Path.exists, [run.checkpoint, *kept]))):
        return
    model, fresh = rebuild_start(run)
    if client >= fresh.clients:
        return
    published = ModelHistory(run, run.global_model).candidates.all()
    unmatched = {
        file: load_metadata(file)["round"]
        for file in (run.global_model, *published)
        if file.exists()
    }
    rows, unknown, has_rows = ClientRows(fresh), set(), False
    for file in files:
        state, noted = load_bundle(file)
        holder = holding(fresh, state)
        before = {name: each.clone() for name, each in (holder.global_model() or {}).items()}
        has_rows |= bool(take_out(fresh, state, [client]))
        unknown.update(rows.unknown(state, fresh.state))
        noted["versions"][client] = 0
        save_bundle(into.path / file.relative_to(run.path), state, noted)
        now = holder.global_model() or {}
        for saved in [each for each, at in unmatched.items() if at == noted["round"]]:
            del unmatched[saved]
            if not all(now[name].equal(before[name]) for name in now):  # it was the client's own
                _replace_weights(saved, into.path / saved.relative_to(run.path), model, now)
    if unknown and type(fresh).forget is ServerHalf.forget:
        parts = ", ".join(sorted({key.partition("/")[0] for key in unknown}))
        yield (
            f"It cannot be told whose these parts of the state are: {parts}. "
            f"Define `forget` in {type(fresh).__name__}."
        )
    if has_rows and unmatched:
        yield f"{min(unmatched)} may be this device's own model, and its state is gone."


def rebuild_start(run: RunFolder) -> tuple[Model, ServerHalf]:
    """Build the run's model and its strategy in the initial state.

    A start that is gone is done without, since only the rows that are reset take its values.
    """
    settings = run.read_settings()
    pretrained, init = settings.model.pretrained, settings.init if run.init.is_dir() else None
    found = {"pretrained": pretrained if pretrained and Path(pretrained).is_file() else None}
    changes = {"out": str(run.path), "init": init, "model": settings.model.model_copy(update=found)}
    settings = settings.model_copy(update=changes)
    data = DataMetadata.declared(settings.dataset).with_encoding(read_encoding(run))
    model = starting_model(settings, data)
    return model, begun(build_server_half(settings, Layout.of(model.network)), model.initial)


def _replace_weights(file: Path, copy: Path, model: Model, weights: Tensors) -> None:
    tensors, metadata = load_tensors(file)
    save_tensors(copy, tensors | model.stock_weights(weights), metadata)
