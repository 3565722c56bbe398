import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epsilo.records.masking import normalise_texts
from epsilo.records.texts import Spool, SpooledTexts
from epsilo.records.words import hash_words

MASKED = [
    *("3/18/2011", "12/15/11", "18.03.2011", "03-18-11", "2011-03-18", "18-Mar-11"),
    *("March 18, 2011", "18th March 2011", "Sept. 2011", "\uff13/18/2011"),
    *("(518) 555-0199", "518-555-0199", "+1 518.555.0199", "+44 20 7946 0958"),
    *("S08-5144", "SP-21-004512", "phs2008-27984", "s09-118", "06-123456"),
]
CLINICAL = [
    *("t2", "n1", "g3", "her-2", "8500/3", "M-8500/3", "C50.9", "pT2N1M0", "Ki-67", "CK5/6"),
    *("2/14 nodes", "0.5-1.2 cm", "1.5 x 2.0 x 10.5", "Gleason 3+4=7", "CD20-100%", "10-20%"),
    *("CD31-88342", "t(9;22)(q34;q11.2)", "may be 2 cm", "blocks A1-A12", "Côlon", "乳腺"),
]


def normalised(text):
    return normalise_texts(pl.Series([text]))[0]


@pytest.mark.parametrize("typed", MASKED)
def test_dates_phones_and_accessions_are_masked(typed):
    assert normalised(f"See {typed}, é.") == "See [masked], é."


@pytest.mark.parametrize("typed", CLINICAL)
def test_clinical_tokens_are_kept(typed):
    assert normalised(f"See {typed}.") == f"See {typed}."


def test_words_are_hashed_after_masking_and_the_texts_are_left_alone():
    texts = pl.Series(["carci\xadnoma 3/18/2011 S08-5144", "carcinoma 1 May 2020 SP21-99999"])
    words = hash_words(texts)
    assert words[0].tolist() == words[1].tolist()
    assert texts[0] == "carci\xadnoma 3/18/2011 S08-5144"


@given(st.lists(st.lists(st.text(), max_size=5), min_size=1, max_size=4), st.randoms())
def test_spooled_texts_come_back_in_any_order(pieces, random):
    spool, texts = Spool(), [text for piece in pieces for text in piece]
    spans = np.concatenate([spool.append(pl.Series(piece, dtype=pl.String)) for piece in pieces])
    order = np.array([random.randrange(len(texts)) for _ in texts], dtype=np.int64)
    gathered = SpooledTexts(spool, spans).gather(order)
    assert gathered.to_list() == [texts[i] for i in order]
    assert pickle.loads(pickle.dumps(gathered)).to_list() == gathered.to_list()


def test_a_spool_on_disk_gives_the_same_words_and_shows_no_file(tmp_path):
    texts, spool = pl.Series([f"{'x' * 4000} {n}" for n in range(5000)]), Spool(tmp_path)
    spooled = SpooledTexts(spool, spool.append(texts))
    assert np.array_equal(hash_words(spooled).ids, hash_words(texts).ids)
    assert not any(tmp_path.iterdir())
