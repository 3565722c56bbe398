"""Each example study, through the commands, a real federation and the console."""

import json
import shutil
from dataclasses import replace

import polars as pl
import pytest

from epsilo.client.delivery import take_delivery
from epsilo.client.shelf import list_models
from epsilo.client.store import add_records
from epsilo.client.studies import list_cases
from epsilo.models.saved import load_model
from epsilo.privacy.policy import Refused
from epsilo.server.studies import study_folder
from epsilo.simulation.synthetic.cohorts import generate_cases, generate_cohort, generate_events
from epsilo.study.loading import load_study

from builders import write_example
from consoles import signed_in
from federations import Consortium

QUICK = {
    "training": {"rounds": 2, "held_back": 0.5, "sampling_rate": 1},
    "model": {"words": 50},
    "privacy": {"epsilon": 2},
}
KINDS = {
    "table": ("accuracy", "recurred_confidence"),
    "survival": ("c_index", "death_at_365"),
    "combined": ("c_index", "death"),
    "sequences": ("auroc", "disease_chance_diabetes"),
    "hierarchy": ("micro_f1", "codes_confidence"),
    "label-attention": ("macro_f1", "codes"),
    "cases": ("accuracy", "laterality"),
    "counts": ("intervals_held", "survival_at_365_low"),
}


def write_records(folder, name, seed=0):
    folder.mkdir()
    cohort = generate_cases(30, seed=seed) if name == "cases" else generate_cohort(60, seed=seed)
    cohort.write_csv(folder / "patients.csv")
    if name in ("combined", "sequences"):
        generate_events(cohort, seed=seed).write_csv(folder / "events.csv")
    return len(cohort)


def write_study(folder, name):
    return write_example(folder, name, **({} if name == "counts" else QUICK))


def federate(folder, name):
    """Return the consortium and the folder of its model."""
    consortium, path = Consortium(folder, patients=1), write_study(folder, name)
    study = load_study(path)
    for seed, home in enumerate(consortium.homes.values(), 1):
        write_records(folder / f"records-{seed}", name, seed)
        add_records(home, folder / f"records-{seed}", dataset=study.data.dataset)
    if name == "cases":
        first = consortium.train(write_study(folder, "reports"))
        shutil.copytree(study_folder(consortium.hub, first.digest) / "model", study.model.start)
    status = consortium.train(path)
    assert (status.state, status.detail) == ("finished", "")
    return consortium, study_folder(consortium.hub, status.digest) / "model"


@pytest.mark.parametrize("name", KINDS)
def test_a_real_federation_delivers_a_model_that_every_command_uses_or_refuses(
    epsilo, tmp_path, name
):
    (consortium, folder), (figure, column) = federate(tmp_path, name), KINDS[name]
    home, model = consortium.homes["a"], load_model(folder)
    assert model.sha256 in [own.sha256 for own in list_models(home)]
    assert (model.assessment is None) == (name == "counts")
    assert min(consortium.spent()) > 0.99
    for side in consortium.hub, home:
        with signed_in(side) as user:
            words = user.read(f"/studies/{folder.parent.name}")
        assert ("tables and their plots" if name == "counts" else "Measured on held-back") in words
    if name == "cases":
        parent = load_model(tmp_path / "data/reports/models/epsilon-3-shared-1")
        assert model.coder.report.words.equal(parent.coder.words)
        assert model.provenance.ancestors[0].sha256 == parent.sha256

    count = write_records(tmp_path / "new", name)
    assert json.loads(epsilo(f"check {name}.toml new --json"))["records"] == count
    epsilo(f"predict '{folder}' new --out out.csv")
    predicted = pl.read_csv("out.csv")
    assert (len(predicted), predicted.columns[0]) == (count, "patient_id")
    assert column in predicted
    tasks = json.loads(epsilo(f"evaluate '{folder}' new --json"))["tasks"]
    assert 0 <= next(iter(tasks.values()))[figure]["value"] <= 1
    assert "95% intervals" in epsilo(f"evaluate '{folder}' new")

    if name in ("survival", "sequences", "cases", "counts"):
        scored = "" if name == "counts" else "--membership --faulty labels"
        epsilo(f"simulate {name}.toml --train new --registries 2 --workers 1 --out sweep {scored}")
        assert figure in pl.read_csv("sweep/results.csv")
        assert (tmp_path / "sweep/report.html").exists()

    (tmp_path / "gates.toml").write_text("confidence = 0.95")
    gives_one_code = figure == "accuracy"
    for command, works in {
        f"predict '{folder}' new --out a.csv --explain a.html": False,
        f"predict '{folder}' new --out a.xml": False,
        f"drift '{folder}' new new": False,
        f"gate gates.toml '{folder}' new": gives_one_code,
        f"recalibrate '{folder}' new --out recalibrated": gives_one_code,
        f"evaluate {name} --home a": name != "counts",
        f"registry promote {name} --home a --force": True,
    }.items():
        assert epsilo(command, status=0 if works else 2)
    if name in ("survival", "counts"):
        epsilo(f"adapt '{folder}' new --out adapted", status=2 * (name == "counts"))
        assert len(list(folder.glob("*.png"))) == len(list(folder.glob("*.csv"))) == 2


def test_a_registry_refuses_tables_that_understate_their_noise(tmp_path):
    consortium, folder = federate(tmp_path, "counts")
    model, (case,) = load_model(folder), list_cases(consortium.homes["a"])
    flattering = replace(model, blueprint=model.blueprint.model_copy(update={"deviation": 0.1}))
    with pytest.raises(Refused):
        take_delivery(case, flattering.packed, tmp_path / "delivered")
