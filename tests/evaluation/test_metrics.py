import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

from epsilo.evaluation.metrics import compare
from epsilo.records.patients import MISSING


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(MISSING, 4)), min_size=1))
def test_figures_are_scikit_learns_on_the_labelled_records(pairs):
    predicted, labels = np.array(pairs).T
    found, known = compare(predicted, labels), labels != MISSING
    if not known.any():
        assert found == {"records": 0, "accuracy": None, "macro_f1": None, "micro_f1": None}
        return
    truth = labels[known], predicted[known]
    assert found["accuracy"] == pytest.approx(accuracy_score(*truth))
    assert found["micro_f1"] == pytest.approx(f1_score(*truth, average="micro"))
    macro = f1_score(*truth, labels=np.unique(labels[known]), average="macro")
    assert found["macro_f1"] == pytest.approx(macro)
