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
# The paper suggests that a model could go back to a [step](glossary.md#step) of low [energy](glossary.md#energy), and try again from there. That needs two things to be true:
# we can find the step that went wrong, and starting again from it is a good use of tokens. This chapter tests both.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
folds = 5  # of the cross-validation

# %% tags=["hide-input"]
import numpy as np

import sare_utils as sare
from sare_utils.analysis.bootstrap import Bootstrap, clear, cover_training, summarise
from sare_utils.analysis.energies import with_energy
from sare_utils.analysis.methods import Method
from sare_utils.analysis.ranking import FEW
from sare_utils.beyond import first_error, strategies
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.errors import CannotCompute
from sare_utils.store.comparing import by_model

choices = sare.Choices(globals())
page = sare.Page("08_steps", choices, quiet=True)

# %% [markdown]
# ## Does low energy mark the wrong step?
#
# We use two sets of solutions to GSM8K questions: MR-GSM8K ([Zeng et al.](references.md)), and the GSM8K subset of ProcessBench ([Zheng et al.](references.md)).
# Other models wrote them, and people marked the first wrong step of each, if it has one. Our model only reads them.
#
# A score should rank that step above the steps before it, and above those of flawless solutions. [AUROC](glossary.md#auroc) is the chance that it does, and guessing gives 0.5.
# Later steps are left out, since nobody said whether they are right.
#
# **Our step detector** is built like [the last chapter's](07_rivals.ipynb), and gives each step a [risk](glossary.md#step-risk): its chance of being wrong, if none before it is.
# **Our earlier detector** weighs the step's length and position, its mean confidence, and its mean [hidden state](glossary.md#hidden-state) at two depths.
# The present one adds its confidence just at the numbers, its last token's hidden state, and *number checks*, which need no model: is a sum wrong, or does a number come from nowhere?

# %% tags=["hide-input"]
analysis = choices.analysis
labelled = {run: run for run in choices.runs if len(first_error.labelled_steps(run))}
tables = page.each(lambda run: first_error.step_table(run, analysis), labelled)
rankings = page.each(
    lambda table: first_error.step_ranking(table, analysis.folds), tables
)
source = "this book's runs"
if not rankings:
    source = "recorded measurements, with the risks recorded then"
    tables = first_error.recorded_step_tables()
    try:
        tables = {run: with_energy(table, analysis) for run, table in tables.items()}
    except sare.SareError:
        source += (
            ". They lack the energy that you chose, so this section uses the paper's"
        )
    rankings = page.each(first_error.step_ranking, tables)
tables = {run: tables[run] for run in rankings}
trained_on = {run: first_error.trained_on(table) for run, table in tables.items()}
ours = {
    run: Method.OURS if Method.OURS in table else Method.FIRST_DESIGN
    for run, table in tables.items()
}
lines = [f"Computed from {source}:", ""]
for run, ranking in rankings.items():
    training = "cross-validated, with a question's solutions in one fold"
    if trained_on[run]:
        training = f"trained on {trained_on[run]}, without any of these questions"
    lines.append(
        f"- **{run.label}:** {ranking.wrong.sum()} wrong steps among {len(ranking.wrong):,}. The scores that learn are {training}."
    )
    if ours[run] is Method.FIRST_DESIGN:
        lines[-1] += (
            " It was measured without tokens, so only our earlier detector could score it."
        )
page.say("\n".join(lines))

shown = [
    Method.OURS,
    Method.FIRST_DESIGN,
    Method.HIDDEN_STATES,
    Method.NUMBER_CHECKS,
    Method.STEP_GEOMETRY,
    Method.PLACE,
    Method.STEP_LENGTH,
    Method.ENTROPY,
    Method.LEAST_LOG_PROBABILITY,
    Method.LOW_ENERGY,
    Method.LOW_ENERGY_FOR_LENGTH,
]
aurocs = {
    run: {
        method: ranking.estimate(method) for method in shown if method in ranking.scores
    }
    for run, ranking in rankings.items()
}
values = {method: e.value for own in aurocs.values() for method, e in own.items()}
page.figure(
    "first_wrong_step",
    plots.interval_panels(
        plots.by_dataset(aurocs),
        rows=sorted(values, key=values.get, reverse=True),
        label="AUROC",
        null=0.5,
    ),
    "AUROC for the first wrong step, with 95% intervals. The dashed line is guessing, and green scores use the paper's geometry. "
    "“Geometry” learns from a step's energy and depth profile. “Low energy for its length” is what is left after a curve in length is fitted.",
)
page.save("first_wrong_step", aurocs, "AUROC for the first wrong step.")

lines, marks = [], []
for run, own in aurocs.items():
    low, for_length = own[Method.LOW_ENERGY], own[Method.LOW_ENERGY_FOR_LENGTH]
    if for_length.low > 0.5:
        reading = "a wrong step has less energy than a right one"
        marks.append(run.label)
    elif for_length.high < 0.5:
        reading = "a wrong step has more energy than a right one"
    else:
        reading = "wrong and right steps do not clearly differ in energy"
    line = (
        f"- **{run.label}:** low energy scores {low}, and a step's length alone {own[Method.STEP_LENGTH].value:.2f}. "
        f"With length taken out, low energy scores {for_length}: at equal length, {reading}."
    )
    if Method.OURS_AND_GEOMETRY in rankings[run].scores:
        added = rankings[run].difference(Method.OURS_AND_GEOMETRY, Method.OURS)
        line += (
            f" Adding geometry to our detector changes its AUROC by {added.text(3)}."
        )
    lines.append(line)
page.say("\n".join(lines))
for_length = span(own[Method.LOW_ENERGY_FOR_LENGTH].value for own in aurocs.values())
readers = in_words(by_model(aurocs))
on_energy = (
    f"Low energy marks the first wrong step in {in_words(marks)}"
    if marks
    else "Low energy does not mark the step that people found wrong"
)
on_energy += f": with length taken out, its AUROC is {for_length} as read by {readers}, where guessing gives 0.5."
page.headline(on_energy)

# %% [markdown]
# ## Can a detector name the step?
#
# A user wants one step to look at, or to be told that there is none. The risks give both. A solution is flawed unless every step is right, and
# its *suspect* is the step likeliest to be the first wrong one. We name the suspect if the chance of a flaw passes a threshold, which is chosen on the training solutions.
#
# ProcessBench's own measure, which it calls F1, is the harmonic mean of two accuracies: naming the first wrong step of a flawed solution, and naming none in a flawless one.


# %%
def process_f1(table, method):
    """The two accuracies and their harmonic mean: on the data, and then on each resample."""
    solutions = first_error.solutions(table, table[method])
    threshold = table.groupby("id")[first_error.threshold_of(method)].first()
    named = solutions["suspect"].where(solutions["p_flawed"] > threshold, 0)
    is_right, is_flawed = named == solutions["marked"], solutions["marked"] > 0
    if min(is_flawed.sum(), (~is_flawed).sum()) < FEW:
        raise CannotCompute(f"it needs {FEW} flawed and {FEW} flawless solutions")
    flawed = Bootstrap(solutions).mean(is_right, where=is_flawed)
    flawless = Bootstrap(solutions).mean(is_right, where=~is_flawed)
    f1 = 2 * flawed * flawless / np.maximum(flawed + flawless, 1e-9)
    return {"flawed": flawed, "flawless": flawless, "F1": f1}


# %% tags=["hide-input"]
def in_percent(run, method):
    found = process_f1(tables[run], method)
    f1 = found["F1"] if trained_on[run] else cover_training(found["F1"], analysis.folds)
    return {
        "right on flawed": 100 * found["flawed"][0],
        "right on flawless": 100 * found["flawless"][0],
        "F1": summarise(100 * f1),
    }


def f1_rows(run):
    methods = [*shown, *first_error.CANDIDATES]
    return {
        method: in_percent(run, method)
        for method in methods
        if first_error.threshold_of(method) in tables[run]
    }


# On ProcessBench's GSM8K subset, from Zhang et al. (2025).
PUBLISHED = {
    "Qwen2.5-Math-PRM-7B": 82.4,
    "Skywork-PRM-1.5B": 59.0,
    "Math-Shepherd-PRM-7B": 47.9,
}
on_naming, is_tested = [], False
with_thresholds = {
    run: run for run in tables if first_error.threshold_of(ours[run]) in tables[run]
}
for run, rows in page.each(f1_rows, with_thresholds).items():
    rows = dict(sorted(rows.items(), key=lambda row: -row[1]["F1"].value))
    f1, caption = (
        rows[ours[run]]["F1"],
        f"{run.label}, in per cent, with 95% intervals.",
    )
    if rows.keys() & first_error.CANDIDATES.keys():
        caption += " Our design was chosen here, which flatters it. The rows with “+” are all that we tried adding to the earlier detector."
    if run.dataset_title != "ProcessBench" or not trained_on[run]:
        page.table(f"f1-{run.label}", rows, caption, digits=1)
        on_naming.append(
            f"At naming the first wrong step, {ours[run].label.lower()} scores {f1.value:.0f} out of 100 by ProcessBench's F1, for {run.label}."
        )
        continue
    for name, value in PUBLISHED.items():
        rows[f"{name} (published)"] = dict.fromkeys(rows[ours[run]], "") | {"F1": value}
    caption += " The published rows are process reward models: language models fine-tuned to judge steps."
    page.table(f"f1-{run.label}", rows, caption, digits=1)
    is_tested, rival = True, PUBLISHED["Skywork-PRM-1.5B"]
    page.say(
        f"The aim was an F1 of 60, past the published 1.5B reward model ([Zhang et al.](references.md)). At {f1.text(1)}, it is "
        f"**{'met' if f1.value >= 60 else 'missed'}**. That model's {rival} lies {'inside' if f1.low <= rival <= f1.high else 'outside'} our interval."
    )
    flawed, flawless = (
        rows[ours[run]][f"right on {kind}"] for kind in ("flawed", "flawless")
    )
    if flawless < flawed:
        page.say(
            f"False alarms cost the most: it names the first wrong step in {flawed:.0f}% of the flawed solutions, but passes only {flawless:.0f}% of the flawless ones. "
            "The threshold comes from the training solutions, and we did not choose it again on these."
        )
    on_naming.insert(
        0,
        f"Trained on other questions, {ours[run].label.lower()} on {run.model_title} scores an F1 of {f1.value:.0f} out of 100 at naming the first wrong step in "
        f"ProcessBench's GSM8K subset. Three published reward models score {span(PUBLISHED.values(), '.0f')}.",
    )
if not is_tested:
    published = in_words(f"{value} for {name}" for name, value in PUBLISHED.items())
    page.say(
        f"On ProcessBench's GSM8K subset, the published F1 is {published} ([Zhang et al.](references.md)). The aim of 60 is "
        "**not yet testable** here: it needs that subset to be scored by a detector that was trained elsewhere."
    )
if not on_naming:
    on_naming = [
        f"{ours[run].label} ranks the first wrong step with an AUROC of {own[ours[run]].value:.2f} for {run.label}, "
        f"where a step's length and position give {own[Method.PLACE].value:.2f}."
        for run, own in aurocs.items()
    ][-1:]
page.headline(on_naming[0])

# %% [markdown]
# The present design was chosen on part of MR-GSM8K, and fixed before it saw ProcessBench. Neither set is wholly untouched:
# a pilot tried a probe on 600 of MR-GSM8K's solutions with SmolLM2-360M, and we had seen our earlier detector's results on both.
#
# [The trace explorer](explorer.md) shows a model's own answers, with the risks where they were recorded. No person labelled those, so judge them for yourself.
#
# ## Does trying again help?
#
# The paper's idea is to keep what comes before the lowest-energy step, and let the model write the rest again. First, where is that step?


# %%
def lowest_is_first(run):
    steps = sare.measured_steps(run, analysis)
    lowest = steps.loc[steps.groupby("id")["energy"].idxmin(), "step"]
    at_random = (1 / steps.groupby("id").size()).mean()
    return {"the lowest-energy step": (lowest == 1).mean(), "a random step": at_random}


firsts = page.each(lowest_is_first)
caption = "The share of traces in which the chosen step is the first. Starting again from there keeps nothing."
page.table("lowest_is_first", firsts, caption)

# %% tags=["hide-input"]
if firsts:
    shares = span((row["the lowest-energy step"] for row in firsts.values()), ".0%")
    page.say(
        f"In {shares} of a run's traces, going back to the lowest-energy step only means starting afresh."
    )

# %% [markdown]
# Now the experiment. We compare three choices of step with the obvious other use of the tokens, which is to start afresh.
#
# Each strategy may spend what three whole samples cost. It starts with the same first sample, writes new endings or new samples until the budget is
# spent, and takes a vote. A tie goes to the earliest answer. The weighted vote is [the last chapter's](07_rivals.ipynb#several-answers-to-one-question).
# Neither detector saw these questions in training.

# %% tags=["hide-input"]
run, draws = choices.studied("resampling")
outcomes = strategies.outcomes(draws)
right = {name: Bootstrap(rows).mean(rows["right"]) for name, rows in outcomes.items()}
first = outcomes[strategies.ONE]["right"]
starts = draws[draws["draw"] == 0].groupby("strategy")["step"]
afresh = starts.apply(lambda steps: (steps == 1).mean())
page.say(
    f"Computed from {'a recorded' if run.is_recorded else 'your own'} experiment with {run.label}, on {len(first)} questions. "
    f"The lowest-energy step is the first in {afresh[strategies.FROM_LOWEST]:.0%} of them, where that strategy only starts afresh."
)
detector = Method(
    draws["detector"].iloc[0] if "detector" in draws else Method.FIRST_DESIGN
)
if detector is Method.FIRST_DESIGN:
    page.say(
        "Its suspect steps and its `p_wrong` are not from our present detectors, but from earlier ones that read no tokens."
    )
gains = {name: summarise(right[name] - right[strategies.ONE]) for name in right}
del gains[strategies.ONE]
from_lowest, from_random, from_suspect = map(
    strategies.again,
    [strategies.FROM_LOWEST, strategies.FROM_RANDOM, strategies.FROM_SUSPECT],
)
colours = dict.fromkeys([from_suspect, strategies.WEIGHTED], detector.colour)
page.figure(
    "resampling",
    plots.interval_panels(
        {run.label: {run.label: gains}},
        rows=sorted(gains, key=lambda name: -gains[name].value),
        label="change in accuracy",
        null=0,
        colours=colours | {from_lowest: Method.LOW_ENERGY.colour},
    ),
    "Each strategy's change in accuracy from one sample, with paired 95% intervals. The two votes are among whole samples.",
)
page.table(
    "resampling",
    {
        name: {
            "accuracy": summarise(right[name]),
            "tokens a question": round(rows["tokens"].mean()),
            "mended": (rows["right"] > first).sum(),
            "spoilt": (rows["right"] < first).sum(),
        }
        for name, rows in outcomes.items()
    },
    "Accuracy with 95% intervals, the tokens written, and the first answers that each strategy turned right or wrong.",
)

# %% tags=["hide-input"]
majority = strategies.MAJORITY
questions = {
    "Does the lowest-energy step beat a random one?": (from_lowest, from_random),
    "Does our suspect step beat a random one?": (from_suspect, from_random),
    "Does the lowest-energy step beat starting afresh?": (from_lowest, majority),
    "Does our suspect step beat starting afresh?": (from_suspect, majority),
    "Does `p_wrong` improve the vote?": (strategies.WEIGHTED, majority),
}
gaps = {
    question: summarise(right[one] - right[other])
    for question, (one, other) in questions.items()
}
answers = {}
for question, gap in gaps.items():
    if question not in clear(gaps):
        answers[questions[question]] = "We cannot tell"
    else:
        answers[questions[question]] = "Yes" if gap.value > 0 else "No, it is worse"
page.say(
    "\n".join(
        f"- {question} **{answers[pair]}.** The difference in accuracy is {gaps[question].text(3)}."
        for question, pair in questions.items()
    )
)
page.say(
    "The answers in bold allow for there being five tests (Holm's method), and the intervals do not. The step detector learned from other models' "
    "solutions, so it may do worse on this model's own. [You can run the experiment](detector.md#does-trying-again-help) on another model."
)
if first.sum() < FEW:
    page.say(
        f"> Only {first.sum()} of the first samples are right. A model that seldom finds the answer gives a vote "
        "little to work with, so this is weak evidence about a stronger one."
    )
difference = (
    "no clear" if answers[from_lowest, majority] == "We cannot tell" else "a clear"
)
on_mending = (
    f"For the same tokens, {run.model_title} gets {right[from_lowest][0]:.0%} of {len(first)} {run.dataset_title} questions right by writing again from its "
    f"lowest-energy step, and {right[majority][0]:.0%} by starting afresh: {difference} difference."
)
page.say(on_mending)
page.summary(
    "\n".join(f"- {point}" for point in [on_energy, *on_naming[:1], on_mending])
)
page.summary(
    "AUROC is the chance that a score ranks the first wrong step above a right one. "
    "This F1 runs from 0 to 100, and asks both that the wrong step be named, and that a flawless solution be passed."
)
