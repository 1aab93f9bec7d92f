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
# # What are the states?
#
# The paper sorts steps into a few *states*, meant as kinds of reasoning such as setting up or checking, and follows each trace through them
# (its 3.2, 3.3 and A.1). This chapter builds the states, and asks what they track.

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

import sare_utils as sare
from sare_utils import plots
from sare_utils.chapter import Chapter, measured_steps, spearman
from sare_utils.states import transitions

page = Chapter("03_states", globals())
measured = page.each(measured_steps)

# %% [markdown]
# ## A step's spectrum
#
# Take two steps of two tokens each, in two dimensions. Form $H^\top H$ for each step, keep a running sum, and take its eigenvalues.

# %%
H_1 = np.array([[2.0, 0.0], [0.0, 1.0]])
H_2 = np.array([[1.0, 0.0], [0.0, 1.0]])
M = np.cumsum([H_1.T @ H_1, H_2.T @ H_2], axis=0)
spectra = np.linalg.eigvalsh(M)[:, ::-1]
assert spectra.tolist() == [[4, 1], [5, 2]]

# %% [markdown]
# That is the paper's recipe. $H_i$ holds the last layer's states of step $i$, projected at random to 128 dimensions, and the
# *spectrum* of step $t$ is the 64 largest eigenvalues of
#
# $$
# M_t = \sum_{i=1}^{t} H_i^\top H_i .
# $$
#
# Each new term can only raise the eigenvalues. So within a trace the spectrum grows, whatever the steps say.

# %%
for table in measured.values():
    totals = table["spectrum"].map(np.sum)
    assert (totals.groupby(table["id"]).diff().dropna() > 0).all()

# %% [markdown]
# ## Clustering
#
# K-Means groups the spectra of all steps into $K$ states. We number them by the position at which they most often occur.

# %%
clustered = page.each(lambda table: sare.find_states(table, K), measured)

# %% [markdown]
# Here is the most typical step of each state in the first run: the one whose spectrum is nearest the state's mean.

# %% tags=["hide-input"]
for table in list(clustered.values())[:1]:
    typical = {}
    for state, own in table.groupby("state"):
        spectra = np.array(own["spectrum"].tolist())
        nearest = np.linalg.norm(spectra - spectra.mean(axis=0), axis=1).argmin()
        typical[f"state {state}"] = {
            "steps": len(own),
            "typical step": own["text"].iloc[nearest][:200],
        }
    page.table("typical_steps", typical)

# %% [markdown]
# ## What do the states track?
#
# Since the spectrum grows with every token, the states might only count tokens. If so, the boxes on the right will barely overlap.

# %%
for label, table in clustered.items():
    page.figure("states_by_progress", plots.states_by_progress(table, label))

# %% tags=["hide-input"]
for label, table in clustered.items():
    rho = spearman(table["state"], table["tokens_so_far"])
    if np.isfinite(rho):
        reading = (
            "The states mostly say how far the trace has come."
            if rho > 0.9
            else "Progress through the trace does not by itself account for the order of the states."
        )
        page.say(
            f"In **{label}**, the Spearman correlation of state with tokens so far is {rho:.2f}. {reading}"
        )

# %% [markdown]
# ## Moving between states
#
# The paper treats the states as a Markov chain, with transition probabilities (Eq. 1)
#
# $$
# P_{ij} = P(s_{t+1} = C_j \mid s_t = C_i),
# $$
#
# and calls the change in energy over a move its *velocity*. We estimate both by counting. A grey cell is a move that no trace made.

# %%
for label, table in clustered.items():
    P, velocities = sare.transition_matrix(table), sare.energy_velocities(table)
    assert np.allclose(P.dropna().sum(axis=1), 1)
    page.figure("moves", plots.moves(P, velocities, label))

# %% [markdown]
# A model that returned to an earlier kind of reasoning, say to check its work, would put weight below the diagonal.


# %%
def directions(table):
    moves = transitions(table)
    change = moves["to"] - moves["from"]
    return {
        "forward": (change > 0).sum(),
        "staying": (change == 0).sum(),
        "backward": (change < 0).sum(),
    }


page.table("directions", page.each(directions, clustered))

# %% [markdown]
# Last, one whole trace with its states: the first of the first run.

# %%
for label, table in list(clustered.items())[:1]:
    page.trace(
        page.runs[label].traces.set_index("id", drop=False).loc[table["id"].iloc[0]],
        table,
    )
