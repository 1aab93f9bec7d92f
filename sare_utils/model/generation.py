"""The first model stage: problems in, graded traces out."""

from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import pandas as pd

from sare_utils.columns import Row
from sare_utils.errors import SareError
from sare_utils.inputs.problems import as_problems, digest
from sare_utils.model import engine
from sare_utils.model.engine.jobs import Activations, Decoding, Request
from sare_utils.model.engine.kv_cache import common_start
from sare_utils.model.engine.sampling import Sampler
from sare_utils.model.failed_attempts import FailedAttempts
from sare_utils.model.language_model import LanguageModel
from sare_utils.model.live_meter import LiveMeter
from sare_utils.progress import Progress
from sare_utils.settings import PAPER_LIMIT, GenerateSettings
from sare_utils.store.samples import with_samples
from sare_utils.text import prompts
from sare_utils.text.verdicts import graded_columns

# The truncation guard watches this many first problems. Fewer than half as many tell nothing.
WATCHED = 16
THINKING_TOKENS = 1000  # a first guess at a thinking trace's length


def generate(
    lm: LanguageModel,
    problems: pd.DataFrame,
    temperature: float = GenerateSettings.temperature,
    top_p: float = GenerateSettings.top_p,
    max_new_tokens: int | None = None,
    retries: int = GenerateSettings.retries,
    seed: int = GenerateSettings.seed,
    *,
    prompt: str = GenerateSettings.prompt,
    think: bool = False,
    samples: int = 1,
    chat_template_args: dict[str, Any] | None = None,
    allow_truncation: bool = False,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """Graded traces for a table of problems, in its order. It needs a `question`, and may have a `gold`.

    `temperature` and `top_p` decide the sampling, and 0 is greedy. `seed` decides every draw. A response
    may have `max_new_tokens`, and one with no final answer is tried `retries` more times. `prompt` names a
    form, or is a text holding {question}. `think` turns thinking on. Each problem gets `samples` traces.
    `chat_template_args` go to the chat template. `allow_truncation` carries on though most traces hit the
    limit, and `batch_size` is the most sequences at once.
    """
    settings = GenerateSettings(
        temperature=temperature,
        top_p=top_p,
        max_new_tokens=max_new_tokens,
        retries=retries,
        seed=seed,
        prompt=prompt,
        think=think,
        samples=samples,
        chat_template_args=chat_template_args,
        allow_truncation=allow_truncation,
        batch_size=batch_size,
    ).suited_to(lm.thinking)
    asked = with_prompts(lm, with_samples(as_problems(problems, prompt), settings), settings)
    rows: dict[str, Row] = {}
    write_traces(lm, asked, settings, lambda row, _: rows.update({row["id"]: row}))
    return pd.DataFrame([rows[each] for each in asked["id"]])


def prompt_form(lm: LanguageModel, prompt: str) -> str:
    if prompt != "auto":
        return prompt
    return "one-shot" if lm.wants_example else "zero-shot"


def with_prompts(lm: LanguageModel, problems: pd.DataFrame, settings: GenerateSettings) -> pd.DataFrame:
    """The problems, each with its exact `prompt`."""
    if problems.empty:
        raise SareError("There are no problems to solve.")
    form = prompt_form(lm, settings.prompt)
    turns = [
        prompts.user_turn(
            p["question"], p["kind"], form, list(p["choices"]), p.get("context"), p.get("other_columns")
        )
        for p in problems.to_dict("records")
    ]
    texts = [lm.chat_prompt([{"role": "user", "content": t}], settings.chat_template_args) for t in turns]
    return problems.drop(columns="other_columns", errors="ignore").assign(prompt=texts)


def write_traces(
    lm: LanguageModel,
    asked: pd.DataFrame,
    settings: GenerateSettings,
    on_trace: Callable[[Row, bool], None],
    on_pass: Callable[[], None] = lambda: None,
    skip: Collection[str] = (),
    live: LiveMeter | None = None,
    failed: FailedAttempts | None = None,
) -> None:
    """Hand over each trace as it finishes, for all rows of `with_prompts` whose id is not in `skip`.

    `on_trace` also learns whether `live` could measure the trace from the states that decoding computed.
    Each trace begins after its attempts that `failed` holds, and new failures are added there.
    """
    problems = dict(enumerate(asked.to_dict("records")))
    watched, failed = set(asked["id"].head(WATCHED)), failed or FailedAttempts()
    _refuse_truncation(watched, failed, settings)
    problems = {index: problem for index, problem in problems.items() if problem["id"] not in skip}
    # Greedy decoding would only repeat itself.
    attempts = 1 + settings.retries * (settings.temperature > 0)
    most_tokens = settings.max_new_tokens or PAPER_LIMIT
    queue: deque[Request] = deque()

    def attempt(index: int, prompt: list[int], number: int) -> Request:
        limit = min(most_tokens, lm.context - len(prompt))
        return Request(index, prompt, limit, int(digest([problems[index]["id"], number]), 16), number)

    def on_finish(request: Request, ids: list[int], activations: Activations | None) -> None:
        problem, response = problems[request.row], lm.decode(ids)
        graded = graded_columns(problem, response)
        parsed = graded["parsed"]
        reason = "stop" if len(ids) < request.limit else "length"
        if reason == "length" and request.limit < most_tokens:
            reason = "context"
        if parsed or request.attempt == attempts or request.limit <= 0:
            ending = {"attempts": request.attempt, "finish_reason": reason}
            trace = problem | {"response": response, "token_ids": ids} | ending | graded
            trace["question_tokens"] = len(lm.encode(problem["question"]))
            on_trace(trace, bool(live and activations and ids and live.finish(trace, request, activations)))
            progress.retries.end(request.row)
            progress.update()
            return
        failed.add(problem["id"], request.attempt, reason)
        _refuse_truncation(watched, failed, settings)
        progress.retries.add_failure(request.row, len(ids), attempts - request.attempt)
        # A retry goes first, or the last problems' retries would run on alone at the end.
        queue.appendleft(attempt(request.row, request.prompt, request.attempt + 1))

    def on_tokens(count: int) -> None:
        progress.add_tokens(count)
        on_pass()

    engine.engine_name(lm)  # its self-check may speak, and should do so above the bar
    encoded = {text: lm.encode_prompt(text) for text in {problem["prompt"] for problem in problems.values()}}
    shared = len(common_start(list(encoded.values()) or [[]]))
    prompt_tokens = sum(len(ids) - shared for ids in encoded.values())
    with Progress("Generating", len(problems), most_tokens, prompt_tokens) as progress:
        for index, problem in problems.items():
            request = attempt(index, encoded[problem["prompt"]], failed.next_attempt(problem["id"]))
            if request.limit > 0:
                queue.append(request)
            else:
                on_finish(request, [], None)
        sampler = Sampler(settings.temperature, settings.top_p)
        job = Decoding(queue, sampler, lm.stop_ids, on_finish, on_tokens, settings.batch_size)
        job.on_prefill = progress.add_prompt_tokens
        if settings.think:
            job.expected_tokens = THINKING_TOKENS
        if live:
            job.keep_activations, job.on_partial = True, live.take_ended_steps
        engine.decode(lm, job)


def _refuse_truncation(watched: set[str], failed: FailedAttempts, settings: GenerateSettings) -> None:
    truncated = len(watched & failed.cut_off_at_first)
    if 2 * truncated > len(watched) >= WATCHED // 2 and not settings.allow_truncation:
        raise SareError(
            f"{truncated} of the first {len(watched)} traces hit the limit of "
            f"{settings.max_new_tokens or PAPER_LIMIT} tokens with no final answer, and each would be tried "
            f"{settings.retries} more times. Raise --max-new-tokens (a thinking model needs thousands), or "
            "carry on with --allow-truncation."
        )
