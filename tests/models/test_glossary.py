import polars as pl
import pytest

from epsilo.models.glossary import NO_CODE, Glossary, Matcher
from epsilo.records.words import bag_words, hash_words

WORDINGS = [
    (0, "Squamous cell carcinoma, NOS"),
    (1, "Renal cell carcinoma (C64.9)"),
    (1, "Hypernephroma [obs]"),
    (3, "Small cell carcinoma"),
]


def match(*texts, wordings=WORDINGS):
    words = hash_words(pl.Series(texts, dtype=pl.String))
    return Matcher(Glossary(2, [(1, "renal cell")]), Glossary(4, wordings)).match(
        words, bag_words(words)
    )[1]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("carcinoma, squamous cell type", 0),
        ("HYPERNEPHROMA", 1),
        ("Renal hilum: seen on both slides is small cell carcinoma", 3),
        ("renal cell carcinoma", 1),
        ("NOS obs C64.9", NO_CODE),
        ("", NO_CODE),
    ],
)
def test_the_best_match_is_the_code_whose_wording_is_there(text, code):
    assert match(text).codes[0, 0] == code


def test_no_phrase_runs_from_one_text_into_the_next():
    together, alone = match("it is renal", "cell carcinoma"), match("cell carcinoma")
    assert (together.evidence[1] == alone.evidence[0]).all()


def test_a_task_with_no_wording_has_no_matches():
    assert match("carcinoma", wordings=[]).codes.shape == (1, 0)
