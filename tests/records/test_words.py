import re
import unicodedata
import zlib
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsilo.records.words import BUCKETS, bag_words, hash_words

FRAGMENTS = ["Diagnosis", "diagnostic", "prostate", "PROSTATIC", "é", "e\u0301", "\ufb01", "乳腺"]
TEXTS = st.lists(st.sampled_from([*FRAGMENTS, "8500", *"   \n_/°\0"]), max_size=25).map("".join)


def bucket(word):
    stem = word[:7].encode()
    mixed = int.from_bytes(stem, "little") if stem.isascii() else zlib.crc32(stem)
    mixed = mixed * 0x9E3779B97F4A7C15 % 2**64
    return (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64 >> 46


def plain_words(text):
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())
    return [bucket(word) for word in words]


def plain_prominence(words):
    prominence, anchor = {}, 0
    for place, word in enumerate(words):
        if word == bucket("diagnosis"):
            anchor = place
        prominence[word] = max(prominence.get(word, 0), 1 / (1 + (place - anchor) / 35))
    return prominence


def entries(matrix, row):
    span = slice(matrix.indptr[row], matrix.indptr[row + 1])
    return dict(zip(matrix.indices[span].tolist(), matrix.data[span].tolist(), strict=True))


def assert_like_plain_python(texts):
    tokens = hash_words(pl.Series(texts, dtype=pl.String))
    bags = bag_words(tokens)
    prominence = bags.prominence[np.arange(len(texts))]
    assert (prominence != bags.prominence[:]).nnz == 0
    assert bags.mentions.shape == prominence.shape == (len(texts), BUCKETS)
    for row, text in enumerate(texts):
        words = plain_words(text)
        assert tokens[row].tolist() == words
        assert entries(bags.mentions, row) == Counter(words)
        assert entries(prominence, row) == pytest.approx(plain_prominence(words))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(TEXTS, max_size=6))
def test_each_bag_is_what_plain_python_makes_of_that_text_alone(texts):
    assert_like_plain_python(texts)


@pytest.mark.parametrize("texts", [[], [""], ["...", ""], ["a diagnosis", "", "b c"]])
def test_texts_without_words_have_empty_bags(texts):
    assert_like_plain_python(texts)


def test_bags_do_not_depend_on_where_a_long_file_is_cut():
    assert_like_plain_python([f"case {n} diagnosis {n % 7}" if n % 5 else "" for n in range(4200)])


def test_words_meet_whatever_their_case_and_ending():
    assert len(set(hash_words(pl.Series(["prostate PROSTATIC Prostatectomy"])).ids)) == 1


def test_similar_words_share_buckets_no_more_than_by_chance():
    count = len(set(hash_words(pl.Series([f"cd{n}" for n in range(50_000)])).ids))
    assert count == pytest.approx(BUCKETS * (1 - (1 - 1 / BUCKETS) ** 50_000), rel=0.01)


def test_a_count_too_large_to_hold_stays_large():
    assert bag_words(hash_words(pl.Series(["a " * 2**16]))).mentions.data.tolist() == [2**16 - 1]
