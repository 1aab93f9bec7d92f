"""Run the two model stages into a run's folder, saving work as it finishes."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib.metadata import version

import pandas as pd

from sare_utils.columns import PROBLEM_COLUMNS, Row
from sare_utils.errors import SareError
from sare_utils.inputs.problems import digest
from sare_utils.model import engine, hardware
from sare_utils.model.failed_attempts import FailedAttempts
from sare_utils.model.generation import prompt_form, with_prompts, write_traces
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.live_meter import LiveMeter
from sare_utils.model.measurement import exact_prompt, read_traces
from sare_utils.model.meter import Meter, token_table
from sare_utils.runs.identity import Sample, Stored
from sare_utils.runs.rereading import read_again
from sare_utils.settings import GenerateSettings
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.manifest import Machine, Manifest, is_scored
from sare_utils.text import prompts
from sare_utils.text.verdicts import grader_stamp

_COMPARED_PROMPTS = 64


class Recorder:
    """Adds what a folder lacks for some problems. The caller holds the folder's lock."""

    def __init__(self, lm: LanguageModel, folder: RunFolder, manifest: Manifest, settings: GenerateSettings):
        self.lm, self.folder, self.manifest, self.settings = lm, folder, manifest, settings
        self.meter = Meter(lm)
        self.pending: list[Row] = []
        self.failed = FailedAttempts()
        self.writer = ThreadPoolExecutor(1)
        self.saving: Future[None] | None = None
        self.saved_at = time.monotonic()

    def record(self, problems: pd.DataFrame, measured: set[str], siblings: Sequence[RunFolder]) -> None:
        """`measured` are the ids that lack nothing. `siblings` differ only in their measure settings."""
        asked = with_prompts(self.lm, problems, self.settings)
        form = prompt_form(self.lm, self.settings.prompt)
        templates = {kind: prompts.template(kind, form) for kind in problems["kind"].unique()}
        self.manifest["templates"] = self.manifest.get("templates", {}) | templates
        with self._saving():
            self.folder.append({"problems": asked[["id", *PROBLEM_COLUMNS]].to_dict("records")})
            folders = [*siblings, self.folder]
            written, stored = self._written(folders), self.folder.ids("traces")
            if set(asked["id"]) - set(written):
                live = LiveMeter(self.lm, self.meter, self.settings.steps)
                self.failed = FailedAttempts(row for each in folders for row in each.rows("failed_attempts"))
                write_traces(
                    self.lm, asked, self.settings, self._on_trace, self._on_pass, written, live, self.failed
                )
                self._save()
                self.folder.merge()
                measured = measured | (self.folder.ids("traces") - stored)
                written |= self._written([self.folder])
            left = asked[~asked["id"].isin(measured)]
            traces = [written[i] | {"prompt": p} for i, p in zip(left["id"], left["prompt"], strict=True)]
            unread = [trace for trace in traces if trace["id"] not in stored]
            read_traces(self.lm, unread, self.settings, self.meter, self._on_pass)
            self._save()
            # A shared copy has its traces' steps, but neither their pooled states nor their tokens.
            read_again(self.lm, self.folder, [each for each in traces if each["id"] in stored], self.settings)

    def score(self, given: pd.DataFrame, measured: set[str]) -> None:
        """Measure the rows of `load_traces` that are not `measured` yet."""
        traces = given[~given["id"].isin(measured)].to_dict("records")
        for trace in traces:
            asked = trace["question"] or trace["prompt"] or "".join(m["content"] for m in trace["messages"])
            trace |= {"failed": bool(trace["unmeasured"]), "question_tokens": len(self.lm.encode(asked))}
            trace["prompt_given"] = bool(trace["prompt"])
        with self._saving():
            read_traces(self.lm, traces, self.settings, self.meter, self._on_pass)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        machine: Machine = {
            "device": hardware.describe(self.lm.device),
            "engine": engine.engine_name(self.lm),
            "versions": {name: version(name) for name in ("sare-utils", "torch", "transformers")},
        }
        if machine not in self.manifest.setdefault("computed_on", []):
            self.manifest["computed_on"].append(machine)
        self.manifest |= {"unfinished": True, "n_layers": self.lm.n_layers}
        self.manifest["chat_digest"] = _chat_digest(self.lm, self.settings)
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
            row["id"]: {"grader": None} | row
            for folder in folders
            for name in ("pending", "traces")
            for row in folder.rows(name)
        }

    def _on_trace(self, trace: Row, is_measured: bool) -> None:
        if not is_measured:
            self.pending.append(trace)
        self._on_pass()

    def _on_pass(self) -> None:
        if self.meter.is_time_to_save:
            self._begin_saving()

    def _save(self) -> None:
        self._begin_saving()
        self._finish_saving()

    def _finish_saving(self) -> None:
        if self.saving:
            wait([self.saving])  # if this is interrupted, the next call waits on
            saving, self.saving = self.saving, None
            saving.result()

    def _begin_saving(self) -> None:
        """The files are written by another thread, so that a GPU does not wait for the disk."""
        self._finish_saving()
        traces, steps, pooled, tokens = self.meter.take()
        pending, self.pending = self.pending, []
        # A trace that was read from a folder keeps the grader that it had there.
        traces, pending = ([{"grader": grader_stamp()} | row for row in rows] for rows in (traces, pending))
        apart = (*PROBLEM_COLUMNS, "context", "messages", "steps", "failed")
        tables = {"traces": _without(traces, apart), "pending": _without(pending, apart)}
        tables["failed_attempts"] = self.failed.take()
        if is_scored(self.manifest):  # the exact prompt is known only once a trace is read
            tables["problems"] = [{name: row[name] for name in ("id", *PROBLEM_COLUMNS)} for row in traces]
        now = time.monotonic()
        self.manifest["seconds"] = round(self.manifest.get("seconds", 0) + now - self.saved_at, 2)
        self.saved_at = now

        def write(manifest: Manifest) -> None:
            self.folder.append(tables | {"steps": steps, "pooled": pooled, "tokens": token_table(tokens)})
            write_json(self.folder.path / "manifest.json", manifest)

        if any(tables.values()):
            self.saving = self.writer.submit(write, self.manifest.copy())


def require_same_prompts(
    lm: LanguageModel, stored: Stored, sample: Sample, settings: GenerateSettings
) -> None:
    """A chat template's text can change under a run, with the tokenizer's files or the library's version."""
    before = {row["id"]: row["prompt"] for row in RunFolder(stored.path).rows("problems", ["id", "prompt"])}
    rows, now = (
        sample.rows[sample.rows["id"].isin(before)].head(_COMPARED_PROMPTS),
        _chat_digest(lm, settings),
    )
    if is_scored(stored.manifest):
        fresh = [exact_prompt(lm, row, settings) for row in rows.to_dict("records")]
    else:
        fresh = with_prompts(lm, rows, settings)["prompt"].tolist() if len(rows) else []
    if stored.manifest.get("chat_digest", now) != now or fresh != [before[each] for each in rows["id"]]:
        raise SareError(
            f"The run in {stored.path} was made with another prompt than the chat template gives now, so it "
            "cannot be extended. It is kept as it is. Choose another output folder, or move that run away."
        )


def _chat_digest(lm: LanguageModel, settings: GenerateSettings) -> str:
    return digest(lm.chat_prompt([{"role": "user", "content": "?"}], settings.chat_template_args))


def _without(traces: list[Row], names: Sequence[str]) -> list[Row]:
    return [{name: value for name, value in trace.items() if name not in names} for trace in traces]
