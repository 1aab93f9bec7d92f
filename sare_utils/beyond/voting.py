"""Several answers to one question: how far they agree, and which to choose."""

from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sare_utils.text.grading import grade, kind_of_gold

_SUREST = 1e-3  # no one trace's chance is taken to be nearer to 0 or 1


def same_answers(traces: pd.DataFrame) -> np.ndarray:
    """For each of the `traces`, its question's first spelling of its answer, or "" if it gives none.

    `$18.00` and `18` are one answer, as they are to the grader.
    """
    given = traces.reindex(columns=["problem_id", "answer", "kind", "parsed"])
    seen: dict[object, list[str]] = {}
    spellings = []
    for question, answer, kind, parsed in given.itertuples(index=False):
        if not isinstance(answer, str) or not answer or (pd.notna(parsed) and not parsed):
            spellings.append("")
            continue
        earlier = seen.setdefault(question, [])
        kind = kind if isinstance(kind, str) and kind else None
        first = answer if answer in earlier else next((e for e in earlier if _are_one(e, answer, kind)), None)
        if first is None:
            earlier.append(answer)
        spellings.append(first or answer)
    return np.array(spellings, object)


@lru_cache(2**14)
def _are_one(answer: str, other: str, kind: str | None) -> bool:
    pairs = (answer, other), (other, answer)
    return all(
        grade(f"The final answer is: {said}", gold, kind or kind_of_gold(gold)) for said, gold in pairs
    )


def _ballots(traces: pd.DataFrame, p_wrong: ArrayLike) -> pd.DataFrame:
    """A trace votes with its odds of being right. One with no chance has its question's median, up to 1."""
    chances = np.broadcast_to(np.asarray(p_wrong, float), len(traces))
    ballots = pd.DataFrame(
        {"question": traces["problem_id"].to_numpy(), "answer": same_answers(traces), "own": chances}
    )
    odds = 1 / ballots["own"].clip(_SUREST, 1 - _SUREST) - 1
    # With no cap, gibberish would be as sure as the good answer beside it.
    odds = odds.fillna(odds.groupby(ballots["question"]).transform("median").clip(upper=1)).fillna(1)
    voters = ballots.assign(odds=odds)[ballots["answer"] != ""]
    by_question, by_answer = (voters.groupby(keys)["odds"] for keys in ("question", ["question", "answer"]))
    # The 1 is the odds that no answer is right. With it, a lone trace keeps its own chance.
    together = 1 - by_answer.transform("sum") / (1 + by_question.transform("sum"))
    together = together.where(by_question.transform("size") > 1)
    return ballots.assign(together=together, votes=by_answer.transform("size"))


def with_agreement(traces: pd.DataFrame, p_wrong: ArrayLike) -> pd.Series:
    """The chance that each of the `traces` is wrong, given its `p_wrong` and its question's other answers.

    A trace with no chance of its own gets none, but still votes.
    """
    ballots = _ballots(traces, p_wrong)
    chances = ballots["together"].fillna(ballots["own"]).where(ballots["own"].notna())
    return pd.Series(chances.to_numpy(), traces.index, name="p_wrong")


def best_answers(traces: pd.DataFrame, p_wrong: ArrayLike = np.nan) -> pd.DataFrame:
    """For each question of the `traces`, the answer least likely to be wrong, and its best trace.

    With no `p_wrong` it is the majority's. A tie goes to the earliest. `votes` is 0 if none has an answer.
    """
    ballots = _ballots(traces, p_wrong)
    # Rounding keeps the order of summing from breaking a tie.
    ranked = ballots.assign(rank=ballots["together"].fillna(1).round(12).where(ballots["answer"] != "", 2))
    rows = np.sort(ranked.sort_values(["rank", "own"], kind="stable").drop_duplicates("question").index)
    best = ballots.iloc[rows]
    chosen = traces.iloc[rows].filter(["problem_id", "id", "answer", "correct"]).reset_index(drop=True)
    is_scored = ballots.groupby(["question", "answer"])["own"].transform("count").iloc[rows] > 0
    chances = best["together"].fillna(best["own"]).where(is_scored)
    return chosen.assign(p_wrong=chances.to_numpy(), votes=best["votes"].fillna(0).to_numpy(int))
