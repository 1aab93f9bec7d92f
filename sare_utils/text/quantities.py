"""The readers of numbers and of maths: which quantity a sentence gives as its answer."""

import re
from typing import NamedTuple

from sare_utils.text import markup, numerals

FUNCTIONS = "sqrt|cbrt|abs|pi|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp"

_PYTHON_POWER = re.compile(r"(?<=[\w)])\*\*(?=-?[\w(])|(?<=[\w)]) \*\* (?=-?[\w(])")
_A_WORD = rf"(?<![\\{{\w])(?!(?:{FUNCTIONS})\b)(?:[a-zA-Z]{{3}}|or |i\.e)"
_ASIDE = re.compile(rf"(?<!\S)\((?=[^()]*{_A_WORD})[^()]*\)")
_REASON = re.compile(
    r"\b(?:since|because|which|when|where|while|if|assuming|given|not|instead|rather|out of)\b"
    r"|\b(?:by|from|before|after) \w+ing\b|, (?:as|with|or about)\b|\b(?:at|for) \$?[a-z] ?="
    r"|\bi\.e\.|\u2014|; [a-z]{2}"
)
# In "take 2 from 12, which leaves 10", the clause is no reason: it gives the result of the operation.
_GIVES_THE_OUTCOME = re.compile(
    r"which (?:leaves|gives|makes|yields|equals|results in|comes to|is(?= \S*\d\S*$))\b"
)
_OPENS_ON_A_REASON = re.compile(r"(?i)\b(?:since|because|if|when|given)\b")

# In "she saves $84 in 12 weeks", the 12 only sets the scene.
_MONTH = "January|February|March|April|May|June|July|August|September|October|November|December"
_SETS_THE_SCENE = (
    "(?<!results )in|after|for|over|per|on|during|within|among|across|each|every|all|the|these|those"
    "|step|day|week|(?:for|with|on|to|of) (?:his|her|their)"
)
_NO_OPERATOR_NEXT = r"(?![-\s]*[-+*/=^\\\xd7] ?[\d(t])"
_SCENE = re.compile(
    rf"\b(?:(?i:{_SETS_THE_SCENE})|With|(?<!\{{)(?:{_MONTH})) \**\d++(?:[.,]\d+)*+{_NO_OPERATOR_NEXT}[,:]?\**"
    rf"|\b\d\d?(?:st|nd|rd|th)? (?:{_MONTH}),?"
    r"|\b\d++-[a-z]{3,}"  # a 5-day trip
)

# Letters that are maths, and that the search for words steps over.
_NOT_WORDS = [
    markup.INLINE_MATHS.pattern,
    r"\\[a-zA-Z]+",  # a command
    r"\{(?:[^{}]|\{[^{}]*\})*\}",  # its argument
    rf"\b(?:{FUNCTIONS}|{'|'.join(numerals.POWERS_OF_TEN)})(?![a-zA-Z])",
    r"(?<!\d )\b(?!(?:is|are|be|to|of|or|and|so|get)\b)[a-zA-Z]{2,3}(?= ?[-+*/^=] ?[\w(\\]|\))",  # xy + 1
    r"(?:(?<=[-+*/^=(])|(?<=[-+*/^=] ))[a-z]{2,3}\b(?! [a-z]{2})",  # 1 + xy
]
_WORDS = [
    r"[A-Z]{2,}-?\d+",  # CO2
    r"°[CF]|(?<=\d )m(?:\^\{?[23]\}?|/s\b)",  # units of one letter
    r"(?<![\da-zA-Z])[aAI](?= (?!is|or|and)[a-z]{2})",
    r"(?<![\da-zA-Z])[^\W\d_\u0370-\u03ff]{2,}(?:['\u2019/-][^\W\d_]+)*(?:\^\{?-?\d\}?)?",  # also km/h, cm^2
]
_PROSE = re.compile(f"{'|'.join(_NOT_WORDS)}|(?P<word>{'|'.join(_WORDS)})")

_EQUALS = re.compile(r"(?<![<>!])=")
_ABOUT = re.compile(r"≈|\\approx\b")
_GIVES_A_RESULT = re.compile(
    r"\b(?:is|are|was|were|be|equals?|equal to|get|gives|total of|(?:cost|need|take|earn|pay|save)s?)"
    r"(?: about| \w+ly)?$"
)
# What may follow a number without changing it: no variable, digit, operator or other command.
_UNIT = re.compile(
    r"(?::00)?(?![a-fi-knp-rt-z]\b| ?pi\b)"
    r"(?:\\%|\^\{?\\circ\}?|\\(?:mu|Omega)|[a-zA-Z]\^\{?-?\d\}?|[^\d\\^√π!+*,(])*"
)


class _Quantity(NamedTuple):
    text: str
    words_before: str


def read_number(line: str, is_stated: bool) -> str | None:
    """The number in `line`, without its unit. An expression or a hedge is returned whole."""
    line = re.sub(r"<<[^<>]*>>", "", line)  # GSM8K's notes for a calculator
    line = markup.without_fonts(re.sub(r"(?<= )\\textbf\{([^{}]*)\}", r"**\1**", line))
    line = re.sub(r"(?<=\d) and (?=\d/\d)", " ", line)
    line = re.sub(r"\\[,;: ]|\\(?=\d)|~", " ", numerals.in_plain_digits(line))
    quantity = _main_quantity(line, is_stated, needs=r"\d")
    if quantity is None:
        return None
    results = [_ABOUT.split(_EQUALS.split(item)[-1])[-1].strip() for item in quantity.split(", ")]
    # A comma also ends a clause: "16 - 7 = 9, 9 * 2 = 18" is no list.
    if "=" in quantity and not re.match(r"[a-zA-Z] ?=", quantity.rpartition(", ")[2]):
        results = results[-1:]
    numbers = [_without_unit(result) for result in results if re.search(r"\d", result)]
    return numerals.as_list(numbers) or None


def _without_unit(quantity: str) -> str:
    quantity = re.sub(r"(?<=\d) \([^()]*\)$|(?<=\d)\s*\\(?:left|right)\b.*", "", quantity)
    slashed = numerals.with_slashed_fractions(quantity).lstrip("[({\"'<")
    number = numerals.NUMBER.match(slashed)
    return number[0].strip() if number and _UNIT.fullmatch(slashed, number.end()) else quantity


def read_maths(line: str, is_stated: bool) -> str | None:
    """The expression in `line`. A stated answer may also be in words, such as "no solution"."""
    line = numerals.in_plain_digits(line)
    quantity = _main_quantity(line, is_stated, needs=r"[\d\\√π∞]|\w ?[-+*/^=<>] ?[\w(]|\bpi\b")
    if quantity is None and is_stated:
        quantity = _main_quantity(line, is_stated, needs=r"\w") or markup.plain(line).rstrip(".")
    if not quantity:
        return None
    exact, *rounded = (side.strip() for side in _ABOUT.split(quantity))
    return exact if not rounded or re.search(r"\d|\\pi", exact) else rounded[-1]


def _main_quantity(line: str, is_stated: bool, needs: str) -> str | None:
    """Of the stretches of maths in `line` that match `needs`, the one that the sentence is there to give."""
    sentence = markup.SENTENCE_END.split(_PYTHON_POWER.sub("^", line))[0]
    if is_stated and len(sentence.split()) <= 3 and not re.search(r"[\d\\]", sentence):
        sentence = numerals.with_words_as_digits(sentence)
    sentence = re.sub(r"(?i)(?<!\d )\b(?:negative|minus) (?=\$?\d)", "-", sentence)
    sentence = _main_clause(re.sub(r"\bnot \$?-?\d[\d.,/]*\$?", "not", sentence), needs, is_stated)
    quantities = _quantities(sentence, needs)
    if not quantities:
        return None
    if sentence.count("**") % 2 and re.match(r"[^*]*[^\s*]\*\*", sentence):  # the label took its opening mark
        sentence = "**" + sentence
    bold = [quantity for _, span in markup.BOLD.findall(sentence) for quantity in _quantities(span, needs)]
    if bold and len(bold) < len(quantities):
        quantities = bold
    if is_stated and not quantities[0].words_before and not any("=" in each.text for each in quantities):
        return quantities[0].text
    results = [each for each in quantities if _is_a_result(each)]
    if results:
        return results[-1].text
    return quantities[0 if is_stated else -1].text


def _is_a_result(quantity: _Quantity) -> bool:
    return "=" in quantity.text or bool(_GIVES_A_RESULT.search(quantity.words_before))


def _is_an_operation(clause: str, needs: str) -> bool:
    """Whether a `clause` names two numbers or more, and no result."""
    operands = re.findall(r"\d[\d.,]*", clause)
    return len(operands) > 1 and not any(map(_is_a_result, _quantities(clause, needs)))


def _main_clause(sentence: str, needs: str, is_stated: bool) -> str:
    """`sentence` without its asides, reasons and scene, as long as a quantity is left."""
    if _quantities(shorter := _ASIDE.sub("", sentence), needs):
        sentence = shorter
    first = re.search(needs, sentence)
    if reason := first and _REASON.search(sentence, first.start()):
        before = sentence[: reason.start()]
        is_a_clause = before.count("{") == before.count("}") and not _OPENS_ON_A_REASON.search(before)
        after = sentence[reason.end() :]
        is_outcome = not is_stated and _GIVES_THE_OUTCOME.match(sentence, reason.start())
        if is_outcome and _is_an_operation(before, needs) and _quantities(after, needs):
            sentence = _main_clause(after, needs, is_stated)
        elif is_a_clause and _quantities(_SCENE.sub(" then ", before), needs):
            sentence = before
    if _quantities(shorter := _SCENE.sub(" then ", sentence), needs):
        sentence = shorter
    return sentence


def _quantities(sentence: str, needs: str) -> list[_Quantity]:
    """The stretches between words that match `needs`. Those joined by "and", "or" or "to" are one list."""
    sentence = markup.without_emphasis(sentence)
    words = [match for match in _PROSE.finditer(sentence) if match["word"]]
    starts = [0, *(word.end() for word in words)]
    ends = [*(word.start() for word in words), len(sentence)]
    quantities: list[_Quantity] = []
    last_end = 0
    for start, end in zip(starts, ends, strict=True):
        text = markup.without_delimiters(_trimmed(sentence[start:end])).strip()
        if not re.search(needs, text):
            continue
        between = sentence[last_end:start].strip()
        if quantities and re.fullmatch(r"(?:and|or|to)(?: maybe| possibly)?", between):
            text, between = numerals.as_list([quantities[-1].text, text]), quantities.pop().words_before
        quantities.append(_Quantity(text, between))
        last_end = end
    return quantities


def _trimmed(stretch: str) -> str:
    """A stretch of maths without the sentence's punctuation, or signs such as a tick."""
    stretch = re.sub(r"^(?:[^\w\\$€£¥₹(\[{|<>=≈≤≥√∞±.+-]|\.(?!\d)|- (?=\d))+", "", stretch)
    end = re.search(r"(?s:.*)(?:\\right\.|[\w)\]}|%°∞'>$]|(?<=[\w)])!)", stretch)
    return end[0] if end else ""
