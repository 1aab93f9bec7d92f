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
#
# With these parameters at None, the chapter reads the runs that were last asked for, or else the recorded ones. Name a model to make
# a run of your own, which later chapters then read. Any other [setting](running.md#settings) can join them.

# %% tags=["parameters"]
model = None  # a Hub id, a folder, or a list of them
datasets = None  # such as "gsm8k", or a file of your own questions
n = None  # problems for each dataset
trace_file = None  # traces that you have, to score in place of datasets

# %% tags=["hide-input"]
import numpy as np

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.ranking import FEW, has_few
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.store.comparing import first_only
from sare_utils.store.manifest import is_scored
from sare_utils.text.answers import final_line
from sare_utils.text.grading import grade_as_published

choices = sare.Choices(globals(), leads=True)
page = sare.Page("01_generation", choices)
generated = {run: run.traces for run in choices.runs if not is_scored(run.manifest)}

# %% [markdown]
# ## The prompt
#
# The paper tells a model to number its steps and to end on a fixed phrase. Gemma, and here any model under 3B parameters, also gets
# a worked example. The wording is quoted from Appendix A.2 of [Wei et al.](references.md), unless you gave your own.

# %% tags=["hide-input"]
for run in first_only(generated):
    made = run.manifest["generation"]
    page.say(
        f"Tokens are drawn at temperature {made['temperature']} with top-p {made['top_p']}, "
        f"up to {made['max_new_tokens']} of them. This is the prompt for {run.label}."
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
first_run = choices.runs[0]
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
def compliance(traces):
    at_once = traces["parsed"] & (traces["attempts"] == 1)
    return {
        "% at the first try": 100 * at_once.mean(),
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
def show(grader, answer, gold, kind):
    verdict = (
        "right" if grader(f"The final answer is: {answer}", gold, kind) else "wrong"
    )
    print(f"{answer}, where the gold answer is {gold}: {verdict}")
    return verdict


assert show(sare.grade, "$70,000.", "70000", "number") == "right"
assert show(sare.grade, "0.5", r"\frac{1}{2}", "math") == "right"
assert show(sare.grade, "Paris or London", "Paris", "text") == "wrong"

# %% [markdown]
# The paper's grader casts both sides to floats, and for text falls back on a substring. So it can reject a right answer, and accept a wrong one.

# %%
assert show(grade_as_published, r"\frac{1}{2}", r"\frac{1}{2}", "math") == "wrong"
assert show(grade_as_published, "unknown", "no", "text") == "right"

# %% [markdown]
# Every generated trace carries both verdicts, so we can see how often that matters.


# %% tags=["hide-input"]
def first_answer(rows):
    return (final_line(rows["response"].iloc[0]) or "")[:50] if len(rows) else ""


def disputes(traces):
    rows = traces.dropna(subset="correct").query("correct != correct_paper")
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
    percent = 100 * known[["correct", "correct_paper"]].astype(float).mean()
    row = {
        "traces": len(run.traces),
        "ours": percent["correct"],
        "ours, by the paper's grader": percent["correct_paper"],
    }
    for name, column in printed.rename(index=str.lower).items():
        row[f"{name}, printed"] = column.get(run.dataset, "not printed")
    return row


caption = "Table 4. Percent right, beside the paper's models."
page.table("table_4", page.each(tally), caption, digits=1)
page.save("table_4_printed", printed, "Table 4, as printed: percent right.", digits=1)

few = [
    run.label
    for run in choices.runs
    if has_few(run.traces["correct"].dropna().eq(False))
]
if few:
    page.say(
        f"There are under {FEW} right or {FEW} wrong answers in {in_words(few)}, "
        "which is too few to learn what tells them apart."
    )
if ungraded := sum(run.traces["correct"].isna().sum() for run in choices.runs):
    page.say(
        f"{ungraded} traces are not graded. They count wherever no verdict is needed."
    )

# %% [markdown]
# ## How long are they?
#
# Length is worth a look now, because it is the simplest rival to everything that follows.


# %% tags=["hide-input"]
def lengths(traces, ax):
    edges = np.histogram_bin_edges(traces["n_tokens"], 24)
    for outcome, own in traces.groupby(plots.outcomes(traces))["n_tokens"]:
        colour = plots.OUTCOMES[outcome]
        ax.hist(own, edges, histtype="step", linewidth=1.6, color=colour, label=outcome)
    ax.set(xlabel="tokens in the trace", ylabel="traces")


figure = plots.panels(lengths, page.each(lambda run: run.traces), share="x")
page.figure("lengths", figure, "The lengths of the traces.")

# %% [markdown]
# Not every token lands in a step, and not every step can be measured. This table counts what later chapters leave out.


# %% tags=["hide-input"]
def coverage(run):
    traces = run.traces
    reasons = traces["unmeasured"][traces["unmeasured"] != ""].value_counts()
    unmeasured = [f"{count} ({why})" for why, count in reasons.items()]
    return {
        "steps": len(run.steps),
        "tokens in no step": traces["unassigned_tokens"].sum(),
        "steps with no energy": traces["undefined_steps"].sum(),
        "traces not measured": in_words(unmeasured, none="0"),
    }


page.table("coverage", page.each(coverage), "What is measured, and what is left out.")
