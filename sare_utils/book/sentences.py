"""Pieces of the sentences that read a chapter's results."""

from collections.abc import Iterable

import numpy as np


def in_words(items: Iterable[object], none: str = "no run") -> str:
    """The `items` as "a, b and c", or `none` if there are none."""
    *rest, last = [str(item) for item in items] or [none]
    return f"{', '.join(rest)} and {last}" if rest else last


def span(values: Iterable[float], form: str = ".2f") -> str:
    """The least and the greatest of the `values`, as "1.00 to 2.50", in the format `form`."""
    known = [value for value in values if np.isfinite(value)]
    if not known:
        return "undefined"
    form = form.replace(".", "z.")  # no minus sign on a zero
    return " to ".join(dict.fromkeys(format(end, form) for end in (min(known), max(known))))
