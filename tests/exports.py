"""Reports in the formats that registries export."""

import gzip
import json
from xml.sax.saxutils import escape

import polars as pl

from epsilo.records.writing import write_table
from epsilo.study.schema import StudyFile

COLUMNS = ["patient_id", "text", "site", "histology"]
FORMATS = ["csv", "tsv", "csv.gz", "xlsx", "jsonl", "parquet", "xml", "xml.gz"]
ROOT = '<NaaccrData xmlns="http://naaccr.org/naaccrxml" recordType="A">'


def coding_study(**data):
    tasks = {
        "subsite": {"codes": "icd-o-3-subsite", "column": "site"},
        "histology": {"codes": "icd-o-3-histology"},
    }
    given = {"name": "coding", "tasks": tasks, "privacy": {"epsilon": 3}}
    return StudyFile.model_validate(given | {"data": {"dataset": "pathology"} | data})


def items(**values):
    quoted = {name: escape(value, {"\r": "&#13;"}) for name, value in values.items()}
    return "".join(f'<Item naaccrId="{name}">{value}</Item>' for name, value in quoted.items())


def patient_xml(identifier, *tumors):
    inner = "".join(f"\n<Tumor>{items(**tumor)}</Tumor>" for tumor in tumors)
    return f"\n<Patient>{items(patientIdNumber=identifier)}{inner}</Patient>"


def naaccr_xml(*children):
    return f"{ROOT}{''.join(children)}\n</NaaccrData>"


def export(path, rows, columns=COLUMNS):
    """Write rows in the format that the name says. XML takes only `COLUMNS`."""
    table = pl.DataFrame(rows, dict.fromkeys(columns, pl.String), orient="row")
    path.parent.mkdir(exist_ok=True)
    match path.name.removesuffix(".gz").rpartition(".")[2]:
        case "xml":
            names = "textDxProcPath", "primarySite", "histologicTypeIcdO3"
            patients = (patient_xml(p, dict(zip(names, rest, strict=True))) for p, *rest in rows)
            text = naaccr_xml(*patients)
        case "jsonl":
            text = "".join(json.dumps(row) + "\n" for row in table.to_dicts())
        case "csv" | "tsv" as kind:
            text = table.write_csv(separator="," if kind == "csv" else "\t", quote_style="always")
        case _:
            write_table([table], path)
            return path
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def hl7_message(accession, *results, status="F", time="20240101", laboratory="LAB^01^CLIA"):
    """A result is an OBX from its second field on, or a final diagnosis."""
    observed = [own if "|" in own else f"TX|22637-3^Final^LN||{own}" for own in results]
    segments = [
        f"MSH|^~\\&||{laboratory}|||{time}||ORU^R01^ORU_R01|1|P|2.5.1",
        "PID|1||MR77^^^^MR~123^^^^SS||Doe^Jane",
        f"OBR|1||{accession}|11529-5^Surgical^LN|||202312301200{'|' * 18}{status}",
        *(f"OBX|{number}|{own}" for number, own in enumerate(observed, 1)),
    ]
    return "\r".join(segments) + "\r"


def texts_by_patient(patients):
    grouping, found = patients.grouping, {}
    for name, text in zip(grouping.identifiers[grouping.owners], patients.texts, strict=True):
        found.setdefault(name, []).append(text)
    return found
