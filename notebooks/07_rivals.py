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
from contextlib import suppress

import numpy as np
import pandas as pd

from sare_utils.analysis import calibration
from sare_utils.analysis.detection import BASELINES, DUMMY
from sare_utils.analysis.ranking import mean_draws, summarise
from sare_utils.beyond import rivals
from sare_utils.beyond.feature_groups import GEOMETRY
from sare_utils.beyond.rivals import (
    ALONE,
    DEEP,
    OURS,
    PROBE,
    PUBLISHED,
    STACKS,
    TRAINED_ON,
)
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words, span
from sare_utils.errors import CannotCompute

page = Chapter("07_rivals", globals(), compares=True)
page.say_sources()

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
# 3. Fit a logistic regression to those four opinions, each taken from a fold that its regression had not seen. Its output is `p_wrong`.
#
# We chose the groups on two *design runs*: SmolLM2-1.7B on GSM8K and on CSQA. Only then did we run the detector on anything else.
# Its results on the design runs are therefore flattered, and we report the *untouched* runs apart.

# %%
runs = list(page.runs.values())
learned = dict(zip(page.runs, rivals.learned_scores(runs, page.analysis), strict=True))

boards = page.each(
    lambda label: rivals.leaderboard(page.runs[label], learned[label], page.analysis),
    {label: label for label in page.runs},
)

# %% tags=["hide-input"]
if any(not (run.path / "pooled.parquet").exists() for run in runs) and boards:
    page.say(
        "A shared run holds no hidden states. For such a run, the probe's scores and ours are the out-of-fold "
        "ones recorded with it, and do not follow this page's parameters."
    )
counted = page.counted(boards)
groups = {
    name: [
        board
        for label, board in counted.items()
        if rivals.is_design_run(page.runs[label]) == wanted
    ]
    for name, wanted in {"design runs": True, "untouched runs": False}.items()
}
groups = {
    f"{name} ({len(members)})": members for name, members in groups.items() if members
}


def mean_auroc(members, name):
    return mean_draws(board.draws(name) for board in members)


def means_of(names):
    return {
        group: {name: summarise(mean_auroc(members, name)) for name in names}
        for group, members in groups.items()
    }


def by_method(means):
    names = next(iter(means.values()), [])
    return {name: {group: means[group][name] for group in means} for name in names}


# %% [markdown]
# ## The leaderboard
#
# Every score is judged on the same traces, and every learned one under cross-validation. The exception is the Deep-Thinking Ratio, marked †,
# which is too costly to take for every trace.
# A learned score can also pick up which kinds of question are easy, such as those answered by yes or no. That finds wrong answers, though it says little about reasoning.

# %% tags=["hide-input"]
needs = {DUMMY: "nothing", "Question length": "the question", "Token count": "the text"}
needs |= {
    name: "logits"
    for name in [*BASELINES, "Least log-probability", "DeepConf"]
    if name not in needs
}
needs |= dict.fromkeys(["CoE-R", "CoE-C"], "every layer")
needs |= {PUBLISHED: "every layer, labels", PROBE: "one layer, labels"}
needs |= {OURS: "logits, two layers, labels"}

passes = {name: float(name not in list(needs)[:3]) for name in needs}
means = means_of(needs)

deep = {}
for label, board in counted.items():
    with suppress(CannotCompute):
        deep[board] = rivals.with_deep_thinking(page.runs[label], board)
if has_deep := bool(deep) and len(deep) == len(counted):
    ratios = pd.concat(page.runs[label].extra("deep_thinking") for label in counted)
    needs[f"{DEEP} †"], passes[f"{DEEP} †"] = (
        "logits of most layers",
        ratios["passes"].mean(),
    )
    for group, members in groups.items():
        means[group][f"{DEEP} †"] = summarise(mean_auroc(map(deep.get, members), DEEP))
page.figure(
    "leaderboard",
    plots.intervals,
    means,
    "Mean AUROC over the runs of each group, with 95% intervals. The dashed line is chance.",
    label="AUROC",
    null=0.5,
)
rows = {
    name: row | {"it needs": needs[name], "passes": f"{passes[name]:.2g}"}
    for name, row in by_method(means).items()
}
page.table(
    "leaderboard",
    rows,
    "The same in numbers, with the cost in forward passes over the response, counted from the matrix products. "
    "A model that writes the trace itself has made the first pass already.",
)
if has_deep:
    gap = summarise(
        mean_auroc(deep.values(), DEEP) - mean_auroc(deep.values(), "Entropy")
    )
    page.say(
        f"† On the first {span((b.wrong.sum() for b in deep.values()), '.0f')} wrong and "
        f"{span(((~b.wrong).sum() for b in deep.values()), '.0f')} right answers of each run. "
        "A token is *deep* if no layer in the first 85% of the depth comes within 0.5 bits (Jensen-Shannon) of the last layer's prediction, "
        f"which holds for {ratios['ratio'].mean():.0%} of tokens. On the same traces, its AUROC minus entropy's is {gap}."
    )
else:
    page.say(
        "† Left out here. It needs the model again, which the setting `study` asks for."
    )

# %% [markdown]
# We set ourselves two aims for the untouched runs: to be 0.10 above SARE's detector, and 0.03 above the best single rival.

# %% tags=["hide-input"]
for group, members in groups.items():
    best = max(
        needs.keys() - {OURS, f"{DEEP} †"}, key=lambda name: means[group][name].value
    )
    lines = [f"On the **{group}**, our lead in AUROC:", ""]
    for rival, aim in ((PUBLISHED, 0.10), (best, 0.03)):
        lead = summarise(mean_auroc(members, OURS) - mean_auroc(members, rival))
        reading = (
            f" That {'meets' if lead.value >= aim else 'misses'} the aim of {aim:.2f}."
        )
        lines.append(
            f"- Over *{rival}*{', the best rival,' * (aim < 0.1)} it is {lead.text(3)}."
            + reading * group.startswith("untouched")
        )
    page.say("\n".join(lines))

page.table(
    "by_run",
    {
        label: {
            name: board.estimate(name) for name in ("Entropy", PUBLISHED, PROBE, OURS)
        }
        for label, board in counted.items()
    },
    "Four of the scores, run by run: AUROC with 95% intervals.",
)

# %% [markdown]
# ## What was tried, and what does geometry add?
#
# We tried each group of features alone, and then several stacks on top of length and confidence. *Geometry* is SARE's twelve features,
# the energies beside the steps' lengths, and the depth profiles of the first, the mean and the last step.

# %% tags=["hide-input"]
tried = [
    name
    for name in next((b.scores for b in counted.values()), [])
    if name.startswith(ALONE)
]
page.figure(
    "tried",
    plots.intervals,
    means_of([*tried, *STACKS]),
    "Mean AUROC of each group of features, and of each stack, with 95% intervals.",
    label="AUROC",
    null=0.5,
)
page.save(
    "tried", by_method(means_of([*tried, *STACKS])), "Mean AUROC of all that was tried."
)

for group, members in groups.items():
    best = max(GEOMETRY, key=lambda name: mean_auroc(members, ALONE + name)[0])
    plain, full = (
        summarise(mean_auroc(members, more) - mean_auroc(members, less)).text(3)
        for more, less in [
            ("with geometry", "length and confidence"),
            ("with everything", "with all states"),
        ]
    )
    page.say(
        f"On the **{group}**, the best geometric group alone is *{best}*, at {summarise(mean_auroc(members, ALONE + best))}. "
        f"Added to length and confidence, geometry changes AUROC by {plain}. Added to those and the hidden states, by {full}."
    )

# %% [markdown]
# ## Can `p_wrong` be taken at its word?
#
# Of the traces given a 70% chance of being wrong, 70% should be. We sort the traces into ten bins by their chance, and compare.


# %%
def bins(board):
    return calibration.reliability(board.wrong, board.scores[OURS][0])


# %% tags=["hide-input"]
page.figure(
    "reliability",
    plots.reliability,
    page.each(bins, counted),
    "Out-of-fold chances against what happened. On the diagonal, they are exact.",
)


def calibrated(board):
    wrong, repeats = board.wrong, board.scores[OURS]
    return {
        "Brier": np.mean((repeats - wrong) ** 2),
        "Brier, always the error rate": wrong.var(),
        "ECE": np.mean([calibration.calibration_error(wrong, p) for p in repeats]),
        "ECE from noise alone": calibration.error_from_noise(repeats[0]),
    }


errors = page.each(calibrated, counted)
page.table(
    "calibration",
    errors,
    "The Brier score is the mean squared error of the chance. The expected calibration error (ECE) is the "
    "mean gap in the figure. Even exact chances would show some, in bins this small.",
    digits=3,
)
if errors:
    missed = [label for label, row in errors.items() if row["ECE"] >= 0.05]
    page.say(
        f"ECE is {span((row['ECE'] for row in errors.values()), '.3f')}. Our aim was under 0.05, "
        + (
            f"and it is missed in {in_words(missed)}."
            if missed
            else "and every run meets it."
        )
    )

# %% [markdown]
# ## What does a reviewer gain?
#
# Suppose there is time to check only some of the answers, and we check those with the highest `p_wrong`.


# %% tags=["hide-input"]
def precisions(board):
    return {"at random": board.wrong.mean()} | {
        f"worst {budget:.0%}": np.mean(
            [
                calibration.precision_at(board.wrong, p, budget)
                for p in board.scores[OURS]
            ]
        )
        for budget in (0.05, 0.1, 0.2, 0.5)
    }


page.table(
    "review",
    page.each(precisions, counted),
    "The share of the checked answers that are wrong.",
)

# %% [markdown]
# ## Does it carry over to another dataset?
#
# Here the detector is fitted on one dataset, and tested on the same model's traces from another.

# %% tags=["hide-input"]
gaps = {"AUROC": [], "ECE": []}
for model in page.models:
    own = {
        page.runs[k].dataset_title: b
        for k, b in counted.items()
        if page.runs[k].model_title == model
    }
    table = {}
    for source in own if len(own) > 1 else []:
        table[source] = {}
        for target, board in own.items():
            name = OURS if source == target else TRAINED_ON + source
            table[source][target] = (
                board.draws(name)[0] if name in board.scores else np.nan
            )
            if name != OURS and name in board.scores:
                gaps["AUROC"].append(board.draws(name)[0] - board.draws(OURS)[0])
                gaps["ECE"].append(
                    calibration.calibration_error(board.wrong, board.scores[name][0])
                )
    if table:
        caption = f"AUROC for {model}, fitted on the row and tested on the column. The diagonal is out of fold."
        page.table(f"transfer-{model}", table, caption)
if gaps["AUROC"]:
    page.say(
        f"Moved to another dataset, the detector's AUROC changes by {np.mean(gaps['AUROC']):+.2f} on average, "
        f"and its ECE averages {np.mean(gaps['ECE']):.2f}."
    )
else:
    page.say(
        "> **Cannot be computed:** it needs one model on two datasets, with enough answers of both kinds."
    )

# %% [markdown]
# To fit one on your own traces and use it on new ones, see [Find wrong answers](detector.md). [The next chapter](08_steps.ipynb) asks which step went wrong.
