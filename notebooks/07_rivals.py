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
# # What is the best way to tell that an answer is wrong?
#
# The paper compares SARE with length and confidence. This chapter goes beyond it: we add the other scores that one forward pass allows,
# build the best detector that we can from them, and ask what geometry contributes.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # number of reasoning states
folds = 5  # of the cross-validation
repeats = 3

# %% tags=["hide-input"]
from contextlib import suppress

import numpy as np
import pandas as pd

import sare_utils as sare
from sare_utils.analysis.bootstrap import mean_draws, summarise
from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.beyond import rivals
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.errors import CannotCompute
from sare_utils.store.comparing import by_model

choices = sare.Choices(globals())
page = sare.Page("07_rivals", choices)

# %% [markdown]
# ## The rivals
#
# Beside the paper's baselines, these need no labels:
#
# - **Question length**, which is known before the model writes a word.
# - **Least log-probability**: that of the single most surprising token.
# - **DeepConf** ([Fu et al.](references.md)): how sharply the 20 likeliest tokens fall away.
# - **CoE-R** and **CoE-C** ([Wang et al.](references.md)): how far the response's mean state moves and turns, layer by layer.
# - **Deep-Thinking Ratio** ([Chen et al.](references.md)): the share of tokens that the model settles on only in its last layers. Higher should mean right.
#
# SARE's detector learns from labelled traces, so its fair rival learns too. The **linear probe** is a logistic regression on the response's
# mean hidden state, two thirds of the way up the model.
#
# ## Our detector
#
# 1. Describe a trace by four groups of features: its lengths, its confidence step by step, and its last step's mean hidden state at two depths.
# 2. Fit a ridge regression to each group, with its penalty chosen on inner folds.
# 3. Fit a logistic regression to those four predictions, each taken from a fold that its regression had not seen. Its output is `p_wrong`.
#
# We chose the groups on two *design runs*: SmolLM2-1.7B on GSM8K and on CSQA. Only then did we run the detector on anything else.
# Its results on the design runs are therefore flattered, and we report the *untouched* runs apart.

# %%
runs, analysis = choices.runs, choices.analysis
learned = dict(zip(runs, rivals.learned_scores(runs, analysis), strict=True))
boards = page.counted(
    page.each(lambda run: rivals.leaderboard(run, learned[run], analysis))
)

design = [run for run in boards if rivals.is_design_run(run)]
untouched = [run for run in boards if run not in design]
print(f"{len(design)} design runs, and {len(untouched)} untouched runs")

# %% tags=["hide-input"]
if not all(run.has_pooled for run in boards):
    page.say(
        "A shared run holds no hidden states. For such a run, the probe's scores and ours are the out-of-fold "
        "ones recorded with it, and do not follow this page's parameters."
    )
groups = {
    f"{name} ({len(members)})": members
    for name, members in {"design runs": design, "untouched runs": untouched}.items()
    if members
}


def mean_auroc(members, method, of=boards):
    return mean_draws(of[run].draws(method) for run in members)


def gap(members, method, other, of=boards):
    return summarise(mean_auroc(members, method, of) - mean_auroc(members, other, of))


def means_of(methods):
    return {
        group: {method: summarise(mean_auroc(members, method)) for method in methods}
        for group, members in groups.items()
    }


def show_means(name, means, caption, **options):
    panels = {group: {group: rows} for group, rows in means.items()}
    figure = plots.panels(
        plots.intervals,
        panels,
        height=0.2 * max(map(len, means.values()), default=0),
        share="xy",
        rows=[method for rows in means.values() for method in rows],
        label="AUROC",
        null=0.5,
        **options,
    )
    page.figure(name, figure, caption)


# %% [markdown]
# ## The leaderboard
#
# Every score is judged on the same traces, and every learned one under cross-validation. The exception is the Deep-Thinking Ratio,
# which is too costly to take for every trace.
# A learned score can also pick up which kinds of question are easy, such as those answered by yes or no. That finds wrong answers, though it says little about reasoning.

# %% tags=["hide-input"]
others = [
    Method.FLAG_EVERYTHING,
    Method.QUESTION_LENGTH,
    Method.TOKEN_COUNT,
    *CONFIDENCES,
    Method.LEAST_LOG_PROBABILITY,
    Method.DEEPCONF,
    Method.COE_R,
    Method.COE_C,
    Method.SARE_AND_COUNT,
    Method.PROBE,
]
means = means_of([*others, Method.FIRST_DESIGN])
passes = {method: method.passes for method in [*others, Method.FIRST_DESIGN]}

deep = {}
for run, board in boards.items():
    with suppress(CannotCompute):
        deep[run] = rivals.with_deep_thinking(run, board, analysis)
if deep:
    ratios = pd.concat(run.extra("deep_thinking") for run in deep)
    passes[Method.DEEP_THINKING] = ratios["passes"].mean()
    for group, members in groups.items():
        if with_ratio := [run for run in members if run in deep]:
            draws = mean_auroc(with_ratio, Method.DEEP_THINKING, deep)
            means[group][Method.DEEP_THINKING] = summarise(draws)

caption = "Mean AUROC over the runs of each group, with 95% intervals. The dashed line is chance."
show_means("leaderboard", means, caption)
rows = {
    method: {group: means[group].get(method, "not taken") for group in groups}
    | {"it needs": method.needs, "passes": f"{cost:.2g}"}
    for method, cost in passes.items()
    if groups
}
page.table(
    "leaderboard",
    rows,
    "The same in numbers, with the cost in forward passes over the response, counted from the matrix products. "
    "A model that writes the trace itself has made the first pass already.",
)
if deep:
    wrong = span((board.wrong.sum() for board in deep.values()), ".0f")
    right = span(((~board.wrong).sum() for board in deep.values()), ".0f")
    page.say(
        f"The Deep-Thinking Ratio is taken on {wrong} wrong and {right} right answers of a run, in {len(deep)} of the {len(boards)} runs. "
        "A token is *deep* if no layer in the first 85% of the depth comes within 0.5 bits (Jensen-Shannon) of the last layer's prediction, "
        f"which holds for {ratios['ratio'].mean():.0%} of tokens. On the same traces, the ratio's AUROC minus entropy's is "
        f"{gap(deep, Method.DEEP_THINKING, Method.ENTROPY, deep)}."
    )
else:
    page.say(
        "The Deep-Thinking Ratio is left out here. It needs the model again, which the setting `study` asks for."
    )

# %% [markdown]
# We set ourselves two aims for the untouched runs: to be 0.10 above SARE's detector, and 0.03 above the best single rival.

# %% tags=["hide-input"]
for group, members in groups.items():
    best = max(others, key=lambda method: means[group][method].value)
    aims = [
        ("SARE's detector", Method.SARE_AND_COUNT, 0.10),
        (f"the best rival, *{best.label}*,", best, 0.03),
    ]
    lines = [f"On the **{group}**, our detector's AUROC:", ""]
    for described, rival, aim in aims:
        lead = gap(members, Method.FIRST_DESIGN, rival)
        line = f"- minus that of {described} is {lead.text(3)}."
        if members is untouched:
            line += f" That {'meets' if lead.value >= aim else 'misses'} the aim of {aim:.2f}."
        lines.append(line)
    page.say("\n".join(lines))

four = [Method.ENTROPY, Method.SARE_AND_COUNT, Method.PROBE, Method.FIRST_DESIGN]
page.table(
    "by_run",
    page.each(
        lambda board: {method: board.estimate(method) for method in four}, boards
    ),
    "Four of the scores, run by run: AUROC with 95% intervals.",
)

# %% [markdown]
# ## Can `p_wrong` be taken at its word?
#
# Of the traces given a 70% chance of being wrong, 70% should be. We sort the traces into ten bins by their chance, and compare.


# %%
def reliability(wrong, chances):
    bins = np.array_split(np.argsort(chances, kind="stable"), 10)
    rows = [(chances[held].mean(), wrong[held].mean(), len(held)) for held in bins]
    return np.array(rows).T  # predicted, observed, traces


def diagram(board, ax):
    predicted, observed, _ = reliability(
        board.wrong, board.scores[Method.FIRST_DESIGN][0]
    )
    ax.plot([0, 1], [0, 1], color=plots.GREY, linestyle="--", linewidth=1)
    ax.plot(predicted, observed, "o-", color=Method.FIRST_DESIGN.colour, markersize=4)
    ax.set(xlabel="predicted chance of wrong", ylabel="share that is wrong")


caption = "Out-of-fold chances against what happened. On the diagonal, they are exact."
page.figure("reliability", plots.panels(diagram, boards, share="xy"), caption)

# %% [markdown]
# The *expected calibration error* (ECE) is the mean gap in that figure. Even exact chances would show some, in bins this small, so we
# simulate that too. The *Brier score* is the mean squared error of the chance.


# %%
def calibration_error(wrong, chances):
    predicted, observed, traces = reliability(wrong, chances)
    return np.average(np.abs(observed - predicted), weights=traces)


def calibration(board):
    wrong, rounds = board.wrong, board.scores[Method.FIRST_DESIGN]
    simulated = np.random.default_rng(0).random((100, len(wrong))) < rounds[0]
    return {
        "Brier": np.mean((rounds - wrong) ** 2),
        "Brier, always the error rate": wrong.var(),
        "ECE": np.mean([calibration_error(wrong, chances) for chances in rounds]),
        "ECE from noise alone": np.mean(
            [calibration_error(w, rounds[0]) for w in simulated]
        ),
    }


errors = page.each(calibration, boards)
page.table("calibration", errors, "How far the chances are from the truth.", digits=3)

# %% tags=["hide-input"]
if errors:
    missed = [run.label for run, row in errors.items() if row["ECE"] >= 0.05]
    reading = f"it is missed in {in_words(missed)}" if missed else "every run meets it"
    ece = span((row["ECE"] for row in errors.values()), ".3f")
    page.say(f"ECE is {ece}. Our aim was under 0.05, and {reading}.")

# %% [markdown]
# ## What does a reviewer gain?
#
# Suppose there is time to check only some of the answers, and we check those with the highest `p_wrong`.


# %%
def precisions(board):
    worst_first = np.argsort(-board.scores[Method.FIRST_DESIGN], axis=1, kind="stable")
    row = {"at random": board.wrong.mean()}
    for budget in (0.05, 0.1, 0.2, 0.5):
        checked = worst_first[:, : max(1, round(budget * len(board.wrong)))]
        row[f"worst {budget:.0%}"] = board.wrong[checked].mean()
    return row


caption = "The share of the checked answers that are wrong."
page.table("review", page.each(precisions, boards), caption)

# %% [markdown]
# ## Does it carry over to another dataset?
#
# Here the detector is fitted on one dataset, and tested on the same model's traces from another.

# %% tags=["hide-input"]
changes, transfer_errors = [], []
for name, own in by_model(boards).items():
    if len(own) < 2:
        continue
    titles = [run.dataset_title for run in own]
    table = pd.DataFrame(np.nan, index=titles, columns=titles)
    for target, board in own.items():
        at_home = board.estimate(Method.FIRST_DESIGN).value
        table.loc[target.dataset_title, target.dataset_title] = at_home
        for source in own:
            if (key := rivals.trained_on(source, Method.FIRST_DESIGN)) in board.scores:
                moved = board.estimate(key).value
                table.loc[source.dataset_title, target.dataset_title] = moved
                changes.append(moved - at_home)
                transfer_errors.append(
                    calibration_error(board.wrong, board.scores[key])
                )
    caption = f"AUROC for {name}, fitted on the row and tested on the column. The diagonal is out of fold."
    page.table(f"transfer-{name}", table, caption)
if changes:
    page.say(
        f"Moved to another dataset, the detector's AUROC changes by {np.mean(changes):+.2f} on average, "
        f"and its ECE averages {np.mean(transfer_errors):.2f}."
    )
else:
    page.say(
        "> **Cannot be computed:** it needs one model on two datasets, with enough answers of both kinds."
    )

# %% [markdown]
# To fit one on your own traces and use it on new ones, see [Find wrong answers](detector.md). [The next chapter](08_steps.ipynb) asks which step went wrong.
