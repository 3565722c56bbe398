"""Virtual registries, sweeps over epsilon, generated reports and the trade-off report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .forecasts import forecast
    from .module_sweep import simulate
    from .results import Results, load_results
    from .study_sweep import sweep

__all__ = ["Results", "forecast", "load_results", "simulate", "sweep"]

_HOMES = {"Results": ".results", "simulate": ".module_sweep", "sweep": ".study_sweep"}
_HOMES |= {"forecast": ".forecasts", "load_results": ".results"}


def __getattr__(name: str) -> Any:
    """Load torch only for those who train, and not for those who only generate reports."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
