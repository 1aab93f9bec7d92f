"""Each trace's answer, whether or not it has a gold, and the answer that a detector picks for a question."""

import pandas as pd

from sare_utils.beyond import voting
from sare_utils.beyond.training_prompts import Prompts, asked, choices_of, kind_for, own_kind, text_of
from sare_utils.columns import Row
from sare_utils.inputs.problems import digest
from sare_utils.text.grading import judge

# What `best_answers` needs to know of a trace, beside its chance.
COLUMNS = ("problem_id", "question", "kind", "answer", "parsed", "correct")


def with_answers(traces: pd.DataFrame, prompts: Prompts, needs_final_answer: bool = False) -> pd.DataFrame:
    """The `traces`, each with its `answer`, whether it `has_final_answer`, and its question's `problem_id`.

    With no gold to tell the kind of answer, it is one that the training `prompts` asked for.
    """

    def read(trace: Row) -> Row:
        kind = own_kind(trace) if text_of(trace, "gold") else kind_for(trace, prompts)
        said = judge(trace["response"], None, kind, (), choices_of(trace), text_of(trace, "prompt"))
        return {
            "problem_id": _question_id(trace),
            "kind": kind,
            "answer": said.answer,
            "has_final_answer": said.has_closing_phrase,
            "parsed": said.has_closing_phrase if needs_final_answer else bool(said.answer),
        }

    given = traces.filter(["id", "problem_id", "question", "prompt", "response", "gold", "kind", "choices"])
    found = pd.DataFrame(map(read, given.to_dict("records")), traces.index)
    return traces.assign(**dict(found.items()))


def _question_id(trace: Row) -> str:
    """A file's questions may share their words, and differ in their options."""
    own = trace.get("problem_id") or digest(asked(trace) or text_of(trace, "prompt") or str(trace["id"]))
    return digest([str(own), choices_of(trace)]) if choices_of(trace) else own


def best_answers(assessed: pd.DataFrame) -> pd.DataFrame:
    """For each question of what `Detector.assess` gives, the chosen answer and trace, and the majority's."""
    questions = assessed.groupby("problem_id", sort=False)
    table = assessed.drop_duplicates("problem_id").set_index("problem_id").filter(["question"])
    best = voting.best_answers(assessed, assessed["p_wrong_alone"]).set_index("problem_id")
    majority = voting.best_answers(assessed).set_index("problem_id").filter(["answer", "correct"])
    table = table.join(best.filter(["answer", "p_wrong", "id", "votes"])).assign(traces=questions.size())
    return table.join(best.filter(["correct"])).join(majority.add_prefix("majority_")).reset_index(drop=True)
