import json
import shutil

import pytest

from epsilo.simulation import load_results
from epsilo.simulation.results import Results
from epsilo.study.errors import EpsiloError

from builders import make_reports, make_study

SITE = {"tasks": {"site": {"codes": "icd-o-3-site"}}, "attachments": {}}


@pytest.fixture
def go(run, tmp_path, monkeypatch):
    """Sweeps into one folder, and returns the results with the runs that it had to do."""
    monkeypatch.setattr(Results, "write", Results.write_tables)  # plots are slow

    def go(study=None, patients=40, stop_at=None, **options):
        titles = set()

        def progress(title, done, total):
            if title == stop_at:
                raise KeyboardInterrupt
            titles.add(title)

        options = {"epsilons": [1, 8], "registries": 2, "out": tmp_path / "out"} | options
        study = study or make_study(**SITE)
        return run(study, make_reports(patients), progress=progress, **options), titles

    return go


def test_an_interrupted_sweep_goes_on_to_the_same_results(go, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        go(stop_at="epsilon-8-shared-1")
    with pytest.raises(EpsiloError, match="--resume"):
        go()
    resumed, titles = go(resume=True)
    assert titles == {"epsilon-8-shared-1"}
    assert resumed.runs.drop("seconds").equals(go(out=tmp_path / "whole")[0].runs.drop("seconds"))
    assert load_results(tmp_path / "out").runs.equals(resumed.runs)


def test_a_sweep_may_grow_but_never_mixes_with_another(go, tmp_path):
    go(resume=True)
    results, titles = go(resume=True, vary={"training.rounds": [3, 2]})
    assert len(titles) == 2
    assert all(
        (tmp_path / "out" / "models" / name).is_dir() for name in results.runs["model_folder"]
    )
    kept = (tmp_path / "out" / "sweep.json").read_bytes()
    others = {
        "an option": {"seed": 1},
        "the records": {"patients": 41},
        "the study": {"study": make_study(**SITE, model={"words": 99})},
    }
    for cause, change in others.items():
        with pytest.raises(EpsiloError, match=cause):
            go(resume=True, vary={"training.rounds": [3, 2]}, **change)
    assert (tmp_path / "out" / "sweep.json").read_bytes() == kept


def test_a_damaged_or_newer_record_is_named_and_a_missing_one_is_made_again(go, tmp_path):
    go()
    record = next((tmp_path / "out" / "runs").iterdir())
    for text, message in ("{", "damaged"), (json.dumps({"format": 2}), "newer"):
        record.write_text(text)
        with pytest.raises(EpsiloError, match=f"{record.name}: .*{message}"):
            go(resume=True)
    record.unlink()
    assert len(go(resume=True)[1]) == 1


def test_a_folder_of_other_files_is_not_resumed(go, tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(__file__, tmp_path / "out")
    with pytest.raises(EpsiloError, match="already exists"):
        go(resume=True)
