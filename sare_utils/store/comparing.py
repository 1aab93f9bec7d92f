"""Make runs ready to be set side by side: stored or just measured, one sample a problem, and told apart."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from sare_utils.errors import SareError
from sare_utils.store.manifest import FORMAT, Manifest, is_scored
from sare_utils.store.run import Run, plain_name

UNKNOWN = "unknown"  # the revision of a model that the user loaded


class Measured(Protocol):
    """A `Run`, or what `measure` returns."""

    @property
    def traces(self) -> pd.DataFrame: ...
    @property
    def steps(self) -> pd.DataFrame: ...
    @property
    def pooled(self) -> pd.DataFrame: ...


@dataclass(eq=False, repr=False)
class _UnstoredRun(Run):
    held: dict[str, pd.DataFrame | None]  # the tables that a stored run has as files

    @property
    def is_recorded(self) -> bool:
        return False

    @property
    def has_pooled(self) -> bool:
        return True

    def extra(self, table: str) -> pd.DataFrame | None:
        return self.held.get(table)


def as_run(measured: Measured) -> Run:
    """A run as it is, or what `measure` returns as a run that has no folder."""
    if isinstance(measured, Run):
        return measured
    if not all(hasattr(measured, table) for table in ("traces", "steps", "pooled")):
        raise SareError(f"This needs a run, or what `measure` returns, not a {type(measured).__name__}.")
    model, revision, step_mode = getattr(measured, "measured_by", None) or (UNKNOWN, None, "auto")
    manifest = Manifest(
        format=FORMAT,
        generation={"model": model, "revision": revision or UNKNOWN, "dataset": "measured"},
        measurement={"steps": step_mode},
    )
    return _UnstoredRun(
        Path("measured"),
        manifest,
        with_verdict_columns(measured.traces).reset_index(drop=True),
        measured.steps,
        model=model,
        dataset="measured",
        model_title=plain_name(Path(model).name),
        dataset_title="measured traces",
        held={"pooled": measured.pooled, "tokens": getattr(measured, "tokens", None)},
    )


def as_runs(measured: Measured | Iterable[Measured]) -> list[Run]:
    """`as_run` of one, or of each of several."""
    if isinstance(measured, Iterable) and not hasattr(measured, "traces"):
        return [as_run(each) for each in measured]
    return [as_run(measured)]  # type: ignore[arg-type]


def require_same_model(run: Run, others: Iterable[Run]) -> None:
    """What is learned from the `others` carries over to the `run` only with its weights and its step mode."""
    for other in others:
        for what, own, given in zip(
            ("model", "revision", "step mode"), run.measured_by, other.measured_by, strict=True
        ):
            if own != given and UNKNOWN not in (own, given):
                raise SareError(
                    f"{other.path} has the {what} {given}, and {run.path} has {own}. They must agree."
                )


def with_verdict_columns(traces: pd.DataFrame) -> pd.DataFrame:
    """Traces that were only measured are ungraded, and each is a problem of its own."""
    correct = traces.get("correct")
    defaults = {"problem_id": traces["id"], "parsed": True, "correct": None, "correct_paper": correct}
    return traces.assign(**{name: value for name, value in defaults.items() if name not in traces})


def first_samples(run: Run) -> Run:
    """The run with one trace of each problem, as in the paper. A scored file keeps all its rows."""
    if "sample" not in run.traces or is_scored(run.manifest):
        return run
    sample = run.traces["sample"].fillna(0)
    traces = run.traces[sample == sample.min()].reset_index(drop=True)
    return replace(run, traces=traces, steps=run.steps[run.steps["id"].isin(traces["id"])])


def by_model[T](results: Mapping[Run, T]) -> dict[str, dict[Run, T]]:
    """`results` by run, grouped under their model's title. No two models of a chapter share one."""
    groups = _grouped(results, lambda run: run.checkpoint)
    return {own[0].model_title: {run: results[run] for run in own} for own in groups}


def first_of_each_model[T](results: Mapping[Run, T]) -> dict[Run, T]:
    """Of some `results` by run, those of each model's first run."""
    return {own[0]: results[own[0]] for own in _grouped(results, lambda run: run.checkpoint)}


def first_only[T](results: Mapping[Run, T]) -> dict[Run, T]:
    """Of some `results` by run, the first alone, or none if there are none."""
    return dict(islice(results.items(), 1))


def told_apart(runs: Iterable[Run]) -> list[Run]:
    """The runs, with titles lengthened until no two models, and no two runs of one model, share one."""
    runs = [replace(run) for run in runs]
    for namesakes in _grouped(runs, lambda run: run.model_title):
        models = _grouped(namesakes, lambda run: run.checkpoint)
        if len(models) > 1:
            for own, title in zip(models, _model_titles([own[0] for own in models]), strict=True):
                for run in own:
                    run.model_title = title
    for namesakes in _grouped(runs, lambda run: (run.checkpoint, run.dataset_title)):
        if len(namesakes) > 1:
            for run, note in zip(namesakes, _differences(namesakes), strict=True):
                run.dataset_title += f" ({note})"
    return runs


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return list(groups.values())


def _model_titles(runs: list[Run]) -> list[str]:
    """With the parent folder or the owner, or else the revision. A longer path could name the user."""
    with_parent = [plain_name("-".join(Path(run.model).parts[-2:])) for run in runs]
    with_revision = [f"{run.model_title}-{plain_name(str(run.checkpoint[1])[:8])}" for run in runs]
    numbered = [f"{run.model_title}-{place}" for place, run in enumerate(runs, 1)]
    return next(titles for titles in (with_parent, with_revision, numbered) if len(set(titles)) == len(runs))


def _differences(runs: list[Run]) -> list[str]:
    """The one short setting that tells the runs apart, or else their order."""
    made: list[dict[str, Any]] = [run.manifest["generation"] | run.manifest["measurement"] for run in runs]
    for name in dict.fromkeys(["prompt", *(name for settings in made for name in settings)]):
        values = [plain_name(str(settings.get(name, "default"))) for settings in made]
        if len(set(values)) == len(runs) and max(map(len, values)) <= 12:
            return [f"{plain_name(name)} {value}" for value in values]
    return [f"run {place}" for place in range(1, len(runs) + 1)]
