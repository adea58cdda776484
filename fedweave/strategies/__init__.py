"""Federated methods: one file each, holding its server half and its client half.

The names in `__all__`, and the halves that the YAML files in `conf/strategy` name, are public.
"""

from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Bundle, Tensors, average
from fedweave.datasets.batches.examples import ClientData, Examples
from fedweave.federation.codecs.base import Codec
from fedweave.models.network import Layout, Network
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.selector import Candidate, Selector
from fedweave.strategies.base.server import ServerHalf, Upload
from fedweave.strategies.base.summing import SummingServer, Total
from fedweave.strategies.replies import respond
from fedweave.training.learner import Learner
from fedweave.training.predictors import DecisionRule, Predictor

__all__ = [
    "Bundle",
    "Candidate",
    "ClientData",
    "ClientHalf",
    "Codec",
    "DecisionRule",
    "Examples",
    "Layout",
    "Learner",
    "Network",
    "Predictor",
    "Recipe",
    "Selector",
    "ServerHalf",
    "SummingServer",
    "Tensors",
    "Total",
    "Upload",
    "average",
    "respond",
]
