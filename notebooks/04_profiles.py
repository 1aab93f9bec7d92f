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
# # Do states and outcomes differ in energy?
#
# The paper's first research question (its 5.2) has three findings: states differ in energy, wrong traces have less energy at
# certain points, and each model has its own range. We draw its Figures 1 to 3 for our runs, then put a number on each finding.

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

# %% tags=["hide-input"]
import numpy as np
import pandas as pd

import sare_utils as sare
from sare_utils import plots
from sare_utils.chapter import Chapter, measured_steps
from sare_utils.metrics import FEW, Ranking, has_few, holm

page = Chapter("04_profiles", globals())

# %% [markdown]
# ## The figures
#
# On the left is the energy of each state. On the right, the same steps are split by whether their trace ended on the right answer.
# Traces with no final answer are left out.


# %%
def with_states(run):
    return sare.find_states(measured_steps(run).query("parsed"), K)


clustered = page.each(with_states)
for label, table in clustered.items():
    page.figure("energy_by_state", plots.energy_by_state(table, label))

# %% [markdown]
# ## Finding 1: do the states differ?
#
# We ask what share of the variance in energy lies between the states. Energy also depends on a step's length, so we ask again
# after taking out a straight line in log length.


# %%
def share_between(values, groups):
    return values.groupby(groups).transform("mean").var() / values.var()


def variance_shares(table):
    energy, length = table["energy"], np.log(table["n_tokens"])
    slope = energy.cov(length) / length.var() if length.nunique() > 1 else 0
    return {
        "between states": share_between(energy, table["state"]),
        "between states, length taken out": share_between(
            energy - slope * length, table["state"]
        ),
        "expected by chance": (K - 1) / (len(table) - 1),
    }


page.table("variance_shares", page.each(variance_shares, clustered))

# %% tags=["hide-input"]
for label, table in clustered.items():
    medians = table.groupby("state")["energy"].median()
    page.say(
        f"In **{label}**, median energy is lowest in state {medians.idxmin()} ({medians.min():.2f}) "
        f"and highest in state {medians.idxmax()} ({medians.max():.2f})."
    )

# %% [markdown]
# ## Finding 2: do wrong traces end on less energy?
#
# Draw one wrong trace and one right trace. How often does the wrong one's last step have the lower energy? That chance is the AUROC,
# and the finding predicts more than 0.5.
#
# The paper's pattern leaves open whether the last step includes the final-answer line, so we measure both ways.


# %%
def low_energy(rows):
    """How well low energy picks out the wrong answers, given one row for each trace."""
    return Ranking(
        ~rows["correct"].to_numpy(bool), {"low": -rows["energy"].to_numpy()}
    ).estimate("low")


def last_step(table):
    last = table.groupby("id").tail(1)
    found = {"with the answer line": low_energy(last)}
    if layers is None:  # the other energy is stored only for the whole depth
        shorter = last.assign(energy=last["energy_without_answer"]).dropna(
            subset="energy"
        )
        found["without it"] = low_energy(shorter)
    return found | {"few cases": "yes" if has_few(~last["correct"]) else "no"}


endings = page.each(last_step, clustered)
page.table("last_step", endings)

# %% tags=["hide-input"]
page.say(
    f"In brackets are 95% bootstrap intervals. *Few cases* means under {FEW} right or {FEW} wrong answers."
)
estimates = {label: row["with the answer line"] for label, row in endings.items()}
for (label, estimate), p in zip(
    estimates.items(), holm([e.p for e in estimates.values()]), strict=True
):
    if endings[label]["few cases"] == "yes":
        reading = "there are too few cases to judge the finding"
    elif p >= 0.05:
        reading = "we cannot tell the last steps of wrong and right traces apart"
    elif estimate.value > 0.5:
        reading = "wrong traces end on lower energy, as the paper finds"
    else:
        reading = "wrong traces end on *higher* energy, against the paper's finding"
    page.say(f"In **{label}**, {reading} (p = {p:.3f}, Holm-corrected over runs).")

# %% [markdown]
# The paper also sees the gap in some states before the end. We repeat the test in every state that holds enough right and wrong traces,
# on each trace's mean energy there. That is many tests, so Holm's correction covers them all.

# %%
tests = {}
for label, table in clustered.items():
    for state, own in table.groupby("state"):
        rows = own.groupby("id").agg(
            energy=("energy", "mean"), correct=("correct", "first")
        )
        if not has_few(~rows["correct"]):
            tests[label, f"state {state}"] = low_energy(rows)

by_state = pd.DataFrame(
    {"AUROC of low energy": [str(test) for test in tests.values()]}, index=list(tests)
)
by_state["p, corrected"] = holm([test.p for test in tests.values()])

# %% tags=["hide-input"]
if tests:
    page.table(
        "by_state", by_state.set_axis(pd.MultiIndex.from_tuples(tests)), digits=3
    )
    clear = [
        test
        for test, p in zip(tests.values(), by_state["p, corrected"], strict=True)
        if p < 0.05
    ]
    lower = sum(test.value > 0.5 for test in clear)
    page.say(
        f"States tested: {len(tests)}. Wrong traces have clearly lower energy in {lower}, "
        f"and clearly higher in {len(clear) - lower}."
    )
else:
    page.say(
        f"> **Cannot be computed:** no state holds {FEW} right and {FEW} wrong traces."
    )

# %% [markdown]
# ## Finding 3: does each model have its own range?
#
# The paper reports energies of 2 to 7 for LLaMA-3.2-3B, 6 to 18 for Phi-4-mini, and 10 to 27.5 for Gemma-3-4B. Here are ours.
# Energy is a sum over layers, so the last column allows for depth.


# %%
def energy_range(table):
    energy, terms = table["energy"], len(table["depth_profile"].iloc[0])
    return {
        "least": energy.min(),
        "most": energy.max(),
        "terms": terms,
        "mean term": energy.mean() / terms,
    }


page.table("energy_range", page.each(energy_range, clustered), digits=3)
