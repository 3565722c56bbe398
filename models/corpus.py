"""Texts in the forms that the coders read. Each form is made once, when it is first needed."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import polars as pl
from tokenizers import Tokenizer

from ..records.words import Bags, Tokens, bag_words, hash_words, split_texts
from ..study.schema import Study
from .glossary import Matches, read_glossaries


@dataclass(frozen=True)
class Corpus:
    study: Study
    texts: pl.Series

    @cached_property
    def words(self) -> Tokens:
        return hash_words(self.texts)

    @cached_property
    def bags(self) -> Bags:
        return bag_words(self.words)

    @cached_property
    def matches(self) -> list[Matches]:
        """For each task."""
        return [glossary.match(self.words, self.bags) for glossary in read_glossaries(self.study)]

    @cached_property
    def subwords(self) -> Tokens:
        """As the study's public tokenizer cuts them."""
        tokenizer = load_tokenizer(self.study.attachments.tokenizer)
        ids = [
            np.asarray(encoding.ids, dtype=np.int32)
            for piece in split_texts(self.texts)
            for encoding in tokenizer.encode_batch(
                piece.to_list(), add_special_tokens=False, padding=None, truncation=None
            )
        ]
        return Tokens.join(ids, [np.array([len(text) for text in ids], dtype=np.int64)])


@lru_cache(maxsize=2)
def load_tokenizer(definition: str) -> Any:
    return Tokenizer.from_str(definition).compile()
