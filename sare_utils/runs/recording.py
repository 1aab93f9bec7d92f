"""Run the two model stages into a run's folder, saving work as it finishes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

import pandas as pd

from sare_utils.columns import PROBLEM_COLUMNS, Row
from sare_utils.model import engine, hardware
from sare_utils.model.engine.jobs import Activations
from sare_utils.model.generation import prompt_form, with_prompts, write_traces
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.measurement import read_traces, steps_of
from sare_utils.model.meter import Meter
from sare_utils.settings import Settings
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.manifest import Manifest, is_scored
from sare_utils.text import prompts

SAVE_SECONDS = 1.0


class Recorder:
    """Adds what a folder lacks for some problems. The caller holds the folder's lock."""

    def __init__(self, lm: LanguageModel, folder: RunFolder, manifest: Manifest, settings: Settings):
        self.lm, self.folder, self.manifest, self.settings = lm, folder, manifest, settings
        self.meter = Meter(lm)
        self.pending: list[Row] = []
        self.saved_at = time.monotonic()

    def record(self, problems: pd.DataFrame, measured: set[str], siblings: Sequence[RunFolder]) -> None:
        """`measured` are the ids that lack nothing. `siblings` differ only in their measure settings."""
        asked = with_prompts(self.lm, problems, self.settings)
        form = prompt_form(self.lm, self.settings.prompt)
        templates = {kind: prompts.template(kind, form) for kind in problems["kind"].unique()}
        self.manifest["templates"] = self.manifest.get("templates", {}) | templates
        with self._saving():
            self.folder.append({"problems": asked[["id", *PROBLEM_COLUMNS]].to_dict("records")})
            written = self._written([*siblings, self.folder])
            if set(asked["id"]) - set(written):
                write_traces(self.lm, asked, self.settings, self._on_trace, self._on_pass, written, True)
                self._save()
                self.folder.merge()
                measured = measured | (self.folder.ids("traces") - set(written))
                written |= self._written([self.folder])
            left = asked[~asked["id"].isin(measured)]
            traces = [written[i] | {"prompt": p} for i, p in zip(left["id"], left["prompt"], strict=True)]
            read_traces(self.lm, traces, self.settings, self.meter, self._on_pass)

    def score(self, given: pd.DataFrame, measured: set[str]) -> None:
        """Measure the rows of `load_traces` that are not `measured` yet."""
        traces = given[~given["id"].isin(measured)].to_dict("records")
        for trace in traces:
            asked = trace["question"] or trace["prompt"] or "".join(m["content"] for m in trace["messages"])
            trace |= {"failed": bool(trace["unmeasured"]), "question_tokens": len(self.lm.encode(asked))}
        with self._saving():
            read_traces(self.lm, traces, self.settings, self.meter, self._on_pass)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        machine = {
            "device": hardware.describe(self.lm.device),
            "engine": engine.engine_name(self.lm),
            "versions": {name: version(name) for name in ("sare-utils", "torch", "transformers")},
        }
        if machine not in self.manifest.setdefault("computed_on", []):
            self.manifest["computed_on"].append(machine)
        self.manifest |= {"unfinished": True, "n_layers": self.lm.n_layers}
        write_json(self.folder.path / "manifest.json", self.manifest)
        try:
            yield
        finally:
            self._save()
        self.folder.merge()
        self.manifest["unfinished"] = self.folder.is_unfinished
        write_json(self.folder.path / "manifest.json", self.manifest)

    @staticmethod
    def _written(folders: Sequence[RunFolder]) -> dict[str, Row]:
        return {
            row["id"]: row
            for folder in folders
            for name in ("pending", "traces")
            for row in folder.rows(name)
        }

    def _on_trace(self, trace: Row, activations: Activations | None) -> None:
        """Decoding computed the states that measuring needs. Where it kept them, no second pass is run."""
        if activations is None or not trace["token_ids"]:
            self.pending.append(trace)
        else:
            self.meter.add(trace, *steps_of(self.lm, trace["token_ids"], self.settings.steps), activations)
        self._on_pass()

    def _on_pass(self) -> None:
        if self.meter.is_full or time.monotonic() - self.saved_at > SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        traces, steps, pooled = self.meter.take()
        pending, self.pending = self.pending, []
        apart = (*PROBLEM_COLUMNS, "messages", "steps", "failed")
        tables = {"traces": _without(traces, apart), "pending": _without(pending, apart)}
        if is_scored(self.manifest):  # the exact prompt is known only once a trace is read
            tables["problems"] = [{name: row[name] for name in ("id", *PROBLEM_COLUMNS)} for row in traces]
        self.folder.append(tables | {"steps": steps, "pooled": pooled})
        now = time.monotonic()
        self.manifest["seconds"] = round(self.manifest.get("seconds", 0) + now - self.saved_at, 2)
        self.saved_at = now
        if traces or pending:
            write_json(self.folder.path / "manifest.json", self.manifest)


def _without(traces: list[Row], names: Sequence[str]) -> list[Row]:
    return [{name: value for name, value in trace.items() if name not in names} for trace in traces]
