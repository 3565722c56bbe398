"""The codes and wording that reports are made from, read from this package's TOML files."""

import tomllib
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Site:
    """One entry of cancers.toml, whose header explains the fields."""

    names: list[str]
    age: int
    symptom: list[str]
    biopsy: list[str]
    nearby: list[str]
    histologies: list[str]
    subsites: dict[str, list[str]]
    resection: list[str] = field(default_factory=list)
    female: float = 0.5
    paired: str = ""


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__ or "").joinpath(name).read_text(encoding="utf-8"))


_cancers = _read("cancers.toml")
SITES = {code: Site(**entry) for code, entry in _cancers["sites"].items()}
SUBSITES = {
    f"{code}.{digit}": names
    for code, site in SITES.items()
    for digit, names in site.subsites.items()
}
MORPHOLOGIES: dict[str, dict[str, list[str]]] = _cancers["histologies"]
PHRASES: dict[str, dict[str, list[str]]] = _read("phrases.toml")


def describe_codes() -> dict[str, dict[str, str]]:
    """One plain wording for each site, subsite and histology code, by task."""
    histologies: dict[str, str] = {}
    for code, wording in MORPHOLOGIES.items():
        histologies.setdefault(code[:4], wording["names"][0])
    return {
        "site": {code: SITES[code].names[0] for code in sorted(SITES)},
        "subsite": {code: SUBSITES[code][0] for code in sorted(SUBSITES)},
        "histology": histologies,
    }
