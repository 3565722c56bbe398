import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsilo.records.reading import read_records
from epsilo.records.sources import Source
from epsilo.records.summary import check
from epsilo.study.errors import EpsiloError

from exports import coding_study, hl7_message, texts_by_patient

STUDY = coding_study()
LINKS = "Accession,patient_id,site,histology\ns 1,007,C50.9,8500\nS2,007,C50.9,8520\n"
ONE = hl7_message("S1", "carcinoma")
ESCAPES = {"\\": r"\E\ ", "|": r"\F\ ", "^": r"\S\ ", "~": r"\R\ ", "&": r"\T\ ", "\n": r"\.br\ "}


def save(folder, text, links=LINKS, name="messages.hl7"):
    (folder / name).write_bytes(text.encode())
    (folder / "links.csv").write_text(links)
    return Source.of(folder / name, linkage=folder / "links.csv")


def read(source):
    return texts_by_patient(read_records(source, STUDY).patients)


@pytest.mark.parametrize("name", ["messages.hl7", "messages.txt"])
@pytest.mark.parametrize(
    "text",
    [
        ONE,
        ONE.replace("\r", "\n"),
        "\ufeff\n" + ONE.replace("\r", "<CR>\r\n\r\n"),
        f"\x0b{ONE}\x1c\r",
        f"FHS|^~\\&\rBHS|^~\\&\r{ONE}BTS|1\rFTS|1\r",
        ONE.translate(str.maketrans("|^~\\&", "#$%!*")),
    ],
)
def test_framing_and_delimiters_change_nothing(tmp_path, name, text):
    assert read(save(tmp_path, text, name=name)) == {"007": ["final diagnosis: carcinoma"]}


@given(st.text("aFé|^~\\&\n.", max_size=12))
def test_any_escaped_text_comes_back(tmp_path_factory, text):
    escaped = "".join(ESCAPES.get(letter, letter).strip() for letter in text)
    source = save(tmp_path_factory.getbasetemp(), hl7_message("S1", f"<{escaped}>"))
    assert read(source) == {"007": [f"final diagnosis: <{text}>"]}


def test_results_come_under_their_headings_and_the_rest_is_listed(tmp_path):
    results = [
        r"FT|22634-0^Gross^LN||\H\firm\N\\X0A\mass~two",
        "one",
        "two",
        "CWE|1^Margin||N^Negative",
        "NM|2^Size||1.5|cm",
        "ED|3^PDF||^AP^^Base64^AAAA",
        "TX|22638-1||mistaken||||||W",
    ]
    source = save(tmp_path, hl7_message("S1", *results) + ONE.replace("ORU^R01", "ADT^A01"))
    text = "gross: firm\nmass\ntwo\nfinal diagnosis: one\ntwo\nMargin: Negative\nSize: 1.5 cm"
    assert read(source) == {"007": [text]}
    summary = check(coding_study(text="final_diagnosis"), source)
    assert summary.text_lengths["longest"] == len("one\ntwo")
    assert [(r.row, r.column) for r in summary.rejected] == [
        (9, "OBX-2"),
        (10, "OBX-11"),
        (11, "MSH-9"),
    ]


def test_text_that_is_not_read_is_listed(tmp_path):
    source = save(
        tmp_path, hl7_message("S1", "TX|22637-3||ER pos | PR neg") + "NTE|1||see addendum\r"
    )
    assert [r.value for r in check(STUDY, source).rejected] == ["PR neg", "see addendum"]


def test_the_latest_correction_stands_in_whatever_order_they_come(tmp_path):
    versions = [
        hl7_message("S1", "first"),
        hl7_message("S1", "second", status="C", time="20240102"),
        hl7_message("S1", "third", status="C", time="202401020900"),
        hl7_message("S1", "sent again", time="20240301"),
    ]
    for order in itertools.islice(itertools.permutations(versions), 0, None, 3):
        source = save(tmp_path, hl7_message("S2", "other") + "".join(order))
        assert read(source) == {"007": ["final diagnosis: other", "final diagnosis: third"]}
    assert check(STUDY, source).left_out == {"replaced": 3}


def test_orders_in_one_message_are_joined_unless_one_corrects_the_other(tmp_path):
    for status, text in ("F", "carcinoma\nbenign"), ("C", "benign"):
        order = hl7_message("S1", "benign", status=status).split("\r", 2)[2]
        assert read(save(tmp_path, ONE + order)) == {"007": [f"final diagnosis: {text}"]}


def test_a_cancelled_report_is_not_used(tmp_path):
    summary = check(STUDY, save(tmp_path, ONE + hl7_message("S1", "void", status="X")))
    assert (summary.records, summary.left_out) == (0, {"replaced": 1, "no_text": 1})


def test_labels_come_from_the_linkage_and_an_unlinked_message_is_counted(tmp_path):
    save(tmp_path, ONE + hl7_message("S2", "b") + hl7_message("S3", "c") + hl7_message("", "d"))
    summary = check(STUDY, Source.of(tmp_path, linkage=tmp_path / "links.csv"))
    assert (summary.patients, summary.labels["histology"]) == (1, {"8500": 1, "8520": 1})
    assert summary.left_out == {"unlinked": 2}
    assert [(r.row, r.value) for r in summary.rejected] == [(11, "S3"), (15, "")]


def test_two_laboratories_accessions_are_never_taken_for_one_patients(tmp_path):
    text = ONE + hl7_message("S1", "benign", laboratory="OTHER^02")
    with pytest.raises(EpsiloError, match="Laboratories '01' and '02' both use accession 'S1'"):
        read(save(tmp_path, text))
    links = "accession,laboratory,patient_id,site,histology\nS1,01,a,,\nS1,02,b,,\n"
    assert [*read(save(tmp_path, text, links))] == ["a", "b"]


def test_the_laboratorys_patient_number_is_never_trained_on(tmp_path):
    source = save(tmp_path, ONE, "accession,site,histology\nS1,C50,8500\n")
    with pytest.raises(EpsiloError, match=r"links\.csv: No column is named 'patient_id'"):
        read(source)
    with pytest.raises(EpsiloError, match="Give --linkage"):
        read(source.paths[0])
    (table,) = source.read(["patient_id", "accession", "date"], training=False)
    assert table.columns.rows() == [("MR77", "S1", "20231230")]


@pytest.mark.parametrize(
    ("text", "links", "message"),
    [
        ("", LINKS, "The file is empty"),
        ("PID|1", LINKS, "line 1: HL7 opens with"),
        (ONE + "more of the text\r", LINKS, "line 5: This is no segment"),
        (ONE + "MSH|^~\\&||LAB", LINKS, "line 5: This MSH is cut short"),
        (f"BHS|^~\\&\r{ONE}", LINKS, "ends before its BTS"),
        (f"BHS|^~\\&\r{ONE}BTS|2", LINKS, "has 1 of 2 messages"),
        (ONE, LINKS + "S1,8,,\n", "row 4: Accession 'S1' has other values in row 2"),
    ],
)
def test_a_bad_file_gets_an_exact_reason(tmp_path, text, links, message):
    with pytest.raises(EpsiloError, match=message):
        read(save(tmp_path, text, links))


def test_the_published_samples_are_read(public_data, tmp_path):
    links = "accession,patient_id,site,histology\n06-123456-MH,1,C421,9823\n97 810430,1,C504,8500\n"
    (linkage := tmp_path / "links.csv").write_text(links)
    source = Source.of(public_data / "hl7-epath" / "*.txt", linkage=linkage)
    summary = check(STUDY, source)
    assert (summary.records_read, summary.records, summary.rejected) == (7, 2, [])
    assert "final diagnosis: 1. Infiltrating duct carcinoma, left breast." in read(source)["1"][1]
