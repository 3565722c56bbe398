"""A grammar that expands a whole batch of texts at once, one level of rules at a time."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

HABIT = 0.35  # how often an author takes their favorite alternative without a thought
MISSPELLINGS = 8  # of each fragment


class Grammar:
    """Rules, each a list of alternatives in which `{name}` stands for a rule or a fact.

    A fact is a name that each text binds to a rule of its own. An author always takes their
    favorite alternative of a `fixed` rule. Symbols are numbered: rules, facts, literal fragments.
    """

    def __init__(self, rules: Mapping[str, Sequence[str]], *, fixed: Sequence[str]) -> None:
        bodies = [re.findall(r"{\w+}|[^{]+", text) for texts in rules.values() for text in texts]
        pieces = dict.fromkeys(piece for body in bodies for piece in body)
        self.facts = [p[1:-1] for p in pieces if p[0] == "{" and p[1:-1] not in rules]
        fragments = [piece for piece in pieces if piece[0] != "{"]
        symbols = [f"{{{name}}}" for name in [*rules, *self.facts]] + fragments
        number = {symbol: index for index, symbol in enumerate(symbols)}

        self._rules = pl.Enum(list(rules))
        self._first_fact = len(rules)
        self._first_fragment = len(rules) + len(self.facts)
        self._habit = np.array([1.0 if name in fixed else HABIT for name in rules])
        self._choices = np.array([len(texts) for texts in rules.values()])
        self._first_choice = _starts(self._choices)
        # Each symbol is also a body, numbered as itself, so that a fragment rewrites to itself.
        bodies = [[symbol] for symbol in symbols] + bodies
        self._first_choice += len(symbols)
        self._lengths = np.array([len(body) for body in bodies])
        self._offsets = _starts(self._lengths)
        self._bodies = np.array([number[piece] for body in bodies for piece in body])

        rng = np.random.default_rng(0)
        misspelled = [_misspell(text, rng) for _ in range(MISSPELLINGS) for text in fragments]
        self._fragment_count = len(fragments)
        self._spellings = pl.Series(fragments + misspelled)

    def draw_favorites(self, rng: np.random.Generator) -> NDArray[np.int64]:
        """An author's favorite alternative of each rule."""
        return rng.integers(self._choices)

    def expand(
        self,
        start: str,
        facts: pl.DataFrame,  # [text, fact], naming rules
        *,
        author: NDArray[np.int64],  # [text]
        favorites: NDArray[np.int64],  # [author, rule]
        typo_rate: NDArray[np.float64],  # [author], for each fragment
        rng: np.random.Generator,
    ) -> pl.Series:
        """One text for each row of `facts`, grown from the rule that its `start` column names."""
        numbered = facts.select(pl.all().cast(self._rules).to_physical().cast(pl.Int64))
        bound = numbered.select(self.facts).to_numpy()
        symbols = numbered[start].to_numpy(writable=True)
        texts = np.arange(len(facts))  # the text that each symbol belongs to

        while (pending := np.flatnonzero(symbols < self._first_fragment)).size:
            rules, owners = symbols[pending], texts[pending]
            is_fact = rules >= self._first_fact
            rules[is_fact] = bound[owners[is_fact], rules[is_fact] - self._first_fact]
            symbols[pending] = self._first_choice[rules] + np.where(
                rng.random(len(rules)) < self._habit[rules],
                favorites[author[owners], rules],
                (rng.random(len(rules)) * self._choices[rules]).astype(np.int64),
            )
            lengths = self._lengths[symbols]
            shifts = np.repeat(self._offsets[symbols] - _starts(lengths), lengths)
            symbols = self._bodies[shifts + np.arange(len(shifts))]
            texts = np.repeat(texts, lengths)

        spellings = symbols - self._first_fragment
        slips = np.flatnonzero(rng.random(len(texts)) < typo_rate[author[texts]])
        spellings[slips] += self._fragment_count * rng.integers(1, MISSPELLINGS + 1, len(slips))
        return (
            pl.DataFrame({"text": texts, "fragment": self._spellings.gather(spellings)})
            .set_sorted("text")
            .group_by("text", maintain_order=True)
            .agg(pl.col("fragment").str.join())["fragment"]
        )


def _starts(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumsum(lengths) - lengths


def _misspell(text: str, rng: np.random.Generator) -> str:
    """Drop, double or transpose one letter inside a word."""
    places = [match.start() for match in re.finditer(r"(?<=[a-z]{2})(?=[a-z]{2})", text)]
    if not places:
        return text
    at = places[rng.integers(len(places))]
    first, second = text[at : at + 2]
    slip = (second, first + first + second, second + first)[rng.integers(3)]
    return text[:at] + slip + text[at + 2 :]
