"""The prompts that a detector's training traces were read after, and new traces put into them."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import pandas as pd

from sare_utils.columns import Row
from sare_utils.inputs.problems import digest
from sare_utils.text.problem_text import fill
from sare_utils.text.response import without_repeated_opener

DEFAULT_KIND = "number"
_MOST = 0.8  # of a prompt's characters
_TELLING = 8  # characters in common with a prompt, which chance would not give


class Prompt(NamedTuple):
    """The exact text on either side of a question, with the chat template's own."""

    before: str
    after: str
    shows_options: bool  # whether a question's options follow it


Prompts = dict[str, Prompt | None]  # by kind of answer, the commonest first


def training_prompts(traces: pd.DataFrame, chat_digests: Collection[str | None] = ()) -> Prompts:
    """For each kind of answer, the prompt that most of its questions share.

    It is None if they share none, or only the chat template's text, which the runs' `chat_digests` name.
    """
    by_kind: dict[str, dict[str, Prompt | None]] = {}
    for trace in traces.filter(["kind", "question", "choices", "prompt", "problem_id"]).to_dict("records"):
        by_kind.setdefault(own_kind(trace), {})[trace["problem_id"]] = _prompt_around(trace)
    prompts: Prompts = {}
    for kind, found in sorted(by_kind.items(), key=lambda item: -len(item[1])):
        ((commonest, count),) = Counter(found.values()).most_common(1)
        # A prompt that few questions share holds some of their own text, such as a passage.
        is_shared = count > max(1, len(found) / 2)
        is_bare = commonest and digest(f"{commonest.before}?{commonest.after}") in chat_digests
        prompts[kind] = commonest if is_shared and not is_bare else None
    return prompts


def _prompt_around(trace: Row) -> Prompt | None:
    prompt = text_of(trace, "prompt")
    for shows_options in (True, False):
        question = asked(trace, shows_options)
        if question and question in prompt:
            before, _, after = prompt.rpartition(question)
            return Prompt(before, after, shows_options)
    return None


def in_training_prompts(traces: pd.DataFrame, prompts: Prompts) -> pd.DataFrame:
    """The `traces`, with a `prompt` for each bare question, and a `question` for each training prompt."""
    if not any(prompts.values()):
        return traces
    filled = [_completed(trace, prompts.get(kind_for(trace, prompts))) for trace in traces.to_dict("records")]
    return traces.assign(**dict(pd.DataFrame(filled, traces.index, dtype=object).items()))


def _completed(trace: Row, prompt: Prompt | None) -> Row:
    given = {
        name: trace[name] if isinstance(trace.get(name), str) else None for name in ("question", "prompt")
    }
    turns = trace["messages"] if pd.api.types.is_list_like(trace.get("messages")) else []
    if prompt is None:
        return given
    if given["prompt"] is None and not len(turns) and given["question"]:
        text = prompt.before + asked(trace, prompt.shows_options) + prompt.after
        return given | {"prompt": without_repeated_opener(text, text_of(trace, "response"))}
    # A detector weighs the question's length and numbers, and must know a training question again.
    texts = (
        [given["prompt"]]
        if given["prompt"]
        else [turn["content"] for turn in turns if turn["role"] == "user"]
    )
    return given | {"question": given["question"] or (_question_in(texts[-1], prompt) if texts else None)}


def _question_in(text: str, prompt: Prompt) -> str | None:
    """What is left of a whole prompt, or of a user's turn, without the training `prompt`'s words."""
    before, after = prompt.before, prompt.after
    start = next((size for size in range(len(before), 0, -1) if text.startswith(before[-size:])), 0)
    end = next((size for size in range(len(after), 0, -1) if text.endswith(after[:size])), 0)
    return (text[start : len(text) - end].strip() or None) if start + end >= _TELLING else None


def has_training_prompt(trace: Row, prompts: Prompts) -> bool:
    """Whether the `trace`'s prompt holds most of a training one. A line, such as a date, may differ."""
    given = text_of(trace, "prompt")
    for prompt in filter(None, prompts.values()):
        lines = [line.strip() for line in f"{prompt.before}\n{prompt.after}".splitlines()]
        if sum(len(line) for line in lines if line in given) >= _MOST * sum(map(len, lines)):
            return True
    return False


def kind_for(trace: Row, prompts: Prompts) -> str:
    """The `trace`'s kind of answer if training had it, and else training's commonest."""
    kind = own_kind(trace)
    return kind if kind in prompts else next(iter(prompts), kind)


def own_kind(trace: Row) -> str:
    return text_of(trace, "kind") or DEFAULT_KIND


def asked(trace: Row, with_options: bool = True) -> str:
    """The question as a prompt shows it. Empty if the `trace` has only a prompt."""
    question = text_of(trace, "question")
    return question and fill("{question}", question, choices_of(trace) if with_options else [], None, {})


def choices_of(trace: Row) -> list[str]:
    return list(trace["choices"]) if pd.api.types.is_list_like(trace.get("choices")) else []


def text_of(trace: Row, column: str) -> str:
    """pandas leaves None or NaN where a row has no text."""
    return trace[column] if isinstance(trace.get(column), str) else ""
