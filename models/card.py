"""The model card: what a model does, how it was made, and what it guarantees."""

import re
from typing import Literal

from ..study.frozen import Frozen
from ..study.guarantee import Guarantee, format_epsilon
from ..study.schema import Study
from .blueprint import Blueprint


class Ancestor(Frozen):
    """An earlier model that a study went on from."""

    name: str
    sha256: str
    guarantee: Guarantee
    cohorts: tuple[str, ...] | None


class Provenance(Frozen):
    """How a model was made, and so what may be done with it."""

    kind: Literal["federated", "simulated", "adapted"]
    """Only a federated model carries its guarantee."""
    guarantee: Guarantee
    registries: tuple[str, ...]
    ancestors: tuple[Ancestor, ...] = ()


_STANDING = {
    "federated": "",
    "simulated": "**This model carries no guarantee.** It comes from a simulation, whose noise "
    "follows from a seed. Protect it as you would the records. A real study with the same plan "
    "would promise what follows.\n\n",
    "adapted": "**This model carries no guarantee, and must stay at the registry that adapted "
    "it.** It was fitted to that registry's records without noise. The model that it started from "
    "promises what follows.\n\n",
}


def write_card(study: Study, blueprint: Blueprint, provenance: Provenance, sha256: str) -> str:
    """Return the card, in Markdown."""
    guarantee = provenance.guarantee
    purpose = f" {_plain(study.purpose)}" if study.purpose else ""
    tasks = "\n".join(
        f"| {_plain(name)} | {len(task.code_list.codes):,} | {len(kept):,} |"
        for (name, task), kept in zip(study.tasks.items(), blueprint.codes, strict=True)
    )
    return f"""# {_plain(study.name)}

A `{study.model.kind}` coder trained with Epsilo.{purpose}

- Registries: {", ".join(map(_plain, provenance.registries))}
- Cohorts: {_name_cohorts(study.data.cohorts)}
- SHA-256 of `model.safetensors`: `{sha256}`

| Task | Codes in its list | Codes with weights of their own |
|---|---|---|
{tasks}

## Guarantee

{_STANDING[provenance.kind]}{guarantee.explain()}

| Observer | ε at δ = {guarantee.delta:g} |
|---|---|
| The public, given this model | {format_epsilon(guarantee.public)} |
| Another registry | {format_epsilon(guarantee.registry)} |
| The coordinator | {format_epsilon(guarantee.coordinator)} |
| The public, for a patient in two registries | {format_epsilon(guarantee.in_two)} |
{_write_ancestry(provenance.ancestors)}"""


def _write_ancestry(ancestors: tuple[Ancestor, ...]) -> str:
    if not ancestors:
        return ""
    rows = "\n".join(
        f"| {_plain(earlier.name)} | `{earlier.sha256}` | {_name_cohorts(earlier.cohorts)} | "
        f"{format_epsilon(earlier.guarantee.public)} | {earlier.guarantee.delta:g} |"
        for earlier in ancestors
    )
    return f"""
## Inherited spend

Training went on from these models, the latest first. A patient whom several of them and this one
trained on bears all of those costs. Each registry's ledger has the exact total.

| Study | SHA-256 | Cohorts | ε | δ |
|---|---|---|---|---|
{rows}
"""


def _name_cohorts(cohorts: tuple[str, ...] | None) -> str:
    return ", ".join(map(_plain, cohorts)) if cohorts else "all at the time"


def _plain(text: str) -> str:
    """Return a user's text so that Markdown shows it as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#!~]", r"\\\g<0>", " ".join(text.split()))
