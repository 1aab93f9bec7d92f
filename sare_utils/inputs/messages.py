"""Chat turns in the forms that tools write them: OpenAI's, ShareGPT's, and with thinking kept apart."""

from typing import Any

from sare_utils.errors import SareError
from sare_utils.inputs.cells import nested
from sare_utils.inputs.records import Record
from sare_utils.text.response import with_thinking

_SPEAKERS = {"developer": "system", "human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "model", "bot", "ai"), "assistant"
)
_THINKING_FIELDS = ("reasoning", "reasoning_content", "thinking", "thought")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text")
_TEXT_FIELDS = ("content", "value", "text", "generated_text", "response", "completion", "output")


def turns(cell: Any) -> list[Record]:
    """The turns in a `cell`, each with a `role`, its `content` as text, and any `thinking`."""
    given = nested(cell) or []
    if isinstance(given, dict):  # a list for each field, as a `datasets.Sequence` is stored
        given = [dict(zip(given, fields, strict=True)) for fields in zip(*given.values(), strict=True)]
    found: list[Record] = []
    for message in given:
        speaker = str(message.get("role") or message["from"])
        turn = {"role": _SPEAKERS.get(speaker.lower(), speaker.lower())} | _said(message)
        if found and found[-1]["role"] == turn["role"] == "assistant" and not found[-1]["content"]:
            turn["thinking"] = "\n\n".join(filter(None, [found.pop()["thinking"], turn["thinking"]]))
        found.append(turn)
    return found


def is_conversation(cell: Any) -> bool:
    """Whether a `cell` is a list of turns that are not all the assistant's."""
    if not isinstance(cell, list) or not cell or not all(isinstance(item, dict) for item in cell):
        return False
    speakers = [str(item.get("role") or item.get("from") or "assistant").lower() for item in cell]
    return any(_SPEAKERS.get(speaker, speaker) != "assistant" for speaker in speakers)


def without_thinking(conversation: list[Record]) -> list[Record]:
    """The results of `turns`, as a chat template takes them."""
    return [{"role": turn["role"], "content": turn["content"]} for turn in conversation]


def reply_text(reply: Any) -> str:
    """A `reply` that is text or one message, with its thinking put back."""
    if isinstance(reply, list | bytes):
        raise SareError(f"a response must be text or a message, not a {type(reply).__name__}.")
    if not isinstance(reply, dict):
        return "" if reply is None else str(reply)
    message = reply.get("message") or reply
    if not message.keys() & {*_TEXT_FIELDS, *_THINKING_FIELDS, "role"}:
        raise SareError(f"a response must be text or a message, not an object with {', '.join(reply)}.")
    said = _said(message)
    return with_thinking(said["thinking"], said["content"])


def _said(message: Record) -> Record:
    content = next((message[name] for name in _TEXT_FIELDS if message.get(name) is not None), "")
    thoughts = [message[name] for name in _THINKING_FIELDS if message.get(name)][:1]
    if isinstance(content, list):
        thoughts += [_part_text(part) for part in content if part.get("type") in _THINKING_PARTS]
        content = "\n".join(_part_text(part) for part in content if part.get("type") not in _THINKING_PARTS)
    if message.get("channel") == "analysis":  # gpt-oss thinks in a message of its own
        thoughts, content = [*thoughts, content], ""
    return {"content": str(content), "thinking": "\n".join(thoughts)}


def _part_text(part: Record) -> str:
    texts = (part.get(name) for name in ("text", *_THINKING_FIELDS))
    text = next((text for text in texts if text is not None), None)
    if isinstance(text, list):  # Mistral nests the parts of its thinking
        return "\n".join(map(_part_text, text))
    if not isinstance(text, str):
        raise SareError("a message holds something other than text.")
    return text
