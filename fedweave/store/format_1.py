"""Migrates from format 1, which fedweave 0.1 and 0.2 wrote.

The values here are those that the two releases used. They never change with today's defaults.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from fedweave.core.files import checksum_of_json
from fedweave.store.versioning import Content, nested

SPLITS = ("train", "validation", "test")
GROUP_KEYS = ("group_column", "group_pattern")
SPLIT_FOLDERS = "split_folders"  # a table took no splits from train/ and test/ in its paths

# 0.1 lacked these keys, and 0.2 left most of them out where they had these values.
UNWRITTEN: dict[str, Content] = {
    "partition": {"merge": False, "test_share": 0.25, "min_size": None, "newcomers": 0.0},
    "model": {
        "stem": "imagenet",
        "fold": True,
        "side_weight": 0.3,
        "size": None,
        "framing": None,
        "tune": "all",
        "rank": 4,
    },
    "train": {
        "winograd": True,
        "steps": None,
        "min_steps": None,
        "optimizer": "sgd",
        "schedule": "constant",
        "schedule_rounds": None,
        "decay": None,
    },
    "eval": {"patience": None, "ties": "first", "per_class": None},
    "privacy": {"epsilon": None, "unit": "client"},
    "cuda": {"graphs": None, "streams": None},
}
# Likewise, by a section, its key that makes a choice, and the choice.
UNWRITTEN_BY_CHOICE: dict[tuple[str, str, str], Content] = {
    ("dataset", "name", "folder"): {
        **dict.fromkeys(("max_size", "pixel_range", "split_column", "encoding", *GROUP_KEYS)),
        "ignore": [SPLIT_FOLDERS],
    },
    ("dataset", "name", "hub"): dict.fromkeys(
        ("max_size", "pixel_range", "split_column", "ignore", *GROUP_KEYS)
    ),
    ("dataset", "name", "npz"): dict.fromkeys(("group_column", "ignore")),
    ("dataset", "name", "leaf"): dict.fromkeys(("pixel_range", "ignore")),
    ("partition", "name", "dirichlet"): {"balance": False},
    ("strategy", "client", "fedweave.strategies.closed_form.ClosedFormClient"): {
        "shrinkage": 0.1,
        "temperature": 1.0,
        "min_examples": 1,
        "examples_per_feature": 0.0,
    },
    ("strategy", "client", "fedweave.strategies.fedpac.FedPACClient"): {"head_lr": None},
    ("strategy", "client", "fedweave.strategies.fedproto.FedProtoClient"): {"own_classes": False},
    ("strategy", "server", "fedweave.strategies.local.Local"): {"ignores_participation": False},
    ("strategy", "client", "fedweave.strategies.local.LocalClient"): {"patience": None},
    ("strategy", "server", "fedweave.strategies.flower_rules.FedTrimmedAvg"): {
        "at_least_one": False
    },
}
UNWRITTEN_OF_MODELS: Content = {
    "task": "classes",
    "encoding": None,
    "reading": {},
    "args": None,
    "size": None,
    "framing": None,
    "stem": "imagenet",
    "fold": True,
    "head": None,
    "rule": None,
    "pixel_range": None,
    "backbone": None,
    "frozen": None,
    "round": None,
}
UNMEASURED = dict.fromkeys(("loss", "validation_loss"))
UNMEASURED |= dict.fromkeys(("balanced_accuracy", "validation_balanced_accuracy"))
UNMEASURED |= dict.fromkeys(("macro_f1", "validation_macro_f1"))
CALIBRATION = ("calibration_error", "validation_calibration_error")
POOLED = ("accuracy", "loss", "macro_f1", "calibration_error")  # what their names end with


def settings(content: Content, file: Path) -> Content:
    """Write in every key, drop `dataset.reading`, and make `train.native` a boolean."""
    values: Content = dict.fromkeys(("init", "folds", "fold")) | content
    values = _with_missing(values, _init_keys(values["init"]))
    if "dataset" in values:  # nothing was masked, which is what `auto` means in a simulation
        values.setdefault("secure", False if values["dataset"].get("name") == "devices" else "auto")
    for section, unwritten in UNWRITTEN.items():
        values[section] = _with_missing(values.get(section, {}), unwritten)
    for (section, key, choice), unwritten in UNWRITTEN_BY_CHOICE.items():
        if values.get(section, {}).get(key) == choice:
            values[section] = _with_missing(values[section], unwritten)
    native = values["train"]["native"]
    if isinstance(native, bool) and values["model"]["name"] in ("resnet18", "squeezenet"):
        values["train"]["native"] = False  # only `all` gave these two the C kernels
    elif native == "all":
        values["train"]["native"] = True
    return _without_reading(values)


def checkpoint(content: Content, file: Path) -> Content:
    """Make the identity's settings a document of their own, and add what 0.1 did not record."""
    flat = dict(content["identity"])
    digests = ("dataset", "init", "model.pretrained", "partition.json")
    identity = {key: flat.pop(key) for key in digests if key in flat}
    identity["settings"] = nested(flat) | _init_keys(identity.get("init"))
    if "metrics" in content:
        return content | {"identity": identity}
    checksum = 0
    for line in islice(logged_rounds(file.parent.parent), content["round"]):
        checksum = checksum_of_json(line, checksum)
    name_file = file.with_name("name-on-devices")
    on_devices = name_file.read_text(errors="replace").strip() if name_file.exists() else None
    return content | {"identity": identity, "metrics": checksum, "name": on_devices}


def summary(content: Content, file: Path) -> Content:
    """Work out what was not recorded from the run's other files, or mark it as not measured."""
    if "versions" not in content:  # not begun
        return content
    run, rounds = file.parent, list(logged_rounds(file.parent))
    if "client_names" not in content:
        content = _summary_as_of_0_2(content, run, rounds)
    content = _with_missing(content, dict.fromkeys(CALIBRATION))
    best = next((line for line in rounds if line["round"] == content.get("selected_round")), {})
    unrecorded = {
        f"selected_{key}": best.get(key)
        for key in content
        if key.endswith(POOLED) and not key.startswith("selected_")
    }
    has_data = read_config(run).get("dataset", {}).get("name") != "devices"
    digest = stored_identity(run).get("dataset") if has_data else None
    unrecorded |= {"data_digest": digest, "baseline_accuracy": None, "masked": False, "uploads": []}
    return _with_missing(content, unrecorded)


def _summary_as_of_0_2(content: Content, run: Path, rounds: list[Content]) -> Content:
    lost = [int(client) for line in rounds for client in line.get("failures", ())]
    unrecorded = {
        "data": [],
        "client_names": list(map(str, range(read_config(run).get("clients", 0)))),
        "client_images": _client_images(run),
        **UNMEASURED,
        "requested_updates": sum(line["sampled"] for line in rounds),
        "lost_updates": len(lost),
        "clients_with_lost_updates": sorted(set(lost)),
    }
    # 0.1 left cuDNN's default as it was. On a CPU, it did not say which kernels ran.
    kernels = "CUDA (TF32 in convolutions)" if content["hardware"]["device"] == "cuda" else ""
    hardware = _with_missing(content["hardware"], {"clients": kernels})
    return _with_missing(content, unrecorded) | {"hardware": hardware}


def record(line: Content) -> Content:
    """Give an evaluated round the metrics that its release did not measure."""
    if "accuracy" in line and "loss" not in line:  # of 0.1
        line = _with_missing(line, UNMEASURED)
    # A line of today has the calibration wherever it has the counts by class.
    return _with_missing(line, dict.fromkeys(CALIBRATION)) if "macro_f1" in line else line


def privacy(content: Content, file: Path) -> Content:
    """Give each release its noise, and claim nothing from sampling where a quorum biased it."""
    releases, config = content["releases"], read_config(file.parent.parent)
    content = _with_missing(content, {"crc32": checksum_of_json(releases)})  # 0.1 wrote none
    noise, has_quorum = config["privacy"]["noise_multiplier"], config["quorum"]
    account = {
        "spent": [[noise, 1.0 if has_quorum else rate, 1, [count]] for rate, count in releases],
        "exchanges": sum(count for _, count in releases),
        "is_draw_biased": False,
    }
    is_whole = content["crc32"] == checksum_of_json(releases)
    return content | {"account": account, "checksum": is_whole and checksum_of_json(account)}


def model(content: Content, file: Path) -> Content:
    """Write in every key."""
    return _with_missing(content, UNWRITTEN_OF_MODELS)


def device(content: Content, file: Path) -> Content:
    """Drop `dataset.reading`, and write in the defaults that decide what is trained on and told."""
    if isinstance(policy := content.get("policy", {}), dict):
        content = content | {"policy": {"share_scores": True} | policy}
    if isinstance(dataset := content.get("dataset"), dict):
        unwritten: Content = {"test_share": 0.2, "skip_corrupt": False}
        if dataset.get("name") == "folder":
            unwritten["ignore"] = SPLIT_FOLDERS
        content = content | {"dataset": unwritten | dataset}
    return _without_reading(content)


def kind_of(metadata: Mapping[str, Any]) -> str:
    """Tell a tensor file's kind by its metadata, which did not name it."""
    marks = {"identity": "checkpoint", "shared_parts": "shared parts", "model": "model"}
    marks |= {"parts": "state", "source": "state"}
    return next((kind for key, kind in marks.items() if key in metadata), "weights")


def read_config(run: Path) -> Content:
    """Return config.yaml as it is stored, or nothing if it is damaged, which its reader reports."""
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        return dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    return {}


def stored_identity(run: Path) -> Content:
    """Return the identity in the checkpoint's header as it is stored, or nothing without one."""
    checkpoint = run / "checkpoint" / "server.safetensors"
    unreadable = (OSError, SafetensorError, ValueError, KeyError, TypeError)
    with suppress(*unreadable), safe_open(checkpoint, framework="numpy") as file:
        return dict(json.loads(file.metadata()["fedweave"])["identity"])
    return {}


def _client_images(run: Path) -> dict[str, list[int]]:
    """Count each client's rows. A run on devices has none, so their numbers are not known."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        rows = json.loads((run / "partition.json").read_bytes())
        if any(rows["train"]):
            return {split: list(map(len, rows[split])) for split in SPLITS}
    return {split: [] for split in SPLITS}


def logged_rounds(run: Path) -> Iterator[Content]:
    """Yield the lines of metrics.jsonl up to any damage, which its reader reports."""
    with suppress(OSError, ValueError), (run / "metrics.jsonl").open("rb") as lines:
        yield from map(json.loads, lines)


def _init_keys(init: str | None) -> Content:
    used = {"init_round": "last", "init_head": "afresh"}
    return used if init else dict.fromkeys(used)


def _with_missing(content: Content, values: Mapping[str, Any]) -> Content:
    return content | {key: value for key, value in values.items() if key not in content}


def _without_reading(content: Content) -> Content:
    if not isinstance(dataset := content.get("dataset"), dict):
        return content
    return content | {"dataset": {key: dataset[key] for key in dataset if key != "reading"}}
