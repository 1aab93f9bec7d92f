"""Whether an answer in words names the same thing as the gold."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from sare_utils.text.markup import with_plain_dashes
from sare_utils.text.numerals import POWERS_OF_TEN, with_words_as_digits


def _any_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ARTICLES = _any_of("a an the")
_LINKS = _any_of("of and in on at by from to for during as")
_ROUGHLY = _any_of("about around approximately roughly nearly almost over circa close")
_IS = _any_of("is was are were be")
_AGAINST = _any_of("not than unlike before after except nor neither never")
_TITLES = _any_of(
    "sir dame lord king queen emperor president prime minister pope dr mr mrs ms professor general captain"
)
# Words that say what sort of thing a name is, and so can be left off it.
_SORTS = _any_of(
    "ocean sea river lake island islands mountains mount county counties region province district state "
    "city town village municipality municipalities country company inc ltd corporation corp co group club "
    "football fc sc party language origin descent magazine newspaper film films movie series music band team "
    "dynasty empire university college school airport park festival award records games channel network "
    "church station"
)
# Words that make another name of the one that they come before.
_RENAMES = _any_of("new north south east west northern southern eastern western non anti vice")
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_SPELLINGS = {word: str(place) for place, word in enumerate(_ORDINALS.split(), 1)}
_SPELLINGS |= {"&": "and", "saint": "st", "mt": "mount", "vs": "v", "versus": "v"}

_WORD = re.compile(r"(?:(?<![\w.])-)?\d+(?:[.,]\d+)*[^\W_]*|[^\W_]+(?:'[^\W_]+)*(?:\+\+|#)?|&")
_REASON = re.compile(r",? (?:because|since|although|whereas|while|but) |\. (?:It|Its|This|The|He|She|They) ")


class _Word(NamedTuple):
    text: str  # in lower case, and in one spelling
    is_name: bool  # it has a capital
    ends_phrase: bool  # punctuation or nothing comes next
    comma_follows: bool


def same_text(answer: str, gold: str, is_alias: bool = False) -> bool:
    """Whether `answer` gives `gold`. A gold may be anywhere in a sentence; an alias must be its point."""
    said, wanted = _words(answer), _words(gold)
    if not wanted:
        return answer.strip(" .\"'[]").casefold() == gold.strip(" .\"'[]").casefold()
    if _same_words(said, wanted):
        return True
    if not _REASON.search(gold):
        answer = _REASON.split(answer)[0]
        said = _words(answer)
    if _texts(said).count("or") > _texts(wanted).count("or"):
        return False
    if any(_is_claimed(said, at, at + len(wanted), is_alias) for at in _places_of(wanted, said)):
        return True
    points = list(_points(answer))
    if any(_same_words(point, form) or _same_name(point, form) for form in _forms(gold) for point in points):
        return True
    sides = re.split(r" (?:is|was) ", answer)
    return any(_abbreviates(side, gold) or _abbreviates(gold, side) for side in sides)


def _words(text: str) -> list[_Word]:
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", with_plain_dashes(text)))
    text = unicodedata.normalize("NFC", text).replace("\u2019", "'")
    text = re.sub(r"\b(?:[A-Za-z]\.){2,}", lambda letters: letters[0].replace(".", ""), text)
    text = re.sub(r"\b(\d\d)(\d\d)-(\d\d)\b(?!-)", r"\1\2-\1\3", with_words_as_digits(text))  # 1861-65
    words: list[_Word] = []
    for match in _WORD.finditer(text):
        word = re.sub(r"(?<=\d)(?:st|nd|rd|th)$|,(?=\d{3})|'", "", match[0].casefold())
        is_initial = match[0] == "A" and text.startswith(".", match.end())
        if word not in _ARTICLES or is_initial or (match[0] == "A" and words):  # "vitamin A"
            ends_phrase = not re.match(r"[ -]+\w", text[match.end() : match.end() + 4])
            comma_follows = text.startswith(",", match.end())
            words.append(_Word(_SPELLINGS.get(word, word), match[0][0].isupper(), ends_phrase, comma_follows))
    return words


def _texts(words: list[_Word]) -> list[str]:
    return [word.text for word in words]


def _is_number(word: _Word) -> bool:
    return word.text.lstrip("-")[0].isdigit() or word.text in POWERS_OF_TEN


def _same_word(said: _Word, wanted: _Word) -> bool:
    if wanted.is_name or _is_number(wanted) or len(wanted.text) < 4:
        return said.text == wanted.text
    return said.text.removesuffix("s") == wanted.text.removesuffix("s")


def _same_words(said: list[_Word], wanted: list[_Word]) -> bool:
    """The same words, whatever their spacing. Those of a list, a date or "X of Y" may come in any order."""
    if len(said) == len(wanted) and all(map(_same_word, said, wanted, strict=True)):
        return True
    numbers = [word.text for word in wanted if _is_number(word)]
    if numbers != [word.text for word in said if _is_number(word)]:
        return False
    if "".join(_texts(said)) == "".join(_texts(wanted)):
        return True
    links = {"of", "and"}
    may_reorder = numbers or links & {*_texts(said), *_texts(wanted)} or all(w.ends_phrase for w in wanted)
    said_items, wanted_items = (sorted(set(_texts(words)) - links) for words in (said, wanted))
    return bool(may_reorder) and said_items == wanted_items


def _places_of(wanted: list[_Word], said: list[_Word]) -> list[int]:
    starts = range(len(said) - len(wanted) + 1)
    return [at for at in starts if all(map(_same_word, said[at : at + len(wanted)], wanted, strict=False))]


def _is_claimed(said: list[_Word], start: int, end: int, is_alias: bool) -> bool:
    """Whether the sentence gives `said[start:end]` as its answer, and does not just mention it."""
    before, after, last = _texts(said[:start]), _texts(said[end:]), said[end - 1]
    previous = said[start - 1] if start and not said[start - 1].ends_phrase else None
    following = None if last.ends_phrase else said[end]
    if previous and (previous.text in _AGAINST or (previous.text in _RENAMES and previous.is_name)):
        return False
    if previous and (
        previous.text in ("non", "anti") or (previous.text in _LINKS and before[-2:-1] == ["not"])
    ):
        return False
    if following and (following.text in POWERS_OF_TEN or after[:2] in (["is", "not"], ["was", "not"])):
        return False
    is_in_title_case = all(word.is_name for word in said) and len(said) > end - start + 2
    if (
        following
        and last.is_name
        and following.is_name
        and following.text not in _SORTS
        and not is_in_title_case
    ):
        return False  # Paris Hilton is not Paris
    if before[-1:] == ["of"] and following and following.text in _IS:
        return False  # "the capital of India is Delhi" is not India
    if not is_alias:
        return True
    # Aliases are many, and some are everyday words.
    if not any(word.is_name or len(word.text) > 3 for word in said[start:end]):
        return False
    opens = not before and (following is None or following.text in _IS | _SORTS)
    return opens or (following is None and previous is not None and previous.text in _IS | _LINKS | _TITLES)


def _points(answer: str) -> Iterator[list[_Word]]:
    """The phrases that may be all that `answer` says: the whole, and what comes after or before its verb."""
    said = _words(re.sub(r"\([^()]*\)", "", answer))
    yield _without_lead(said)
    verbs = [at for at, word in enumerate(said) if word.text in _IS]
    if verbs and not _AGAINST & set(_texts(said)):
        yield _without_lead(said[verbs[-1] + 1 :])
        yield said[: verbs[0]]


def _forms(gold: str) -> Iterator[list[_Word]]:
    """The ways to say `gold` in fewer words, without losing what it names."""
    unbracketed = re.sub(r"\([^()]*\)", "", gold)
    texts = [unbracketed, *re.findall(r"\(([A-Z.]{2,})\)", gold)]
    if nicknamed := re.search(r"(?<=\w )[\"“(]([A-Z]\w+)[\"”)]((?: [A-Z][\w'-]+)+)", gold):
        texts.append(nicknamed[1] + nicknamed[2])
    name = r"[A-Z][\w.'-]*(?: (?:of |upon |de )?[A-Z][\w.'-]*)*"
    if placed := re.fullmatch(rf"(?:the |in )?({name})(?:(?:,| in) {name}){{1,3}}\.?", unbracketed.strip()):
        texts.append(placed[1])  # Tehran, of "Tehran, Iran"
    for text in texts:
        words = _without_lead(_words(text))
        yield words
        yield from _without_description(words)


def _without_lead(words: list[_Word]) -> list[_Word]:
    start = 0
    while start < len(words) - 1 and words[start].text in _LINKS | _ROUGHLY | _TITLES:
        start += 1
    return words[start:]


def _without_description(words: list[_Word]) -> Iterator[list[_Word]]:
    """Of "ranch hand Jett Rink", "40 members" or "Atlantic Ocean", the name or the number."""
    marked = [at for at, word in enumerate(words) if word.is_name or _is_number(word)]
    if not marked:
        if len(words) > 1 and words[-1].text in _SORTS:
            yield words[:-1]
        return
    before, core, after = words[: marked[0]], words[marked[0] : marked[-1] + 1], words[marked[-1] + 1 :]
    is_a_role = len(core) > 1 and core[0].is_name and not (_LINKS | _AGAINST | _RENAMES) & set(_texts(before))
    if before and not is_a_role and not set(_texts(before)) <= _SORTS | {"of"}:
        return
    is_a_count = all(map(_is_number, core)) and len(after) <= 2 and not {"bc", "bce"} & set(_texts(after))
    if is_a_count or set(_texts(after)) <= _SORTS:
        yield core
        if len(core) > 1 and core[-1].text in _SORTS and core[-2].text not in _SORTS | _RENAMES:
            yield core[:-1]


def _same_name(said: list[_Word], wanted: list[_Word]) -> bool:
    """Whether two names of two words or more differ only in middle names, initials or a short first name."""
    short, full = sorted([said, wanted], key=len)
    if len(short) < 2 or short[-1].text != full[-1].text or short[-1].text in _SORTS | _RENAMES:
        return False
    if not all(word.is_name for word in [*wanted, *full]):
        return False
    if _RENAMES & (set(_texts(full)) - set(_texts(short))):
        return False
    if any(word.comma_follows for word in [*said[:-1], *wanted[:-1]]):
        return False  # a list of names, or a place within another
    if _texts(full[-len(short) :]) == _texts(short):  # known by a middle name
        return True
    if not _same_given_name(short[0].text, full[0].text):
        return False
    middle_names = iter(_texts(full[1:-1]))
    return all(any(_same_given_name(word.text, name) for name in middle_names) for word in short[1:-1])


def _same_given_name(one: str, other: str) -> bool:
    short, full = sorted([one, other], key=len)
    return short == full or (full.startswith(short) and (len(short) == 1 or len(full) - len(short) > 1))


def _abbreviates(short: str, name: str) -> bool:
    letters = re.sub(r"^[Tt]he |\.", "", short.strip())
    words = [word for word in _words(name) if word.text not in _LINKS]
    initials = "".join(word.text[0] for word in words).upper()
    return len(letters) > 1 and letters == initials and all(word.is_name for word in words)
