import polars as pl
import pytest

from epsilo.client import enrolment
from epsilo.client.store import add_records, latest_snapshot, read_snapshot, remove_patient
from epsilo.study.errors import EpsiloError

from builders import make_study
from federations import add

STUDY = make_study(tasks={"site": {"codes": "icd-o-3-site"}})


@pytest.fixture
def home(tmp_path):
    return enrolment.establish(tmp_path / "home", "a", max_epsilon=8)


def table(*rows, columns=("patient_id", "record", "text")):
    return pl.DataFrame(rows, schema=columns, orient="row").with_columns(site=pl.lit("C50"))


def held(home, snapshot=None, study=STUDY):
    patients = read_snapshot(home, study, snapshot or latest_snapshot(home)).patients
    return list(
        zip(patients.grouping.identifiers[patients.grouping.owners], patients.texts, strict=True)
    )


def test_a_known_record_is_replaced_but_not_in_an_earlier_snapshot(home):
    add(home, table(("p", "1", "first"), ("q", "1", "other")))
    add(home, table((" P ", "1", "corrected"), ("p", "2", "second")))
    assert held(home) == [("p", "corrected"), ("p", "second"), ("q", "other")]
    assert held(home, snapshot=1) == [("p", "first"), ("q", "other")]


def test_adding_a_file_twice_changes_nothing(home):
    for _ in range(2):
        add(home, table(("p", "one"), ("p", "two"), columns=("patient_id", "text")))
    assert held(home) == [("p", "one"), ("p", "two")]


def test_two_different_rows_for_one_record_are_refused(home):
    with pytest.raises(EpsiloError, match="rows 1 and 3"):
        add(home, table(("p", "1", "one"), ("q", "1", "x"), ("p", "1", "two")))
    assert latest_snapshot(home) == 0


def test_the_registry_says_who_a_patient_is(home, tmp_path):
    (path := tmp_path / "export.csv").write_text(
        "MRN;Report ID;Text;Site\n7;a;one;C50\n7;b;two;C50\n;c;x;C50\n"
    )
    added = add_records(home, path, dataset="pathology", patient="mrn")
    assert (added.records, added.patients, [r.row for r in added.rejected]) == (2, 1, [4])
    sly = make_study(tasks=STUDY.tasks, data={"dataset": "pathology", "patient": "report_id"})
    assert held(home, study=sly) == [("7", "one"), ("7", "two")]


@pytest.mark.parametrize("changed", ["1000", "1000.0", "1,000"])
def test_a_patient_is_not_split_by_a_spreadsheet_between_files(home, changed):
    add(home, table(("001000", "1", "one")))
    with pytest.raises(EpsiloError, match="spelled as they were before"):
        add(home, table(("new", "1", "x"), (changed, "2", "two")), cohort="fresh")
    assert held(home) == [("001000", "one")]
    assert "fresh" not in home.cohorts()


def test_removing_a_patient_leaves_no_trace_but_keeps_their_cohort(home):
    add(home, table(("secretive", "1", "their text"), ("q", "1", "x")), cohort="old")
    add(home, table(("secretive", "2", "their text")), cohort="new")
    assert remove_patient(home, "Secretive") == 2
    assert held(home, snapshot=1) == held(home) == [("q", "x")]
    assert not any(b"secretive" in p.read_bytes() for p in home.folder.rglob("*") if p.is_file())
    add(home, table(("secretive", "3", "back")), cohort="new")
    only_new = make_study(tasks=STUDY.tasks, data={"dataset": "pathology", "cohorts": ["new"]})
    assert held(home, study=only_new) == []
    with pytest.raises(EpsiloError, match="No record belongs"):
        remove_patient(home, "nobody")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["123"], pl.Series([123]).cast(pl.Decimal(18, 3)), "differs from an earlier one"),
        (["1,000"], ["1"], "differs from an earlier one"),
        (["16777217"], pl.Series([16777217], dtype=pl.Float32), "too long for the floating"),
    ],
)
def test_a_numeric_type_cannot_give_a_patient_a_fresh_cohort(home, first, second, message):
    add(home, pl.DataFrame({"patient_id": first}))
    with pytest.raises(EpsiloError, match=message):
        add(home, pl.DataFrame({"patient_id": second}), cohort="next")


def test_a_spreadsheets_apostrophe_makes_no_new_patient(home):
    add(home, pl.DataFrame({"patient_id": ["007"]}))
    assert add(home, pl.DataFrame({"patient_id": ["'007"]})).new_patients == 0


def test_forgetting_the_patient_column_splits_nobody(home):
    both = pl.DataFrame({"MRN": ["1"], "patient_id": ["x"]})
    add(home, both, patient="mrn")
    with pytest.raises(EpsiloError, match="Give --patient mrn"):
        add(home, both)
