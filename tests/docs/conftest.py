import logging
import math
import os
import shutil

import pytest

from epsilo.simulation import synthetic, workers

from .stage import PATIENTS, Reader, furnish


@pytest.fixture(scope="session")
def furnished(tmp_path_factory):
    furnish(folder := tmp_path_factory.mktemp("furnished"))
    return folder


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """The developer's own home or proxy must not reach an example, nor a witness their folder."""
    for name in list(os.environ):
        if name.startswith("EPSILO_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("EPSILO_WITNESSES", str(tmp_path / "witnesses"))


@pytest.fixture
def reader(furnished, tmp_path, monkeypatch):
    """A reader in a furnished folder, where `synth` writes few patients and a short study."""
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path, dirs_exist_ok=True))
    for setting in "handlers", "propagate", "level":  # `main` changes these
        logger = logging.getLogger("epsilo")
        monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def write_few(path, patients, write=synthetic.write_reports, **options):
        write(path, min(patients, PATIENTS), **options)

    def write_short(path, write=synthetic.write_study):
        write(path)
        path.write_text(f"{path.read_text()}\n[training]\nrounds = 1\nheld_back = 0.3\n")

    monkeypatch.setattr(synthetic, "write_reports", write_few)
    monkeypatch.setattr(synthetic, "write_study", write_short)
    monkeypatch.setattr(workers, "WORTHWHILE", math.inf)  # a busy machine starts no processes
    with Reader(monkeypatch) as reader:
        yield reader
