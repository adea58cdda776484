"""Compressed runs, simulated and on devices."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from flwr.app import Array, ArrayRecord
from safetensors.torch import load_file

from fedweave import load_model
from fedweave.cli.main import main
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.loading import load_dataset
from fedweave.engines.local import LocalGrid
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.codecs import downlink
from fedweave.federation.codecs.uploads import payload_name
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_bundle
from fedweave.strategies import Layout
from tests.federation.codecs.test_coding import as_tensor, bomb
from tests.strategies.test_contract import OwnClientApp, halves
from tests.support.federation import TappedGrid, is_training, run_on
from tests.support.fleet import PLAIN, Fleet, deploy, model_on, trains
from tests.support.learning import tiny_network
from tests.support.runs import (
    SMALL,
    STRATEGIES,
    metrics,
    mostly_exhaustive,
    outcome,
    refusal,
    run,
    saved_bits,
    summary,
    words_for,
)
from tests.support.sites import in_simulation, write_sites
from tests.test_manual import DOCS, blocks

COMPRESSED, FEDAVG, TOP_K = "transfer=compressed", "strategy=fedavg", "transfer=top_k.TopK"
PARTIAL = ("clients=6", "participation=0.5", "rounds=5")
SEND_NO_BODY = ("fedgh", "fedproto", "lg_fedavg", "local")
EXACT_SHARES = {"fedcp": 0.3, "gpfl": 0.3, "pfedfda": 0.2}  # of the bytes, which are no models

pytestmark = pytest.mark.usefixtures("_no_waiting")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture
def _top_k(monkeypatch):
    """Makes the manual's codec importable."""
    (code,) = blocks(DOCS / "compression.md", "python")
    Path("top_k.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())


def total(folder, key):
    return sum(record[key] for record in metrics(folder))


def server_state(folder):
    return load_bundle(RunFolder(folder).checkpoint)[0]


@pytest.mark.parametrize(
    "strategy", mostly_exhaustive(sorted({*STRATEGIES} - {"closed_form"}), "fedprior", "fedapa")
)
def test_every_strategy_sends_far_less_and_trains_alike(strategy):
    words = (*words_for(strategy), "eval.every=3")
    plain, packed = run("plain", *words), run("packed", *words, COMPRESSED)
    for key in () if strategy in SEND_NO_BODY else ("bytes_up", "bytes_down"):
        exact = EXACT_SHARES.get(strategy, 0)
        assert total(packed, key) < total(plain, key) * (exact + (1 - exact) / 4)
    losses = (metrics(each)[-1]["train_loss"] for each in (plain, packed))
    assert next(losses) == pytest.approx(next(losses), rel=0.1)


def test_the_closed_form_head_is_exact():
    words = (
        "strategy=closed_form",
        "model.tune=head",
        "model.pretrained=first/models/global.safetensors",
    )
    run("first", FEDAVG, "rounds=1")
    assert saved_bits(run("plain", *words)) == saved_bits(run("packed", *words, COMPRESSED))


def test_the_bytes_are_those_of_the_messages_and_scoring_is_not_paid_twice():
    down, up = {"train": [], "evaluate": []}, []

    def tap(request, reply):
        def size(message):
            records = message.content.array_records.values()
            return sum(array.numpy().nbytes for each in records for array in each.values())

        down.get(request.metadata.message_type, []).append(size(request))
        up.append(size(reply))
        return reply

    folder = run_on(TappedGrid(4, tap), "run", FEDAVG, COMPRESSED)
    assert total(folder, "bytes_up") == sum(up)
    assert down["train"][4:] == [32] * 8  # the digest of the model that was scored
    assert total(folder, "bytes_down") == sum(down["train"][:4] + down["evaluate"][:8])
    assert max(down["evaluate"]) < down["train"][0]


@pytest.mark.parametrize("strategy", mostly_exhaustive(["fedprior", "fedavg", "cfl"], "fedprior"))
def test_scoring_changes_no_bit_of_training(strategy):
    words = (f"strategy={strategy}", COMPRESSED, *PARTIAL)
    often, once = run("often", *words), run("once", *words, "eval.every=5")
    torch.testing.assert_close(server_state(often), server_state(once), rtol=0, atol=0)
    for key in ("train_loss", "bytes_up", "bytes_down"):
        assert [each[key] for each in metrics(often)] == [each[key] for each in metrics(once)]


@pytest.mark.usefixtures("_top_k")
@pytest.mark.parametrize(
    "words",
    mostly_exhaustive(
        [
            f"strategy=fedapa {COMPRESSED}",
            f"{FEDAVG} {TOP_K}",
            f"strategy=fedprior {COMPRESSED} fleet=phones partition.newcomers=0.2",
            f"{FEDAVG} {COMPRESSED} fleet=phones pacing=buffered pacing.buffer=2",
            f"{FEDAVG} {TOP_K} fleet=phones pacing=buffered pacing.buffer=2",
        ],
        f"strategy=fedapa {COMPRESSED}",
        f"{FEDAVG} {TOP_K}",
    ),
)
def test_a_run_that_is_cut_off_resumes_with_the_same_bits_and_bytes(words):
    def tap(request, reply):
        if is_training(request, server_round=4):
            raise RunError("cut off")
        return reply

    words = (*words.split(), *PARTIAL, "faults.dropout=0.2")
    with pytest.raises(RunError, match="cut off"):
        run_on(TappedGrid(6, tap), "run", *words)
    assert main(["resume", "run", "engine.workers=0"]) == 0
    assert outcome("run") == outcome(run("unbroken", *words))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"spoiled")])
def test_a_server_that_has_lost_what_it_sent_resumes_to_the_same_models(damage):
    words = (FEDAVG, COMPRESSED)
    for file in list(run("run", *words, "rounds=2").glob("checkpoint/sent/*")):
        damage(file)
    assert main(["resume", "run", "rounds=3", "engine.workers=0"]) == 0
    assert saved_bits("run") == saved_bits(run("unbroken", *words))
    assert total("run", "bytes_down") > total("unbroken", "bytes_down")


def test_it_learns_under_flowers_own_start_with_batchnorm():
    network = tiny_network(norm=True)
    server, client = halves("fedavg", Layout.of(network), clients=5)
    grid = LocalGrid(OwnClientApp(client, "float32"), 5)
    server = replace(server, transfer="compressed")
    result = server.start(grid, ArrayRecord(network.state_dict()), num_rounds=8)
    assert result.evaluate_metrics_clientapp[8]["accuracy"] > 0.7


def test_a_server_without_room_sends_whole_models_and_gets_the_same(monkeypatch):
    words = (FEDAVG, COMPRESSED, "clients=8", "participation=0.25", "rounds=8", "eval.every=8")
    roomy = run("roomy", *words)
    monkeypatch.setattr(downlink, "LEAST_ROOM", 0)
    tight = run("tight", *words)
    assert saved_bits(tight) == saved_bits(roomy)
    assert total(tight, "bytes_down") > total(roomy, "bytes_down")
    assert len(list(tight.glob("checkpoint/sent/*"))) <= 3  # committed, trained and scored


def test_the_saved_model_is_the_one_that_was_scored():
    words = (FEDAVG, COMPRESSED, "coarseness=8", "dataset.test_limit=null", "rounds=2")
    folder = run("run", *words)
    saved = load_file(folder / "models/global.safetensors")
    assert len(max(saved.values(), key=torch.numel).unique()) < 1000  # of 48,000 weights
    test = load_dataset(DatasetSettings(name="digits")).test
    scores = load_model(folder / "models/global.safetensors").predict(test.images)
    right = sum(int(name) == label for name, label in zip(scores, test.labels, strict=True))
    assert right / len(test.labels) == pytest.approx(summary(folder)["accuracy"])


def test_a_reply_that_unpacks_beyond_its_schema_is_refused():
    def tap(request, reply):
        if is_training(request, client=1):
            reply.content[payload_name("model")]["bytes"] = Array(as_tensor(bytes(4) + bomb()))
        return reply

    with pytest.raises(RunError, match="Client 1 failed: its payload cannot be decoded"):
        run_on(TappedGrid(4, tap), "run", FEDAVG, COMPRESSED)


@pytest.mark.parametrize("words", ["transfer=float16", "transfer=float16 secure=true", COMPRESSED])
def test_small_updates_are_not_rounded_away(words):
    def moved(out, *more):
        tiny = (FEDAVG, "train.lr=1e-5", *more)
        first = server_state(run(out, *tiny, "rounds=1"))["model"]
        assert main(["resume", out, "rounds=4", "engine.workers=0"]) == 0
        last = server_state(out)["model"]
        return torch.cat([(last[name] - first[name]).flatten() for name in first])

    exact, found = moved("exact"), moved("found", *words.split())
    assert exact.abs().median() < 1e-6  # a weight of 0.05 has steps of 3e-5 in float16
    assert (found - exact).norm() < (0.6 if words == COMPRESSED else 0.05) * exact.norm()


@pytest.mark.usefixtures("_top_k")
def test_the_manuals_codec_sends_a_hundredth_and_remembers_the_rest():
    words = (FEDAVG, "clients=1", "rounds=1")
    plain, packed = run("plain", *words), run("packed", *words, TOP_K)
    exact, found = (server_state(each)["model"] for each in (plain, packed))
    kept = sum(max(1, round(each.numel() / 100)) for each in exact.values())
    assert total(packed, "bytes_up") == 8 * kept
    (file,) = packed.rglob("clients/**/1.safetensors")
    (memory,) = load_bundle(file)[0].values()
    errors = {"with": 0.0, "without": 0.0}
    for name, each in exact.items():
        errors["with"] += (found[name] + memory[name].view(each.shape) - each).square().sum()
        errors["without"] += (found[name] - each).square().sum()
    assert errors["with"] < errors["without"] / 4


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("transfer=zip", "should be float32, float16, compressed, or the import path"),
        ("transfer=nowhere.Codec", "cannot be imported"),
        ("transfer=fedweave.strategies.Codec", "is not a subclass of Codec with encode"),
        ("coarseness=2", "no effect without transfer=compressed"),
    ],
)
def test_a_transfer_that_cannot_be_is_refused(words, reason, capsys):
    assert reason in refusal(capsys, "run", *SMALL, words)


@pytest.mark.parametrize("secure", [PLAIN, "secure=true"])
def test_a_device_that_loses_its_models_goes_on_with_the_same_bits(sites, secure):
    def before(fleet, client, message):
        if client == 1 and trains(message, 3):
            for kept in list(Path("device1/runs").glob("2*/checkpoint/sent")):
                shutil.rmtree(kept)

    words = (FEDAVG, COMPRESSED, secure, "rounds=4", "train.epochs=1")
    simulated = run("simulated", *words, base=in_simulation(sites))
    fleet = Fleet(sites, before)
    reasons = []
    fleet.after = lambda _, __, reply: reasons.append(reply.has_error() and reply.error.reason)
    assert total(deploy(fleet, *words), "failed") == 0
    assert reasons.count(protocol.LOST_MODEL) == 1
    for client in range(3):
        assert (
            model_on(client).read_bytes() == (simulated / "models/global.safetensors").read_bytes()
        )
        assert len(list(Path(f"device{client}/runs/latest/checkpoint/sent").iterdir())) <= 3


@pytest.mark.usefixtures("_top_k")
def test_a_device_imports_only_a_codec_that_it_allows(sites):
    fleet = Fleet(sites)
    for config in fleet.configs[:2]:
        config["allow"] = "top_k.TopK"
    folder = deploy(fleet, FEDAVG, TOP_K, PLAIN, "rounds=1")
    assert "top_k.TopK is not under `allow`" in (folder / "warnings.log").read_text()
    assert metrics(folder)[0]["sampled"] == 2
