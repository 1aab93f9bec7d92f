"""Verdicts as HTML: the front page's chart of them all, and the list at the top of a chapter."""

from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files

from sare_utils.analysis.claims import claims
from sare_utils.analysis.judging import AGAINST, OPEN, SUPPORTED, UNTESTABLE
from sare_utils.book import anchors
from sare_utils.columns import Row

_STYLE = f"<style>{files(__package__).joinpath('verdict_chart.css').read_text(encoding='utf-8')}</style>"
_TONES = {SUPPORTED: "for", AGAINST: "against", OPEN: "open", UNTESTABLE: "untested"}


def verdict_list(chapter: str, verdicts: Mapping[str, list[Row]]) -> str:
    """A line for each claim of a `chapter`'s `verdicts`, with each model's word, and a link to the rest."""
    items = ""
    for key, rows in verdicts.items():
        words = [f"<span>{escape(row['model'])} {_word(row)}</span>" for row in _tested(rows)]
        title = anchors.link(claims()[key].title, chapter, anchors.of_verdict(key))
        items += f"<li>{title}<div>{' '.join(words) or _word(rows[0])}</div></li>"
    return f'<div>{" ".join(_STYLE.split())}<ul class="sare-verdict-list">{items}</ul></div>' if items else ""


def _tested(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["verdict"] != UNTESTABLE]


def _tone(row: Row) -> str:
    return _TONES.get(row["verdict"], "depends")


def _word(row: Row) -> str:
    return f'<span class="sare-word {_tone(row)}">{escape(row["verdict"])}</span>'
