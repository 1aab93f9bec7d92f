"""The readers of an option's letter, and of yes or no."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from sare_utils.text import markup

_NAMED = r"(?i:(?:option|choice|letter)\W{1,4}|answer )"
_NO_FORMULA = r"(?![\w({]|['\u2019-]\w|\.[a-z]\.|[./]\d|\s*[=≈<>^_+*#\\])"
_OPENING_LETTER = re.compile(rf"\W*?(?P<named>{_NAMED})?(?P<bracket>[(\[])?(?P<letter>[A-Za-z]){_NO_FORMULA}")
# "A" and "I" are also words. Before one of these, they can only be letters.
_AFTER_A_LETTER = re.compile(
    r" (?:because|as|since|here|is|seems|and|or|but|which|for|with|given|due|based|if|so|in|only|not|then"
    r"|by|from|on|at|the|this|it|alone|overall|though|although|according|after|when|where"
    r"|without|regardless|of|to|\w+ly|\w+ing (?:the|it|that|best))\b"
)
_LEADS_TO_A_LETTER = r"\b(?:is|be|it's|\w+ly|choose|pick|select|with|[Ss]o|[Tt]hus|[Hh]ence|[Tt]herefore),?|:"
_INNER_LETTER = re.compile(
    rf"\b{_NAMED}([A-Z]){_NO_FORMULA}"
    r"|(?<![\w)])[(\[]([A-Z])[)\]]"
    rf"|(?:{_LEADS_TO_A_LETTER}) ([A-Z])(?:[.):]|$)"
    r"|\b([A-Z]) (?:is|must be|seems)(?: the)?(?: only| most)? (?:correct|right|best|answer|likely)\b"
    r"|\b[Oo]nly ([A-Z]) [a-z]"
)
# What follows a letter in a hedge: "B or C", "B, C", and "(B) zinc or (C) tin".
_SECOND_LETTER = re.compile(
    r"[)\]]?,? ?\(?(?:or|and|/|&)(?: maybe| possibly| perhaps)? ?"
    rf"(?:{_NAMED})?[(\[]?[A-Z]\b(?!\)? (?:is|are|am)\b)"
    r"|[)\]]?, ?[(\[]?[A-Z](?:[)\],.]|$| or | and )"
    r"|(?!\W*(?i:both|either|neither))[^.]*(?:\. ?[a-z][^.]*)? or (?:[(\[][A-Z][)\]]|[A-Z][).] )"
)
_DENIAL = re.compile(r"(?i)\b(?:not|neither|nor|incorrect|wrong|unlikely|eliminat\w+|rule[sd]? out)\b|n't")
_MARKED_LETTER = re.compile(r"(?:\*\*|\$|\\\( ?)([A-Z])(?:\*\*|\$| ?\\\))(?= (?!is\b)\w)")

_YES_OR_NO = r"(yes|no|true|false)(?![\w-])(?!,?\s*(?:or|and|/)\s*(?:yes|no|true|false)\b)"
_LEADS_TO_A_VERDICT = "so|thus|therefore|hence|in short|overall|probably|(?:most )?likely|definitely"
_OPENING_VERDICT = re.compile(rf"\W*(?:(?:{_LEADS_TO_A_VERDICT})\W+)?{_YES_OR_NO}")
_CLOSING_VERDICT = re.compile(rf"(?:\b(?:is|be|say)(?: \w+ly| therefore)?( not)?|[:,]) \W*{_YES_OR_NO}\W*$")
_NO_VERDICT = re.compile(r" (?:one|idea|way|answer|clear|evidence|information|longer|doubt)\b")


def read_letter(line: str, is_stated: bool, choices: Sequence[str] = ()) -> str | None:
    """The letter of the one option that `line` chooses, by its letter or by its text among `choices`."""
    line = markup.plain(_MARKED_LETTER.sub(r"(\1)", line))
    by_text = _letter_of_text(line, choices)
    if by_text and not re.fullmatch(r"\W*[A-Z]\W*", line):
        return by_text
    opening = _OPENING_LETTER.match(line)
    if opening and _is_a_letter(opening, is_stated):
        letter = opening["letter"].upper()
        is_hedged = bool(_SECOND_LETTER.match(line, opening.end()))
        is_denied = not is_stated and bool(opening["named"] and _DENIAL.search(_first_clause(line)))
    elif mentions := list(_INNER_LETTER.finditer(clause := _first_clause(line))):
        letters = {"".join(mention.groups("")) for mention in mentions}
        letter = min(letters)
        is_hedged = len(letters) > 1 or bool(_SECOND_LETTER.match(clause, mentions[0].end()))
        is_denied = bool(_DENIAL.search(clause))
    else:
        return _letter_of_text(re.split(r"\b(?:is|are|be) ", _first_clause(line))[-1], choices)
    is_offered = not choices or letter in ascii_uppercase[: len(choices)]
    return letter if is_offered and not is_hedged and not is_denied else None


def _is_a_letter(opening: re.Match[str], is_stated: bool) -> bool:
    """Whether the letter that opens a line names an option, and is no word or initial."""
    letter, rest = opening["letter"], opening.string[opening.end() :]
    if opening["named"] or not re.match(r"\s+\w", rest):
        return True
    if not is_stated or letter.islower():
        return False
    return letter not in "AI" or rest[1].isupper() or bool(_AFTER_A_LETTER.match(rest))


def _first_clause(line: str) -> str:
    sentence = markup.SENTENCE_END.split(line)[0]
    return re.split(r"(?<=\S),? (?:because|since|while|whereas|but|although)\b|, (?:not|as)\b|;", sentence)[0]


def _letter_of_text(text: str, choices: Sequence[str]) -> str | None:
    said = _spelling(text)
    options = zip(ascii_uppercase, choices, strict=False)
    return next((letter for letter, choice in options if said and _spelling(choice) == said), None)


def _spelling(text: str) -> str:
    text = re.sub(r"^(?:an?|the) ", "", markup.plain(text).casefold().strip(" .!\"'[]"))
    return "".join(text.split())


def read_yes_or_no(line: str, is_stated: bool) -> str | None:
    """The text "True" or "False", for the verdict that opens or closes `line`."""
    line = markup.plain(line).lower()
    if opening := _OPENING_VERDICT.match(line):
        rest = line[opening.end() :]
        # "No penguin flies" is no verdict, unless a label says that one comes next.
        starts_a_phrase = (
            _NO_VERDICT.match(rest)
            if is_stated
            else re.match(r" (?!(?:because|since|it|he|she|they|there|that|you)\b)\w", rest)
        )
        if not starts_a_phrase:
            return str(opening[1] in ("yes", "true"))
    if closing := _CLOSING_VERDICT.search(_first_clause(line)) or _CLOSING_VERDICT.search(line):
        return str((closing[2] in ("yes", "true")) != bool(closing[1]))
    return None
