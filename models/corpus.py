"""Texts in the forms that the coders read. Each form is made once, when it is first needed."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from ..records.words import Bags, Tokens, bag_words, hash_words
from ..study.schema import Study
from .glossary import Matches, read_glossaries
from .subwords import cut_subwords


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
        return cut_subwords(self.study.attachments.tokenizer or "", self.texts)
