"""Personalized federated learning on Flower.

The public Python interface is what this module and `fedweave.strategies` list in `__all__`. Every
other module is internal and may change between releases.
"""

import importlib
import os
from typing import TYPE_CHECKING

from fedweave.errors import FedweaveError

if TYPE_CHECKING:
    from fedweave.api import (
        Classifier,
        Comparison,
        Run,
        TrainedModel,
        compare,
        load_model,
        open_run,
        run,
    )

__all__ = [
    "Classifier",
    "Comparison",
    "FedweaveError",
    "Run",
    "TrainedModel",
    "compare",
    "load_model",
    "open_run",
    "run",
]
__version__ = "0.3.0"

# ONNX Runtime reports to its maker from its import on, and other libraries may import it first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    """On first use, since torch takes seconds to import."""
    if name in __all__:
        return getattr(importlib.import_module("fedweave.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
