"""Other tools' logs as plain records: OpenAI-style and vLLM batch jobs, and lm-evaluation-harness."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs.files import Placed, Record, at_row

log = logging.getLogger(__name__)
FAILED = "the request failed"
_HARNESS_VERDICTS = ("exactmatch", "mathverify")


def is_batch(record: Record) -> bool:
    names = record.keys()
    return (
        "customid" in names
        and not names & {"question", "prompt", "messages"}
        and (isinstance(record.get("response"), dict) or bool(names & {"body", "error"}))
    )


def is_harness(record: Record) -> bool:
    return {"docid", "arguments", "resps"} <= record.keys()


def with_thinking(thinking: str | None, answer: str) -> str:
    """The text as a model writes it, before a server takes the thinking out."""
    if not thinking or "</think>" in answer:
        return answer
    return f"<think>\n{thinking.strip()}" + (f"\n</think>\n\n{answer.lstrip()}" if answer.strip() else "")


def text_of(content: Any) -> str:
    """A message's content, which may be a list of typed parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise SareError("a message holds something other than text.")
    return "\n".join(part["text"] for part in content)


def reply_text(message: Record) -> str:
    thinking = message.get("reasoning") or message.get("reasoning_content")
    return with_thinking(thinking, text_of(message.get("content")))


def batch_traces(records: list[Placed], requests: list[Placed]) -> list[Placed]:
    """A trace for each choice of each result, with its request's prompt. A failed request keeps a row."""
    asked = {str(row.get("customid")): row["body"] for _, row in [*requests, *records] if "body" in row}
    results = [(place, row) for place, row in records if "response" in row or "error" in row]
    if not results:
        raise SareError("it holds a batch job's requests. Score the output, and give this as --requests.")
    if not asked:
        raise SareError("a batch job's output holds no prompts. Give its input file as --requests FILE.")
    traces: list[Placed] = []
    for place, result in results:
        with at_row(place):
            name = str(result["customid"])
            if name not in asked:
                raise SareError(f"no request has the custom_id {name!r}.")
            context = _context(asked[name])
            traces += [(place, context | reply) for reply in _replies(name, result)]
    # OpenAI writes failures to a file of their own.
    if unanswered := len(asked.keys() - {str(result["customid"]) for _, result in results}):
        log.warning("%d of %d requests have no result in this file.", unanswered, len(asked))
    return traces


def _context(body: Record) -> Record:
    if "prompt" in body:
        return {"prompt": body["prompt"]}
    turns = body.get("messages") or body["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    return {"messages": system + turns}


def _replies(name: str, result: Record) -> Iterator[Record]:
    response = result.get("response") or {}
    body = response.get("body", response) or {}  # vLLM's own example has no `body`
    choices = body.get("choices") or ([{"text": _output_text(body["output"])}] if body.get("output") else [])
    if result.get("error") or body.get("error") or response.get("status_code", 200) != 200 or not choices:
        yield {"id": name, "failed": True}
        return
    for index, choice in enumerate(choices):
        yield {
            "id": name if len(choices) == 1 else f"{name}-{index}",
            "response": reply_text(choice["message"]) if "message" in choice else choice["text"],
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


def harness_traces(records: list[Placed]) -> list[Placed]:
    """A trace for each response. The log repeats a sample for each filter, and any may find it right."""
    traces: dict[str, Placed] = {}
    for place, sample in records:
        with at_row(place):
            arguments, responses = sample["arguments"], sample["resps"][0]
            prompt = arguments["gen_args_0"]["arg_0"] if isinstance(arguments, dict) else arguments[0][0]
            if not all(isinstance(response, str) for response in responses):
                raise SareError("this task compares likelihoods, and has no generated text to score.")
            verdicts = [float(sample[name]) == 1 for name in _HARNESS_VERDICTS if name in sample]
            for index, response in enumerate(responses):
                trace = {
                    "id": f"{sample['docid']}" + (f"-{index}" if len(responses) > 1 else ""),
                    # For a chat API, the harness logs its messages as JSON in a list of one.
                    "prompt": prompt if isinstance(prompt, str) else json.loads(prompt[0]),
                    "response": response,
                    "gold": sample.get("target"),
                }
                _, trace = traces.setdefault(json.dumps(trace), (place, trace))
                if verdicts and len(responses) == 1:  # of several responses, the verdict is a vote's
                    trace["is_correct"] = trace.get("is_correct", False) or any(verdicts)
    return list(traces.values())
