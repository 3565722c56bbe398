import numpy as np
import polars as pl
import pytest

from epsilo.evaluation.prediction import predict, predict_file
from epsilo.records.sources import Source
from epsilo.study.errors import EpsiloError
from epsilo.study.tables import read_table

from builders import MODELS, make_model, make_reports
from exports import hl7_message, naaccr_xml, patient_xml


@pytest.mark.parametrize("kind", MODELS)
def test_a_reports_codes_do_not_depend_on_its_batch(kind):
    model, texts = make_model(kind), ["left lung", *make_reports(5)["text"], "breast"]
    together, alone = predict(model, texts), pl.concat(predict(model, [text]) for text in texts)
    assert together["site"].equals(alone["site"])
    np.testing.assert_allclose(together["site_confidence"], alone["site_confidence"], atol=2e-4)


def test_every_record_gets_a_row_in_order_with_its_identifiers(tmp_path):
    (source := tmp_path / "new.csv").write_text(
        "Text,Record,Patient ID,name\nductal carcinoma,2,007,Doe\n,1,=1+1,Roe\nlung,1,007,Doe\n"
    )
    assert predict_file(make_model(), source, tmp_path / "coded.csv") == 3
    coded = pl.read_csv(tmp_path / "coded.csv", infer_schema=False)
    assert coded.columns[:5] == ["patient_id", "record", "site", "site_confidence", "site_status"]
    assert coded["patient_id"].to_list() == ["007", "'=1+1", "007"]
    assert coded["subsite"].str.contains(r"^C\d\d\.\d$").to_list() == [True, None, True]


def test_a_file_with_no_records_gets_a_header(tmp_path):
    (source := tmp_path / "new.csv").write_text("text\n")
    assert predict_file(make_model(), source, tmp_path / "coded.csv") == 0
    assert (tmp_path / "coded.csv").read_text().startswith("site,")


def test_the_reports_are_never_written_over(tmp_path):
    (source := tmp_path / "new.csv").write_text("text\nlung\n")
    with pytest.raises(EpsiloError, match="file of reports"):
        predict_file(make_model(), source, source)
    assert source.read_text() == "text\nlung\n"


def test_xml_gets_the_codes_that_a_table_gets(tmp_path, caplog):
    tumors = [
        {"textDxProcPath": "ductal carcinoma"},
        {},
        {"textDxProcPath": "a", "laterality": "x"},
    ]
    (source := tmp_path / "new.xml").write_text(naaccr_xml(patient_xml("007", *tumors)))
    for name in "coded.xml", "coded.xlsx":
        assert predict_file(make_model(), source, tmp_path / name) == 3
    coded = read_table(tmp_path / "coded.xlsx", ["patient_id", "subsite", "histology"]).columns
    (filled,) = Source.of(tmp_path / "coded.xml").read([*coded.columns, "laterality"])
    assert filled.columns.drop("laterality").equals(
        coded.with_columns(pl.col("subsite").str.replace(".", "", literal=True))
    )
    assert coded["subsite"].str.len_chars().to_list() == [5, 0, 5]
    assert filled.columns["laterality"][2] == "x"
    assert "1 items keep the values" in caplog.text


def test_messages_need_no_linkage_and_several_files_are_told_apart(tmp_path):
    (folder := tmp_path / "new").mkdir()
    (folder / "a.csv").write_text("text\nlung\n")
    (folder / "b.hl7").write_text(hl7_message("S1", "breast"))
    assert predict_file(make_model(), folder, tmp_path / "coded.parquet") == 2
    coded = pl.read_parquet(tmp_path / "coded.parquet")
    assert coded.select("patient_id", "accession", "file").rows() == [
        (None, None, str(folder / "a.csv")),
        ("MR77", "S1", str(folder / "b.hl7")),
    ]
    with pytest.raises(EpsiloError, match="copy of one NAACCR XML file"):
        predict_file(make_model(), folder, tmp_path / "coded.xml")
