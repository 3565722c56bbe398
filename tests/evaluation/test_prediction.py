import math
from hashlib import sha256

import lxml.etree
import lxml.html
import numpy as np
import polars as pl
import pytest

from epsilo.evaluation import load
from epsilo.evaluation.measurement import recalibrate
from epsilo.evaluation.prediction import Predictor
from epsilo.records.patients import INAPPLICABLE
from epsilo.records.sources import Source
from epsilo.study.errors import EpsiloError
from epsilo.study.tables import read_table

from builders import MODELS, hold, make_model, make_reports, make_study, simulate_study
from exports import hl7_message, naaccr_xml, patient_xml


@pytest.mark.parametrize("kind", MODELS)
def test_a_reports_codes_do_not_depend_on_its_batch(kind):
    model, texts = make_model(kind), ["left lung", *make_reports(5)["text"], "breast"]
    together, alone = (
        Predictor(model).predict(texts),
        pl.concat(Predictor(model).predict([text]) for text in texts),
    )
    assert together["site"].equals(alone["site"])
    np.testing.assert_allclose(together["site_confidence"], alone["site_confidence"], atol=2e-4)


def test_every_record_gets_a_row_in_order_with_its_identifiers(tmp_path):
    (source := tmp_path / "new.csv").write_text(
        "Text,Record,Patient ID,name\nductal carcinoma,2,007,Doe\n,1,=1+1,Roe\nlung,1,007,Doe\n"
    )
    assert Predictor(make_model()).predict_file(source, tmp_path / "coded.csv").records == 3
    coded = pl.read_csv(tmp_path / "coded.csv", infer_schema=False)
    assert coded.columns[:5] == ["patient_id", "record", "site", "site_confidence", "site_status"]
    assert coded["patient_id"].to_list() == ["007", "'=1+1", "007"]
    assert coded["subsite"].str.contains(r"^C\d\d\.\d$").to_list() == [True, None, True]


def test_a_file_with_no_records_gets_a_header(tmp_path):
    (source := tmp_path / "new.csv").write_text("text\n")
    assert Predictor(make_model()).predict_file(source, tmp_path / "coded.csv").records == 0
    assert (tmp_path / "coded.csv").read_text().startswith("site,")


def test_the_reports_are_never_written_over(tmp_path):
    (source := tmp_path / "new.csv").write_text("text\nlung\n")
    with pytest.raises(EpsiloError, match="file of reports"):
        Predictor(make_model()).predict_file(source, source)
    assert source.read_text() == "text\nlung\n"


def test_xml_gets_the_codes_that_a_table_gets(tmp_path, caplog):
    tumors = [
        {"textDxProcPath": "ductal carcinoma"},
        {},
        {"textDxProcPath": "a", "laterality": "x"},
    ]
    (source := tmp_path / "new.xml").write_text(naaccr_xml(patient_xml("007", *tumors)))
    for name in "coded.xml", "coded.xlsx":
        assert Predictor(make_model()).predict_file(source, tmp_path / name).records == 3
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
    assert Predictor(make_model()).predict_file(folder, tmp_path / "coded.parquet").records == 2
    coded = pl.read_parquet(tmp_path / "coded.parquet")
    assert coded.select("patient_id", "accession", "file").rows() == [
        (None, None, str(folder / "a.csv")),
        ("MR77", "S1", str(folder / "b.hl7")),
    ]
    with pytest.raises(EpsiloError, match="copy of one NAACCR XML file"):
        Predictor(make_model()).predict_file(folder, tmp_path / "coded.xml")


def test_a_status_follows_the_confidence_and_the_hash_names_the_model(model, blind, tmp_path):
    blind.write_parquet(path := tmp_path / "blind.parquet")
    recalibrate(model, path, accuracy=0.75).save(tmp_path / "model")
    coded = load(tmp_path / "model").predict(blind["text"])
    for name in *model.study.tasks, "record":
        by_status = coded.group_by(f"{name}_status").agg(f"{name}_confidence")
        confidences = dict(by_status.rows())
        assert min(confidences["auto"]) >= max(confidences.get("review", [0]))
    assert (
        coded["model_sha256"].unique().item()
        == sha256((tmp_path / "model" / "model.safetensors").read_bytes()).hexdigest()
    )
    assert (coded.filter(record_status="auto").select("^.*_status$") == "auto").to_numpy().all()
    others = coded["histology_runners_up"].str.split("; ")
    assert (others.list.len() == 2).all()
    assert not coded.select(pl.lit(others).list.contains(pl.col("histology")).any()).item()


@pytest.mark.parametrize("kind", ["linear", "mtcnn"])
def test_a_subsite_lies_in_its_site_whatever_the_weights(kind):
    coded = Predictor(make_model(kind)).predict(make_reports(100)["text"])
    assert (coded["subsite"].str.head(3) == coded["site"]).all()
    assert (coded["record_status"] == "review").all()  # it has not been evaluated


def test_a_benign_report_gets_no_cancer_code(tmp_path):
    def screened(seed):
        reports = make_reports(500, seed)
        benign = reports["patient_id"].str.contains("[0-2]$")
        return reports.with_columns(
            reportable=pl.when(benign).then(pl.lit("N")).otherwise(pl.lit("TRUE")),
            text=pl.when(benign)
            .then(pl.col("text").str.head(40) + " Unremarkable.")
            .otherwise("text"),
        )

    tasks = {"site": {"codes": "icd-o-3-site"}, "reportable": {"codes": "yes-no", "screen": "yes"}}
    study = make_study(
        tasks=tasks,
        training={"rounds": 15, "held_back": 0.4},
        privacy={"epsilon": math.inf},
        abstention={"accuracy": 0.7},
    )
    labels = hold(study, screened(0)).patients.labels
    assert ((labels[:, 0] == INAPPLICABLE) == (labels[:, 1] == 0)).all()
    coded = Predictor(simulate_study(study, screened(0))).predict((new := screened(1))["text"])
    assert ((coded["reportable"] == "no") == (new["reportable"] == "N")).mean() > 0.97
    assert (coded["site"].is_null() == (coded["reportable"] == "no")).all()
    negative = coded.filter(reportable="no", reportable_status="auto")
    assert len(negative) > 100
    assert (negative["site_status"] == "auto").all()


def test_the_page_marks_the_telling_words_and_keeps_text_as_text(model, tmp_path):
    text = "<script>alert(1)</script> Received fresh. Left breast: invasive ductal carcinoma & </p>"
    reports = pl.DataFrame({"patient_id": ["<b>7", "8", "9"], "text": [text, "", "lung"]})
    reports.write_csv(source := tmp_path / "new.csv")
    Predictor(model).predict_file(
        source, tmp_path / "c.csv", explain=tmp_path / "p.html", explained=2
    )
    page = lxml.html.parse(tmp_path / "p.html").getroot()
    assert [report.text_content() for report in page.find_class("report")] == [text, ""]
    assert "patient_id <b>7" in page.find(".//h2").text
    assert page.find(".//script") is None
    marked = {mark.text: mark.get("title") for mark in page.xpath("//p/mark")}
    assert "site" in marked["breast"]
    assert "laterality" in marked["Left"]
    assert "histology" in marked["carcinoma"]
    assert "alert" not in marked


def test_xml_marks_or_leaves_out_the_codes_that_need_review(model, tmp_path):
    texts = "Skin, back: malignant melanoma", "see note"
    tumors = ({"textDxProcPath": text} for text in texts)
    (source := tmp_path / "new.xml").write_text(naaccr_xml(patient_xml("7", *tumors)))
    for name, only_auto in ("all.xml", False), ("auto.xml", True):
        Predictor(model).predict_file(source, tmp_path / name, only_auto=only_auto)
    every, sure = (
        lxml.etree.parse(tmp_path / name).findall(".//{*}Tumor") for name in ("all.xml", "auto.xml")
    )
    assert "histologicTypeIcdO3" in every[1].find("{*}Review").get("items")
    filled = [t.find("*[@naaccrId='histologicTypeIcdO3']") is not None for t in (*every, *sure)]
    assert filled == [True, True, True, False]
