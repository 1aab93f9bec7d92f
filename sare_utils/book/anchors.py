"""Where on its chapter's page each result is, so that other pages can link to it."""

import re
from html import escape


def of_result(kind: str, name: str) -> str:
    """`kind` is "tables" or "figures"."""
    return _slug(f"{kind.removesuffix('s')}-{name}")


def of_verdict(claim: str) -> str:
    """The anchor of the verdict on the `claim` with that key."""
    return _slug(f"verdict-{claim}")


def of_headline(chapter: str, place: int) -> str:
    """The anchor of a `chapter`'s headline at that `place`, from 0."""
    return _slug(f"result-{chapter}-{place + 1}")


def of_paper(item: str) -> str:
    """The anchor of what answers an `item` of the paper, such as "Figure 1"."""
    return _slug(f"paper-{item}")


def link(text: str, chapter: str, anchor: str = "") -> str:
    """HTML that links plain `text` to a `chapter`, at an `anchor`. It works in Jupyter and in the book."""
    target = f"{chapter}.ipynb#{anchor}" if anchor else f"{chapter}.ipynb"
    return f'<a href="{escape(target)}">{escape(text)}</a>'


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
