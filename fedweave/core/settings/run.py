"""Defines the settings of a whole run.

A run stores every key. So a default may change freely, and a new key needs a step in
`store/formats.py` that gives stored runs the value under which they behave as they did.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from annotated_types import Ge, Le, Lt, MinLen
from pydantic import ConfigDict, Field, Strict, ValidationError, field_validator

from fedweave.core.settings.framing import LIBRARY
from fedweave.core.settings.inputs import (
    DatasetSettings,
    ModelSettings,
    PartitionSettings,
    TaskName,
)
from fedweave.core.settings.protection import FaultSettings, PrivacySettings
from fedweave.core.settings.values import (
    MOST_WORKERS,
    SMALLEST,
    BelowOne,
    Clients,
    Count,
    Epochs,
    NonNegative,
    Participation,
    Positive,
    PositiveShare,
    Rounds,
    Section,
    Seed,
    Share,
    Workers,
    explain,
    named_or_imported,
)
from fedweave.errors import UsageError

MOST_FOLDS = 100
ALIKE = {"client_epochs": None, "client_steps": None}  # in a recipe
OWN_HALVES = "fedweave.strategies."
FLOAT_TRANSFERS = ("float32", "float16")
TRANSFERS = (*FLOAT_TRANSFERS, "compressed")

Transfer = Annotated[str, named_or_imported(TRANSFERS, "a codec")]
Coarseness = Annotated[float, Ge(1e-3), Le(16)]


class StrategySettings(Section):
    """The import paths of both halves. Further keys are the halves' hyper-parameters.

    The key `title` is none, but the name that reports show.
    """

    model_config = ConfigDict(extra="allow")

    name: str
    server: str
    client: str


class Recipe(Section):
    """How a client trains: the `train.*` keys."""

    epochs: Epochs = 2
    batch_size: Count = 32
    lr: Positive = 0.02
    momentum: BelowOne = 0.9
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = None
    drop_last: bool = False
    augment: bool = False
    precision: Literal["float32", "tf32", "bf16"] = "float32"
    compile: bool = False
    native: bool = False
    winograd: bool = True
    steps: Epochs | None = None  # in place of epochs
    min_steps: Epochs | None = None  # that a round's epochs are raised to
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    schedule: Literal["constant", "cosine", "step", "exponential"] = "constant"
    schedule_rounds: Rounds | None = None
    decay: PositiveShare | None = None
    client_epochs: Annotated[tuple[Epochs, ...], MinLen(1), Strict(False)] | None = None
    client_steps: Annotated[tuple[Epochs, ...], MinLen(1), Strict(False)] | None = None

    def by_client(self) -> list[Self]:
        """Return the recipes that the clients take in turn."""
        if not (self.client_steps or self.client_epochs):
            return [self]
        own: list[dict[str, Any]] = [{"steps": each} for each in self.client_steps or ()]
        own += [{"steps": None, "epochs": each} for each in self.client_epochs or ()]
        return [self.model_copy(update=ALIKE | each) for each in own]

    @field_validator("native", mode="before")
    @classmethod
    def _accept_all(cls, value: Any) -> Any:
        return True if value == "all" else value


class EvalSettings(Section):
    every: Count
    after_training: bool = False
    sign_stability: bool = False
    patience: Count | None = None
    ties: Literal["loss", "first"] = "loss"
    per_class: bool | None = None


class PacingSettings(Section):
    name: Literal["sync", "buffered"] = "sync"
    over_select: Annotated[float, Ge(1), Le(100)] | None = None
    buffer: Clients | None = None

    @property
    def is_buffered(self) -> bool:
        return self.name == "buffered"

    @property
    def key(self) -> str | None:
        """The setting by which a round does not wait for all its clients, if there is one."""
        if self.is_buffered:
            return "pacing=buffered"
        return "pacing.over_select" if self.over_select not in (None, 1) else None


class SelectorSettings(Section):
    name: str | None = None  # an import path
    args: dict[str, Any] = Field(default_factory=dict)


class LocalEngine(Section):
    name: Literal["local"]
    workers: Annotated[int, Ge(0), Le(MOST_WORKERS)] | None


class FlowerEngine(Section):
    name: Literal["flower"]
    workers: Clients | None  # a cluster may have one for each
    gpu_share: Annotated[float, Ge(1e-4), Le(1)] | None  # Ray counts in ten-thousandths
    connection: str | None = None


class CudaSettings(Section):
    graphs: bool | None = None
    # torch hands out 32, and then the same again.
    streams: Annotated[int, Ge(1), Le(32)] | None = None


class WandbSettings(Section):
    mode: Literal["disabled", "offline", "online"]
    project: str
    entity: str | None
    group: str | None
    name: str | None


class Settings(Section):
    strategy: StrategySettings
    dataset: DatasetSettings
    partition: PartitionSettings = Field(discriminator="name")
    model: ModelSettings
    client_models: Annotated[list[ModelSettings], MinLen(1)] | None = None  # taken in turn
    engine: LocalEngine | FlowerEngine = Field(discriminator="name")
    task: TaskName | None = None  # None until the targets have been seen
    clients: Clients
    rounds: Rounds
    seed: Seed
    participation: Participation
    selector: SelectorSettings = SelectorSettings()
    validation: BelowOne
    folds: Annotated[int, Ge(2), Le(MOST_FOLDS)] | None = None
    fold: Annotated[int, Ge(0), Lt(MOST_FOLDS)] | None = None  # the one that is tested
    deadline: Annotated[float, Ge(SMALLEST), Le(1e9)] | None  # Python's timers end at 9e9
    train: Recipe
    eval: EvalSettings
    device: Literal["auto", "cpu", "cuda", "mps"]
    threads: Workers
    cuda: CudaSettings = CudaSettings()
    fleet: Annotated[str, MinLen(1)] | None = None  # a preset, or the path of a table
    quorum: Share = 0.0
    pacing: PacingSettings = PacingSettings()
    transfer: Transfer = "float32"
    coarseness: Coarseness = 1.0
    secure: Literal["auto"] | bool = "auto"
    privacy: PrivacySettings = PrivacySettings()
    faults: FaultSettings = FaultSettings()
    init: str | None = None
    init_round: Literal["best", "last"] | None = None  # None only without init
    init_head: Literal["grow", "afresh"] | None = None  # likewise
    wandb: WandbSettings
    out: str

    @field_validator("participation", mode="before")
    @classmethod
    def _check_participation(cls, value: Any) -> Any:
        is_range = isinstance(value, list | tuple) and len(value) == 2
        low, high = value if is_range else (value, value)
        if not ({type(low), type(high)} <= {int, float} and 0 < low <= high <= 1):
            raise ValueError("should be a fraction above 0 and at most 1, or [low,high] of such")
        return (low, high) if is_range else value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(explain(error)) from error
        # A demo's devices hold images that are framed already, so devices keep what they are told.
        if settings.dataset.is_on_devices or settings.model.framing == LIBRARY:
            return settings
        return settings.with_framing(settings.model.framing)

    def with_framing(self, framing: str | None) -> Self:
        """Give the model this framing, and with it the data, whose large images it decodes."""
        model = self.model.model_copy(update={"framing": framing})
        dataset = self.dataset.model_copy(update={"framing": framing})
        return self.model_copy(update={"model": model, "dataset": dataset})

    @property
    def connection(self) -> str | None:
        return self.engine.connection if isinstance(self.engine, FlowerEngine) else None

    @property
    def real_deadline(self) -> float | None:
        """The deadline on the host's clock. Under a fleet, it is in simulated time instead."""
        return None if self.fleet else self.deadline

    @property
    def is_compressed(self) -> bool:
        return self.transfer not in FLOAT_TRANSFERS

    @property
    def has_own_codec(self) -> bool:
        return self.transfer not in TRANSFERS

    @property
    def awaits_devices(self) -> bool:
        """Whether devices have yet to say how many they are, their classes or their inputs."""
        dataset = self.dataset
        inputs = dataset.size or dataset.columns or dataset.shape
        return dataset.is_on_devices and not (dataset.classes and dataset.devices and inputs)

    @property
    def counts_each_class(self) -> bool:
        """Whether clients send counts by class. Devices do so only if asked: it shows labels."""
        asked = self.eval.per_class
        return not self.dataset.is_on_devices if asked is None else asked

    @property
    def is_pooled(self) -> bool:
        """Whether the training and test examples are put together before they are divided."""
        return self.partition.merge or self.folds is not None

    @property
    def limits(self) -> tuple[int | None, int | None]:
        """The limits on training and test rows. Pooled ones were limited beforehand."""
        dataset = self.dataset
        return (None, None) if self.is_pooled else (dataset.train_limit, dataset.test_limit)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def deciding(self) -> dict[str, Any]:
        """Return, by dotted key, the settings that say what is computed, and not where."""
        return deciding(self.as_dict())


def deciding(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by dotted key, those of `values` that say what is computed, and not where."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key not in ("out", "engine", "wandb", "device", "cuda"):
            parts = value.items() if isinstance(value, dict) else [(None, value)]
            flat |= {f"{key}.{name}" if name else key: part for name, part in parts}
    flat.pop("dataset.path", None)
    flat.pop("dataset.task", None)  # `task` says it, whether it was given or found
    flat.pop("strategy.title", None)
    flat.pop("dataset.given", None)
    return flat
