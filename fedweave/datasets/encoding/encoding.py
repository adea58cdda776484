"""Defines the encoding: how a run turns raw columns, channels and targets into scaled floats."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from annotated_types import Gt
from numpy.typing import NDArray

from fedweave.core.settings.values import Section
from fedweave.datasets.tables.table import Column, Kind

# In deviations. An absurd value then counts as a large one. Signals have real spikes.
COLUMN_LIMIT, CHANNEL_LIMIT = 10.0, 100.0
BUCKETS = 32  # in each of the two halves of a hashed column

Floats = NDArray[np.float32]


class Scale(Section):
    """Maps x to (x − centre) / deviation, in float64."""

    centre: float = 0.0
    deviation: Annotated[float, Gt(0)] = 1.0

    def standardize(self, values: NDArray[Any], limit: float) -> NDArray[np.float64]:
        """Scale the values and clip them to ±`limit`. A missing one becomes the centre."""
        with np.errstate(over="ignore"):
            scaled = (values.astype(np.float64) - self.centre) / self.deviation
        return np.asarray(np.nan_to_num(scaled.clip(-limit, limit), copy=False))


class Feature(Section):
    """Says which inputs one column becomes, in the order of these fields."""

    name: str
    kind: Kind
    scale: Scale | None = None  # of a number or a date; without one, its value is not used
    categories: tuple[str, ...] = ()  # each has an input; a rare or new one sets none
    is_hashed: bool = False  # no category is named, and each sets the two inputs of `buckets_of`
    flags_missing: bool = False  # a last input is 1 where the value is missing

    @property
    def width(self) -> int:
        hashed = 2 * BUCKETS * self.is_hashed
        return bool(self.scale) + len(self.categories) + hashed + self.flags_missing

    def fill(self, inputs: Floats, column: Column) -> None:
        """Write the column into `inputs`, which are `width` zeros for each row."""
        if self.scale:
            inputs[:, 0] = self.scale.standardize(column.values, COLUMN_LIMIT)
        elif column.is_categorical:
            rows = np.flatnonzero(~column.is_missing)
            for slots in self._slots(column.names)[column.values[rows]].T:
                inputs[rows[slots >= 0], slots[slots >= 0]] = 1
        if self.flags_missing:
            inputs[:, -1] = column.is_missing

    def _slots(self, names: Sequence[str]) -> NDArray[np.int64]:
        """Return the inputs that each name sets, or −1 for none."""
        if self.is_hashed:
            return np.array([buckets_of(name) for name in names], np.int64).reshape(-1, 2)
        known = {name: slot for slot, name in enumerate(self.categories)}
        return np.array([known.get(name, -1) for name in names], np.int64).reshape(-1, 1)


class Encoding(Section):
    """Holds all that the sites have agreed on. It is stored with a run and in its models."""

    features: tuple[Feature, ...] = ()  # of a table
    channels: tuple[Scale, ...] = ()  # of a signal
    targets: tuple[Scale, ...] = ()  # of a regression

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {feature.name: feature.kind for feature in self.features}

    @property
    def has_scales(self) -> bool:
        return any((*self.channels, *self.targets, *(each.scale for each in self.features)))

    @property
    def unused(self) -> list[str]:
        """The columns of whose values a network sees nothing."""
        return [each.name for each in self.features if each.width == each.flags_missing]

    def encode(self, columns: Mapping[str, Column], rows: int) -> Floats:
        """Return rows × width inputs. Columns go by name, and an absent one is all missing."""
        inputs, start = np.zeros((rows, self.width), np.float32), 0
        for feature in self.features:
            own = inputs[:, start : (start := start + feature.width)]
            if feature.name in columns:
                feature.fill(own, columns[feature.name])
            elif feature.flags_missing:
                own[:, -1] = 1
        return inputs

    def encode_signals(self, signals: NDArray[Any]) -> Floats:
        """Scale count × channels × length values, each channel by itself."""
        inputs = np.empty(signals.shape, np.float32)
        for channel, scale in enumerate(self.channels):
            inputs[:, channel] = scale.standardize(signals[:, channel], CHANNEL_LIMIT)
        return inputs

    def scale_targets(self, targets: NDArray[Any]) -> NDArray[Any]:
        """Return the targets that a network is trained on. Only a regression's are changed."""
        if not self.targets:
            return targets
        centres = np.array([scale.centre for scale in self.targets])
        deviations = np.array([scale.deviation for scale in self.targets])
        scaled: Floats = ((targets - centres) / deviations).astype(np.float32)
        return scaled


def buckets_of(name: str) -> tuple[int, int]:
    """Return a hashed category's two inputs. ONNX Runtime has the same hash, as MurmurHash3."""
    from sklearn.utils import murmurhash3_32

    hashed = int(murmurhash3_32(name, seed=0, positive=True))
    return hashed % BUCKETS, BUCKETS + hashed // BUCKETS % BUCKETS
