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
# The paper's first research question (its 5.2) has three findings: reasoning states differ in energy, wrong traces have less energy at
# certain points, and each model has its own range. We draw its Figures 1 to 3 for our runs, then put a number on each finding.
#
# In the code, `choices` holds the runs and the method, and `page.each` applies a function to every run. [Edit the method](notebooks.md#change-the-method), and the results follow.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # number of reasoning states

# %% tags=["hide-input"]
from functools import partial

import numpy as np
import pandas as pd
import seaborn as sns
from sklearn.cluster import KMeans

import sare_utils as sare
from sare_utils.analysis import effect_sizes, paper_tables
from sare_utils.analysis.bootstrap import Bootstrap, clear, mean_draws, summarise
from sare_utils.analysis.energies import graded
from sare_utils.analysis.ranking import FEW, Ranking, has_few
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.store.comparing import by_model, first_only

choices = sare.Choices(globals())
page = sare.Page("04_profiles", choices)

# %% [markdown]
# ## Figures 1 to 3
#
# We give each step its reasoning state, as in [the last chapter](03_states.ipynb).

# %%
clusterer = KMeans(K, n_init=10, random_state=42)
choices.use(clusterer=clusterer)


def with_states(run):
    steps = sare.measured_steps(run, choices.analysis)
    return sare.find_states(steps, clusterer=clusterer)


clustered = page.each(with_states)
print(f"{sum(map(len, clustered.values())):,} steps in {len(clustered)} runs")

# %% [markdown]
# The boxes show the energy of each state. The violins split the same steps by whether their trace ended on the right answer.
# Any steps with far more energy than the rest lie above the frame, and count in every statistic.


# %% tags=["hide-input"]
def crop(steps, ax):
    """A few steps have several times the usual energy, and would flatten the rest."""
    least, low, high, most = steps["energy"].quantile([0, 0.25, 0.75, 1])
    if high > low:
        top = min(most, high + 4 * (high - low))
        ax.set_ylim(least - 0.05 * (top - least), top + 0.05 * (top - least))


def figure_for(runs, draws):
    """A column for each model, and a row for each way of drawing."""
    figure = plots.new_figure(0.8 + 1.7 * len(draws))
    grid = figure.subplots(len(draws), len(runs), sharey="col", squeeze=False)
    for run, column in zip(runs, grid.T, strict=True):
        for draw, ax in zip(draws, column, strict=True):
            draw(clustered[run], ax)
        column[0].set_title(run.model_title, fontsize="medium")
        crop(clustered[run], column[0])
    plots.label_once(figure)
    return figure


def show_by_dataset(*draws):
    """The paper's three datasets come first, under its numbers."""
    numbers, datasets = paper_tables.FIGURE_OF, {}
    for run in sorted(clustered, key=lambda run: numbers.get(run.dataset, 4)):
        datasets.setdefault(run.dataset_title, []).append(run)
    unused = dict(numbers)
    for title, runs in datasets.items():
        name = f"figures_1_to_3-{title}"
        caption = f"Energy by state on {title}. Each model has its own scale. Dashed lines are quartiles."
        if number := unused.pop(runs[0].dataset, None):
            name, caption = f"figure_{number}", f"Figure {number}, re-run. {caption}"
        page.figure(name, figure_for(runs, draws), caption)


# %%
def boxes(steps, ax):
    look = {"color": plots.GREEN, "fill": False, "fliersize": 1.5}
    sns.boxplot(steps, x="state", y="energy", ax=ax, **look)


def violins(steps, ax):
    known = graded(steps)
    if len(known):
        sns.violinplot(
            known,
            x="state",
            y="energy",
            order=np.unique(steps["state"]),
            hue=plots.outcomes(known),
            hue_order=["right", "wrong"],
            palette=plots.OUTCOMES,
            split=True,
            inner="quart",
            cut=0,
            density_norm="width",
            linewidth=0.6,
            ax=ax,
        )


show_by_dataset(boxes, violins)

# %% [markdown]
# ## Finding 1: do the states differ?
#
# We ask what share of the variance in energy lies between the states. This effect size is called $\eta^2$:
#
# $$
# \eta^2 = \frac{\sum_s p_s \, (\bar E_s - \bar E)^2}{\operatorname{Var}(E)},
# $$
#
# where state $s$ holds a share $p_s$ of the steps, and has a mean energy of $\bar E_s$.
#
# The steps of one trace are not independent, so every interval on this page comes from resampling whole traces. Below, `mean` returns
# an array: the mean on the data, and then on each of 2,000 resamples. `summarise` turns such *draws* into a value and a 95% interval.


# %%
def share_between_states(steps, column):
    mean, E = Bootstrap(steps).mean, steps[column]
    overall, between = mean(E), 0
    for state in steps["state"].unique():
        inside = steps["state"] == state
        gap = np.nan_to_num(mean(E, where=inside) - overall)  # 0 if none is drawn
        between += mean(inside) * gap**2
    variance = mean(E**2) - overall**2
    return between / variance.clip(1e-12)


for steps in first_only(clustered).values():
    ours = share_between_states(steps, "energy")
    page.compare("share of variance", ours, effect_sizes.share_between_states(steps))

# %% [markdown]
# A step's length also sways its energy, so we ask again of what is left after fitting a curve in length. A few outlying steps can swell
# a variance, so we also ask it of energy's ranks.


# %%
def variance_shares(steps):
    means = steps.groupby("state")["energy"].mean()
    share = partial(share_between_states, steps)
    return {
        "energy": summarise(share("energy")),
        "length taken out": summarise(share("energy_beyond_length")),
        "ranks": summarise(share("energy_rank")),
        "by chance": (len(means) - 1) / (len(steps) - 1),
        "lowest state": means.idxmin(),
        "highest state": means.idxmax(),
    }


shares = page.each(variance_shares, clustered)
caption = "The share of the variance between states, and the states of extreme mean."
page.table("variance_shares", shares, caption)

# %%
page.verdict("non_uniform", clustered, statistic=share_between_states)

# %% tags=["hide-input"]
on_ranks = []
for name, own in by_model(clustered).items():
    draws = [share_between_states(steps, "energy_rank") for steps in own.values()]
    on_ranks.append(f"{summarise(mean_draws(draws))} in {name}")
if on_ranks:
    page.headline(
        "A few outlying steps can swell a variance, and so hide a difference between states. "
        f"On the ranks of energy, the share of variance between states is {in_words(on_ranks)}."
    )

# %% [markdown]
# The paper also expects the first and the last state to hold the extremes. Of a run's highest and lowest mean energy, we count the share
# that falls in one of those two. The control is the same share with the energies shuffled, since a small state's mean strays furthest.


# %%
def extremes_at_the_ends(steps, column):
    mean, states = Bootstrap(steps).mean, np.unique(steps["state"])
    means = [mean(steps[column], where=steps["state"] == state) for state in states]
    extremes = states[[np.nanargmin(means, axis=0), np.nanargmax(means, axis=0)]]
    return np.isin(extremes, [states[0], states[-1]]).mean(axis=0)


for steps in first_only(clustered).values():
    ours = extremes_at_the_ends(steps, "energy")
    page.compare("share of extremes", ours, effect_sizes.extremes_at_the_ends(steps))
page.verdict("extremes", clustered, statistic=extremes_at_the_ends)

# %% [markdown]
# ## Finding 2: do wrong traces end on less energy?
#
# Draw one wrong trace and one right trace. How often does the wrong one's last step have the lower energy? That chance is the AUROC,
# and the finding predicts more than 0.5.
#
# The paper leaves open whether the last step includes the final-answer line, so we also measure it without.


# %%
def low_energy(traces, columns):
    traces = traces.dropna(subset=columns)
    scores = {column: -traces[column] for column in columns}
    return Ranking(~traces["correct"], scores, groups=traces["problem_id"])


def low_endings(steps, columns):
    return low_energy(graded(steps).groupby("id").tail(1), columns)


both = {"energy": "energy", "energy_beyond_length": "length taken out"}
ways = dict(both)
if choices.analysis.is_papers_energy:  # the only one that is stored without that line
    ways["energy_without_answer"] = "answer line left out"


def aurocs(ranking):
    return {ways[column]: ranking.estimate(column) for column in ranking.scores}


endings = page.each(lambda steps: low_endings(steps, list(ways)), clustered)
caption = "The AUROC of low energy in the last step, with 95% intervals."
page.table("last_step", page.each(aurocs, endings), caption)

# %% [markdown]
# The verdict rests on the mean over a model's runs.


# %%
def mean_aurocs(rankings):
    return {
        way: summarise(mean_draws(r.draws(column) for r in rankings.values()), null=0.5)
        for column, way in ways.items()
    }


counted = page.counted(endings)
means = page.each(mean_aurocs, by_model(counted))
page.table("last_step_means", means, "The AUROCs, as means over each model's runs.")

# %%
for run in first_only(counted):
    ours = low_endings(clustered[run], ["energy"]).draws("energy")
    library = effect_sizes.low_endings(clustered[run], ["energy"]).draws("energy")
    page.compare("AUROC of the last step", ours, library)
page.verdict("low_endings", clustered, statistic=low_endings)


# %% [markdown]
# A mean can hide a split among datasets, so we also ask where the difference is clear, and in which direction.
# `clear` allows for the number of tests, by Holm's method.


# %%
def sides(estimates):
    found = clear(estimates)
    less = [test for test, auroc in found.items() if auroc.value > 0.5]
    more = [test for test, auroc in found.items() if auroc.value < 0.5]
    return less, more


def where_clear(rankings):
    row = {}
    for column, way in both.items():
        tests = {run.dataset_title: rankings[run].estimate(column) for run in rankings}
        less, more = sides(tests)
        row[f"less ({way})"] = in_words(less, none="none")
        row[f"more ({way})"] = in_words(more, none="none")
    return row


caption = "The datasets on which wrong traces clearly end on less, or more, energy."
page.table("last_step_clear", page.each(where_clear, by_model(counted)), caption)

# %% [markdown]
# The paper also sees the gap in some states before the end. We repeat the test in every state that holds enough right and wrong traces,
# on each trace's mean energy there.


# %%
def within_states(steps):
    rows = {}
    for state, own in graded(steps).groupby("state"):
        traces = own.groupby(["id", "problem_id", "correct"])[list(both)].mean()
        traces = traces.reset_index()
        if not has_few(~traces["correct"]):
            rows[state] = aurocs(low_energy(traces, list(both)))
    return rows


by_state = {
    run: rows for run, rows in page.each(within_states, clustered).items() if rows
}
of_energy = {
    run: {f"state {state}": row["energy"] for state, row in rows.items()}
    for run, rows in by_state.items()
}
order = [f"state {state}" for state in sorted(set().union(*by_state.values()))]
figure = plots.interval_panels(
    plots.by_dataset(of_energy), rows=order, label="AUROC of low energy", null=0.5
)
caption = f"Right of the dashed line, wrong traces have less energy. A state needs {FEW} right and {FEW} wrong traces."
page.figure("low_energy_by_state", figure, caption)

# %% tags=["hide-input"]
lines, every_test = [], {}
for name, own in by_model(by_state).items():
    tests = {
        (run, f"state {state}"): row for run in own for state, row in own[run].items()
    }
    every_test |= tests
    less, more = sides({test: row["energy"] for test, row in tests.items()})
    net_less, net_more = sides(
        {test: row["length taken out"] for test, row in tests.items()}
    )
    lines.append(
        f"- In {name}, of {len(tests)} states tested, wrong traces have clearly less energy in {len(less)} "
        f"and clearly more in {len(more)}. With length taken out, the counts are {len(net_less)} and {len(net_more)}."
    )
page.save(
    "low_energy_by_state", every_test, "The AUROC of low energy within each state."
)
page.say("\n".join(lines))

# %% [markdown]
# ## Finding 3: does each model have its own range?
#
# Energy is a sum over layers, so a deeper model has more terms to add. The last column allows for that.


# %%
def energy_range(steps):
    E, terms = steps["energy"], len(steps["depth_profile"].iloc[0])
    return {
        "5th percentile": E.quantile(0.05),
        "mean": E.mean(),
        "95th percentile": E.quantile(0.95),
        "terms": terms,
        "mean term": E.mean() / terms,
    }


of_model = {name: pd.concat(own.values()) for name, own in by_model(clustered).items()}
ranges = page.each(energy_range, of_model)
page.table("energy_ranges", ranges, "A step's energy, over all of a model's runs.", 3)

# %% [markdown]
# The models differ if the ratio between their mean energies is greater than that between one model's datasets.

# %%
page.verdict("model_ranges", clustered)

# %% tags=["hide-input"]
if of_model:
    figure = plots.new_figure(3.3)
    left, right = figure.subplots(1, 2)
    plots.depth_profiles(of_model, first_layer=choices.analysis.first_layer, ax=right)
    for row, (steps, line) in enumerate(
        zip(of_model.values(), right.lines, strict=True)
    ):
        least, low, high, most = steps["energy"].quantile([0, 0.05, 0.95, 1]).clip(1e-6)
        left.hlines([row, row], [least, low], [most, high], line.get_color(), lw=[1, 7])
    printed = paper_tables.ENERGY_RANGES
    for row, (low, high) in enumerate(printed.values(), len(of_model)):
        left.hlines(row, low, high, plots.GREY, lw=7)
    names = [*of_model, *(f"{name}, as printed" for name in printed)]
    left.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    left.set(xscale="log", xlabel="energy of a step")
    plots.plain_log(left.xaxis)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    page.figure(
        "energy_ranges",
        figure,
        "Left: our thick bars span the 5th to the 95th percentile, and the thin ones every step. "
        "Right: the median term of the paper's energy at each depth, in a band of the same percentiles.",
    )
    page.say(
        f"Mean energy here is {span(row['mean'] for row in ranges.values())}. The paper's three models "
        f"span {span(np.ravel(list(printed.values())), '.1f')} between them. "
        "The further apart those are, the less our results say about theirs."
    )
