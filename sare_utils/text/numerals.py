"""The ways to write one number, and its exact value."""

import re
import unicodedata
from fractions import Fraction

from sare_utils.text.markup import with_plain_dashes

_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(_ONES.split())}
NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

NUMBER = re.compile(
    r"\+?(?P<minus>- ?)?[$€£¥₹]? ?(?P<late_minus>-)?(?:"
    r"(?:(?P<whole>\d{1,9}) )?(?P<over>\d{1,30})/(?P<under>[1-9]\d{0,29})(?!\.?\d)"
    r"|(?P<decimal>(?:[1-9]\d{0,2}(?:,\d\d){0,3}(?:,\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?|\.\d{1,300})"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[*x\xd7·]) ?10 ?\^ ?[{(]?)(?P<exponent>[+-]?\d{1,3})(?!\d)[})]?)?"
    rf")(?: (?P<scale>{'|'.join(POWERS_OF_TEN)})\b)?"
)

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_GROUPING = r"(?:(?:\{,\}|,) ?\\!|\{,\}|\\[ ,;:]|[ ~'\xa0\u2009\u202f]) ?"
_GROUPED = re.compile(rf"(?<![\d.,/^_])[1-9]\d{{0,2}}(?:{_GROUPING}\d{{3}})+(?![\d/])")
_FRACTION = re.compile(r"(\d?) ?\\[dtc]?frac ?(?:\{(-?)(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")
_IN_WORDS = re.compile(
    rf"\b({'|'.join(NUMBER_WORDS)})(?:(?<=ty)[- ]({_ONES.replace(' ', '|')}))?\b", re.IGNORECASE
)


def in_plain_digits(text: str) -> str:
    """`text` with one spelling for minus signs, raised digits, signs such as ½, and groups of thousands."""
    text = with_plain_dashes(text).replace("\\$", "$")
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"(\d?) ?([¼-¾⅐-⅞])", _spell_fraction_sign, text).replace("\u2044", "/")
    return _GROUPED.sub(lambda number: re.sub(_GROUPING, ",", number[0]), text)


def _spell_fraction_sign(match: re.Match[str]) -> str:
    return f"{match[1]} {unicodedata.normalize('NFKC', match[2])}"


def with_slashed_fractions(text: str) -> str:
    """`text` with `2 1/2` for `2\\frac{1}{2}`."""
    return _FRACTION.sub(lambda m: f"{m[1]} {m[2] or ''}{m[3] or m[4]}/{m[5] or m[6]}", text).strip()


def with_words_as_digits(text: str) -> str:
    """`text` with `21` for `twenty-one`, up to ninety-nine."""
    return _IN_WORDS.sub(lambda m: str(sum(NUMBER_WORDS.get(w.lower(), 0) for w in m.groups(""))), text)


def number_value(text: str) -> Fraction | None:
    """The exact value of text that is one number and nothing else."""
    number = NUMBER.fullmatch(with_slashed_fractions(in_plain_digits(text)))
    if not number:
        return None
    if number["decimal"]:
        value = Fraction(number["decimal"].replace(",", ""))
    else:
        value = int(number["whole"] or 0) + Fraction(int(number["over"]), int(number["under"]))
    value *= Fraction(10) ** (int(number["exponent"] or 0) + POWERS_OF_TEN.get(number["scale"], 0))
    return -value if bool(number["minus"]) != bool(number["late_minus"]) else value


def bare_number(text: str) -> str:
    """`text` without a currency or per cent sign, or a full stop, as a spreadsheet's cell may have."""
    return re.sub(r"^(-?)\\?[$€£]\s*|\s*\\?[%$€£]$|(?<=\d)[.,]$", r"\1", text)


def as_list(items: list[str]) -> str:
    """The different `items`, between commas. Two spellings of one number count once."""
    by_value: dict[object, str] = {}
    for item in items:
        value = number_value(item)
        by_value.setdefault(item if value is None else value, item)
    return ", ".join(by_value.values())
