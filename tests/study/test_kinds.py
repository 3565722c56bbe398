import re

import pytest

from epsilo.study.errors import EpsiloError
from epsilo.study.loading import load_study
from epsilo.study.schema import Study

from builders import EXAMPLES, load_example, write_example

DEATH = {"kind": "survival", "time": "days", "event": "died", "intervals": [0, 1]}
CODES = {"kind": "labels", "codes": ["a", "b"]}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.toml")))
def test_each_example_loads_and_survives_the_journey_to_a_registry(name):
    study = load_example(name)
    assert Study.model_validate_json(study.model_dump_json()).model_dump() == study.model_dump()


@pytest.mark.parametrize(
    ("name", "tables", "message"),
    [
        (
            "table",
            {"data": {"numeric": {"age": [9, 1]}}},
            "data.numeric.age: Each value must be above",
        ),
        ("table", {"data": {"numeric": {"age": [9]}}}, "data.numeric.age: Give the least and"),
        ("table", {"data": {"numeric": {"Stage": [0, 1]}}}, "'stage' is given twice"),
        ("table", {"data": {"numeric": {"recurred": [0, 1]}}}, "both an input and an outcome"),
        ("table", {"model": {"kind": "mtcnn"}}, "model.kind: 'mtcnn' gives a report one code"),
        ("table", {"model": {"kind": "lstm"}}, "reads text or events"),
        ("table", {"tasks": {"death": DEATH}}, "cannot have class and survival tasks"),
        ("table", {"abstention": {"method": "classifier"}}, "Only a report coder"),
        (
            "survival",
            {"tasks": {"death": DEATH | {"intervals": [1, 2]}}},
            "death.intervals: Give 0",
        ),
        (
            "survival",
            {"tasks": {"death": {"kind": "survival"}}},
            "death.time: This key is required",
        ),
        ("survival", {"tasks": {"death": DEATH | {"codes": [0, 1]}}}, "death.codes: This is for a"),
        (
            "hierarchy",
            {"tasks": {"codes": CODES | {"parents": {"a": "b", "b": "a"}}}},
            "own ancestor",
        ),
        ("hierarchy", {"tasks": {"codes": CODES | {"parents": {"a": "c"}}}}, "'c' is not among"),
        ("hierarchy", {"tasks": {"codes": CODES | {"within": 9}}}, "Say where inputs end"),
        ("hierarchy", {"tasks": {"codes": CODES | {"codes": "no.csv"}}}, "tasks.codes.codes: "),
        ("counts", {"tasks": {"x": {"kind": "incidence", "by": ["sx"]}}}, "Did you mean 'sex'?"),
        ("counts", {"training": {"rounds": 3}}, "Counts train nothing"),
        ("reports", {"data": {"cases": {}}}, "give it as model.start"),
        ("reports", {"model": {"l1": 0.1}}, "model.l1: A report coder has no"),
    ],
)
def test_parts_that_do_not_fit_are_refused_with_the_remedy(name, tables, message):
    with pytest.raises(EpsiloError, match=re.escape(message)):
        load_example(name, **tables)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a,\nb,c", "row 3: 'c' has no row"), ("a,\nb,\nc,a\nC,b", "row 5: 'C' has two parents")],
)
def test_a_faulty_hierarchy_is_refused_by_row(tmp_path, rows, message):
    path = write_example(tmp_path, "hierarchy")
    (tmp_path / "data/codes.csv").write_text(f"code,parent\n{rows}\n")
    with pytest.raises(EpsiloError, match=message):
        load_study(path)
