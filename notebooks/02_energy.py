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
# # What is the energy of a step?
#
# A step is a handful of tokens, and each layer of the model gives each token a vector. The paper (its 3.1 and 4) asks how much
# the *pattern of likeness* among those vectors changes from one layer to the next, and calls the total the step's energy.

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
layers = None  # "FIRST:LAST", to sum energy over part of the depth

# %% tags=["hide-input"]
import numpy as np

import sare_utils as sare
from sare_utils import plots
from sare_utils.chapter import Chapter, measured_steps, spearman

page = Chapter("02_energy", globals())
measured = page.each(measured_steps)

# %% [markdown]
# ## Three tokens, by hand
#
# Take three tokens with one number each. From one layer to the next, the last two trade places.

# %%
before = np.array([[1.0], [2.0], [3.0]])
after = np.array([[1.0], [3.0], [2.0]])

# %% [markdown]
# Subtract the mean token, and multiply every token by every other. The result is the centred Gram matrix $\tilde G$:
# positive where two tokens lie on the same side of the mean.


# %%
def centred_gram(H):
    H = H - H.mean(axis=0)
    return H @ H.T


centred_gram(before)

# %% [markdown]
# Centred kernel alignment is the cosine between two such matrices (the paper's Eq. 3):
#
# $$
# \mathrm{CKA}(\tilde G, \tilde G') = \frac{\operatorname{tr}(\tilde G \tilde G')}{\lVert \tilde G \rVert_F \, \lVert \tilde G' \rVert_F}.
# $$
#
# Here the trace is 1 and each norm is 2, so we expect a quarter.

# %%
G, G_next = centred_gram(before), centred_gram(after)
by_hand = np.trace(G @ G_next) / (np.linalg.norm(G) * np.linalg.norm(G_next))
assert np.isclose(by_hand, 0.25) and np.isclose(sare.cka(before, after), by_hand)

# %% [markdown]
# ## Why CKA?
#
# A layer may turn or stretch its space without changing how the tokens relate. CKA ignores both.

# %%
rng = np.random.default_rng(0)
H = rng.normal(size=(20, 8))
rotation, _ = np.linalg.qr(rng.normal(size=(8, 8)))
assert np.isclose(sare.cka(H, 5 * H @ rotation), 1)

# %% [markdown]
# It does notice when tokens swap roles. Comparing the eigenvalues of the two Gram matrices would not.

# %%
swapped = rng.permutation(H)
assert np.allclose(
    np.linalg.eigvalsh(centred_gram(H)), np.linalg.eigvalsh(centred_gram(swapped))
)
assert sare.cka(H, swapped) < 0.5

# %% [markdown]
# ## Energy
#
# For step $t$, each pair of neighbouring layers gives one term (Eq. 2). The terms are the step's *depth profile*, and their sum is its energy (Eq. 4):
#
# $$
# D_t^{(l)} = 1 - \mathrm{CKA}\big(\tilde G_t^{(l)}, \tilde G_t^{(l+1)}\big), \qquad E_t = \sum_{l=1}^{L-1} D_t^{(l)}.
# $$
#
# A run stores both for every step.

# %%
for table in measured.values():
    assert np.allclose(table["depth_profile"].map(np.sum), table["energy"], rtol=1e-4)


# %%
def spread(table):
    return table["energy"].describe([0.05, 0.5, 0.95]).drop(["count", "std"])


page.table("energy", page.each(spread, measured))

# %% [markdown]
# ## Where in the model does it come from?
#
# If energy is sustained work, many layers should add to it. Note the logarithmic scale.

# %%
for label, table in measured.items():
    first_layer, _ = page.analysis.layer_span(page.runs[label].manifest["n_layers"])
    page.figure("depth_profile", plots.depth_profile(table, label, first_layer))

# %% tags=["hide-input"]
for label, table in measured.items():
    terms = np.mean(table["depth_profile"].tolist(), axis=0)
    if len(terms) > 2 and terms.sum() > 0:
        text = (
            f"In **{label}**, the first and last of the {len(terms)} terms make up "
            f"{(terms[0] + terms[-1]) / terms.sum():.0%} of all energy. An even spread would give them {2 / len(terms):.0%}."
        )
        if layers is None:
            text += (
                f" The last term averages {terms[-1]:.3f}. It includes the model's final normalisation, "
                f"and taken before that it is {table['prenorm_term'].mean():.3f}."
            )
        page.say(text)

# %% [markdown]
# ## Is it only length?
#
# With few tokens in many dimensions, CKA is biased upward: even unrelated vectors look alike. The debiased estimator removes that.

# %%
unrelated = rng.normal(size=(2, 20, 1000))
assert sare.cka(*unrelated) > 0.9
assert abs(sare.cka(*unrelated, debiased=True)) < 0.3

# %% [markdown]
# The bias depends on the number of tokens, so a step's length could set its energy, however hard the step is. The two panels show the same steps.

# %%
for label, table in measured.items():
    page.figure("energy_against_length", plots.energy_against_length(table, label))


# %%
def length_correlations(table):
    columns = {"as published": "energy", "debiased": "energy_debiased"}
    return {
        name: spearman(table[column], table["n_tokens"])
        for name, column in columns.items()
    }


correlations = page.each(length_correlations, measured)
page.table("length_correlations", correlations)

# %% tags=["hide-input"]
page.say(
    "These are Spearman correlations of energy with the step's length; 0 would mean no relation."
)
for label, rho in correlations.items():
    if np.isfinite(rho["as published"]):
        page.say(
            f"In **{label}**, length accounts for {rho['as published'] ** 2:.0%} "
            "of the variance in the ranks of energy."
        )
