"""The best round and `eval.patience`, where the rounds scored different clients."""

import pytest

from fedweave.server_app.selection import Selection

SIZES = (10, 10, 80)


def selected_among(*rounds, told=True):
    """Each round lists the clients' right answers, with None for one that is absent."""
    selection, records = Selection("loss"), []
    for number, right in enumerate(rounds, start=1):
        sizes = [0 if each is None else size for each, size in zip(right, SIZES, strict=True)]
        own = [each / size if told and size else None for each, size in zip(right, sizes)]  # noqa: B905
        record = {
            "round": number,
            "validation_accuracy": sum(filter(None, right)) / sum(sizes),
            "client_validation_accuracy": own,
        }
        if None in own:
            record["client_validation_images"] = sizes
        record |= selection.compare(record)
        selection.consider(record)
        records.append(record)
    assert Selection.among(records, "loss") == selection
    return selection


def test_the_absence_of_a_hard_client_wins_no_round_and_that_of_an_easy_one_loses_none():
    selection = selected_among((0, 9, 70), (None, 9, 69))  # 79% and then 87%
    assert (selection.round, selection.evaluations_since) == (1, 1)
    assert selected_among((10, 1, 40), (None, 1, 41)).round == 2  # 51% and then 47%


def test_the_common_clients_count_by_their_images():
    assert selected_among((5, 2, 60), (None, 6, 55)).round == 1


@pytest.mark.parametrize(
    ("right", "results"),
    [(51, {"better": 1}), (50, {"open": 1}), (40, {"open": 1}), (39, {"worse": 1})],
)
def test_totals_decide_only_what_no_score_of_the_absent_client_could_change(right, results):
    """Of the first round's 50 right answers, from 40 to 50 are those of the common clients."""
    assert selected_among((5, 5, 40), (None, 0, right), told=False).results == results


def test_a_short_absence_does_not_cost_the_best_round_and_a_lasting_one_does_not_freeze_it():
    best, worse, unclear = (5, 5, 40), (5, 5, 39), (None, 5, 40)
    assert selected_among(best, worse, worse, unclear, unclear, worse, told=False).round == 1
    assert selected_among(best, worse, worse, unclear, unclear, unclear, told=False).round == 6
    selection = selected_among(best, unclear, (None, 5, 39), (None, 5, 38), told=False)
    assert (selection.round, selection.is_out_of(2)) == (2, True)


def test_rounds_without_a_common_client_are_not_compared_by_their_scores():
    selection = selected_among((10, None, None), (None, 0, 8))
    assert (selection.round, selection.results) == (2, {"open": 1})
