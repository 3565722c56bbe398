"""The deep coders' sums, against Opacus on the same models written plainly."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

from epsilo.models.scores import Scores, total_loss
from epsilo.models.weights import load_weights, trainable
from epsilo.privacy.gradients import RecordGradients, with_opacus

from builders import MODELS, add_patient, everyone, exact_blueprint, hold, make_reports, make_study
from plain_models import make_plain, pad_tokens

WIDE = {"embedding": 40, "max_tokens": 500}  # wide enough for oneDNN
PLAIN = {
    "mtcnn": MODELS["mtcnn"] | WIDE,
    "hisan": MODELS["hisan"] | WIDE | {"head_width": 16},
    "lora": MODELS["lora"] | {"max_tokens": 62},
    "all": MODELS["all"] | {"max_tokens": 62},
}
# Repeated tokens, padding, texts shorter than a window, and as many records as tokens.
AWKWARD = ["lung " * 8, "left", "left lung", "the the lung the", *["no tumor in the skin"] * 4]


def flatten(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double().numpy()


@pytest.mark.parametrize("bound", [0.01, 1e3])
@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.usefixtures("either_library")
def test_the_sum_is_the_one_that_opacus_gives(kind, bound):
    reports = add_patient(make_reports(12), AWKWARD, site="C34")
    holdings = hold(make_study(model=PLAIN[kind]), reports)
    source = holdings.gradients(exact_blueprint(holdings))
    torch.manual_seed(0)
    coder, plain = source.model, make_plain(source.model)
    with torch.no_grad():
        for parameter in trainable(plain):
            parameter.normal_(0, 0.2)
        plain.heads.weight /= getattr(plain, "gain", 1)
    load_weights(coder, flatten(plain.arrange(lambda p: p)).astype(np.float32))

    def loss(logits, labels):
        tasks = zip(coder.kept_codes.split(coder.sizes), logits.split(coder.sizes, 1), strict=True)
        return total_loss([Scores(codes[None], own) for codes, own in tasks], labels)

    tokens = pad_tokens(coder, holdings.corpus, range(len(reports)))
    examples = list(zip(tokens, holdings.patients.labels, strict=True))
    opacus = RecordGradients(with_opacus(plain, loss), examples, holdings.grouping)
    pieces = torch.from_numpy(opacus(everyone(holdings), bound=bound))
    pieces = pieces.split([parameter.numel() for parameter in trainable(plain)])
    sums = {p: piece.view(p.shape) for p, piece in zip(trainable(plain), pieces, strict=True)}
    expected, found = flatten(plain.arrange(sums.get)), source(everyone(holdings), bound=bound)
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def open_source(model, reports=None):
    holdings = hold(make_study(model=model), make_reports(20) if reports is None else reports)
    torch.manual_seed(0)
    return holdings.gradients(exact_blueprint(holdings)), everyone(holdings)


@pytest.mark.parametrize("kind", PLAIN)
def test_mixed_precision_is_close_to_full(kind):
    full, mixed = (
        source(patients, bound=1)
        for precision in ("float32", "bfloat16")
        for source, patients in [open_source(PLAIN[kind] | {"precision": precision})]
    )
    assert 0 < np.linalg.norm(full - mixed) < 0.2 * np.linalg.norm(full)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_running_out_of_memory_shrinks_the_batch_and_changes_nothing(monkeypatch, precision):
    source, patients = open_source(PLAIN["mtcnn"] | {"precision": precision})
    expected, prepare = source(patients, bound=1), source.model.prepare

    def cramped(corpus, records):
        if len(records) > 5:
            raise torch.OutOfMemoryError
        return prepare(corpus, records)

    monkeypatch.setattr(source.model, "prepare", cramped)
    np.testing.assert_array_equal(source(patients, bound=1), expected)
    assert source.records_at_once == 4


def test_a_record_that_the_model_cannot_read_counts_as_zero(monkeypatch):
    source, patients = open_source(MODELS["hisan"], make_reports(9).unique("patient_id"))
    expected, look_up = source(patients[1:], bound=1), source.model.lexicon.look_up
    failing = lambda corpus, record: look_up(corpus, record) if record else 1 / 0  # noqa: E731
    monkeypatch.setattr(source.model.lexicon, "look_up", failing)
    np.testing.assert_array_equal(source(patients, bound=1), expected)


@pytest.mark.parametrize("kind", ["mtcnn", "hisan"])
def test_dropout_is_drawn_afresh_and_keeps_the_bound(kind):
    source, patients = open_source(MODELS[kind] | {"dropout": 0.5})
    first, second = (source(patients[:1], bound=0.01) for _ in range(2))
    assert not np.array_equal(first, second)
    assert np.linalg.norm(first) == pytest.approx(0.01, rel=2e-4)


def test_a_long_report_is_read_to_its_end_and_has_the_same_gradient_in_parts(monkeypatch):
    def gradient(ending):
        table = add_patient(make_reports(1).clear(), ["no tumor " * 1200 + ending], site="C50")
        source, patients = open_source(
            MODELS["all"] | {"max_tokens": 20_000}, pl.concat([make_reports(5), table])
        )
        torch.nn.init.normal_(source.model.heads.weight)
        return source(patients, bound=1)

    in_parts = gradient("breast")
    assert np.abs(in_parts - gradient("lung")).max() > 1e-5
    monkeypatch.setattr("epsilo.models.transformer._TOKENS_AT_ONCE", 10**6)
    np.testing.assert_allclose(gradient("breast"), in_parts, atol=1e-5)


MEASURE = """
import json, resource, sys
from builders import *
vocabulary = {f"w{number}": number for number in range(100_000)}
tokenizer = {"pre_tokenizer": {"type": "Whitespace"}}
tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
model = {"kind": "mtcnn", "embedding": 100, "filters": 30}
study = make_study(model=model, attachments={"tokenizer": json.dumps(tokenizer)})
words = np.random.default_rng(0).integers(100_000, size=(256, 200))
reports = make_reports(256).unique("patient_id")
texts = pl.Series([" ".join(f"w{word}" for word in text) for text in words])
holdings = hold(study, reports.with_columns(text=texts))
source = holdings.gradients(exact_blueprint(holdings))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert source(everyone(holdings), bound=1).any()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / (4 * 10**7))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak memory")
def test_256_reports_with_a_large_vocabulary_take_a_few_copies_of_the_weights(pytestconfig):
    """A gradient for each report would take 256."""
    run = [sys.executable, "-c", MEASURE]
    assert json.loads(subprocess.check_output(run, cwd=pytestconfig.rootpath / "tests")) < 6
