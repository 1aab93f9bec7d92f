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
# # Which step went wrong, and can we mend it?
#
# The paper suggests that a model could go back to a step of low energy, and try again from there. That needs two things to be true:
# we can find the step that went wrong, and starting again from it is a good use of tokens. This chapter tests both.

# %% tags=["parameters", "hide-input"]
# None: as the first chapter, or the command, was last given, or else the recorded runs.
# The first chapter explains each.
model = None
datasets = None
trace_file = None
request_file = None
n = None
seed = None
temperature = None
top_p = None
max_new_tokens = None
retries = None
prompt = None
chat_template_args = None
allow_truncation = None
columns = None
kind = None
steps = None
dtype = None
device = None
batch_size = None
study = None
jobs = None
slurm = None
out = None
stored = None
K = 7  # number of states
layers = None  # "FIRST:LAST", to sum energy over part of the depth
folds = 5
repeats = 3

# %% tags=["hide-input"]
from dataclasses import replace

import pandas as pd

from sare_utils.analysis.effect_sizes import mean_of
from sare_utils.analysis.ranking import FEW, holm, summarise
from sare_utils.beyond import first_error, voting
from sare_utils.beyond.first_error import PLACE
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words
from sare_utils.runs.sharing import recorded_steps

page = Chapter("08_steps", globals(), compares=True)

# %% [markdown]
# ## Which step?
#
# In MR-GSM8K and ProcessBench ([Zeng et al., Zheng et al.](references.md)), people marked the first wrong step of solutions that other
# models wrote. A score should rank that step above the steps before it, and above those of flawless solutions.
# Later steps are left out, since nobody said whether they are right.
#
# Our step detector is [the last chapter's](07_rivals.ipynb), applied to one step. It weighs the step's length and position, its confidence,
# and its mean hidden state at two depths. We fixed that design before looking at any result, and a question's steps always share a fold.

# %% tags=["hide-input"]
labelled = {k: r for k, r in page.runs.items() if len(first_error.labelled_steps(r))}
tables = page.each(lambda run: first_error.step_table(run, page.analysis), labelled)
rankings = page.each(first_error.step_ranking, tables)
source = "this book's runs"
if not rankings:
    reader, tables = recorded_steps()
    rankings = page.each(first_error.step_ranking, tables)
    source = f"recorded measurements of {reader} as it read those solutions, with the out-of-fold scores recorded then"
sizes = (
    f"{label} ({ranking.wrong.sum()} wrong steps among {len(ranking.wrong):,})"
    for label, ranking in rankings.items()
)
page.say(f"*Computed from {source}: {in_words(sizes)}.*")

aurocs = {
    label: {name: ranking.estimate(name) for name in ranking.scores}
    for label, ranking in rankings.items()
}
page.figure(
    "first_wrong_step",
    plots.intervals,
    aurocs,
    "AUROC for the first wrong step, with 95% intervals. The first six scores need no labels. The dashed line is chance.",
    label="AUROC",
    null=0.5,
)
page.save("first_wrong_step", pd.DataFrame(aurocs), "AUROC for the first wrong step.")

# %% [markdown]
# We aimed for an AUROC of 0.82, and to beat length and position together.

# %% tags=["hide-input"]
lines = []
for label, ranking in rankings.items():
    ours, lead = ranking.estimate("Ours"), ranking.difference("Ours", PLACE)
    low, added = (
        aurocs[label]["Low energy"],
        ranking.difference("Ours, with geometry", "Ours"),
    )
    side = "more" if low.high < 0.5 else "less" if low.low > 0.5 else "no different"
    lines.append(
        f"- On **{label}** ours reaches {ours.text(3)}, which {'meets' if ours.value >= 0.82 else 'misses'} the aim. "
        f"Its lead over length and position is {lead.text(3)}, which is {'' if lead.low > 0 else 'not '}clear. "
        f"Low energy scores {low}: a wrong step has {side} energy than a right one. "
        f"Adding geometry to ours changes it by {added.text(3)}."
    )
page.say("\n".join(lines))

# %% [markdown]
# A user wants one step to look at. The *suspect* is the step likeliest to be the first wrong one: its own risk, times the chance that all
# before it are right. How often is that the step that people marked?


# %% tags=["hide-input"]
def hit_rates(table):
    flawed = table[table.groupby("id")["wrong"].transform("any")]
    marked = flawed[flawed["wrong"]].set_index("id")
    lowest = flawed.sort_values("energy").groupby("id")["step"].first()
    hits = {
        "a random step": 1 / flawed.groupby("id").size()[marked.index],
        "the lowest energy": lowest[marked.index] == marked["step"],
    }
    for name, score in (("by length and position", PLACE), ("our suspect", "Ours")):
        suspects = first_error.suspect_steps(flawed, flawed[score].to_numpy())
        hits[name] = suspects[marked.index] == marked["step"]
    return {name: summarise(mean_of(marked, hit)) for name, hit in hits.items()}


page.table(
    "suspects",
    page.each(hit_rates, {label: tables[label] for label in rankings}),
    "Among flawed solutions, the share in which each rule picks the first wrong step, with 95% intervals.",
)

# %% [markdown]
# The viewer frames the suspect. Here is a model's own wrong answer, the first in its run with four steps or more. No person labelled it, so judge the mark for yourself.

# %% tags=["hide-input"]
run, suspects = page.studied("suspects")
traces = run.traces.merge(suspects, on="id")
wrong = traces[traces["parsed"] & ~traces["correct"]]
for trace_id in wrong["id"][wrong["n_steps"] >= 4][:1]:
    page.say(f"*From {run.label}.*")
    page.trace(replace(run, traces=traces), trace_id)

# %% [markdown]
# ## Does trying again help?
#
# Take a trace, keep what comes before some step, and let the model write the rest again. We compare three choices of step with
# the obvious other use of the tokens, which is to start afresh.
#
# Each strategy may spend what three whole samples cost. It starts with the same first sample, draws endings or samples until the budget is
# spent, and takes a vote. A tie goes to the earliest answer. In the weighted vote, a sample counts for one minus its `p_wrong`.
# Neither detector saw these questions in training.

# %% tags=["hide-input"]
run, draws = page.studied("resampling")
outcomes = voting.outcomes(draws)
right = {name: mean_of(rows, rows["right"]) for name, rows in outcomes.items()}
page.say(
    f"*Computed from {'a recorded' if run.is_recorded else 'your own'} experiment with {run.label}: "
    f"{len(outcomes[voting.ONE])} questions, and {(draws['draw'] > 0).sum():,} further answers.*"
)
gains = {name: summarise(right[name] - right[voting.ONE]) for name in right}
del gains[voting.ONE]
page.figure(
    "resampling",
    plots.intervals,
    {run.label: gains},
    "Each strategy's change in accuracy from one sample, with paired 95% intervals.",
    label="change in accuracy",
    null=0,
)
page.table(
    "resampling",
    {
        name: {
            "accuracy": summarise(right[name]),
            "tokens a question": round(rows["tokens"].mean()),
            "mended": (rows["right"] > outcomes[voting.ONE]["right"]).sum(),
            "spoilt": (rows["right"] < outcomes[voting.ONE]["right"]).sum(),
        }
        for name, rows in outcomes.items()
    },
    "Accuracy with 95% intervals, the tokens written, and the first answers that each strategy turned right or wrong.",
    digits=3,
)

# %% tags=["hide-input"]
low, chance, suspect = (name for name in right if name.startswith("Again"))
questions = {
    "Does the lowest-energy step beat a random one?": (low, chance),
    "Does our suspect step beat a random one?": (suspect, chance),
    "Does the lowest-energy step beat starting afresh?": (low, voting.MAJORITY),
    "Does our suspect step beat starting afresh?": (suspect, voting.MAJORITY),
    "Does `p_wrong` improve the vote?": (voting.WEIGHTED, voting.MAJORITY),
}
gaps = [summarise(right[one] - right[other]) for one, other in questions.values()]
lines = []
for question, gap, p in zip(
    questions, gaps, holm([gap.p for gap in gaps]), strict=True
):
    word = (
        "We cannot tell" if p >= 0.05 else "Yes" if gap.value > 0 else "No, it is worse"
    )
    lines.append(f"- {question} **{word}.** The difference is {gap.text(3)}.")
page.say("\n".join(lines))
if (solved := outcomes[voting.ONE]["right"].sum()) < FEW:
    page.say(
        f"> Only {solved} of the first samples are right. A model that seldom finds the answer gives a vote "
        "little to work with, so this is weak evidence about a stronger one."
    )

# %% [markdown]
# The answers in bold allow for there being five tests (Holm's method), and the intervals do not. The experiment fits a step detector for its own model. That learns from
# other models' solutions, read without our instructions, so it may do worse on these traces than the one above. To run the experiment on your own model, see
# [Find wrong answers](detector.md#does-trying-again-help).
