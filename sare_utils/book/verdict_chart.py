"""Verdicts as HTML: the front page's chart of them all, and the short one at the top of a chapter."""

from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files
from math import ceil

import pandas as pd

from sare_utils.analysis.bootstrap import Estimate
from sare_utils.analysis.claims import claims
from sare_utils.analysis.judging import AGAINST, OPEN, SUPPORTED, UNTESTABLE
from sare_utils.book import anchors
from sare_utils.columns import Row

_CSS = files(__package__).joinpath("verdict_chart.css").read_text(encoding="utf-8")
_STYLE = f"<style>{' '.join(_CSS.split())}</style>"  # in Markdown, a blank line would end the HTML
_TONES = {SUPPORTED: "for", AGAINST: "against", OPEN: "open", UNTESTABLE: "untested"}
_MOST_ABREAST = 3
_REACH = 47  # per cent of a track, on either side of the bar
_KEY = (
    "Each cell gives our estimate against the bar that it must clear, which is the control give or take an "
    "allowance. The dot is the margin between the two, with its interval: right of the upright line favours "
    "the paper. Each claim has its own scale. An AUROC is the chance of telling a wrong answer from a right "
    "one, so 0.5 is guessing."
)


def chart(verdicts: pd.DataFrame) -> str:
    """A table like `sare.verdicts`', with a row for each claim and a column for each model that tests one."""
    by_claim = {key: rows.to_dict("records") for key, rows in verdicts.groupby("key", sort=False)}
    return f'{_grid(by_claim, with_numbers=True)}<p class="sare-caption">{_KEY}</p>'


def in_brief(verdicts: Mapping[str, list[Row]]) -> str:
    """The same for one chapter's `verdicts`, by claim, in words alone."""
    return _grid(verdicts, with_numbers=False) if verdicts else ""


def _grid(verdicts: Mapping[str, list[Row]], with_numbers: bool) -> str:
    rows = [row for own in verdicts.values() for row in own]
    tested = {row["model"] for row in _tested(rows) or rows}
    models = [name for name in dict.fromkeys(row["model"] for row in rows) if name in tested]
    abreast = min(len(models), _MOST_ABREAST)
    is_many = len(models) > abreast  # then each cell names its own model
    names = "".join(f"<div>{escape(name)}</div>" for name in ["The paper's claim", *models])
    head = "" if is_many else f'<div class="models" aria-hidden="true">{names}</div>'
    body = "".join(
        _claim(key, [row for row in own if row["model"] in models], with_numbers)
        for key, own in verdicts.items()
    )
    return (
        f'<div>{_STYLE}<div class="sare-verdicts{" many" if is_many else ""} tex2jax_ignore mathjax_ignore" '
        f'style="--abreast:{abreast};--lines:{ceil(len(models) / abreast)}">{head}{body}</div></div>'
    )


def _claim(key: str, rows: list[Row], with_numbers: bool) -> str:
    claim = claims()[key]
    about = anchors.link(claim.title, claim.chapter, anchors.of_verdict(key))
    if with_numbers:
        about += escape(f"{claim.unit}, against {claim.control}")
        if claim.allowance:
            about += f", {'plus' if claim.allowance > 0 else 'less'} {abs(claim.allowance):g}"
    ends = [abs(row[end]) for row in _tested(rows) for end in ("margin", "margin_low", "margin_high")]
    cells = ""
    for row in rows:
        is_drawn = with_numbers and row["verdict"] != UNTESTABLE
        drawn = _margin(row, claim.digits, widest=max(ends) or 1) if is_drawn else ""
        cells += (
            f'<div class="cell {_TONES.get(row["verdict"], "depends")}">'
            f'<div class="model">{escape(row["model"])}</div>{drawn}'
            f'<div class="said"><span>{escape(row["verdict"])}</span></div></div>'
        )
    return f'<div class="claim"><div class="about">{about}</div>{cells}</div>'


def _margin(row: Row, digits: int, widest: float) -> str:
    margin = Estimate(row["margin"], row["margin_low"], row["margin_high"], p=float("nan"))
    dot, low, high = (50 + _REACH * number / widest for number in margin[:3])
    said = f"Margin {margin.text(digits)}"
    return (
        f'<div class="track" role="img" aria-label="{said}" title="{said}">'
        f'<div class="interval" style="left:{low:.1f}%;width:{high - low:.1f}%"></div>'
        f'<div class="dot" style="left:{dot:.1f}%"></div></div>'
        f'<div class="numbers">{row["value"]:z.{digits}f} against {row["bar"]:z.{digits}f}</div>'
    )


def _tested(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["verdict"] != UNTESTABLE]
