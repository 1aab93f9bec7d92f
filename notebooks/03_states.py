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
# # What are the reasoning states, and are they roles?
#
# The paper sorts steps into a few clusters, which it calls [reasoning states](glossary.md#reasoning-state) (its 3.2, 3.3 and A.1). It reads
# each as a *semantic role*, such as setting up a problem, recalling a fact or checking an answer. This chapter builds the reasoning states,
# asks what they track, and follows traces through them.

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
from sklearn.linear_model import LogisticRegression, Ridge

import sare_utils as sare
from sare_utils.analysis import roles
from sare_utils.analysis.bootstrap import holm
from sare_utils.analysis.effect_sizes import spearman
from sare_utils.analysis.energies import has_energy
from sare_utils.analysis.ranking import FEW
from sare_utils.analysis.state_words import question_folds, words_in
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
# To cluster steps, the paper first gives each a list of numbers, its *spectrum*. That is the 64 largest eigenvalues of a running sum over
# the trace so far,
#
# $$
# M_t = \sum_{i=1}^{t} H_i^\top H_i ,
# $$
#
# where $H_i$ has a row for each token of step $i$: its [hidden state](glossary.md#hidden-state) in the last layer, projected at random to
# 128 dimensions. Here are the spectra of two small steps, with two tokens each in two dimensions.


# %%
def running_spectra(hidden_states, keep=64):
    M = np.cumsum([H.T @ H for H in hidden_states], axis=0)
    return np.linalg.eigvalsh(M)[:, ::-1][:, :keep]


H_1 = np.array([[2.0, 0.0], [0.0, 1.0]])
H_2 = np.array([[1.0, 0.0], [0.0, 1.0]])
running_spectra([H_1, H_2])

# %% [markdown]
# The second step's spectrum is larger than the first's, and it has to be: a new term can only raise the eigenvalues. We check that on
# every real step, whose spectrum was stored when it was measured.

# %%
measured = page.each(lambda run: sare.measured_steps(run, choices.analysis))

growth = []
for steps in measured.values():
    total = pd.Series(spectra_of(steps).sum(axis=1), steps.index)
    growth.extend(total.groupby(steps["id"]).diff().dropna())

assert min(growth, default=0) >= 0
print(f"The spectrum shrinks in none of {len(growth):,} moves to a next step.")

# %% [markdown]
# So a spectrum grows with every token, whatever the tokens say. It describes the whole trace up to a step, and not that step alone.
#
# ## Clustering
#
# The paper groups the spectra of a run's steps with K-Means. Any scikit-learn estimator with `fit` and `predict`
# [can take its place](notebooks.md#a-gaussian-mixture).

# %%
clusterer = KMeans(K, n_init=10, random_state=42)

choices.use(clusterer=clusterer)
print(clusterer)

# %% [markdown]
# Each cluster is a reasoning state. As in the paper, we number them by the position in a trace at which they most often occur.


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

# %% tags=["hide-input"]
for run, steps in first_only(clustered).items():
    x, y = spectra_of(steps)[:, :2].T
    ax = plots.new_figure(3).subplots()
    states = pd.Categorical(steps["state"])
    look = {"palette": "viridis", "s": 9, "lw": 0, "rasterized": True}
    sns.scatterplot(x=x, y=y, hue=states, ax=ax, **look)
    ax.set(xlabel="largest eigenvalue", ylabel="second largest eigenvalue")
    ax.ticklabel_format(scilimits=(-3, 3))
    sns.move_legend(
        ax,
        "center left",
        bbox_to_anchor=(1, 0.5),
        title="reasoning\nstate",
        frameon=False,
        markerscale=2,
    )
    caption = f"Each dot is a step of {run.label}, placed by the first two numbers of its spectrum."
    page.figure("spectra", ax, caption)

# %% [markdown]
# Distinct kinds of reasoning would show as separate clouds. K-Means returns as many clusters as it is asked for, so it will also cut a single
# streak into slices.
#
# ## What do their steps say?
#
# For each reasoning state, we list the words that set it apart, and the step whose spectrum is nearest its centre.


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
    caption = f"The reasoning states of {run.label}."
    page.table(page.name_for("typical_steps", run), rows, caption)

# %% [markdown]
# And here is one whole trace, with the reasoning state of each step.

# %% tags=["hide-input"]
for run, rows in described.items():
    caption = f"The reasoning states of {run.label}."
    page.save(page.name_for("typical_steps", run), rows, caption)
for run, steps in first_only(clustered).items():
    page.trace(run, steps["id"].iloc[0], steps)

# %% [markdown]
# Such portraits can look like roles, as the paper's examples do. But traces open and close with words of their own, so any split by position
# would look so too. That calls for a test.
#
# ## Are reasoning states semantic roles?
#
# Since the spectrum grows with every token, a reasoning state might only count the tokens written so far. If so, these boxes will form a
# staircase.

# %% tags=["hide-input"]
figure = plots.panels(
    plots.boxes,
    first_of_each_model(clustered),
    value="tokens_so_far",
    height=0.9 + 0.2 * K,
    share="x",
)
if figure.axes:
    figure.supylabel("reasoning state", fontsize="medium")
caption = "How many tokens a trace has by the end of a step, for the steps of each reasoning state. Each model's first run is shown."
page.figure("states_by_tokens", figure, caption)

# %% [markdown]
# If a reasoning state is also a role, a step's words should help to name it once that count is known. So one classifier sees only the count,
# and a second corrects the first from the step's words. Both are scored on questions that they were not trained on.


# %%
def state_guesses(steps):
    words, states = words_in(steps)[0], steps["state"].to_numpy()
    count = np.log(steps[["tokens_so_far"]].to_numpy(float))
    by_count, by_both = np.empty((2, len(steps)), bool)
    for train, test in question_folds(steps):
        first = LogisticRegression(alpha=0.01, solver="newton-cholesky")
        chances = first.fit(count[train], states[train]).predict_proba(count)
        errors = (states[:, None] == first.classes_) - chances
        second = Ridge(alpha=30).fit(words[train], errors[train])
        corrected = chances + second.predict(words)
        by_count[test] = (first.classes_[chances.argmax(axis=1)] == states)[test]
        by_both[test] = (first.classes_[corrected.argmax(axis=1)] == states)[test]
    return steps.assign(by_count=by_count, by_both=by_both)


def shares_right(steps):
    return {
        "guessing the commonest": steps["state"].value_counts(normalize=True).max(),
        "from the count": steps["by_count"].mean(),
        "from the count and the words": steps["by_both"].mean(),
    }


guesses = page.each(state_guesses, clustered)
named = page.each(shares_right, guesses)
caption = "The share of steps whose reasoning state is named right."
page.table("state_guesses", named, caption)

# %% [markdown]
# The claim holds if the words name clearly more steps right, by at least 2 in 100. [How a verdict is reached](choices.md#how-a-verdict-is-reached)
# gives the rules that all the claims share.

# %%
page.verdict("roles", guesses)

# %% tags=["hide-input"]
if named:
    by_count = span((row["from the count"] for row in named.values()), ".0%")
    gains = (
        100 * (row["from the count and the words"] - row["from the count"])
        for row in named.values()
    )
    ranks = span(
        spearman(steps["state"], steps["tokens_so_far"]) for steps in guesses.values()
    )
    counting = (
        f"The number of tokens written so far names a step's reasoning state {by_count} of the time. "
        f"Knowing the step's words as well changes that by {span(gains, '+.1f')} percentage points."
    )
    page.say(
        f"{counting} The rank correlation of a reasoning state's number with that count is {ranks}: the nearer it is to 1, the more a "
        "reasoning state is a measure of how far a trace has come."
    )
    page.summary(
        f"A *reasoning state* is a cluster of steps, which the paper reads as a role, such as recalling or checking. {counting}"
    )

# %% [markdown]
# Words are only a stand-in for roles. [Chapter 10](10_thinking.ipynb) tests the same claim against roles that people labelled, in traces
# that another model wrote.


# %% tags=["hide-input"]
def agreement_with_people(table):
    return roles.role_agreement(roles.labelled_states(table, choices.analysis))


models = {run.model for run in choices.runs}
labelled = {
    run: table
    for run, table in roles.role_tables(choices.all_runs).items()
    if run.model in models and has_energy(table, choices.analysis.energy)
}
for run, found in page.each(agreement_with_people, labelled).items():
    lead = found[roles.LEAD]
    reading = "clearly more" if lead.low > 0 else "not clearly more"
    page.say(
        f"There, knowing a step's reasoning state in {run.model_title} removes {found[roles.STATE].value:z.1%} of the uncertainty about its "
        f"role. That is {reading} than a count of tokens or steps removes: the lead is {lead.text(3)}."
    )

# %% [markdown]
# ## Moving between reasoning states
#
# The paper treats a trace as a Markov chain over the reasoning states $C_1$ to $C_K$. The probability of moving from one to another is
#
# $$
# P_{ij} = P(s_{t+1} = C_j \mid s_t = C_i), \tag{1}
# $$
#
# and the change in energy over a move is its *velocity*. We estimate both from a table with a row for each move.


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
def heat_map(table, counts, ax, title, **look):
    labelled = {"annot": len(table) <= 10, "annot_kws": {"size": 10}}
    sns.heatmap(table, ax=ax, cbar=len(table) > 10, **labelled, **look)
    rows = [f"{state} ({moves:,.0f})" for state, moves in counts.sum(axis=1).items()]
    ax.set_yticks(np.arange(len(rows)) + 0.5, rows, rotation=0)
    ax.set(title=title, xlabel="to reasoning state", facecolor="#f2f2f2")
    ax.set_ylabel("from (number of moves)")
    ax.grid(False)


def chain(P, ax):
    for (start, end), chance in P.stack().items():
        if chance >= 0.02 and start != end:
            arrow = FancyArrowPatch((start, 0), (end, 0), shrinkA=14, shrinkB=14)
            arrow.set(connectionstyle="arc3,rad=-0.4", arrowstyle="-|>", alpha=0.7)
            arrow.set(mutation_scale=13, linewidth=0.3 + 4 * chance, color=plots.INK)
            ax.add_patch(arrow)
    colours = sns.color_palette("viridis", len(P))
    for state, colour in zip(P.index, colours, strict=True):
        ax.scatter(state, 0, s=600, color="white", edgecolors=[colour], linewidths=3)
        ax.text(state, 0, str(state), ha="center", va="center")
        ax.text(state, -0.3, f"stay\n{P.loc[state, state]:.0%}", ha="center", va="top")
    ax.set(xlim=(P.index.min() - 0.5, P.index.max() + 0.5), ylim=(-0.7, 0.9))
    ax.axis("off")


for run, P in first_only(probabilities).items():
    counts = by_pair(clustered[run], "size").fillna(0)
    velocity = velocities[run].where(counts >= FEW)
    reach = max(1e-9, velocity.abs().fillna(0).max(axis=None))
    figure = plots.new_figure(5.4)
    top, bottom = figure.subplots(2)
    title = "Probability of the move"
    heat_map(
        P.where(counts > 0), counts, top, title, fmt=".2f", cmap="Greys", vmin=0, vmax=1
    )
    title = "Mean change in energy"
    heat_map(
        velocity,
        counts,
        bottom,
        title,
        fmt="+z.2f",
        cmap="PRGn",
        vmin=-reach,
        vmax=reach,
    )
    plots.label_once(figure)
    caption = f"The moves of {run.label}. A blank cell is a move that no trace made or, below, that was made under {FEW} times."
    page.figure("transitions", figure, caption)

    figure = plots.new_figure(2.2)
    chain(P.fillna(0), figure.subplots())
    caption = "The same probabilities as a graph. Forward moves arch above and backward ones below. Moves under 2% are not drawn."
    page.figure("state_graph", figure, caption)
for run in clustered:
    of_run = f"for {run.label}."
    page.save(page.name_for("transitions", run), probabilities[run], f"Eq. 1 {of_run}")
    page.save(page.name_for("velocities", run), velocities[run], f"Velocities {of_run}")

# %% [markdown]
# A model that returned to an earlier kind of reasoning, say to recall another fact, would move backward. We count how often that happens.


# %%
def directions(steps):
    moves = moves_of(steps)
    return {
        "forward": (moves["to"] > moves["from"]).sum(),
        "staying": (moves["to"] == moves["from"]).sum(),
        "backward": (moves["to"] < moves["from"]).sum(),
        "mean change in energy": moves["velocity"].mean(),
    }


moved = page.each(directions, clustered)
page.table("directions", moved, "Moves from one step to the next, by direction.")

# %% tags=["hide-input"]
back = sum(row["backward"] for row in moved.values())
if total := back + sum(row["forward"] + row["staying"] for row in moved.values()):
    returning = f"Of {total:,} moves from one step to the next, {back or 'none'} return to an earlier reasoning state."
    if back < 0.01 * total:
        returning += " So the reasoning states are stages that a trace passes through once, in order."
    page.say(returning)
    page.summary(returning)

# %% [markdown]
# ## Is it a Markov chain?
#
# In a Markov chain the next reasoning state depends on the present one alone, so the one before should tell us nothing more. We measure what
# it does tell, in bits of conditional mutual information. Chance alone gives a little, which we find by shuffling.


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

caption = "What the previous reasoning state says about the next, beyond the present one. The p-values allow for a model's several runs, by Holm's method."
page.table("markov", memory, caption, digits=3)

# %% tags=["hide-input"]
lines = []
for name, own in by_model(memory).items():
    rejected = [run.dataset_title for run in own if own[run]["p, corrected"] < 0.05]
    if rejected:
        lines.append(
            f"- In {name}, the chain clearly has a memory on {in_words(rejected)}."
        )
    else:
        lines.append(f"- In {name}, no dataset shows a clear memory.")
if lines:
    extra = max(row["bits"] - row["bits, shuffled"] for row in memory.values())
    states = max(steps["state"].nunique() for steps in clustered.values())
    page.say("\n".join(lines))
    page.say(
        f"The memory is worth {extra:.2f} bits at most, of the {np.log2(states):.1f} that {states} reasoning states can hold. "
        "That is how much the paper's Markov chain leaves out."
    )
