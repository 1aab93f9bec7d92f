"""The places where a response may give its answer. Each yields the lines that could hold it, best first."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from sare_utils.text import markup
from sare_utils.text.markup import LONGEST_ANSWER, MOST_TRIES
from sare_utils.text.numerals import as_list

# A JSON field. Models' JSON is often invalid, above all around LaTeX, so a parser would refuse it.

_JSON_VALUES = [
    r'"(?P<text>(?:[^"\\]++|\\.)*+)"',
    r"'(?P<python>[^']*+)'",
    r"\[(?P<items>[^\[\]]{0,500}+)\]",
    r'(?P<bare>(?!\{)(?:[^,\n{}"]|\{[^{}\n]{0,99}\}){1,99})',
]
_JSON_KEY = r"[{,\n]\s{0,40}+[\"'](?P<key>[\w -]{1,40})[\"'] ?:\s{0,9}+"
_JSON_FIELD = re.compile(f"{_JSON_KEY}(?:{'|'.join(_JSON_VALUES)})", re.DOTALL)
_ANSWER_KEYS = [
    re.compile(r"(?:the)?final(?:answer|result)?"),
    re.compile(r"(?:correct|best|short|selected|predicted|my)?ans(?:wer)?(?:letter|choice|key|value|text)?"),
]
_VAGUE_KEY = re.compile(
    r"(?:correct|best|selected)?(?:choice|option)|result|prediction|verdict|solution|value"
)
_JSON_ESCAPE = re.compile(r'\\(?:([\\"/])|u(?![dD][89a-fA-F])([0-9a-fA-F]{4})|n(?![a-z]))')


def in_json(text: str) -> Iterator[str]:
    """The answer field of a JSON object in `text`."""
    fields = list(_JSON_FIELD.finditer(text))[-10 * MOST_TRIES :]
    if not fields:
        return
    around = text[: fields[0].start()], text[fields[-1].end() :]
    # JSON is also a tool's output, or an example, and the answer then comes in the prose around it.
    if any(_CLOSING_PHRASE.search(prose) or "\\boxed" in prose for prose in around):
        return
    is_the_end = not re.search(r"\w", around[1])
    for answer_key in [*_ANSWER_KEYS, _VAGUE_KEY] if is_the_end else _ANSWER_KEYS:
        for field in reversed(fields):
            if answer_key.fullmatch(re.sub("[ _-]", "", field["key"].lower())) and field["bare"] != "null":
                yield from _within(_json_value(field))


def _json_value(field: re.Match[str]) -> str:
    value = field["text"] or field["python"] or field["bare"] or (field["items"] or "").replace('"', "")
    if re.search(r"(?<!\\)\\(?!u[0-9a-fA-F]{4}|n)[a-zA-Z]{2}", value):  # LaTeX that was never escaped
        return value
    return _JSON_ESCAPE.sub(lambda escape: escape[1] or chr(int(escape[2] or "0A", 16)), value)


def _within(content: str) -> Iterator[str]:
    """A tag or a field holds an answer alone, or else a whole reply that ends on one."""
    content = content.strip()
    yield from after_closing_phrase(content)
    yield from in_a_box(content)
    yield from after_a_label(content)
    lines = _lines(content[:LONGEST_ANSWER])
    if len(lines) > 1 and len(lines[0].split()) > 3:
        yield from last_statement(content)
    if lines and not _is_a_placeholder(content):
        yield " ".join(lines) if lines[0].endswith((",", ":")) else lines[0]


# The paper's closing phrase. The first counts, since a model that runs on often answers another question.

_CLOSING_PHRASE = re.compile(r"the final answer is\b", re.IGNORECASE)
_ECHO = (
    r"(?i:[(\[{<]\s*(?:(?:your |final )*answer(?: here)?|number|letter|yes or no|true or false)\s*[)\]}>])"
)
_PLACEHOLDER = re.compile(
    rf"[\s.…?_]*|\\[lc]?dots|\\phantom.*|{_ECHO}|(?i:(?:(?:your|final).)*answer(?: here)?)"
)
_LEAD_IN = re.compile(
    rf"(?:[\s:\uff1a*]|(?<![^\s*])(?:[-\u2014>→] |\u2013 (?!\d))|^\u2014|<answer>|{_ECHO}(?=[ \t]*:))*"
)
_NEXT_PART = re.compile(rf"(?:Step \d+|Problem|Question):|(?i:the final answer is\b)|{_ECHO}")


def after_closing_phrase(text: str) -> Iterator[str]:
    """The line after each `The final answer is` in `text`, first to last."""
    return _lines_after(islice(_CLOSING_PHRASE.finditer(text), 10 * MOST_TRIES))


def _lines_after(markers: Iterable[re.Match[str]]) -> Iterator[str]:
    for marker in markers:
        rest = marker.string[marker.end() : marker.end() + 2 * LONGEST_ANSWER]
        lines = _lines(_LEAD_IN.sub("", rest, count=1).partition("</answer>")[0])
        lists_options = [option and option[1] for option in map(_OPTION.match, lines[:3])] == ["A", "B", "C"]
        if not lines or lists_options or _NEXT_PART.match(lines[0]):
            continue
        runs_on = len(lines) > 1 and re.search(r"(?::|\bis|\bare)\**$", lines[0])
        yield " ".join(lines[:2]) if runs_on else lines[0]


def _lines(text: str) -> list[str]:
    """The lines that are not blank or a code fence. Display maths is one line."""
    text = markup.DISPLAY_MATHS.sub(lambda maths: maths[0].replace("\n", " "), text)
    return [line.strip() for line in text.split("\n") if not re.fullmatch(r"\s*(?:```\w*\s*)?", line)]


# A box, or several in a row.

_BETWEEN_LISTED_BOXES = re.compile(
    r"(?:[\s$,;&*]|\\[\[\](),; \\]|\\q?quad|\\text\s*\{|\}|\b(?:and|or|also)\b|(?<=\n)(?:-|\d\.)"
    r"|\\?[a-zA-Z]{1,6}(?:_\{?\w\}?)?\s*=)*+"
)
_FORMULA = re.compile(r"=|≈|\\approx|^[A-Z]\b[^.):]|^[a-z]\b")
_MINUS_BEFORE_BOX = re.compile(r"(?<![\w)}])(?<![\d)}] )[-\u2212](?:\$|\\\()?$")


def in_a_box(text: str) -> Iterator[str]:
    """Each box in `text`, last to first."""
    for box in boxed_lists(text):
        if _FORMULA.search(box.content):  # models also box one on the way to their answer
            yield from after_a_label(text[box.end : box.end + 10 * LONGEST_ANSWER])
        yield f"\\boxed{{{box.content}}}"


def boxed_lists(text: str) -> Iterator[markup.Box]:
    """Boxes that hold something, last to first. Those with only "and" or the like between them are one."""
    boxes = [box for box in markup.last_boxes(text) if not _is_a_placeholder(box.content)]
    while boxes:
        listed = [boxes.pop()]
        while boxes and _BETWEEN_LISTED_BOXES.fullmatch(text, boxes[-1].end, listed[0].start):
            listed.insert(0, boxes.pop())
        is_negated = _MINUS_BEFORE_BOX.search(text, max(0, listed[0].start - 3), listed[0].start)
        content = ("-" if is_negated else "") + as_list([box.content for box in listed])
        yield markup.Box(content, listed[0].start, listed[-1].end)


def without_boxes(line: str) -> str:
    """`line` without its boxes, and without what follows one that never closes."""
    for box in reversed(markup.last_boxes(line)):
        line = line[: box.start] + line[box.end :]
    return line.partition("\\boxed")[0]


def _is_a_placeholder(content: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(markup.plain(content[:LONGEST_ANSWER])))


# A tag. A stop sequence often takes its closer away.

_ANSWER_TAG = re.compile(r"<(?:final[_ -]?answer|answer|final)>|\[ANSWER\]", re.IGNORECASE)
_ANSWER_TAG_END = re.compile(r"</(?:final[_ -]?answer|answer|final)>|\[/ANSWER\]", re.IGNORECASE)


def in_a_tag(text: str) -> Iterator[str]:
    """What each `<answer>` in `text` holds, last to first."""
    for content in reversed(_ANSWER_TAG.split(text)[1:][-MOST_TRIES:]):
        yield from _within(_ANSWER_TAG_END.split(content, maxsplit=1)[0])


# A label. The last counts, since a model may correct itself.

# Hashes before words, with more text below, are a Markdown heading.
_HASHES = re.compile(r"####(?<!#####)(?!#)")
_HEADING = re.compile(r" *Step|[^\n]{0,200}?[A-Za-z]{2}[^\n]{0,200}+\n\s{0,20}\S")
_A_COLON = re.compile(r"^A:", re.MULTILINE)
_SORT_OF_ANSWER = r"final|correct|best|right|likely|exact|short|most \w{1,20}"
_LABEL = re.compile(
    # "The best answer here would be", "Correct option:"
    rf"\b(?:(?:the|my|our|{_SORT_OF_ANSWER}) \**answer|(?:{_SORT_OF_ANSWER}|my) (?:option|choice))\**"
    r"(?: (?:here|to (?:the|this|your) \w+|[^.:\n]{1,120}(?= (?:is|be):)))?"
    r"(?: (?:is|(?:would|should|must|will) be)\b(?! (?:not|correct|right|wrong|consistent)\b)| ?[:\uff1a])"
    # "Answer:" or a heading, but not "to answer:"
    r"|(?:\b(?:final|correct) |(?<![a-z] )\b)(?:answer|ans)[* \t]{0,9}(?:[:\uff1a=→]|[-\u2013\u2014] |\r?$)"
    # The same in Chinese, which Qwen's models slip into
    r"|答案(?:是|为|[:\uff1a])",
    re.IGNORECASE | re.MULTILINE,
)


def after_a_label(text: str) -> Iterator[str]:
    """The line after `####`, `A:`, or words such as "Answer:" in `text`."""
    hashes = _last(_HASHES, text)
    yield from _lines_after(marker for marker in hashes if not _HEADING.match(text, marker.end()))
    if "\nB:" not in text:  # or else "A:" opens a list of options
        yield from _lines_after(_last(_A_COLON, text))
    yield from _lines_after(_last(_LABEL, text))


def _last(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    return list(pattern.finditer(text))[: -MOST_TRIES - 1 : -1]


# A bare line, which nothing marks as the answer.

_OPENS_WITH_AN_ANSWER = re.compile(
    r"[*(]*(?:-?\$?\d[\d,./]*(?<=\d)%?\**$"  # 42
    r"|[A-Z][*.)]*$|[A-Z][.)]\** \D{1,60}$"  # C, or "C. tin"
    r"|(?:Yes|No|True|False)\**(?:[.,!]|$))"
)
_NAME_IN_BOLD = re.compile(r"\b(?:is|was|are|were) (?:the )?\*\*([^*\d]+)\*\*")
_CONCLUDES = re.compile(
    r"\*\*\W*$|^\W*(?:So|Thus|Therefore|Hence|=)(?!\w)|^\W*\w+\W*$|\b(?:correct|answer)\b"
)
_OPTION = re.compile(r"(?:[-*] )?[*(]*(?:Option )?([A-Z])[*]*[).:]")
_AFTERTHOUGHT = re.compile(
    r"(?i)\b(?:let me know|hope (?:this|that|it)|feel free|would you like)"
    r"|^\W*(?:check|verification|note)\b|^\(.{9,}\)\.?$"
)
_NO_STATEMENT = re.compile(
    rf"{_AFTERTHOUGHT.pattern}|\b(?:let me|let['\u2019]s|(?:we|i) (?:need|have to))\b|[?:]$"
)


def answer_given_first(text: str) -> Iterator[str]:
    """The answer that opens `text`, where a model gives it first and then goes on about it."""
    opening, ending = next(first_statement(text), ""), next(last_statement(text), "")
    if _CONCLUDES.search(ending):
        return
    if _OPENS_WITH_AN_ANSWER.match(opening):
        yield opening
    elif named := _NAME_IN_BOLD.search(opening):
        yield named[1]


def sentences_with_numbers(text: str) -> Iterator[str]:
    """The sentences of `text` that hold a digit, last to first."""
    for line in reversed(_lines(text.rstrip()[-4 * LONGEST_ANSWER :])):
        for sentence in reversed(markup.SENTENCE_END.split(line)):
            if re.search(r"\d", sentence) and not _AFTERTHOUGHT.search(sentence):
                yield re.sub(r"^\d+[.)] +(?=\D)", "", sentence)


def last_statement(text: str) -> Iterator[str]:
    """The last sentence of `text` that states something, and then the first of the same line."""
    lines = [line for line in _lines(text.rstrip()[-4 * LONGEST_ANSWER :]) if re.search(r"\w", line)]
    for line in reversed(lines[-2:]):
        statements = [each for each in markup.SENTENCE_END.split(line) if not _NO_STATEMENT.search(each)]
        if statements and not _is_one_of_the_options(line, lines):
            yield statements[-1]
            yield statements[0]
        if statements:
            return


def first_statement(text: str) -> Iterator[str]:
    """The sentence that opens `text`, if it states something."""
    lines = _lines(text.lstrip()[: 4 * LONGEST_ANSWER])
    if lines and not _is_one_of_the_options(lines[0], lines):
        sentence = markup.SENTENCE_END.split(lines[0])[0]
        if not _NO_STATEMENT.search(sentence):
            yield sentence


def _is_one_of_the_options(line: str, lines: list[str]) -> bool:
    """Whether `line` is part of a walk through the options. A letter that comes a second time is chosen."""
    letters = [option[1] for option in map(_OPTION.match, lines) if option]
    option = _OPTION.match(line)
    return option is not None and len(set(letters)) > 1 and letters.count(option[1]) == 1
