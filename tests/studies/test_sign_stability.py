import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import conv2d, max_pool2d

from fedweave.cli.main import main
from fedweave.core.settings.inputs import ModelSettings
from fedweave.datasets.images import Split
from fedweave.models.model import build_model
from fedweave.server_app.checkpoint import Checkpoints
from fedweave.server_app.plan import make_plan
from fedweave.store.run_folder import RunFolder
from fedweave.studies.sign_stability import misaligned_share, pack
from fedweave.training.probes import filter_signs
from tests.support.runs import metrics, run, saved_bits, without_costs

ON = "eval.sign_stability=true"
# Few enough images that the probe is all of them, and steps large enough to turn filters round.
TINY = ("clients=2", "dataset.train_limit=60", "validation=0", "train.lr=0.2", "train.epochs=4")


def stability(folder):
    return json.loads(Path(folder, "sign_stability.json").read_text())


def test_a_filter_is_misaligned_when_the_products_of_signs_sum_below_zero():
    final = torch.tensor([[1, 1, -1, -1, 1, 1, 1, 1, 1]] * 4)
    signs = torch.tensor(
        [
            [1, 1, -1, -1, 1, -1, -1, -1, -1],  # +1
            [1, 1, -1, 1, 1, -1, -1, -1, -1],  # −1
            [1, -1, 0, 0, 0, 0, 0, 0, 0],  # 0
            [0, 0, 0, 0, 0, 0, 0, 0, -1],  # −1
        ]
    )
    shares = [misaligned_share(pack(row[None]), pack(final[:1])) for row in signs]
    assert shares == [0, 1, 0, 1]
    assert misaligned_share(pack(signs), pack(final)) == 0.5


def test_every_convolution_is_probed_before_its_relu_folded_or_not():
    model = build_model(ModelSettings(name="squeezenet"), (32, 32, 3), ("a", "b"), seed=0)
    images = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0))
    signs = filter_signs(model, Split(images.byte().numpy(), torch.arange(2).numpy()))
    assert len(signs) == 1 + 8 * 3
    assert signs["features.12.expand3x3"].shape == (256, 2)
    assert all(layer.min() == -1 for layer in signs.values())


@pytest.mark.parametrize("strategy", ["fedavg", "fedper"])
def test_a_run_reports_equation_8_and_keeps_its_bits(strategy):
    overrides = (*TINY, f"strategy={strategy}", "rounds=2")
    noted, plain, earlier = (
        run("on", *overrides, ON),
        run("off", *overrides),
        run("1", *overrides, "rounds=1"),
    )
    assert saved_bits(noted) == saved_bits(plain)
    assert without_costs(metrics(noted)) == without_costs(metrics(plain))  # it saves more models
    plan = make_plan(RunFolder(noted).read_settings())
    images = torch.from_numpy(plan.data.train.images[:60]).permute(0, 3, 1, 2) / 127.5 - 1

    def signs(w):
        first = conv2d(images, w["conv1.weight"], w["conv1.bias"])
        second = conv2d(max_pool2d(first.relu(), 2), w["conv2.weight"], w["conv2.bias"])
        return first.sign(), second.sign()

    def misaligned(weights, final):
        pairs = zip(signs(weights), signs(final), strict=True)
        return torch.stack([((a * b).sum((0, 2, 3)) < 0).float().mean() for a, b in pairs])

    names = ["global"] if strategy == "fedavg" else ["client-0", "client-1"]
    start, expected = plan.model.stock_weights({}), torch.zeros(3, 2)
    for name in names:
        middle, final = (
            load_file(at / "models" / f"{name}.safetensors") for at in (earlier, noted)
        )
        expected += torch.stack([misaligned(w, final) for w in (start, middle, final)]) / len(names)
    found = stability(noted)
    assert expected[0].sum() > 0
    assert (found["format"], found["rounds"]) == (4, [0, 1, 2])
    torch.testing.assert_close(torch.tensor(list(found["layers"].values())).T, expected)
    assert found["misaligned"] == pytest.approx((expected @ torch.tensor([6, 16.0]) / 22).tolist())


@pytest.mark.slow
def test_replayed_and_added_rounds_give_the_results_of_an_unbroken_run(monkeypatch):
    overrides = (*TINY, "strategy=fedper", "eval.every=2", ON)
    unbroken, save = run("unbroken", *overrides, "rounds=4"), Checkpoints.commit

    def stop_before_the_third_commit(checkpoints, server_round):
        if server_round == 3:
            raise KeyboardInterrupt
        save(checkpoints, server_round)

    broken = run("broken", *overrides, "rounds=2")
    assert stability(broken)["rounds"] == [0, 2]
    with monkeypatch.context() as patch:  # round 3 is noted as the last, and then is not
        patch.setattr(Checkpoints, "commit", stop_before_the_third_commit)
        assert main(["resume", str(broken), "rounds=3"]) == 130
    assert main(["resume", str(broken), "rounds=4"]) == 0
    assert stability(broken) == stability(unbroken)
    assert stability(broken)["rounds"] == [0, 2, 4]

    shutil.rmtree(broken / "checkpoint" / "signs")
    assert main(["resume", str(broken), "rounds=5"]) == 0
    assert stability(broken)["rounds"] == [0, 5]
    assert "leaves out round 2" in (broken / "warnings.log").read_text()
