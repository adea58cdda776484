"""A stored run of `fedapa_prior` with hard groups goes on with learned weights."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import fedweave
from fedweave.errors import UsageError
from fedweave.serving.shared_parts import SharedParts
from fedweave.store.formats import SETTINGS
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_bundle, save_tensors
from tests.formats import NETWORK
from tests.store.released import assert_predicts, unpack
from tests.support.runs import run

RUN = "runs/hard_groups"
CHECKPOINT = Path(RUN, "checkpoint/server.safetensors")


def of_group(stored, kind, group):
    prefix = f"{kind} {group}/" if group else f"{kind}/"
    return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}


def test_each_client_gets_its_groups_models_and_trusts_only_that_group():
    unpack("0.2")
    stored, (state, _) = load_file(CHECKPOINT), load_bundle(CHECKPOINT)
    groups = stored["clusters/of_client"].tolist()
    assert set(groups) == {0, 1}
    for client, group in enumerate(groups):
        for old, new in (("model", "models"), ("velocity", "velocities"), ("average", "averages")):
            row = {name: stack[client] for name, stack in state[new].items()}
            assert_close(row, of_group(stored, old, group), rtol=0, atol=0)
        scores = [0.3 if other == group else -1 for other in groups]
        assert state["server"]["scores"][client].tolist() == pytest.approx(scores)
    assert state["server"]["rounds"] == 2


def test_the_state_of_a_selected_round_migrates_too(monkeypatch):
    unpack("0.2")
    with monkeypatch.context() as patch:
        patch.setattr(type(SETTINGS), "stamp", lambda _, content: content | {"format": 2})
        save_tensors(best := Path("best.safetensors"), load_file(CHECKPOINT), {"parts": []})
    assert_close(load_bundle(best)[0], load_bundle(CHECKPOINT)[0], rtol=0, atol=0)


def test_a_state_that_would_not_fit_is_refused_and_the_models_still_predict(monkeypatch):
    expected = unpack("0.2")["stored"]
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(UsageError, match="three models for each of 6 clients"):
        load_bundle(CHECKPOINT)
    assert fedweave.open_run(RUN).model(client=0, trust=NETWORK).classes
    assert_predicts(expected, RUN, 1e-5)


@pytest.mark.parametrize(("most", "rate"), [(8, 5.0), (1, 0.0)])
def test_the_keys_of_the_groups_give_way(most, rate):
    ours = {"server": "fedweave.strategies.fedapa_prior.FedAPAPrior", "momentum": 0.5}
    old = {"max_groups": most, "contrast": 0.15}
    found = SETTINGS.upgrade({"format": 2, "strategy": ours | old}, Path())
    assert found["strategy"] == ours | {"lr": rate, "goodwill": 0.02, "blend": 0.0}
    own = {"server": "my_method.Groups"} | old
    assert SETTINGS.upgrade({"format": 2, "strategy": own}, Path())["strategy"] == own


def test_a_newcomer_gets_the_model_of_the_group_that_is_large_enough():
    unpack("0.2")
    stored = load_file(CHECKPOINT)
    assert stored["clusters/of_client"].bincount().tolist() == [2, 4]
    sent = SharedParts.of_run(RunFolder(RUN), "last").sent
    assert_close(sent, {"model": of_group(stored, "average", 1)}, rtol=0, atol=0)


def test_a_new_run_starts_each_client_from_its_groups_model():
    unpack("0.2")
    same = (
        f"model={NETWORK} dataset.size=8 dataset.channels=1 strategy=fedapa_prior clients=6 "
        "partition=iid partition.groups=2 dataset.train_limit=240 dataset.test_limit=24 "
        "validation=0.25 rounds=1"
    ).split()
    still = ("train.lr=1e-9", "strategy.momentum=0", "strategy.lr=0")
    run("next", f"init={RUN}", "init_round=last", *still, base=same)
    stored, (state, _) = (
        load_file(CHECKPOINT),
        load_bundle(Path("next/checkpoint/server.safetensors")),
    )
    for client, group in enumerate(stored["clusters/of_client"].tolist()):
        row = {name: stack[client] for name, stack in state["models"].items()}
        assert_close(row, of_group(stored, "model", group))
