"""Measures `eval.sign_stability`, which is Eq. 8 of Jhunjhunwala et al. (2025).

A filter is misaligned at round t when Σ sign(output at t) · sign(output at the end) < 0, over a
batch and all positions. The end is not known until it comes, and added rounds move it, so each
evaluated round leaves its signs beside the checkpoint.
"""

import json
import logging
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.core.files import write_text
from fedweave.core.metrics import task_in
from fedweave.core.tensors import Bundle, Tensors
from fedweave.datasets.images import Split
from fedweave.datasets.partitions.run_split import load_partitioned
from fedweave.errors import UsageError
from fedweave.models.model import Model, build_model
from fedweave.server_app.plan import Plan
from fedweave.store.formats import RUN_FILE
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_bundle, save_bundle
from fedweave.training.probes import draw_probe, filter_signs

RESULTS = "sign_stability.json"
PROBE_IMAGES = 64

log = logging.getLogger(__name__)


class SignStability:
    """Observes a run, and records how many filters have yet to turn to their final signs."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._folder = plan, plan.folder

    def after_evaluation(self, server_round: int) -> None:
        """Keep the signs of the models that were just scored. A replay overwrites them."""
        plan, folder = self._plan, self._folder
        files = [folder.global_model]
        if plan.strategy.personal:
            files = [folder.client_model(client) for client in range(plan.settings.clients)]
        signs = {file.stem: self._signs(_reload(file, plan)) for file in files if file.exists()}
        save_bundle(_signs_file(folder, server_round), signs, {"round": server_round})

    def after_run(self) -> None:
        """Compare each evaluated round's signs with the last one's, and write the shares."""
        folder = self._folder
        # The log says which rounds count: a kill can leave signs of one that was never committed.
        *earlier, last = (each["round"] for each in folder.read_metrics() if task_in(each))
        start, final = self._signs(self._plan.model), _read_signs(folder, last)
        by_round = {0: _compare(dict.fromkeys(final, start), final)}
        by_round |= {number: _compare(_read_signs(folder, number), final) for number in earlier}
        by_round[last] = _compare(final, final)
        known = {number: shares for number, shares in by_round.items() if shares}
        filters = {layer: len(signs) for layer, signs in start.items()}
        results = {
            "rounds": list(known),
            "filters": filters,
            "misaligned": [
                fmean([shares[layer] for layer in filters], filters.values())
                for shares in known.values()
            ],
            "layers": {layer: [shares[layer] for shares in known.values()] for layer in filters},
        }
        write_text(folder.path / RESULTS, json.dumps(RUN_FILE.stamp(results)) + "\n")

    @cached_property
    def _probe(self) -> Split:
        settings = self._plan.settings
        images = load_partitioned(settings).train
        return draw_probe(images, self._plan.partition, PROBE_IMAGES, settings.seed)

    def _signs(self, model: Model) -> Tensors:
        return {layer: pack(signs) for layer, signs in filter_signs(model, self._probe).items()}


def read_results(folder: RunFolder) -> dict[str, Any]:
    path = folder.path / RESULTS
    try:
        results = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is missing or damaged. Resume the run to write it.") from error
    return RUN_FILE.upgrade(results, path)


def pack(signs: Tensor) -> Tensor:
    """Pack each filter's signs into a plane of positive bits and one of negative bits."""
    return torch.from_numpy(np.packbits(torch.stack([signs > 0, signs < 0], 1).numpy(), axis=-1))


def misaligned_share(packed: Tensor, packed_final: Tensor) -> float:
    def in_common(ours: Tensor, theirs: Tensor) -> Any:
        return np.bitwise_count((ours & theirs).numpy()).sum(axis=(1, 2))

    agreeing, opposed = in_common(packed, packed_final), in_common(packed.flip(1), packed_final)
    return float(np.mean(agreeing < opposed))


def _compare(signs: Bundle, final: Bundle) -> dict[str, float]:
    """Average each layer's misaligned share over the models that both rounds have, if any."""
    models = [name for name in final if name in signs]
    return {
        layer: fmean(misaligned_share(signs[name][layer], final[name][layer]) for name in models)
        for layer in (final[models[0]] if models else ())
    }


def _reload(file: Path, plan: Plan) -> Model:
    settings = plan.settings.model.model_copy(update={"pretrained": str(file)})
    return build_model(settings, plan.metadata.shape, plan.metadata.classes, plan.settings.seed)


def _read_signs(folder: RunFolder, server_round: int) -> Bundle:
    try:
        return load_bundle(_signs_file(folder, server_round))[0]
    except UsageError as error:  # not worth failing a run that has done all its rounds
        log.warning("Sign stability leaves out round %d: %s", server_round, error)
        return {}


def _signs_file(folder: RunFolder, server_round: int) -> Path:
    return folder.checkpoint.parent / "signs" / f"{server_round}.safetensors"
