"""Whatever arrives, a decoder returns a valid message or raises its one error."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsilo.privacy.calibration import plan_study
from epsilo.protocol import frames
from epsilo.protocol.certificates import Application
from epsilo.protocol.flower import Array, Message, new_context
from epsilo.protocol.frames import Malformed, read_message, write_message
from epsilo.protocol.identity import Identity, Member
from epsilo.protocol.messages import (
    DTYPES,
    Answer,
    Ending,
    Inquiry,
    Proposal,
    Reply,
    Round,
    pack_raw,
    to_array,
    unpack,
    unpack_raw,
)

from builders import make_study

ZERO, IDENTITY = "0" * 64, Identity("a", b"secret")
STUDY = make_study(attachments={})
PROPOSAL = Proposal(
    name="trial",
    nonce=ZERO,
    plan=plan_study(STUDY),
    roster=(IDENTITY.member,),
    quorum=1,
    study=STUDY,
)
REPLY = Reply.of(Answer(request=ZERO, verdict="yes"), IDENTITY)
SAMPLES = [
    Inquiry(proposal=PROPOSAL.digest, text=PROPOSAL),
    Round(proposal=ZERO, statistic="labels", roster=("a",), witness=REPLY),
    Ending(proposal=ZERO, outcome="failed"),
    Application(member=IDENTITY.member, request="", proof="0" * 128),
    IDENTITY.member,
    REPLY,
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


def places(value):
    keys = (
        list(value)
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else []
    )
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
@given(st.data())
def test_a_message_with_any_one_value_changed_is_valid_or_refused(sample, data):
    body = json.loads(sample.model_dump_json())
    options = places(body)
    holder, key = options[data.draw(st.integers(0, len(options) - 1))]
    holder[key] = data.draw(JSON)
    with suppress(ValueError):
        decoded = unpack(pack_raw(json.dumps(body).encode(), None), type(sample))[0]
        assert type(sample).model_validate_json(decoded.model_dump_json()) == decoded


@given(
    st.binary(max_size=50) | st.just(b"[" * 100_000), st.sampled_from([type(s) for s in SAMPLES])
)
def test_bytes_that_are_no_message_are_refused(body, model):
    with pytest.raises(ValueError, match="validation error"):
        unpack(pack_raw(body, None), model)


def test_an_array_that_is_cut_short_is_refused():
    content = pack_raw(REPLY.model_dump_json().encode(), Array("<u4", (2,), "raw", bytes(7)))
    with pytest.raises(ValueError, match="multiple"):
        unpack(content, Reply)


def test_a_proposal_has_one_digest_wherever_it_is_read():
    assert Proposal.model_validate_json(PROPOSAL.model_dump_json()).digest == PROPOSAL.digest


def test_a_signature_covers_all_of_its_answer():
    assert REPLY.is_from(IDENTITY.member)
    assert not Reply(
        answer=Answer(request=ZERO, verdict="pending"), signature=REPLY.signature
    ).is_from(IDENTITY.member)
    assert not Member(**dict(IDENTITY.member) | {"name": "b"}).is_genuine


@given(st.binary(max_size=700), st.sampled_from(DTYPES), st.integers(0, 200))
def test_a_message_of_any_size_survives_its_frames(body, dtype, size):
    new_context()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "CHUNK", 256)
        message = Message(
            pack_raw(body, to_array(np.arange(size).astype(dtype))), 2, "train.release"
        )
        sent = iter(list(write_message(message)))
        kind, content = read_message(sent, max_body=700, max_array=1600)
    assert (kind, unpack_raw(content)) == ("train.release", unpack_raw(message.content))
    assert next(sent, None) is None


HEADERS = st.fixed_dictionaries(
    {"kind": st.just("query.end")},
    optional={
        "body": st.integers(-1, 9),
        "array": st.integers(),
        "dtype": st.sampled_from([*DTYPES, "O"]),
        "error": JSON,
    },
).map(lambda header: json.dumps(header).encode())


@given(HEADERS | st.binary(max_size=30), st.lists(st.binary(max_size=9), max_size=3))
def test_any_frames_give_a_message_within_the_limits_or_a_refusal(header, rest):
    with suppress(Malformed, EOFError):
        content = read_message(iter([header, *rest]), max_body=5, max_array=8)[1]
        assert hasattr(content, "reason") or len(unpack_raw(content)[0]) <= 5


def test_a_size_is_checked_before_anything_more_is_read():
    sent = iter([b'{"kind": "train.release", "dtype": "<u4", "array": 1000000000000}', b"next"])
    with pytest.raises(Malformed, match="over its limit"):
        read_message(sent, max_body=10, max_array=10)
    assert next(sent) == b"next"
