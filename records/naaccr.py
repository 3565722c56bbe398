"""Reads NAACCR XML as a stream: a record for each tumor, and a column for each item."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import lxml.etree as etree

from ..study.errors import EpsiloError
from ..study.files import open_bytes
from ..study.names import column_key
from ..study.pieces import Rejection, Table, Wanted, tabulate

type Element = Any

MAX_PATIENT = 50_000_000
"""Bytes in one patient's element. An abstract has about 8,000 for each tumor."""

_ITEMS = {
    "patient_id": "patientIdNumber",
    "tumor": "tumorRecordNumber",
    "date": "dateOfDiagnosis",
    "age": "ageAtDiagnosis",
    "race": "race1",
    "registry": "registryId",
    "text": "textDxProcPath",
    "site": "primarySite",
    "subsite": "primarySite",
    "histology": "histologicTypeIcdO3",
    "behavior": "behaviorCodeIcdO3",
}
STAND_INS = {column_key(name): column_key(item) for name, item in _ITEMS.items()}
"""The items that serve as Epsilo's usual columns, in XML and in tables made from it."""

_BLOCK = 2**18
# libxml2 also holds elements to 256 levels, and a text to 10,000,000 bytes.
_SAFELY = {"resolve_entities": False, "load_dtd": False, "no_network": True, "huge_tree": False}

_logger = logging.getLogger(__name__)


def read_naaccr(wanted: Wanted) -> Iterator[Table]:
    rejected: list[Rejection] = []

    def read_tumors() -> Iterator[tuple[int, dict[str, str]]]:
        shared: dict[str, str] = {}
        for root, children in walk(wanted.path, wanted.on_read):
            shared |= _read_items(wanted.path, children, root, "Patient")
            for patient in select(children, root, "Patient"):
                own = shared | _read_items(wanted.path, patient, root, "Tumor")
                if not (tumors := select(patient, root, "Tumor")):
                    name, reason = own.get(STAND_INS["patientid"], ""), "has no tumor to read"
                    place = str(wanted.path), patient.sourceline
                    rejected.append(Rejection(*place, "Patient", name[:80], reason))
                for tumor in tumors:
                    yield tumor.sourceline, own | _read_items(wanted.path, tumor, root)

    # In a table a tumor may have a row for each report, but here it is the record.
    stand_ins = {**wanted.stand_ins, "record": STAND_INS["tumor"]}
    for table in tabulate(replace(wanted, stand_ins=stand_ins), read_tumors()):
        yield replace(table, rejected=tuple(rejected))
        rejected.clear()


def walk(
    path: Path, on_read: Callable[[int], None] = lambda position: None
) -> Iterator[tuple[Element, list[Element]]]:
    """Yield the root, with those of its children that are newly whole. They are then dropped."""
    parser = etree.XMLPullParser(["start"], tag="{*}NaaccrData", strip_cdata=False, **_SAFELY)
    root, pending = None, 0
    with open_bytes(path, on_read) as file:
        try:
            while block := file.read(_BLOCK):
                parser.feed(block)
                if root is None:
                    root = _check_root(path, next((e for _, e in parser.read_events()), None))
                pending = 0 if len(root) > 1 else pending + len(block)
                if pending > MAX_PATIENT:
                    raise EpsiloError(
                        f"{path}, line {root[0].sourceline if len(root) else 1}: This element has "
                        f"over {MAX_PATIENT:,} bytes. Is it one patient?"
                    )
                yield root, (whole := root[:-1])
                for child in whole:
                    if child.getparent() is root:
                        child.clear()  # so that lxml has no tree to carry over
                        root.remove(child)
            parser.close()
        except etree.XMLSyntaxError as error:
            cause = error.msg.split(", use XML_PARSE")[0].split(", try XML_PARSE")[0].strip()
            raise EpsiloError(
                f"{path}, line {max(1, error.lineno or 1)}: Not whole, well-formed XML within the "
                f"limits ({cause}). Copy or export it again."
            ) from None
    yield root, list(root if root is not None else ())


def _check_root(path: Path, root: Element | None) -> Element:
    if root is None or root.getparent() is not None:
        what = "a NAACCR dictionary" if is_dictionary(path) else "not NAACCR XML"
        raise EpsiloError(f"{path}: This is {what}. Give a file that opens with <NaaccrData>.")
    if root.getroottree().docinfo.doctype:
        raise EpsiloError(
            f"{path}: NAACCR XML has no DOCTYPE, and Epsilo expands no entities. Remove it."
        )
    if (kind := root.get("recordType")) in ("I", "C"):
        _logger.warning(f"{path}: Its record type is {kind}. Only types A and M carry text.")
    return root


def is_dictionary(path: Path) -> bool:
    """An export comes with the definitions of its own items, which reading does not need."""
    with open_bytes(path) as file:
        start = file.read(4096)
    return b"NaaccrDictionary" in start and b"NaaccrData" not in start


def name_tag(root: Element, name: str) -> str:
    """Return a tag in the root's namespace. Those of any other are extensions."""
    return root.tag.removesuffix("NaaccrData") + name


def select(children: Element, root: Element, name: str) -> list[Element]:
    tag = name_tag(root, name)
    return [child for child in children if child.tag == tag]


def item_key(item: Element) -> str:
    return column_key(item.get("naaccrId", ""))


def read_value(item: Element) -> str:
    return "".join(item.itertext()) if len(item) else item.text or ""


def _read_items(path: Path, children: Element, root: Element, inner: str = "") -> dict[str, str]:
    """Return the items among `children`, which may also hold elements named `inner`."""
    values: dict[str, str] = {}
    item_tag, allowed = name_tag(root, "Item"), name_tag(root, inner)
    for item in children:
        if (tag := item.tag) != item_tag:
            if tag != allowed and tag in (name_tag(root, "Patient"), name_tag(root, "Tumor")):
                raise EpsiloError(
                    f"{path}, line {item.sourceline}: This {etree.QName(tag).localname} is in the "
                    "wrong place. Put each Tumor in a Patient, and that in NaaccrData."
                )
            continue
        key, value = item_key(item), read_value(item)
        if not key or values.setdefault(key, value) != value:
            cause = f"Item {item.get('naaccrId')!r} has two values" if key else "No naaccrId"
            raise EpsiloError(f"{path}, line {item.sourceline}: {cause}. Give each item one.")
    return values
