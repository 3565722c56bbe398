import re
from collections import Counter

import numpy as np
import polars as pl
import pytest

from epsilo.records.summary import check
from epsilo.simulation.synthetic import (
    describe_codes,
    generate_batches,
    generate_reports,
    write_reports,
    write_study,
)
from epsilo.simulation.synthetic.cases import MOST_REPORTS, draw_case_mix, draw_patients
from epsilo.simulation.synthetic.reports import BATCH_PATIENTS
from epsilo.simulation.synthetic.vocabulary import MORPHOLOGIES, PHRASES, SITES, SUBSITES
from epsilo.study.codes import BUILT_IN
from epsilo.study.errors import EpsiloError
from epsilo.study.loading import load_study

TASKS = ["site", "subsite", "histology", "laterality", "behavior"]
LISTS = {
    task: BUILT_IN["naaccr-laterality" if task == "laterality" else f"icd-o-3-{task}"]
    for task in TASKS
}


@pytest.fixture(scope="module")
def batches():
    return list(generate_batches(BATCH_PATIENTS + 100))


@pytest.fixture(scope="module")
def reports(batches):
    return pl.concat(batches).with_columns(lower=pl.col("text").str.to_lowercase())


@pytest.fixture(scope="module")
def patients(reports):
    """Each patient's first report, which is never an addendum."""
    return reports.unique("patient_id", keep="first", maintain_order=True)


def share(reports, phrases):
    return reports["lower"].str.contains_any([phrase.lower() for phrase in phrases]).mean()


def closings(reports):
    return {
        registry: max(PHRASES["house"]["closing"], key=lambda closing: share(own, [closing]))
        for (registry,), own in reports.group_by("registry")
    }


def test_a_seed_gives_the_same_reports_and_another_gives_new_patients():
    first, again, other = (generate_reports(30, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not set(first["patient_id"]) & set(other["patient_id"])
    assert not set(first["text"]) & set(other["text"])


@pytest.mark.parametrize("section", ["history", "specimen", "gross", "microscopic", "diagnosis"])
def test_reports_have_sections(patients, section):
    assert share(patients, PHRASES["house"][f"{section}_heading"]) > 0.9


def test_no_report_shows_the_grammar_or_its_seams(reports):
    seams = r"[{}]|\bno (a|an) |\bnot find no |\b(a|this) [fm]\b[ ,]"
    assert not reports["lower"].str.contains(seams).any()


def test_a_code_is_written_with_several_synonyms(patients):
    ductal = patients.filter(histology="8500", behavior="3")
    assert all(0.1 < share(ductal, [name]) < 0.9 for name in MORPHOLOGIES["8500/3"]["names"])


def test_reports_deny_other_cancers_far_more_than_the_patients_own(patients):
    denials = [f"no evidence of {name}" for name in MORPHOLOGIES["8520/3"]["names"]]
    assert share(patients.filter(histology="8500"), denials) > 0.005
    assert share(patients.filter(histology="8520"), denials) < 0.02  # only where miscoded


def test_words_are_sometimes_misspelled(reports):
    words = Counter(re.findall(r"\bdia[a-z]+is\b", " ".join(reports["lower"])))
    assert len(words) > 3
    assert 0.9 < words["diagnosis"] / words.total() < 0.999


def test_histologies_have_a_long_tail(patients):
    counts = patients["histology"].drop_nulls().value_counts(sort=True)["count"]
    assert counts.head(3).sum() > 0.4 * counts.sum()
    assert (counts <= 10).sum() > 15


def test_a_patient_has_one_tumor_and_one_registry_however_many_reports(reports):
    counts = reports["patient_id"].rle().struct["len"]
    assert len(counts) == reports["patient_id"].n_unique() == BATCH_PATIENTS + 100
    assert 0.5 < (counts == 1).mean() < 0.8
    assert 8 < counts.max() <= MOST_REPORTS
    assert reports.n_unique(["patient_id", "registry", "sex", *TASKS]) == len(counts)
    assert reports["record"].is_unique().all()
    assert reports.equals(reports.sort("patient_id", "date"))


def test_a_batch_holds_whole_patients(batches):
    assert [batch["patient_id"].n_unique() for batch in batches] == [BATCH_PATIENTS, 100]


def test_each_registry_keeps_its_own_style_whatever_the_seed(reports):
    styles = closings(reports)
    assert len(set(styles.values())) > 1
    for registry, closing in styles.items():
        assert share(reports.filter(registry=registry), [closing]) > 0.85
    later = generate_reports(100, seed=5).with_columns(lower=pl.col("text").str.to_lowercase())
    assert closings(later) == styles


def test_registries_differ_in_size_and_case_mix(patients):
    found = patients.group_by("registry").agg(pl.len(), lung=(pl.col("site") == "C34").mean())
    assert found["len"].max() > 2 * found["len"].min()
    assert found["lung"].max() > 1.5 * found["lung"].min()


def test_no_registry_is_empty():
    names = set(generate_reports(28, registries=28)["registry"])
    assert len(names) == 28
    assert {"A", "Z", "AB"} < names


def test_a_few_labels_are_wrong_and_a_few_are_missing():
    rng = np.random.default_rng(0)
    drawn = draw_patients(np.tile(draw_case_mix(rng), (5000, 1)), rng)
    truth, coded = drawn["truth"].struct, drawn["coded"].struct
    for label, right in [
        (coded["site"], truth["site"]),
        (coded["subsite"], truth["subsite"]),
        (coded["histology"], truth["morphology"].str.head(4)),
    ]:
        assert 0.003 < (label != right).mean() < 0.06
        assert 0.003 < label.is_null().mean() < 0.05


def test_every_code_is_in_the_built_in_lists(reports):
    for task, codes in LISTS.items():
        assert set(reports[task].drop_nulls()) <= set(codes.codes)
    for task, wordings in describe_codes().items():
        assert set(reports[task].drop_nulls()) <= set(wordings) <= set(LISTS[task].codes)
    assert set(SUBSITES) <= set(LISTS["subsite"].codes)
    assert {code for site in SITES.values() for code in site.histologies} == set(MORPHOLOGIES)


def test_labels_agree_with_each_other(patients):
    assert (patients["subsite"].str.head(3) == patients["site"]).all()
    assert set(patients.filter(site="C61")["sex"]) == {"M"}
    assert set(patients.filter(site="C61")["laterality"]) == {"0", None}


@pytest.mark.parametrize("name", ["reports.csv", "reports.tsv", "reports.parquet"])
def test_the_written_study_reads_the_written_reports(tmp_path, name):
    write_study(tmp_path / "étude 1.toml")
    write_reports(tmp_path / name, 40)
    study = load_study(tmp_path / "étude 1.toml")
    summary = check(study, tmp_path / name)
    assert (summary.patients, summary.rejected) == (40, [])
    assert summary.records == len(generate_reports(40))
    for task, wordings in describe_codes().items():
        assert study.attachments.descriptions[task].keys() == wordings.keys()


@pytest.mark.parametrize("name", ["study.toml", "study-codes.csv"])
def test_writing_a_study_overwrites_nothing(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(EpsiloError, match="already exists"):
        write_study(tmp_path / "study.toml")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


@pytest.mark.parametrize(
    ("name", "value"), [("patients", 0), ("patients", 2.5), ("registries", 1001), ("seed", -1)]
)
def test_a_bad_argument_is_named_before_anything_is_written(tmp_path, name, value):
    with pytest.raises(EpsiloError, match=f"{name} is {value}"):
        write_reports(tmp_path / "reports.csv", **{"patients": 5, name: value})
    assert not any(tmp_path.iterdir())
