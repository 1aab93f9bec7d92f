"""Read a stored run's traces again, to add what was not measured when they were written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sare_utils.columns import OUTLIER_COLUMNS, Row
from sare_utils.errors import SareError
from sare_utils.model.energies import EnergyFunction, checked_functions
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.measurement import read_traces
from sare_utils.model.meter import Meter, token_table
from sare_utils.runs.model_source import ModelSource
from sare_utils.settings import MeasureSettings
from sare_utils.store.folder import RunFolder
from sare_utils.store.run import Run, read_steps


def add_energies(
    run: Run,
    energies: Mapping[str, EnergyFunction] | None = None,
    *,
    lm: LanguageModel | None = None,
    device: str | None = None,
    batch_size: int | None = None,
) -> Run:
    """Add columns to a stored run's steps, in one reading pass, and give the run with them.

    `energies` names the columns, each a function from one step's hidden states, a float32 tensor of
    (layers, tokens, width), to a number. One that the run has is computed afresh. Any of our own energies
    that the run lacks are added too, and so is its table of tokens. `lm` is the run's model, if it is
    loaded already. Otherwise it is loaded on `device`. `batch_size` is the most traces at once.
    """
    functions, made, folder = checked_functions(energies), run.manifest["generation"], RunFolder(run.path)
    traces, has_energies = run.traces[run.traces["n_steps"] > 0], set(OUTLIER_COLUMNS) <= set(run.steps)
    if traces.empty or (has_energies and not functions and set(traces["id"]) <= folder.ids("tokens")):
        return run
    if "prompt" not in traces:
        raise SareError(
            f"{run.path} is a shared copy, with no questions. Copy it to "
            f"OUT/runs/{run.path.parent.name}, and restore them with "
            f"ensure_run({run.model!r}, {run.dataset!r}, OUT)."
        )
    source = ModelSource(lm or run.model, device)
    if source.revision not in (None, made["revision"]) or source.name != run.model:
        raise SareError(
            f"{source.name} is not the model that measured this run, or its weights have changed."
        )
    lm = source.load(made["dtype"], made["revision"])
    settings = MeasureSettings(**run.manifest["measurement"], batch_size=batch_size)
    with folder.writing():
        if not functions:  # a function may have changed, so its values so far cannot be kept
            traces = traces[~traces["id"].isin(_fully_measured(folder))]
        read_again(lm, folder, traces.to_dict("records"), settings, functions)
    return replace(run, steps=read_steps(folder, run.traces))


def _fully_measured(folder: RunFolder) -> set[str]:
    """The ids of the traces that have their tokens, and all our own energies."""
    steps = folder.table("steps")
    if not set(OUTLIER_COLUMNS) <= set(steps.column_names):
        return set()
    measured = steps.select(["id", *OUTLIER_COLUMNS]).drop_null()
    return folder.ids("tokens") & set(measured["id"].to_pylist())


def read_again(
    lm: LanguageModel,
    folder: RunFolder,
    traces: Sequence[Row],
    settings: MeasureSettings,
    functions: Mapping[str, EnergyFunction] | None = None,
) -> None:
    """The steps keep their bounds and their numbers, and gain what they lack. The caller holds the lock."""
    if not traces:
        return
    stored: dict[str, list[Row]] = {}
    for step in folder.rows("steps"):
        # Arrays come back as lists of doubles, which would widen their columns.
        kept = {
            name: np.array(v, np.float32) if isinstance(v, list) else v
            for name, v in step.items()
            if v is not None
        }
        stored.setdefault(step["id"], []).append(kept)
    meter = Meter(lm, functions)
    outdated = [name for name in folder.table("steps").column_names if name in functions] if functions else []

    def save() -> None:
        _, steps, pooled, tokens = meter.take()
        if outdated:  # a function may have changed, so its old values go once it has given new ones
            folder.put("steps", folder.table("steps").drop_columns(outdated))
            outdated.clear()
        steps = [step | stored[step["id"]][step["step"] - 1] | _own(step, functions or {}) for step in steps]
        tables = {"steps": steps, "pooled": pooled, "tokens": token_table(tokens)}
        folder.append(tables, kind="update")

    inputs = [
        {name: trace.get(name) for name in ("id", "prompt", "response", "token_ids")}
        | {"stored_steps": [(step["start"], step["end"]) for step in stored.get(trace["id"], [])]}
        for trace in traces
    ]
    read_traces(lm, inputs, settings, meter, lambda: save() if meter.is_time_to_save else None)
    save()


def _own(step: Row, functions: Mapping[str, EnergyFunction]) -> Row:
    return {name: step[name] for name in functions}
