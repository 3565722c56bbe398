import io
import logging
import shlex

import pytest

from epsilo.cli.main import main


@pytest.fixture
def epsilo(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Returns what it prints, with its errors if it fails."""
    monkeypatch.chdir(tmp_path)
    for setting in "handlers", "propagate", "level":  # `main` changes these
        logger = logging.getLogger("epsilo")
        monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def run(command, *, status=0, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(command))
        out, errors = capsys.readouterr()
        assert status in (None, ending.value.code), out + errors
        return out + errors if ending.value.code else out

    return run
