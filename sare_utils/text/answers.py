"""Find the final answer in a response."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain
from string import ascii_uppercase

from sare_utils.errors import SareError
from sare_utils.settings import KINDS
from sare_utils.text.response import read_response

_FINAL = re.compile(r"the final answer is\b", re.IGNORECASE)
_TAGGED = re.compile(r"<answer>(.{0,2000}?)</answer>", re.DOTALL)
# Hashes before words, with more text below, are a Markdown heading.
_HASHES = re.compile(r"(?<!#)####(?!#| *Step|[^\n]{0,200}[A-Za-z]{2}[^\n]{0,200}\n\s{0,20}\S)")
_A_COLON, _B_COLON = re.compile(r"^A:", re.MULTILINE), re.compile(r"^B:", re.MULTILINE)
_PHRASES = re.compile(
    r"\b(?:the|my|correct|best|right|final|likely|appropriate) answer (?:is|would be)\b"
    r"|\b(?:correct|best|right) (?:option|choice) is\b"
    r"|(?:^[#*> \t]{0,9}(?:correct )?|\bfinal )answer[* \t]{0,9}(?::|$)",
    re.IGNORECASE | re.MULTILINE,
)
_ECHO = r"[(\[{<]\s*(?:number|answer|letter|yes or no|true or false)\s*[)\]}>]"
_LEAD_IN = re.compile(rf"(?:[\s:]|\*+|{_ECHO}(?=[ \t]*:))*", re.IGNORECASE)
_DISPLAY = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]", re.DOTALL)
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?[$€£]?"
    r"(?:(?:(?P<whole>\d{1,9}) )?(?P<over>\d{1,9})/(?P<under>[1-9]\d{0,8})(?!\.?\d)"
    r"|(?P<decimal>(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?(?:[eE][+-]?\d\d?\b)?"
    r"|(?<![\w.])\.\d{1,300}))"
)
_LETTER = re.compile(r"(?i:(?:option|choice|letter)\W*)?\W*(?:([B-HJ-Z])\b|([A-Za-z])(?=$|\s*[^\w\s']))")
_VERDICT = re.compile(
    r"^\W*(yes|true|false|no(?! (?:one|idea|way|answer|clear|evidence|information|longer)\b))(?![\w-])"
    r"(?!\s*(?:or|and|/)\s*(?:yes|no|true|false)\b)|\b(?:is|be) (true|false|yes|no)\W*$"
)


def extract_answer(response: str, kind: str, choices: Sequence[str] = (), prompt: str = "") -> str | None:
    """The answer that a response gives, from the most explicit place that holds one."""
    text = read_response(response, prompt).visible
    answer = _first_readable(chain(_lines_after(_FINAL, text), _fallbacks(text)), kind, choices)
    if answer is None and kind == "number" and (numbers := list(_NUMBER.finditer(_plain_numbers(text)))):
        return numbers[-1][0]
    return answer


def has_final_answer(response: str, kind: str, choices: Sequence[str] = (), prompt: str = "") -> bool:
    """Whether `The final answer is` comes with an answer: the paper's test for a retry."""
    return (
        _first_readable(_lines_after(_FINAL, read_response(response, prompt).visible), kind, choices)
        is not None
    )


def final_line(response: str, prompt: str = "") -> str | None:
    """What follows the first `The final answer is`, as written."""
    return next(_lines_after(_FINAL, read_response(response, prompt).visible), None)


def _lines_after(marker: re.Pattern[str], text: str) -> Iterator[str]:
    for match in marker.finditer(text):
        rest = text[match.end() : match.end() + 2000]
        rest = _LEAD_IN.sub("", rest, count=1)
        display = _DISPLAY.match(rest)
        line = (display[1] or display[2]) if display else rest.partition("\n")[0]
        is_next_part = re.match(r"(?:Step \d+|Problem|Question):", line) or _FINAL.match(line)
        if line.strip() and not is_next_part and not re.match(_ECHO, line, re.IGNORECASE):
            yield line.strip()


def _fallbacks(text: str) -> Iterator[str]:
    if (boxed := last_boxed(text)) is not None:
        yield boxed
    yield from reversed(_TAGGED.findall(text))
    lists_options = _B_COLON.search(text)
    for marker in (_HASHES, _PHRASES) if lists_options else (_HASHES, _A_COLON, _PHRASES):
        yield from reversed(list(_lines_after(marker, text)))


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{}` holds."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*(?:\{|([^\s$]+))", text))
    if not boxes or boxes[-1][1]:
        return boxes[-1][1] if boxes else None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


def _first_readable(lines: Iterator[str], kind: str, choices: Sequence[str]) -> str | None:
    if kind not in KINDS:
        raise SareError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    return next(filter(None, (read_answer(line, kind, choices) for line in lines)), None)


def read_answer(line: str, kind: str, choices: Sequence[str] = ()) -> str | None:
    """The answer of this kind in one line, without the words and markup around it."""
    boxed = last_boxed(line)
    if kind == "math":
        return boxed or _read_maths(line)
    line = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", boxed or line).strip().strip("*").strip()
    if kind == "number":
        return _read_number(line)
    if kind == "choice":
        return _read_letter(line, choices)
    if kind == "boolean":
        verdict = _VERDICT.search(line.lower())
        return verdict and str((verdict[1] or verdict[2]) in ("yes", "true"))
    return line or None


def _first_sentence(line: str) -> str:
    return re.split(r"(?<!\\right)(?<!\\left)\.(?:\s+[A-Z]|\W*$(?<![}\])]))", line, maxsplit=1)[0]


def _read_maths(line: str) -> str | None:
    line = _first_sentence(line.replace("**", ""))
    inline = re.findall(r"(?<!\\)\$+(.+?)(?<!\\)\$+|\\\((.+?)\\\)", line)
    return (", ".join(a or b for a, b in inline) if inline else line.lstrip("$")).strip() or None


def _plain_numbers(text: str) -> str:
    text = re.sub(r"\{,\}|,\\!|(?<=\d)\\,", ",", text.replace("\u2212", "-").replace("\\$", "$"))
    text = re.sub(
        r"(\d?) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", lambda m: f"{m[1] and m[1] + ' '}{m[2]}/{m[3]}", text
    )
    return text.replace("$-", "-$")


def _read_number(line: str) -> str | None:
    line = re.sub(r"\([^()]*[a-z=][^()]*\)", "", _first_sentence(_plain_numbers(line))) or line
    # Of "16 - 7 = 9" the answer is 9, but of "9, since 16 - 9 = 7" it is 9 too.
    if equation := re.match(r"(?:(?!, |\b(?:since|because|as|which)\b).)*=", line):
        line = line[equation.end() :]
    numbers = list(_NUMBER.finditer(line))
    if not numbers:
        return None
    hedged = len(numbers) > 1 and line[numbers[0].end() : numbers[1].start()].strip(" ,") in ("or", "to", "-")
    return line[numbers[0].start() : numbers[1].end()] if hedged else numbers[0][0]


def number_value(text: str) -> Fraction | None:
    """The exact value of text that is one number and nothing else."""
    match = _NUMBER.fullmatch(_plain_numbers(text).strip())
    if not match:
        return None
    if match["decimal"]:
        value = Fraction(match["decimal"].replace(",", ""))
    else:
        value = int(match["whole"] or 0) + Fraction(int(match["over"]), int(match["under"]))
    return -value if match["sign"] else value


def _read_letter(line: str, choices: Sequence[str]) -> str | None:
    named = [letter for letter, c in zip(ascii_uppercase, choices, strict=False) if words(c) == words(line)]
    match = _LETTER.match(line) or re.search(r"\(([A-Z])\)()", line)
    if match is None:
        return named[0] if named else None
    letter = (match[1] or match[2]).upper()
    hedged = re.search(r"(?:\b(?:or|and) |^\W*[,/] ?)\(?[A-H]\b", line[match.end() :])
    return None if hedged or (choices and letter not in ascii_uppercase[: len(choices)]) else letter


def words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, with no punctuation, articles or accents. -3.5 is not 35."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    text = unicodedata.normalize("NFC", text).casefold()
    text = re.sub(r"(?<!\d)\.|\.(?!\d)|(?<=\S)-|-(?!\d)|[^\w\s.-]|_", "", text)
    return [word for word in text.split() if word not in ("a", "an", "the")]
