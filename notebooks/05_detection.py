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
# None: as the first chapter, or `sare run`, was last given. The first chapter explains each.
model = None
datasets = None
n = None
seed = None
temperature = None
top_p = None
max_new_tokens = None
retries = None
prompt = None
chat_template_args = None
allow_truncation = None
steps = None
dtype = None
device = None
batch_size = None
out = None
stored = None
K = 7  # number of states
layers = None  # "FIRST:LAST", to sum energy over part of the depth
folds = 5
repeats = 3

# %% tags=["hide-input"]
import pandas as pd

import sare_utils as sare
from sare_utils import paper, plots
from sare_utils.chapter import Chapter
from sare_utils.metrics import FEW, has_few, holm

page = Chapter("05_detection", globals())

# %% [markdown]
# ## Twelve features
#
# A trace becomes seven numbers about its energies and five about its states. Here they are for an invented trace of four steps.

# %%
invented = pd.DataFrame(
    {"id": "value", "step": [1, 2, 3, 4], "energy": [1, 3, 2, 2], "state": [1, 2, 2, 3]}
)
features = sare.trace_features(invented)
assert (
    features.loc["value", "peaks"] == 1
    and features.loc["value", "volatility"] == (2 + 1 + 0) / 3
)
page.table("features", features.T)

# %% [markdown]
# A logistic regression turns these, with the token count, into a chance of being wrong. It competes with five baselines: the token count alone,
# and four measures of the model's confidence. Each is oriented so that higher means wrong.
#
# ## Tables 1 to 3, as published
#
# The paper trains on 70% of the traces, picks a threshold on 10%, and reports F1 on the last 20%. We do the same, with its grader.
# We add one column: a dummy that flags every answer as wrong.

# %%
published = page.each(lambda run: sare.as_published(run.traces, run.steps, K))
page.table(
    "tables_1_to_3",
    page.each(lambda table: table.loc["F1"].drop("SARE"), published),
    digits=3,
)

# %% [markdown]
# The dummy misses nothing, and its precision is the error rate $e$. So its F1 is
#
# $$
# F_1 = \frac{2e}{1 + e},
# $$
#
# which is high wherever a model is mostly wrong. The paper prints $e$ in its Table 4, so we can add the dummy to its own tables.

# %%
e = paper.error_rates()
printed = paper.scores(1, 2, 3).assign(**{"Flag everything": 2 * e / (1 + e)})
page.figure(
    "f1",
    plots.against_error_rate(
        e, printed[["SARE + count"]], "F1", "The paper's Tables 1 to 3"
    ),
)

# %% tags=["hide-input"]
lead = printed["SARE + count"] - printed["Flag everything"]
page.say(
    f"In {(lead.abs() <= 0.02).sum()} of the paper's {len(lead)} cells, SARE's F1 is within 0.02 of the dummy's. "
    f"Its largest lead is {lead.max():.3f}, for {' on '.join(lead.idxmax())}. "
    "This does not show that SARE has no signal, only that F1 is a poor place to look for one."
)
page.table("tables_1_to_3_printed", printed, digits=3)

# %% [markdown]
# ## A stricter test
#
# A fifth of a small sample is very little to test on. So we cross-validate, several times over, and fit the states on the training traces alone.
# We use the better grader, leave out traces with no final answer, and score the whole ranking, so no threshold is needed.
#
# Two grey rows show what no signal looks like: the dummy, and SARE's detector when each label is given another trace's features.

# %%
rankings = page.each(
    lambda run: sare.detect(sare.Cases(run.traces, run.steps), page.analysis)
)
for label, ranking in rankings.items():
    page.figure("detectors", plots.detectors(ranking, label))


# %% tags=["hide-input"]
def auroc_row(ranking):
    shown = ["SARE + count", "SARE", "Token count", "Entropy", "All baselines"]
    counts = {"right": (~ranking.wrong).sum(), "wrong": ranking.wrong.sum()}
    few = {"few cases": "yes" if has_few(ranking.wrong) else "no"}
    return counts | few | {name: ranking.estimate(name).value for name in shown}


rows = page.each(auroc_row, rankings)
left_out = [
    label
    for label in page.runs
    if label not in rankings or has_few(rankings[label].wrong)
]
counted = pd.DataFrame([row for label, row in rows.items() if label not in left_out])
if len(counted) > 1:
    rows["mean"] = dict.fromkeys(counted, "") | dict(counted.iloc[:, 3:].mean())
page.say("The main AUROCs, in numbers:")
page.table("auroc", rows)
if left_out:
    page.say(
        f"With under {FEW} right or {FEW} wrong answers, and so left out of any mean: {'; '.join(left_out)}."
    )
for name, table in page.each(
    lambda ranking: ranking.table().set_index(["method", "metric"]), rankings
).items():
    page.save(f"detectors-{name}", table)

# %% [markdown]
# ## Three questions
#
# Overlapping intervals can hide a steady difference, so we compare scores on the same resamples. Each cell is a difference in AUROC,
# with its 95% interval.

# %%
questions = {
    "Is SARE better than chance?": ("SARE", "Flag everything"),
    "Does it add to the token count?": ("SARE + count", "Token count"),
    "Does it add to all the baselines?": ("All baselines + SARE", "All baselines"),
}
gains = page.each(
    lambda ranking: {q: ranking.difference(*pair) for q, pair in questions.items()},
    rankings,
)
page.table("gains", gains)

# %% tags=["hide-input"]
p_values = holm([gain.p for row in gains.values() for gain in row.values()]).reshape(
    -1, len(questions)
)
for (label, row), corrected in zip(gains.items(), p_values, strict=True):
    if has_few(rankings[label].wrong):
        page.say(f"**{label}** has too few cases to answer these.")
        continue
    answers = [
        f"- {question} **{'No clear difference' if p >= 0.05 else 'Yes' if gain.value > 0 else 'No, it is worse'}** "
        f"(p = {p:.3f})."
        for (question, gain), p in zip(row.items(), corrected, strict=True)
    ]
    page.say(
        "\n".join(
            [
                f"For **{label}**, with Holm's correction over the whole table:",
                "",
                *answers,
            ]
        )
    )

# %% [markdown]
# These answers hold for the models and data on this page. The intervals cover the choice of traces, and not the refitting of the detector,
# so they are somewhat narrow for a small run.
