"""What one of the doctor's checks has found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "failed", "skipped"]
    text: str
    """What was seen and, unless all is well, the remedy."""
