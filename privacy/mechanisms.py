"""Privacy mechanisms. Each is a description, which the compiler turns into lines of a plan.

None has code that meets a record. The gate executes those lines and the accountant reads them, so
a mechanism cannot be charged for anything but what it does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..study import plugins
from ..study.coders import Plugin
from ..study.errors import EpsiloError
from ..study.schema import Study
from .plan import CURVE_NORMS, Distribution, Unit


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """With every default, this is DP-SGD."""

    length: Callable[[float], float] | None = None
    """How long a patient's gradient becomes, given its norm. Both are in units of the bound, and
    the result is at most 1. It is read at 33 norms from 0.01 to 100, and joined by lines."""
    adaptive: bool = False
    """Whether the bound follows the median norm, by noised votes (Andrew and others, 2021)."""
    unit: Unit = "patient"
    """Whose gradient is clipped."""
    bands: Sequence[float] = (1.0,)
    """Correlates the noise of that many steps: the first column of the banded matrix that is
    factored out, to any scale (Choquette-Choo and others, 2023). It must not rise."""
    counts: Distribution = "gaussian"
    """The noise on the counts of patients and labels."""

    def describe(self) -> dict[str, Any]:
        """Return the fields of the release of gradients."""
        curve = tuple(float(self.length(norm)) for norm in CURVE_NORMS) if self.length else None
        return {"curve": curve, "adaptive": self.adaptive, "unit": self.unit, "bands": self.bands}


BUILT_IN = {
    "gaussian": Mechanism(),
    "automatic": Mechanism(length=lambda norm: norm / (norm + 0.1)),  # Bu and others, 2023
    "adaptive": Mechanism(adaptive=True),
    "banded": Mechanism(bands=(1, 1 / 2, 3 / 8, 5 / 16)),  # the square root of a running sum
    "laplace": Mechanism(counts="laplace"),
    "whole-registry": Mechanism(unit="registry"),
}


def find_mechanism(name: str) -> Mechanism:
    found = plugins.find("mechanisms", name, BUILT_IN, key="privacy.mechanism")
    if not isinstance(found, Mechanism):
        raise EpsiloError(f"privacy.mechanism: {name!r} is not an epsilo.privacy Mechanism.")
    return found


def list_plugins(study: Study) -> Iterator[tuple[plugins.Kind, str]]:
    """A strategy runs at the coordinator alone, on what has already been released."""
    if study.privacy.mechanism not in BUILT_IN:
        yield "mechanisms", study.privacy.mechanism
    if isinstance(study.model, Plugin):
        yield "models", study.model.name
