"""The six benchmarks, the built-in problems and a user's own questions, as one kind of table."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

import pandas as pd

from sare_utils import hub
from sare_utils.answers import KINDS, last_boxed, number_value, read_answer
from sare_utils.errors import SareError
from sare_utils.readers import Record, column_name, read_records
from sare_utils.settings import DEFAULT_DATASET, PAPER_N, Settings
from sare_utils.word_problems import word_problems

COLUMNS = ["problem_id", "question", "gold", "kind", "choices", "aliases"]
_QUESTION, _GOLD = ("question", "problem"), ("gold", "answer", "answerkey", "target")
_LOOKS_NUMERIC = re.compile(r"[-\u2212$€£(\s]*\.?\d+(?:[ .,/'\xa0]\d+)*(?:[eE][+-]?\d+)?[-\s%$€£)]*")
_MATH_SUBJECTS = (
    "algebra", "counting_and_probability", "geometry", "intermediate_algebra", "number_theory",
    "prealgebra", "precalculus",
)  # fmt: skip


def _after_hashes(answer: str) -> str:
    return answer.rpartition("####")[2].strip()


class Benchmark(NamedTuple):
    title: str
    hub_id: str
    configs: tuple[str | None, ...]
    split: str
    kind: str
    gold_column: str = "answer"
    gold_in: Callable[[str], str | None] = _after_hashes


BENCHMARKS = {
    "gsm8k": Benchmark("GSM8K", "openai/gsm8k", ("main",), "test", "number"),
    "math": Benchmark(
        "MATH", "EleutherAI/hendrycks_math", _MATH_SUBJECTS, "test", "math", "solution", last_boxed
    ),
    "csqa": Benchmark("CSQA", "tau/commonsense_qa", (None,), "validation", "choice", "answerkey"),
    "strategyqa": Benchmark("StrategyQA", "ChilleD/StrategyQA", (None,), "test", "boolean"),
    "hotpotqa": Benchmark("HotpotQA", "hotpotqa/hotpot_qa", ("distractor",), "validation", "text"),
    "musique": Benchmark("MuSiQue", "dgslibisey/MuSiQue", (None,), "validation", "text"),
}


def load_problems(
    name: str | Path = DEFAULT_DATASET, n: int | None = PAPER_N, seed: int = 0, file: str | Path | None = None
) -> pd.DataFrame:
    """The first `n` problems of a seeded order, or all of them for `n=None`.

    `name` is "builtin", a benchmark, or a file of your own questions. `file` is a benchmark's local copy.
    """
    Settings(n=n, seed=seed)
    problems = read_dataset(f"{name}={file}" if file else str(name))[1]
    return in_seeded_order(problems, seed).iloc[:n]


def in_seeded_order(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """An order that depends on each problem alone, so a larger sample extends a smaller one."""
    ranks = [digest([seed, problem_id]) for problem_id in table["problem_id"]]
    return table.iloc[sorted(range(len(ranks)), key=ranks.__getitem__)].reset_index(drop=True)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_dataset(dataset: str) -> tuple[str, pd.DataFrame]:
    """The name and all the problems of `NAME`, `NAME=FILE` or `FILE`."""
    name, _, file = dataset.partition("=")
    name = name.lower()
    if dataset.lower() == DEFAULT_DATASET:
        return name, _table([("", record) for record in word_problems()], name, None)
    if benchmark := BENCHMARKS.get(name):
        needed = [_QUESTION, [benchmark.gold_column]] + [["choices"]] * (benchmark.kind == "choice")
        records = read_records(file, needed) if file else _download(name, benchmark)
        return name, _table(records, file or name, benchmark)
    if not Path(dataset).expanduser().is_file():
        known = ", ".join([DEFAULT_DATASET, *BENCHMARKS])
        raise SareError(
            f"{dataset!r} is neither a file nor a dataset. Give FILE, NAME or NAME=FILE: {known}."
        )
    return Path(dataset).name, _table(read_records(dataset, [_QUESTION, _GOLD]), dataset, None)


def _download(name: str, benchmark: Benchmark) -> list[tuple[str, Record]]:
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
    used = {*_QUESTION, benchmark.gold_column, "choices", "answeraliases"}
    tables = [part.select_columns([c for c in part.column_names if column_name(c) in used]) for part in parts]
    return _records([row for table in tables for row in table.to_list()])


def _records(rows: list[Any]) -> list[tuple[str, Record]]:
    return [(f"row {n}", {column_name(k): v for k, v in row.items()}) for n, row in enumerate(rows, 1)]


def as_problems(table: pd.DataFrame) -> pd.DataFrame:
    """Any table with a `question` column, with the other `COLUMNS` filled in. Gold is optional."""
    if "question" not in table:
        raise SareError(f"The problems need a column named question. They have: {list(table.columns)}.")
    if set(COLUMNS) <= set(table):
        return table.reset_index(drop=True)
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    found = _parse(_records(rows), "the problems", None, needs_gold=False)
    given = table.reset_index(drop=True)
    return given.assign(**{c: found[c] for c in COLUMNS if c != "problem_id" or c not in given})


def _table(records: list[tuple[str, Record]], source: str, benchmark: Benchmark | None) -> pd.DataFrame:
    return _parse(records, source, benchmark, needs_gold=True).drop_duplicates(
        "problem_id", ignore_index=True
    )


def _parse(
    records: list[tuple[str, Record]], source: str, benchmark: Benchmark | None, needs_gold: bool
) -> pd.DataFrame:
    rows = []
    for place, record in records:
        try:
            rows.append(_problem(record, benchmark, needs_gold) | {"place": place})
        except (ValueError, TypeError, KeyError) as error:
            raise SareError(f"In {source}, {place}: {error}") from error
    usual_kind = benchmark.kind if benchmark else _kind_of(rows)
    for row in rows:
        row["kind"] = row["kind"] or usual_kind
        if row["gold"] is not None and (fault := _settle_gold(row)):
            raise SareError(f"In {source}, {row['place']}: the answer {row['gold']!r} {fault}")
        row["problem_id"] = digest([row["question"], row["choices"], row["gold"]])
    return pd.DataFrame(rows, columns=COLUMNS)


def _problem(record: Record, benchmark: Benchmark | None, needs_gold: bool) -> Record:
    def first_of(*names: str) -> Any:
        return next((record[name] for name in names if record.get(name) is not None), None)

    question, gold = first_of(*_QUESTION), first_of(*([benchmark.gold_column] if benchmark else _GOLD))
    if not isinstance(question, str) or not question.strip():
        raise ValueError("the question is missing.")
    if question.strip(" :").lower() in ("total", "sum", "grand total"):
        raise ValueError("this is a row of totals, not a question. Remove it.")
    if isinstance(gold, list | dict):
        raise ValueError("the answer must be one value. Put other right answers in a column named aliases.")
    if gold is not None:
        gold = (benchmark.gold_in if benchmark else _after_hashes)(str(gold))
    if needs_gold and not gold:
        raise ValueError("the answer is missing.")
    kind = None if benchmark else str(record.get("kind") or "").lower()
    if kind and kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    choices, aliases = _texts(first_of("choices", "options")), _texts(first_of("aliases", "answeraliases"))
    return {"question": question.strip(), "gold": gold, "kind": kind, "choices": choices, "aliases": aliases}


def _texts(value: Any) -> list[str]:
    """A list, the Hub's {"text": [...]}, or in a spreadsheet either as JSON, or texts between bars."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith(("[", "{")) else value.split("|")
    if isinstance(value, dict):
        value = value["text"]
    return [] if value is None else [str(text).strip() for text in value]


def _kind_of(rows: list[Record]) -> str:
    """One kind for the whole file, so that the prompt gives no answer's type away."""
    golds = [row["gold"] for row in rows if row["gold"] is not None and not row["kind"]]
    if any(row["choices"] for row in rows) or (golds and all(re.fullmatch("[A-E]", gold) for gold in golds)):
        return "choice"
    if any(re.search(r"\\[a-z]|\^", gold) for gold in golds):
        return "math"
    # Mostly numbers is numbers, so that a stray cell is an error, not a change to every row's grading.
    if 3 * sum(bool(_LOOKS_NUMERIC.fullmatch(gold)) for gold in golds) >= 2 * len(golds):
        return "number"
    return "boolean" if all(gold.lower() in ("yes", "no", "true", "false") for gold in golds) else "text"


def _settle_gold(row: Record) -> str | None:
    """Put the row's gold in the form that grading reads, or say why it cannot be."""
    gold, kind, choices = row["gold"], row["kind"], row["choices"]
    if kind == "number":
        row["gold"] = re.sub(r"^(-?)[$€£]\s*|\s*[%$€£]$", r"\1", gold)
        if number_value(row["gold"]) is None:
            return "is not a plain number. Write 1234.5, with a decimal point, or set a kind column to text."
    elif kind in ("choice", "boolean"):
        if len(choices) > len(ascii_uppercase):
            return "has more than 26 options."
        named = gold in choices and len(gold) > 1
        read = ascii_uppercase[choices.index(gold)] if named else read_answer(gold, kind, choices)
        if read is None:
            return "is no option's letter or text." if kind == "choice" else "is not yes, no, true or false."
        row["gold"] = read
    return None
