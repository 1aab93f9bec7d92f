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
# The paper sorts steps into a few *reasoning states*, meant as kinds of reasoning such as setting up or checking, and follows each trace
# through them (its 3.2, 3.3 and A.1). This chapter builds the states, and asks what they track.
#
# In the code, `choices` holds the runs and the method, and `page.each` applies a function to every run. [Edit the method](notebooks.md#change-the-method), and the results follow.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
K = 7  # number of reasoning states

# %% tags=["hide-input"]
import textwrap

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.patches import FancyArrowPatch
from scipy.special import rel_entr
from scipy.stats import random_table
from scipy.stats.contingency import crosstab, expected_freq
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.linear_model import RidgeClassifier
from sklearn.tree import DecisionTreeClassifier

import sare_utils as sare
from sare_utils.analysis.bootstrap import Bootstrap, holm, mean_draws, summarise
from sare_utils.analysis.effect_sizes import spearman
from sare_utils.analysis.state_words import named_right, words_in
from sare_utils.analysis.states import spectra_of
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.errors import CannotCompute
from sare_utils.store.comparing import by_model, first_of_each_model, first_only

choices = sare.Choices(globals())
page = sare.Page("03_states", choices)

# %% [markdown]
# ## A step's spectrum
#
# The paper describes step $t$ by its *spectrum*: the largest eigenvalues of a running sum over the steps so far,
#
# $$
# M_t = \sum_{i=1}^{t} H_i^\top H_i ,
# $$
#
# where $H_i$ has a row for each token of step $i$. Take two steps of two tokens each, in two dimensions.


# %%
def running_spectra(hidden_states, keep=64):
    M = np.cumsum([H.T @ H for H in hidden_states], axis=0)
    return np.linalg.eigvalsh(M)[:, ::-1][:, :keep]


H_1 = np.array([[2.0, 0.0], [0.0, 1.0]])
H_2 = np.array([[1.0, 0.0], [0.0, 1.0]])
running_spectra([H_1, H_2])

# %% [markdown]
# For a real step, $H_i$ is the last layer's hidden states, projected at random to 128 dimensions. A run does not store those,
# so the model computes each spectrum as it goes, and we read it from the `spectrum` column.
#
# Each new term can only raise the eigenvalues. So within a trace the spectrum grows, whatever the steps say.

# %%
measured = page.each(lambda run: sare.measured_steps(run, choices.analysis))

growth = []
for steps in measured.values():
    total = steps["spectrum"].map(np.sum)
    growth.extend(total.groupby(steps["id"]).diff().dropna())

assert min(growth, default=0) >= 0
print(f"The spectrum shrinks in none of {len(growth):,} moves to a next step.")

# %% [markdown]
# ## Clustering
#
# The paper groups the spectra of all steps with K-Means. Any scikit-learn estimator with `fit` and `predict` can take its place here.

# %%
clusterer = KMeans(K, n_init=10, random_state=42)

choices.use(clusterer=clusterer)
print(clusterer)

# %% [markdown]
# Each cluster is a reasoning state. We number them by the position in a trace at which they most often occur.


# %%
def with_states(steps):
    spectra = spectra_of(steps, clusterer)
    if len(spectra) < K:
        raise CannotCompute(f"{K} states need {K} steps")
    clusters = clone(clusterer).fit(spectra).predict(spectra)

    positions = steps["step"].groupby(clusters)
    usual = positions.agg(mode=lambda own: own.mode()[0], mean="mean")
    order = usual.sort_values(["mode", "mean"]).index
    return steps.assign(state=order.get_indexer(clusters) + 1)


clustered = page.each(with_states, measured)
for steps in first_only(clustered).values():
    page.compare("states", steps["state"], sare.find_states(steps, K)["state"])

# %% [markdown]
# Here are the steps of each model's first run, placed by their two largest eigenvalues.


# %%
def largest_eigenvalues(steps, ax):
    x, y = spectra_of(steps)[:, :2].T
    states = pd.Categorical(steps["state"])
    sns.scatterplot(x=x, y=y, hue=states, palette="viridis", s=8, lw=0, ax=ax)
    ax.set(xlabel="largest eigenvalue", ylabel="second largest")
    ax.ticklabel_format(scilimits=(-3, 3))


examples = first_of_each_model(clustered)
figure = plots.panels(largest_eigenvalues, examples, height=2.3)
page.figure("spectra", figure, "Each dot is a step, coloured by its state.")

# %% [markdown]
# ## What do their steps say?
#
# For each state of the first run, here are the words that set it apart, and the step whose spectrum is nearest its centre.


# %%
def portraits(steps):
    held, words = words_in(steps, stop_words="english")
    overall, rows = np.ravel(held.mean(axis=0)), {}
    for state, members in steps.groupby("state").indices.items():
        # How much more common each word is here, in standard deviations.
        excess = np.ravel(held[members].mean(axis=0)) - overall
        excess /= np.sqrt(overall * (1 - overall) + 1e-9)
        top = np.argsort(-excess, kind="stable")[:4]

        own = steps.iloc[members]
        spectra = spectra_of(own)
        central = np.linalg.norm(spectra - spectra.mean(axis=0), axis=1).argmin()
        rows[f"state {state}"] = {
            "steps": len(own),
            "usual position": own["step"].mode()[0],
            "typical words": ", ".join(words[top[excess[top] > 1e-3]]) or "none",
            "central step": textwrap.shorten(own["text"].iloc[central], 150),
        }
    return rows


described = page.each(portraits, clustered)
for run, rows in first_only(described).items():
    page.table(page.name_for("typical_steps", run), rows, f"The states of {run.label}.")

# %% [markdown]
# And here is one whole trace with its states.

# %% tags=["hide-input"]
for run, rows in described.items():
    page.save(page.name_for("typical_steps", run), rows, f"The states of {run.label}.")
for run, steps in first_only(clustered).items():
    page.trace(run, steps["id"].iloc[0], steps)

# %% [markdown]
# ## Do states say more than "tokens so far"?
#
# Since the spectrum grows with every token, the states might only count tokens. If so, these boxes will barely overlap.

# %%
boxes = {"x": "state", "color": plots.GREEN, "fill": False, "showfliers": False}
figure = plots.panels(sns.boxplot, clustered, y="tokens_so_far", **boxes)
caption = "Tokens written by the end of a step. Outlying steps are not drawn."
page.figure("states_by_tokens", figure, caption)

# %% tags=["hide-input"]
figure = plots.panels(sns.boxplot, examples, y="step", height=1.8, **boxes)
caption = "The same for the step's position, in each model's first run."
page.figure("states_by_position", figure, caption)

# %% [markdown]
# To put a number on it, two classifiers try to name each step's state, on questions that they were not trained on. One sees only the
# step's words, and the other only the count of tokens so far. If a state is a kind of reasoning, the words should be the better clue.


# %%
def state_guesses(steps):
    words, _ = words_in(steps)
    leaves = max(2, steps["state"].nunique())
    tree = DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0)
    return steps.assign(
        by_words=named_right(steps, RidgeClassifier(alpha=10), words),
        by_count=named_right(steps, tree, steps[["tokens_so_far"]]),
    )


def shares_right(steps):
    mean, state = Bootstrap(steps).mean, steps["state"]
    return {
        "words": summarise(mean(steps["by_words"])),
        "tokens so far": summarise(mean(steps["by_count"])),
        "commonest state": summarise(mean(state == state.mode()[0])),
        "Spearman of state and count": spearman(state, steps["tokens_so_far"]),
    }


guesses = page.each(state_guesses, clustered)
caption = "The share of steps whose state each clue names right, with 95% intervals."
page.table("state_guesses", page.each(shares_right, guesses), caption)

# %% [markdown]
# That comparison decides the paper's claim.

# %%
page.verdict("roles", guesses)

# %% tags=["hide-input"]
lines = []
for name, own in by_model(guesses).items():
    leads = [
        Bootstrap(steps).mean(steps["by_count"].astype(int) - steps["by_words"])
        for steps in own.values()
    ]
    lead = summarise(mean_draws(leads))
    if lead.low > 0:
        reading = "a state says more about how far a trace has come than about what its step says"
    elif lead.high < 0:
        reading = "a state says more about what its step says than about how far the trace has come"
    else:
        reading = "neither clue is clearly the better"
    lines.append(
        f"- In {name}, {reading}. The count's share minus the words' is {lead}."
    )
page.say("\n".join(lines))

# %% [markdown]
# ## Moving between states
#
# The paper treats the states as a Markov chain, with transition probabilities (Eq. 1)
#
# $$
# P_{ij} = P(s_{t+1} = C_j \mid s_t = C_i),
# $$
#
# and calls the change in energy over a move its *velocity*. We estimate both by counting, from a table with a row for each move.


# %%
def moves_of(steps):
    trace = steps.groupby("id")
    moves = {
        "before": trace["state"].shift(1),
        "from": steps["state"],
        "to": trace["state"].shift(-1),
        "velocity": trace["energy"].shift(-1) - steps["energy"],
    }
    return pd.DataFrame(moves).dropna(subset="to").astype({"to": int})


def by_pair(steps, statistic):
    states = np.unique(steps["state"])
    table = moves_of(steps).groupby(["from", "to"])["velocity"].agg(statistic)
    return table.unstack().reindex(index=states, columns=states).astype(float)


def transition_matrix(steps):
    counts = by_pair(steps, "size").fillna(0)
    return counts.div(counts.sum(axis=1), axis=0)


probabilities = page.each(transition_matrix, clustered)
velocities = page.each(lambda steps: by_pair(steps, "mean"), clustered)
for run, P in first_only(probabilities).items():
    page.compare("transitions", P, sare.transition_matrix(clustered[run]))


# %% tags=["hide-input"]
def heat_map(table, ax, **colours):
    small = {"annot": len(table) <= 10, "fmt": "z.2f", "annot_kws": {"size": 6.5}}
    sns.heatmap(table, ax=ax, cbar=False, **small, **colours)
    ax.set(xlabel="to state", ylabel="from state", facecolor="#f2f2f2")
    ax.grid(False)


def chain(P, ax):
    for (start, end), chance in P.stack().items():
        if chance >= 0.02 and start != end:
            arrow = FancyArrowPatch((start, 0), (end, 0), shrinkA=14, shrinkB=14)
            arrow.set(connectionstyle="arc3,rad=-0.4", arrowstyle="-|>", alpha=0.7)
            arrow.set(mutation_scale=13, linewidth=0.3 + 4 * chance, color=plots.INK)
            ax.add_patch(arrow)
    for state, colour in zip(
        P.index, sns.color_palette("viridis", len(P)), strict=True
    ):
        ax.scatter(state, 0, s=600, color="white", edgecolors=[colour], linewidths=3)
        ax.text(state, 0, str(state), ha="center", va="center")
        ax.text(state, -0.3, f"stay {P.loc[state, state]:.0%}", ha="center", va="top")
    ax.set(xlim=(P.index.min() - 0.5, P.index.max() + 0.5), ylim=(-0.6, 0.9))
    ax.axis("off")


made = {run: probabilities[run].replace(0, np.nan) for run in examples}
page.figure(
    "transitions",
    plots.panels(heat_map, made, height=2.1, cmap="Greens", vmin=0, vmax=1),
    "The probability of each move, in each model's first run. A grey cell is a move that no trace made.",
)
shown = {run: velocities[run] for run in examples}
reach = max([1e-9, *(table.abs().fillna(0).max(axis=None) for table in shown.values())])
page.figure(
    "velocities",
    plots.panels(heat_map, shown, height=2.1, cmap="PRGn", vmin=-reach, vmax=reach),
    "The mean change in energy over each move.",
)
for run, P in first_only(probabilities).items():
    figure = plots.new_figure(2.2)
    chain(P.fillna(0), figure.subplots())
    page.figure(
        "state_graph",
        figure,
        f"The chain of {run.label} as a graph. Forward moves arch above and backward ones below; "
        "moves under 2% are not drawn.",
    )
for run in clustered:
    of_run = f"for {run.label}."
    page.save(page.name_for("transitions", run), probabilities[run], f"Eq. 1 {of_run}")
    page.save(page.name_for("velocities", run), velocities[run], f"Velocities {of_run}")

# %% [markdown]
# A model that returned to an earlier kind of reasoning, say to check its work, would move backward. A spectrum that only grows leaves little room for that.


# %%
def directions(steps):
    moves = moves_of(steps)
    return {
        "forward": (moves["to"] > moves["from"]).sum(),
        "staying": (moves["to"] == moves["from"]).sum(),
        "backward": (moves["to"] < moves["from"]).sum(),
        "mean velocity": moves["velocity"].mean(),
    }


moved = page.each(directions, clustered)
page.table("directions", moved, "Moves from one step to the next, by direction.")

# %% tags=["hide-input"]
back = sum(row["backward"] for row in moved.values())
if total := back + sum(row["forward"] + row["staying"] for row in moved.values()):
    page.say(f"Of {total:,} moves, {back:,} go backward ({back / total:.1%}).")

# %% [markdown]
# ## Is it a Markov chain?
#
# In a Markov chain the next state depends on the present one alone. So once we know the present state, the one before it should tell us
# nothing more. We measure what it does tell, as conditional mutual information in bits, and compare that with shuffles that cut the link.


# %%
def memory_test(steps, shuffles=999):
    moves = moves_of(steps).dropna(subset="before")
    if len(moves) < 20:
        raise CannotCompute(f"it needs 20 runs of three steps, and has {len(moves)}")
    bits = np.zeros(1 + shuffles)  # of the data, and then of each shuffle
    for state, own in moves.groupby("from"):
        seen = crosstab(own["before"], own["to"]).count
        if min(seen.shape) > 1:
            margins = random_table(seen.sum(axis=1), seen.sum(axis=0), seed=int(state))
            tables = np.concatenate([[seen], margins.rvs(shuffles)])
            nats = rel_entr(tables, expected_freq(seen)).sum(axis=(1, 2)) / len(moves)
            bits += nats / np.log(2)
    p = np.mean(bits >= bits[0] - 1e-12)
    return {"bits": bits[0], "bits, shuffled": bits[1:].mean(), "p": p}


memory = page.each(memory_test, clustered)
for own in by_model(memory).values():
    for run, p in holm({run: row.pop("p") for run, row in own.items()}).items():
        memory[run]["p, corrected"] = p

caption = "What the previous state says about the next, beyond the present one."
page.table("markov", memory, caption, digits=3)

# %% tags=["hide-input"]
lines = []
for name, own in by_model(memory).items():
    rejected = [run.dataset_title for run in own if own[run]["p, corrected"] < 0.05]
    extra = span((row["bits"] - row["bits, shuffled"] for row in own.values()), ".3f")
    lines.append(
        f"- In {name}, the test rejects a Markov chain on {in_words(rejected, 'no dataset')}. "
        f"The previous state is worth {extra} bits more than a shuffled one."
    )
if lines:
    page.say("\n".join(lines))
    states = max(steps["state"].nunique() for steps in clustered.values())
    page.say(
        "The p-values allow for a model's several runs, by Holm's method. "
        f"For scale, {states} states can hold {np.log2(states):.1f} bits."
    )
