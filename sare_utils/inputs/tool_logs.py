"""Other tools' logs as plain records: OpenAI-style and vLLM batch jobs, and lm-evaluation-harness."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs.cells import as_list
from sare_utils.inputs.messages import reply_text
from sare_utils.inputs.records import Placed, Record, at_row
from sare_utils.text.response import read_response, with_thinking

log = logging.getLogger(__name__)
FAILED = "the request failed"
# Formats that are not read, each by fields that only it has together.
_OTHER_FORMATS = [
    ({"eval.task", "status"}, "an Inspect log"),
    ({"epoch", "input", "target", "output.choices"}, "an Inspect log"),
    ({"custom_id", "result.type"}, "the results of an Anthropic batch"),
    ({"custom_id", "params.messages"}, "the requests of an Anthropic batch"),
    ({"recordId", "modelInput"}, "an Amazon Bedrock batch"),
    ({"response.candidates"}, "the results of a Gemini batch"),
]
# The harness's metrics: those that compare an answer with the target, those that judge in another way,
# and those of tasks that have no right answer.
_MATCHES = ("exact_match", "math_verify", "em", "acc")
_OWN_VERDICTS = ("prompt_level_strict_acc", "pass@1", "pass_at_1")
_OVERLAPS = re.compile(r"bleu|rouge|chrf|meteor|^ter$")


def refuse_other_formats(record: Record) -> None:
    """Name the format of a log that is not read, from its first `record`."""
    objects = {name: cell for name, cell in record.items() if isinstance(cell, dict)}
    found = {*record, *(f"{name}.{field}" for name, cell in objects.items() for field in cell)}
    for fields, name in _OTHER_FORMATS:
        if fields <= found:
            raise SareError(
                f"it is {name}, a format that is not read. "
                "Save a table with a row for each trace, and the columns question, response and gold."
            )


def is_batch(record: Record) -> bool:
    """Whether `record` is a request or a result of a batch job."""
    names = record.keys()
    return (
        "custom_id" in names
        and not names & {"question", "prompt", "messages"}
        and (isinstance(record.get("response"), dict) or bool(names & {"body", "error"}))
    )


def is_harness(record: Record) -> bool:
    """Whether `record` is a sample that lm-evaluation-harness logged."""
    return {"doc_id", "arguments", "resps"} <= record.keys()


def batch_traces(records: Iterable[Placed], requests: Iterable[Placed]) -> list[Placed]:
    """A trace for each choice in the `records`, with its prompt from `requests`. A failed one keeps a row."""
    asked = {str(row.get("custom_id")): row["body"] for _, row in requests if "body" in row}
    replies: list[Placed] = []
    for place, row in records:  # one at a time, since log-probabilities take far more memory than the text
        with at_row(place):
            if "body" in row:
                asked[str(row["custom_id"])] = row["body"]
            if "response" in row or "error" in row:
                replies += [(place, reply) for reply in _replies(row)]
    if not replies:
        raise SareError("it holds a batch job's requests. Score the output, and give this as --requests.")
    if not asked:
        raise SareError("a batch job's output holds no prompts. Give its input file as --requests FILE.")
    for place, reply in replies:
        with at_row(place):
            if reply["custom_id"] not in asked:
                raise SareError(f"no request has the custom_id {reply['custom_id']!r}.")
            reply |= _context(asked[reply["custom_id"]])
    # OpenAI writes failures to a file of their own.
    if unanswered := len(asked.keys() - {reply["custom_id"] for _, reply in replies}):
        log.warning("%d of %d requests have no result in this file.", unanswered, len(asked))
    return replies


def _context(body: Record) -> Record:
    if body.get("prompt") is not None:
        return {"prompt": body["prompt"]}
    turns = body.get("messages") or body["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    return {"messages": system + turns}


def _replies(result: Record) -> Iterator[Record]:
    name, response = str(result["custom_id"]), result.get("response") or {}
    body = response.get("body", response) or {}  # vLLM's own example has no `body`
    choices = body.get("choices") or ([{"text": _output_text(body["output"])}] if body.get("output") else [])
    if result.get("error") or body.get("error") or response.get("status_code", 200) != 200 or not choices:
        yield {"custom_id": name, "id": name, "failed": True}
        return
    for index, choice in enumerate(choices):
        yield {
            "custom_id": name,
            "id": name if len(choices) == 1 else f"{name}-{index}",
            "response": reply_text(choice),
            "token_ids": choice.get("token_ids"),
            "model": body.get("model"),
        }


def _output_text(items: list[Record]) -> str:
    """The Responses endpoint lists thinking and messages as items."""
    parts = [part for item in items for part in item.get("content") or []]
    thinking, answer = (
        "\n".join(part["text"] for part in parts if part["type"] == kind)
        for kind in ("reasoning_text", "output_text")
    )
    return with_thinking(thinking, answer)


def harness_traces(records: Iterable[Placed]) -> list[Placed]:
    """A trace for each response in the `records`. A sample comes once a filter, and any may pass it."""
    samples = []
    for place, record in records:
        with at_row(place):
            samples.append((place, _sample(record)))
    # On several GPUs, a process with fewer requests than the others makes its last one again.
    repeats: dict[str, int] = {}
    for _, sample in samples:
        count = len(sample["responses"])
        repeats[sample["task"]] = min(count, repeats.get(sample["task"], count))
    # A task with no right answer sets every target to 0.
    has_targets = any(sample["is_matched"] or str(sample["gold"]) != "0" for _, sample in samples)

    traces: dict[str, Placed] = {}
    for place, sample in samples:
        responses = sample["responses"][: repeats[sample["task"]]]
        for index, response in enumerate(responses):
            trace = {
                "id": sample["id"] if len(responses) == 1 else f"{sample['id']}-{index}",
                "prompt": sample["prompt"],
                "response": response,
                "gold": sample["gold"] if has_targets else None,
                "aliases": sample["aliases"],
                "from_harness": True,
            }
            _, trace = traces.setdefault(json.dumps(trace), (place, trace))
            if sample["verdicts"] and len(responses) == 1:  # of several responses, the verdict is a vote's
                trace["is_correct"] = trace.get("is_correct", False) or any(sample["verdicts"])
    _warn_of_stripped_thinking([trace for _, trace in traces.values()])
    return list(traces.values())


def _sample(record: Record) -> Record:
    arguments, responses = record["arguments"], record["resps"][0]
    request = list(arguments["gen_args_0"].values()) if isinstance(arguments, dict) else arguments[0]
    if not all(isinstance(response, str) for response in responses):
        raise SareError("this task compares likelihoods, and has no generated text to score.")
    matches, own = (
        [record[name] == 1 for name in names if isinstance(record.get(name), int | float)]
        for names in (_MATCHES, _OWN_VERDICTS)
    )
    has_gold = bool(matches) or not (own or any(map(_OVERLAPS.search, record)))
    gold, *aliases = _targets(record.get("target") if has_gold else None)
    return {
        "id": str(record["doc_id"]),
        # The log does not name its task, but files that were joined may hold several.
        "task": json.dumps([request[1:], list(record.get("doc", ()))]),
        # For a chat API, the harness logs its messages as JSON in a list of one.
        "prompt": request[0] if isinstance(request[0], str) else json.loads(request[0][0]),
        "responses": responses,
        "gold": gold,
        "aliases": aliases,
        "is_matched": bool(matches),
        "verdicts": matches or own,
    }


def _targets(target: Any) -> list[Any]:
    """Several right answers are logged as a printed list."""
    listed = as_list(target)
    return listed if listed and all(isinstance(each, str) for each in listed) else [target]


def _warn_of_stripped_thinking(traces: list[Record]) -> None:
    prompts_are_text = all(isinstance(trace["prompt"], str) for trace in traces)
    if prompts_are_text and all(read_response(t["response"], t["prompt"]).is_cut_off for t in traces):
        log.warning(
            "No response ends its thinking. If the harness ran with think_end_token, it removed the thinking "
            "before it wrote this log, and only the text after it can be measured. Run it without."
        )
