"""No method's defaults may leave it equal to a simpler one."""

import itertools

import pytest
import torch

from fedweave.models.saved import read_model_file
from tests.support.runs import STRATEGIES, run

SETTING = ("clients=6", "partition.alpha=2", "rounds=4", "eval.every=4")

SWITCHES = {
    "apple": ["vector_lr=0", "mu=0"],
    "dbe": ["kappa=0"],
    "ditto": ["lam=0"],
    "fedala": ["blend_lr=0"],
    "fedamp": ["lam=0", "sigma=1e9"],
    "fedapa": ["lr=0"],
    "fedapa_plus": ["lr=0", "threshold=0", "boost=0"],
    "fedavgm": ["momentum=0"],
    "fedgh": ["lr=0"],
    "fedpac": ["lam=0"],
    "fedphp": ["lam=0", "momentum=0"],
    "fedproto": ["lam=0"],
    "fedprox": ["mu=0"],
    "fedtrimmedavg": ["trim=0"],
    "moon": ["mu=0"],
    "multikrum": ["malicious=0"],
    "pfedhn": ["lr=0"],
    "pfedla": ["lr=0"],
}


def model_of_client_0(folder, *overrides):
    models = run(folder, *SETTING, *overrides) / "models"
    # Client 0's if there is one, or else the global one, with any frozen weights.
    weights = read_model_file(min(models.glob("[cg]*.safetensors")))[0]
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


@pytest.fixture(scope="module")
def by_default(tmp_path_factory):
    return {
        name: model_of_client_0(tmp_path_factory.mktemp(name), f"strategy={name}")
        for name in STRATEGIES
    }


def differ(first, second):
    return (first - second).abs().max() > 2e-7  # beyond rounding


@pytest.mark.slow
def test_no_two_strategies_are_the_same(by_default):
    pairs = itertools.combinations(by_default, 2)
    same = [pair for pair in pairs if not differ(*(by_default[name] for name in pair))]
    assert same == [("fedavg", "fedbn")]  # which warns, since LeNet-5 has no norm layers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "switch"), [(name, switch) for name in SWITCHES for switch in SWITCHES[name]]
)
def test_each_of_its_parts_is_switched_on(by_default, strategy, switch):
    switched_off = model_of_client_0("run", f"strategy={strategy}", f"strategy.{switch}")
    assert differ(by_default[strategy], switched_off)
