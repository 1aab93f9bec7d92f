"""The six benchmarks, the built-in problems and a user's own questions, as one kind of table."""

import logging
import operator
from itertools import chain
from typing import NamedTuple

import pandas as pd

from sare_utils.errors import SareError
from sare_utils.inputs import sources
from sare_utils.inputs.builtin_problems import word_problems
from sare_utils.inputs.column_roles import Roles, known_names
from sare_utils.inputs.files import arrow_rows, frame_rows
from sare_utils.inputs.golds import gold_fields, settle_golds
from sare_utils.inputs.problem_columns import PROBLEM_ROLES, ProblemColumns
from sare_utils.inputs.records import (
    Placed,
    Table,
    at_row,
    digest,
    filled_cells,
    numbered,
    reading,
    require_readable,
)
from sare_utils.inputs.sources import Source
from sare_utils.settings import DEFAULT_DATASET, PAPER_N, InputSettings
from sare_utils.text.problem_text import as_text, in_braces, named_columns

log = logging.getLogger(__name__)
COLUMNS = ["problem_id", "question", "gold", "kind", "choices", "aliases"]
_MATH_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)


class Benchmark(NamedTuple):
    """Where the Hub keeps one of the paper's benchmarks, and how it is graded."""

    title: str
    hub_id: str
    configs: tuple[str | None, ...]
    split: str
    kind: str
    gold_column: str = "answer"

    @property
    def roles(self) -> Roles:
        """The names of its columns."""
        return PROBLEM_ROLES | {"question": "question; problem", "gold": self.gold_column, "kind": ""}


BENCHMARKS = {
    "gsm8k": Benchmark("GSM8K", "openai/gsm8k", ("main",), "test", "number"),
    "math": Benchmark("MATH", "EleutherAI/hendrycks_math", _MATH_SUBJECTS, "test", "math", "solution"),
    "csqa": Benchmark("CSQA", "tau/commonsense_qa", (None,), "validation", "choice", "answerkey"),
    "strategyqa": Benchmark("StrategyQA", "ChilleD/StrategyQA", (None,), "test", "boolean"),
    "hotpotqa": Benchmark("HotpotQA", "hotpotqa/hotpot_qa", ("distractor",), "validation", "text"),
    "musique": Benchmark("MuSiQue", "dgslibisey/MuSiQue", (None,), "validation", "text"),
}


def load_problems(
    name: Source = DEFAULT_DATASET,
    n: int | None = PAPER_N,
    seed: int = 0,
    file: Source | None = None,
    columns: dict[str, str] | None = None,
    kind: str | None = None,
    prompt: str = InputSettings.prompt,
) -> pd.DataFrame:
    """The first `n` problems of an order that `seed` decides, or all of them for `n=None`.

    `name` is "builtin", a benchmark, or your own questions: a file, a folder, a Hub dataset's id, a DataFrame
    or a `datasets.Dataset`. `file` is a benchmark's local copy. For your own questions, `columns` names a
    role's column, and `kind` says how to grade. Rows that differ only in a column that `prompt` names are
    different problems.

    Where there are any, `context` holds the passages that go before the question, and `other_columns` all
    else that a prompt may name.
    """
    settings = InputSettings(n=n, seed=seed, columns=columns, kind=kind, prompt=prompt)
    if file is None:
        problems = read_dataset(name, settings)[1]
    elif sources.is_named(name) and str(name).lower() in BENCHMARKS:
        problems = _read_benchmark(str(name).lower(), file, prompt)
    else:
        raise SareError(
            f"file is a local copy of a benchmark, so name must be one of {', '.join(BENCHMARKS)}."
        )
    return in_seeded_order(problems, seed).iloc[:n]


def in_seeded_order(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """An order that depends on each problem alone, so a larger sample extends a smaller one."""
    ranks = [digest([seed, problem_id]) for problem_id in table["problem_id"]]
    return table.iloc[sorted(range(len(ranks)), key=ranks.__getitem__)].reset_index(drop=True)


def problems_digest(problems: pd.DataFrame, prompt: str) -> str:
    """What tells one table of `problems` from another, with the cells that `prompt` names."""
    rows = problems[["problem_id", "kind", "aliases"]].to_numpy().tolist()
    if "other_columns" in problems:
        for row, cells in zip(rows, problems["other_columns"], strict=True):
            row += _named_cells(prompt, cells)
    return digest(sorted(rows))


def _named_cells(prompt: str, cells: dict[str, object]) -> list[str]:
    return [as_text(cells[column]) for column in named_columns(prompt, cells).values()]


def read_dataset(dataset: Source, settings: InputSettings) -> tuple[str, pd.DataFrame]:
    """The name and all the problems of `NAME`, `NAME=FILE`, or a source of a user's own questions."""
    if not sources.is_named(dataset):
        problems = _read_own(dataset, settings)
        return sources.table_name(problems["question"]), problems
    name, _, file = str(dataset).partition("=")
    name = next((short for short, each in BENCHMARKS.items() if each.hub_id == dataset), name.lower())
    if str(dataset).lower() == DEFAULT_DATASET:
        columns = ProblemColumns(Table(numbered(word_problems())), PROBLEM_ROLES)
        with reading(name):
            _require_context(problems := _problems(columns, None), settings.prompt)
        return name, problems.drop_duplicates("problem_id", ignore_index=True)
    if name in BENCHMARKS:
        return name, _read_benchmark(name, file or None, settings.prompt)
    if not sources.exists(dataset):
        raise SareError(
            f"{str(dataset)!r} is neither a file nor a dataset. Give a file, a folder, a Hub id such as "
            f"owner/name, NAME or NAME=FILE: {', '.join([DEFAULT_DATASET, *BENCHMARKS])}."
        )
    return sources.short_name(dataset), _read_own(dataset, settings)


def _read_benchmark(name: str, file: Source | None, prompt: str) -> pd.DataFrame:
    benchmark, label = BENCHMARKS[name], name if file is None else sources.label(file)
    table = _download(name) if file is None else sources.open_table(file, known_names(benchmark.roles, None))
    with reading(label):
        columns = ProblemColumns(table, benchmark.roles)
        for role in ["question", "gold", "choices"] if benchmark.kind == "choice" else ["question", "gold"]:
            columns.require(role)
        problems = _problems(columns, benchmark.kind)
        # The paper asks with no passages, so they go only where a prompt names them. The ids stay the same,
        # so that a run with passages pairs with one without.
        if "context" in problems:
            for cells, context in zip(problems["other_columns"], problems.pop("context"), strict=True):
                cells["context"] = context
        if "other_columns" in problems:  # which of two repeats stays must not depend on their order
            repeats = problems[problems.duplicated("problem_id", keep=False)]
            ranked = repeats.sort_values("other_columns", key=lambda cells: cells.map(repr))
            problems = problems.drop(ranked.index[ranked.duplicated("problem_id")])
        if "context" not in in_braces(prompt):
            columns.of["context"] = []
        return _reported(problems, columns, label, prompt)


def _download(name: str) -> Table:
    benchmark = BENCHMARKS[name]
    advice = f"Check the network, give a local copy as {name}=FILE, or use the dataset {DEFAULT_DATASET}."
    parts = sources.download(benchmark.hub_id, benchmark.configs, benchmark.split, advice)
    rows = chain.from_iterable(arrow_rows(sources.as_arrow(part)) for part in parts)
    return Table((place, filled_cells(place, row)) for place, row in rows)


def _read_own(source: Source, settings: InputSettings) -> pd.DataFrame:
    table = sources.open_table(source, known_names(PROBLEM_ROLES, settings.columns))
    with reading(label := sources.label(source)):
        columns = ProblemColumns(table, PROBLEM_ROLES, settings.columns)
        columns.require("question")
        if not settings.kind:  # without answers, nothing else tells what to ask for
            columns.require("gold")
        problems = _problems(columns, settings.kind, settings.prompt)
        return _reported(problems, columns, label, settings.prompt)


def as_problems(table: Source, prompt: str = InputSettings.prompt) -> pd.DataFrame:
    """Every row of a `table` that has questions, with the `COLUMNS` filled in. Gold is optional.

    Rows that differ only in a column that `prompt` names are different problems.
    """
    if not isinstance(table, pd.DataFrame):
        records = sources.all_rows(table, known_names(PROBLEM_ROLES, None))
        table = pd.DataFrame([record for _, record in records], dtype=object)
    if table.empty:
        raise SareError("There are no problems to solve.")
    given = table.reset_index(drop=True)
    with reading("the problems"):
        rows = frame_rows(given.drop(columns="other_columns", errors="ignore"))
        filled = Table((place, filled_cells(place, row)) for place, row in rows)
        columns = ProblemColumns(filled, PROBLEM_ROLES)
        columns.require("question")
        if set(COLUMNS) <= set(given):  # it is from `load_problems`, but may have gained columns since
            found = _table(columns.problems("text"), [])
        else:
            found = _problems(columns, None, prompt, needs_golds=False)
            _report(columns, "the problems", prompt)
        if "other_columns" in given and "other_columns" in found:
            found["other_columns"] = given["other_columns"].combine(found["other_columns"], operator.or_)
        new = [name for name in found if name != "problem_id" or name not in given]
        problems = given.assign(**{name: found[name] for name in new})
        _require_context(problems, prompt)
    return problems


def _problems(
    columns: ProblemColumns, kind: str | None, prompt: str | None = None, needs_golds: bool = True
) -> pd.DataFrame:
    """Given a `prompt`, a problem's id covers its context and the cells that the prompt names."""
    rows, needs_golds = columns.problems(kind), needs_golds and bool(columns.of["gold"])
    for place, row in rows:
        row["named"] = _named_cells(prompt or "", row["other_columns"])
        require_readable(place, row | {"other_columns": None})
        with at_row(place):
            row |= gold_fields(row)
            if needs_golds and row["gold"] is None:
                raise SareError("the answer is missing.")
    settle_golds(rows, kind)
    for _, row in rows:
        shown = [] if prompt is None else [text for text in [row["context"], *row["named"]] if text]
        row["problem_id"] = digest([row["question"], row["choices"], row["gold"], *shown])
    return _table(rows, COLUMNS)


def _table(rows: list[Placed], names: list[str]) -> pd.DataFrame:
    filled = [name for name in ("context", "other_columns") if any(row[name] for _, row in rows)]
    return pd.DataFrame([row for _, row in rows], columns=[*names, *filled])


def _reported(problems: pd.DataFrame, columns: ProblemColumns, label: str, prompt: str) -> pd.DataFrame:
    """The `problems` without repeats, once the user has been told how they were read."""
    _require_context(problems, prompt)
    _report(columns, label, prompt)
    distinct = problems.drop_duplicates("problem_id", ignore_index=True)
    if repeats := len(problems) - len(distinct):
        log.info("%d rows of %s repeat an earlier problem, and are left out.", repeats, label)
    return distinct


def _report(columns: ProblemColumns, label: str, prompt: str) -> None:
    named = named_columns(prompt, columns.open_to_prompts())
    columns.of["choices"] = columns.of["choices"] or columns.options
    columns.of["prompt"] = [column for column in named.values() if column in columns.unused]
    columns.report(label)


def _require_context(problems: pd.DataFrame, prompt: str) -> None:
    names = [*problems.columns, *problems.iloc[0].get("other_columns", ())]
    if "context" in in_braces(prompt) and "context" not in names:
        raise SareError("the prompt has {context}, but no column holds one. Pass --column context=NAME.")
