"""A study from a browser reads no file of the host's."""

import io
import json

import pytest

from epsilo.console.uploads import read_upload
from epsilo.protocol.identity import Identity
from epsilo.server.members import admit
from epsilo.server.studies import close, study_folder
from epsilo.server.submission import submit
from epsilo.study.errors import EpsiloError

from builders import make_model, make_study
from consoles import STUDY
from federations import Consortium

SITES = b"code,label\nC50,breast\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "sites.csv").write_text("code,label\nC50,a secret\n")
    return Consortium(tmp_path, names="").hub


def upload(hub, key, value, files=(), study=STUDY):
    text = f"{study}{key} = {json.dumps(value)}"
    return read_upload(hub, io.BytesIO(text.encode()), {n: io.BytesIO(SITES) for n in files})


def test_descriptions_come_from_the_upload_whatever_their_path(hub, tmp_path):
    key = "tasks.site.descriptions"
    for folder in tmp_path / "private", "../../../private", "private", "C:\\lists":
        with pytest.raises(EpsiloError, match="did not come with the study"):
            upload(hub, key, f"{folder}/sites.csv")
        study = upload(hub, key, f"{folder}/sites.csv", ["sites.csv"])
        assert study.attachments.descriptions == {"site": {"C50": ("breast",)}}
        assert "private" not in study.model_dump_json()
    assert not list((hub.folder / "studies").iterdir())


def test_a_files_own_name_leads_nowhere(hub, tmp_path):
    with pytest.raises(EpsiloError, match="did not come"):
        upload(hub, "tasks.site.descriptions", "../../../planted.csv", ["../../../planted.csv"])
    with pytest.raises(EpsiloError, match="name ends in"):
        upload(hub, "tasks.site.descriptions", "..", [".."])
    assert not list(tmp_path.rglob("*planted*"))


@pytest.mark.parametrize("key", ["tokenizer", "embeddings", "encoder"])
def test_no_public_model_is_fetched(hub, tmp_path, key):
    kind = "transformer" if key == "encoder" else "mtcnn"
    study = STUDY.replace("model.words = 150", f'model.kind = "{kind}"')
    with pytest.raises(EpsiloError, match=f"model.{key}: The console reads no folder"):
        upload(hub, f"model.{key}", str(tmp_path / "private"), study=study)


def test_a_study_starts_only_from_one_that_finished_here(hub, tmp_path):
    (model := make_model()).save(tmp_path / "elsewhere")
    admit(hub, Identity("a").member)
    earlier = submit(hub, make_study(name="earlier"))
    for start in str(tmp_path / "elsewhere"), "elsewhere", "earlier":
        with pytest.raises(EpsiloError, match="give a finished study's name"):
            upload(hub, "model.start", start)
    model.save(folder := study_folder(hub, earlier.digest) / "model")
    close(hub, earlier.digest, "finished")
    assert upload(hub, "model.start", "earlier").model.start == str(folder)


def test_a_mistake_is_placed_without_the_hosts_paths(hub):
    with pytest.raises(EpsiloError, match=r"^study.toml: training.round: .* 'rounds'"):
        upload(hub, "training.round", 3)
    with pytest.raises(EpsiloError, match=r"^study.toml: "):
        read_upload(hub, io.BytesIO(bytes(range(256))), {})


def test_a_file_of_codes_comes_from_the_upload_too(hub, tmp_path):
    study = STUDY.replace('codes = "icd-o-3-site"', 'kind = "labels"')
    named = str(tmp_path / "private" / "sites.csv")
    with pytest.raises(EpsiloError, match="did not come with the study"):
        upload(hub, "tasks.site.codes", named, study=study)
    assert upload(hub, "tasks.site.codes", named, ["sites.csv"], study).tallies == [1]
