import csv

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsilo.study.errors import EpsiloError
from epsilo.study.tables import read_table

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
    rows = [(str(number), text) for number, text in enumerate(texts)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([WANTED, *rows])
    assert read_table(path, WANTED).columns.rows() == rows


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
    everything = read_table(path, ["text"], everything=True)
    assert everything.columns.columns == ["text", "key", "birth_date"]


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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_rather_than_guessed(tmp_path, encoding):
    with pytest.raises(EpsiloError, match='Save it as "CSV UTF-8"'):
        read_table(save(tmp_path, CLEAN, encoding=encoding), WANTED)


def test_a_file_that_is_no_table_is_refused(tmp_path):
    for path, remedy in [
        (tmp_path / "absent.csv", "Check the path"),
        (save(tmp_path, CLEAN, "reports.xlsx"), "Give a file whose name ends in"),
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
