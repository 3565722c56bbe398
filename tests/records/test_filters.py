from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsilo.records.filters import read_age, read_year
from epsilo.records.reading import read_records
from epsilo.records.summary import check
from epsilo.study.codes import UnreadableCode

from exports import COLUMNS, coding_study, export, texts_by_patient

SPELLINGS = [
    *("%Y%m%d", "%Y%m", "%Y", "%Y.0", "%Y9999", "%Y%m%d%H%M", "%Y-%m-%d", "%Y/%m/%d", "%Y-%m"),
    *("%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y", "%d %B %Y", "%b %Y", "%d%b%Y"),
    *("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%A, %B %d, %Y", "%Y-%m-%d %H:%M:%S.000"),
]


@pytest.mark.parametrize("spelling", SPELLINGS)
@given(day=st.dates(date(1900, 1, 1), date(2099, 1, 1)))
def test_a_year_is_read_from_any_spelling_of_a_date(spelling, day):
    assert read_year(datetime(day.year, day.month, day.day, 19, 50).strftime(spelling)) == day.year


@pytest.mark.parametrize(
    "typed", ["03/04/05", "43873", "20122012", "before 2018", "2019-2020", "9999"]
)
def test_a_year_is_never_guessed(typed):
    with pytest.raises(UnreadableCode):
        read_year(typed)


def test_an_age_is_the_years_completed():
    assert {read_age(typed) for typed in ("58", "058", "58.0", "58,9", "58 years", "5.8E+01")} == {
        58
    }
    for typed in "999", "-1", "58 months", "90+":
        with pytest.raises(UnreadableCode):
            read_age(typed)


def test_a_record_must_meet_every_condition_and_the_rest_are_counted(tmp_path):
    conditions = {
        "year": {"min": 2018, "max": 2020},
        "age": {"min": 18, "column": "Age at dx"},
        "site": {"codes": ["c50", "341"]},
    }
    cases = {
        "breast": ("C50.9", "20180101", "18"),
        "upper lobe": ("C341", "31.12.2020", "70,5"),
        "lower lobe": ("C34.3", "2019", "70"),
        "late": ("C50", "2021-01-01", "70"),
        "young": ("C50", "2019", "17"),
        "undated": ("C50", "3/4/19", "70"),
        "ageless": ("C50", "2019", ""),
    }
    rows = [("p", text, site, "", *rest) for text, (site, *rest) in cases.items()]
    path = export(tmp_path / "r.csv", rows, [*COLUMNS, "date", "age_at_dx"])
    study = coding_study(filter=conditions)
    assert texts_by_patient(read_records(path, study).patients) == {"p": ["breast", "upper lobe"]}
    summary = check(study, path)
    assert summary.left_out == {"filtered": 5}
    assert [(r.row, r.column) for r in summary.rejected] == [(7, "date"), (8, "Age at dx")]
    assert str(study.data.filter) == "year 2018 to 2020; age 18 or more; site C50, C34.1"


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"year": {"min": 2020, "max": 2018}}, "Swap them"),
        ({"site": {"codes": ["breast"]}}, "not an ICD-O-3 site"),
        ({"age": {"column": "Patient ID"}}, "reads the patient or text column"),
    ],
)
def test_a_filter_that_cannot_work_is_refused(conditions, message):
    with pytest.raises(ValueError, match=message):
        coding_study(filter=conditions)
