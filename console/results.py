"""What a finished study made, read from its model's card."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..models.card import Provenance


@dataclass(frozen=True)
class Results:
    provenance: Provenance
    sha256: str


@lru_cache(maxsize=16)
def read_results(model: Path) -> Results:
    record = json.loads((model / "model.json").read_bytes())
    return Results(Provenance.model_validate(record["provenance"]), record["sha256"])
