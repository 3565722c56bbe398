import json
import math
import shlex

import numpy as np
import pytest
from forecasts import EPSILONS, forecast_from_a_quarter

from epsilo.cli.main import app
from epsilo.simulation import forecast, sweep
from epsilo.simulation.curves import Curve
from epsilo.study.errors import EpsiloError
from epsilo.study.loading import load_study

from builders import make_reports, make_study

SITE = {"tasks": {"site": {"codes": "icd-o-3-site"}}, "attachments": {}}


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pilot")
    make_reports(500).write_parquet(train := folder / "train.parquet")
    study = make_study(**SITE, model={"words": 300}, training={"rounds": 5, "held_back": 0.3})
    options = {"repeats": 1, "registries": 2, "baselines": False, "workers": 1}
    sweep(study, train, pilot=True, out=folder / "out", **options)
    return folder / "out"


def test_the_range_holds_the_truth_though_the_curve_has_another_shape():
    def truth(patients, noise):
        return (0.9 - 1.5 * patients**-0.4) * (0.6 + 0.4 / (1 + 300 * noise) ** 0.8)

    patients, sigma = (a.ravel() for a in np.meshgrid([250.0, 500, 1000], [4, 1.4, 0.6, 0.2, 0]))
    noise, rng = np.array([4, 1.4, 0.6]) / 4000, np.random.default_rng(0)
    for _ in range(5):
        observed = truth(patients, sigma / patients) + rng.normal(0, 0.008, len(sigma))
        curve = Curve.fit(patients, sigma / patients, observed, tested=10**9)
        expected, low, high = curve.predict(4000, noise)
        np.testing.assert_allclose(expected, truth(4000, noise), atol=0.03)
        assert ((low < truth(4000, noise)) & (truth(4000, noise) < high)).all()
        assert (high - low < 0.1).all()


def test_more_patients_and_less_noise_are_forecast_to_help(pilot):
    table = forecast(pilot, patients=[500, 5000], registries=[2, 20], epsilons=[1, 8]).accuracy
    expected = table["expected"].to_numpy().reshape(2, 2, 2)
    assert all((np.diff(expected, axis=axis) > 0).all() for axis in range(3))
    assert ((table["low"] < table["expected"]) & (table["expected"] < table["high"])).all()


def test_the_least_epsilon_just_reaches_the_accuracy(pilot):
    wanted = forecast(pilot, epsilons=[5]).accuracy["expected"][0] - 1e-9
    here, more = forecast(pilot, patients=[500, 5000], accuracy=wanted).least_epsilon.to_dicts()
    assert here["expected"] == pytest.approx(5, rel=0.07)
    assert here["at_best"] < here["expected"] < (here["at_worst"] or math.inf)
    assert more["expected"] < 1
    assert forecast(pilot, epsilons=[0.05]).accuracy["low"][0] == 0  # far beyond the pilot's noise
    assert forecast(pilot, accuracy=0.9999).least_epsilon["expected"][0] is None


def test_the_command_and_the_report_show_forecasts(pilot, capsys):
    command = shlex.split(f"forecast '{pilot.as_posix()}' --patients 2000 --accuracy 0.9999")
    app(command, standalone_mode=False)
    assert "out of reach" in capsys.readouterr().out
    app([*command, "--json", "--epsilon", "3"], standalone_mode=False)
    (row,) = json.loads(capsys.readouterr().out)["accuracy"]
    table = (pilot / "tables" / "forecast.csv").read_text()
    assert f"shared,2000,2,3.0,{row['expected']}" in table
    assert (pilot / "figures" / "forecast-1.svg").exists()


def test_a_sweep_that_cannot_support_a_forecast_says_what_to_run(run, pilot, tmp_path):
    study, reports = make_study(**SITE, training={"rounds": 1}), make_reports(30)
    one_size = run(study, reports, epsilons=[1, 3, 8, math.inf], registries=1)
    assert len(forecast(one_size).accuracy) == 4
    mistakes = {
        "--share": (one_size, {"patients": 100}),
        "4 epsilons": (run(study, reports), {}),
        "sweep.json": (tmp_path, {}),
        "Did you mean 'site'": (pilot, {"task": "sight"}),
        "accuracy": (pilot, {"accuracy": 90}),
    }
    for message, (given, question) in mistakes.items():
        with pytest.raises(EpsiloError, match=message):
            forecast(given, **question)


@pytest.mark.long
def test_a_quarter_of_the_real_reports_forecasts_them_all(public_data, tmp_path):
    study = load_study(public_data.parent / "studies" / "tcga-coding.toml")
    files = [public_data / "tcga-reports" / f"{part}.parquet" for part in ("train", "test")]
    quick = {"repeats": 1, "share": [1, 0.25], "epsilons": [1, 3, 8, math.inf], "workers": 1}
    expected = forecast_from_a_quarter(study, files, tmp_path, **quick)["expected"]
    options = {"registry_column": "registry", "baselines": False, "workers": 1}
    measured = sweep(study, *files, epsilons=EPSILONS, **options).summary()["accuracy"]
    np.testing.assert_allclose(expected, measured, atol=0.03)
