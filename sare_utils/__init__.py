"""Step-Aware Reasoning Energy: generate reasoning traces, measure them, and analyse the result."""

from importlib import import_module
from typing import Any

# Names load on first use, so that importing the package loads neither torch nor pandas.
_EXPORTS = {
    "errors": ["SareError"],
    "settings": ["Analysis", "Settings"],
    "steps": ["split_steps"],
    "grading": ["grade"],
    "problems": ["load_problems"],
    "geometry": ["cka"],
    "store": ["Run", "load_run"],
    "loading": ["load_model"],
    "generation": ["generate"],
    "measurement": ["measure"],
    "states": ["find_states", "transition_matrix", "energy_velocities"],
    "features": ["trace_features"],
    "detection": ["Cases", "detect"],
    "published": ["as_published"],
    "detector": ["Detector", "fit_detector", "load_detector"],
    "traces": ["load_traces"],
    "pipeline": ["ensure_run", "ensure_runs", "score"],
    "resampling": ["resample"],
    "viewer": ["view"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
