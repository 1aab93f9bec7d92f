"""A table of results as HTML, CSV and LaTeX. In each, text stays text."""

import re
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sare_utils.analysis.bootstrap import Estimate
from sare_utils.analysis.methods import label_of
from sare_utils.store.folder import replacing
from sare_utils.store.run import Run

type Results = pd.DataFrame | Mapping[Any, pd.DataFrame | pd.Series | Mapping[Any, Any]]
# pandas' own escaping leaves out the caption, and the last five of these.
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def as_table(results: Results) -> pd.DataFrame:
    """A table as it is, or one made of a row, or of a table, for each key. Methods get their labels."""
    if isinstance(results, pd.DataFrame):
        table = results
    elif all(isinstance(part, pd.DataFrame) for part in results.values()):
        table = pd.concat(dict(zip(_row_names(list(results)), results.values(), strict=True)))
    else:
        index = pd.Index(_row_names(list(results)))
        table = pd.DataFrame([dict(row) for row in results.values()], index, dtype=object)
    return table.rename(index=label_of, columns=label_of)


def _row_names(keys: list[Any]) -> list[Any]:
    """A run is named by its model and its dataset, or by the dataset alone if there is one model."""
    rows = [key if isinstance(key, tuple) else (key,) for key in keys]
    several_models = len({part.checkpoint for row in rows for part in row if isinstance(part, Run)}) > 1

    def names(part: Any) -> list[Any]:
        if not isinstance(part, Run):
            return [part]
        return [part.model_title, part.dataset_title] if several_models else [part.dataset_title]

    named = [tuple(name for part in row for name in names(part)) for row in rows]
    return [row if len(row) > 1 else row[0] for row in named]


def cell_text(cell: object, digits: int) -> str:
    if isinstance(cell, Estimate):
        return cell.text(digits)
    if isinstance(cell, float | np.floating):
        return f"{cell:z.{digits}f}" if np.isfinite(cell) else "undefined"
    if isinstance(cell, tuple):
        return ", ".join(cell_text(part, digits) for part in cell)
    return " ".join(str(cell).split())


def to_html(table: pd.DataFrame, caption: str, digits: int) -> str:
    """Rows are grouped under the first level of their index, which is often the model.

    Each cell names its column, so that a narrow screen can show a wide table's row as a card.
    """

    def text(cell: object) -> str:
        return escape(cell_text(cell, digits))

    names, body, group = [text(name) for name in table.columns], "", None
    for label, *cells in table.itertuples(name=None):
        if isinstance(label, tuple):
            if label[0] != group:
                group = label[0]
                body += f'<tr><th scope="rowgroup" colspan="{len(names) + 1}">{text(group)}</th></tr>'
            label = label[1:]
        body += f'<tr><th scope="row">{text(label)}</th>'
        for name, cell in zip(names, cells, strict=True):
            shown = re.sub(r" (\(\S+ to \S+\))$", r" <small>\1</small>", text(cell))
            body += f'<td data-name="{name}">{shown}</td>'
        body += "</tr>"
    head = "".join(f'<th scope="col">{name}</th>' for name in ["", *names])
    is_wide = len(names) > 2 or any(isinstance(cell, str) for cell in table.to_numpy().flat)
    return (
        f'<div class="sare-table{" cards" if is_wide else ""} tex2jax_ignore mathjax_ignore">'
        f"<table><caption>{escape(caption)}</caption>"
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def to_latex(table: pd.DataFrame, caption: str, digits: int) -> str:
    """A `table` that needs only booktabs."""

    def text(cell: object) -> str:
        return cell_text(cell, digits).translate(_LATEX)

    texts = table.map(text).rename(index=text, columns=text)
    texts.index.names, texts.columns.name = [None] * texts.index.nlevels, None
    return texts.style.to_latex(
        caption=caption.translate(_LATEX),
        column_format="l" * texts.index.nlevels + "r" * len(texts.columns),
        hrules=True,
        multirow_align="naive",
        position_float="centering",
    )


def to_csv(table: pd.DataFrame, missing: str = "undefined") -> str:
    """Numbers in full, with an estimate's interval in columns of its own."""
    columns = {}
    for name, column in table.items():
        if not any(isinstance(cell, Estimate) for cell in column):
            columns[name] = column
            continue
        columns[name] = [cell.value if isinstance(cell, Estimate) else cell for cell in column]
        for end in ("low", "high"):
            columns[f"{name}, {end}"] = [getattr(cell, end, None) for cell in column]
    plain = pd.DataFrame(columns, table.index).map(_inert).rename(index=_inert, columns=_inert)
    return plain.to_csv(na_rep=missing, lineterminator="\n")


def write_csv(table: pd.DataFrame, file: Path, missing: str = "undefined") -> None:
    with replacing(file) as draft:
        draft.write_text(to_csv(table, missing), encoding="utf-8")


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula, also after a separator that it guesses."""
    return re.sub(r"(^|[;\t\r\n])(?=\s*[=+\-@])", r"\1'", cell) if isinstance(cell, str) else cell
