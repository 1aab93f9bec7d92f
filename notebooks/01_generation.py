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
# A [trace](glossary.md#trace) is a model's step-by-step answer to one question, and a [run](glossary.md#run) is one model's traces on one
# dataset. Everything in this book is computed from runs. This chapter makes them as the paper does (its 5.1 and A.2 to A.4), and decides
# which of them are fit to test its claims.

# %% tags=["parameters"]
model = (
    None  # a Hub id, a folder, or a list of them; None reads the runs last asked for
)
datasets = None  # such as "gsm8k", or a file of your own questions
n = None  # problems for each dataset
trace_file = None  # traces that you have, to score in place of datasets

# %% tags=["hide-input"]
import numpy as np
import pandas as pd

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.eligibility import (
    COPIED_WORDS,
    MOST_COPYING,
    eligibility,
    eligible,
)
from sare_utils.analysis.ranking import FEW, has_few
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.store.comparing import by_model, first_of_each_model, first_only
from sare_utils.store.manifest import is_scored
from sare_utils.text.answers import final_line
from sare_utils.text.grading import grade_as_published

choices = sare.Choices(globals(), leads=True)
page = sare.Page("01_generation", choices)
generated = {run: run.traces for run in choices.runs if not is_scored(run.manifest)}

# %% [markdown]
# ## The prompt
#
# The paper tells a model to number its steps and to end on a fixed phrase. Gemma also gets a worked example, and so here does any model
# under 3B parameters. The wording is quoted from Appendix A.2 of [Wei et al.](references.md), unless you gave your own.

# %% tags=["hide-input"]
for run in first_only(generated):
    made = run.manifest["generation"]
    print(next(iter(run.manifest["templates"].values())))
    page.say(
        f"That is the prompt for {run.label}. The model then samples up to {made['max_new_tokens']} tokens, at temperature "
        f"{made['temperature']} and top-p {made['top_p']}. So the same question can get a right trace once, and a wrong one the next time."
    )
if not generated:
    page.say("The traces on this page came from a file, with prompts of their own.")

# %% [markdown]
# ## Steps
#
# Each `Step N:` header opens a [step](glossary.md#step), which runs up to the next header. A mention of an earlier step opens none, and the
# last step keeps the final-answer line.

# %%
response = """Step 1: 3 boxes of 4 make 12.
Step 2: As in Step 1: 12 - 2 = 10.
The final answer is: 10"""

found = sare.split_steps(response)
assert len(found) == 2
[step.text for step in found]

# %% [markdown]
# Here are real traces, one of each outcome. Every step has an [energy](glossary.md#energy), which [the next chapter](02_energy.ipynb)
# defines. The [trace explorer](explorer.md) has more of them.

# %% tags=["hide-input"]
first_run = choices.runs[0]
for trace_id in first_run.traces.drop_duplicates("correct")["id"]:
    page.trace(first_run, trace_id)
steps_a_trace = span((run.traces["n_steps"].mean() for run in choices.runs), ".1f")
page.say(
    f"A trace has {steps_a_trace} steps on average. The paper's method sees a trace only through a few numbers for each of those steps."
)

# %% [markdown]
# ## Does the model keep to the format?
#
# As in the paper, a response that does not give `The final answer is` and an answer is sampled again, by default up to five times.
# One that never does counts as wrong. A response is *cut off* if it reaches the token limit.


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
    caption = "How often a response keeps to the prompt's format."
    page.table("compliance", complied, caption, digits=1)
    at_once = span((row["% at the first try"] for row in complied.values()), ".0f")
    never = sum(row["never complied"] for row in complied.values())
    page.say(
        f"{at_once}% of responses give a final answer at the first try. After the retries, all but {never:,} of "
        f"{sum(map(len, generated.values())):,} do. Any that does not is wrong by rule, so our tests for wrong answers leave it out."
    )
else:
    page.say("Traces from a file are taken as they are, with no retries.")

# %% [markdown]
# ## Grading
#
# Only the final answer is graded, against the dataset's [gold answer](glossary.md#gold-answer). Our grader compares numbers by value and
# formulas by meaning, and it rejects a hedge.


# %%
def show(grader, answer, gold, kind):
    is_right = grader(f"The final answer is: {answer}", gold, kind)
    verdict = "right" if is_right else "wrong"
    print(f"{answer}, where the gold answer is {gold}: {verdict}")
    return verdict


assert show(sare.grade, "$70,000.", "70000", "number") == "right"
assert show(sare.grade, "0.5", r"\frac{1}{2}", "math") == "right"
assert show(sare.grade, "Paris or London", "Paris", "text") == "wrong"

# %% [markdown]
# The grader that the paper describes casts both sides to floats, and for text falls back on a substring. So it can reject a right answer,
# and accept a wrong one.

# %%
assert show(grade_as_published, r"\frac{1}{2}", r"\frac{1}{2}", "math") == "wrong"
assert show(grade_as_published, "unknown", "no", "text") == "right"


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
    disputed = page.each(disputes, generated)
    caption = "Traces on which the two graders differ, with the first such answer."
    page.table("graders", disputed, caption)
    differing = sum(
        row["right by ours alone"] + row["right by the paper's alone"]
        for row in disputed.values()
    )
    page.say(
        f"The graders differ on {differing / sum(map(len, generated.values())):.1%} of traces. We use the paper's to redraw its tables, "
        "and ours everywhere else. [Chapter 6](06_ablations.ipynb) measures what that choice changes."
    )
else:
    page.say(
        "These traces have one grade: the file's own if it gives one, or else ours."
    )

# %% [markdown]
# ## How many answers are right?
#
# This is the paper's Table 4, with our models on the left and its three on the right.


# %% tags=["hide-input"]
def percent_right(run):
    return 100 * run.traces["correct_paper"].astype(float).mean()


printed = paper_tables.accuracy()["percent_correct"]
ours = by_model(page.each(percent_right))
columns = {
    f"{name}, ours": {run.dataset_title: percent for run, percent in own.items()}
    for name, own in ours.items()
}
for name, own in printed.groupby("model", sort=False):
    columns[f"{name}, printed"] = own.droplevel("model").to_dict()
order = [*printed.index.unique("dataset"), *(run.dataset_title for run in choices.runs)]
table = pd.DataFrame(columns, index=list(dict.fromkeys(order)))
page.table(
    "table_4",
    table.astype(object).where(table.notna(), "not run"),
    "Percent of answers that are right, by the paper's grader.",
    digits=1,
    paper="Table 4",
)

lines = []
for name, own in ours.items():
    weakest = printed.groupby("dataset").min()
    shared = [run for run in own if run.dataset_title in weakest]
    if shared:
        level = [
            run.dataset_title
            for run in shared
            if own[run] >= weakest[run.dataset_title]
        ]
        if level:
            lines.append(
                f"- {name} reaches the level of the paper's models on {in_words(level)}."
            )
        else:
            lines.append(f"- {name} is weaker than all three of the paper's models.")
page.say("\n".join(lines))
page.say(
    "The nearer a model comes to the paper's, the more its results here say about theirs."
)

# %% [markdown]
# ## Which runs can test the claims?
#
# The paper's claims are about reasoning. A model that guesses, or that recites the worked example, cannot refute them. So a run counts
# towards a [verdict](glossary.md#verdict) only if it passes two checks.

# %% tags=["hide-input"]
page.say(
    "1. **It is clearly above guessing.** The whole 95% interval of its accuracy lies above what a blind choice among the options "
    "gets, and above what always giving the commonest gold answer gets.\n"
    f"2. **It seldom copies.** Under {MOST_COPYING:.0%} of its traces repeat {COPIED_WORDS} words in a row from a step of the worked example."
)


def checks(run):
    found = eligibility(run)

    def percent(share, otherwise):
        return 100 * share if np.isfinite(share) else otherwise

    return {
        "traces": len(run.traces),
        "% right": percent(found.right, "not graded"),
        "% by guessing": percent(found.guessing, "not judged"),
        "% that copy": percent(found.copying, "no example"),
        "counts": f"no: it {found.objection}" if found.objection else "yes",
    }


caption = "The two checks. Answers are graded by our grader."
page.table("eligibility", page.each(checks), caption, digits=1)

counting = eligible(choices.runs)
others = [run.label for run in choices.runs if run not in counting]
which_count = f"Verdicts rest on {len(counting)} of these {len(choices.runs)} runs, and leave out {in_words(others)}. Tables of single runs still show them all."
if not others:
    which_count = "Every run here is fit to test the paper's claims."
page.say(which_count)
few = [
    run.label for run in counting if has_few(run.traces["correct"].dropna().eq(False))
]
if few:
    page.say(
        f"With under {FEW} right or {FEW} wrong answers, {in_words(few)} can test only the claims that do not involve them."
    )
if ungraded := sum(run.traces["correct"].isna().sum() for run in choices.runs):
    page.say(
        f"{ungraded} traces are not graded. They count wherever no grade is needed."
    )

# %% [markdown]
# ## Are wrong traces longer?
#
# A trace's length costs nothing to measure, so it is the simplest rival to everything that follows.


# %% tags=["hide-input"]
def lengths(traces, ax):
    for outcome, own in traces.groupby(plots.outcomes(traces))["n_tokens"]:
        colour = plots.OUTCOMES[outcome]
        ax.hist(own, edges, histtype="step", linewidth=1.6, color=colour, label=outcome)
    ax.set(xlabel="tokens in the trace", ylabel="number of traces")


def median_lengths(traces):
    medians = traces.groupby(plots.outcomes(traces))["n_tokens"].median()
    return medians.reindex(["right", "wrong"])


traces_of = page.each(lambda run: run.traces)
every_length = pd.concat(traces["n_tokens"] for traces in traces_of.values())
edges = np.histogram_bin_edges(every_length, 32)
figure = plots.panels(lengths, first_of_each_model(traces_of), share="xy")
caption = "The lengths of right and wrong traces, in each model's first run."
page.figure("lengths", figure, caption)

medians = page.each(median_lengths, traces_of)
page.save("lengths", medians, "The median number of tokens in a trace.", digits=0)
both = {run: row for run, row in medians.items() if row.notna().all()}
if both:
    longer = [run for run, row in both.items() if row["wrong"] > row["right"]]
    gaps = span((row["wrong"] / row["right"] for row in both.values()), ".2f")
    page.say(
        f"The median wrong trace is longer than the median right one in {len(longer)} of {len(both)} runs, with ratios of {gaps}. "
        "Where they differ, anything that follows length will seem to predict wrong answers, so later chapters test with length taken out too."
    )

# %% [markdown]
# ## What is left unmeasured?
#
# A token before the first step may belong to none, a step of one token has no energy, and a trace may be too long for the model to read.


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
in_steps = sum(
    run.steps.dropna(subset="energy")["n_tokens"].sum() for run in choices.runs
)
page.say(
    f"So the energies in this book cover {in_steps / max(every_length.sum(), 1):.1%} of the tokens that were written."
)

accuracies = []
for name, own in by_model(page.each(eligibility)).items():
    known = {run: found.right for run, found in own.items() if np.isfinite(found.right)}
    if known:
        where = next(iter(known)).dataset_title
        where = f"on {where}" if len(known) == 1 else f"across {len(known)} datasets"
        accuracies.append(
            f"{name} is right {span(known.values(), '.0%')} of the time {where}."
        )
page.summary(" ".join([*accuracies, which_count]))
