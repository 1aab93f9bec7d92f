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
layers = None  # "FIRST:LAST", to sum energy over part of the depth

# %% tags=["hide-input"]
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist, jensenshannon
from scipy.special import softmax
from sklearn.cluster import KMeans

import sare_utils as sare
from sare_utils.analysis.effect_sizes import measured_steps, spearman
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, span

page = Chapter("02_energy", globals())
page.say_sources()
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
def cka(H, H_next):
    G, G_next = centred_gram(H), centred_gram(H_next)
    return np.trace(G @ G_next) / (np.linalg.norm(G) * np.linalg.norm(G_next))


assert np.isclose(cka(before, after), 0.25)

# %% [markdown]
# ## One real step
#
# For step $t$, each pair of neighbouring layers gives one term (Eq. 2). The terms are the step's *depth profile*, and their sum is its energy (Eq. 4):
#
# $$
# D_t^{(l)} = 1 - \mathrm{CKA}\big(\tilde G_t^{(l)}, \tilde G_t^{(l+1)}\big),
# $$
#
# $$
# E_t = \sum_{l=1}^{L-1} D_t^{(l)}.
# $$

# %% tags=["hide-input"]
source, example = page.studied("example")
H = [np.stack(rows).astype(float) for rows in example["states"]]
page.say(
    f"This step is from a run of {source.label}. `H` holds its {len(H[0])} tokens' states "
    f"at each of {len(H)} layers, stored in a basis that keeps every inner product."
)
print(example["text"][0].strip())

# %%
D = np.array([1 - cka(below, above) for below, above in pairwise(H)])
E = D.sum()
print(f"{len(D)} terms, and an energy of {E:.3f}")

# %% [markdown]
# That is the whole method. It agrees with the library's function, and with what the fast engine measured for this step.

# %%
assert np.allclose(D, [1 - sare.cka(*pair) for pair in pairwise(H)])
assert np.isclose(E, example["energy"][0], rtol=1e-3)

# %% tags=["hide-input"]
page.figure(
    "one_step",
    plots.one_step,
    H,
    "The step's centred Gram matrices, each on its own colour scale, and its depth profile. "
    "Green marks tokens that are alike, and purple those that differ.",
    terms=D,
)

# %% [markdown]
# ## What CKA ignores
#
# A layer may turn, scale or shift its space without changing how the tokens relate. CKA ignores all three.

# %%
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 8))
rotation, _ = np.linalg.qr(rng.normal(size=(8, 8)))

for same in (X @ rotation, 5 * X, X + 3):
    assert np.isclose(cka(X, same), 1)

# %% [markdown]
# It does not ignore a stretch along one direction. A layer that inflates one feature, or one token, has changed the pattern.

# %%
assert cka(X, X * [20, 1, 1, 1, 1, 1, 1, 1]) < 0.7

# %% [markdown]
# ## Three measures that the paper rejects
#
# Its section 4.2 sets three alternatives aside. Here is a small case for each, where it misleads and CKA does not.
#
# **Eigenvalue spectra miss a real change.** Let the tokens swap roles. The Gram matrix keeps its eigenvalues, though no pair of tokens relates as it did.

# %%
swapped = rng.permutation(X)
spectra = [np.linalg.eigvalsh(centred_gram(each)) for each in (X, swapped)]

assert np.allclose(*spectra)
assert cka(X, swapped) < 0.5

# %% [markdown]
# **Token-wise divergence sees a change that is not there.** It reads each token through the output layer, and compares the two
# next-token distributions by their Jensen-Shannon divergence (JSD), from 0 to 1 bit. Turning the space changes every reading, and no relation.


# %%
def mean_jsd(P, Q):
    return np.mean(jensenshannon(P, Q, base=2, axis=1) ** 2)


W = rng.normal(size=(8, 100))  # an output layer, for 100 words
P, Q = softmax(X @ W, axis=1), softmax(X @ rotation @ W, axis=1)

assert mean_jsd(P, Q) > 0.5
assert np.isclose(cka(X, X @ rotation), 1)

# %% [markdown]
# **Soft clusters trip on their names.** Cluster each layer on its own, and cluster 1 of one layer need not be cluster 1 of the next.
# These two layers differ only by a turn.


# %%
def soft_clusters(H, seed):
    centres = KMeans(6, n_init=1, random_state=seed).fit(H).cluster_centers_
    return softmax(-cdist(H, centres, "sqeuclidean"), axis=1)


blobs = np.repeat(10 * rng.normal(size=(6, 8)), 5, axis=0) + rng.normal(size=(30, 8))
turned = blobs @ rotation

assert mean_jsd(soft_clusters(blobs, 0), soft_clusters(turned, 1)) > 0.3
assert np.isclose(cka(blobs, turned), 1)

# %% [markdown]
# ## Where in the model does energy come from?
#
# If energy is sustained work, many layers should add to it. Note the logarithmic scale.

# %% tags=["hide-input"]
page.figure(
    "depth_profiles",
    plots.depth_profiles,
    measured,
    "The median step's depth profile, in a band from the 5th to the 95th percentile.",
    first_layer=page.first_layer(next(iter(page.runs.values()))),
)


def sources(table):
    energy, terms = table["energy"], np.mean(table["depth_profile"].tolist(), axis=0)
    return {
        "5th percentile": energy.quantile(0.05),
        "median": energy.median(),
        "95th percentile": energy.quantile(0.95),
        "terms": len(terms),
        "share of the first and last": terms[list({0, len(terms) - 1})].sum()
        / terms.sum(),
    }


shares = page.each(sources, measured)
page.table("energy", shares, "A step's energy, and the part that two terms supply.")
if shares:
    ends = span((row["share of the first and last"] for row in shares.values()), ".0%")
    even = span((min(2 / row["terms"], 1) for row in shares.values()), ".0%")
    page.say(
        f"The first and last terms make up {ends} of all energy. An even spread would give them {even}."
    )
if shares and layers is None:
    last = span(np.mean([p[-1] for p in t["depth_profile"]]) for t in measured.values())
    bare = span(table["prenorm_term"].mean() for table in measured.values())
    page.say(
        f"The last term averages {last}. It includes the model's final normalisation, "
        f"and taken before that it is {bare}."
    )

# %% [markdown]
# ## Is it only length?
#
# With few tokens in many dimensions, even unrelated vectors look alike, so CKA is biased upward. A debiased estimator removes that.


# %%
def cka_of_noise(tokens, debiased):
    pairs = rng.normal(size=(20, 2, tokens, 256))
    return np.mean([sare.cka(*pair, debiased=debiased) for pair in pairs])


sizes = [8, 16, 32, 64, 128]
bias = pd.DataFrame(
    {
        "as published": {n: cka_of_noise(n, False) for n in sizes},
        "debiased": {n: cka_of_noise(n, True) for n in sizes},
    }
)
assert bias["as published"].is_monotonic_decreasing
assert bias["debiased"].abs().max() < 0.2

# %% tags=["hide-input"]
page.figure(
    "short_step_bias",
    plots.short_step_bias,
    bias,
    "Simulated: CKA of two sets of random states in 256 dimensions. The truth is 0.",
)

# %% [markdown]
# A higher CKA is a lower energy. So a short step could have little energy just for being short, however hard it is.

# %% tags=["hide-input"]
page.figure(
    "energy_against_length",
    plots.energy_against_length,
    measured,
    "Each dot is a real step. Any with far more energy than the rest lie above the frame.",
)


def length_correlations(table):
    columns = {"as published": "energy", "debiased": "energy_debiased"}
    return {k: spearman(table[name], table["n_tokens"]) for k, name in columns.items()}


correlations = page.each(length_correlations, measured)
page.table(
    "length_correlations",
    correlations,
    "Spearman correlation of a step's energy with its length. 0 would mean no relation.",
)
if correlations:
    explained = span((row["as published"] ** 2 for row in correlations.values()), ".0%")
    page.say(
        f"The share of the variance in energy's ranks that length accounts for is {explained}. "
        "So when we compare energies, we do it both with length left in and with it taken out."
    )
