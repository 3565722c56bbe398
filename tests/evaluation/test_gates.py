from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest
import torch

from epsilo.evaluation.drift import check_drift
from epsilo.evaluation.gates import judge
from epsilo.evaluation.verdicts import Gates, load_gates
from epsilo.study.errors import EpsiloError

from builders import make_reports

GATES = Gates(require=[{"precision": 0.8, "recall": 0.2}, {"accuracy": 0.5, "groups": True}])


@dataclass
class Spoiled:
    """A coder that forgets one task for some of the texts."""

    coder: torch.nn.Module
    task: int
    texts: set

    def parameters(self):
        return self.coder.parameters()

    def state_dict(self):
        return self.coder.state_dict() | {"spoiled": torch.ones(1)}

    def score(self, corpus, records, **options):
        scores = self.coder.score(corpus, records, **options)
        spoiled = [text in self.texts for text in corpus.texts.gather(records)]
        logits = scores[self.task].logits
        logits[spoiled, :4] = logits[spoiled, :4].roll(1, dims=1) + 20
        return scores


def spoil(model, reports, task=2):
    return replace(model, coder=Spoiled(model.coder, task, set(reports["text"])))


def failures(verdict, gate=None):
    return {c.subject for c in verdict.checks if c.result == "failed" and gate in (None, c.gate)}


def test_an_unchanged_model_passes(model, blind, save):
    verdict = judge(GATES, model, save(blind), against=model)
    assert verdict.passed
    assert {"site, registry F", "histology, sex female", "site, age 80 and over"} <= {
        check.subject for check in verdict.checks if check.result == "passed"
    }
    assert (verdict.model, verdict.epsilon) == (model.sha256, pytest.approx(8, abs=1e-3))


def test_a_model_made_worse_for_one_task_is_blocked(model, blind, save):
    verdict = judge(Gates(), spoil(model, blind[::30]), save(blind), against=model)
    assert not verdict.passed
    assert {subject.split(",")[0] for subject in failures(verdict)} == {"histology"}


@pytest.mark.parametrize(
    ("rows", "group"),
    [
        (pl.col("registry") == "F", "registry F"),
        (pl.col("age").cast(int) >= 80, "age 80 and over"),
    ],
)
def test_a_model_made_worse_for_one_group_is_blocked(model, blind, save, rows, group):
    lenient = GATES.model_copy(update={"comparison": Gates(comparison={"tolerance": 1}).comparison})
    verdict = judge(lenient, spoil(model, blind.filter(rows)[::2]), save(blind), against=model)
    assert f"histology, {group}" in failures(verdict, "comparison") & failures(verdict, "require")
    assert "histology, registry A" not in failures(verdict, "require")


def test_a_model_that_has_stopped_abstaining_is_blocked(model, blind, save):
    tasks = {n: t.model_copy(update={"threshold": 1e-9}) for n, t in model.assessment.tasks.items()}
    reckless = replace(model, assessment=model.assessment.model_copy(update={"tasks": tasks}))
    assert {"subsite", "all tasks"} <= failures(judge(Gates(), reckless, save(blind)), "target")


def test_a_better_model_passes(model, blind, save):
    assert judge(Gates(), model, save(blind), against=spoil(model, blind[::5])).passed


def test_a_threshold_is_judged_by_the_lower_bound(model, blind, save):
    gates = Gates(require=[{"tasks": ["site"], "accuracy": 0.84}])
    assert judge(gates, model, save(blind)).passed
    check = judge(gates, model, save(blind[:20])).checks[-1]
    assert check.result == "failed"
    assert float(check.finding.split()[2]) > 0.84


def test_a_model_that_lacks_a_task_of_the_one_in_service_is_blocked(model, blind, save):
    tasks = model.study.tasks | {"behavior": model.study.tasks["site"]}
    wider = replace(model, study=model.study.model_copy(update={"tasks": tasks}))
    assert failures(judge(Gates(), model, save(blind[:50]), against=wider)) == {"behavior"}


def test_fitness_flags_a_selection_that_leaves_out_the_old(model, blind, save):
    gates = Gates(
        by=["age"], fitness={"select": {"site": ["c619"]}, "recall": 0.9, "precision": 0.8}
    )
    assert judge(gates, model, save(blind)).passed
    old = blind.filter(pl.col("age").cast(int) > 65)
    assert {"age", "recall"} <= failures(judge(gates, spoil(model, old, task=0), save(blind)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets no threshold"),
        ("[[require]]\nprecison = 0.9", "Did you mean 'precision'"),
        ("[[require]]\nprecision = 98", "less than or equal to 1"),
        ("[[require]]\ngroups = true", "at least one of"),
        ("[[require]]\ntasks = ['sight']\nrecall = 0.5", "Did you mean 'site'"),
        ("by = ['county']\n[[require]]\nrecall = 0.5", "No column is named 'county'"),
        ("[fitness]\nselect.site = ['breast']", "not an ICD-O-3 site"),
    ],
)
def test_a_mistake_in_the_gates_is_named(model, blind, save, tmp_path, text, message):
    (path := tmp_path / "gates.toml").write_text(text)
    with pytest.raises(EpsiloError, match=message):
        judge(load_gates(path), model, save(blind[:50]))


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_new_patients_in_unchanged_templates_are_no_drift(model, blind, save, seed):
    later = make_reports(100 * seed, seed=seed)
    verdict = check_drift(model, save(blind, "earlier"), save(later))
    assert verdict.passed
    assert "site accuracy" in {check.subject for check in verdict.checks}


def test_one_registrys_changed_template_is_flagged_without_labels_or_patients(model, blind, save):
    text = pl.when(registry="B").then("SYNOPTIC REPORT\n" + pl.col("text")).otherwise("text")
    later = make_reports(600, seed=2).select(text=text)
    verdict = check_drift(model, save(blind, "earlier"), save(later))
    (check,) = (check for check in verdict.checks if check.result == "failed")
    assert "synoptic (0% to" in check.finding
    assert "site accuracy" not in {check.subject for check in verdict.checks}


def test_labels_show_a_drift_that_the_words_do_not(model, blind, save):
    later = make_reports(600, seed=2)
    recoded = pl.Series(np.arange(len(later)) % 5 == 0)
    later = later.with_columns(
        histology=pl.when(recoded).then(pl.lit("8000")).otherwise("histology")
    )
    found = failures(check_drift(model, save(blind, "earlier"), save(later)))
    assert {"histology accuracy", "histology precision"} <= found
    assert "words" not in found
