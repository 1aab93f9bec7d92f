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
# A model passes each [token](glossary.md#token) through a stack of [layers](glossary.md#layer), and each layer gives it a vector, its
# [hidden state](glossary.md#hidden-state). Within one step of reasoning, some tokens' hidden states are alike and others differ. The paper
# (its 3.1 and 4) measures how much that pattern changes from each layer to the next, and calls the total the step's *energy*.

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
from scipy.spatial.distance import cdist, jensenshannon
from scipy.special import softmax
from sklearn.cluster import KMeans

import sare_utils as sare
from sare_utils.analysis.effect_sizes import spearman
from sare_utils.analysis.energies import spiked
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.store.comparing import by_model, first_of_each_model

choices = sare.Choices(globals())
page = sare.Page("02_energy", choices)

# %% [markdown]
# ## Three tokens, by hand
#
# Take three tokens whose hidden states are one number each. From one layer to the next, the last two trade places.

# %%
before = np.array([[1.0], [2.0], [3.0]])
after = np.array([[1.0], [3.0], [2.0]])
np.hstack([before, after])

# %% [markdown]
# Subtract the mean token, and multiply every token by every other. The result is the centred [Gram matrix](glossary.md#gram-matrix)
# $\tilde G$. An entry is positive where two tokens lie on the same side of the mean, and negative where they lie on opposite sides.


# %%
def centred_gram(H):
    H = H - H.mean(axis=0)
    return H @ H.T


centred_gram(before)

# %% [markdown]
# Centred kernel alignment, or [CKA](glossary.md#cka), is the cosine between two such matrices:
#
# $$
# \mathrm{CKA}(\tilde G, \tilde G') = \frac{\operatorname{tr}(\tilde G \tilde G')}{\lVert \tilde G \rVert_F \, \lVert \tilde G' \rVert_F}. \tag{3}
# $$
#
# The numerator multiplies the matrices entry by entry and adds up, which here gives 1. Each has a norm of 2, so we expect a quarter.


# %%
def cka(H, H_next):
    G, G_next = centred_gram(H), centred_gram(H_next)
    return np.trace(G @ G_next) / (np.linalg.norm(G) * np.linalg.norm(G_next))


print(f"{cka(before, after):.2f}")

# %% [markdown]
# A CKA of 1 means that the pattern is unchanged, and 0 that nothing of it is left. This swap has destroyed most of it.
#
# ## One real step
#
# For step $t$, each pair of adjacent layers gives one term:
#
# $$
# D_t^{(l)} = 1 - \mathrm{CKA}\big(\tilde G_t^{(l)}, \tilde G_t^{(l+1)}\big). \tag{2}
# $$
#
# The terms of all $L$ layers are the step's [depth profile](glossary.md#depth-profile), and their sum is its energy:
#
# $$
# E_t = \sum_{l=1}^{L-1} D_t^{(l)}. \tag{4}
# $$

# %% tags=["hide-input"]
source, example = choices.studied("example")
H = [np.stack(rows).astype(float) for rows in example["states"]]
page.say(
    f"This step is from {source.label}. Below, `H` holds the hidden states of its {len(H[0])} tokens at each of {len(H)} layers."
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
# That is the whole method. We check it against the library's function, and that against the energy that was recorded for this step.

# %%
library = [1 - sare.cka(below, above) for below, above in pairwise(H)]
assert np.isclose(sum(library), example["energy"][0], rtol=1e-3)
page.compare("CKA", D, library)

# %% [markdown]
# A run stores each step's energy, but not its hidden states. To try your own `cka`, edit it and set the parameter `remeasure`. The model
# then reads your runs once more, and the rest of this chapter uses your definition.


# %%
def chapter_energy(H):
    return depth_profile(H.double().numpy(force=True)).sum()


if remeasure:
    choices.use(energy=chapter_energy)

measured = page.each(lambda run: sare.measured_steps(run, choices.analysis))
print(f"{sum(map(len, measured.values())):,} steps have an energy.")

# %% [markdown]
# ## What CKA ignores
#
# A layer may rotate, scale or shift its space without changing how the tokens relate. CKA ignores all three.

# %%
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 8))
rotation, _ = np.linalg.qr(rng.normal(size=(8, 8)))

for change, Y in {"rotated": X @ rotation, "scaled": 5 * X, "shifted": X + 3}.items():
    assert np.isclose(sare.cka(X, Y), 1)
    print(f"{change}: CKA {cka(X, Y):.2f}")

# %% [markdown]
# It does not ignore a layer that inflates one token and leaves the other 39 alone.

# %%
inflated = np.vstack([20 * X[0], X[1:]])

assert sare.cka(X, inflated) < 0.7
print(f"one token inflated: CKA {cka(X, inflated):.2f}")

# %% [markdown]
# So a high energy can mean that many tokens were rearranged, or that a single one grew.
#
# ## Three measures that the paper rejects
#
# The paper's section 4.2 considers three other ways to compare layers. Here is a small case for each, in which it misleads and CKA does not.
#
# **Eigenvalues miss a real change.** Shuffle the tokens' hidden states among them. The Gram matrix keeps its eigenvalues, though no pair of
# tokens relates as it did.

# %%
swapped = rng.permutation(X)
spectra = [np.linalg.eigvalsh(Y @ Y.T) for Y in (X, swapped)]

assert np.allclose(*spectra)
assert sare.cka(X, swapped) < 0.5
print(f"the same eigenvalues, and CKA {cka(X, swapped):.2f}")

# %% [markdown]
# **Next-token predictions see a change that is not there.** Read each layer's hidden states through the output layer, and compare the
# predictions by their Jensen-Shannon divergence (JSD), which runs from 0 to 1 bit. A rotation changes every prediction, and no relation among tokens.


# %%
def mean_jsd(P, Q):
    return np.mean(jensenshannon(P, Q, base=2, axis=1) ** 2)


W = rng.normal(size=(8, 100))  # an output layer, for 100 words
P, Q = softmax(X @ W, axis=1), softmax(X @ rotation @ W, axis=1)

assert mean_jsd(P, Q) > 0.5
print(f"JSD {mean_jsd(P, Q):.2f} bits, and CKA {cka(X, X @ rotation):.2f}")

# %% [markdown]
# **Clusters are numbered differently in each layer.** Cluster each layer on its own, and cluster 1 of one need not be cluster 1 of the next.
# These two layers differ only by a rotation.


# %%
def soft_clusters(H, seed):
    centres = KMeans(6, n_init=1, random_state=seed).fit(H).cluster_centers_
    return softmax(-cdist(H, centres, "sqeuclidean"), axis=1)


blobs = np.repeat(10 * rng.normal(size=(6, 8)), 5, axis=0) + rng.normal(size=(30, 8))
rotated = blobs @ rotation
jsd = mean_jsd(soft_clusters(blobs, 0), soft_clusters(rotated, 1))

assert jsd > 0.3
print(f"JSD {jsd:.2f} bits, and CKA {cka(blobs, rotated):.2f}")

# %% [markdown]
# The paper's three objections are sound in principle. [Chapter 9](09_anatomy.ipynb) asks whether they matter on real steps.
#
# ## Where in the model does energy come from?
#
# If energy is sustained work, many layers should add to it.

# %%
of_model = {name: pd.concat(own.values()) for name, own in by_model(measured).items()}

figure = plots.new_figure(3.4)
first_layer = choices.analysis.first_layer
plots.depth_profiles(of_model, first_layer=first_layer, ax=figure.subplots())
plots.label_once(figure)
caption = "Each model's median depth profile, in a band from the 5th to the 95th percentile of its steps. The scale is logarithmic."
page.figure("depth_profiles", figure, caption)

# %% [markdown]
# The first term lies next to the model's input and the last next to its output, where a layer has other work to do than reasoning.
# We count how much of the energy those two supply.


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
caption = (
    "A step's energy, the number of terms that it sums, and the share of two of them."
)
page.table("energy", shares, caption)

# %% tags=["hide-input"]
lines, medians = [], []
for name, own in by_model(shares).items():
    medians.append(f"{of_model[name]['energy'].median():.2f} in {name}")
    ends = span((row["share of the first and last"] for row in own.values()), ".0%")
    even = span((min(2 / row["terms"], 1) for row in own.values()), ".0%")
    lines.append(
        f"- In {name}, the first and last terms make up {ends} of the sum. An even spread would give them {even}."
    )
if lines:
    page.say("\n".join(lines))
    page.say(
        "The larger that share, the more energy describes a model's way in and out, and the less the layers between."
    )
    page.summary(
        "A step's energy is how much the likeness among its tokens changes from each layer to the next, summed over the layers. "
        f"The median step has an energy of {in_words(medians)}."
    )

# %% [markdown]
# ## Is it only length?
#
# With few tokens in many dimensions, even unrelated hidden states have much the same Gram matrix. So CKA is biased upward in short steps.
# A *debiased* form of CKA removes that.


# %%
def cka_of_noise(tokens, debiased):
    pairs = rng.normal(size=(20, 2, tokens, 256))
    return np.mean([sare.cka(*pair, debiased=debiased) for pair in pairs])


forms = {"the paper's CKA": False, "debiased CKA": True}
bias = pd.DataFrame(
    {
        f"{n} tokens": {name: cka_of_noise(n, form) for name, form in forms.items()}
        for n in (8, 16, 32, 64, 128)
    }
)
assert bias.loc["the paper's CKA"].is_monotonic_decreasing
assert bias.loc["debiased CKA"].abs().max() < 0.2

caption = (
    "Simulated: CKA of two sets of unrelated vectors in 256 dimensions. The truth is 0."
)
page.table("short_step_bias", bias, caption)

# %% [markdown]
# A higher CKA is a lower energy. So a short step could have little energy just for being short, however hard it is.


# %% tags=["hide-input"]
def against_length(steps, ax):
    look = {"s": 5, "alpha": 0.25, "lw": 0, "color": plots.GREEN, "rasterized": True}
    ax.scatter(steps["n_tokens"], steps["energy"], **look)
    decile = np.ceil(10 * steps["n_tokens"].rank(pct=True))
    medians = steps.groupby(decile)[["n_tokens", "energy"]].median()
    ax.plot(medians["n_tokens"], medians["energy"], color=plots.INK, label="median")
    ax.set(xscale="log", xlabel="tokens in the step", ylabel="energy")
    plots.plain_log(ax.xaxis)


examples = first_of_each_model(measured)
figure = plots.panels(against_length, examples, height=2.2, share="xy")
caption = "Each dot is a step of a model's first run. No step is left out."
page.figure("energy_against_length", figure, caption)

# %% [markdown]
# Spearman's rank correlation sums that up: it is 1 if energy always rises with length, and 0 if they are unrelated.


# %%
def length_correlations(steps):
    return {
        "energy": spearman(steps["energy"], steps["n_tokens"]),
        "debiased energy": spearman(steps["energy_debiased"], steps["n_tokens"]),
    }


correlations = page.each(length_correlations, measured)
caption = "The rank correlation of a step's energy with its length."
page.table("length_correlations", correlations, caption)

# %% tags=["hide-input"]
if correlations:
    follows = in_words(
        f"{span(row['energy'] for row in own.values())} in {name}"
        for name, own in by_model(correlations).items()
    )
    page.say(
        "Where that correlation is far from 0, two steps can differ in energy for no other reason than their length. So every comparison of "
        "energies is made again *with length taken out*: on energies that are adjusted until long and short steps have the same distribution."
    )
    page.summary(f"Energy's rank correlation with a step's length is {follows}.")

# %% [markdown]
# ## Do a few steps dominate?
#
# Call a step *spiked* if its energy lies more than three interquartile ranges above the upper quartile. We ask how much of energy's variance
# such steps hold.


# %%
def spikes(steps):
    E = steps["energy"]
    deviation, is_spiked = (E - E.mean()) ** 2, spiked(E)
    return {
        "% of steps spiked": 100 * is_spiked.mean(),
        "% of variance in them": 100 * deviation[is_spiked].sum() / deviation.sum(),
    }


spiking = page.each(spikes, measured)
page.table("spikes", spiking, "Spiked steps, and their share of the variance.", 1)

# %% tags=["hide-input"]
page.say(
    "Where a few steps hold much of the variance, they can make or hide a result. [Chapter 9](09_anatomy.ipynb) looks for their cause in "
    "[outsized tokens](glossary.md#outsized-token), whose hidden states dwarf the rest. So every comparison is also made *on ranks*, where no "
    "step can stand far out, and *without outliers*: without outsized tokens, or without spiked steps where a run has not measured those."
)
if spiking:
    run, most = max(spiking.items(), key=lambda item: item[1]["% of variance in them"])
    steps_share, variance_share = most.values()
    if variance_share > 25:
        page.summary(
            f"A few steps can dominate: for {run.label}, {steps_share:.0f}% of them hold {variance_share:.0f}% of energy's variance."
        )
    page.summary(
        "So the book tests each claim again with length taken out, and with outlying steps tamed."
    )
