import csv
import gzip
import zipfile
from datetime import date
from unittest.mock import patch

import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsilo.study import delimited, pieces
from epsilo.study.errors import EpsiloError
from epsilo.study.files import MAX_LINE
from epsilo.study.pieces import MAX_FIELD, Wanted
from epsilo.study.tables import read_table, read_whole

WANTED = ["patient_id", "text"]
CLEAN = 'patient_id,text\n007,"Côlon, biopsy"\n8,NA\n'
ROWS = [("007", "Côlon, biopsy"), ("8", "NA")]


def save(folder, text, name="reports.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN + ",\n  \n\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("patient_id,text", " Patient ID , TEXT"),
        CLEAN.replace("patient_id", "PatientID"),
        "sep=,\nReports, 2024\n\n" + CLEAN,
        "patient_id;text\n007;Côlon, biopsy\n8;NA\n",
        "patient_id\ttext\n007\tCôlon, biopsy\n8\tNA\n",
        "text|age|patient-id\nCôlon, biopsy|60|007\nNA||8\n",
        '"patient_id", "text"\n"007", "Côlon, biopsy"\n8, NA\n',
        'patient_id,"Date of\nbirth",text\n007,,"Côlon, biopsy"\n8,,NA\n',
        CLEAN.replace("8,NA", "patient_id,text\n8,NA"),
        CLEAN.replace("8,NA", '\ufeff"patient_id","text"\n8,NA'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    assert read_table(save(tmp_path, text), WANTED).columns.rows() == ROWS


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.text('aé0 ,;|\t"\r\n', max_size=12), max_size=30), st.sampled_from(",;\t|"))
def test_any_quoted_text_comes_back_unchanged(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    # Three lines that each have their one separator are taken for rows behind a stray quote.
    texts = [text for text in texts if text.count(delimiter) < 2 or len(text.splitlines()) < 3]
    rows = [(str(number), text) for number, text in enumerate(texts)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([WANTED, *rows])
    assert read_table(path, WANTED).columns.rows() == rows


CELLS = st.sampled_from(
    ["a", "", "é", '"a,\n""b"', '""'] * 6 + ['"', 'a"', ' "a"', " ", "\ufeff", "text"]
)
LINES = st.tuples(
    CELLS,
    st.sampled_from([","] * 20 + ["", ",,"]),
    CELLS,
    st.sampled_from(["\n", "\r\n"] * 9 + ["\r", ""]),
)


@settings(max_examples=300)
@given(st.lists(LINES.map("".join), max_size=8), st.integers(2, 60))
def test_the_fast_parser_gives_what_the_careful_one_gives(tmp_path_factory, lines, size):
    path = save(tmp_path_factory.getbasetemp(), "patient_id,text\n" + "1,a\n" * 25 + "".join(lines))

    def outcome():
        try:
            table = read_table(path, WANTED)
        except EpsiloError as error:
            return str(error)
        return table.columns.rows(), table.rows.to_list()

    with patch.object(pieces, "PIECE_SIZE", size):
        fast = outcome()
    with patch.object(delimited, "_parse_regular", return_value=None):
        assert fast == outcome()


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    text = '"A title\non two lines"\n\npatient_id,text\n1,"two\nlines"\n\n2,b\n'
    assert read_table(save(tmp_path, text), WANTED).rows.to_list() == [4, 6]


def test_a_report_may_be_longer_than_the_csv_modules_own_limit(tmp_path):
    path = save(tmp_path, f'patient_id,text\n1,"{"a " * 100_000}"\n2,b\n')
    assert [len(text) for text in read_table(path, WANTED).columns["text"]] == [200_000, 1]


def test_only_the_columns_asked_for_are_read(tmp_path):
    path = save(tmp_path, "Key,Text,Birth date\n1,a,b\n")
    assert read_table(path, ["text"], ["absent"]).columns.to_dicts() == [{"text": "a"}]
    assert read_table(path, ["text"], first_as="id").columns.columns == ["id", "text"]
    everything = read_whole(Wanted(path, ["text"], everything=True))
    assert everything.columns.columns == ["text", "key", "birthdate"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n \n", "The file is empty"),
        ("patient_id,texts\n1,a\n", "No column is named 'text'. Did you mean 'texts'?"),
        ("patient_id,text,Text\n1,a,b\n", "Two columns are named 'text'"),
        ("patient_id,text\n1,a\n2,colon, biopsy\n", "row 3: 3 values where the header has 2"),
        ("patient_id,text\n1,first line\nsecond line\n", "row 3: 1 values"),
        ('patient_id,text\n1,a\n2,"never closed\n3,b\n', "row 3: unexpected end of data"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_place(tmp_path, text, expected):
    path = save(tmp_path, text)
    with pytest.raises(EpsiloError) as caught:
        read_table(path, WANTED)
    assert str(caught.value).startswith(str(path))
    assert expected in str(caught.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_windows_encodings_read_like_utf_8(tmp_path, encoding):
    assert read_table(save(tmp_path, CLEAN, encoding=encoding), WANTED).columns.rows() == ROWS


def test_an_encoding_that_shows_too_late_is_refused_until_it_is_named(tmp_path):
    text = f"patient_id,text\n1,{'a' * 2**21}\n2,Côlon\n"
    assert read_table(save(tmp_path, text), WANTED).columns["text"][1] == "Côlon"
    with pytest.raises(EpsiloError, match='encoding = "cp1252"'):
        read_table(path := save(tmp_path, text, encoding="cp1252"), WANTED)
    assert read_whole(Wanted(path, WANTED, encoding="cp1252")).columns["text"][1] == "Côlon"


def test_a_file_that_is_no_table_is_refused(tmp_path):
    for path, remedy in [
        (tmp_path / "absent.csv", "Check the path"),
        (save(tmp_path, CLEAN, "reports.xls"), "Give a file whose name ends in"),
        (save(tmp_path, CLEAN, "reports.xlsx"), "Not a whole Excel workbook"),
        (save(tmp_path, "\n", "reports.jsonl"), "The file is empty"),
        (save(tmp_path, CLEAN, "reports.csv.gz"), "Not a whole gzip file"),
        (save(tmp_path, CLEAN, "reports.parquet"), "Export it again"),
    ]:
        with pytest.raises(EpsiloError, match=remedy):
            read_table(path, WANTED)


def test_parquet_values_become_text_and_nulls_become_blanks(tmp_path):
    path = tmp_path / "reports [2024].PARQUET"
    with path.open("wb") as file:
        columns = {"ID": [7, 8, None], "code": [8500.0, float("nan"), None], "list": [[1]] * 3}
        pl.DataFrame(columns).write_parquet(file)
    table = read_table(path, ["id", "code"])
    assert table.columns.rows() == [("7", "8500.0"), ("8", ""), ("", "")]
    assert table.rows.to_list() == [1, 2, 3]
    with pytest.raises(EpsiloError, match="Export it as text"):
        read_table(path, ["list"])


def save_workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "reports.xlsx")
    return folder / "reports.xlsx"


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    rows = [["Cases"], [], [None, "Patient ID", "TEXT"], [None, 7, 8500.0], [], [None, "NA", 50.9]]
    path = save_workbook(tmp_path, Notes=[["text"]], Cases=[*rows, [None, 8, date(2020, 3, 1)]])
    book = openpyxl.load_workbook(path)
    book["Cases"]["B4"].number_format = "000"
    book["Cases"]["XFD3"].number_format = "@"
    book.save(path)
    table = read_table(path, WANTED)
    assert table.columns.rows() == [("007", "8500"), ("NA", "50.9"), ("8", "2020-03-01")]
    assert (table.rows.to_list(), table.altered) == ([4, 6, 7], {"text"})


def test_two_sheets_that_fit_are_refused_until_one_is_named(tmp_path):
    path = save_workbook(tmp_path, Old=[WANTED, ROWS[0]], New=[WANTED, ROWS[1]])
    with pytest.raises(EpsiloError, match="Sheets 'Old' and 'New' both"):
        read_table(path, WANTED)
    assert read_whole(Wanted(path, WANTED, sheet="new")).columns.rows() == ROWS[1:]
    with pytest.raises(EpsiloError, match="Did you mean 'New'"):
        read_whole(Wanted(path, WANTED, sheet="News"))


def test_json_values_stay_as_written_and_inner_ones_get_dotted_names(tmp_path):
    lines = [
        '{"ID": 12345678901234567890, "a": {"b": ["x", "y"]}, "n": 1.10}',
        "",
        '{"id": "007", "n": null, "a": [{"b": true}]}',
    ]
    table = read_table(save(tmp_path, "\n".join(lines), "r.jsonl"), ["id", "a.b", "n"])
    assert table.columns.rows() == [("12345678901234567890", "x\ny", "1.10"), ("007", "True", "")]
    assert (table.rows.to_list(), table.headed) == ([1, 3], False)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "Not valid JSON"),
        ("[1]", "not an object"),
        ('{"text": "a", "Text": "b"}', "Two keys"),
        ('{"text": "\\ud800"}', "half of a character"),
        ('{"text": ' + "[" * 30 + "]" * 30 + "}", "nested over 20"),
        ("[" * 100_000, "nested over 20"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_of_json_is_refused_with_its_number(tmp_path, line, cause):
    with pytest.raises(EpsiloError, match=f"line 2: .*{cause}"):
        read_table(save(tmp_path, "{}\n" + line, "r.jsonl"), ["text"])


def test_columns_that_nobody_asked_for_do_not_stop_an_import(tmp_path, caplog):
    path = save(tmp_path, "text,note,Note\na,b,c\n")
    pl.DataFrame({"text": ["a"], "list": [[1]]}).write_parquet(other := tmp_path / "r.parquet")
    for own in path, other:
        assert read_whole(Wanted(own, ["text"], everything=True)).columns.columns == ["text"]
    assert caplog.text.count("is left out") == 2


def test_past_a_limit_a_file_is_refused(tmp_path):
    (bomb := tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"text\n" + b"a" * 30_000_000))
    with zipfile.ZipFile(book := tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(30_000_000))
    pl.DataFrame({"text": ["a" * (MAX_FIELD + 1)]}).write_parquet(long := tmp_path / "long.pq")
    for path, limit in [
        (bomb, "500 times its size"),
        (book, "500 times its size"),
        (long, "row 1, column 'text': This value has over 10,000,000"),
        (save(tmp_path, f'text\n"{"a" * (MAX_FIELD + 1)}"'), "10,000,000 characters"),
        (save(tmp_path, "a" * (MAX_LINE + 2**21), "line.csv"), "over 50,000,000 bytes"),
        (save(tmp_path, "text" + ",a" * 5000, "wide.csv"), "Over 5,000 columns"),
    ]:
        with pytest.raises(EpsiloError, match=limit):
            read_table(path, ["text"])


def test_one_stray_byte_does_not_change_how_the_others_are_read(tmp_path):
    (path := tmp_path / "r.csv").write_bytes(CLEAN.encode() + "9,5 µm\n".encode("cp1252"))
    with pytest.raises(EpsiloError, match="Line 2 is UTF-8 and line 4 is not"):
        read_table(path, WANTED)


@pytest.mark.parametrize("before", [0, 30])  # the fast parser takes over after the top
@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (['1\t"Left breast\tC50', "2\tcolon\tC18", '3\tellipse of 2"\tC44'], "further rows"),
        (['1\t"Left breast\tC50', "", '3\tellipse of 2"\tC44'], "further rows"),
        (["Site\tPatient ID\ttext", "C50\t1\tbreast"], "another order"),
        (["Site*\tPatient ID\ttext", "C50\t1\tbreast"], "another order"),
        (['\ufeff"site"\t"patient_id"\t"text"', "C50\t1\tbreast"], "another order"),
    ],
)
def test_one_patients_row_cannot_take_in_or_shift_the_next(tmp_path, before, rows, cause):
    lines = ["patient_id\ttext\tsite", *["0\ta\tC50"] * before, *rows]
    with pytest.raises(EpsiloError, match=f"row {before + 2}: .*{cause}"):
        read_table(save(tmp_path, "\n".join(lines)), WANTED)


def test_each_record_has_its_own_stand_in(tmp_path):
    path = save(tmp_path, '{"item": "a"}\n{"text": "b"}\n{"item": "c"}', "r.jsonl")
    table = read_whole(Wanted(path, ["text"], stand_ins={"text": "item"}))
    assert table.columns["text"].to_list() == ["a", "b", "c"]


def test_a_stray_quote_is_noticed_in_a_file_of_two_columns(tmp_path):
    path = save(tmp_path, 'patient_id,text\n1,"big mass\n2,secret\n3,size 2"\n')
    with pytest.raises(EpsiloError, match="further rows"):
        read_whole(Wanted(path, ["patient_id", "text"]))


def test_the_records_of_one_file_name_their_patients_in_one_way(tmp_path):
    path = save(tmp_path, '{"patient_id": "m1", "number": "7"}\n{"number": "7"}', "r.jsonl")
    with pytest.raises(EpsiloError, match="2: Only some records have 'patient_id'"):
        read_whole(Wanted(path, ["Patient ID"], stand_ins={"patientid": "number"}))


def test_an_unused_column_of_durations_is_passed_over(tmp_path):
    wait = pl.Series([1], dtype=pl.Duration)
    pl.DataFrame({"text": ["a"], "wait": wait}).write_parquet(path := tmp_path / "r.parquet")
    assert read_whole(Wanted(path, ["text"], everything=True)).columns.columns == ["text"]


def test_one_value_does_not_leave_a_column_out(tmp_path):
    pl.DataFrame({"text": ["a", "b"], "site": [b"C50", b"\xff"]}).write_parquet(
        path := tmp_path / "r.parquet"
    )
    with pytest.raises(EpsiloError, match="'site' holds Binary that does not read as text"):
        read_whole(Wanted(path, ["text"], everything=True))
