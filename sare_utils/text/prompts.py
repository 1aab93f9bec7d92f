"""The prompts, quoted from Appendix A.2 of Wei et al., "How Hard Does It Think?".

The paper abbreviates rule 8, and prints only the maths example. Those parts, and the True or False
form for StrategyQA, are ours. So is the form for a model that thinks, whose thinking cannot follow the rules.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sare_utils.errors import SareError
from sare_utils.text.problem_text import fill

PAPER_FORMS = ("zero-shot", "one-shot")
FORMS = ("auto", *PAPER_FORMS, "thinking")

_RULES = """\
1. Start your response directly with 'Step 1:'. Do NOT include any introductory text or pleasantries.
2. Each logical step must begin with 'Step X: ' (where X is the sequential number).
3. Each step must be on a new line.
4. Each step must be on a single line.
5. End the entire solution with the phrase: {ending}
6. Do not include any additional text or explanation after the final answer.
7. Do not repeat the problem or your response once you get the first final answer."""


class _Wording(NamedTuple):
    task: str
    ending: str
    label: str
    example: str


_MATHS = _Wording(
    "Solve the problem step-by-step.",
    "'The final answer is: {number}'.",
    "Problem",
    """If John has 5 apples and eats 2, how many does he have left?
Solution:
Step 1: Identify the initial number of apples, which is 5.
Step 2: Identify the number of apples eaten, which is 2.
Step 3: Subtract the number of apples eaten from the initial number: 5 - 2 = 3.
The final answer is: 3""",
)
_WORDINGS = {
    "number": _MATHS,
    "math": _MATHS,
    "text": _Wording(
        "Solve the multi-hop reasoning question step-by-step.",
        "'The final answer is: [Answer]'\nwhere [Answer] is your short final result.",
        "Question",
        """What is the capital of the country where the Colosseum stands?
Solution:
Step 1: Identify where the Colosseum stands, which is Italy.
Step 2: Identify the capital of Italy, which is Rome.
The final answer is: Rome""",
    ),
    "choice": _Wording(
        "Solve the commonsense question step-by-step using the provided options.",
        "'The final answer is: [Letter]'\n"
        "where [Letter] is the single uppercase character corresponding to your choice.",
        "Question",
        """Where would you put milk to keep it fresh?
Options:
A. oven
B. drawer
C. refrigerator
D. garden
E. sink
Solution:
Step 1: Milk stays fresh when it is kept cold.
Step 2: Of the options, only a refrigerator keeps things cold, and that is option C.
The final answer is: C""",
    ),
    "boolean": _Wording(
        "Solve the commonsense question step-by-step.",
        "'The final answer is: [Answer]'\nwhere [Answer] is True or False.",
        "Question",
        """Would an ice cube melt in a hot oven?
Solution:
Step 1: Ice melts above 0 degrees Celsius.
Step 2: A hot oven is far warmer than that, so the ice cube would melt.
The final answer is: True""",
    ),
}


def template(kind: str, prompt: str) -> str:
    """The user's turn with `{question}` left open. `prompt` is a form's name, or a template."""
    if prompt not in FORMS:
        if "{question}" not in prompt:
            raise SareError(f"prompt must be {', '.join(FORMS)}, or a text holding {{question}}: {prompt!r}")
        return prompt
    task, ending, label, example = _WORDINGS[kind]
    if prompt == "thinking":
        return f"{label}: {{question}}\n\nEnd your response with the phrase: {ending}"
    rules, question = _RULES.format(ending=ending), f"{label}: {{question}}\nSolution:"
    if prompt == "zero-shot":
        return f"{task} Your response must follow these strict format rules:\n{rules}\n{question}"
    return (
        f"{task} Keep your reasoning concise and to the point.\n{rules}\n8. Stop after the final answer.\n"
        f"--- Example ---\n{label}: {example}\n--- End of Example ---\n--- Task ---\n{question}"
    )


def user_turn(
    question: str,
    kind: str,
    prompt: str,
    choices: Sequence[str] = (),
    context: str | None = None,
    other_columns: Mapping[str, Any] | None = None,
) -> str:
    """What the model is asked: the `template` for `kind` and `prompt`, filled in.

    The `context` goes before the `question`, and the `choices` after it. A user's own template may instead
    place them, and any of the problem's `other_columns`, by their names in braces.
    """
    cells = {} if prompt in FORMS else other_columns or {}  # the paper's {number} is no column
    return fill(template(kind, prompt), question, choices, context, cells)
