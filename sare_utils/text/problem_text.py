"""A problem's question, options, passages and other columns, put into a prompt's braces."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

# A LaTeX command is matched too, so that \boxed{answer} is never taken for a column.
_BRACES = re.compile(r"(?P<command>\\[a-zA-Z]{2,}\{[^{}]*\})|\{(?P<name>[^{}\n]+)\}")
_OPTIONS = ("choices", "options")
_PASSAGE_FIELDS = ("paragraph_text", "sentences", "text", "contents", "content", "contexts", "passage")


def in_braces(template: str) -> list[str]:
    """Each name that `template` has in braces, once."""
    return list(dict.fromkeys(match["name"] for match in _BRACES.finditer(template) if match["name"]))


def named_columns(template: str, columns: Collection[str]) -> dict[str, str]:
    """For each name in the braces of `template`, which of the `columns` it names, in any letter case."""
    folded = {column.casefold(): column for column in columns}
    names = [name for name in in_braces(template) if name != "question" and name.casefold() in folded]
    return {name: name if name in columns else folded[name.casefold()] for name in names}


def fill(
    template: str, question: str, choices: Sequence[str], context: str | None, cells: Mapping[str, Any]
) -> str:
    """`template` with its braces filled. Those that name nothing stay as they are.

    `cells` are the problem's other columns. The `context` goes before the `question` and the `choices` after
    it, unless the template has a place for them.
    """
    texts = {name: as_text(cells[column]) for name, column in named_columns(template, cells).items()}
    options = "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices, strict=False))
    asked = in_braces(template)
    if options:
        texts |= {name: options for name in _OPTIONS if name in asked}
    if context is not None and "context" in asked:
        texts["context"] = context
    placed = set(texts.values())
    if options and options not in placed and not placed >= set(choices):
        question = f"{question}\nOptions:\n{options}"
    if context and context not in placed:
        question = f"{context}\n\n{question}"
    texts["question"] = question
    return _BRACES.sub(lambda match: texts.get(match["name"], match[0]), template)


def as_text(cell: Any) -> str:
    """A `cell` as a model should read it. Of a passage, only the title and text: the rest may be hints."""
    if isinstance(cell, dict):
        field = next((name for name in _PASSAGE_FIELDS if name in cell), None)
        if field is None:
            return json.dumps(cell, ensure_ascii=False, default=str)
        if isinstance(cell.get("title"), list):  # HotpotQA on the Hub: a list for each field
            return "\n\n".join(map(_passage, cell["title"], cell[field], strict=False))
        return _passage(cell["title"], cell[field]) if cell.get("title") else as_text(cell[field])
    if isinstance(cell, list):
        if len(cell) == 2 and isinstance(cell[0], str) and isinstance(cell[1], list):  # HotpotQA's own files
            return _passage(*cell)
        return "\n\n".join(map(as_text, cell))
    return "" if cell is None else str(cell).strip()


def _passage(title: str, text: str | list[str]) -> str:
    sentences = [text] if isinstance(text, str) else text
    return f"{title}: " + " ".join(sentence.strip() for sentence in sentences)
