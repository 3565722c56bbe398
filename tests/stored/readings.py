"""What is recorded of a stored folder when it is made, and must be read the same ever after.

Each reads the current folder. None depends on the date.
"""

import hashlib
from dataclasses import asdict
from pathlib import Path

import polars as pl

from epsilo.client import shelf, store, studies, witness
from epsilo.client.home import RegistryHome
from epsilo.client.quality_log import open_quality_log
from epsilo.evaluation import load
from epsilo.models.saved import load_model
from epsilo.server import members
from epsilo.server.home import CoordinatorHome
from epsilo.server.studies import find_named, list_studies, model_folder
from epsilo.simulation import load_results
from epsilo.study.loading import load_study

REMOVED = "p0-0000001"


def utah():
    return RegistryHome("utah")


def coordinator():
    return CoordinatorHome("coordinator")


def read_log(log):
    return {"events": " ".join(entry.event for entry in log.verify()), "head": log.head()[1]}


def read_records():
    home, study, found = utah(), load_study("study.toml"), {}
    for cohort in home.cohorts():
        data = study.data.model_copy(update={"cohorts": (cohort,)})
        own = study.model_copy(update={"data": data})
        patients = store.read_snapshot(home, own, store.latest_snapshot(home)).patients
        texts = "\n".join(patients.texts)
        found[cohort] = {
            "patients": " ".join(patients.grouping.identifiers),
            "labels": " ".join(map(str, patients.labels.flat)),
            "texts": hashlib.sha256(texts.encode()).hexdigest(),
        }
    return found


def read_model():
    model = load_model("model")
    return {"sha256": model.sha256, "provenance": model.provenance.model_dump(mode="json")}


def predict():
    texts = pl.read_csv("new.csv")["text"].to_list()
    return load("model").predict(texts).to_dict(as_series=False)


READINGS = {
    "budget": lambda: asdict(utah().budget()),
    "policy": lambda: utah().policy.model_dump(mode="json"),
    "pins": lambda: sorted(utah().pins),
    "records": read_records,
    "registry's studies": lambda: {
        case.proposal.name: [case.state, case.proposal.digest]
        for case in studies.list_cases(utah())
    },
    "registry's log": lambda: read_log(utah().log),
    "verdicts": lambda: read_log(open_quality_log(utah())),
    "model in service": lambda: load_model(shelf.find_model(utah(), "current").folder).sha256,
    "witness": lambda: witness.read(utah(), Path("utah.witness")).model_dump(mode="json"),
    "members": lambda: {own.name: own.fingerprint for own in members.list_standings(coordinator())},
    "coordinator's studies": lambda: {
        own.name: [own.state, own.round, own.digest] for own in list_studies(coordinator())
    },
    "coordinator's log": lambda: read_log(coordinator().log),
    "coordinator's model": lambda: (
        load_model(model_folder(hub := coordinator(), find_named(hub, "first"))).sha256
    ),
    "model": read_model,
    "predictions": predict,
    "sweep": lambda: load_results("sweep").runs.to_dict(as_series=False),
}
