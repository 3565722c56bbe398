import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from epsilo.privacy.aggregation import Aggregator
from epsilo.privacy.gate import Gate
from epsilo.privacy.masks import add_masks
from epsilo.privacy.noise import MAX_PATIENTS, Lattice
from epsilo.privacy.parts import split
from epsilo.privacy.policy import Refused
from epsilo.privacy.randomness import Stream, system_key
from epsilo.protocol.identity import Identity
from epsilo.simulation.virtual import seeded_keys

from builders import make_plan

SIZE = 200_000


def open_gate(plan, patients=0, registries=1, keys=None):
    return Gate(
        plan=plan,
        registries=registries,
        parts={"training": np.arange(patients)},
        mask=lambda share: None,
        charge=lambda share: share,
        keys=keys or seeded_keys(0),
    )


def nothing(patients, *, bound, rule):
    return np.zeros(SIZE)


def release(plan, source=nothing, registries=1, **options):
    share = open_gate(plan, registries=registries, **options).release("gradients", 0, source)
    return Lattice.of(plan, plan.releases[0], registries=registries).decode(share)


def is_normal(values, deviation):
    return stats.kstest(values, stats.norm(0, deviation).cdf).pvalue > 1e-3


def test_noise_passes_at_the_right_scale_and_fails_at_five_percent_off():
    plan = make_plan("local", noise_multiplier=2, bound=0.5)
    step = Lattice.of(plan, plan.releases[0], registries=1).step
    unrounded = release(plan) + np.random.default_rng(0).uniform(-step / 2, step / 2, SIZE)
    assert is_normal(unrounded, 1)
    assert not is_normal(unrounded, 1.05)
    assert not is_normal(unrounded, 0.95)


def test_the_far_tails_have_their_share():
    normals = Stream(seeded_keys(1)()).normals(8_000_000)
    for edge in 4.2, 4.4, 4.7:  # the tails are drawn again past 4.33
        for side in normals > edge, normals < -edge:
            assert stats.binomtest(side.sum(), len(side), stats.norm.sf(edge)).pvalue > 1e-3


def test_noise_is_independent_between_coordinates_and_releases():
    keys = seeded_keys(0)
    first, second = (release(make_plan(), keys=keys) for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01
    autocorrelation = np.fft.irfft(np.abs(np.fft.rfft(first)) ** 2)
    assert np.abs(autocorrelation[1:]).max() < 0.02 * autocorrelation[0]


def test_a_gate_is_keyed_by_the_system_unless_told_otherwise():
    assert Gate(plan=make_plan(), registries=1, parts={}, mask=id, charge=id).keys is system_key


def test_streams_differ_after_a_restart():
    script = "from epsilo.privacy.randomness import *; print(system_key().hex())"
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in "ab"]
    first, second = (run.communicate()[0].strip() for run in runs)
    assert len(first) == 64
    assert first != second


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_streams_differ_after_a_fork():
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    for _ in range(2):
        (child := context.Process(target=lambda: queue.put(Stream(system_key()).take(16)))).start()
        child.join()
    assert len({queue.get(), queue.get(), Stream(system_key()).take(16)}) == 3


def test_batches_are_binomial_and_drawn_afresh():
    samples = []

    def watch(patients, *, bound, rule):
        samples.append(patients)
        return np.zeros(1)

    gate = open_gate(make_plan(sampling_rate=0.1, steps=2000), patients=200)
    for round in range(2000):
        gate.release("gradients", round, watch)
    sizes = np.array([len(sample) for sample in samples])
    assert sizes.mean() == pytest.approx(20, abs=0.35)
    assert sizes.var() == pytest.approx(18, rel=0.12)
    times_drawn = np.bincount(np.concatenate(samples), minlength=200)
    assert times_drawn.var() == pytest.approx(180, rel=0.35)


def test_an_empty_batch_is_noised_in_full_and_charged():
    charged, sizes = [], []

    def watch(patients, *, bound, rule):
        sizes.append(len(patients))
        return np.zeros(SIZE)

    plan = make_plan("local", sampling_rate=1e-6)
    gate = Gate(**vars(open_gate(plan, patients=30)) | {"charge": charged.append})
    gate.release("gradients", 0, watch)
    assert sizes == [0]
    lattice = Lattice.of(plan, plan.releases[0], registries=1)
    assert lattice.decode(charged[0]).std() == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("statistic", "round"), [("gradients", 3), ("gradients", -1), ("words", 0)]
)
def test_nothing_outside_the_plan_is_released(statistic, round):
    with pytest.raises(Refused, match="no such release"):
        open_gate(make_plan("local", local_steps=2, steps=6)).release(statistic, round, nothing)


def test_a_local_step_starts_from_the_noised_sum():
    seen, plan = [], make_plan("local", local_steps=2, steps=2)
    open_gate(plan).release("gradients", 0, nothing, seen.append)
    assert [noised.std() for noised in seen] == [pytest.approx(2, rel=0.01)]


def test_each_local_step_gets_its_own_noise():
    assert release(make_plan("local", local_steps=4, steps=4)).std() == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(("registries", "colluders"), [(6, 1), (6, 3), (2, 1), (1, 1), (3, 5)])
def test_the_colluders_cannot_take_away_the_noise(registries, colluders):
    plan = make_plan(colluders=colluders)
    honest = range(max(1, registries - colluders))
    left = sum(release(plan, registries=registries, keys=seeded_keys(i)) for i in honest)
    assert left.std() == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("noise", ["shared", "local", "central"])
def test_the_coordinator_knows_the_noise_in_its_sum(noise):
    plan = make_plan(noise)
    shares = [
        open_gate(plan, registries=4, keys=seeded_keys(i)).release("gradients", 0, nothing)
        for i in range(4)
    ]
    aggregator = Aggregator(plan=plan, release=plan.releases[0], registries=4, size=SIZE)
    total = aggregator.add_up(shares, seeded_keys("hub"))
    assert total.deviation >= 2
    assert total.values.std() == pytest.approx(total.deviation, rel=0.01)


@given(st.sampled_from(["shared", "local", "central"]), st.floats(0.1, 1e4), st.floats(1e-3, 1e3))
def test_twenty_registries_at_their_bounds_do_not_overflow(noise, sigma, bound):
    plan = make_plan(noise, noise_multiplier=sigma, bound=bound)
    lattice = Lattice.of(plan, plan.releases[0], registries=20)
    deviation = plan.registry_deviation(plan.releases[0], registries=20)
    extreme = np.array([1, -1]) * (MAX_PATIENTS / 20 * bound + 8 * deviation)
    total = lattice.decode(sum(lattice.encode(extreme) for _ in range(20)))
    np.testing.assert_allclose(total, 20 * extreme, atol=10 * lattice.step, rtol=1e-12)
    assert deviation == 0 or deviation / lattice.step >= 64


def test_large_opposite_shares_cancel():
    plan = make_plan(noise_multiplier=50)
    lattice = Lattice.of(plan, plan.releases[0], registries=2)
    huge = np.array([3.0 * 2**32 * lattice.step + 1e8])
    assert lattice.dtype == np.uint32
    total = lattice.encode(huge + 7) + lattice.encode(-huge)
    assert lattice.decode(total) == pytest.approx(7, abs=lattice.step)


def masked_zeros(identity, peers, request=b"asked", dtype=np.uint32):
    share = np.zeros(70_000, dtype)
    keys = [bytes.fromhex(peer.member.mask_key) for peer in peers if peer is not identity]
    add_masks(share, secret=identity.mask_secret, peers=keys, request=request)
    return share


def looks_uniform(share):
    return stats.kstest(share / np.iinfo(share.dtype).max, "uniform").pvalue > 1e-6


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_masks_cancel_in_the_whole_sum_and_in_no_other(dtype):
    members = [Identity(name, name.encode()) for name in "abcd"]
    shares = [masked_zeros(member, members, dtype=dtype) for member in members]
    assert not sum(shares).any()
    assert all(looks_uniform(sum(shares[:count])) for count in (1, 2, 3))


def test_a_substituted_key_or_a_different_request_leaves_the_sum_masked():
    a, b, impostor = (Identity(name, name.encode()) for name in "abc")
    assert looks_uniform(masked_zeros(a, [b]) + masked_zeros(b, [impostor]))
    assert looks_uniform(masked_zeros(a, [b]) + masked_zeros(b, [a], request=b"another model"))


@given(st.lists(st.text(), min_size=1, unique=True), st.data())
def test_removing_a_patient_moves_no_other(identifiers, data):
    def held(names):
        return {names[i] for i in split(names, key=b"key", held_back=0.5)["held_back"]}

    gone = data.draw(st.sampled_from(identifiers))
    assert held([name for name in identifiers if name != gone]) == held(identifiers) - {gone}


def test_the_parts_are_disjoint_and_depend_on_the_key():
    names = [str(number) for number in range(5000)]
    parts, other = (split(names, key=key, held_back=0.1) for key in (b"ours", b"theirs"))
    assert sorted([*parts["training"], *parts["held_back"]]) == list(range(5000))
    assert 430 < len(parts["held_back"]) < 570
    assert len(np.intersect1d(parts["held_back"], other["held_back"])) < 100
