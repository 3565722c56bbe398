"""The guarantee that a study gives, in figures and in plain words."""

import math

from .fields import Noise
from .frozen import Frozen

WHO_ADDS_NOISE: dict[Noise, str] = {
    "shared": "Each registry adds a share of the noise, and the coordinator may see only the sum.",
    "local": "Each registry adds all of the noise itself, and relies on nobody else.",
    "central": "The coordinator adds the noise. It sees exact sums, so it must be trusted.",
}


class Guarantee(Frozen):
    """Epsilon for each observer. Infinity means that this observer is promised nothing."""

    public: float
    registry: float
    coordinator: float
    delta: float
    noise: Noise
    colluders: int
    in_two: float
    """The public's epsilon for a patient who is in two of the registries."""

    def bound(self) -> str:
        return f"a factor of {_format_factor(self.public)}, plus {self.delta:g} (δ)"

    def explain(self) -> str:
        if math.isinf(self.public):
            return "No noise was added, so no patient is protected."
        text = (
            f"ε = {format_epsilon(self.public)}. Adding or removing one patient, with all of their "
            f"records at one registry, changes the chance of any outcome by at most "
            f"{self.bound()}. {WHO_ADDS_NOISE[self.noise]}"
        )
        if self.noise == "shared":
            text += (
                f" That holds even if it colludes with up to {self.colluders} of the registries."
            )
        return text


def format_epsilon(epsilon: float) -> str:
    """Return epsilon to three decimals, rounded up."""
    return "inf" if math.isinf(epsilon) else f"{math.ceil(epsilon * 1000) / 1000:.10g}"


def _format_factor(epsilon: float) -> str:
    if epsilon > 10:
        return f"e^{format_epsilon(epsilon)}"
    return f"{math.ceil(math.exp(epsilon) * 100) / 100:,g}"
