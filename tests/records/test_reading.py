import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsilo.records.identifiers import normalise, stems
from epsilo.records.patients import MISSING, UNREADABLE, group_by_patient
from epsilo.records.reading import read_records
from epsilo.records.summary import check
from epsilo.study.errors import EpsiloError
from epsilo.study.loading import load_study
from epsilo.study.schema import StudyFile

from exports import texts_by_patient

STUDY = StudyFile.model_validate(
    {
        "name": "coding",
        "data": {"dataset": "pathology"},
        "tasks": {
            "site": {"codes": "icd-o-3-site"},
            "subsite": {"codes": "icd-o-3-subsite", "column": "site"},
        },
        "privacy": {"epsilon": 3},
    }
)


def save(folder, *rows):
    path = folder / "reports.csv"
    schema = dict.fromkeys(["patient_id", "text", "site", "registry"], pl.String)
    pl.DataFrame([(*row, "A")[:4] for row in rows], schema, orient="row").write_csv(path)
    return path


def test_a_patients_records_come_together_with_their_labels_and_other_columns(tmp_path):
    path = save(tmp_path, ("b", "1", "C50", "X"), ("a", "2", "C34", "Y"), ("b", "3", "C61", "Z"))
    reading = read_records(path, STUDY, others=["registry"])
    assert texts_by_patient(reading.patients) == {"a": ["2"], "b": ["1", "3"]}
    sites = STUDY.tasks["site"].code_list.codes
    assert [sites[label] for label in reading.patients.labels[:, 0]] == ["C34", "C50", "C61"]
    assert reading.others["registry"].to_list() == ["Y", "X", "Z"]


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abcde"), st.booleans()), max_size=20))
def test_grouping_and_selecting_keep_each_record_with_its_patient(records):
    numbers = np.arange(len(records))
    owners = pl.Series([owner for owner, _ in records], dtype=pl.String)
    patients, order = group_by_patient(owners, pl.Series(numbers).cast(pl.String), numbers[:, None])
    selected = patients.select(np.flatnonzero([records[number][1] for number in order]))
    expected = {}
    for number, (owner, kept) in enumerate(records):
        if kept:
            expected.setdefault(owner, []).append(str(number))
    assert texts_by_patient(selected) == expected
    assert selected.labels[:, 0].tolist() == [int(text) for text in selected.texts]


def test_case_spacing_and_invisible_characters_never_split_a_patient(tmp_path):
    spellings = ["é 12", "É12", " é  12\t", "é\xa012", "e\u0301 1\u200b2", "\ufeffé \uff11\uff12"]
    summary = check(STUDY, save(tmp_path, *((name, "a", "C50") for name in spellings)))
    assert (summary.patients, summary.records) == (1, len(spellings))


@pytest.mark.parametrize(
    "pair",
    [
        ("007", "7"),
        ("7", "7.0"),
        ("0", "00"),
        ("007a", "7a"),
        ("1,001", "1001"),
        ("1.000", "1000"),
        ("1.000", "1"),
    ],
)
def test_two_spellings_of_one_number_are_refused(tmp_path, pair):
    with pytest.raises(EpsiloError, match="may be one patient") as caught:
        read_records(save(tmp_path, *((name, "a", "C50") for name in pair)), STUDY)
    assert all(repr(name) in str(caught.value) for name in (*pair, "patient_id"))


def test_a_number_keeps_its_stem_however_a_spreadsheet_shows_it():
    assert set(stems(normalise(pl.Series(["1001", "001001", "1001.0", "1,001", "1 001"])))[0]) == {
        "1001"
    }


def test_identifiers_that_really_differ_stay_apart(tmp_path):
    names = ["7", "70", "7.1", "71", "a7", "a07", "1-001", "1001", "NA", "1e5"]
    assert check(STUDY, save(tmp_path, *((name, "a", "C50") for name in names))).patients == 10


@pytest.mark.parametrize("rounded", ["1.23457E+11", "1,23457E+11", "1E+15"])
def test_an_identifier_that_a_spreadsheet_rounded_is_refused(tmp_path, rounded):
    with pytest.raises(EpsiloError, match="Export the column again as text"):
        read_records(save(tmp_path, (rounded, "a", "C50")), STUDY)


def test_a_record_without_a_patient_or_a_text_is_left_out_and_listed(tmp_path):
    nobody = [(name, "a", "C50") for name in ("", " ", "#N/A", "NULL", "Grand Total")]
    summary = check(STUDY, save(tmp_path, ("p", "a", "C50"), *nobody, ("q", " \n", "C50")))
    assert (summary.patients, summary.records) == (1, 1)
    places = [(rejection.row, rejection.column) for rejection in summary.rejected]
    assert places == [*((row, "patient_id") for row in range(3, 8)), (8, "text")]


def test_an_unreadable_label_is_listed_once_and_its_record_is_kept(tmp_path):
    reading = read_records(save(tmp_path, ("p", "a", ""), ("q", "b", "C50.911")), STUDY)
    assert reading.patients.labels.tolist() == [[MISSING] * 2, [UNREADABLE] * 2]
    assert [str(rejection) for rejection in reading.rejected] == [
        f"{tmp_path / 'reports.csv'}, row 3, column 'site': "
        "'C50.911' is not an ICD-O-3 site; write it like C50.9 or C509"
    ]


def test_further_columns_are_required_unless_optional(tmp_path):
    path = save(tmp_path, ("p", "a", "C50"))
    assert read_records(path, STUDY, others=["date"], optional=True).others.columns == []
    with pytest.raises(EpsiloError, match="No column is named 'date'"):
        read_records(path, STUDY, others=["date"])


def test_check_counts_codes_in_their_standard_spelling_commonest_first(tmp_path):
    typed = ["C34.1", "c509", "509", "C50", "", "breast"]
    summary = check(STUDY, save(tmp_path, *(("p", "a", code) for code in typed)))
    assert list(summary.labels["site"].items()) == [("C50", 3), ("C34", 1)]
    assert summary.labels["subsite"] == {"C50.9": 2, "C34.1": 1}
    assert summary.missing == {"site": 1, "subsite": 2}


def test_a_header_alone_holds_no_patients(tmp_path):
    summary = check(STUDY, save(tmp_path))
    assert (summary.patients, summary.records_read, summary.text_lengths) == (0, 0, {})
    assert (summary.labels, summary.rejected) == ({"site": {}, "subsite": {}}, [])


@pytest.mark.skipif(not os.environ.get("EPSILO_DATA"), reason="EPSILO_DATA is not set")
def test_real_reports_are_read_whole():
    data = Path(os.environ["EPSILO_DATA"])
    study = load_study(data / ".." / "studies" / "tcga-coding.toml")
    summary = check(study, data / "tcga-reports" / "test.parquet")
    assert (summary.patients, summary.records, summary.rejected) == (1008, 1008, [])
