"""The second model stage: read each trace once, and measure its steps."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sare_utils.columns import POOLED_COLUMNS, STEP_COLUMNS, Row
from sare_utils.errors import SareError
from sare_utils.inputs.tool_logs import FAILED
from sare_utils.model import engine
from sare_utils.model.energies import EnergyFunction, checked_functions
from sare_utils.model.engine.jobs import Activations, Transcript
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.meter import Meter, Rows, Split, token_table
from sare_utils.progress import Progress, report_gaps
from sare_utils.settings import MeasureSettings, template_arguments
from sare_utils.text.response import read_response, without_repeated_opener
from sare_utils.text.steps import Alignment, Span, align, token_ends

BLOCK = 1024


@dataclass(frozen=True)
class Measurement:
    """What `measure` gives. It unpacks as `traces, steps, pooled`."""

    traces: pd.DataFrame  # the given rows, with their length and confidence
    steps: pd.DataFrame  # a row for each step
    pooled: pd.DataFrame  # states at two depths, of each step and (step 0) the whole response
    tokens: pd.DataFrame | None = None  # a row for each token, which a detector reads
    measured_by: tuple[str, str | None, str] | None = None  # the model, its revision, and the step mode

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter((self.traces, self.steps, self.pooled))


def measure(
    lm: LanguageModel,
    traces: pd.DataFrame,
    steps: str = MeasureSettings.steps,
    *,
    energies: Mapping[str, EnergyFunction] | None = None,
    tokens: bool = True,
    chat_template_args: dict[str, Any] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Measurement:
    """Energy, depth profile, spectrum and confidence for every step of every trace.

    A trace needs `response`, and `prompt` (the exact text before it), `messages` or `question`. It may
    bring its own `id`, `token_ids` and `steps`. One that cannot be measured says why in `unmeasured`.

    `steps` is the step mode. `energies` names further columns, each a function from one step's hidden
    states, a float32 tensor of (layers, tokens, width), to a number. `tokens` keeps the per-token table.
    `chat_template_args` go to the chat template, and `batch_size` is the most traces at once.
    `progress` shows a bar.
    """
    settings = MeasureSettings(steps=steps, chat_template_args=chat_template_args, batch_size=batch_size)
    functions = checked_functions(energies)
    traces = pd.DataFrame(traces)
    if "response" not in traces or traces.empty:
        raise SareError(
            f"The traces need rows, and a column named response. They have: {list(traces.columns)}."
        )
    if "id" not in traces:
        traces = traces.assign(id=range(len(traces)))
    if traces["id"].isna().any() or traces["id"].duplicated().any():
        raise SareError(
            "Each trace needs an id of its own. Mend the id column, or drop it to number the rows."
        )

    meter, found = Meter(lm, functions), Rows([], [], [], [])

    def collect() -> None:
        for whole, part in zip(found, meter.take(), strict=True):
            whole += part
        if not tokens:
            found.tokens.clear()

    inputs = traces.filter(["id", "response", "prompt", "messages", "question", "token_ids", "steps"])
    if "unmeasured" in traces:  # the mark of a failed request; any other reason is found afresh
        inputs["failed"] = traces["unmeasured"] == FAILED
    rows = inputs.to_dict("records")
    read_traces(lm, rows, settings, meter, lambda: collect() if meter.is_full else None, progress)
    collect()
    order = {trace_id: place for place, trace_id in enumerate(traces["id"])}
    for table in found:
        table.sort(key=lambda row: order[row["id"]])
    report_gaps(found.traces)
    added = pd.DataFrame(found.traces, index=traces.index).drop(columns=[*inputs.columns, "prompt"])
    if "question_tokens" not in traces:  # a detector weighs it
        asked = zip(rows, found.traces, strict=True)
        added["question_tokens"] = [len(lm.encode(_question(given, row["prompt"]))) for given, row in asked]
    return Measurement(
        traces.assign(**{name: column.to_numpy() for name, column in added.items()}),
        pd.DataFrame(found.steps, columns=[*STEP_COLUMNS, *functions]),
        pd.DataFrame(found.pooled, columns=POOLED_COLUMNS),
        token_table(found.tokens).to_pandas() if tokens else None,
        measured_by=(lm.name, lm.revision, settings.steps),
    )


def _question(trace: Row, prompt: str) -> str:
    question = trace.get("question")
    return question if isinstance(question, str) and question else prompt


def read_traces(
    lm: LanguageModel,
    traces: Sequence[Row],
    settings: MeasureSettings,
    meter: Meter,
    on_trace: Callable[[], None],
    show_progress: bool = True,
) -> None:
    """Feed every trace to the meter, by teacher forcing, and give each its exact `prompt`."""
    if not traces:
        return
    engine.engine_name(lm)  # its self-check may speak, and should do so above the bar
    with Progress("Measuring", len(traces), shown=show_progress) as progress:

        def on_read(tokens: int) -> None:
            on_trace()
            progress.add_tokens(tokens)
            progress.update()

        # Tokens and alignments take more memory than the tables, so only a block of them is held.
        for start in range(0, len(traces), BLOCK):
            _read_block(lm, traces[start : start + BLOCK], settings, meter, on_read)


def _read_block(
    lm: LanguageModel,
    block: Sequence[Row],
    settings: MeasureSettings,
    meter: Meter,
    on_read: Callable[[int], None],
) -> None:
    transcripts, ready = [], {}
    for index, given in enumerate(block):
        try:
            trace = given | {"prompt": exact_prompt(lm, given, settings)}
            transcript = transcript_of(lm, index, trace)
            if reason := _why_unreadable(lm, trace, transcript):
                meter.skip(trace, len(transcript.response), reason)
                on_read(0)
                continue
            supplied = _listed(trace.get("steps"))
            split = split_response(lm, transcript.response, settings.steps, supplied, trace["prompt"])
            if "stored_steps" in given:
                split = as_stored(split, given["stored_steps"])
        except SareError as error:
            raise SareError(f"Trace {given['id']}: {error}") from error
        ready[index] = trace, split
        transcripts.append(transcript)

    def measure_one(transcript: Transcript, activations: Activations) -> None:
        meter.add(*ready[transcript.row], activations)
        on_read(len(transcript.response))

    engine.read(lm, transcripts, measure_one, settings.batch_size)


def _why_unreadable(lm: LanguageModel, trace: Row, transcript: Transcript) -> str | None:
    if trace.get("failed"):
        return FAILED
    if transcript.length > lm.context:
        return f"longer than the context of {lm.context} tokens"
    return None if transcript.response else "empty response"


def split_response(
    lm: LanguageModel, ids: list[int], mode: str, supplied: list[str] | None = None, prompt: str = ""
) -> Split:
    if supplied is not None:
        if not all(isinstance(step, str) for step in supplied):
            raise SareError("steps must be a list of texts.")
        supplied = [lm.decode(lm.encode(step)) for step in supplied]
    text, ends = lm.decode(ids), token_ends(ids, lm.decode)
    return Split(text, ends, align(text, ends, mode, supplied, prompt))


def as_stored(split: Split, offsets: list[tuple[int, int]]) -> Split:
    """A trace that is read again keeps its steps, however it would be split today."""
    ends = split.token_ends
    spans = [Span(start, end, bisect_right(ends, start), bisect_right(ends, end)) for start, end in offsets]
    if spans == split.alignment.spans:
        return split
    return split._replace(alignment=Alignment(spans, split.alignment.mode, None))


def _listed(value: object) -> list[Any] | None:
    """A cell's list. pandas leaves NaN where a row has none."""
    return list(value) if isinstance(value, list | tuple | np.ndarray) and len(value) else None


def exact_prompt(lm: LanguageModel, trace: Row, settings: MeasureSettings) -> str:
    response = trace["response"]
    if not isinstance(response, str):
        raise SareError(f"its response must be text, not {response!r}.")
    if isinstance(trace.get("prompt"), str):
        return trace["prompt"]
    messages = _listed(trace.get("messages"))
    if messages is None and not isinstance(trace.get("question"), str):
        raise SareError("it needs a prompt, messages or a question.")
    messages = messages or [{"role": "user", "content": trace["question"]}]
    if messages[-1]["role"] == "assistant" and response.endswith(messages[-1]["content"]):
        messages = messages[:-1]
    thinking = read_response(response).thinking
    arguments = template_arguments(lm.thinking, bool(thinking), settings.chat_template_args)
    return without_repeated_opener(lm.chat_prompt(messages, arguments), response)


def transcript_of(lm: LanguageModel, index: int, trace: Row) -> Transcript:
    response, prompt = trace["response"], trace["prompt"]
    prompt_ids = lm.encode_prompt(prompt)

    given = [int(token) for token in _listed(trace.get("token_ids")) or []]
    if given and all(0 <= token < lm.vocabulary for token in given):
        for ids in (given, given[:-1] if given[-1] in lm.stop_ids else given):
            if lm.decode(ids) == response:
                return Transcript(index, prompt_ids, ids)
    # Alone, a response can gain a leading space that it does not have after its prompt.
    joint = lm.encode_prompt(prompt + response)
    splits_cleanly = joint[: len(prompt_ids)] == prompt_ids
    return Transcript(index, prompt_ids, joint[len(prompt_ids) :] if splits_cleanly else lm.encode(response))
