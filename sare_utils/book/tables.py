"""A table of results as HTML, CSV and LaTeX. In each, text stays text."""

import re
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sare_utils.analysis.ranking import Estimate
from sare_utils.store.folder import replacing

Results: TypeAlias = pd.DataFrame | Mapping[Any, pd.DataFrame | pd.Series | Mapping[str, Any]]
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
}  # fmt: skip


def as_table(results: Results) -> pd.DataFrame:
    """A table as it is, or one made of a row, or of a table, for each label."""
    if isinstance(results, pd.DataFrame):
        return results
    if all(isinstance(part, pd.DataFrame) for part in results.values()):
        return pd.concat(results)
    return pd.DataFrame([dict(row) for row in results.values()], pd.Index(list(results)), dtype=object)


def cell_text(cell: object, digits: int) -> str:
    if isinstance(cell, Estimate):
        return cell.text(digits)
    if isinstance(cell, float | np.floating):
        return f"{cell:z.{digits}f}" if np.isfinite(cell) else "undefined"
    return " ".join((", ".join(map(str, cell)) if isinstance(cell, tuple) else str(cell)).split())


def _texts(table: pd.DataFrame, digits: int) -> list[list[str]]:
    rows = [["", *table.columns], *([label, *row] for label, *row in table.itertuples(name=None))]
    return [[cell_text(cell, digits) for cell in row] for row in rows]


def to_html(table: pd.DataFrame, caption: str, digits: int) -> str:
    """Each cell names its column, so that a narrow screen can show a row as a card."""
    names, *rows = ([escape(text) for text in row] for row in _texts(table, digits))
    head = "".join(f'<th scope="col">{name}</th>' for name in names)
    body = ""
    for label, *cells in rows:
        shown = (re.sub(r" (\(\S+ to \S+\))$", r" <small>\1</small>", cell) for cell in cells)
        body += f'<tr><th scope="row">{label}</th>'
        body += "".join(f'<td data-name="{n}">{c}</td>' for n, c in zip(names[1:], shown, strict=True))
        body += "</tr>"
    return (
        f'<div class="sare-table tex2jax_ignore mathjax_ignore"><table><caption>{escape(caption)}</caption>'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def to_latex(table: pd.DataFrame, caption: str, digits: int) -> str:
    """A `table` that needs only booktabs."""
    marks = str.maketrans(_LATEX)
    head, *rows = (
        " & ".join(text.translate(marks) for text in row) + r" \\" for row in _texts(table, digits)
    )
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption.translate(marks)}}}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}", r"\toprule", head, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def write_csv(table: pd.DataFrame, file: Path, missing: str = "undefined") -> None:
    """Numbers in full, with an estimate's interval in columns of its own."""
    columns = {}
    for name, column in table.items():
        if not column.map(lambda cell: isinstance(cell, Estimate)).any():
            columns[name] = column
            continue
        for suffix, field in (("", "value"), (", low", "low"), (", high", "high")):
            columns[f"{name}{suffix}"] = [getattr(cell, field, None if suffix else cell) for cell in column]
    plain = pd.DataFrame(columns, table.index).map(_inert).rename(index=_inert, columns=_inert)
    with replacing(file) as draft:
        plain.to_csv(draft, na_rep=missing)


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula, also after a separator that it guesses."""
    return re.sub(r"(^|[;\t\r\n])(?=\s*[=+\-@])", r"\1'", cell) if isinstance(cell, str) else cell
