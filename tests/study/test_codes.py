import csv
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epsilo.study.codes import BUILT_IN, UnreadableCode, list_labels, recoder

SITE, SUBSITE, HISTOLOGY, BEHAVIOR = (
    BUILT_IN[f"icd-o-3-{name}"] for name in ("site", "subsite", "histology", "behavior")
)
LATERALITY = BUILT_IN["naaccr-laterality"]
SPREADSHEET_DATES = ["Mar-00", "3/1/8500", "8500-03-01", "01.03.8500", "2410666", "45123"]


@pytest.mark.parametrize("typed", ["C50.9", "c509", "509", " C50,9 ", "50.9", "C 50.9"])
def test_a_topography_gives_its_site_and_subsite(typed):
    assert (SITE.read(typed), SUBSITE.read(typed)) == ("C50", "C50.9")


def test_a_bare_site_leaves_the_subsite_missing():
    assert (SITE.read("C50"), SUBSITE.read("C50")) == ("C50", None)


@pytest.mark.parametrize("typed", ["8500/3", "M-8500/3", "85003", "m8500 / 3", "85003.0"])
def test_a_morphology_gives_its_histology_and_behavior(typed):
    assert (HISTOLOGY.read(typed), BEHAVIOR.read(typed)) == ("8500", "3")


@pytest.mark.parametrize("typed", ["8500", "8500.0", "8500,0", "\uff18\uff15\uff10\uff10"])
def test_a_bare_histology_leaves_the_behavior_missing(typed):
    assert (HISTOLOGY.read(typed), BEHAVIOR.read(typed)) == ("8500", None)


@pytest.mark.parametrize("typed", ["3", "/3", "3.0"])
def test_a_behavior_may_stand_alone(typed):
    assert BEHAVIOR.read(typed) == "3"


@pytest.mark.parametrize(
    ("code", "spellings"),
    [
        ("0", ["0", "Not paired"]),
        ("1", ["1", "1.0", "R", "Right", "rt"]),
        ("2", ["2", "L", "LEFT"]),
        ("3", ["3", "one side  unspecified"]),
        ("4", ["4", "bilateral"]),
        ("5", ["5", "midline"]),
        ("9", ["9", "unknown"]),
    ],
)
def test_laterality_follows_naaccr(code, spellings):
    assert {LATERALITY.read(typed) for typed in spellings} == {code}


@pytest.mark.parametrize(
    ("name", "typed", "reason"),
    [
        ("icd-o-3-site", "C50.911", "write it like C50.9"),
        ("icd-o-3-subsite", "C50.911", "write it like C50.9"),
        ("icd-o-3-site", "19", "write it like C50.9"),
        ("icd-o-3-site", "C50.7", "not a subsite"),
        ("icd-o-3-site", "C43", "not in the task's list"),
        ("icd-o-3-histology", "8500.3", "write it like 8500"),
        ("icd-o-3-histology", "8500/4", "behavior"),
        ("icd-o-3-histology", "7999", "not an ICD-O-3 morphology"),
        ("icd-o-3-behavior", "8500.3", "write it like 3"),
        ("icd-o-3-behavior", "4", "not in the task's list"),
        ("naaccr-laterality", "6", "write 0-5 or 9"),
    ],
)
def test_what_would_need_a_guess_is_refused_with_a_reason(name, typed, reason):
    with pytest.raises(UnreadableCode, match=reason):
        BUILT_IN[name].read(typed)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_date_made_by_a_spreadsheet_is_no_code(name):
    for typed in SPREADSHEET_DATES:
        with pytest.raises(UnreadableCode):
            BUILT_IN[name].read(typed)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_code_reads_as_itself_and_a_blank_as_missing(name):
    codes = BUILT_IN[name]
    assert tuple(map(codes.read, codes.codes)) == codes.codes
    assert codes.read(" \t\xa0") is None


def test_every_subsite_lies_within_a_site():
    assert {BUILT_IN[SUBSITE.within].read(code) for code in SUBSITE.codes} == set(SITE.codes)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("CcMm0358 9./,-\u0663", max_size=8))
def test_anything_typed_is_a_listed_code_or_missing_or_refused(typed):
    for codes in BUILT_IN.values():
        try:
            code = codes.read(typed)
        except UnreadableCode:
            continue
        assert code is None or code in codes.codes


def test_a_studys_labels_match_whatever_their_case_spacing_and_accent_form():
    codes = list_labels(["In situ", "1", "bénin"])
    typed = [" IN  SITU", "1.0", "be\u0301nin"]
    assert [codes.read(label) for label in typed] == ["In situ", "1", "bénin"]
    with pytest.raises(UnreadableCode):
        codes.read("in sit")


@pytest.mark.skipif(not os.environ.get("EPSILO_DATA"), reason="EPSILO_DATA is not set")
def test_the_built_in_lists_cover_the_published_code_books():
    def published(name):
        path = Path(os.environ["EPSILO_DATA"], "icd-o-3", f"{name}.csv")
        with path.open(encoding="utf-8", newline="") as file:
            return [row["code"] for row in csv.DictReader(file)]

    assert {SUBSITE.read(code) for code in published("sites")} == set(SUBSITE.codes)
    assert all(HISTOLOGY.read(code) and BEHAVIOR.read(code) for code in published("morphology"))


@given(
    st.sampled_from(SUBSITE.codes),
    st.sampled_from(["C", "c", " C ", ""]),
    st.sampled_from([".", ",", ""]),
)
def test_every_spelling_of_every_subsite_is_read(code, letter, point):
    typed = f"{letter}{code[1:3]}{point}{code[4]}"
    assert (SITE.read(typed), SUBSITE.read(typed)) == (code[:3], code)


@given(
    st.sampled_from(HISTOLOGY.codes),
    st.sampled_from(BEHAVIOR.codes),
    st.sampled_from(["{}/{}", "M-{}/{}", "m{}{}", "{}{}", "{}{}.0", " {} / {} "]),
)
def test_every_spelling_of_every_morphology_is_read_and_recoded(histology, behavior, shape):
    typed = shape.format(histology, behavior)
    assert (HISTOLOGY.read(typed), BEHAVIOR.read(typed)) == (histology, behavior)
    assert recoder({f"{histology}/{behavior}": "8000/3"})(typed) == "8000/3"
    assert recoder({histology: "8000"})(typed) == f"8000/{behavior}"


def test_a_code_is_recoded_once_and_others_are_left_alone():
    recode = recoder({"8240/1": "8240/3", "8240/3": "8249/3", "C14.1": "C13.9", "Lt.": "2"})
    typed = ["82401", "8240", "c141", "LT.", "8500/3", ""]
    assert [*map(recode, typed)] == ["8240/3", "8240", "C13.9", "2", "8500/3", ""]
