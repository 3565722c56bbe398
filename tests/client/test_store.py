import polars as pl
import pytest

from epsilo.client import enrolment
from epsilo.client.removal import readmit_patient, remove_import, remove_patient
from epsilo.client.store import add_records, latest_snapshot, missing_columns, read_snapshot
from epsilo.records.sources import Source
from epsilo.study import pieces
from epsilo.study.errors import EpsiloError

from builders import make_study
from exports import FORMATS, export, hl7_message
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


def test_a_record_named_null_replaces_no_other(home):
    for text in "one", "two":
        add(home, table(("p", "NULL", text)))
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
    with pytest.raises(EpsiloError, match="an earlier one, '001000', only by"):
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


def stored_files(home):
    return {p: p.read_bytes() for p in (home.folder / "records").rglob("*") if p.is_file()}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_short_leaves_the_earlier_import_intact(
    home, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(pieces, "PIECE_SIZE", 1000)  # so that some is stored before the fault
    add_records(
        home, export(tmp_path / f"a.{kind}", [("p", "one", "C50", "")]), dataset="pathology"
    )
    before = stored_files(home)
    export(tmp_path / "new" / "a.csv", [("q", "two", "C50", "")])
    cut = export(tmp_path / "new" / f"b.{kind}", [(f"r{n}", "x", "", "8500") for n in range(99)])
    cut.write_bytes(cut.read_bytes()[:-6])
    with pytest.raises(EpsiloError, match=cut.name):
        add_records(home, tmp_path / "new", dataset="pathology", cohort="fresh")
    assert (stored_files(home), held(home)) == (before, [("p", "one")])
    assert add_records(home, tmp_path / "new" / "a.csv", dataset="pathology").new_patients == 1


def test_a_removal_during_an_import_fails_it_whole(home, tmp_path, monkeypatch):
    add(home, table(("p", "1", "one"), ("q", "1", "two")))
    monkeypatch.setattr(pieces, "PIECE_SIZE", 20_000)
    path = export(tmp_path / "r.jsonl", [(f"r{n}", "x" * 30_000, "", "") for n in range(90)])
    removed = []

    def remove_halfway(what, done, total):
        if done > total / 2 and not removed:
            removed.append(remove_patient(home, "p"))

    with pytest.raises(EpsiloError, match="Cannot write here"):
        add_records(home, Source((path,), progress=remove_halfway), dataset="pathology")
    assert held(home) == [("q", "two")]


@pytest.mark.parametrize("kind", ["xml", "jsonl"])
def test_no_record_has_a_say_in_which_columns_are_declared(home, tmp_path, kind):
    study = make_study(tasks={"rare": {"codes": ["a", "b"]}})
    add_records(home, export(tmp_path / f"a.{kind}", [("p", "a", "", "")]), dataset="pathology")
    assert (missing_columns(home, study, 1), held(home, study=study)) == ([], [("p", "a")])


def test_a_filter_needs_its_column_and_a_bad_value_only_leaves_its_record_out(home):
    data = {"dataset": "pathology", "filter": {"age": {"min": 18}}}
    study = make_study(tasks=STUDY.tasks, data=data)
    add(home, table(("p", "1", "no age")))
    assert missing_columns(home, study, 1) == ["age"]
    add(home, table(("q", "?", "x"), ("r", "40", "y"), columns=("patient_id", "age", "text")))
    assert (missing_columns(home, study, 2), held(home, study=study)) == ([], [("r", "y")])


def test_a_data_set_keeps_its_mapping(home, tmp_path):
    (mapping := tmp_path / "m.toml").write_text('columns = {patient_id = "MRN", text = "Dx"}')
    first = export(tmp_path / "a.csv", [("7", "one")], ["MRN", "Dx"])
    assert not add_records(
        home, Source.of(first, mapping=mapping), dataset="pathology"
    ).kept_mapping
    mapping.unlink()
    assert add(home, pl.DataFrame({"MRN": ["7"], "Dx": ["two"]})).kept_mapping
    assert held(home) == [("7", "one"), ("7", "two")]


def test_neither_a_mapping_nor_a_format_changes_who_a_patient_is(home, tmp_path):
    add_records(home, export(tmp_path / "a.xml", [("7", "one", "", "")]), dataset="pathology")
    assert add(home, pl.DataFrame({"patientIdNumber": ["7"]})).new_patients == 0
    with pytest.raises(EpsiloError, match="Give --patient patientidnumber"):
        add(home, pl.DataFrame({"patientIdNumber": ["7"], "patient_id": ["x"]}))
    add(home, pl.DataFrame({"patient_id": ["8"]}))
    (mapping := tmp_path / "m.toml").write_text('columns.patient_id = "MRN"')
    both = export(tmp_path / "b.csv", [("x", "8")], ["MRN", "patient_id"])
    with pytest.raises(EpsiloError, match="would count as new people"):
        add_records(home, Source.of(both, mapping=mapping), dataset="pathology")


def test_undoing_an_import_undoes_its_choice_of_identifier(home, tmp_path):
    path = export(tmp_path / "a.csv", [("S1", "7"), ("S2", "7")], ["accession", "patient_id"])
    add_records(home, path, dataset="pathology", patient="accession")
    remove_import(home, 1)
    assert add_records(home, path, dataset="pathology").patients == 1


def test_undoing_the_only_import_undoes_its_spellings(home):
    add(home, table(("417", "1", "one")), cohort="first")
    remove_import(home, 1)
    add(home, table(("00417", "1", "two")), cohort="second")
    first = make_study(tasks=STUDY.tasks, data={"dataset": "pathology", "cohorts": ["first"]})
    assert held(home, study=first) == [("00417", "two")]
    with pytest.raises(EpsiloError, match="leading zeros"):
        add(home, table(("417", "1", "one")))


def test_an_identifier_that_was_undone_stays_refused_after_a_removal(home):
    both = pl.DataFrame({"mrn": ["m1", "m2"], "patient_id": ["7", "8"]})
    add(home, both)
    remove_import(home, 1)
    add(home, both, patient="mrn")
    remove_patient(home, "m1")
    with pytest.raises(EpsiloError, match="Give --patient mrn"):
        add(home, both)


def test_a_removal_of_nobody_fixes_no_identifier(home):
    both = pl.DataFrame({"accession": ["s1", "s2"], "patient_id": ["7", "7"]})
    add(home, both, patient="accession")
    with pytest.raises(EpsiloError, match="No record belongs"):
        remove_patient(home, "9")
    remove_import(home, 1)
    assert add(home, both).patients == 1


def test_a_column_that_an_earlier_file_had_beside_its_patients_names_none(home, tmp_path):
    export(tmp_path / "a.csv", [("m1", "00000007")], ["patient_id", "patientIdNumber"])
    add_records(home, tmp_path / "a.csv", dataset="pathology")
    remove_patient(home, "m1")
    remove_import(home, 1)
    abstracts = export(tmp_path / "b.xml", [("00000007", "one", "", "")])
    with pytest.raises(EpsiloError, match="Import 1 had 'patientidnumber' too"):
        add_records(home, abstracts, dataset="pathology")


def test_a_column_that_only_repeats_the_patient_may_name_them(home):
    copies = ["417", "", "NA", "M4"]
    add(home, pl.DataFrame({"patient_id": ["00417", "m2", "m3", "m4"], "copy": copies}))
    assert add(home, pl.DataFrame({"copy": ["00417"]}), patient="copy").new_patients == 0


def test_a_file_that_shows_two_earlier_columns_to_differ_is_refused(home):
    add(home, pl.DataFrame({"mrn": ["m1"]}), patient="mrn")
    add(home, pl.DataFrame({"patient_id": ["8"]}))
    late = pl.DataFrame({"patient_id": list("abcdefghij"), "mrn": [""] * 9 + ["m1"]})
    with pytest.raises(EpsiloError, match="would count as new people"):
        add(home, late)


def test_another_identifier_does_not_bring_in_a_patient_who_was_only_ever_left_out(home):
    with pytest.raises(EpsiloError, match="No record belongs"):
        remove_patient(home, "m1")
    add(home, both := pl.DataFrame({"mrn": ["m1", "m2"], "patient_id": ["7", "8"]}), patient="mrn")
    remove_import(home, 1)
    with pytest.raises(EpsiloError, match="Give --patient mrn"):
        add(home, both)


def test_another_identifier_does_not_bring_back_a_removed_patient(home, tmp_path):
    path = export(tmp_path / "a.csv", [("M1", "7")], ["mrn", "patient_id"])
    add_records(home, path, dataset="pathology", patient="mrn")
    remove_patient(home, "M1")
    remove_import(home, 1)
    with pytest.raises(EpsiloError, match="Give --patient mrn"):
        add_records(home, path, dataset="pathology")
    readmit_patient(home, "M1")
    assert add_records(home, path, dataset="pathology").records == 1


def test_the_files_of_one_import_name_their_patients_in_one_way(home, tmp_path):
    export(tmp_path / "a.csv", [("m1", "7")], ["patient_id", "patientIdNumber"])
    export(tmp_path / "b.csv", [("7", "a")], ["patientIdNumber", "text"])
    with pytest.raises(EpsiloError, match="and another by 'patientidnumber'"):
        add_records(home, tmp_path / "*.csv", dataset="pathology")


def test_a_report_that_arrives_after_its_correction_does_not_replace_it(home, tmp_path):
    (links := tmp_path / "links.csv").write_text("accession,patient_id,site\nS1,7,C50\n")
    for text, status in ("right", "C"), ("wrong", "F"):
        (path := tmp_path / "m.hl7").write_text(hl7_message("S1", text, status=status))
        add_records(home, Source.of(path, linkage=links), dataset="pathology")
    assert held(home) == [("7", "final diagnosis: right")]


def test_an_export_with_thousands_of_columns_tells_its_rows_apart(home):
    wide = table(("p", "1", "a"), ("p", "1", "a")).with_columns(
        pl.lit("x").alias(f"item {n}") for n in range(2000)
    )
    assert add(home, wide).records == 2
    assert held(home) == [("p", "a")]
    with pytest.raises(EpsiloError, match="These differ"):
        add(home, wide.with_columns(pl.Series("item 1999", ["x", "y"])))
