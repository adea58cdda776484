"""What must not change a result. `test_flower.py` adds the engine, `test_resume.py` a kill."""

import pytest

from tests.support.federation import TappedGrid, run_on
from tests.support.runs import outcome, run, saved_bits

# Dropout, augmentation and sampling each draw random numbers.
RANDOM = ("model=squeezenet", "train.augment=true", "participation=[0.5,1.0]", "train.lr=0.005")


@pytest.fixture(scope="module")
def random_run(tmp_path_factory):
    return run(tmp_path_factory.mktemp("random"), *RANDOM)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [RANDOM, ("strategy=fedavg", "participation=0.75")])
def test_the_number_of_workers(overrides, random_run):
    none = random_run if overrides == RANDOM else run("run0", *overrides)
    one, two = (run(f"run{n}", *overrides, f"engine.workers={n}") for n in (1, 2))
    assert outcome(none) == outcome(one) == outcome(two)


class Backwards(TappedGrid):
    def send_and_receive(self, messages, *, timeout=None):
        return super().send_and_receive(list(messages)[::-1], timeout=timeout)


@pytest.mark.parametrize("strategy", ["strategy=fedavg", "strategy=fedapa"])
def test_the_order_of_requests_and_replies(strategy):
    assert outcome(run_on(Backwards(4), "backwards", strategy)) == outcome(run("plain", strategy))


@pytest.mark.slow
def test_how_often_we_evaluate_but_not_the_seed(random_run):
    seldom, other = run("seldom", *RANDOM, "eval.every=2"), run("other", *RANDOM, "seed=1")
    assert saved_bits(random_run) == saved_bits(seldom) != saved_bits(other)
