"""Which round is the best under each task, also where the rounds scored different clients."""

import pytest

from fedweave.server_app.selection import Selection


def selected_among(*rounds):
    selection = Selection("loss")
    for number, scores in enumerate(rounds, start=1):
        record = {"round": number}
        for key, value in scores.items():
            _, client, name = key.rpartition("client_")
            record[f"{client}validation_{name}"] = value
        selection.consider(record | selection.compare(record))
    return selection


def test_never_naming_a_rare_class_does_not_win_by_its_accuracy():
    rounds = [{"accuracy": a, "auroc": b} for a, b in [(0.96, 0.55), (0.95, 0.9), (0.96, 0.8)]]
    assert selected_among(*rounds).round == 2


def test_two_even_classes_are_selected_by_accuracy():
    rounds = [{"accuracy": a, "auroc": b} for a, b in [(0.78, 0.9), (0.8, 0.86), (0.79, 0.91)]]
    assert selected_among(*rounds).round == 2
    assert selected_among({"accuracy": 0.9}, {"accuracy": 0.95, "auroc": 0.7}).round == 2


def test_a_run_that_began_without_an_auroc_goes_on_selecting_by_accuracy():
    later = [{"accuracy": a, "auroc": b} for a, b in [(0.95, 0.7), (0.8, 0.8)]]
    assert selected_among({"accuracy": 0.9}, *later).round == 2


def test_labels_are_selected_by_auroc_or_else_by_loss():
    assert selected_among({"auroc": 0.8, "loss": 0.5}, {"auroc": 0.7, "loss": 0.4}).round == 1
    assert selected_among(*({"auroc": None, "loss": each} for each in (0.5, 0.3, 0.4))).round == 2


def test_a_large_target_does_not_drown_the_others_and_patience_counts_down():
    rounds = [{"rmse": a, "loss": b} for a, b in [(9e5, 0.5), (5.1e5, 0.2), (5e5, 0.4), (6e5, 0.3)]]
    selection = selected_among(*rounds)
    assert (selection.round, selection.evaluations_since) == (2, 2)


@pytest.mark.parametrize(("loss", "result"), [(0.19, "better"), (0.2, "equal"), (0.21, "worse")])
def test_the_absence_of_a_hard_client_wins_no_regression(loss, result):
    first = {"rmse": 3, "loss": 0.6, "client_loss": [1.0, 0.2]}
    later = {"rmse": 1, "loss": loss, "client_loss": [None, loss], "client_images": [0, 10]}
    assert selected_among(first, later).results == {result: 1}


@pytest.mark.parametrize(("loss", "result"), [(0.1, "open"), (1.1, "open"), (1.3, "worse")])
def test_a_total_of_errors_can_only_show_that_a_part_of_it_was_smaller(loss, result):
    hidden = {"rmse": 1, "client_loss": [None, None]}
    first = hidden | {"loss": 0.6, "client_images": [10, 10]}
    later = hidden | {"loss": loss, "client_images": [0, 10]}
    assert selected_among(first, later).results == {result: 1}


@pytest.mark.parametrize(("own", "result"), [(0.6, "worse"), (0.8, "better"), (None, "better")])
def test_common_clients_compare_their_own_auroc_or_else_their_loss(own, result):
    first = {"auroc": 0.6, "client_auroc": [0.5, own and 0.7, None], "client_loss": [1, 1, 1]}
    later = {"auroc": 0.9, "client_auroc": [None, own, None], "client_loss": [None, 0.5, 0.5]}
    shared = {"loss": 1}
    selection = selected_among(first | shared, later | shared | {"client_images": [0, 10, 5]})
    assert selection.results == {result: 1}
