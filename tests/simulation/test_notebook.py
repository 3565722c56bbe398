from pathlib import Path

import pytest

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))


@pytest.mark.long
def test_the_notebook_runs_and_shows_its_plots_and_tables(tmp_path, monkeypatch):
    for variable in "TMPDIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(variable, str(tmp_path))
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "laboratory.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [own for cell in notebook.cells for own in cell.get("outputs", ())]
    shown = [kind for own in outputs for kind in own.get("data", ())]
    assert (shown.count("image/png"), shown.count("text/html")) == (2, 3)
    assert Path(outputs[-1].text.strip()).is_file()
