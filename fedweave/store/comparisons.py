"""Lists the version of the folders that hold many runs, and the steps that lead to it.

They belong to comparisons, multiruns and studies. The runs in them have their own version.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from fedweave.store.digests import code_digests, weights_digest
from fedweave.store.format_1 import read_config, stored_identity
from fedweave.store.versioning import VERSION_KEY, Content, Format

COMPARISON_VERSION = 2

# A command of format 1 could not choose these, or mostly left them to the machine or the devices.
NEVER_ASKED = (
    *("dataset.reading", "dataset.classes", "dataset.devices", "train.native"),
    *("strategy.server", "strategy.client"),
)
# The releases kept no list of a report's figures, and began each name with its setting's number.
UNLISTED_FIGURE = re.compile(
    r"[1-9]\d*-(accuracy-by-(round|bytes)|clients|labels|mixing|sites)\.(png|pdf)"
)


def _manifest_from_1(content: Content, file: Path) -> Content:
    """Add the keys that 0.1 lacked, and the defaults that both releases had."""
    defaults: Content = {"round": "last"}
    strategies = list(dict.fromkeys(run["strategy"] for run in content["runs"]))
    if strategies == ["fedavg", "local", "fedapa"]:
        defaults["strategies"] = strategies
    display = {"round": "last"} | content.get("display", {})
    added = {"display": display, "tuned_at": "last", "defaults": defaults}
    return {"tuned_by": "accuracy", "trials": []} | content | added


def _marker_from_1(content: Content, file: Path) -> Content:
    """Drop a multirun's hash of its settings, and the paths of the pretraining study's data."""
    if "multirun" in content:
        return content | {"settings": {}}
    if content["study"] != "pretraining":
        return content
    settings = content["settings"]
    run = [each for each in settings["run"] if not each.lstrip("+").startswith("dataset.path=")]
    source = settings["source"] | {"path": None}
    return content | {"settings": settings | {"run": run, "source": source}}


def _catalogue_from_1(content: Content, file: Path) -> Content:
    """Work out the catalogue, which format 1 lacked, from the runs in the folder."""
    out = file.parent
    configs = sorted([*out.glob("[!.]*/config.yaml"), *out.glob("[!.]*/[!.]*/config.yaml")])
    runs = {config.parent.relative_to(out).as_posix(): config.parent for config in configs}
    return {"runs": {name: _record_from_1(run) for name, run in runs.items()}}


def _record_from_1(run: Path) -> Content:
    config = read_config(run)
    values = dict(_dotted(config))
    defaults = _defaults_for(values)
    asked = [
        key
        for key, value in values.items()
        if key not in NEVER_ASKED and value not in (defaults.get(key), {})
    ]
    identity = stored_identity(run)  # a run without one is never reused
    inputs = ("dataset", "partition.json", "model.pretrained", "init")
    digests = {key: identity[key] for key in inputs if key in identity}
    if VERSION_KEY not in config:
        # These went unrecorded, and users were told to take a new folder after changing their
        # code. So they are taken as they are now, or as unknown if the file has moved.
        digests |= code_digests(values) | weights_digest(values)
    # `true` asked for the C kernels, though two of the networks did not get them.
    got_no_kernels = values.get("model.name") in ("resnet18", "squeezenet")
    is_unmet = VERSION_KEY not in config and got_no_kernels and values.get("train.native") is True
    unmet = {"train.native": True} if is_unmet else {}
    return {"asked": asked, "unmet": unmet, "at_start": {}, "digests": digests}


def _defaults_for(values: Content) -> Content:
    table = _defaults_of_1()
    defaults = dict(_dotted(table["run"]))
    for key in table.keys() - {"run"}:
        defaults.update(_dotted(table[key].get(values.get(key), {})))
    return defaults


@cache
def _defaults_of_1() -> Content:
    return dict(yaml.safe_load(Path(__file__).with_name("format_1_defaults.yaml").read_bytes()))


def _dotted(config: Content) -> Iterator[tuple[str, Any]]:
    for section, content in config.items():
        if section in (VERSION_KEY, "out", "engine", "wandb", "device", "cuda"):
            continue
        if isinstance(content, dict):
            yield from ((f"{section}.{key}", value) for key, value in content.items())
        else:
            yield section, content


COMPARISON = Format("comparison", COMPARISON_VERSION, {2: _manifest_from_1})
MARKER = Format("comparison", COMPARISON_VERSION, {2: _marker_from_1})
CATALOGUE = Format("comparison", COMPARISON_VERSION, {2: _catalogue_from_1})
