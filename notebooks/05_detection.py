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
# # Does energy predict a wrong answer?
#
# The paper's second research question (its 5.3) is practical: without knowing the answer, can we tell that a trace got it wrong?
# We run its protocol, look at what its tables can show, and then ask again with a stricter test.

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
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.detection import CONFIDENCES, DUMMY, fit_logistic
from sare_utils.analysis.features import ENERGY_FEATURES, STATE_FEATURES
from sare_utils.analysis.paper_protocol import Protocol
from sare_utils.analysis.ranking import METRICS, holm, mean_draws, summarise
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words, span

page = Chapter("05_detection", globals())
page.say_sources()

# %% [markdown]
# ## Twelve features
#
# A trace becomes seven numbers about its energies and five about its states. Here they are for an invented trace of four steps.
# The manual [defines each](choices.md#states-and-features).

# %%
invented = pd.DataFrame({"energy": [1, 3, 2, 2], "state": [1, 2, 2, 3]})
features = sare.trace_features(invented.assign(id=0, step=[1, 2, 3, 4])).loc[0]

assert features["peaks"] == 1
assert features["volatility"] == (2 + 1 + 0) / 3
print(features.round(2).to_string())

# %% [markdown]
# A logistic regression turns these, with the token count, into a chance of being wrong. It competes with five baselines: the token count alone,
# and four measures of the model's confidence. Each is turned so that higher means wrong.
#
# ## Tables 1 to 3, as published
#
# The paper trains on 70% of the traces, picks a threshold on 10%, and reports F1 on the last 20%. We do the same, with its grader.
# We add one column: a dummy that flags every answer as wrong.

# %%
protocols = page.each(lambda run: Protocol(run.traces, run.steps, K))
f1 = page.each(lambda each: each.split().table().loc["F1"].drop("SARE"), protocols)

# %% tags=["hide-input"]
page.table(
    "tables_1_to_3", f1, "Tables 1 to 3, re-run: F1 for finding wrong answers.", 3
)
if f1:
    leads = [row["SARE + count"] - row[DUMMY] for row in f1.values()]
    page.say(f"SARE's lead over the dummy is {span(leads, '+.3f')}.")

# %% [markdown]
# The dummy misses nothing, and its precision is the error rate $e$. So its F1 is
#
# $$
# F_1 = \frac{2e}{1 + e},
# $$
#
# which is high wherever a model is mostly wrong. The paper prints $e$ in its Table 4, so we can add the dummy to its own tables.

# %% tags=["hide-input"]
page.printed("F1", 1, 2, 3)
page.figure(
    "f1_printed",
    plots.against_error_rate,
    paper_tables.scores(1, 2, 3)[["SARE + count"]],
    "From the paper's Tables 1 to 4. Each dot is one model on one dataset.",
    error_rates=paper_tables.error_rates(),
    metric="F1",
)
page.say(
    f"{paper_tables.observations()['dummy']} This does not show that SARE has no signal, "
    "only that F1 is a poor place to look for one."
)

# %% [markdown]
# ### The zeros on StrategyQA
#
# The paper prints an F1 of zero for all four confidence scores on StrategyQA, and puts it down to a threshold that flags nothing.
# A search for the best F1 can always do better than that, by flagging everything.

# %% tags=["hide-input"]
strategy = [
    row for label, row in f1.items() if page.runs[label].dataset_title == "StrategyQA"
]
if strategy:
    ours = span((row[name] for row in strategy for name in CONFIDENCES), ".3f")
    dummy = span((row[DUMMY] for row in strategy), ".3f")
    page.say(f"In our run on StrategyQA the four score {ours}, and the dummy {dummy}.")
else:
    page.say("This page has no result on StrategyQA to set beside them.")

# %% [markdown]
# ### How much is the luck of the split?
#
# A fifth of a run is little to test on. We repeat the paper's protocol with other random splits, and score each by AUROC: the chance
# that a wrong answer is ranked above a right one.


# %%
def aurocs(protocol):
    splits = map(protocol.split, [42, *range(29)])
    return [
        roc_auc_score(s.wrong[s.test], s.scores["SARE + count"][s.test]) for s in splits
    ]


spread = page.each(aurocs, protocols)

# %% tags=["hide-input"]
page.figure(
    "split_spread",
    plots.split_spread,
    spread,
    "The same traces and method, split 30 ways.",
)
if spread:
    page.say(
        f"The luckiest and the unluckiest split differ by {span(map(np.ptp, spread.values()))} in AUROC."
    )

# %% [markdown]
# ## A stricter test
#
# So we cross-validate, several times over, and fit the states on the training traces alone. We use the better grader, leave out traces
# with no final answer, and score the whole ranking, so that no threshold is needed.

# %%
cases = page.each(lambda run: sare.Cases(run.traces, run.steps))
rankings = page.each(lambda each: sare.detect(each, page.analysis), cases)

# %% [markdown]
# Two grey rows show what no signal looks like: the dummy, and SARE's detector when each label is given another trace's features.


# %% tags=["hide-input"]
def show(metric, null, caption):
    estimates = {
        label: {name: ranking.estimate(name, metric) for name in ranking.scores}
        for label, ranking in rankings.items()
    }
    page.figure(
        metric.lower(), plots.intervals, estimates, caption, label=metric, null=null
    )
    page.save(metric.lower(), estimates, caption)


show(
    "AUROC",
    0.5,
    "AUROC under cross-validation, with 95% intervals. The dashed line is chance.",
)
counted = page.counted(rankings)
means = {
    name: {
        m: summarise(mean_draws(r.draws(name, m) for r in counted.values()))
        for m in METRICS
    }
    for name in next((ranking.scores for ranking in counted.values()), [])
}
page.table("means", means, "Means over the runs, with 95% intervals.")

# %% [markdown]
# AUPRC is the mean precision as more and more of the wrong answers are caught. Its chance level is the error rate, which differs from run to run.

# %% tags=["hide-input"]
chance = {label: ranking.wrong.mean() for label, ranking in rankings.items()}
show(
    "AUPRC",
    chance,
    "AUPRC under cross-validation, with 95% intervals. The dashed line is chance.",
)
page.figure(
    "precision_recall",
    plots.precision_recall,
    rankings,
    "The curves behind three of those rows. The dashed line is chance.",
    names=["SARE + count", "Entropy", "Token count"],
)

# %% [markdown]
# ## What does the detector lean on?
#
# We fit it once on all of a run's traces, with every feature scaled to one standard deviation. Features that move together share
# their weight, so read a pattern across runs, and not one cell.


# %%
def weights(each):
    count = each.baselines()["Token count"]
    X = np.column_stack([each.energy_features(), each.state_features(K), count])
    names = [*ENERGY_FEATURES, *STATE_FEATURES, "token count"]
    return pd.Series(fit_logistic(X, each.wrong)[-1].coef_[0], names)


# %% tags=["hide-input"]
page.figure(
    "coefficients",
    plots.coefficients,
    page.each(weights, {label: cases[label] for label in rankings}),
    "The detector's coefficients. Orange points to a wrong answer, and blue to a right one.",
)

# %% [markdown]
# ## Does SARE add to length and confidence?
#
# Overlapping intervals can hide a steady difference, so we compare scores on the same resamples.
# The token count alone is not fitted, so it is easy to beat wherever long answers tend to be right. The last comparison is the fair one.

# %%
comparisons = {
    "over chance": ("SARE", DUMMY),
    "over the token count": ("SARE + count", "Token count"),
    "over all baselines": ("All baselines + SARE", "All baselines"),
}


def gains_in(ranking):
    return {name: ranking.difference(*pair) for name, pair in comparisons.items()}


gains = page.each(gains_in, rankings)

# %% tags=["hide-input"]
if len(counted) > 1:
    gains["mean"] = {
        name: summarise(mean_draws(r.draws(a) - r.draws(b) for r in counted.values()))
        for name, (a, b) in comparisons.items()
    }
page.table("gains", gains, "What SARE adds to AUROC, with 95% intervals.")

tests = [(label, name) for label in counted for name in comparisons]
p_values = holm([gains[label][name].p for label, name in tests])
clear = [test for test, p in zip(tests, p_values, strict=True) if p < 0.05]
lines = ["After Holm's correction over the whole table:", ""]
for name in comparisons:
    helps, hurts = (
        [
            label
            for label, test in clear
            if test == name and sign * gains[label][name].value > 0
        ]
        for sign in (1, -1)
    )
    lines.append(
        f"- **{name.capitalize()}**, SARE clearly gains in {in_words(helps)}"
        + (f", and clearly loses in {in_words(hurts)}." if hurts else ".")
    )
if counted:
    page.say("\n".join(lines))

# %% [markdown]
# These answers hold for the models and data on this page. The intervals cover the choice of traces, and not the refitting of the detector,
# so they are somewhat narrow for a small run.
