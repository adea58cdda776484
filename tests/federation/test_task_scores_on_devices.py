"""What devices tell of their labels and targets, and how a run then words its scores."""

import pytest

from fedweave.deployment.withdrawal.records import purge_records
from fedweave.store.participants import participants
from fedweave.store.run_folder import RunFolder
from tests.support.runs import metrics, summary
from tests.support.table_sites import clinics, fleet_of, on_devices

pytestmark = pytest.mark.usefixtures("_no_waiting")
SHORT = "strategy=fedavg", "model=linear", "rounds=1"


@pytest.mark.parametrize(("asks", "masks"), [(False, True), (True, False), (True, True)])
def test_histograms_leave_only_if_the_run_asks(asks, masks, capsys):
    fleet, sent = fleet_of(clinics("old", "hurts"), "old"), []
    for config in fleet.configs:
        config["dataset.label_column"] = '["old", "hurts"]'
    fleet.after = lambda client, message, reply: sent.append(str(reply))
    told = summary(on_devices(fleet, *SHORT, f"secure={masks}", *["eval.per_class=true"] * asks))
    assert ("histogram" in "".join(sent), "macro_f1" in told) == (asks and not masks, asks)
    assert (told["auroc"] == told["within_auroc"]) == (told["baseline_auroc"] == 0.5) == (not asks)
    assert ("global AUROC within clients" in capsys.readouterr().out) == (not asks)


def test_sites_that_keep_their_scores_give_a_masked_regression_all_its_metrics():
    fleet = fleet_of(clinics("cost"), "cost")
    fleet.configs[1]["policy.share_scores"] = False
    told = summary(folder := on_devices(fleet, *SHORT))
    assert 10 < told["baseline_rmse"] < 40  # the cost is a million, and 3 for each year of age
    assert None not in (told["selected_rmse"], told["r2"], told["baseline_r2"])
    assert metrics(folder)[0]["client_rmse"] == metrics(folder)[0]["client_loss"] == [None] * 3


def test_a_withdrawal_deletes_a_sites_errors_and_its_baseline():
    fleet = fleet_of(clinics("cost"), "cost")
    run = RunFolder(on_devices(fleet, *SHORT, "secure=false", "eval.per_class=true"))
    purge_records(run, run, 1)
    for scores in (summary(run.path)["client_baseline_rmse"], metrics(run.path)[0]["client_rmse"]):
        assert [each is None for each in scores] == [False, True, False]
    assert participants(run) == {0, 2}
