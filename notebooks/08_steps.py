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

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
folds = 5  # of the cross-validation

# %% tags=["hide-input"]
from dataclasses import replace

import sare_utils as sare
from sare_utils.analysis.bootstrap import Bootstrap, clear, summarise
from sare_utils.analysis.energies import with_energy
from sare_utils.analysis.methods import Method
from sare_utils.analysis.ranking import FEW
from sare_utils.beyond import first_error, strategies
from sare_utils.book import plots
from sare_utils.book.sentences import in_words

choices = sare.Choices(globals())
page = sare.Page("08_steps", choices, quiet=True)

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
analysis = choices.analysis
labelled = {run: run for run in choices.runs if len(first_error.labelled_steps(run))}
tables = page.each(lambda run: first_error.step_table(run, analysis), labelled)
rankings = page.each(first_error.step_ranking, tables)
source = "this book's runs"
if not rankings:
    source = "recorded measurements, with the out-of-fold scores recorded then"
    tables = first_error.recorded_step_tables()
    try:
        tables = {run: with_energy(table, analysis) for run, table in tables.items()}
    except sare.SareError:
        source += (
            ". They lack the energy that you chose, so this section uses the paper's"
        )
    rankings = page.each(first_error.step_ranking, tables)
sizes = (
    f"{run.label} ({ranking.wrong.sum()} wrong steps among {len(ranking.wrong):,})"
    for run, ranking in rankings.items()
)
page.say(f"*Computed from {source}: {in_words(sizes)}.*")

aurocs = {
    run: {method: ranking.estimate(method) for method in ranking.scores}
    for run, ranking in rankings.items()
}
page.figure(
    "first_wrong_step",
    plots.interval_panels(plots.by_dataset(aurocs), label="AUROC", null=0.5),
    "AUROC for the first wrong step, with 95% intervals. The scores above “Length and position” need no labels. "
    "The dashed line is chance.",
)
page.save("first_wrong_step", aurocs, "AUROC for the first wrong step.")

# %% [markdown]
# We aimed for an AUROC of 0.82, and to beat length and position together.

# %% tags=["hide-input"]
lines = []
for run, ranking in rankings.items():
    ours, low = aurocs[run][Method.FIRST_DESIGN], aurocs[run][Method.LOW_ENERGY]
    lead = ranking.difference(Method.FIRST_DESIGN, Method.PLACE)
    if low.high < 0.5:
        reading = "a wrong step has more energy than a right one"
    elif low.low > 0.5:
        reading = "a wrong step has less energy than a right one"
    else:
        reading = "wrong and right steps do not clearly differ"
    lines.append(
        f"- With **{run.label}**, ours reaches {ours.text(3)}, which {'meets' if ours.value >= 0.82 else 'misses'} the aim. "
        f"Its lead over length and position is {lead.text(3)}, which is {'clear' if lead.low > 0 else 'not clear'}. "
        f"Low energy scores {low}: {reading}."
    )
page.say("\n".join(lines))

# %% [markdown]
# A user wants one step to look at. The *suspect* is the step likeliest to be the first wrong one: its own risk, times the chance that all
# before it are right. How often is that the step that people marked?


# %%
def hit_rates(table):
    flawed = table[table.groupby("id")["wrong"].transform("any")]
    marked = flawed[flawed["wrong"]].set_index("id")
    lowest = flawed.sort_values("energy").groupby("id")["step"].first()
    hits = {
        "a random step": 1 / flawed.groupby("id").size()[marked.index],
        "the lowest energy": lowest[marked.index] == marked["step"],
    }
    detectors = {
        "by length and position": Method.PLACE,
        "our suspect": Method.FIRST_DESIGN,
    }
    for name, method in detectors.items():
        suspects = first_error.suspect_steps(flawed, flawed[method].to_numpy())
        hits[name] = suspects[marked.index] == marked["step"]
    return {name: summarise(Bootstrap(marked).mean(hit)) for name, hit in hits.items()}


page.table(
    "suspects",
    page.each(hit_rates, {run: tables[run] for run in rankings}),
    "Among flawed solutions, the share in which each rule picks the first wrong step, with 95% intervals.",
)

# %% [markdown]
# The viewer frames the suspect. Here is a model's own wrong answer, the first in its run with four steps or more. No person labelled it, so judge the mark for yourself.

# %% tags=["hide-input"]
run, suspects = choices.studied("suspects")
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
run, draws = choices.studied("resampling")
outcomes = strategies.outcomes(draws)
right = {name: Bootstrap(rows).mean(rows["right"]) for name, rows in outcomes.items()}
page.say(
    f"*Computed from {'a recorded' if run.is_recorded else 'your own'} experiment with {run.label}: "
    f"{len(outcomes[strategies.ONE])} questions, and {(draws['draw'] > 0).sum():,} further answers.*"
)
gains = {name: summarise(right[name] - right[strategies.ONE]) for name in right}
del gains[strategies.ONE]
from_lowest, from_random, from_suspect = map(
    strategies.again,
    [strategies.FROM_LOWEST, strategies.FROM_RANDOM, strategies.FROM_SUSPECT],
)
ours = Method.FIRST_DESIGN.colour
colours = {from_lowest: plots.GREEN, from_suspect: ours, strategies.WEIGHTED: ours}
page.figure(
    "resampling",
    plots.interval_panels(
        {run.label: {run.label: gains}},
        label="change in accuracy",
        null=0,
        colours=colours,
    ),
    "Each strategy's change in accuracy from one sample, with paired 95% intervals.",
)
page.table(
    "resampling",
    {
        name: {
            "accuracy": summarise(right[name]),
            "tokens a question": round(rows["tokens"].mean()),
            "mended": (rows["right"] > outcomes[strategies.ONE]["right"]).sum(),
            "spoilt": (rows["right"] < outcomes[strategies.ONE]["right"]).sum(),
        }
        for name, rows in outcomes.items()
    },
    "Accuracy with 95% intervals, the tokens written, and the first answers that each strategy turned right or wrong.",
    digits=3,
)

# %% tags=["hide-input"]
questions = {
    "Does the lowest-energy step beat a random one?": (from_lowest, from_random),
    "Does our suspect step beat a random one?": (from_suspect, from_random),
    "Does the lowest-energy step beat starting afresh?": (
        from_lowest,
        strategies.MAJORITY,
    ),
    "Does our suspect step beat starting afresh?": (from_suspect, strategies.MAJORITY),
    "Does `p_wrong` improve the vote?": (strategies.WEIGHTED, strategies.MAJORITY),
}
gaps = {
    question: summarise(right[one] - right[other])
    for question, (one, other) in questions.items()
}
lines = []
for question, gap in gaps.items():
    if question not in clear(gaps):
        answer = "We cannot tell"
    elif gap.value > 0:
        answer = "Yes"
    else:
        answer = "No, it is worse"
    lines.append(f"- {question} **{answer}.** The difference is {gap.text(3)}.")
page.say("\n".join(lines))
if (solved := outcomes[strategies.ONE]["right"].sum()) < FEW:
    page.say(
        f"> Only {solved} of the first samples are right. A model that seldom finds the answer gives a vote "
        "little to work with, so this is weak evidence about a stronger one."
    )

# %% [markdown]
# The answers in bold allow for there being five tests (Holm's method), and the intervals do not. The experiment fits a step detector for its own model. That learns from
# other models' solutions, read without our instructions, so it may do worse on these traces than the one above. To run the experiment on your own model, see
# [Find wrong answers](detector.md#does-trying-again-help).
