import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsilo.records.reading import read_records
from epsilo.records.sources import Source
from epsilo.records.summary import check
from epsilo.records.writing import write_table
from epsilo.study import pieces
from epsilo.study.errors import EpsiloError

from exports import FORMATS, coding_study, export, hl7_message, texts_by_patient

STUDY = coding_study()
ROWS = [("007", "Côlon,\nbiopsy", "C18.9", "8140/3"), ("NA", "lung", "341", "")]
TEXTS = st.text("aé乳0 ,;|\t\"'<&=\\\r\n", min_size=1, max_size=12).filter(str.strip)
PATIENTS = st.sampled_from(["007", "8", "NA", "p 1", " P1"])
CODES = st.sampled_from(["C50.9", "c341", "619", "", "breast"])


def mapped(folder, text, *paths):
    (mapping := folder / "mapping.toml").write_text(text)
    return Source.of(*paths, mapping=mapping)


@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=15)
@given(rows=st.lists(st.tuples(PATIENTS, TEXTS, CODES, st.just("8500")), min_size=1, max_size=8))
def test_every_format_gives_back_what_was_exported(tmp_path_factory, kind, rows):
    path = export(tmp_path_factory.getbasetemp() / f"reports.{kind}", rows)
    expected = {}
    for patient, text, *_ in rows:
        expected.setdefault(patient.lower().replace(" ", ""), []).append(text)
    reading = read_records(path, STUDY)
    assert texts_by_patient(reading.patients) == expected
    assert [r.value for r in reading.rejected] == [row[2] for row in rows if row[2] == "breast"]


@pytest.mark.parametrize("kind", [*FORMATS, "hl7"])
@settings(max_examples=40)
@given(where=st.floats(0, 1), damage=st.binary(max_size=3), cut=st.booleans())
def test_a_damaged_file_is_read_or_explained(tmp_path_factory, kind, where, damage, cut):
    folder = tmp_path_factory.getbasetemp()
    path, links = folder / f"damaged.{kind}", folder / "links.csv"
    links.write_text("accession,patient_id,site,histology\nS1,7,C50,8500\n")
    whole = hl7_message("S1", "a").encode() if kind == "hl7" else export(path, ROWS).read_bytes()
    place = int(where * len(whole))
    path.write_bytes(whole[:place] + damage + (b"" if cut else whole[place + len(damage) :]))
    try:
        outcome = check(STUDY, Source.of(path, linkage=links)).records_read <= len(ROWS) + 1
    except EpsiloError as error:
        outcome = str(error).startswith(str(path))
    assert outcome


@pytest.mark.parametrize("kind", FORMATS)
def test_nothing_depends_on_where_a_file_is_cut_into_pieces(tmp_path, monkeypatch, kind):
    rows = [
        (f"p{n % 70}", f"text {n}" * (n % 9), "C50.9", f"850{n % 4}.{n % 2}") for n in range(300)
    ]
    whole = check(STUDY, path := export(tmp_path / f"reports.{kind}", rows))
    monkeypatch.setattr(pieces, "PIECE_SIZE", 3000)
    assert len(list(Source.of(path).read(["text"]))) > 1
    assert check(STUDY, path) == whole


def test_a_folder_or_a_pattern_is_one_set_of_patients(tmp_path):
    export(tmp_path / "in" / "a.csv", [("P1", "one", "C50", "")])
    export(tmp_path / "in" / "deeper" / "b.xml.gz", [(" p 1", "two", "C50", "")])
    for name in "notes.pdf", "~$a.xlsx", ".hidden.csv":
        (tmp_path / "in" / name).write_text("no table")
    (tmp_path / "in" / "items.xml").write_text("<NaaccrDictionary/>")
    summary = check(STUDY, tmp_path / "in")
    assert (summary.patients, summary.records, len(summary.skipped_files)) == (1, 2, 3)
    assert check(STUDY, tmp_path / "in" / "**" / "*.gz").records == 1
    assert check(STUDY, Source.of(tmp_path / "in", tmp_path / "in" / "a.csv")) == summary
    with pytest.raises(EpsiloError, match="No file here ends in"):
        check(STUDY, tmp_path / "in" / "*.pdf")


def test_a_patient_is_not_split_between_files(tmp_path):
    export(tmp_path / "a.xml", [("00000007", "one", "", "")])
    export(tmp_path / "b.csv", [("8", "two", "", ""), ("7.0", "three", "", "")])
    with pytest.raises(EpsiloError, match=r"b.csv, row 3.*'7.0' and '00000007' \(.*a.xml, line 3"):
        check(STUDY, tmp_path)


def test_an_identifier_too_long_for_excel_is_refused(tmp_path):
    table = pl.DataFrame({"patient_id": [10**15 + 1], "text": "a", "site": "", "histology": ""})
    write_table([table], tmp_path / "r.xlsx")
    with pytest.raises(EpsiloError, match="Export them as text"):
        check(STUDY, tmp_path / "r.xlsx")


def test_a_later_file_replaces_records_and_every_record_is_accounted_for(tmp_path):
    columns = ["patient_id", "record", "text", "site", "histology"]
    twice = [("q", "", "same", "", "")] * 2
    export(tmp_path / "2.csv", [("p", "01", "old", "", ""), *twice], columns)
    others = [("", "", "nobody's", "", ""), ("r", "", " ", "", "")]
    export(tmp_path / "10.csv", [("p", "1", "newer", "", ""), *twice, *others], columns)
    assert texts_by_patient(read_records(tmp_path, STUDY).patients) == {
        "p": ["newer"],
        "q": ["same"] * 2,
    }
    summary = check(STUDY, tmp_path)
    assert summary.left_out == {"no_patient": 1, "replaced": 3, "no_text": 1}
    assert (summary.patients_read, summary.records_read, summary.records) == (3, 8, 3)
    assert summary.text_lengths == {"shortest": 4, "median": 4, "p95": 4, "longest": 5}


def test_a_table_with_naaccrs_names_needs_no_mapping(tmp_path):
    names = ["Patient ID Number", "textDxProcPath", "Primary Site", "Histologic Type ICD-O-3"]
    assert check(STUDY, export(tmp_path / "a.csv", ROWS, names)) == check(
        STUDY, export(tmp_path / "b.csv", ROWS)
    )


def test_a_mapping_renames_joins_and_recodes(tmp_path):
    columns = ["MRN", "Gross", "Dx", "Topo", "Morph", "text"]
    path = export(tmp_path / "r.csv", [("7", "firm", "carcinoid", "C141", "82401", "no")], columns)
    (tmp_path / "editions.csv").write_text("From;To\n8240/1;8249/3\n")
    mapping = """
        [columns]
        patient_id = "mrn"
        text = ["Dx", "Gross"]
        site = "Topo"
        histology = "Morph"
        [recode]
        histology = "editions.csv"
        site = {"C14.1" = "C13.9"}
    """
    source = mapped(tmp_path, mapping, path)
    assert texts_by_patient(read_records(source, STUDY).patients) == {"7": ["carcinoid\nfirm"]}
    assert check(STUDY, source).labels == {"subsite": {"C13.9": 1}, "histology": {"8249": 1}}


def test_a_study_may_recode_for_every_registry(tmp_path):
    given = STUDY.model_dump()
    given["tasks"]["histology"]["recode"] = {"8140": 8000}
    summary = check(STUDY.model_validate(given), export(tmp_path / "r.csv", ROWS))
    assert summary.labels["histology"] == {"8000": 1}
    given["tasks"]["histology"]["recode"] = {"8140": "800"}
    with pytest.raises(ValueError, match="In recode, '800' is not"):
        STUDY.model_validate(given)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("[colums]", "Did you mean 'columns'"),
        ('encoding = "zlib"', "Unknown encoding"),
        ('columns.text = "txt"', "No column is named 'txt'. Did you mean 'text'"),
        ('columns.patient_id = ["site", "text"]', "Give only one"),
        ('columns = {text = "a", Text = "b"}', "Two columns are the same"),
        ('recode.site = {C509 = "C50.1", "C50.9" = "C50.2"}', "one code, but become two"),
        ('recode.site = "absent.csv"', "absent.csv: No such file"),
    ],
)
def test_a_mistake_in_a_mapping_is_named(tmp_path, mapping, message):
    with pytest.raises(EpsiloError, match=message):
        check(STUDY, mapped(tmp_path, mapping, export(tmp_path / "r.csv", ROWS)))


def write_bardi(folder, tokens, sites):
    columns = {"patient_id": ["a", "b"], "X": tokens, "site": sites, "histology": "8500"}
    pl.DataFrame(columns).write_parquet(folder / "bardi_processed_data.parquet")
    words = ["<pad>", "lung", "DATETOKEN", "left", "<unk>"]
    (folder / "id_to_token.json").write_text(json.dumps(dict(enumerate(words))))
    (folder / "id_to_label.json").write_text('{"site": {"0": "None", "1": "C341"}}')


@pytest.mark.parametrize("sites", [[1, 0], ["1", None]])
def test_bardis_numbers_become_words_and_codes_again(tmp_path, sites):
    write_bardi(tmp_path, [[3, 1, 4, 2, 0], [1]], sites)
    texts = texts_by_patient(read_records(tmp_path, STUDY).patients)
    assert texts == {"a": ["left lung [masked]"], "b": ["lung"]}
    summary = check(STUDY, tmp_path)
    assert (summary.labels["subsite"], summary.missing["subsite"]) == ({"C34.1": 1}, 1)
    assert summary.rejected == summary.skipped_files == []


def test_bardis_output_is_refused_without_its_own_lists(tmp_path):
    for tokens, sites, listing in ([[9], []], [0, 0], "token"), ([[1], []], [0, 9], "label"):
        write_bardi(tmp_path, tokens, sites)
        with pytest.raises(EpsiloError, match=f"9 is not in id_to_{listing}.json"):
            check(STUDY, tmp_path)
    (tmp_path / "id_to_token.json").unlink()
    with pytest.raises(EpsiloError, match=r"id_to_token\.json: No such file"):
        check(STUDY, tmp_path)
