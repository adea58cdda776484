"""`eval.sign_stability`: Eq. 8 of Jhunjhunwala et al. (2025).

A filter is misaligned at round t when Σ sign(output at t) · sign(output at the end) < 0, over a
batch and all positions. The end is not known until it comes, and added rounds move it, so each
evaluated round leaves its signs beside the checkpoint.
"""

import json
import logging
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.datasets.images import Split
from fedweave.datasets.partition import Partition
from fedweave.datasets.partition_file import read_partition_file
from fedweave.errors import UsageError
from fedweave.files import write_text
from fedweave.models.model import Model, build_model
from fedweave.run_folder import RunFolder
from fedweave.server_app.plan import Plan
from fedweave.storage import FORMAT, check_format, load_bundle, save_bundle
from fedweave.tensors import Bundle, Tensors
from fedweave.training.probes import draw_probe, filter_signs

RESULTS = "sign_stability.json"
PROBE_IMAGES = 64

log = logging.getLogger(__name__)


def note_round(plan: Plan, server_round: int) -> None:
    """Keep the signs of the models that were just scored and saved. A replay overwrites them."""
    folder = plan.folder
    files = [folder.global_model]
    if plan.strategy.personal:
        files = [folder.client_model(client) for client in range(plan.settings.clients)]
    probe = _probe(plan)
    signs = {
        file.stem: _packed_signs(_reload(file, plan), probe) for file in files if file.exists()
    }
    save_bundle(_signs_file(folder, server_round), signs, {"round": server_round})


def write_results(plan: Plan) -> None:
    folder = plan.folder
    # The log says which rounds count: a kill can leave signs of one that was never committed.
    *earlier, last = (record["round"] for record in folder.read_metrics() if "accuracy" in record)
    start, final = _packed_signs(plan.model, _probe(plan)), _read_signs(folder, last)
    by_round = {0: _compare(dict.fromkeys(final, start), final)}
    by_round |= {number: _compare(_read_signs(folder, number), final) for number in earlier}
    by_round[last] = _compare(final, final)
    known = {number: shares for number, shares in by_round.items() if shares}
    filters = {layer: len(signs) for layer, signs in start.items()}
    results = {
        "format": FORMAT,
        "rounds": list(known),
        "filters": filters,
        "misaligned": [
            fmean([shares[layer] for layer in filters], filters.values())
            for shares in known.values()
        ],
        "layers": {layer: [shares[layer] for shares in known.values()] for layer in filters},
    }
    write_text(folder.path / RESULTS, json.dumps(results) + "\n")


def read_results(folder: RunFolder) -> dict[str, Any]:
    path = folder.path / RESULTS
    try:
        results = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is missing or damaged. Resume the run to write it.") from error
    check_format(results.get("format"), path)
    return results


def pack(signs: Tensor) -> Tensor:
    """Two planes of bits for each filter, positive and negative. A zero is in neither."""
    return torch.from_numpy(np.packbits(torch.stack([signs > 0, signs < 0], 1).numpy(), axis=-1))


def misaligned_share(packed: Tensor, packed_final: Tensor) -> float:
    def in_common(ours: Tensor, theirs: Tensor) -> Any:
        return np.bitwise_count((ours & theirs).numpy()).sum(axis=(1, 2))

    agreeing, opposed = in_common(packed, packed_final), in_common(packed.flip(1), packed_final)
    return float(np.mean(agreeing < opposed))


def _compare(signs: Bundle, final: Bundle) -> dict[str, float]:
    """By layer, the mean over the models that both rounds have. Nothing if there are none."""
    models = [name for name in final if name in signs]
    return {
        layer: fmean(misaligned_share(signs[name][layer], final[name][layer]) for name in models)
        for layer in (final[models[0]] if models else ())
    }


def _packed_signs(model: Model, probe: Split) -> Tensors:
    return {layer: pack(signs) for layer, signs in filter_signs(model, probe).items()}


def _reload(file: Path, plan: Plan) -> Model:
    settings = plan.settings.model.model_copy(update={"pretrained": str(file)})
    return build_model(settings, plan.data.shape, plan.data.classes, plan.settings.seed)


def _probe(plan: Plan) -> Split:
    partition = Partition(**read_partition_file(plan.folder.partition))
    return draw_probe(plan.data.train, partition, PROBE_IMAGES, plan.settings.seed)


def _read_signs(folder: RunFolder, server_round: int) -> Bundle:
    try:
        return load_bundle(_signs_file(folder, server_round))[0]
    except UsageError as error:  # not worth failing a run that has done all its rounds
        log.warning("Sign stability leaves out round %d: %s", server_round, error)
        return {}


def _signs_file(folder: RunFolder, server_round: int) -> Path:
    return folder.checkpoint.parent / "signs" / f"{server_round}.safetensors"
