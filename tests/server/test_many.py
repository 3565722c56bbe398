import pytest

from epsilo.server.studies import wait
from epsilo.server.submission import submit

from builders import make_study
from federations import live


@pytest.mark.long
def test_twenty_registries_complete_a_study_over_the_link(tmp_path):
    with live(tmp_path, [f"r{number}" for number in range(20)], patients=5) as consortium:
        submit(consortium.hub, make_study())
        assert wait(consortium.hub, "trial", timeout=300).exists()
        assert consortium.spent() == pytest.approx([3] * 20, abs=1e-4)
