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
# With every one at None, the chapter reads the recorded runs. In brackets is what None
# means for a new run.
model = None  # a Hub id, a folder, or a list of them (SmolLM2-360M-Instruct)
datasets = None  # names, local copies, or files of your own questions (builtin)
trace_file = None  # traces that you have, to score in place of datasets
request_file = None  # the input of the batch job that wrote them
n = None  # problems a dataset (96 built-in ones, or the paper's 800)
seed = None  # (0)
temperature = None  # (0.7)
top_p = None  # (0.9)
max_new_tokens = None  # (512)
retries = None  # (5)
prompt = None  # "zero-shot", "one-shot", or your own text with {question} in it
chat_template_args = None  # such as {"enable_thinking": False}
allow_truncation = None  # True carries on though most traces hit the token limit
columns = None  # of your own file, such as {"response": "text"}
kind = None  # how to grade your own file (guessed from its answers)
steps = None  # "headers", "paragraphs" or "lines" (the first that fits)
dtype = None  # (the fastest safe choice, here and in the next two)
device = None
batch_size = None
study = None  # traces to read again, for the cells that need a live model
jobs = None  # processes, one for each GPU, or Slurm jobs
slurm = None  # options of sbatch, such as {"partition": "gpu"}
out = None  # (output/)
stored = None  # folders of stored runs, to read in place of all the above

# %% tags=["hide-input"]
import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.ranking import FEW, has_few
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words, span
from sare_utils.store.manifest import is_scored
from sare_utils.text.answers import final_line

page = Chapter("01_generation", globals(), leads=True)
page.say_sources()
first_run = next(iter(page.runs.values()))
generated = {k: run for k, run in page.runs.items() if not is_scored(run.manifest)}

# %% [markdown]
# ## The prompt
#
# The paper tells a model to number its steps and to end on a fixed phrase. Gemma, and here any model under 3B parameters, also gets
# a worked example. The wording is quoted from Appendix A.2 of [Wei et al.](references.md), unless you gave your own.

# %% tags=["hide-input"]
for label, run in list(generated.items())[:1]:
    made = run.manifest["generation"]
    page.say(
        f"Tokens are drawn at temperature {made['temperature']} with top-p {made['top_p']}, "
        f"up to {made['max_new_tokens']} of them. This is the prompt for {label}."
    )
    print(next(iter(run.manifest["templates"].values())))
if not generated:
    page.say("The traces on this page came from a file, with prompts of their own.")

# %% [markdown]
# ## Steps
#
# Each `Step N:` header opens a step, which runs up to the next. The last step keeps the final-answer line.

# %%
response = """Step 1: 3 boxes of 4 make 12.
Step 2: As in Step 1: 12 - 2 = 10.
The final answer is: 10"""

found = sare.split_steps(response)
assert len(found) == 2
[step.text for step in found]

# %% [markdown]
# Here is the first trace of each outcome in the first run. A darker step has more energy, which the next chapter defines.
# The strip beside it shows where in the model that energy arises, from the first layer to the last. Hover for the values.

# %% tags=["hide-input"]
for trace_id in first_run.traces.drop_duplicates("correct")["id"]:
    page.trace(first_run, trace_id)
if "question" not in first_run.traces:
    page.say(
        "The questions are not shown, because a shared run leaves out the benchmarks' text."
    )

# %% [markdown]
# ## Does the model keep to the format?
#
# A response that lacks `The final answer is` and an answer is drawn again, by default up to five times.
# One that never complies stays in the table, and counts as wrong.


# %% tags=["hide-input"]
def compliance(run):
    traces = run.traces
    return {
        "% at the first try": 100
        * (traces["parsed"] & (traces["attempts"] == 1)).mean(),
        "retries": (traces["attempts"] - 1).sum(),
        "never complied": (~traces["parsed"]).sum(),
        "cut off": (traces["finish_reason"] != "stop").sum(),
        "% with step headers": 100 * (traces["step_mode"] == "headers").mean(),
    }


if generated:
    complied = page.each(compliance, generated)
    page.table("compliance", complied, "Retries and format compliance.", digits=1)
    at_once = span((row["% at the first try"] for row in complied.values()), ".0f")
    page.say(f"{at_once}% of responses give a final answer at the first try.")
else:
    page.say("Traces from a file are taken as they are, with no retries.")

# %% [markdown]
# ## Grading
#
# Only the final answer is graded. Numbers are compared by value, and formulas by meaning.

# %%
says = "The final answer is: "

assert sare.grade(says + "$70,000.", "70000", "number")
assert sare.grade(says + "0.5", r"\frac{1}{2}", "math")
assert not sare.grade(says + "Paris or London", "Paris", "text")

# %% [markdown]
# The paper's grader casts both sides to floats, and for text falls back on a substring. So it can reject a right answer, and accept a wrong one.

# %%
from sare_utils.text.grading import grade_as_published

assert not grade_as_published(says + r"\frac{1}{2}", r"\frac{1}{2}", "math")
assert grade_as_published(says + "unknown", "no", "text")

# %% [markdown]
# Every generated trace carries both verdicts, so we can see how often that matters.


# %% tags=["hide-input"]
def disputed(run):
    traces = run.traces.dropna(subset="correct")
    return traces[traces["correct"] != traces["correct_paper"]]


def first_answer(rows):
    return (final_line(rows["response"].iloc[0]) or "")[:50] if len(rows) else ""


def disputes(run):
    rows = disputed(run)
    ours, theirs = rows[rows["correct"].eq(True)], rows[rows["correct"].eq(False)]
    return {
        "right by ours alone": len(ours),
        "such as": first_answer(ours),
        "right by the paper's alone": len(theirs),
        "for example": first_answer(theirs),
    }


if generated:
    page.table(
        "graders",
        page.each(disputes, generated),
        "Traces on which the two graders differ, with the first such answer.",
    )
else:
    page.say(
        "These traces have one verdict: the file's own if it gives one, or else ours."
    )

# %% [markdown]
# ## Table 4: how many are right?

# %% tags=["hide-input"]
printed = paper_tables.accuracy()["percent_correct"].unstack("model")


def tally(run):
    known = run.traces.dropna(subset="correct")
    row = {
        "traces": len(run.traces),
        "ours": 100 * known["correct"].astype(float).mean(),
        "ours, by the paper's grader": 100
        * known["correct_paper"].astype(float).mean(),
    }
    theirs = (
        printed.reindex([run.dataset_title])
        .iloc[0]
        .astype(object)
        .fillna("not printed")
    )
    return row | dict(theirs.add_suffix(", printed"))


page.table(
    "table_4", page.each(tally), "Table 4. Percent right, beside the paper's models.", 1
)
page.save("table_4_printed", printed, "Table 4, as printed: percent right.", 1)

counts = {k: run.traces["correct"].dropna() for k, run in page.runs.items()}
few = [k for k, known in counts.items() if has_few(~known.astype(bool))]
if few:
    page.say(
        f"There are under {FEW} right or {FEW} wrong answers in {in_words(few)}, "
        "which is too few to learn what tells them apart."
    )
if ungraded := sum(run.traces["correct"].isna().sum() for run in page.runs.values()):
    page.say(
        f"{ungraded} traces are not graded. They count wherever no verdict is needed."
    )

# %% [markdown]
# ## How long are they?
#
# Length is worth a look now, because it is the simplest rival to everything that follows.

# %% tags=["hide-input"]
page.figure(
    "lengths",
    plots.lengths,
    page.each(lambda run: run.traces),
    "The lengths of the traces.",
)

# %% [markdown]
# Not every token lands in a step, and not every step can be measured. This table counts what later chapters leave out.


# %% tags=["hide-input"]
def coverage(run):
    traces = run.traces
    reasons = traces["unmeasured"][traces["unmeasured"] != ""].value_counts()
    return {
        "steps": len(run.steps),
        "tokens in no step": traces["unassigned_tokens"].sum(),
        "steps with no energy": traces["undefined_steps"].sum(),
        "traces not measured": in_words(f"{n} ({why})" for why, n in reasons.items())
        if len(reasons)
        else 0,
    }


page.table("coverage", page.each(coverage), "What is measured, and what is left out.")
