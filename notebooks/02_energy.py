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
#
# In the code, `choices` holds the runs and the method, and `page.each` applies a function to every run.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
remeasure = False  # True loads the model, and measures with this chapter's `cka`

# %% tags=["hide-input"]
from itertools import pairwise

import numpy as np
import pandas as pd
import seaborn as sns
from scipy.spatial.distance import cdist, jensenshannon
from scipy.special import softmax
from sklearn.cluster import KMeans

import sare_utils as sare
from sare_utils.analysis.effect_sizes import spearman
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.store.comparing import by_model

choices = sare.Choices(globals())
page = sare.Page("02_energy", choices)

# %% [markdown]
# ## Three tokens, by hand
#
# Take three tokens with one number each. From one layer to the next, the last two trade places.

# %%
before = np.array([[1.0], [2.0], [3.0]])
after = np.array([[1.0], [3.0], [2.0]])
np.hstack([before, after])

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


print(f"{cka(before, after):.2f}")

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
source, example = choices.studied("example")
H = [np.stack(rows).astype(float) for rows in example["states"]]
page.say(
    f"This step is from a run of {source.label}. `H` holds its {len(H[0])} tokens' hidden states "
    f"at each of {len(H)} layers, stored in a basis that keeps every inner product."
)
print(example["text"][0].strip())


# %%
def depth_profile(H):
    return np.array([1 - cka(below, above) for below, above in pairwise(H)])


D = depth_profile(H)
page.figure(
    "one_step",
    plots.one_step(H, D),
    "The step's centred Gram matrices, each on its own colour scale, and its depth profile. "
    "Green marks tokens that are alike, and purple those that differ.",
)

# %% [markdown]
# That is the whole method. We check it against the library's function, and that against what the fast engine measured for this step.

# %%
library = [1 - sare.cka(below, above) for below, above in pairwise(H)]
assert np.isclose(sum(library), example["energy"][0], rtol=1e-3)
page.compare("CKA", D, library)

# %% [markdown]
# A run stores each step's energy, and not its hidden states. So if you edit `cka`, set `remeasure` at the top: the model then reads your
# runs once more, and the rest of this chapter uses your definition.


# %%
def chapter_energy(H):
    return depth_profile(H.double().numpy(force=True)).sum()


if remeasure:
    choices.use(energy=chapter_energy)

measured = page.each(lambda run: sare.measured_steps(run, choices.analysis))
print(f"The energy is the column {choices.analysis.energy!r} of each run's steps.")

# %% [markdown]
# ## What CKA ignores
#
# A layer may turn, scale or shift its space without changing how the tokens relate. CKA ignores all three.

# %%
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 8))
rotation, _ = np.linalg.qr(rng.normal(size=(8, 8)))

for change, Y in {"turned": X @ rotation, "scaled": 5 * X, "shifted": X + 3}.items():
    assert np.isclose(sare.cka(X, Y), 1)
    print(f"{change}: CKA {cka(X, Y):.2f}")

# %% [markdown]
# It does not ignore a stretch along one direction. A layer that inflates one feature, or one token, has changed the pattern.

# %%
stretched = X * [20, 1, 1, 1, 1, 1, 1, 1]

assert sare.cka(X, stretched) < 0.7
print(f"stretched: CKA {cka(X, stretched):.2f}")

# %% [markdown]
# ## Three measures that the paper rejects
#
# Its section 4.2 sets three alternatives aside. Here is a small case for each, where it misleads and CKA does not.
#
# **Eigenvalue spectra miss a real change.** Let the tokens swap roles. The Gram matrix keeps its eigenvalues, though no pair of tokens relates as it did.

# %%
swapped = rng.permutation(X)
spectra = [np.linalg.eigvalsh(Y @ Y.T) for Y in (X, swapped)]

assert np.allclose(*spectra)
assert sare.cka(X, swapped) < 0.5
print(f"the same eigenvalues, and CKA {cka(X, swapped):.2f}")

# %% [markdown]
# **Token-wise divergence sees a change that is not there.** It reads each token through the output layer, and compares the two
# next-token distributions by their Jensen-Shannon divergence (JSD), from 0 to 1 bit. Turning the space changes every reading, and no relation.


# %%
def mean_jsd(P, Q):
    return np.mean(jensenshannon(P, Q, base=2, axis=1) ** 2)


W = rng.normal(size=(8, 100))  # an output layer, for 100 words
P, Q = softmax(X @ W, axis=1), softmax(X @ rotation @ W, axis=1)

assert mean_jsd(P, Q) > 0.5
print(f"JSD {mean_jsd(P, Q):.2f} bits, and CKA {cka(X, X @ rotation):.2f}")

# %% [markdown]
# **Soft clusters trip on their names.** Cluster each layer on its own, and cluster 1 of one layer need not be cluster 1 of the next.
# These two layers differ only by a turn.


# %%
def soft_clusters(H, seed):
    centres = KMeans(6, n_init=1, random_state=seed).fit(H).cluster_centers_
    return softmax(-cdist(H, centres, "sqeuclidean"), axis=1)


blobs = np.repeat(10 * rng.normal(size=(6, 8)), 5, axis=0) + rng.normal(size=(30, 8))
turned = blobs @ rotation
jsd = mean_jsd(soft_clusters(blobs, 0), soft_clusters(turned, 1))

assert jsd > 0.3
print(f"JSD {jsd:.2f} bits, and CKA {cka(blobs, turned):.2f}")

# %% [markdown]
# ## Where in the model does energy come from?
#
# If energy is sustained work, many layers should add to it. Note the logarithmic scale.

# %%
of_model = {
    name: {run.dataset_title: steps for run, steps in own.items()}
    for name, own in by_model(measured).items()
}
figure = plots.panels(
    plots.depth_profiles,
    of_model,
    height=2.6,
    share="y",
    first_layer=choices.analysis.first_layer,
    series=[run.dataset_title for run in measured],
)
caption = "The median step's depth profile, with its 5th to 95th percentile."
page.figure("depth_profiles", figure, caption)

# %% [markdown]
# The first and last terms border the embedding and the output, so we count what they supply.


# %%
def sources(steps):
    E, terms = steps["energy"], np.mean(steps["depth_profile"].tolist(), axis=0)
    return {
        "5th percentile": E.quantile(0.05),
        "median": E.median(),
        "95th percentile": E.quantile(0.95),
        "terms": len(terms),
        "share of the first and last": 1 - terms[1:-1].sum() / terms.sum(),
    }


shares = page.each(sources, measured)
page.table("energy", shares, "A step's energy, and the part of Eq. 4 in two terms.")

# %% tags=["hide-input"]
lines, medians = [], []
for name, own in by_model(shares).items():
    medians.append(f"{span(row['median'] for row in own.values())} in {name}")
    ends = span((row["share of the first and last"] for row in own.values()), ".0%")
    even = span((min(2 / row["terms"], 1) for row in own.values()), ".0%")
    line = f"- In {name}, the first and last terms make up {ends} of the sum. An even spread would give them {even}."
    if choices.analysis.layers is None:
        last = span(measured[run]["depth_profile"].str[-1].mean() for run in own)
        bare = span(measured[run]["prenorm_term"].mean() for run in own)
        line += f" The last term averages {last}, and {bare} if it is taken before the model's final normalisation."
    lines.append(line)
if lines:
    page.say("\n".join(lines))
    page.headline(f"A run's median step has an energy of {in_words(medians)}.")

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

ax = sns.lineplot(bias, markers=True, ax=plots.new_figure(2.6).subplots())
ax.set(xlabel="tokens in the step", ylabel="CKA of unrelated vectors")
caption = (
    "Simulated: CKA of two sets of random vectors in 256 dimensions. The truth is 0."
)
page.figure("short_step_bias", ax, caption)

# %% [markdown]
# A higher CKA is a lower energy. So a short step could have little energy just for being short, however hard it is.


# %%
def against_length(steps, ax):
    look = {"s": 4, "alpha": 0.2, "lw": 0, "color": plots.GREEN, "rasterized": True}
    ax.scatter(steps["n_tokens"], steps["energy"], **look)

    decile = np.ceil(10 * steps["n_tokens"].rank(pct=True))
    medians = steps.groupby(decile)[["n_tokens", "energy", "energy_debiased"]].median()
    for column, line, name in [
        ("energy", "-", "median"),
        ("energy_debiased", "--", "median, debiased"),
    ]:
        ax.plot(medians["n_tokens"], medians[column], line, color=plots.INK, label=name)

    ax.set(xscale="log", xlabel="tokens in the step", ylabel="energy")
    ax.set_ylim(min(0, steps["energy"].min()), top)
    plots.plain_log(ax.xaxis)


top = 1.5 * max([0, *(row["95th percentile"] for row in shares.values())])
figure = plots.panels(against_length, measured, share="xy")
caption = "Each dot is a real step. Any with far more energy than the rest lie above the frame."
page.figure("energy_against_length", figure, caption)

# %% [markdown]
# A rank correlation sums that up. It would be 0 if length and energy had no relation.


# %%
def length_correlations(steps):
    return {
        "energy": spearman(steps["energy"], steps["n_tokens"]),
        "debiased": spearman(steps["energy_debiased"], steps["n_tokens"]),
    }


correlations = page.each(length_correlations, measured)
caption = "Spearman correlation of a step's energy with its length."
page.table("length_correlations", correlations, caption)

# %% tags=["hide-input"]
if correlations:
    explained = span((row["energy"] ** 2 for row in correlations.values()), ".0%")
    page.say(
        f"Length accounts for {explained} of the variance in energy's ranks. "
        "So when we compare energies, we do it both with length left in and with it taken out."
    )
