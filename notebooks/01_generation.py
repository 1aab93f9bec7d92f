# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # How are traces made and graded?
#
# Everything in this book rests on *traces*: a model's step-by-step answers, each graded right or wrong.
# This chapter makes them as the paper does (its 5.1 and A.2 to A.4), and sets our counts beside its Table 4.

# %% tags=["parameters", "hide-input"]
model = "HuggingFaceTB/SmolLM2-360M-Instruct"  # a Hub id, a folder, or a list of them
datasets = [
    "builtin"
]  # each a name, a name and its local copy, or a file of your own questions
n = None  # problems a dataset; None is 96 built-in ones, or the paper's 800
seed = 0
temperature = 0.7
top_p = 0.9
max_new_tokens = 512
retries = 5
prompt = "auto"  # or "zero-shot", "one-shot", or your own text with {question} in it
chat_template_args = None  # such as {"enable_thinking": False}
allow_truncation = False  # carry on though most traces hit the token limit
steps = "auto"  # or "headers", "paragraphs", "lines"
dtype = None  # None is the fastest safe choice, here and in the next two
device = None
batch_size = None
out = None  # None is output/
stored = None  # folders of stored runs, to read in place of all the above

# %% tags=["hide-input"]
import sare_utils as sare
from sare_utils import paper, plots
from sare_utils.chapter import Chapter
from sare_utils.metrics import FEW

page = Chapter("01_generation", globals(), leads=True)
first_run = next(iter(page.runs.values()))

# %% [markdown]
# ## The prompt
#
# The model is told to number its steps and to end on a fixed phrase. The wording is quoted from the paper's A.2
# ([Wei et al.](references.md)), unless you gave your own. Gemma, and here any model under 3B parameters, also gets a worked example.

# %%
print(next(iter(first_run.manifest["templates"].values())))

# %% [markdown]
# A response that lacks `The final answer is` and an answer is drawn again. These settings made the runs on this page.

# %% tags=["hide-input"]
decoding = ["temperature", "top_p", "max_new_tokens", "retries", "seed", "dtype"]
page.table(
    "decoding",
    page.each(lambda run: {key: run.manifest["generation"][key] for key in decoding}),
)

# %% [markdown]
# ## Steps
#
# Each `Step N:` header opens a step, which runs up to the next. The last step keeps the final-answer line.

# %%
response = "Step 1: 3 boxes of 4 make 12.\nStep 2: As in Step 1: 12 - 2 = 10.\nThe final answer is: 10"
found = sare.split_steps(response)
assert len(found) == 2
[step.text for step in found]

# %% [markdown]
# Here are the first right and the first wrong trace of the first run. The bars are the steps' energies, which the next chapter defines.

# %%
for _, trace in first_run.traces.drop_duplicates("correct").iterrows():
    page.trace(trace, first_run.steps)

# %% [markdown]
# ## Grading
#
# Only the final answer is graded. Numbers are compared by value, and formulas by meaning.

# %%
assert sare.grade("The final answer is: $70,000.", "70000", "number")
assert sare.grade("The final answer is: 0.5", r"\frac{1}{2}", "math")
assert not sare.grade("The final answer is: Paris or London", "Paris", "text")

# %% [markdown]
# The paper's grader casts both sides to floats, and for text falls back on a substring. So it can reject a right answer, and accept a wrong one.

# %%
from sare_utils.grading import grade_as_published

assert not grade_as_published(
    r"The final answer is: \frac{1}{2}", r"\frac{1}{2}", "math"
)
assert grade_as_published("The final answer is: unknown", "no", "text")

# %% [markdown]
# Every trace carries both verdicts. A trace that never gave a final answer counts as wrong.
#
# ## How many are right?


# %%
def tally(run):
    traces = run.traces
    return {
        "N": len(traces),
        "% right": 100 * traces["correct"].mean(),
        "% right, paper's grader": 100 * traces["correct_paper"].mean(),
        "retried": (traces["attempts"] > 1).sum(),
        "no final answer": (~traces["parsed"]).sum(),
        "cut off": (traces["finish_reason"] != "stop").sum(),
    }


page.table("table_4", page.each(tally), digits=1)

# %% tags=["hide-input"]
for label, run in page.runs.items():
    right, total = run.traces["correct"].sum(), len(run.traces)
    disputed = (run.traces["correct"] != run.traces["correct_paper"]).sum()
    few = min(right, total - right) < FEW
    page.say(
        f"**{label}** has {right} right and {total - right} wrong. The two graders disagree on {disputed}. "
        + (
            f"With under {FEW} of one kind, it can say little about telling them apart."
            if few
            else ""
        )
    )

# %% [markdown]
# For comparison, this is the paper's Table 4, as printed: the percentage right of 800 traces, or 687 on StrategyQA.

# %% tags=["hide-input"]
page.table(
    "table_4_printed", paper.accuracy()["percent_correct"].unstack("model"), digits=1
)

# %% [markdown]
# ## How long are they?
#
# Length is worth a look now, because it is the simplest rival to everything that follows.

# %%
for label, run in page.runs.items():
    page.figure("lengths", plots.lengths(run.traces, label))

# %% [markdown]
# Not every token lands in a step, and not every step can be measured. This table counts what later chapters leave out.


# %% tags=["hide-input"]
def coverage(run):
    traces = run.traces
    return {
        "steps": len(run.steps),
        "traces split by headers": (traces["step_mode"] == "headers").sum(),
        "tokens in no step": traces["unassigned_tokens"].sum(),
        "steps with no energy": traces["undefined_steps"].sum(),
        "traces with no energy": (traces["unmeasured"] != "").sum(),
    }


page.table("coverage", page.each(coverage))
