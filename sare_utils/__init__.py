"""Step-Aware Reasoning Energy: generate reasoning traces, measure them, and analyse the result."""

from importlib import import_module
from typing import Any

# Names load on first use, so that importing the package loads neither torch nor pandas.
_EXPORTS = {
    "errors": ["SareError"],
    "settings": ["Settings"],
    "analysis.options": ["Analysis"],
    "text.steps": ["split_steps"],
    "text.grading": ["grade"],
    "inputs.problems": ["load_problems"],
    "model.geometry": ["cka"],
    "store.run": ["Run", "load_run"],
    "model.loading": ["load_model"],
    "model.generation": ["generate"],
    "model.measurement": ["measure"],
    "analysis.energies": ["measured_steps"],
    "analysis.states": ["find_states", "transition_matrix", "energy_velocities"],
    "analysis.features": ["trace_features"],
    "analysis.detection": ["Cases", "detect"],
    "analysis.paper_protocol": ["as_published"],
    "analysis.verdicts": ["verdicts"],
    "beyond.detector": ["Detector", "fit_detector", "load_detector"],
    "inputs.traces": ["load_traces"],
    "runs.ensure": ["ensure_run", "ensure_runs", "score"],
    "runs.rereading": ["add_energies"],
    "beyond.resampling": ["resample"],
    "book.viewer": ["view"],
    "book.choices": ["Choices"],
    "book.page": ["Page"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
