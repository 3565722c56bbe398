"""Tables, outcomes and events, as people type them."""

import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsilo.records.cells import Cells
from epsilo.records.inputs import EVENTS
from epsilo.records.intake import FILE, ROW
from epsilo.records.patients import MISSING, UNREADABLE
from epsilo.records.reading import read_records
from epsilo.records.summary import check, summarise
from epsilo.study.errors import EpsiloError

from builders import load_example


def cells_of(*typed):
    return Cells(pl.DataFrame({"x": typed, FILE: "f.csv", ROW: 2}), [])


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text.replace(" / ", "\n"), encoding="utf-8")
    return folder


@pytest.mark.parametrize(
    ("typed", "number"),
    [
        *(("1,5", 1.5), (" 63.0 ", 63), ("0,125", 0.125), ("1.234", 1.234), ("1E3", 1000)),
        *(("\N{MINUS SIGN}2", -2), ("+.5", 0.5), ("\N{FULLWIDTH DIGIT SEVEN}", 7), ("'007", 7)),
    ],
)
def test_numbers_are_read_as_meant(typed, number):
    assert (cells := cells_of(typed)).numbers("x").tolist() == [number]
    assert not cells.rejected


def test_what_is_no_number_is_missing_and_is_named_unless_it_says_so():
    bad = ["1,234", "1.234,5", "12 kg", "<5", "inf", "1e999", "2024-01-01", "1_0"]
    cells = cells_of("", "NA", "n/a", "?", ".", *bad)
    assert np.isnan(cells.numbers("x")).all()
    assert [own.value for own in cells.rejected] == bad


def test_a_point_that_may_mark_thousands_is_named_where_the_bounds_allow_them():
    cells = cells_of("1.400", "12.345", "1.4", "1400")
    np.testing.assert_array_equal(cells.numbers("x", 3650), [np.nan, 12.345, 1.4, 1400])
    assert [own.value for own in cells.rejected] == ["1.400"]


def test_dates_are_read_only_when_they_are_beyond_doubt():
    good = ["2024-03-08", "2024/3/8", "20240308", "20240308.0", "2024-03-08T10:00:00Z"]
    good += ["8 Mar 2024", "March 8, 2024", "08-MAR-2024", "2024-03-08 00:00:00.000"]
    bad = ["03/08/2024", "45359", "2024", "2024-02-30", "8 Mar 24", "9999-12-31"]
    days = (cells := cells_of(*good, *bad, "")).days("x")
    assert set(days[: len(good)]) == {(datetime.date(2024, 3, 8) - datetime.date(1970, 1, 1)).days}
    assert np.isnan(days[len(good) :]).all()
    assert [own.value for own in cells.rejected] == bad


def test_check_counts_outcomes_and_inputs_and_names_what_it_cannot_read(tmp_path):
    rows = (
        "patient_id;age;mass;stage;treated;days;died / "
        "a;61,5;;ii;Y;365;1.0 / b;999;20;V;no;4000;dead"
    )
    rows += " / c;50;20;NA;0;-3;0 / d;50;20;I;1;10;maybe / e;50;20;I;1;366;alive"
    study, path = load_example("survival"), write(tmp_path, rows=rows) / "rows.csv"
    found = check(study, path)
    assert [(own.row, own.column) for own in found.rejected] == [
        (3, "stage"),
        (4, "days"),
        (5, "died"),
    ]
    assert found.labels == {"death": {"censored": 2, "event": 1}}
    assert found.inputs["age"] == {"missing": 0, "outside": 1}
    assert found.inputs["stage"] == {"missing": 2}
    # An interval holds its end, and a death after the last is censored there.
    assert read_records(path, study).patients.labels[:, 0].tolist() == [1, 8, MISSING, MISSING, 2]


def test_several_codes_gain_their_ancestors_and_a_blank_is_no_label(tmp_path):
    rows = "patient_id,text,codes / a,x,c50.4; 8500 / b,x,None / c,x, / d,x,C99 / e,x,8500|C99"
    study = load_example("hierarchy")
    reading = read_records(write(tmp_path, rows=rows), study)
    codes = dict(enumerate(study.tasks["codes"].codes)) | {UNREADABLE: "?"}
    lists = [[codes[place] for place in own] for own in reading.patients.targets["codes"]]
    assert lists == [["C50", "C50.4", "8500"], [], [], ["?"], ["8500", "?"]]
    assert reading.patients.labels[:, 0].tolist() == [0, 0, MISSING, UNREADABLE, 0]
    assert summarise(study, reading).labelled == {"codes": 3}
    assert ["'C99'" in own.reason for own in reading.rejected] == [True, True]


EARLY = "patient_id,date,code / a,2019-05-01,B / a,2018-01-01,A / b,2019-12-31,diabetes"


def test_nothing_from_the_cut_onward_is_an_input_and_only_the_window_gives_labels(tmp_path):
    study, people = load_example("sequences"), "patient_id,age / a,50 / b,60 / c,70"
    before = read_records(write(tmp_path, people=people, events=EARLY), study).patients
    later = "patient_id,date,code,age / a,2020-01-01,Diabetes,99 / b,2030-01-01,diabetes,99"
    after = read_records(write(tmp_path, later=later), study).patients
    assert after.inputs.equals(before.inputs)
    assert after.inputs["age"].to_list() == [50, 60, 70]
    assert after.inputs[EVENTS].list.len().to_list() == [2, 1, 0]
    assert before.targets["disease"].to_list() == [[], [], []]
    assert after.targets["disease"].to_list() == [[0], [], []]


def test_omop_tables_read_as_the_long_table_does_up_to_each_patients_own_date(tmp_path):
    (long := tmp_path / "long").mkdir(), (omop := tmp_path / "omop").mkdir()
    people = "person_id,age,start / 1,50,2019-06-01 / 2,60,"
    write(
        long,
        people=people,
        events=(
            "person_id,date,code / "
            "1,2019-02-01,20 / 1,2019-01-01,10 / 1,2017-01-01,5 / 1,2019-07-01,30"
        ),
    )
    write(
        omop,
        person=people,
        drugs=(
            "person_id,drug_concept_id,drug_exposure_start_date / "
            "1,10.0,2019-01-01 / 1,0,2019-03-01 / 1,5,2017-01-01"
        ),
        conditions=(
            "person_id,condition_concept_id,condition_start_date / "
            "1,20,2019-02-01 / 1,30,2019-07-01"
        ),
    )
    found = []
    for folder, keys in (long, {}), (omop, {"omop": ["drug_exposure", "condition_occurrence"]}):
        data = {"patient": "person_id", "events": {"index": "start", "latest": 2} | keys}
        task = {"kind": "labels", "codes": [30], "within": 365}
        reading = read_records(
            folder, load_example("sequences", data=data, tasks={"disease": task})
        )
        assert reading.patients.labels[:, 0].tolist() == [0, MISSING]
        assert reading.patients.targets["disease"].to_list() == [[0], []]
        assert [own.column for own in reading.rejected] == ["start"]
        found.append(reading.patients.inputs[EVENTS].to_list())
    assert found[0] == found[1]
    assert len(found[0][0]) == 2


def test_a_filter_keeps_the_events_of_the_patients_who_meet_it(tmp_path):
    study = load_example("sequences", data={"filter": {"age": {"max": 55}}})
    reading = read_records(
        write(tmp_path, people="patient_id,age / a,50 / b,60", events=EARLY), study
    )
    assert reading.patients.inputs[EVENTS].list.len().to_list() == [2]
    assert not reading.rejected


def test_a_column_that_no_file_has_is_named(tmp_path):
    with pytest.raises(EpsiloError, match="No file has the column 'age'"):
        read_records(write(tmp_path, events=EARLY), load_example("sequences"))


@given(st.lists(st.text() | st.text("0123456789-/., :eTmarMAY"), max_size=20))
def test_no_value_causes_a_fault_or_changes_how_another_is_read(typed):
    for read in Cells.numbers, Cells.days:
        alone = [read(cells_of(value), "x")[0] for value in ("1,5", "2024-03-08", *typed)]
        np.testing.assert_array_equal(read(cells_of("1,5", "2024-03-08", *typed), "x"), alone)
