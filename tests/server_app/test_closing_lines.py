"""What a run reports beside its accuracy, worked out again from the files that it serves."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedweave import load_model
from fedweave.cli.main import main
from fedweave.errors import UsageError
from fedweave.federation.exchanges.scores import pool_scores
from fedweave.federation.score_sheet import BASELINE, SPLITS, ScoreSheet
from fedweave.federation.scored import TALLIES, Scored
from fedweave.server_app.progress import show_result
from fedweave.serving.shared_parts import SharedParts
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.store.tensor_files import load_tensors
from fedweave.training.tasks import Classes
from tests.support.fleet import Fleet, deploy, model_on
from tests.support.runs import metrics, refusal, run, summary
from tests.support.sites import in_simulation, write_sites
from tests.support.table_sites import clinics, fleet_of, simulated

pytestmark = pytest.mark.usefixtures("_no_waiting")


def served_answers(sites, folder="run"):
    """The name of each test image, the probability of its answer, and whether that is right."""
    names, confidence, right = [], [], []
    for client in range(3):
        model, files = load_model(folder, client), sorted(sites.glob(f"site{client}/test/*/*"))
        for file, shares in zip(files, model.probabilities(files), strict=True):
            names.append(file.name)
            confidence.append(shares.max())
            right.append(model.classes[shares.argmax()] == file.parent.name)
    return names, np.array(confidence), np.array(right)


@pytest.mark.parametrize("strategy", ["fedavg", "fedper", "knn_per"])
def test_the_calibration_error_is_that_of_the_served_probabilities(strategy):
    sites = write_sites("sites")
    run(
        "run",
        f"strategy={strategy}",
        "rounds=3",
        "eval.per_class=true",
        base=in_simulation(sites)[:-1],
    )
    _, confidence, right = served_answers(sites)
    bins = np.digitize(confidence, np.arange(1, 10) / 10)
    expected = sum(
        (bins == at).mean() * abs(confidence[bins == at].mean() - right[bins == at].mean())
        for at in set(bins)
    )
    assert summary("run")["selected_calibration_error"] == pytest.approx(expected, abs=2e-4)
    assert summary("run")["calibration_error"] == metrics("run")[-1]["calibration_error"]


def skewed_sites():
    """Sites whose commonest training classes are one, two and five, with 4, 4 and 0 test images."""
    sites = write_sites("sites")
    for site, common in enumerate(("one", "two", "five")):
        for folder in sites.glob(f"site{site}/train/*"):
            for file in sorted(folder.iterdir())[2:] if folder.name != common else ():
                file.unlink()
    shutil.rmtree(sites / "site2/test/five")
    return sites


def test_the_baseline_names_each_clients_commonest_training_class(capsys):
    run("run", "rounds=1", base=in_simulation(skewed_sites()))
    assert summary("run")["baseline_accuracy"] == 8 / 28
    assert "commonest class would score 28.6%" in capsys.readouterr().out.splitlines()[-3]


@pytest.mark.parametrize(("asks", "secure"), [(False, False), (True, False), (True, True)])
def test_devices_tell_of_their_skew_and_their_confidence_only_if_asked(asks, secure):
    fleet, sent = Fleet(skewed_sites()), set()
    fleet.after = lambda client, message, reply: sent.update(map(str, [*reply.content.items()]))
    words = "strategy=fedavg", "rounds=1", f"secure={secure}", *["eval.per_class=true"] * asks
    told, in_clear = summary(deploy(fleet, *words)), asks and not secure
    assert [any(key in each for each in sent) for key in ("baseline", "-bins")] == [in_clear] * 2
    assert told["baseline_accuracy"] == (8 / 28 if asks else None)
    assert (told["calibration_error"] is not None, told["data_digest"]) == (asks, None)


def test_the_data_digest_follows_the_images_and_not_their_place():
    sites = write_sites("sites")
    moved = Path(shutil.copytree(sites, "moved")).absolute()
    first, same = (run(p.name + "-run", "rounds=1", base=in_simulation(p)) for p in (sites, moved))
    next(moved.glob("site0/train/*/*")).unlink()
    other = run("other", "rounds=1", base=in_simulation(moved))
    digests = [summary(each)["data_digest"] for each in (first, same, other)]
    assert digests[0] == digests[1] != digests[2]


def test_the_accuracy_is_also_given_without_the_copies_in_the_users_own_split(capsys):
    sites = write_sites("sites")
    for file in sorted(sites.glob("site1/train/two/*"))[:5]:
        shutil.copy(file, sites / "site1/test/two" / f"copy-{file.name}")
    run("run", "strategy=fedper", "rounds=2", base=in_simulation(sites))
    names, _, right = served_answers(sites)
    expected = right[[not name.startswith("copy") for name in names]].mean()
    told = summary("run")
    assert (told["test_copies"], told["selected_accuracy_without_copies"]) == (5, expected)
    assert expected != told["selected_accuracy"]
    assert f"5. Without them, the accuracy is {expected:.1%}" in capsys.readouterr().out


def with_a_site_that_only_tests():
    """The second site's classes, two and three, are trained on by the first."""
    sites = write_sites("sites")
    (sites / "site1/train/three").rename(sites / "site0/train/three")
    shutil.rmtree(sites / "site1/train")
    return sites


@pytest.mark.parametrize("strategy", ["fedprior", "ditto", "fedapa_prior"])
def test_a_site_with_only_test_images_gets_the_newcomers_model(strategy):
    sites, words = with_a_site_that_only_tests(), (f"strategy={strategy}", "rounds=3")
    run("run", *words, base=in_simulation(sites))
    sent = SharedParts.of_run(RunFolder("run")).sent["model"]
    saved = load_tensors(served_round(RunFolder("run")).client_model(1))[0]
    assert saved["fc3.weight"].equal(sent["head.weight"])
    assert summary("run")["selected_accuracy"] == served_answers(sites)[2].mean()


def test_the_baseline_of_such_a_site_is_the_commonest_class_of_the_others():
    sites = write_sites("sites")
    for site, common in enumerate(("one", "two", "one")):
        for folder in sites.glob(f"site{site}/train/*"):
            for file in sorted(folder.iterdir())[3:] if folder.name != common else ():
                file.unlink()
    for name in ("one", "two"):
        shutil.copytree(sites / "site0/test" / name, sites / "site3/test" / name)
    next(sites.glob("site3/test/two/*")).unlink()
    run("run", "rounds=1", base=in_simulation(sites))
    assert summary("run")["baseline_accuracy"] == (4 + 4 + 4 + 4) / (12 + 8 + 12 + 7)


def test_the_last_line_of_two_classes_has_the_auroc_beside_the_accuracy(capsys):
    fleet_of(clinics("ill"), "ill")
    told = summary(run("run", "rounds=1", "eval.per_class=true", base=simulated("ill")[:-1]))
    scores = f"accuracy {told['accuracy']:.1%} and AUROC {told['auroc']:.3f} after 1 round"
    assert capsys.readouterr().out.splitlines()[-2].endswith(scores)


def test_a_numbered_client_without_test_images_is_called_a_client(capsys):
    words = ("clients=20", "train.steps=1", "rounds=1")
    images = summary(run("run", base=words))["client_images"]["test"]
    line = f"covers 19 of 20 clients. It leaves out client {images.index(0)}, which has no test"
    assert line in capsys.readouterr().out


def test_a_run_and_a_report_say_whose_images_and_how_many_are_behind_the_accuracy(capsys):
    sites = write_sites("sites")
    for site in (0, 2):
        shutil.rmtree(sites / f"site{site}/test")
    for number, file in enumerate(sorted(sites.glob("*/*/*/*"))):
        subject = f"t{file.parent.name}" if "test" in file.parts[-3:] else f"p{number}"
        file.rename(file.with_name(f"{subject}_{file.name}"))
    run("run", "rounds=1", "dataset.group_pattern=^([a-z0-9]+)_", base=in_simulation(sites))
    said, accuracy = capsys.readouterr().out, summary("run")["selected_accuracy"]
    # Wilson's bounds for two subjects solve 2 (accuracy - p)² = z² p (1 - p).
    square = 1.959964**2
    low, high = sorted(abs(np.roots([2 + square, -4 * accuracy - square, 2 * accuracy**2])))
    luck = f"8 test images of 2 subjects, so its 95% interval is {100 * low:.1f}–{high:.1%}."
    assert "covers 1 of 3 clients. It leaves out clients site0, site2, which have no test" in said
    assert f"The score rests on {luck}" in said
    assert main(["report", "run", "out=report"]) == 0
    said = Path("report/results.md").read_text(encoding="utf-8")
    assert f"{accuracy:.1%} rests on {luck}" in said
    assert "no test images, and are not in it: site0, site2." in said


def test_the_interval_of_devices_says_that_their_subjects_are_unknown(capsys):
    show_result(RunFolder(deploy(Fleet(write_sites("sites")), "strategy=fedavg", "rounds=1")))
    assert re.search("rests on 32 test images, .* wider if some are of", capsys.readouterr().out)


def test_a_strategy_of_one_round_has_no_time_left_after_it(capsys):
    run("run", "strategy=closed_form", "rounds=5000", base=in_simulation(write_sites("sites")))
    said = capsys.readouterr().out
    assert re.search(r"3 clients, 1 round\b.*^round 1/1 .* 0:00:00 left$", said, re.DOTALL | re.M)


def test_a_fold_says_that_it_trains_on_a_site_that_only_tested():
    run("run", "rounds=1", "folds=2", "fold=0", base=in_simulation(with_a_site_that_only_tests()))
    said = "\n".join(summary("run")["data"])
    assert "Splits: 2 folds of" in said
    assert "no longer only test: site1." in said


def test_a_device_that_only_tests_leaves_the_baseline_unknown():
    words = "strategy=fedavg", "rounds=1", "secure=false", "eval.per_class=true"
    told = summary(deploy(Fleet(with_a_site_that_only_tests()), *words))
    assert told["baseline_accuracy"] is None


@pytest.mark.parametrize(
    ("baseline", "images", "pooled"), [(None, 4, None), (1, 4, 4 / 9), (0, 0, 3 / 5)]
)
def test_a_sum_has_a_baseline_only_if_it_covers_all_test_images(baseline, images, pooled):
    def tallies(right, images):
        rows = dict.fromkeys(SPLITS, sheet.rows["test"] | {"examples": images})
        rows |= {} if right is None else {BASELINE: {"examples": images, "correct": right}}
        return Scored(sheet, rows).contribution().tensors[TALLIES]["scores"]

    sheet = ScoreSheet(Classes(3), is_detailed=False, sums_baseline=True)
    total = sheet.rows_of(tallies(3, 5) + tallies(baseline, images), {})
    assert pool_scores(sheet, total, {}, 2).get("baseline_accuracy") == pooled


def test_a_device_with_only_test_images_gets_the_same_model():
    sites, words = with_a_site_that_only_tests(), ("strategy=ditto", "rounds=2")
    run("simulated", *words, base=in_simulation(sites))
    deploy(Fleet(sites), *words, "secure=false")  # two that train are too few to mask
    assert model_on(1).read_bytes() == Path("simulated/models/client-1.safetensors").read_bytes()


@pytest.mark.parametrize("strategy", ["local", "fedper", "ifca"])
def test_a_strategy_without_a_whole_model_for_such_a_site_is_refused(strategy, capsys):
    sites, choice = with_a_site_that_only_tests(), f"strategy={strategy}"
    message = refusal(capsys, "run", *in_simulation(sites), choice, "out=simulated")
    assert "Client 1 (site1) has no training examples" in message
    assert not Path("simulated").exists()
    with pytest.raises(UsageError, match="Client 1 has no training examples"):
        deploy(Fleet(sites), choice)
