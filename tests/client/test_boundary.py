"""What leaves a registry, and what it accepts."""

import json
import pickle
import string
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from flwr.common.serde import message_to_proto

from epsilo.client import registry
from epsilo.evaluation.histograms import Layout
from epsilo.models.blueprint import Blueprint
from epsilo.models.design import design_coder
from epsilo.models.weights import count_weights
from epsilo.privacy import gate
from epsilo.privacy.calibration import plan_study
from epsilo.privacy.noise import Lattice
from epsilo.privacy.policy import Refusal
from epsilo.protocol.flower import Array, ConfigRecord, Message, new_context
from epsilo.protocol.messages import Inquiry, Reply, Round, pack_raw, unpack, unpack_raw
from epsilo.server.submission import submit
from epsilo.simulation.virtual import engage, federate, seeded_keys

from builders import EACH_KIND, MODELS, add_patient, exact_blueprint, hold, make_reports, make_study
from federations import Consortium, add, ask, deliver, propose, round_of

MARKER = "Qx7SECRETx7Q"


def public_size(study, request):
    """Return the length that the request itself gives a share. It follows from noised counts."""
    round, weights = unpack(request.content, Round)
    blueprint = Blueprint.model_validate_json(round.blueprint)
    return Layout(study, blueprint).size if round.statistic == "quality" else len(weights)


def transcript(consortium, study):
    """Return every reply of a study: its bytes, and its shape."""
    sent, shapes = [], []

    def watch(name, request, reply):
        sent.append(message_to_proto(reply).SerializeToString())
        if request.metadata.message_type != "query.introduce":
            signed, share = unpack(reply.content, Reply)
            fixed = (
                request.metadata.message_type != "train.release"
                or not unpack_raw(request.content)[1]
            )
            size = share is not None and (
                share.dtype,
                len(share) if fixed else len(share) - public_size(study, request),
            )
            shapes.append((name, signed.answer.verdict, signed.answer.head.sequence, size))
        return reply

    assert consortium.train(study, meddle=watch).state == "finished"
    return b"".join(sent), shapes


def test_a_malformed_record_changes_no_status_or_shape_and_never_leaves(tmp_path):
    clean, marked = (Consortium(tmp_path / name) for name in ("clean", "marked"))
    bad = add_patient(
        make_reports(30).clear(), [f"{MARKER}\0", ""], MARKER, site=MARKER, histology="-1"
    )
    add(clean.homes["a"], bad.clear())
    add(marked.homes["a"], bad)
    (_, expected), (sent, shapes) = (transcript(c, make_study()) for c in (clean, marked))
    assert MARKER.lower().encode() not in sent.lower()
    assert shapes == expected


def test_a_registry_with_no_usable_record_takes_part(tmp_path):
    consortium = Consortium(tmp_path, "a", max_epsilon=20)
    empty = consortium.add_registry("b", patients=1)
    for path in (empty.folder / "records").rglob("*.parquet"):
        pl.read_parquet(path).clear().write_parquet(path)
    for kind in EACH_KIND:
        assert consortium.train(make_study(name=kind, model=MODELS[kind])).state == "finished"


def test_an_exceptions_text_stays_at_the_registry(tmp_path, monkeypatch, caplog):
    consortium = Consortium(tmp_path, "a")
    proposal, home = submit(consortium.hub, make_study()), consortium.homes["a"]
    assert propose(home, proposal) == "yes"
    monkeypatch.setattr(registry, "read_snapshot", lambda *_: int(MARKER))
    assert ask(home, round_of(proposal)) == (Refusal.FAULT, None)
    assert MARKER in caplog.text
    assert home.budget().epsilon_spent > 2.99  # or faults would be a free way to probe


@pytest.mark.parametrize(
    "model",
    [
        {"type": "Unigram", "unk_id": None, "vocab": [[c, -1.0] for c in string.ascii_lowercase]},
        {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "lung": 1, "sjøgren": 50}},
    ],
)
def test_no_text_can_make_a_tokenizer_fail(model):
    tokenizer = json.dumps({"pre_tokenizer": {"type": "Whitespace"}, "model": model})
    study = make_study(model=MODELS["mtcnn"], attachments={"tokenizer": tokenizer})
    table = pl.DataFrame({"patient_id": ["1", "2"], "text": ["lung", "sjøgren"], "site": "C34"})
    holdings = hold(study, pl.concat([make_reports(1).clear(), table], how="diagonal"))
    assert [len(holdings.corpus.subwords[record]) > 0 for record in (0, 1)] == [True, False]
    assert holdings.gradients(exact_blueprint(holdings))(np.arange(2), bound=1).shape


DOUBLE = {"type": "Replace", "pattern": {"String": "ø"}, "content": "øø"}
PAIRS = {"type": "BPE", "vocab": {"a": 0}, "merges": []}


@pytest.mark.parametrize(
    "parts",
    [
        {"normalizer": {"type": "Sequence", "normalizers": [DOUBLE]}},
        {"normalizer": DOUBLE | {"type": "Whitespace"}},
        {"model": PAIRS | {"dropout": 0.5}},
    ],
)
def test_a_tokenizer_that_could_make_text_grow_or_vary_is_refused(parts):
    with pytest.raises(ValueError, match="A tokenizer may not"):
        make_study(attachments={"tokenizer": json.dumps({"model": PAIRS} | parts)})


@pytest.fixture
def approved(tmp_path):
    consortium = Consortium(tmp_path, "abc")
    proposal = submit(consortium.hub, make_study(federation={"min_registries": 2}))
    assert propose(consortium.homes["a"], proposal) == "yes"
    return consortium.homes["a"], proposal


def send(home, kind, content):
    new_context()
    return deliver(home.folder, Message(content, 2, kind)).error.reason


def test_a_seed_is_refused(approved):
    home, proposal = approved
    body = round_of(proposal).model_dump()
    seeded = json.dumps(body | {"seed": 1}).encode()
    assert send(home, Round.KIND, pack_raw(seeded, None)) == Refusal.MALFORMED
    beside = pack_raw(json.dumps(body).encode(), None)
    beside["config"] = ConfigRecord({"seed": 1})
    assert send(home, Round.KIND, beside) == Refusal.MALFORMED
    assert home.budget().epsilon_spent == 0


@pytest.mark.parametrize("model", [{"kind": "my.plugin:Model"}, {"trust_remote_code": True}])
def test_code_is_refused_before_any_record_is_read(approved, model, monkeypatch):
    home, proposal = approved
    monkeypatch.delattr(registry, "read_snapshot")
    body = json.loads(Inquiry(proposal=proposal.digest, text=proposal).model_dump_json())
    body["text"]["study"]["model"] = model
    assert send(home, Inquiry.KIND, pack_raw(json.dumps(body).encode(), None)) == Refusal.MALFORMED
    pickled = Array("object", (1,), "pickle", pickle.dumps(np.zeros(1)))
    request = round_of(proposal, "gradients").model_dump_json().encode()
    assert send(home, Round.KIND, pack_raw(request, pickled)) == Refusal.MALFORMED


def changed(proposal, **fields):
    return type(proposal)(
        **{name: getattr(proposal, name) for name in type(proposal).model_fields} | fields
    )


def test_a_plan_that_differs_is_refused(approved):
    home, proposal = approved
    other = changed(proposal, plan=plan_study(make_study(training={"rounds": 3, "clip": 9})))
    assert ask(home, round_of(other))[0] == Refusal.UNKNOWN_PLAN
    assert ask(home, Inquiry(proposal="0" * 64, text=other))[0] == Refusal.MALFORMED


@pytest.mark.parametrize("part", ["held_back", "training"])
def test_a_plan_that_trains_on_the_held_back_or_evaluates_on_others_is_refused(approved, part):
    home, proposal = approved
    releases = [r.model_copy(update={"part": part}) for r in proposal.plan.releases]
    other = changed(proposal, plan=proposal.plan.model_copy(update={"releases": tuple(releases)}))
    assert propose(home, other) == Refusal.HELD_BACK


@pytest.mark.parametrize("roster", [("a",), ("a", "a"), ("b", "c"), ("a", "b", "z")])
def test_a_roster_below_the_quorum_or_outside_the_approved_one_is_refused(approved, roster):
    home, proposal = approved
    assert ask(home, round_of(proposal, roster=roster)) == (Refusal.ROSTER, None)


def test_a_smaller_roster_gets_larger_shares(tmp_path):
    consortium = Consortium(tmp_path, "abc", patients=1)
    proposal = submit(consortium.hub, make_study(federation={"min_registries": 2}))
    shares = []
    for name in "ab":
        propose(consortium.homes[name], proposal)
        shares.append(
            ask(consortium.homes[name], round_of(proposal, "words", roster=("a", "b")))[1]
        )
    release = proposal.plan.by_statistic["words"]
    lattice = Lattice.of(proposal.plan, release, registries=2)
    whole = release.noise_multiplier * release.bound
    assert lattice.decode(sum(shares)).std() == pytest.approx(whole * 2**0.5, rel=0.01)
    assert lattice.decode(shares[0]).std() > 1e5 * whole


def test_different_models_for_different_registries_leave_the_sum_masked(tmp_path):
    consortium, study = Consortium(tmp_path), make_study()
    proposal, holdings = submit(consortium.hub, study), hold(study, make_reports(30))
    blueprint = exact_blueprint(holdings)
    zeros = np.zeros(count_weights(holdings.gradients(blueprint).model), np.float32)

    def total(number, *weights):
        rounds = [
            round_of(proposal, "gradients", w, number=number, blueprint=blueprint) for w in weights
        ]
        return sum(
            ask(*asked)[1] for asked in zip(consortium.homes.values(), rounds, weights, strict=True)
        )

    assert all(propose(home, proposal) == "yes" for home in consortium.homes.values())
    lattice = Lattice.of(proposal.plan, proposal.plan.by_statistic["gradients"], registries=2)
    assert lattice.decode(total(0, zeros, zeros)).std() < 1
    assert lattice.decode(total(1, zeros, zeros + 1)).std() > 1e4
    other = blueprint + " "
    second = round_of(proposal, "gradients", zeros, number=2, blueprint=other)
    assert ask(consortium.homes["a"], second, zeros)[0] == Refusal.MALFORMED
    misnamed = round_of(proposal, "gradients", zeros, number=2, blueprint=blueprint)
    assert ask(consortium.homes["a"], misnamed, zeros + 1)[0] == Refusal.MALFORMED


def train(study, tables, **changes):
    registries = {str(number): hold(study, table) for number, table in enumerate(tables)}
    engagements = [replace(e, **changes) for e in engage(registries, plan_study(study), study, 0)]
    design = lambda counts: design_coder(study, counts, seed=0)  # noqa: E731
    return federate(engagements, study.training, design, seed=0)


@pytest.mark.parametrize("noise", ["shared", "central"])
def test_masks_change_no_sum(noise):
    study = make_study(privacy={"epsilon": 3, "noise": noise})
    tables = [make_reports(30, seed) for seed in range(3)]
    plain, masked = (train(study, tables, masks=masks) for masks in (False, True))
    assert plain.blueprint == masked.blueprint
    np.testing.assert_array_equal(plain.weights, masked.weights)


@pytest.mark.parametrize("kind", EACH_KIND)
def test_with_the_gates_outputs_held_fixed_the_records_change_nothing(kind, monkeypatch):
    add_noise, seen = gate.add_noise, []

    def fixed(total, **options):
        seen[-1].append(len(total))
        return add_noise(np.zeros_like(total), **options)

    monkeypatch.setattr(gate, "add_noise", fixed)
    privacy, training = {"epsilon": 3, "noise": "local"}, {"rounds": 2, "local_steps": 2}
    study = make_study(model=MODELS[kind], privacy=privacy, training=training)
    results = []
    for table in (
        make_reports(19),
        add_patient(make_reports(19), ["zzyzx"], histology="9993"),
        make_reports(5, seed=3),
    ):
        seen.append([])
        results.append(train(study, [table], keys=seeded_keys(0)))
    assert seen[0] == seen[1] == seen[2]
    for other in results[1:]:
        assert other.blueprint == results[0].blueprint
        np.testing.assert_array_equal(other.weights, results[0].weights)
        np.testing.assert_array_equal(other.quality.values, results[0].quality.values)


def test_199_and_200_patients_get_the_same_noise_on_every_weight():
    study = make_study(
        model=MODELS["mtcnn"] | {"words": 5000, "embedding": 32},
        training={"sampling_rate": 0.01, "rounds": 1},
    )
    plan, wide = plan_study(study), exact_blueprint(hold(study, make_reports(300, seed=9)))
    release = plan.by_statistic["gradients"]
    for table in make_reports(199), make_reports(200):
        (engagement,) = engage({"a": hold(study, table)}, plan, study, 0)
        model = engagement.holdings.gradients(wide).model
        weights = np.zeros(count_weights(model), np.float32)
        request = round_of(engagement.proposal, "gradients", weights, blueprint=wide)
        share = engagement.release(request, weights, charge=lambda share: share)
        # At zero weights no embedding row has a gradient, so this is noise alone.
        rows = Lattice.of(plan, release, registries=1).decode(share)[: model.lexicon.weight.numel()]
        assert rows.std() == pytest.approx(release.noise_multiplier * release.bound, rel=0.02)


@pytest.mark.parametrize("column", ["^site$", "^($", "*"])
def test_a_column_named_like_a_pattern_makes_no_fault(column):
    study = make_study(tasks={"site": {"codes": "icd-o-3-site", "column": column}})
    table = pl.DataFrame({"patient_id": ["1", "2"], "text": "lung", column: ["C34", "nonsense"]})
    assert (hold(study, table).patients.labels >= 0).tolist() == [[True], [False]]
