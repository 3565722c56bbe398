import csv

import openpyxl
import polars as pl
import pytest

from epsilo.records.drafts import replacing, require_unused
from epsilo.records.writing import write_table
from epsilo.study.errors import EpsiloError
from epsilo.study.tables import read_table

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1+1", "\t=1+1", "\r=1+1", "=\n1+1"]


def cells(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(FORMULAS)])
def test_no_formula_reaches_a_spreadsheet(tmp_path, name, dtype):
    write_table([pl.Series(" =A1", FORMULAS, dtype).to_frame()], tmp_path / name)
    assert cells(tmp_path / name) == [[f"'{text}"] for text in [" =A1", *FORMULAS]]


def test_harmless_values_are_written_as_they_are(tmp_path):
    values = ["-1", "+2.5", "-", "a=b", "007", 'Côlon, "left"\nside']
    write_table([pl.DataFrame({"value": values, "number": -0.5})], tmp_path / "out.csv")
    assert cells(tmp_path / "out.csv")[1:] == [[value, "-0.5"] for value in values]


def test_pieces_make_one_table_and_parquet_keeps_every_value(tmp_path):
    pieces = [pl.DataFrame({"id": ["a"]}), pl.DataFrame({"id": ["=b"]})]
    write_table(iter(pieces), tmp_path / "new" / "out.csv")
    write_table(iter(pieces), tmp_path / "out.parquet")
    assert cells(tmp_path / "new" / "out.csv") == [["id"], ["a"], ["'=b"]]
    assert pl.read_parquet(tmp_path / "out.parquet").equals(pl.concat(pieces))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_interrupted_table_leaves_the_old_file_and_no_draft(tmp_path, name):
    def pieces():
        yield pl.DataFrame({"id": ["a"]})
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(pieces(), tmp_path / name)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "old"}


def write_folder(path):
    with replacing(path) as draft:
        (draft / "inner").mkdir(parents=True)
        (draft / "inner" / "weights").write_text("new")
        assert not (path / "inner").exists()


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_appears_only_once_it_is_whole(tmp_path, exists):
    if exists:
        (tmp_path / "model").mkdir()
    write_folder(tmp_path / "model")
    assert (tmp_path / "model" / "inner" / "weights").read_text() == "new"


def test_a_folder_that_holds_anything_is_never_replaced(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "notes").write_text("old")
    with pytest.raises(EpsiloError, match="Cannot write here"):
        write_folder(tmp_path / "model")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "notes"]


def test_only_an_absent_path_or_an_empty_folder_is_unused(tmp_path):
    require_unused(tmp_path)
    require_unused(tmp_path / "out.csv")
    (tmp_path / "out.csv").touch()
    for path in (tmp_path, tmp_path / "out.csv"):
        with pytest.raises(EpsiloError, match="already exists"):
            require_unused(path)


@pytest.mark.parametrize(
    ("name", "remedy"), [("out.xls", "Give a name that ends in"), ("file/out.csv", "Cannot write")]
)
def test_a_path_that_cannot_be_written_is_explained(tmp_path, name, remedy):
    (tmp_path / "file").touch()
    with pytest.raises(EpsiloError, match=remedy):
        write_table([pl.DataFrame({"id": ["a"]})], tmp_path / name)


def test_in_excel_text_stays_text_and_comes_back_unchanged(tmp_path):
    texts = [*FORMULAS, "007", "#N/A", "<r>&</r>", "a\x1bb\x00", "http://example.org", "3/1"]
    write_table([pl.DataFrame({"=name": texts, "number": 0.5})], path := tmp_path / "out.xlsx")
    names, numbers = openpyxl.load_workbook(path).active.columns
    assert {cell.data_type for cell in names} == {"s"}
    assert {cell.value for cell in numbers[1:]} == {0.5}
    assert read_table(path, ["=name"]).columns["=name"].to_list() == texts


@pytest.mark.parametrize("values", [["a" * 32_768], range(2**20)], ids=["cell", "rows"])
def test_what_excel_would_cut_off_is_refused(tmp_path, values):
    with pytest.raises(EpsiloError, match=r"Write \.csv or \.parquet"):
        write_table([pl.DataFrame({"value": values})], tmp_path / "out.xlsx")
    assert not any(tmp_path.iterdir())
