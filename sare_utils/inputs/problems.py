"""The six benchmarks, the built-in problems and a user's own questions, as one kind of table."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sare_utils.errors import SareError
from sare_utils.inputs import hub
from sare_utils.inputs.builtin_problems import word_problems
from sare_utils.inputs.column_roles import PROBLEM_ROLES, Roles, by_role, known_names
from sare_utils.inputs.files import Placed, Record, at_row, column_name, read_records, reading, tidy
from sare_utils.inputs.golds import gold_fields, settle_golds
from sare_utils.settings import DEFAULT_DATASET, PAPER_N, Settings

COLUMNS = ["problem_id", "question", "gold", "kind", "choices", "aliases"]
_MATH_SUBJECTS = (
    "algebra", "counting_and_probability", "geometry", "intermediate_algebra", "number_theory",
    "prealgebra", "precalculus",
)  # fmt: skip


class Benchmark(NamedTuple):
    title: str
    hub_id: str
    configs: tuple[str | None, ...]
    split: str
    kind: str
    gold_column: str = "answer"

    @property
    def roles(self) -> Roles:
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
    name: str | Path = DEFAULT_DATASET,
    n: int | None = PAPER_N,
    seed: int = 0,
    file: str | Path | None = None,
    columns: dict[str, str] | None = None,
    kind: str | None = None,
) -> pd.DataFrame:
    """The first `n` problems of a seeded order, or all of them for `n=None`.

    `name` is "builtin", a benchmark, or a file of your own questions. `file` is a benchmark's local copy.
    For your own file, `columns` names a role's column, and `kind` says how to grade.
    """
    settings = Settings(n=n, seed=seed, columns=columns, kind=kind)
    problems = read_dataset(f"{name}={file}" if file else str(name), settings)[1]
    return in_seeded_order(problems, seed).iloc[:n]


def in_seeded_order(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """An order that depends on each problem alone, so a larger sample extends a smaller one."""
    ranks = [digest([seed, problem_id]) for problem_id in table["problem_id"]]
    return table.iloc[sorted(range(len(ranks)), key=ranks.__getitem__)].reset_index(drop=True)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_dataset(dataset: str, settings: Settings) -> tuple[str, pd.DataFrame]:
    """The name and all the problems of `NAME`, `NAME=FILE` or `FILE`."""
    name, _, file = dataset.partition("=")
    name, roles, named = name.lower(), PROBLEM_ROLES, None
    needed, kind = ["question", "gold"], None
    if dataset.lower() == DEFAULT_DATASET:
        records = _records(word_problems())
    elif benchmark := BENCHMARKS.get(name):
        roles, kind = dict(benchmark.roles), benchmark.kind
        needed += ["choices"] * (kind == "choice")
        records = read_records(file, known_names(roles, None)) if file else _download(name, benchmark)
    elif Path(dataset).expanduser().is_file():
        name, file, named, kind = Path(dataset).name, dataset, settings.columns, settings.kind
        records = read_records(file, known_names(roles, named))
        needed = ["question"] if kind else needed  # without answers, nothing else tells what to ask for
    else:
        known = ", ".join([DEFAULT_DATASET, *BENCHMARKS])
        raise SareError(
            f"{dataset!r} is neither a file nor a dataset. Give FILE, NAME or NAME=FILE: {known}."
        )
    with reading(file or name):
        records = by_role(records, roles, [[role] for role in needed], named)
        problems = _parse(records, kind, needs_gold=any("gold" in record for _, record in records))
    return name, problems.drop_duplicates("problem_id", ignore_index=True)


def _download(name: str, benchmark: Benchmark) -> list[Placed]:
    import datasets

    was_offline, trouble = datasets.config.HF_HUB_OFFLINE, hub.dataset_trouble(benchmark.hub_id)
    datasets.config.HF_HUB_OFFLINE = was_offline or bool(trouble)  # a cached copy will still do
    try:
        parts = [datasets.load_dataset(benchmark.hub_id, c, split=benchmark.split) for c in benchmark.configs]
    except Exception as error:
        raise SareError(
            f"Cannot get {benchmark.hub_id} from the Hugging Face Hub ({trouble or error}). Check the "
            f"network, give a local copy as {name}=FILE, or use the dataset {DEFAULT_DATASET}."
        ) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    used = known_names(benchmark.roles, None)
    tables = [part.select_columns([c for c in part.column_names if column_name(c) in used]) for part in parts]
    return _records([row for table in tables for row in table.to_list()])


def _records(rows: list[Any]) -> list[Placed]:
    return [(f"row {n}", tidy(f"row {n}", row)) for n, row in enumerate(rows, 1)]


def as_problems(table: pd.DataFrame) -> pd.DataFrame:
    """Any table with a `question` column, with the other `COLUMNS` filled in. Gold is optional."""
    if "question" not in table:
        raise SareError(f"The problems need a column named question. They have: {list(table.columns)}.")
    given = table.reset_index(drop=True)
    if set(COLUMNS) <= set(table):
        return given
    with reading("the problems"):
        records = _records(table.astype(object).where(table.notna(), None).to_dict("records"))
        found = _parse(by_role(records, PROBLEM_ROLES, [], None), None, needs_gold=False)
    return given.assign(**{c: found[c] for c in COLUMNS if c != "problem_id" or c not in given})


def _parse(records: list[Placed], kind: str | None, needs_gold: bool) -> pd.DataFrame:
    rows = []
    for place, record in records:
        with at_row(place):
            rows.append((place, _problem(record, needs_gold)))
    settle_golds(rows, kind)
    return pd.DataFrame(
        [row | {"problem_id": digest([row["question"], row["choices"], row["gold"]])} for _, row in rows],
        columns=COLUMNS,
    )


def _problem(record: Record, needs_gold: bool) -> Record:
    question, fields = record.get("question"), gold_fields(record)
    if not isinstance(question, str):
        raise SareError("the question is missing.")
    if question.strip(" :").lower() in ("total", "sum", "grand total"):
        raise SareError("this is a row of totals, not a question. Remove it.")
    if needs_gold and fields["gold"] is None:
        raise SareError("the answer is missing.")
    return {"question": question.strip()} | fields
