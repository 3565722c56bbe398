import io
import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from builders import make_model, make_study, train_model
from exports import hl7_message
from federations import Consortium


@pytest.fixture
def reports(epsilo):
    epsilo("synth --patients 150 --out reports.csv --study study.toml")
    with Path("study.toml").open("a") as study:
        study.write("\n[training]\nrounds = 3\n")


LIGHT = """
--help
account --sampling-rate 1 --noise-multiplier 4 --steps 1
synth --out a.csv --patients 1
check study.toml reports.csv
coordinator status --home hub
coordinator log --home hub
"""
STATUS = "studies", "budget", "imports", "policy", "trust", "models", "log", "verdicts"


def test_light_commands_do_not_load_torch(tmp_path, reports):
    Consortium(tmp_path, "a").train(make_study())
    lines = [*LIGHT.strip().splitlines(), *(f"registry {own} --home a" for own in STATUS)]
    script = f"""
import sys
from epsilo.cli.main import app
for line in {lines}:
    app(line.split(), standalone_mode=False)
    assert "torch" not in sys.modules, line
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_help_is_plain_text(epsilo):
    assert "STUDY       [required]" in epsilo("check --help")


def test_account_prints_epsilon(epsilo):
    command = "account --sampling-rate 0.05 --noise-multiplier 4.374 --steps 400 --delta 1e-6"
    assert json.loads(epsilo(f"{command} --json"))["epsilon"] == pytest.approx(1, abs=0.002)


@pytest.mark.usefixtures("reports")
def test_check_simulate_adapt_and_predict(epsilo):
    checked = json.loads(epsilo("check study.toml reports.csv --json"))
    assert (checked["patients"], checked["rejected"]) == (150, [])
    assert 0 < sum(checked["labels"]["site"].values()) <= checked["records"]

    epsilo("simulate study.toml --train reports.csv --epsilon '3, inf' --no-baselines")
    columns = "epsilon,noise,repeat,task,epsilon_spent,seconds,accuracy,macro_f1,micro_f1,coverage,"
    assert Path("sweep/results.csv").read_text().startswith(columns)
    assert not Path("sweep/baselines.csv").exists()

    epsilo("adapt sweep/models/epsilon-3-shared-1 reports.csv --out ours")
    assert "must stay at the registry" in Path("ours/card.md").read_text(encoding="utf-8")
    epsilo("predict ours reports.csv --out coded.csv")
    assert len(pl.read_csv("coded.csv")) == checked["records"]
    assert "coded.csv" in epsilo("predict ours reports.csv --out coded.csv", status=2)


@pytest.mark.usefixtures("reports")
@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("check absent.toml reports.csv", "absent.toml"),
        ("check study.toml absent.csv", "absent.csv"),
        ("check study.toml study-codes.csv", "patient_id"),
        ("account --sampling-rate 2 --noise-multiplier 1 --steps 1", "sampling_rate"),
        ("simulate study.toml --train reports.csv --epsilon one", "--epsilon"),
        ("simulate study.toml --train reports.csv --epsilon 0", "epsilon"),
        ("simulate study.toml --train reports.csv --epsilon nan", "epsilon"),
        ("simulate study.toml --train reports.csv --noise loud", "shared"),
        ("simulate study.toml --train reports.csv --registry-column regstry", "registry"),
        ("simulate study.toml --train reports.csv --registry-column patient_id", "the patients"),
        ("simulate study.toml --train reports.csv --registries 0", "registries"),
        ("simulate study.toml --train reports.csv --device tpu", "cpu"),
        ("simulate study.toml --train reports.csv --out reports.csv", "reports.csv"),
        ("predict . reports.csv --out coded.csv", "model.json"),
        ("registry budget --home nowhere", "epsilo registry join"),
        ("registry join study.toml --home utah --max-epsilon 3", "study.toml"),
        ("coordinator status --home nowhere", "epsilo coordinator init"),
        ("coordinator init --home hub --address nowhere", "address"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(epsilo, command, named):
    before = set(Path().iterdir())
    message = epsilo(command, status=2)
    assert named in message
    assert len(message.splitlines()) == 1
    assert set(Path().iterdir()) == before


@pytest.mark.usefixtures("reports")
def test_every_command_reads_messages_through_a_mapping(epsilo):
    reports = pl.read_csv("reports.csv", infer_schema=False)
    texts = reports["text"].str.replace_all("\n", r"\.br\ ")
    Path("in").mkdir()
    Path("in/all.hl7").write_text("".join(map(hl7_message, reports["record"], texts, strict=True)))
    reports.drop("text").rename({"record": "Path no", "patient_id": "Case"}).write_csv("links.csv")
    Path("ours.toml").write_text('[columns]\naccession = "Path no"\npatient_id = "Case"')
    ours = "--mapping ours.toml --linkage links.csv"

    plain, linked = (
        json.loads(epsilo(f"check study.toml {files} --json"))
        for files in ("reports.csv", f"in {ours}")
    )
    assert (linked["patients"], linked["labels"]) == (150, plain["labels"])
    epsilo("registry init a --home a --max-epsilon 8")
    assert "of 150 patients" in epsilo(f"registry add in/*.hl7 --home a --dataset pathology {ours}")
    epsilo(f"simulate study.toml --train in --test in --no-baselines {ours}")
    epsilo("predict sweep/models/epsilon-3-shared-1 in --mapping ours.toml --out coded.csv")
    assert pl.read_csv("coded.csv")["accession"].to_list() == reports["record"].to_list()


@pytest.mark.usefixtures("reports")
def test_a_value_that_the_terminal_cannot_show_is_escaped(epsilo, monkeypatch):
    rows = "patient_id,text,site,subsite,histology,laterality\n1,a,乳腺,,,\n"
    Path("odd.csv").write_text(rows, encoding="utf-8")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(shown := io.BytesIO(), "cp1252"))
    epsilo("check study.toml odd.csv")
    assert rb"'\u4e73\u817a' is not" in shown.getvalue()


@pytest.mark.usefixtures("reports")
def test_evaluate_gate_drift_and_service(epsilo):
    train_model().save("model")
    make_model().save("poor")
    evaluation = json.loads(epsilo("evaluate model reports.csv --json"))
    accuracy = evaluation["tasks"]["site"]["accuracy"]
    assert 0.7 < accuracy["low"] < accuracy["value"] < accuracy["high"]
    assert "Accuracy by sex" in epsilo("evaluate model reports.csv")
    assert "labelled reports" in epsilo("evaluate model", status=2)
    assert "cannot show 99.9%" in epsilo("recalibrate model reports.csv --out own --accuracy 0.999")

    Path("gates.toml").write_text("[[require]]\ntasks = ['site']\nprecision = 0.8")
    assert "PASSED" in epsilo("gate gates.toml model reports.csv --against poor")
    assert "precision is undefined" in epsilo("gate gates.toml poor reports.csv", status=1)
    epsilo("registry init utah --home utah --max-epsilon 8")
    assert "No model is in service" in epsilo("evaluate current --home utah", status=2)
    epsilo("registry promote model reports.csv --gates gates.toml --home utah")
    assert "accuracy goes from" in epsilo("registry promote poor reports.csv --home utah", status=1)
    epsilo(
        "predict current reports.csv --out coded.csv --explain p.html --explain-first 2 --home utah"
    )
    assert pl.read_csv("coded.csv")["model_sha256"][0] == evaluation["model"]
    assert json.loads(epsilo("drift current reports.csv reports.csv --home utah --json"))["passed"]
    assert json.loads(epsilo("registry models --home utah --json"))[0]["in_service"]
    assert "None is in service" in epsilo("registry rollback --home utah")
    assert "5 signed entries" in epsilo("registry verdicts --home utah")
