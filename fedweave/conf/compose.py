"""Turns overrides into validated settings."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedweave.conf.client_models import with_client_models
from fedweave.conf.composer import compose_config
from fedweave.conf.default_out import claiming_out, default_out
from fedweave.conf.defaults import fill_in_defaults, model_for_inputs
from fedweave.conf.input_keys import fill_in_task, kind_in_data
from fedweave.conf.overrides import PATH_KEYS, count_choices, key_of, separate_text
from fedweave.core.settings.inputs import BACKBONES, OWN_SOURCES
from fedweave.core.settings.run import Settings
from fedweave.core.settings.values import suggest
from fedweave.datasets.loading import site_names, task_in
from fedweave.datasets.partitions.partitioners import fixed_clients
from fedweave.errors import UsageError

CONFIG_DIR = Path(__file__).parent
NAMED_MODEL = "model=_named"
OF_SWEEPS = ("keep", "hydra/launcher")
# Without one of these, own data goes by its sites, or else is divided evenly.
CHOOSE_PARTITION = frozenset({"partition", "partition.alpha", "partition.balance", "experiment"})


def compose_settings(overrides: Sequence[str], nodes: int | None = None) -> Settings:
    """Compose a run's settings. Unless given, `clients` follows the partition, or else `nodes`."""
    settings = _settle(overrides, nodes)
    return with_out(settings, settings.out or default_out(settings.strategy.name))


@contextmanager
def composing_new(
    overrides: Sequence[str], nodes: int | None = None, label: str = ""
) -> Iterator[Settings]:
    """Compose a new run's settings, and claim a folder for it unless `out` gives one."""
    settings = _settle(overrides, nodes)
    with claiming_out(settings.out, label or settings.strategy.name) as out:
        yield with_out(settings, out)


def with_out(settings: Settings, out: str | Path) -> Settings:
    return settings.model_copy(update={"out": str(out)})


def _settle(overrides: Sequence[str], nodes: int | None) -> Settings:
    """Compose the settings and fit them to the data. `out` stays empty if none is given."""
    keys, given = set(map(key_of, overrides)), list(overrides)
    if any(key_of(each) == "engine.connection" and each[-5:] != "=null" for each in overrides):
        overrides = ["engine=flower", "dataset=devices", *overrides]
    overrides = [*_model_of_init(overrides), *overrides]
    overrides = [*overrides, *kind_in_data(_values_of(overrides))]
    settings = parse_overrides(overrides)
    if settings.model.name.startswith("__main__.") and settings.engine.workers != 0:
        raise UsageError(
            f"Workers cannot import model={settings.model.name} from a script or a notebook. "
            "Move it into a module, or add engine.workers=0."
        )
    if settings.dataset.is_on_devices:
        return _for_devices(settings, given)
    if (dataset := settings.dataset).name in OWN_SOURCES:
        is_named = dataset.path or dataset.repo
        if not keys & CHOOSE_PARTITION:
            scheme = "natural" if is_named and site_names(dataset) else "iid"
            overrides = [f"partition={scheme}", *overrides]
        settings = parse_overrides(overrides, task_in(dataset) if is_named else "classes")
    clients = settings.clients
    if fixed := fixed_clients(settings):
        clients, source = fixed
        if "clients" in keys and clients != settings.clients:
            raise UsageError(
                f"clients={settings.clients}, but {source} lists {clients}. "
                "Leave clients out, or choose another partition."
            )
    elif nodes and "clients" not in keys:
        if "experiment" in keys and nodes != clients:
            raise UsageError(
                f"The experiment has {clients} clients, but there are {nodes} nodes. "
                f"Add clients={clients} or clients={nodes} to choose."
            )
        clients = nodes
    return settings.model_copy(update={"clients": clients})


def parse_overrides(overrides: Sequence[str], task: str | None = None) -> Settings:
    """Compose the settings as given, without looking at any data. `task` is what that has shown."""
    values, keys = _values_of(overrides), set(map(key_of, overrides))
    if (entries := values.get("client_models")) is not None:

        def with_keys(given: list[tuple[str, object]]) -> Settings:
            own = (f"{key}={value if key == 'model' else _typed(value)}" for key, value in given)
            return parse_overrides([*overrides, "client_models=null", *own], task)

        return with_client_models(entries, with_keys, keys)
    if model := model_for_inputs(values, keys):
        return parse_overrides([f"model={model}", *overrides], task)
    fill_in_task(values, task)
    return fill_in_defaults(values, keys)


def _values_of(overrides: Sequence[str]) -> dict[str, Any]:
    for_hydra, texts = separate_text(overrides)
    values = _compose(list(map(_for_one_run, for_hydra)))
    set_texts(values, texts)
    values["out"] = values.get("out") or ""
    _make_paths_absolute(values)
    return values


def _model_of_init(overrides: Sequence[str]) -> list[str]:
    """List the overrides that give a run the network of its `init`, unless it names one."""
    init = separate_text(overrides)[1].get("init")
    keys = set(map(key_of, overrides))
    if init and "model.pretrained" in keys:
        raise UsageError("init and model.pretrained both give the starting weights. Leave one out.")
    if not init or keys & {"model", "experiment"}:
        return []
    from fedweave.models.earlier_run import EarlierRun  # which imports torch

    model = EarlierRun.open(init).settings.model
    own = model.model_dump(exclude={"name", "tune", "args", "framing"}, exclude_defaults=True)
    own |= {f"args.{key}": value for key, value in (model.args or {}).items()}
    return [f"model={model.name}", *(f"model.{key}={_typed(own[key])}" for key in own)]


def _typed(value: object) -> str:
    """Write a value in Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_typed(each)}" for key, each in value.items()) + "}"
    return f"'{value}'" if isinstance(value, str) else json.dumps(value)


def _for_one_run(override: str) -> str:
    """Refuse an override that does not suit a single run, and spell it as Hydra takes it."""
    if (key := key_of(override)) in OF_SWEEPS or key.startswith("hydra.launcher."):
        raise UsageError(f"{key} is for `fedweave compare` and `--multirun`.")
    if key.startswith("hydra/"):
        raise UsageError(f"{key} has no effect here.")
    if key.startswith("hydra.") and key != "hydra.searchpath":
        raise UsageError(f"{key} has no effect here. Choose the folder with out=...")
    if count_choices(override) > 1:
        raise UsageError(f"{override} gives several values. Add --multirun to run each.")
    # Arguments for others' code cannot be declared, so Hydra would want a + before each.
    return (
        f"++{override}"
        if re.match(r"(model|partition|faults|selector)\.args[.=]", override)
        else override
    )


def _compose(overrides: list[str]) -> dict[str, Any]:
    try:
        values = compose_config(CONFIG_DIR / "config.yaml", overrides)
    except UsageError as error:
        group, _, choice = str(getattr(error.__cause__, "missing_cfg_file", "")).partition("/")
        if group == "model" and NAMED_MODEL not in overrides:
            # One of torchvision's or the user's own, or else it is refused when it is built.
            return _compose([*overrides, NAMED_MODEL, f"model.name={choice!r}"])
        refused = re.match(r"Could not override '([^']+)'", str(error.__cause__))
        others = [each for each in overrides if not refused or key_of(each) != refused[1]]
        if refused and others != overrides:
            raise UsageError(_unknown_key(refused[1], _compose(others))) from error
        raise
    for section, field in Settings.model_fields.items():
        is_section = hasattr(field.annotation, "model_fields") or field.discriminator
        if is_section and not isinstance(values.get(section), dict):
            raise UsageError(f"{section} is a group of keys. Set them as {section}.KEY=VALUE.")
    return values


def _for_devices(settings: Settings, given: list[str]) -> Settings:
    """Tell the devices how many they are, and to keep images as large as the network sees them."""
    keys = set(map(key_of, given))
    if chosen := sorted(key for key in keys if key.startswith("partition")):
        raise UsageError(f"{chosen[0]} is for simulations. Each device has its own data.")
    devices = settings.clients if "clients" in keys else settings.dataset.devices
    size = None if "dataset.size" in keys else settings.model.size
    changes = {"devices": devices, "size": size or settings.dataset.size}
    if settings.init and not changes["size"]:  # the earlier run's network fixes it
        from fedweave.models.earlier_run import EarlierRun  # which imports torch

        if (earlier := EarlierRun.open(settings.init)).settings.dataset.input_kind == "image":
            changes["size"] = earlier.image_size
    dataset = settings.dataset.model_copy(update=changes)
    clients = devices or settings.clients
    settings = settings.model_copy(update={"dataset": dataset, "clients": clients})
    if settings.awaits_devices:  # its defaults may have to follow their data
        return settings.model_copy(update={"dataset": dataset.model_copy(update={"given": given})})
    return settings.model_copy(update={"task": settings.task or "classes"})


def set_texts(values: dict[str, Any], texts: Mapping[str, str | None]) -> None:
    """Put in the values that `separate_text` kept from Hydra."""
    for key, text in texts.items():
        section, name = _locate(values, key)
        if name not in section:
            raise UsageError(_unknown_key(key, values))
        section[name] = text


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Map each dotted key to its value, the groups of keys included."""
    flat = {}
    for key, value in values.items():
        flat[f"{prefix}{key}"] = value
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
    return flat


def _unknown_key(key: str, values: dict[str, Any]) -> str:
    if key == "model.norm":
        return f"model.norm is not a setting of model={values['model']['name']}, only of resnet18."
    group = values.get(key.partition(".")[0])
    chosen = group.get("name") if isinstance(group, dict) and not key.startswith("wandb") else None
    where = f" of {key.partition('.')[0]}={chosen}" if chosen else ""
    known = [*flatten(values), "experiment"]
    same_name = [each for each in known if each.endswith(f".{key}")]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else suggest(key, known)
    return f"{key} is not a setting{where}.{hint or ' `fedweave run --cfg job` lists them.'}"


def _locate(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    section, _, name = key.rpartition(".")
    return (values[section] if section else values), name


def _make_paths_absolute(values: dict[str, Any]) -> None:
    """Make paths absolute, since clients and later resumes have other working folders."""
    library, _, source = str(values["model"].get("name")).partition(":")
    folder = os.path.expanduser(source)  # noqa: PTH111
    if f"{library}:" in BACKBONES and (source.startswith((".", "~")) or os.path.isdir(folder)):  # noqa: PTH112
        values["model"]["name"] = f"{library}:{os.path.abspath(folder)}"  # noqa: PTH100
    for key in PATH_KEYS:
        section, name = _locate(values, key)
        value = section.get(name)
        if not value or not isinstance(value, str):
            continue
        if key == "model.pretrained" and (value == "imagenet" or value.startswith("hf:")):
            continue
        if key == "fleet" and value in ("uniform", "phones"):
            continue
        section[name] = os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111
