"""Records in the forms that the coders read. Each form is made once, when it is first needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..records.drafts import replacing
from ..records.inputs import EVENTS
from ..records.patients import Indices, Patients, flatten_lists
from ..records.texts import Texts
from ..records.words import Bags, Tokens, bag_words, hash_words
from ..study.schema import Study
from .glossary import Matches, read_matcher
from .subwords import cut_subwords


@dataclass(frozen=True)
class Corpus:
    study: Study
    texts: Texts
    folder: Path | None = None
    """Where to keep what is slow to make, for the next process that reads these very texts."""
    inputs: pl.DataFrame = field(default_factory=pl.DataFrame)
    _kept: dict[str, NDArray] = field(default_factory=dict)

    @classmethod
    def of(cls, study: Study, patients: Patients, folder: Path | None = None) -> Self:
        return cls(study, patients.texts, folder, patients.inputs)

    @cached_property
    def events(self) -> Tokens:
        buckets, starts = flatten_lists(self.inputs[EVENTS])
        return Tokens(buckets.astype(np.int32), starts)

    @cached_property
    def event_bags(self) -> Bags:
        return bag_words(self.events)

    def find_wordless(self, records: Indices) -> NDArray[np.bool_]:
        """Return which records give a model nothing at all to go on."""
        if not self.study.data.is_text_only:
            return np.zeros(len(records), bool)
        return self.words.starts[records] == self.words.starts[records + 1]

    @cached_property
    def words(self) -> Tokens:
        return hash_words(self.texts)

    @cached_property
    def bags(self) -> Bags:
        return bag_words(self.words)

    @cached_property
    def matches(self) -> list[Matches]:
        """For each task."""
        return read_matcher(self.study).match(self.words, self.bags)

    @cached_property
    def subwords(self) -> Tokens:
        """As the study's public tokenizer cuts them."""

        def cut() -> NDArray[np.int32]:
            return _pack(cut_subwords(self.study.attachments.tokenizer or "", self.texts))

        lengths, ids = np.split(self._keep("subwords", cut), [len(self.texts)])
        return Tokens(ids, np.cumsum(np.pad(lengths, (1, 0)), dtype=np.int64))

    def assume_subwords(self, tokens: Tokens) -> None:
        """Take `tokens` for what the tokenizer would give, before they are first needed."""
        self._kept["subwords"] = _pack(tokens)

    def keep_vectors(self, width: int) -> NDArray[np.float32]:
        """Return a place for what a frozen encoder makes of each text. It starts as zeros."""
        return self._keep("vectors", lambda: np.zeros((len(self.subwords), width), np.float32))

    def _keep(self, name: str, make: Callable[[], NDArray]) -> NDArray:
        if name not in self._kept:
            self._kept[name] = _open(self.folder / f"{name}.npy", make) if self.folder else make()
        return self._kept[name]


def _pack(tokens: Tokens) -> NDArray[np.int32]:
    """Return one array, so that it is stored whole or not at all."""
    return np.concatenate([np.diff(tokens.starts), tokens.ids], dtype=np.int32)


def _open(path: Path, make: Callable[[], NDArray]) -> NDArray:
    if not path.exists():
        with replacing(path) as draft:
            draft.touch(0o600)
            with draft.open("wb") as file:
                np.save(file, make())
    return np.asarray(np.load(path, mmap_mode="r+"))
