import pytest

from epsilo.server.home import CoordinatorHome
from epsilo.study.errors import EpsiloError


@pytest.fixture
def home(tmp_path):
    home = CoordinatorHome.establish(tmp_path / "hub", "localhost:8443")
    for name in "abc":
        home.log.append("invited", registry=name)
    return home


def test_an_untouched_log_verifies(home):
    assert [entry.details.get("registry") for entry in home.log.verify()] == [None, "a", "b", "c"]


@pytest.mark.parametrize(
    "change",
    [
        """UPDATE log SET entry = replace(entry, '"c"', '"z"')""",
        "DELETE FROM log WHERE sequence = 1",
        "DELETE FROM log WHERE sequence = 3",
        "UPDATE log SET sequence = 9 WHERE sequence = 2",
        "UPDATE log SET signature = 'zz' WHERE sequence = 2",
    ],
)
def test_a_changed_log_is_noticed(home, change):
    home.database.run(change)
    with pytest.raises(EpsiloError, match="was altered"):
        home.log.verify()
