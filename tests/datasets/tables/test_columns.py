"""Each column is taken for what it is, or is refused by name."""

from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.device_data import for_this_device
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.tables.reading import read_features
from fedweave.errors import UsageError
from fedweave.store.device_folder import DeviceConfig, DeviceFolder
from tests.support.images import advised
from tests.support.sheets import as_text, read, read_with_notes, save, values

JAN_31 = (date(2024, 1, 31) - date(1970, 1, 1)).days
MEASURED = [f"{50 + n * 7 % 23}.5" for n in range(30)]


def column(cells, separator=",", **keys):
    return read(as_text(separator, x=cells), **keys).columns["x"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["1", "?", "NA", "N/A", "#N/A", "-", "", "None", "#DIV/0!", ".", "inf"],
            [1] + [None] * 10,
        ),
        (["1,234.5", "2,000", "12,34,567"], [1234.5, 2000, 1234567]),
        (["1.234,5", "2.000", "0,5"], [1234.5, 2000, 0.5]),
        (["1\u202f234,5", "1’234", "1 000 000"], [1234.5, 1234, 1e6]),
        (["1.5", "2,5"], [1.5, 2.5]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["−3", "+4", "1E-3", "1,5E+02", ".5", "5.", "１２"], [-3, 4, 0.001, 150, 0.5, 5, 12]),
        (["$1,200.50", "($30)", "-$2", "$(4)", "7-"], [1200.5, -30, -2, -4, -7]),
        (["12,50 €", "3 €"], [12.5, 3]),
        (["12%", "7.5 %", "0"], [12, 7.5, 0]),
        (["72 kg", "80kg", "65"], [72, 80, 65]),
        (["5.5mg/dl", "6 mg/dl"], [5.5, 6]),
        (["'12", "'13.5'"], [12, 13.5]),
        (["1 day", "3 days"], [1, 3]),
        (["<0.5", "0.7", "1.2", "3", "> 100"], [0.5, 0.7, 1.2, 3, 100]),
        (["Yes", "no", "TRUE", "0", "unknown"], [1, 0, 1, 0, None]),
        (["6:30", "12:00 AM", "1:15:00 pm"], [6.5, 0, 13.25]),
        (["01", "02", "11"], [1, 2, 11]),
        (["120", "-999", "-8"], [120, None, -8]),
        (["-12", "-999", "-800"], [-12, -999, -800]),
    ],
)
def test_numbers_as_people_write_them(cells, expected):
    assert values(column(cells)) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("2024-01-31", "2024/1/31", "31/01/2024", "1/31/24", "31.01.24", "31-Jan-24", "31JAN2024"),
        *("January 31st, 2024", "Wed, 31 Jan 2024", "31. Januar 2024", "2024年1月31日"),
        *("2024-01-31T05:30:00+05:30", "2024-01-30 19:00:00.000 -0500", "1/31/2024 12:00 AM"),
    ],
)
def test_dates_as_people_write_them(text):
    found = column([text, "NaT"])
    assert (found.kind, values(found)) == ("date", [JAN_31, None])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["None", "Mild", "NA", "?"], ["none", "mild", None, None]),
        (["NA", "EU", "APAC", ""], ["na", "eu", "apac", None]),
        (["+", "-", "++"], ["+", "-", "++"]),
        (["Male", " male", "MALE."], ["male"] * 3),
        (["F", "N"], ["f", "n"]),
        (["02134", "10001"], ["2134", "10001"]),
        (["<30", ">=30"], ["<30", ">=30"]),
        (["2", "3", "5more"] * 3, ["2", "3", "5more"] * 3),
        (["6 months", "1 year"] * 3, ["6 months", "1 year"] * 3),
        (["10-19", "20-29"], ["10-19", "20-29"]),
    ],
)
def test_categories_keep_their_names(cells, expected):
    assert values(column(cells)) == expected


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        ([*MEASURED, "7O.5"], "Row 32 .* '7O.5' in the column 'x', which is not a number"),
        ([*MEASURED, *["pending"] * 40], "'pending'"),
        (["0", "1"] * 20 + ["l"], "'l'"),
        ([*MEASURED, "01. Mai"], "'01. Mai'"),
        ([*"01234" * 10, "2x", "3..", "l", "4?"], "'2x'"),
        (["1.5", "2..5", "3.5"], "'2..5'"),
        ([f"{each} kg" for each in MEASURED] + ["150 lb"], "one unit"),
        (["12%", "0.3"], "fractions without %"),
        (["2024-01-31", "2024-02-01", "2024-02-30"], "not a date"),
        (["31/01/2024", "01/31/2024"], "Write them all alike"),
        (["31/01/34", "31/01/37"], "either century"),
        (["31/01/28", "31/01/33", "31/01/45", "31/01/60"], "either century"),
        (["AA", "Aa", "aa"], "exact_names"),
    ],
)
def test_a_stray_cell_is_refused_and_makes_no_categories(cells, said):
    with pytest.raises(UsageError, match=said):
        column(cells)


@pytest.mark.parametrize(
    ("cells", "separator", "first", "other", "second"),
    [
        (["1,234", "7"], ",", 1.234, "decimal_point", 1234),
        (["1.234", "7"], ";", 1234, "decimal_point", 1.234),
        (["01/02/2024", "03/04/2024"], ",", JAN_31 - 29, "day_first", JAN_31 + 1),
    ],
)
def test_an_ambiguous_column_is_refused_with_the_key_that_settles_it(
    cells, separator, first, other, second
):
    text = as_text(separator, **{"Größe (m, ca.)": cells})
    with pytest.raises(UsageError, match="Größe") as error:
        read(text)
    for types, expected in (
        (advised(error.value)["types"], first),
        ({"größe (m, ca.)": other}, second),
    ):
        assert values(*read(text, types=types).columns.values())[0] == expected


def test_a_last_year_settles_the_century_of_two_digits():
    def born(cells, **keys):
        days = values(column(cells, **keys))
        return [date.fromordinal(date(1970, 1, 1).toordinal() + int(each)) for each in days]

    cells = ["12-Mar-34", "12-Mar-37", "12-Mar-05"]
    with pytest.raises(UsageError, match="either century") as error:
        column(cells)
    assert born(cells, **advised(error.value))[1:] == [date(1937, 3, 12), date(2005, 3, 12)]
    cells = ["01/02/20", "01/02/21", "01/02/37"]
    with pytest.raises(UsageError, match="whether the day") as error:
        column(cells, types={"x": "date_until_2020"})
    assert born(cells, **advised(error.value)) == [date(n, 1, 2) for n in (2020, 1921, 1937)]


@pytest.mark.parametrize("codes", ["{x = [98, 99]}", '{x = "98|99"}', '"{x:98|99}"'])
def test_a_device_takes_missing_codes_from_its_toml(codes):
    folder = DeviceFolder(Path.cwd())
    save(as_text(x=["1", "98", "2", "99", "3", "4"]), "own.csv")
    folder.config.write_text(
        f'partition-id = 0\n[dataset]\nname = "table"\npath = "own.csv"\nmissing = {codes}\n'
    )
    for config in (folder.read_config(), DeviceConfig.parse(folder.read_node_config())):
        own = config.data(folder, DatasetSettings(name="devices", columns={"x": "number"}))
        data = load_dataset(for_this_device(own))
        read_back = np.concatenate([data.train.images, data.test.images]).ravel()
        np.testing.assert_array_equal(np.sort(read_back), [1, 2, 3, 4, np.nan, np.nan])


@pytest.mark.parametrize("codes", ["{bp:999|999/999}", "{bp (systolic):999,bp (diastolic):999}"])
def test_missing_codes_reach_both_parts_of_a_blood_pressure(codes):
    cells = ["999", "999/999", *(f"{110 + n % 7}/{70 + n % 9}" for n in range(20))]
    table, notes = read_with_notes(as_text(bp=cells), missing=codes)
    parts = [values(each)[:3] for each in table.columns.values()]
    assert parts == [[None, None, 110], [None, None, 70]]
    assert "no such column" not in notes


def test_other_columns_and_like_files_settle_a_notation():
    table = read(as_text(";", x=["1,234"], y0=["2,5"], a=["01/02/2024"], b=["31/01/2024"]))
    assert (values(table.columns["x"]), values(table.columns["a"])) == ([1.234], [JAN_31 + 1])
    save(as_text(x=["01/02/2024"]), "d/a.csv")
    save(as_text(x=["31/01/2024"]), "d/b.csv")
    save(as_text(x=["45322"]), "d/c.csv")
    table = read(Path("d"))
    assert values(table.columns["x"]) == [JAN_31 + 1, JAN_31, JAN_31]
    assert table.date_orders == {"x": "day_first"}


def test_what_only_identifies_a_row_is_no_feature():
    rows = range(40)
    text = as_text(
        ID=[7 * n for n in rows],
        visitId=[n * n for n in rows],
        ticket=[f"T{n}" for n in rows],
        counter=[1000 + n * 7 % 40 for n in rows],
        account=[10**9 + n**4 for n in rows],
        comment=[f"Seen on day {n}, and sent home" for n in rows],
        fold=[n % 5 for n in rows],
        income=[20_000 + n**3 for n in rows],
        ward_id=[n % 3 for n in rows],
        persons=[n % 5 for n in rows],
    )
    table, notes = read_with_notes(text)
    assert table.kinds == {"income": "number", "ward_id": "category", "persons": "number"}
    assert "ID, visitId, ticket, counter, account, comment, fold." in notes
    assert "counter" in read(text, types={"counter": "number"}).columns


@pytest.mark.parametrize("name", ["patient", "Patient ID", "patient_nbr", "pid", "user_id", "id"])
def test_subjects_sites_and_splits_are_no_features(name):
    subjects = {name: ["p1", "P1", "p2", "p3"]}
    table = read(
        as_text(hospital="aabb", part=["Train", "train", "val", "test"], x="1234", **subjects)
    )
    assert list(table.columns) == ["x"]
    assert table.subjects.values.tolist() == [0, 0, 1, 2]
    assert values(table.sites) == list("aabb")
    assert table.splits.tolist() == ["train", "train", "validation", "test"]


@pytest.mark.parametrize(
    ("columns", "keys", "said"),
    [
        ({"site": ["a", "", "a", "a"]}, {}, "Row 3 .* names no site"),
        ({"split": ["train", "tset", "test", "train"]}, {}, "'tset'"),
        ({"clinic": "aabb", "hospital": "abab"}, {}, "dataset.client_column"),
        ({}, {"client_column": "school"}, "no column school"),
        ({"leaky": "1234"}, {"ignore": ["leeky"]}, "leaky"),
        ({}, {"ignore": ["x"]}, "no feature"),
    ],
)
def test_unclear_roles_are_refused(columns, keys, said):
    with pytest.raises(UsageError, match=said):
        read(as_text(x="1234", **columns), **keys)


@pytest.mark.parametrize(
    ("twin", "label"),
    [
        ([n % 2 for n in range(30)], ["ill", "well"] * 15),
        ([float(each) * 2.2 for each in MEASURED], MEASURED),
    ],
)
def test_the_target_under_another_name_is_refused(twin, label):
    text = as_text(x=[n % 7 for n in range(30)], twin=twin, label=label)
    with pytest.raises(UsageError, match="'twin' is the target under another name"):
        read(text)
    assert list(read(text, ignore=["twin"]).columns) == ["x"]


def test_a_model_reads_new_rows_by_the_kinds_that_it_knows():
    kinds = {
        "stage": "category",
        "dose": "number",
        "seen": "date",
        "region": "code",
        "bp": "number",
    }
    settings = DatasetSettings(name="table", types={"seen": "day_first"})
    cells = {
        "ID": ["007"],
        "Region": ["NA"],
        "seen": ["01/02/2024"],
        "dose": ["1,5"],
        "stage": [2.0],
    }
    for source in (save(as_text(";", **cells)), cells, pd.DataFrame(cells)):
        found = read_features(source, kinds, settings)
        assert [values(each)[0] for each in found.columns.values()] == [
            "2",
            1.5,
            JAN_31 + 1,
            "na",
            None,
        ]
        assert (found.ids, found.absent) == ({"ID": ["007"]}, ("bp",))
    assert values(read_features(save("dose\n1,5\n2,5\n"), {"dose": "number"}).columns["dose"]) == [
        1.5,
        2.5,
    ]
    with pytest.raises(UsageError, match="'high' in the column 'dose'"):
        read_features({"dose": ["high"]}, kinds)


@pytest.mark.parametrize(
    ("cells", "codes"),
    [
        ([*MEASURED, "999", "999.0", "999"], "999"),
        ([*"12345" * 4, "98", "99", "99"], "98|99"),
        ([*MEASURED, "-9", "-9", "999.90"], "-9|999.9"),
    ],
)
def test_a_code_for_a_missing_value_is_refused_until_a_key_says_what_it_is(cells, codes):
    with pytest.raises(UsageError, match="may stand for a missing value") as error:
        column(cells)
    assert f"dataset.missing={{x:{codes}}}" in str(error.value)
    measured = list(map(float, cells))
    assert values(column(cells, missing=f"{{x:{codes}}}")) == [*measured[:-3], None, None, None]
    assert values(column(cells, types={"x": "number"})) == measured


@pytest.mark.parametrize(
    "cells", [[95, 96, 97, 98, 99] * 3, [20, 55, 80, 99] * 3, [-9, -3, 0, 4] * 3, [0, 0, 99] * 3]
)
def test_measurements_that_merely_equal_a_code_are_kept(cells):
    assert values(column(cells)) == cells


def test_codes_serve_targets_and_words():
    x = ["NASK", "pending", *MEASURED, "1"]
    text = as_text(x=x, label=[*MEASURED, *["999"] * 3])
    with pytest.raises(UsageError, match="999 in 'label'"):
        read(text, missing={"x": "pending"})
    assert len(read(text, missing={"x": "pending"}, types={"label": "number"})) == 33
    table = read(text, missing="{X: Pending, label: 999}")
    assert values(table.columns["x"]) == [None, None, *map(float, MEASURED[:28])]


def test_a_blood_pressure_is_two_numbers_in_training_and_in_a_single_new_row():
    bp = [*["120/80"] * 9, "95 / 60 mmHg", "88/palp", "NA"]
    table = read(as_text(BP=bp, sight=["20/20", "20/40"] * 6))
    assert values(table.columns["BP (systolic)"])[-4:] == [120, 95, 88, None]
    assert values(table.columns["BP (diastolic)"])[-4:] == [80, 60, None, None]
    assert table.kinds["sight"] == "category"
    for cell, expected in (("50/20", [50, 20]), ("", [None, None])):
        found = read_features({"bp": [cell], "sight": ["20/20"]}, table.kinds)
        assert [
            values(found.columns[f"BP ({p})"])[0] for p in ("systolic", "diastolic")
        ] == expected
        assert not found.absent
    assert read(as_text(BP=bp), types={"BP": "category"}).kinds == {"BP": "category"}
    with pytest.raises(UsageError, match="'12O/80'"):
        read(as_text(BP=[*bp, "12O/80"]))


def test_titres_diagnoses_and_numerals_are_categories():
    table = read(
        as_text(titre=["1:20", "1:40", "1:80"], ICD9=[428.0, 401.9, 250], nyha=["II", "ii", "III"])
    )
    assert set(table.kinds.values()) == {"category"}
    assert values(table.columns["nyha"]) == ["ii", "ii", "iii"]


@pytest.mark.parametrize("name", ["Name", "NHS number", "Patientennummer", "USUBJID"])
def test_a_person_who_recurs_is_a_subject(name):
    table = read(as_text(x=MEASURED * 2, **{name: [f"Doe {n // 2}" for n in range(60)]}))
    assert list(table.columns) == ["x"]
    assert table.subjects.values[::2].tolist() == table.subjects.values[1::2].tolist()
    assert len(table.subjects.names) == 30


def test_a_name_of_few_things_is_a_category():
    table = read(as_text(name=["aspirin", "statin", "insulin"] * 20))
    assert (table.kinds, table.subjects) == ({"name": "category"}, None)
