"""Run the two model stages into a run's folder, saving work as it finishes."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import pandas as pd

from sare_utils import engine, hardware, prompts
from sare_utils.columns import PROBLEM_COLUMNS, Row
from sare_utils.engine.jobs import Activations
from sare_utils.generation import prompt_form, with_prompts, write_traces
from sare_utils.measurement import read_traces, report_gaps, steps_of
from sare_utils.meter import Meter
from sare_utils.models import LanguageModel
from sare_utils.settings import Settings
from sare_utils.store import RunFolder, write_json

SAVE_SECONDS = 1.0


class Recorder:
    """Adds what a folder lacks for some problems. The caller holds the folder's lock."""

    def __init__(self, lm: LanguageModel, folder: RunFolder, manifest: dict[str, Any], settings: Settings):
        self.lm, self.folder, self.manifest, self.settings = lm, folder, manifest, settings
        self.meter = Meter(lm)
        self.pending: list[Row] = []
        self.saved_at = time.monotonic()

    def record(self, problems: pd.DataFrame, measured: set[str], siblings: Sequence[RunFolder]) -> None:
        """`measured` are the ids that lack nothing. `siblings` differ only in their measure settings."""
        asked = with_prompts(self.lm, problems, self.settings)
        self.manifest["unfinished"] = True
        self._describe(problems)
        self.folder.append({"problems": asked[["id", *PROBLEM_COLUMNS]].to_dict("records")})
        try:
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
        finally:
            self._save()
        self.folder.merge()
        self.manifest["unfinished"] = bool(self.folder.ids("problems") - self.folder.ids("traces"))
        write_json(self.folder.path / "manifest.json", self.manifest)
        report_gaps(self.folder.rows("traces", ["unmeasured", "undefined_steps"]))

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
        own = {"traces": _without_problem(traces), "pending": _without_problem(pending)}
        self.folder.append(own | {"steps": steps, "pooled": pooled})
        now = time.monotonic()
        self.manifest["seconds"] = round(self.manifest.get("seconds", 0) + now - self.saved_at, 2)
        self.saved_at = now
        if traces or pending:
            write_json(self.folder.path / "manifest.json", self.manifest)

    def _describe(self, problems: pd.DataFrame) -> None:
        lm, form = self.lm, prompt_form(self.lm, self.settings.prompt)
        templates = {kind: prompts.template(kind, form) for kind in problems["kind"].unique()}
        self.manifest |= {
            "templates": self.manifest.get("templates", {}) | templates,
            "n_layers": lm.n_layers,
        }
        machine = {
            "device": hardware.describe(lm.device),
            "engine": engine.engine_name(lm),
            "versions": {name: version(name) for name in ("sare-utils", "torch", "transformers")},
        }
        if machine not in self.manifest.setdefault("computed_on", []):
            self.manifest["computed_on"].append(machine)
        write_json(self.folder.path / "manifest.json", self.manifest)


def _without_problem(traces: list[Row]) -> list[Row]:
    return [{name: value for name, value in trace.items() if name not in PROBLEM_COLUMNS} for trace in traces]
