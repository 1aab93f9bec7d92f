"""The one reading of a response: which parts are thinking, and what a reader is shown."""

import re
from typing import NamedTuple

# What opens and what closes thinking, as regular expressions.
THINKING_STYLES = [
    (r"<(?i:think(?:ing)?)>", r"</(?i:think(?:ing)?)>"),  # DeepSeek-R1, Qwen, SmolLM3 and most others
    (r"<[a-z]{1,12}[:_]think>", r"</[a-z]{1,12}[:_]think>"),  # Seed-OSS, LongCat
    (r"<[Tt]houghts?>", r"</[Tt]houghts?>"),  # EXAONE Deep, Marco-o1
    (r"<reason(?:ing)?>", r"</reason(?:ing)?>"),
    (r"<analysis>", r"</analysis>"),
    (r"<reflection>", r"</reflection>"),
    (r"<\|think\|>", r"<\|/think\|>"),
    (r"<scratchpad>", r"</scratchpad>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    (r"◁think▷", r"◁/think▷"),  # Kimi
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThinker, Sky-T1
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command
    (r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),  # Apertus
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma 4
    (r"<unused94>thought", r"<unused95>"),  # MedGemma
    (r"Here is my thought process:", r"Here is my response:"),  # Granite 3.2
    (r"Here are my reasoning steps:", r"\[BEGIN FINAL RESPONSE\]"),  # Apriel
    # gpt-oss, with its special tokens and then without them
    (r"<\|channel\|>analysis<\|message\|>", r"<\|channel\|>final(?: ?<\|constrain\|>\w{1,9})?<\|message\|>"),
    (r"analysis(?<![\s\S]analysis)(?=[^\sa-z:,.])", r"assistantfinal"),
]
# Granite's and Apriel's openers are plain English, which any model may write with no closer to follow.
_PLAIN_ENGLISH = "Here "
_OPENERS = [re.compile(opener) for opener, _ in THINKING_STYLES]
_CLOSERS = [re.compile(closer) for _, closer in THINKING_STYLES]
_TAG = re.compile("|".join(tag for style in THINKING_STYLES for tag in style))

_SPECIAL_TOKEN = re.compile(
    r"<(?:\|start\||\|im_start\||start_of_turn|\|turn)>(?:assistant|model)"
    r"|<\|start_header_id\|>assistant<\|end_header_id\|>"
    r"|<[|\uff5c][\w\u2581 /]{2,40}[|\uff5c]>|<\|\w{2,20}>|<\w{2,20}\|>|\[\|\w{2,20}\|\]"
    r"|</?(?:s|response|[Oo]utput|solution)>"
    r"|<(?:(?:seed:)?[be]os|[BE]OS|pad|unk|(?:start|end)_of_\w{2,20}|(?:unused|extra_id_|SPECIAL_)\d{1,4})>"
    r"|\[(?:/?INST|[BE]OS|PAD|END FINAL RESPONSE)\]"
)


class Part(NamedTuple):
    """A stretch of a response between tags: `response[start:end]`, with no special token at either end."""

    start: int
    end: int
    is_thinking: bool


class Reading(NamedTuple):
    """A response, taken apart.

    `parts` are its stretches of thinking and of visible text, in order. `visible` is the last visible
    stretch, where the answer is, with a line break for each special token. `is_cut_off` says that the
    response ends while it is still thinking.
    """

    response: str
    parts: list[Part]
    visible: str
    is_cut_off: bool

    @property
    def thinking(self) -> list[Part]:
        """The parts that are thinking."""
        return [part for part in self.parts if part.is_thinking]


def read_response(response: str, prompt: str = "") -> Reading:
    """Take `response` apart. `prompt` is the exact text before it, which may have opened the thinking."""
    open_style = _style_left_open(prompt)
    stretches: list[Part] = []
    start = 0
    for tag in _tags(response):
        is_first = not stretches
        if open_style is None and tag.opens:
            stretches.append(Part(start, tag.start, is_thinking=False))
            open_style = tag.style
        elif open_style is None:
            # A first tag that closes shows that the thinking was opened by a prompt that we were not given.
            stretches.append(Part(start, tag.start, is_thinking=is_first))
        elif tag.style == open_style or (is_first and not response[: tag.start].strip()):
            stretches.append(Part(start, tag.start, is_thinking=True))
            open_style = tag.style if tag.opens else None
        else:
            continue  # another style's tag is only text here
        start = tag.end
    stretches.append(Part(start, len(response), is_thinking=open_style is not None))

    trimmed = (_without_outer_tokens(response, part) for part in stretches if part.start < part.end)
    parts = [part for part in trimmed if response[part.start : part.end].strip()]
    last_shown = next((response[p.start : p.end] for p in reversed(parts) if not p.is_thinking), "")
    return Reading(response, parts, _SPECIAL_TOKEN.sub("\n", last_shown), is_cut_off=open_style is not None)


def opens_thinking(prompt: str) -> bool:
    """Whether `prompt` ends inside thinking, as the chat templates of R1-Distill and QwQ leave it."""
    return _style_left_open(prompt) is not None


def without_repeated_opener(prompt: str, response: str) -> str:
    """Some chat templates open the thinking themselves, and the `response` may repeat the tag."""
    thinking = read_response(response).thinking
    opener = response[: thinking[0].start].strip() if thinking else ""
    return prompt.rstrip().removesuffix(opener) if opener and opens_thinking(prompt) else prompt


def with_thinking(thinking: str | None, response: str) -> str:
    """The text as a model writes it, before a server takes its `thinking` out of the `response`."""
    if not thinking or not thinking.strip() or read_response(response).thinking:
        return response
    thought = "\n\n".join(thinking[part.start : part.end].strip() for part in read_response(thinking).parts)
    if not response.strip():
        return f"<think>\n{thought}"
    return f"<think>\n{thought}\n</think>\n\n{response.lstrip()}"


class _Tag(NamedTuple):
    start: int
    end: int
    style: int  # a row of THINKING_STYLES
    opens: bool


def _tags(text: str) -> list[_Tag]:
    meanings: dict[str, tuple[int, bool]] = {}
    tags = []
    for match in _TAG.finditer(text):
        if match[0] not in meanings:
            meanings[match[0]] = _meaning(text, match.start())
        if text[match.start() - 1 : match.start()] != "`":  # in backticks, a tag is only being named
            tags.append(_Tag(*match.span(), *meanings[match[0]]))
    opened = {tag.style for tag in tags if tag.opens}
    paired = opened & {tag.style for tag in tags if not tag.opens}
    return [tag for tag in tags if tag.style in paired or not text.startswith(_PLAIN_ENGLISH, tag.start)]


def _meaning(text: str, at: int) -> tuple[int, bool]:
    for style, opener in enumerate(_OPENERS):
        if opener.match(text, at):
            return style, True
    return next(style for style, closer in enumerate(_CLOSERS) if closer.match(text, at)), False


def _style_left_open(prompt: str) -> int | None:
    tags = _tags(prompt)
    if not tags or not tags[-1].opens:
        return None
    before, after = prompt[: tags[-1].start], prompt[tags[-1].end :]
    # Words may follow the tag, to start the thinking off. But instructions also name it, within a sentence
    # or in an earlier turn.
    starts_a_turn = _SPECIAL_TOKEN.sub("\n", before).endswith("\n") and not _SPECIAL_TOKEN.search(after)
    return tags[-1].style if starts_a_turn or not after.strip() else None


def _without_outer_tokens(response: str, part: Part) -> Part:
    start, end = part.start, part.end
    tokens = list(_SPECIAL_TOKEN.finditer(response, start, end))
    while tokens and not response[tokens[-1].end() : end].strip():
        end = tokens.pop().start()
    for token in tokens:
        if response[start : token.start()].strip():
            break
        start = token.end()
    return Part(start, end, part.is_thinking)
