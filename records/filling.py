"""Copies a NAACCR XML file, with some of each tumor's items filled in."""

import gzip
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import lxml.etree as etree
import polars as pl

from ..study.errors import EpsiloError
from ..study.names import column_key
from ..study.schema import StudyFile
from .drafts import replacing
from .mapping import Mapping
from .naaccr import Element, item_key, name_tag, read_value, select, walk

_ITEMS = {
    "icd-o-3-subsite": "primarySite",
    "icd-o-3-histology": "histologicTypeIcdO3",
    "icd-o-3-behavior": "behaviorCodeIcdO3",
    "naaccr-laterality": "laterality",
}
_OURS = "urn:epsilo:coding:1"
_REVIEW = f"{{{_OURS}}}Review"  # an extension, which the standard allows after a tumor's items

_logger = logging.getLogger(__name__)


class Filling(NamedTuple):
    """What one tumor is given."""

    items: dict[str, str | None]
    review: frozenset[str] = frozenset()
    """Those of the items that a registrar must check."""


def describe_tumors(
    study: StudyFile, mapping: Mapping, out: Path, only_auto: bool
) -> Callable[[pl.DataFrame], Iterator[Filling]]:
    """Return a function from a table of predictions to what each of its tumors is given."""
    items = _choose_items(study, mapping, out)

    def describe(coded: pl.DataFrame) -> Iterator[Filling]:
        values = coded.select(**{item: codes for item, (_, codes) in items.items()})
        statuses = coded.select(**{item: f"{task}_status" for item, (task, _) in items.items()})
        for own, status in zip(*(t.iter_rows(named=True) for t in (values, statuses)), strict=True):
            review = frozenset(item for item in items if status[item] != "auto")
            yield Filling(own | dict.fromkeys(review if only_auto else ()), review)

    return describe


def _choose_items(study: StudyFile, mapping: Mapping, out: Path) -> dict[str, tuple[str, pl.Expr]]:
    """Return the items that a study's tasks fill, each with its task and how it is spelled."""
    items, unwritten = {}, []
    for name, task in study.tasks.items():
        item, codes = mapping.own_names(study.label_columns[name])[0], pl.col(name)
        if isinstance(task.codes, str):
            item, codes = _ITEMS.get(task.codes, ""), codes.str.replace(".", "", literal=True)
        printable = all(code.isprintable() for code in task.code_list.codes)
        if re.fullmatch("[a-z][A-Za-z0-9]*", item) and printable and item not in items:
            items[item] = name, codes
        elif task.codes != "icd-o-3-site":  # the subsite holds it
            unwritten.append(name)
    if not items:
        raise EpsiloError(f"{out}: No task of this model fills a NAACCR item. Write .csv instead.")
    if unwritten:
        _logger.warning(f"{out}: No item is filled from {', '.join(unwritten)}. A table has them.")
    return items


def fill_items(source: Path, out: Path, tumors: Iterable[Filling], *, replace: bool) -> int:
    """Give each tumor, in order, its items. Return how many already had a value, which stays.

    With `replace`, none stays. Everything else is copied: comments, extensions and indentation.
    """
    tumors, kept, root, opened = iter(tumors), 0, None, False
    packed = out.suffix.lower() == ".gz"
    with (
        replacing(out) as draft,
        draft.open("wb") as stored,
        gzip.GzipFile("", "wb", 6, stored) if packed else nullcontext(stored) as file,
    ):
        closing = b""
        for root, children in walk(source):
            for patient in select(children, root, "Patient"):
                for tumor in select(patient, root, "Tumor"):
                    if (items := next(tumors, None)) is None:
                        raise EpsiloError(f"{source}: It changed while it was read. Try again.")
                    kept += _fill(tumor, root, items, replace)
            if children:
                opening, content, closing = _serialise(root, children)
                file.write(content if opened else _prologue(root, opening) + content)
                opened = True
        assert root is not None
        file.write(closing if opened else _prologue(root, _bytes(root)))
        file.write(b"".join(b"\n" + _bytes(after) for after in root.itersiblings()) + b"\n")
    return kept


def _fill(tumor: Element, root: Element, filling: Filling, replace: bool) -> int:
    items, kept = select(tumor, root, "Item"), 0
    by_key = {item_key(item): item for item in items}
    doubtful = [
        name for name, value in filling.items.items() if value is None and name in filling.review
    ]
    for name, value in filling.items.items():
        if value is None:
            continue
        if (item := by_key.get(column_key(name))) is None:
            items.append(item := _add_item(tumor, root, name, items[-1] if items else None))
        if read_value(item).strip() and not replace:
            kept += 1
        else:
            del item[:]
            item.text = value
            doubtful += [name] if name in filling.review else []
    for earlier in tumor.findall(_REVIEW) if replace else ():
        tumor.remove(earlier)
    if doubtful:
        note = etree.SubElement(tumor, _REVIEW, items=" ".join(doubtful), nsmap={"epsilo": _OURS})
        if (last := note.getprevious()) is not None:
            note.tail, last.tail = last.tail, tumor.text if (tumor.text or "").isspace() else None
    return kept


def _add_item(tumor: Element, root: Element, name: str, last: Element | None) -> Element:
    """The schema puts items before extensions. The new one is indented like the first."""
    item = etree.SubElement(tumor, name_tag(root, "Item"), naaccrId=name)
    tumor.insert(0 if last is None else tumor.index(last) + 1, item)
    item.tail = indent = tumor.text if (tumor.text or "").isspace() else None
    if last is not None:
        item.tail, last.tail = last.tail, indent
    return item


def _serialise(root: Element, children: list[Element]) -> tuple[bytes, bytes, bytes]:
    """Return the root's opening, its children and its closing tag.

    Written alone, each child would declare the root's namespaces again.
    """
    shell = etree.Element(root.tag, root.attrib, root.nsmap)
    shell.text = root.text or ""
    whole = _bytes(shell)
    start = whole.rindex(b"</")
    shell.extend(children)
    return whole[:start], _bytes(shell)[start : start - len(whole)], whole[start:]


def _prologue(root: Element, opening: bytes) -> bytes:
    before = [_bytes(node) for node in root.itersiblings(preceding=True)]
    return b"\n".join([b'<?xml version="1.0" encoding="UTF-8"?>', *reversed(before), opening])


def _bytes(node: Element) -> bytes:
    return etree.tostring(node, encoding="utf-8", with_tail=False)
