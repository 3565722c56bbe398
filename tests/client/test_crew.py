import multiprocessing

import numpy as np
import pytest

from epsilo.client.crew import Crew
from epsilo.client.registry import DurableRegistry
from epsilo.models.weights import count_weights
from epsilo.privacy.noise import Lattice
from epsilo.privacy.randomness import system_key
from epsilo.server.submission import submit

from builders import (
    CPU,
    MODELS,
    everyone,
    exact_blueprint,
    gradients_at,
    hold,
    make_reports,
    make_study,
)
from federations import Consortium, propose, round_of


def test_two_devices_give_the_sum_of_one_even_after_a_worker_dies():
    reports = hold(make_study(model=MODELS["hisan"]), make_reports(30))
    blueprint, patients = exact_blueprint(reports), everyone(reports)
    alone = gradients_at(reports, blueprint, lambda rng, size: rng.normal(size=size))
    others = set(multiprocessing.active_children())
    spread = Crew(reports, [CPU]).gradients(blueprint, system_key)
    for sample in patients, patients[:0]:
        np.testing.assert_allclose(spread(sample, bound=1), alone(sample, bound=1), atol=1e-5)

    (worker,) = set(multiprocessing.active_children()) - others
    worker.kill()
    worker.join()
    with pytest.raises(OSError, match="pipe"):
        spread(patients, bound=1)
    np.testing.assert_allclose(spread(patients, bound=1), alone(patients, bound=1), atol=1e-5)


def test_a_registry_with_two_devices_adds_its_noise_once(tmp_path):
    consortium, study = Consortium(tmp_path, "a"), make_study()
    home, proposal = consortium.homes["a"], submit(consortium.hub, study)
    assert propose(home, proposal) == "yes"
    reports = hold(study, make_reports(300))
    blueprint = exact_blueprint(reports)
    weights = np.zeros(count_weights(reports.gradients(blueprint).model), np.float32)
    request = round_of(proposal, "gradients", weights, blueprint=blueprint)
    share = DurableRegistry(home, "cpu, cpu").release(request, weights)
    release = proposal.plan.by_statistic["gradients"]
    noised = Lattice.of(proposal.plan, release, registries=1).decode(share)
    assert noised.std() == pytest.approx(release.noise_multiplier * release.bound, rel=0.03)
