"""All that the two Flower apps say to each other. A key that is not listed here is an error."""

import time
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ..privacy.plan import Plan, Statistic
from ..privacy.policy import Refusal
from ..study.fields import MAX_REGISTRIES, Name
from ..study.frozen import Frozen
from ..study.schema import Study
from .flower import Array, ArrayRecord, ConfigRecord, RecordDict
from .identity import Digest, Identity, Label, Member, Signature, digest

DTYPES = ("<f4", "<u4", "<u8", "|u1")
LEAST_REACH = 0.01


class Proposal(Frozen):
    """What a registry agrees to. Every later request names it by its digest."""

    name: Name
    nonce: Digest
    created: float = Field(default_factory=time.time, allow_inf_nan=False)
    plan: Plan
    roster: tuple[Member, ...] = Field(min_length=1, max_length=MAX_REGISTRIES)
    quorum: int = Field(ge=1)
    study: Study | None
    """None for a researcher's own model, which only a simulated registry accepts."""

    @model_validator(mode="after")
    def _check_roster(self) -> Self:
        for field in ("name", "identity", "mask_key"):
            if len({getattr(member, field) for member in self.roster}) < len(self.roster):
                raise ValueError("A member is listed twice")
        if self.study and self.study.training.held_back != self.plan.held_back:
            raise ValueError("The plan holds back other patients than the study says")
        return self

    @cached_property
    def digest(self) -> str:
        return digest(self.model_dump_json().encode())

    @cached_property
    def members(self) -> dict[str, Member]:
        return {member.name: member for member in self.roster}

    def describe(self) -> dict[str, Any]:
        """Return what a log says of this."""
        paperwork = {"purpose", "irb", "agreement"}
        return {
            "study": self.name,
            "proposal": self.digest,
            "roster": {member.name: member.fingerprint for member in self.roster},
            "quorum": self.quorum,
            "plan": self.plan.model_dump(mode="json"),
        } | (self.study.model_dump(include=paperwork, exclude_none=True) if self.study else {})


class Head(Frozen):
    """The end of a registry's log, and the sum of its charges. Neither depends on a record."""

    sequence: int = Field(ge=0, lt=2**63)
    entry: Digest
    restores: int = Field(ge=0)
    """How often its ledger has been found to be an old copy."""
    mu_squared: float = Field(ge=0, allow_inf_nan=False)
    slack: float = Field(ge=0, allow_inf_nan=False)


class Answer(Frozen):
    request: Digest
    verdict: Literal["yes", "pending"] | Refusal
    share: Digest | None = None
    head: Head | None = None


class Reply(Frozen):
    answer: Answer
    signature: Signature

    @classmethod
    def of(cls, answer: Answer, identity: Identity) -> Self:
        return cls(answer=answer, signature=identity.sign("reply", answer.model_dump_json()))

    def is_from(self, member: Member) -> bool:
        return member.signed("reply", self.answer.model_dump_json(), self.signature)


class Request(Frozen):
    KIND: ClassVar[str]

    proposal: Digest
    witness: Reply | None = None
    """The registry's own latest reply, by which it can tell that its ledger has gone back."""

    @property
    def digest(self) -> str:
        """The same at every registry that is asked the same."""
        return digest(f"{self.KIND} {self.model_dump_json(exclude={'witness'})}".encode())

    def describe(self) -> dict[str, Any]:
        """Return what a log says of this."""
        return {"kind": self.KIND} | self.model_dump(include={"proposal", "statistic", "number"})


class Inquiry(Request):
    """Asks whether a registry takes part. The proposal is sent only to one that lacks it."""

    KIND = "query.inquire"

    text: Proposal | None = None


class Round(Request):
    """Asks for one release. The weights, if any, travel beside it."""

    KIND = "train.release"

    statistic: Statistic
    number: int = Field(default=0, ge=0, lt=2**31)
    roster: tuple[Label, ...] = Field(max_length=MAX_REGISTRIES)
    blueprint: str = ""
    weights: Digest | None = None
    local_step_size: float = Field(default=0, ge=0, allow_inf_nan=False)
    pull: float = Field(default=0, ge=0, le=1)
    """How far each local step goes back toward the round's weights."""
    corrected: bool = False
    """Whether the weights are followed by a vector to add to each local step's noised sum."""
    reach: float = Field(default=1, ge=LEAST_REACH, le=1 / LEAST_REACH)
    """With adaptive clipping, where to clip, in units of the plan's bound."""


class Ending(Request):
    KIND = "query.end"

    outcome: Literal["finished", "failed", "cancelled"]
    model: str | None = None
    """Its `model.json`, with the weights' file beside it. It goes only to one that lacks it."""


class Challenge(Frozen):
    """Asks a node who it is. Cards are public, so it must sign something new."""

    KIND: ClassVar[str] = "query.introduce"

    nonce: Digest


class Introduction(Frozen):
    member: Member
    proof: Signature

    @classmethod
    def of(cls, identity: Identity, challenge: Challenge) -> Self:
        return cls(member=identity.member, proof=identity.sign("introduction", challenge.nonce))

    def meets(self, challenge: Challenge) -> bool:
        proven = self.member.signed("introduction", challenge.nonce, self.proof)
        return proven and self.member.is_genuine


def pack(body: Frozen, array: Array | None = None) -> RecordDict:
    return pack_raw(body.model_dump_json().encode(), array)


def pack_raw(body: bytes, array: Array | None) -> RecordDict:
    content = RecordDict({"body": ConfigRecord({"json": body})})
    if array is not None:
        content["array"] = ArrayRecord({"flat": array})  # Flower is slow with many arrays
    return content


def unpack_raw(content: RecordDict) -> tuple[bytes, Array | None]:
    """Return a message's body and array. Anything else in it is a `ValueError`."""
    match {name: dict(record) for name, record in content.items()}:
        case {"body": {"json": bytes(body), **more}, **rest} if not more and not rest:
            return body, None
        case {"body": {"json": bytes(body), **more}, "array": {"flat": Array() as array}} if (
            not more and len(content) == 2 and len(content["array"]) == 1
        ):
            return body, array
    raise ValueError("Not a message of this protocol")


def unpack[M: Frozen](content: RecordDict, model: type[M]) -> tuple[M, NDArray | None]:
    """Return a message's validated body and its array, or raise `ValueError`."""
    body, array = unpack_raw(content)
    if array is not None and array.dtype not in DTYPES:
        raise ValueError("Not an array of this protocol")
    values = None if array is None else np.frombuffer(array.data, array.dtype)
    return model.model_validate_json(body), values


def to_array(values: NDArray) -> Array:
    return Array(dtype=values.dtype.str, shape=values.shape, stype="raw", data=values.tobytes())
