import gzip
import xml.etree.ElementTree as plain
from collections import Counter

import pytest

from epsilo.evaluation.prediction import Predictor
from epsilo.models.saved import load_model
from epsilo.records import naaccr
from epsilo.records.filling import Filling, fill_items
from epsilo.records.reading import read_records
from epsilo.records.sources import Source
from epsilo.records.summary import check
from epsilo.simulation import sweep
from epsilo.study.errors import EpsiloError
from epsilo.study.loading import load_study

from exports import ROOT, coding_study, items, naaccr_xml, patient_xml, texts_by_patient

STUDY = coding_study()
TUMOR = {"textDxProcPath": "a < b", "primarySite": "C509"}
EXTENDED = """\
<?xml version="1.0" encoding="UTF-8"?>
<!-- before -->
<n:NaaccrData xmlns:n="http://naaccr.org/naaccrxml" xmlns:o="urn:o" recordType="A" note="a &gt; b">
  <n:Item naaccrId="registryId">0001</n:Item>
  <o:Patient><o:Tumor/></o:Patient>
  <n:Patient>
    <n:Item naaccrId="patientIdNumber">007</n:Item>
    <n:Tumor>
      <n:Item naaccrId="ourOwn" naaccrNum="10000"><![CDATA[é <b>]]></n:Item>
      <n:Item naaccrId="laterality">2</n:Item>
      <o:Item naaccrId="ourOwn">other</o:Item>
    </n:Tumor>
    <!-- between -->
    <n:Tumor>
      <n:Item naaccrId="ourOwn">two<!-- inside --> parts</n:Item>
      <n:Item naaccrId="primarySite"/>
    </n:Tumor>
  </n:Patient>
</n:NaaccrData>
<!-- after -->
"""


def save(folder, text, encoding="utf-8"):
    (path := folder / "cases.xml").write_bytes(text.encode(encoding))
    return path


@pytest.fixture(params=[300, 2**18], ids=["small blocks", "one block"])
def extended(tmp_path, monkeypatch, request):
    monkeypatch.setattr(naaccr, "_BLOCK", request.param)
    return save(tmp_path, EXTENDED)


def test_a_tumor_has_its_own_items_its_patients_and_the_files(extended):
    (table,) = Source.of(extended).read(["registryId", "patientIdNumber", "ourOwn", "laterality"])
    assert table.columns.rows() == [("0001", "007", "é <b>", "2"), ("0001", "007", "two parts", "")]
    assert table.rows.to_list() == [8, 14]


def test_filling_changes_nothing_but_the_items(extended, tmp_path):
    codes = [{"primarySite": "C509", "laterality": "1"}, {"primarySite": "<&", "laterality": None}]
    codes = list(map(Filling, codes))
    assert fill_items(extended, out := tmp_path / "out.xml", codes, replace=False) == 1
    added = '2</n:Item>\n      <n:Item naaccrId="primarySite">C509</n:Item>'
    expected = EXTENDED.replace("2</n:Item>", added).replace('Site"/>', 'Site">&lt;&amp;</n:Item>')
    assert out.read_text(encoding="utf-8") == expected
    assert fill_items(extended, out := tmp_path / "out.xml.gz", codes, replace=True) == 0
    assert gzip.decompress(out.read_bytes()).decode() == expected.replace(">2<", ">1<")


@pytest.mark.parametrize("text", [naaccr_xml(), ROOT.replace(">", "/>"), "<NaaccrData/>"])
def test_a_file_with_no_patient_is_read_and_copied(tmp_path, text):
    path = save(tmp_path, text)
    assert check(STUDY, path).records_read == 0
    fill_items(path, out := tmp_path / "out.xml", [], replace=False)
    assert plain.canonicalize(from_file=out) == plain.canonicalize(text)


@pytest.mark.parametrize("encoding", ["utf-16", "windows-1252"])
def test_the_declared_encoding_is_used(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + naaccr_xml(
        patient_xml("7", {"textDxProcPath": "Côlon"})
    )
    assert texts_by_patient(read_records(save(tmp_path, text, encoding), STUDY).patients) == {
        "7": ["Côlon"]
    }


def test_whatever_is_not_used_is_listed_by_line(tmp_path):
    text = naaccr_xml(patient_xml("1"), patient_xml("", TUMOR), patient_xml("3", TUMOR, {}))
    summary = check(STUDY, save(tmp_path, text))
    assert [(r.row, r.column) for r in summary.rejected] == [
        (2, "Patient"),
        (4, "patient_id"),
        (7, "text"),
    ]
    assert (summary.records, summary.records_read) == (1, 3)


def test_no_entity_is_expanded(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("MARKER")
    doctype = f'<!DOCTYPE NaaccrData [<!ENTITY x SYSTEM "{secret.as_uri()}">]>'
    text = doctype + naaccr_xml(patient_xml("7", {"textDxProcPath": "X"})).replace(">X<", ">&x;<")
    with pytest.raises(EpsiloError, match="expands no entities") as caught:
        check(STUDY, save(tmp_path, text))
    assert "MARKER" not in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "", "line 1: Not whole"),
        (lambda: "<html/>", "not NAACCR XML"),
        (lambda: "<NaaccrDictionary/>", "a NAACCR dictionary"),
        (lambda: naaccr_xml(patient_xml("7", TUMOR))[:-5], "line 4: Not whole"),
        (lambda: naaccr_xml(f"<Patient>{items(a='1')}{items(a='2')}</Patient>"), "two values"),
        (lambda: naaccr_xml("<Patient><Item/></Patient>"), "No naaccrId"),
        (lambda: naaccr_xml("<Tumor/>"), "Tumor is in the wrong place"),
        (lambda: naaccr_xml("<a>" * 300 + "</a>" * 300), "depth"),
        (lambda: naaccr_xml(items(a="a" * 10_500_000)), "within the limits"),
        (lambda: naaccr_xml(patient_xml("7", *[{"a": "a" * 10**6}] * 51)), "over 50,000,000"),
    ],
)
def test_a_bad_file_gets_an_exact_reason(tmp_path, make, message):
    with pytest.raises(EpsiloError, match=message):
        check(STUDY, save(tmp_path, make()))


def test_the_published_samples_give_the_counts_that_another_parser_finds(public_data):
    study = load_study(public_data.parent / "studies" / "naaccr-coding.toml")
    samples = sorted((public_data / "naaccr-xml").glob("*.xml.gz"))
    assert len(samples) == 8
    for path in samples:
        root, summary = plain.fromstring(gzip.decompress(path.read_bytes())), check(study, path)
        tumors = [{i.get("naaccrId"): i.text for i in t} for t in root.findall("*/{*}Tumor")]
        written = [tumor for tumor in tumors if "textDxProcPath" in tumor]
        assert summary.patients_read == len(root.findall("{*}Patient"))
        assert (summary.records_read, summary.records) == (len(tumors), len(written))
        assert summary.labels["histology"] == Counter(t["histologicTypeIcdO3"] for t in written)


def test_a_model_trains_on_the_largest_sample_and_codes_it(public_data, tmp_path):
    source = public_data / "naaccr-xml" / "naaccr-xml-sample-v250-abstract-1000.xml.gz"
    study = load_study(public_data.parent / "studies" / "naaccr-coding.toml")
    sweep(study, source, baselines=False, out=tmp_path / "sweep")
    model = load_model(tmp_path / "sweep" / "models" / "epsilon-3-shared-1")
    assert Predictor(model).predict_file(source, out := tmp_path / "coded.xml").records == 1000
    # Every tumor already has its codes, so the copy is the same document.
    original = plain.canonicalize(gzip.decompress(source.read_bytes()))
    assert plain.canonicalize(from_file=out) == original
