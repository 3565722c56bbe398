"""Reads HL7 pathology messages (ORU^R01, NAACCR Volume V): a record for each report."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from ..study.errors import EpsiloError
from ..study.files import open_text
from ..study.pieces import Rejection, Table, Wanted, measure_values, split_by_size
from .linkage import Linkage
from .segments import OPENING, Segment, split_messages

_SECTIONS = {  # by their LOINC codes
    "22637-3": "final diagnosis",
    "22636-5": "history",
    "22633-2": "specimen",
    "22634-0": "gross",
    "22635-7": "microscopic",
    "22638-1": "comments",
    "35265-8": "addenda",
    "33746-9": "whole text",
}
_COLUMNS = ("patient_id", "accession", "laboratory", "record", "date", "text", *_SECTIONS.values())
_VERSION = "version"
# A correction or a cancellation outranks a final report, which outranks any earlier stage.
_RANKS = {"C": "2", "X": "2", "F": "1", "": "1"}
_WRITTEN, _CODED = ("TX", "FT", "ST", ""), ("CE", "CWE", "CNE")
_NOT_TEXT = ("ED", "RP")


def holds_messages(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding) as file:
        return bool(OPENING.match(file.read(200).lstrip("\ufeff\x0b \t\r\n")))


def read_hl7(wanted: Wanted, linkage: Linkage | None = None) -> Iterator[Table]:
    """With no `linkage`, `patient_id` is the laboratory's, which is of no use for training."""
    rejected: list[Rejection] = []
    altered = linkage.altered if linkage else ()
    in_linkage = replace(wanted, path=linkage.path) if linkage else wanted  # to blame for a column
    with open_text(wanted.path, wanted.encoding, wanted.on_read) as file:
        messages = split_messages(wanted.path, file)
        reports = (r for m in messages for r in _read_reports(wanted.path, m, rejected))
        for piece in split_by_size(reports, lambda r: measure_values(r[1].values(), len(r[1]))):
            schema = dict.fromkeys([*_COLUMNS, _VERSION], pl.String)
            columns = pl.DataFrame([values for _, values in piece], schema).fill_null("")
            rows = pl.Series([line for line, _ in piece], dtype=pl.Int64)
            versions, columns = columns[_VERSION], columns.drop(_VERSION)
            if linkage is not None:
                columns, linked = linkage.join(wanted.path, columns, rows, rejected)
                columns = columns.filter(linked)
                rows, versions = rows.filter(linked), versions.filter(linked)
            found = in_linkage.locate(names := columns.columns)
            yield Table(
                wanted.path,
                pl.DataFrame({name: columns.to_series(i) for name, i in found.items()}),
                rows,
                frozenset(n for n, i in found.items() if names[i] in altered),
                versions=versions,
                rejected=tuple(rejected),
                unlinked=len(piece) - len(rows),
            )
            rejected.clear()


def _read_reports(
    path: Path, message: list[Segment], rejected: list[Rejection]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Orders of one kind and status for one specimen are one report."""

    def reject(segment: Segment, field: int, reason: str) -> None:
        place = str(path), segment.line, f"{segment.name}-{field}"
        rejected.append(Rejection(*place, segment.read(field)[:80], reason))

    header = message[0]
    if len(header.fields) < 10:
        raise EpsiloError(f"{path}, line {header.line}: This MSH is cut short. Copy it again.")
    if header.read(9).upper() != "ORU":
        return reject(header, 9, "is not ORU, so the message holds no report")
    reports: dict[tuple[str, str, str, str], tuple[Segment, list[Segment]]] = {}
    patient, results = "", None
    for segment in message:
        if segment.name == "PID":
            patient, results = segment.read(3), None
        elif segment.name == "OBR":
            kind = segment.read(4) or segment.read(4, 4)
            key = patient, segment.read(3), kind, segment.read(25).upper()
            results = reports.setdefault(key, (segment, []))[1]
        elif segment.name in ("ADD", "NTE"):
            reject(segment, 3 if segment.name == "NTE" else 1, "is no result, so it is not read")
        elif segment.name != "OBX":
            continue
        elif results is None:
            reject(segment, 3, "comes before any OBR, so it is in no report")
        elif segment.read(2) in _NOT_TEXT:
            reject(segment, 2, "is an attachment, which is not read")
        elif segment.read(11) in ("D", "W"):
            reject(segment, 11, "marks a result as deleted or wrong, so it is not read")
        else:
            results.append(segment)
            if segment.read(2) in ("TX", "FT") and segment.read(6):
                reject(segment, 6, "is not read; a field separator in a text must be escaped")
    if not reports:
        reject(header, 10, "is a message with no OBR, so it holds no report")
    laboratory = header.read(4, 2) or header.read(4)
    for (patient, accession, kind, status), (order, results) in reports.items():
        times = (
            re.split(r"\D", time)[0].ljust(14, "0") for time in (order.read(22), header.read(7))
        )
        values = {
            "patient_id": patient,
            "accession": accession,
            "laboratory": laboratory,
            "record": f"{laboratory}/{accession}/{kind}" if accession else "",
            "date": order.read(7)[:8],
            _VERSION: " ".join([_RANKS.get(status, "0"), *times]),
        }
        yield order.line, values | _write_text([] if status == "X" else results)


def _write_text(results: list[Segment]) -> dict[str, str]:
    """Return the whole text, each part under its heading, and the standard sections alone."""
    lines, sections, last = [], {}, None
    for result in results:
        if not (value := _read_value(result)):
            continue
        section = _SECTIONS.get(result.read(3)) or _SECTIONS.get(result.read(3, 4))
        heading = "" if section == "whole text" else section or result.read(3, 2)
        lines.append(f"{heading}: {value}" if heading and heading != last else value)
        last = heading
        if section:
            sections.setdefault(section, []).append(value)
    return {name: "\n".join(own) for name, own in (sections | {"text": lines}).items()}


def _read_value(result: Segment) -> str:
    kind, delimiters, typed = result.read(2), result.delimiters, result.repetitions(5)
    if kind in _WRITTEN:  # a delimiter that was not escaped is kept as text
        return "\n".join(map(delimiters.unescape, typed)).strip()
    if kind in _CODED:
        return "\n".join(result.component(own, 2) or result.component(own, 1) for own in typed)
    values = " ".join(delimiters.unescape(own.replace(delimiters.component, "")) for own in typed)
    return f"{values} {result.read(6)}".strip() if values else ""
