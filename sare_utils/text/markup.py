"""The LaTeX and Markdown around an answer."""

import re
from typing import NamedTuple

LONGEST_ANSWER = 1000  # characters that are read of one answer
MOST_TRIES = 20  # answers that are tried from one place, so that a model that loops costs no more

# Each pattern stops at the next opener of its own sort, which keeps it linear on text that never closes one.
DISPLAY_MATHS = re.compile(
    r"\$\$.{1,4000}?\$\$"
    r"|\\\[(?<!\\\\\[)(?:(?!(?<!\\)\\\[).){1,4000}?\\\]"
    r"|\\begin\{(\w{1,20}\*?)\}(?:(?!\\begin\{\1\}).){1,4000}?\\end\{\1\}",
    re.DOTALL,
)
# As in Pandoc, "$5 and $6" holds no maths.
INLINE_MATHS = re.compile(r"(?<!\\)\$\$?(?=\S)((?:\\.|[^$\\])+)(?<=\S)\$\$?(?!\d)|\\\((.+?)\\\)")
BOLD = re.compile(r"(?<![\w)*])(\*\*?|__)(?=[^\s*_])(.+?)(?<=\S)\1")
SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\\right\.)[*\"]*\s+(?=[*\"]*[A-Z$])"
)

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z])\s*(?:\{|([^\s$]{1,200}))")
_BRACE = re.compile(r"\\.|[{}]")
_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt|bb|cal)|operatorname|mbox|boldsymbol|bm|emph|underline"
    r"|(?:text)?color\{\w+\})\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_EMPHASIS = re.compile(r"</?(?:b|i|u|em|strong)>|`+|(?<!\w)_+(?=[^\s{_])|(?<=[^\s_])_+(?![\w{\\])|\*\*+")
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d", "-"))


class Box(NamedTuple):
    content: str
    start: int
    end: int


def last_boxes(text: str) -> list[Box]:
    """The last few `\\boxed{}` of `text` that close, in order. Of nested boxes, only the innermost counts."""
    boxes: list[Box] = []
    limit = len(text)
    for opener in reversed(list(_BOX.finditer(text))[-MOST_TRIES:]):
        if opener[1]:
            boxes.append(Box(opener[1], *opener.span()))
        elif closer := _closing_brace(text, opener.end(), min(limit, opener.end() + LONGEST_ANSWER)):
            boxes.append(Box(text[opener.end() : closer].strip(), opener.start(), closer + 1))
        limit = opener.start()
    return boxes[::-1]


def _closing_brace(text: str, start: int, end: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, end):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def with_plain_dashes(text: str) -> str:
    """`text` with a hyphen for each character that is written as a minus sign."""
    return re.sub(r"^[\u2212\u2013] |(?<!\w)\u2014(?=\$?\d)", "-", text).translate(_DASHES)


def without_fonts(text: str) -> str:
    """`text` without LaTeX's font commands: `\\textbf{C}` is `C`."""
    while _FONT.search(text):
        text = _FONT.sub(r"\1", text)
    return re.sub(r"\\(?:(?:math|text)?(?:bf|rm|it)|displaystyle|[Ll]arge)\b ?", "", text)


def without_delimiters(text: str) -> str:
    """`text` without the marks that open and close maths. A dollar sign before an amount stays."""
    text = INLINE_MATHS.sub(lambda maths: maths[1] or maths[2], text)
    return re.sub(r"(?<!\\)(?:\\[\[\]()]|\$\$|\$(?!-?\.?\d))", "", text)


def without_emphasis(text: str) -> str:
    """`text` without Markdown's and HTML's marks for bold, italics and code."""
    return _EMPHASIS.sub("", text).strip().strip("*").strip()


def plain(text: str) -> str:
    """`text` as it reads once it is rendered."""
    text = re.sub(r"\\[ ,;:]|\\q?quad\b|\\left\b|\\right\b", " ", without_delimiters(without_fonts(text)))
    return without_emphasis(text.replace("\\&", "&").replace("\\%", "%"))
