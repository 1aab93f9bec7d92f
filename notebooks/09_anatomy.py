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
# # What does energy measure?
#
# The paper reads a step's [energy](glossary.md#energy) as the effort that the model spends on it. This chapter takes that number apart.
# It changes one word, follows the energy to single tokens, and asks how much is left when the text is nonsense or the model is untrained.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # reasoning states

# %% tags=["hide-input"]
from itertools import permutations
from textwrap import fill

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import scale

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.bootstrap import Estimate, clear
from sare_utils.analysis.effect_sizes import spearman
from sare_utils.analysis.energies import beyond_length
from sare_utils.analysis.jackknife import jackknife
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.columns import OUTSIZED
from sare_utils.errors import CannotCompute
from sare_utils.runs.showcase import opening_traces
from sare_utils.store.comparing import by_model, first_of_each_model, first_only

choices = sare.Choices(globals())
page = sare.Page("09_anatomy", choices)


def studied(table):
    """A table that needed the live model: one for each model, or else a recorded one."""
    found = {run: run.extra(table) for run in choices.runs}
    found = {run: rows for run, rows in found.items() if rows is not None and len(rows)}
    if found:
        return first_of_each_model(found)
    needs = f"> This section needs the table `{table}`, which the model makes when a run is given the setting `study`, as in `--study 32`."
    try:
        run, rows = choices.studied(table)
    except sare.SareError:
        page.say(f"{needs} No run has it.")
        return {}
    page.say(
        f"{needs} Your runs lack it, so this is from a recorded run of {run.label}."
    )
    return {run: rows}


def with_steps(table):
    """The same, beside what the run measured for those steps."""
    return {
        run: run.steps.merge(rows, on=["id", "step"], suffixes=("", "_studied")).merge(
            run.traces[["id", "problem_id"]]
        )
        for run, rows in studied(table).items()
    }


def say_list(lines):
    if lines := list(lines):
        page.say("\n".join(f"- {line}" for line in lines))


def sample_sizes(tables):
    return in_words(
        f"{len(steps)} steps in {steps['id'].nunique()} traces of {run.label}"
        for run, steps in tables.items()
    )


def stacked(tables, height, columns=1, **sharing):
    """A figure with a row of panels for each model."""
    figure = plots.new_figure(0.9 + height * len(tables))
    if not tables:
        return figure, []
    return figure, figure.subplots(len(tables), columns, squeeze=False, **sharing)


def sign(estimate):
    """+1 or -1 if the interval lies above or below 0, and else 0."""
    return int(estimate.low > 0) - int(estimate.high < 0)


answer = []  # the chapter's opening, which each section adds to

# %% [markdown]
# ## Change one word
#
# A *minimal pair* is two texts that differ in one place. Here the model reads the first step of a sum about a farmer's cows:
#
# > Step 1: Identify the number of cows **in the** first field, which is **12**.
#
# Three variants change the words and leave the work as it was. Two more state a false number. A measure of effort should barely notice the first kind of change.
#
# The table also watches for an [outsized token](glossary.md#outsized-token): one whose [hidden state](glossary.md#hidden-state), in some layer,
# is over 6 times as long as that of the step's median token. [Sun et al. (2024)](references.md) describe such *massive activations* in many models.

# %% tags=["hide-input"]
pairs = studied("minimal_pairs")
columns = {
    "energy": "energy",
    "norm_ratio": "longest hidden state, over the median",
    "energy_trimmed": "energy without outsized tokens",
    "energy_unit": "energy with all tokens scaled to length 1",
}
page.table(
    "minimal_pairs",
    {
        (
            run.model_title,
            row["words"] + ("" if row["is_true"] else ", false number"),
        ): {title: row[column] for column, title in columns.items()}
        for run, rows in pairs.items()
        for row in rows.to_dict("records")
    },
    "Six variants of one step, and the energy that each model gives them.",
)
if not choices.analysis.is_papers_energy:
    page.say(
        "> You chose another energy. It is used to split the variance and to test early exit. The other sections take apart the paper's own."
    )

# %% [markdown]
# Energy splits exactly among a step's tokens. Scale two adjacent layers' centred [Gram matrices](glossary.md#gram-matrix) to norm 1, and call them $A$ and $B$.
# Then $1 - \mathrm{CKA} = \tfrac12 \sum_{ij} (A_{ij} - B_{ij})^2$, and token $i$'s *share* is row $i$ of that sum, added up over the layers.

# %% tags=["hide-input"]
figure, grid = stacked(pairs, 1.9, sharey=True)
for (ax,), (run, rows) in zip(grid, pairs.items(), strict=True):
    true = rows[rows["is_true"]].set_index("words")
    bars, dots = true.loc["in the"], true.loc["in that"]
    assert np.isclose(bars["energy_shares"].sum(), bars["energy"], rtol=1e-3)
    places, tokens = range(len(bars["tokens"])), [t.strip() for t in bars["tokens"]]
    ax.bar(places, bars["energy_shares"], color=plots.GREEN, label="with “in the”")
    if len(dots["tokens"]) == len(tokens):
        look = {"color": plots.INK, "label": "with “in that”"}
        ax.plot(places, dots["energy_shares"], ".", **look)
    ax.set_xticks(places, tokens, rotation=90)
    ax.set(title=run.model_title, ylabel="share of the energy")
    ax.grid(False, axis="x")
plots.label_once(figure)
caption = "Each token's share of the step's energy, on one scale for all models. A blank label is a space."
page.figure("token_shares", figure, caption)

lines, swayed = [], []
for run, rows in pairs.items():
    true, false = (rows[rows["is_true"] == t].set_index("words") for t in (True, False))
    low, high = (true.loc[end] for end in true["energy"].agg(["idxmin", "idxmax"]))
    falsehood = (false["energy"] / true["energy"] - 1).dropna()
    line = (
        f"In **{run.model_title}**, the wording moves energy by {high['energy'] / low['energy'] - 1:.0%}, "
        f"from {low['energy']:.3f} with “{low.name}” to {high['energy']:.3f} with “{high.name}”. "
        f"A false number moves it by {span(falsehood, '+.1%')}. "
    )
    token = high["tokens"][high["largest_token"]].strip() or "a space"
    if high["norm_ratio"] > OUTSIZED:
        line += (
            f"With “{high.name}”, the hidden state of “{token}” grows to {high['norm_ratio']:.0f} times the median at layer {high['largest_at_layer']}. "
            f"Without outsized tokens, that step's energy is {high['energy_trimmed']:.2f}."
        )
    else:
        line += f"The longest hidden state is at most {true['norm_ratio'].max():.1f} times the median."
    lines.append(line)
    if high["energy"] / low["energy"] - 1 > max(0.1, falsehood.abs().max()):
        swayed.append(run.model_title)
say_list(lines)
if swayed:
    reading = f"So in {in_words(swayed)}, a harmless change of words moves energy by over 10%, and by more than a false number does."
else:
    reading = "So no harmless change of words here moves energy both by over 10% and by more than a false number does."
if pairs:
    page.say(
        f"{reading} One sentence shows what can happen, and not how often it does. For that we turn to whole runs."
    )

# %% [markdown]
# ## Which tokens carry the energy?
#
# If energy marks where a step is worked out, the numbers and operators should hold more than their share of it.
# We sort the tokens of a run's first 30 right and 30 wrong traces into five kinds, and divide each kind's share of the energy by its share of the tokens. An even spread gives 1.


# %%
def kinds(tokens):
    text = tokens["token"]
    so_far = text.groupby([tokens["id"], tokens["step"]]).transform(
        lambda own: own.astype(object).cumsum()
    )
    rules = {
        "“Step N:”": so_far.str.fullmatch(r"\s*Step\s*\d*:?"),
        "words": text.str.contains(r"[A-Za-z]"),
        "numbers": text.str.contains(r"\d"),
        "operators": text.str.contains(r"[=+*/×÷-]"),  # noqa: RUF001
    }
    return np.select(list(rules.values()), list(rules), "spaces and punctuation")


def against_an_even_spread(tokens):
    even = tokens.groupby(["id", "step"])["energy_share"].transform("mean")
    totals = tokens[["energy_share"]].assign(even=even).groupby(kinds(tokens)).sum()
    return totals["energy_share"] / totals["even"]


def of_first_traces(run, tokens):
    first = opening_traces(run)
    return tokens[tokens["id"].isin(first["id"])].dropna(subset="energy_share")


tokens = {run: run.extra("tokens") for run in choices.runs}
tokens = first_of_each_model({r: t for r, t in tokens.items() if t is not None})
tokens = {run: of_first_traces(run, own) for run, own in tokens.items()}
tokens = {run: own for run, own in tokens.items() if len(own)}
loads = page.each(against_an_even_spread, tokens)
caption = "The energy that each kind of token holds, as a multiple of an even spread within its step."
page.table("token_kinds", loads, caption)

# %% tags=["hide-input"]
lines = []
for run, load in loads.items():
    shares = tokens[run].groupby(["id", "step"])["energy_share"]
    top = (shares.max() / shares.sum()).rename("top").reset_index().merge(run.steps)
    spiked = top["norm_ratio"] > OUTSIZED
    line = (
        f"In **{run.label}** ({len(tokens[run]):,} tokens in {top['id'].nunique()} traces), the heaviest kind is {load.idxmax()}, at {load.max():.2f}. "
        f"In the median step, the heaviest single token holds {top['top'].median():.0%} of the energy, where an even spread would give it {(1 / top['n_tokens']).median():.0%}."
    )
    if spiked.any():
        line += f" Where a token is outsized, in {spiked.sum()} of these {len(top)} steps, it holds {top['top'][spiked].median():.0%}."
    lines.append(line)
say_list(lines)
arithmetic = {run: load.filter(["numbers", "operators"]) for run, load in loads.items()}
if arithmetic := {run: load for run, load in arithmetic.items() if len(load) == 2}:
    if heavy := [run.model_title for run, load in arithmetic.items() if load.min() > 1]:
        reading = f"So in {in_words(heavy)}, energy leans toward the arithmetic: numbers and operators both hold more than an even share."
    else:
        reading = "So energy does not gather on the arithmetic: no model gives both numbers and operators more than an even share."
    page.say(
        f"{reading} A large share says that a token changes its place among the others from layer to layer. It does not say why."
    )
if not loads:
    page.say(
        "> This section needs a run's table of tokens. `sare.add_energies(run)` adds it."
    )

# %% [markdown]
# ## Why do steps differ in energy?
#
# Four things could explain why one step has more energy than another: its length, an outsized token, its position in the trace, and its
# [reasoning state](glossary.md#reasoning-state), which is the paper's name for the kind of step that it is.
#
# These overlap, since late steps are often long, for example. So we add them to a linear regression in every possible order, and credit each with
# the variance that it adds on average. That is its *Shapley share*.


# %%
def causes(steps):
    log_length, ratio = np.log(steps["n_tokens"]), steps["norm_ratio"]
    is_last = steps["step"] == steps.groupby("id")["step"].transform("max")
    return {
        "length": np.column_stack([log_length, log_length**2]),
        "outsized token": np.column_stack(
            [ratio > OUTSIZED, np.log(ratio.clip(lower=OUTSIZED))]
        ),
        "position": pd.get_dummies(steps["step"].clip(upper=8)).assign(last=is_last),
        "reasoning state": pd.get_dummies(steps["state"]),
    }


def shapley_shares(groups, values):
    """Each group of columns' share of the variance of `values`, and what it explains alone."""
    owner = np.concatenate([[name] * np.shape(X)[1] for name, X in groups.items()])
    C = np.cov(np.column_stack([*groups.values(), values]).astype(float).T)

    def explained(names):
        used = np.flatnonzero(np.isin(owner, names))
        weights = np.linalg.lstsq(C[np.ix_(used, used)], C[used, -1], rcond=1e-10)[0]
        return weights @ C[used, -1] / C[-1, -1]

    orders, shares = list(permutations(groups)), dict.fromkeys(groups, 0.0)
    for order in orders:
        for place, name in enumerate(order):
            added = explained(order[: place + 1]) - explained(order[:place])
            shares[name] += added / len(orders)
    assert np.isclose(sum(shares.values()), explained(list(groups)))
    alone = {name: explained([name]) for name in groups}
    return pd.DataFrame({"share": shares, "alone": alone})


def split_by_cause(run):
    steps = sare.measured_steps(run, choices.analysis)
    if len(steps) < 200:
        raise CannotCompute(f"a fair split needs 200 steps, and there are {len(steps)}")
    steps = sare.find_states(steps, choices.analysis.K, choices.analysis.clusterer)
    return shapley_shares(causes(steps), steps["energy"])


with_ratios = {run: run for run in choices.runs if "norm_ratio" in run.steps}
by_cause = page.each(split_by_cause, with_ratios)
measured = {run: sare.measured_steps(run, choices.analysis) for run in by_cause}
page.table(
    "variance_alone",
    {run: 100 * split["alone"] for run, split in by_cause.items()},
    "The percentage of the variance in steps' energy that each cause explains alone.",
    digits=0,
)

# %% [markdown]
# The same variance also splits by depth. Energy is a sum with one term for each pair of adjacent layers, and a term's share is its covariance with that sum.
# The first and last terms border the model's input and output, where a layer's job is partly to change format.


# %%
def split_by_depth(steps):
    terms = np.stack(steps["depth_profile"]).astype(float)
    total = terms.sum(axis=1) - terms.sum(axis=1).mean()
    shares = total @ terms / (total @ total)
    assert np.isclose(shares.sum(), 1)
    if len(shares) < 3:
        raise CannotCompute("it needs three pairs of layers")
    return {
        "first pair": shares[0],
        "last pair": shares[-1],
        "all between": shares[1:-1].sum(),
    }


by_depth = page.each(split_by_depth, measured)
caption = "The percentage of that variance that comes from each depth. A term that falls when the rest rise has a negative share."
page.table(
    "variance_by_depth",
    {run: 100 * pd.Series(row) for run, row in by_depth.items()},
    caption,
    digits=0,
)

# %% tags=["hide-input"]
shares = {run: split["share"] for run, split in by_cause.items()}
figure = plots.new_figure(1.3 + 0.65 * len(shares))
if shares:
    ax = figure.subplots()
    names = [f"{run.label}, {len(measured[run]):,} steps" for run in shares]
    names = [fill(name, 24, max_lines=3) for name in names]
    table = 100 * pd.DataFrame(list(shares.values()), names)
    table["unexplained"] = 100 - table.sum(axis=1)
    colours = ["#56b4e9", "#ca9161", plots.PURPLE, plots.GREEN, "#dddddd"]
    table.plot.barh(stacked=True, ax=ax, color=colours, width=0.7, legend=False)
    for bars in ax.containers:
        labels = [f"{x:.0f}" if x >= 6 else "" for x in bars.datavalues]
        ax.bar_label(bars, labels, label_type="center")
    ax.set(xlim=(0, 100), xlabel="share of the variance in energy (%)")
    ax.invert_yaxis()
    ax.grid(False)
    plots.label_once(figure)
caption = "Shapley shares of the variance in steps' energy. The paper's reasoning states are green."
page.figure("variance", figure, caption)
page.save("variance", shares, caption, digits=3)
if lacking := [run for run in choices.runs if run not in with_ratios]:
    page.say(
        f"*{len(lacking)} of the {len(choices.runs)} runs have no record of outsized tokens, and are left out. "
        "`sare.add_energies(run)` adds what they lack.*"
    )

# %% [markdown]
# An outsized token can be set off by particular words. We search half of each run's traces for the two-word phrase whose presence says most
# about a step's energy, once length is allowed for. Then we measure it on the other half.


# %%
def telling_phrase(steps):
    finder = CountVectorizer(token_pattern=r"[a-z]+", ngram_range=(2, 2), binary=True)
    is_searched = pd.factorize(steps["problem_id"])[0] % 2 == 0
    searched, tested = steps[is_searched], steps[~is_searched]
    try:
        has = finder.set_params(min_df=10, max_df=0.9).fit_transform(searched["text"])
    except ValueError as error:
        raise CannotCompute("no phrase occurs often enough") from error
    rate, E = np.ravel(has.mean(axis=0)), scale(searched["energy_beyond_length"])
    best = np.argmax((E @ has) ** 2 / (rate * (1 - rate)))
    found = finder.transform(tested["text"])[:, best].toarray().ravel() > 0
    if found.all() or not found.any():
        raise CannotCompute("its phrase does not divide the other half of the traces")
    return {
        "phrase": f"“{finder.get_feature_names_out()[best]}”",
        "steps with it": f"{found.sum():,} of {len(found):,}",
        "mean energy with it": tested["energy"][found].mean(),
        "without it": tested["energy"][~found].mean(),
        "share of variance": np.corrcoef(found, tested["energy"])[0, 1] ** 2,
    }


phrases = page.each(telling_phrase, first_of_each_model(measured))
page.table(
    "phrases",
    phrases,
    "The most telling phrase, on traces that the search did not see.",
)

# %% tags=["hide-input"]
lines, leaders = [], []
for name, own in by_model(shares).items():
    table, steps = pd.DataFrame(list(own.values())), [measured[run] for run in own]
    leader = table.mean().idxmax()
    spiked = span(((s["norm_ratio"] > OUTSIZED).mean() for s in steps), ".1%")
    line = (
        f"In **{name}**, the largest share goes to {leader.replace('outsized', 'an outsized')} ({span(table[leader], '.0%')}). "
        f"Reasoning states get {span(table['reasoning state'], '.0%')}, and {span(1 - table.sum(axis=1), '.0%')} is unexplained. "
        f"Energy's rank correlation with length is {span(spearman(s['energy'], s['n_tokens']) for s in steps)}, and {spiked} of steps have an outsized token."
    )
    if ends := [1 - by_depth[run]["all between"] for run in own if run in by_depth]:
        line += f" The first and last pairs of layers supply {span(ends, '.0%')} of the variance."
    lines.append(line)
    cause = {"length": "step length", "outsized token": "outsized tokens"}.get(
        leader, leader
    )
    leaders.append(f"{cause} in {name} ({table[leader].mean():.0%})")
say_list(lines)
if leaders:
    states = span((row["reasoning state"] for row in shares.values()), ".0%")
    headline = (
        f"Of four causes tried, the largest share of the variance in steps' energy goes to {in_words(leaders[:2])}. "
        f"The paper's reasoning states explain {states}."
    )
    page.headline(headline)
    answer.append(headline)

# %% [markdown]
# ## What is left without meaning, or without training?
#
# A *null model* removes the thing that energy is meant to measure. We use two, on the same steps as the real model.
#
# - **Shuffled tokens.** Each step keeps its tokens, in a random order, so there is no reasoning to follow.
# - **Untrained weights.** The text is kept, and the model is given the random weights that it would have before training.
#
# If a null model ranks the steps as the real one does, then that ranking needs no reasoning. Length alone could make them agree, so we also
# correlate what is left of the ranks once a cubic in the rank of length is taken out. The intervals in this chapter are 95%, from leaving out one trace at a time (a *jackknife*).


# %%
def rank_correlations(steps, target, columns):
    """Of each column with the target, as measured and with length taken out of both."""

    def fisher_z(rows):  # on this scale, an interval cannot pass -1 or 1
        ranks = rows[[target, *columns]].rank()
        cubic = np.vander(rows["n_tokens"].rank(pct=True), 4)
        rest = ranks - cubic @ np.linalg.lstsq(cubic, ranks)[0]
        tables = {MEASURED: ranks, ADJUSTED: rest}
        found = {
            how: table.corr()[target].drop(target) for how, table in tables.items()
        }
        return np.arctanh(0.999999 * pd.concat(found))

    steps = steps[["problem_id", "n_tokens", target, *columns]]
    estimates = jackknife(fisher_z, steps)
    return {key: Estimate(*np.tanh(z[:3]), z.p) for key, z in estimates.items()}


def against_null(steps):
    steps = steps.assign(gap=steps["energy_studied"] - steps["energy"])
    gap = jackknife(lambda rows: {"gap": rows["gap"].mean()}, steps)["gap"]
    correlations = rank_correlations(steps, "energy", ["energy_studied"])
    return {
        "real energy": steps["energy"].mean(),
        "null minus real": gap,
        "rank correlation": correlations[MEASURED, "energy_studied"],
        "with length taken out": correlations[ADJUSTED, "energy_studied"],
    }


MEASURED, ADJUSTED = "as measured", "length taken out"
NULLS = {"shuffled": "shuffled tokens", "untrained": "untrained weights"}
null_steps = {table: with_steps(table) for table in NULLS}
nulls = {}
for table, tables in null_steps.items():
    for run, row in page.each(against_null, tables).items():
        nulls.setdefault(run, {})[NULLS[table]] = row
page.table(
    "null_models",
    {(run.model_title, name): row for run in nulls for name, row in nulls[run].items()},
    f"Mean energy, and each null model against the real one. From {sample_sizes(null_steps['shuffled'])}.",
)

# %% tags=["hide-input"]
both = [run for run in null_steps["shuffled"] if run in null_steps["untrained"]]
figure, grid = stacked(both, 1.9, columns=2, sharex=True, sharey=True)
for row, run in zip(grid, both, strict=True):
    for ax, (table, name) in zip(row, NULLS.items(), strict=True):
        steps = null_steps[table][run]
        look = {"s": 14, "alpha": 0.7, "lw": 0, "color": plots.GREEN}
        ax.scatter(steps["energy"], steps["energy_studied"], **look)
        ax.axline((0, 0), slope=1, color=plots.GREY, linestyle="--", linewidth=1)
        ax.set(title=f"{run.model_title}\n{name}")
        ax.set(xlabel="the step's real energy", ylabel="its null energy")
plots.label_once(figure)
caption = (
    "Each dot is a step. On the dashed line, the null model gives the real energy."
)
page.figure("null_models", figure, caption)


lines = []
for run, own in nulls.items():
    for name, row in own.items():
        gap, rest = row["null minus real"], row["with length taken out"]
        level = {1: "higher", -1: "lower", 0: "not clearly different"}[sign(gap)]
        order = {
            1: "they still agree",
            -1: "they disagree",
            0: "no clear agreement is left",
        }
        lines.append(
            f"**{run.model_title}**, {name}: energy is {level} ({gap.value / row['real energy']:+z.0%}). "
            f"The real and null rankings correlate at {row['rank correlation'].value:z.2f}. With length taken out, {order[sign(rest)]} ({rest.value:z.2f})."
        )
say_list(lines)
for run, own in first_only(nulls).items():
    if len(own) == len(NULLS):
        real = own["shuffled tokens"]["real energy"]
        gaps = [row["null minus real"] for row in own.values()]
        if unmoved := [
            name for name, gap in zip(own, gaps, strict=True) if sign(gap) >= 0
        ]:
            reading = f"high energy is not by itself a sign of reasoning: it does not clearly fall with {' or with '.join(unmoved)}"
        else:
            reading = "energy needs both meaningful text and a trained model, as a measure of effort should: both null models have less"
        page.say(f"So in {run.model_title}, {reading}.")
        answer.append(
            f"In {run.model_title}, real steps have a mean energy of {real:.2f}. Shuffling their tokens gives {real + gaps[0].value:.2f}, "
            f"and an untrained model gives {real + gaps[1].value:.2f}."
        )

# %% [markdown]
# ## The three measures that the paper rejects
#
# The paper's section 4.2 argues against three other ways to measure change between layers, and tries none of them. [Chapter 2](02_energy.ipynb) shows a made-up case
# in which each fails. Here they are on real steps, each summed over the same pairs of layers as energy.
#
# - **Eigenvalues.** One minus the cosine between the sorted eigenvalues of two layers' centred Gram matrices. This is what $1 - \mathrm{CKA}$ would be if the eigenvectors never turned, so it cannot exceed energy.
# - **Token JSD.** The Jensen-Shannon divergence between two layers' predictions of the next token. A layer's prediction is what the output layer makes of its hidden state (the *logit lens*).
#   That is costly, so we average over 8 evenly spaced tokens of a step, which adds noise and lowers its correlations.
# - **Cluster JSD.** The same divergence between a step's soft memberships of the reasoning states, found afresh at each layer. The paper objects that the clusters of two layers do not correspond, so we also pair them up first, by the Hungarian method.

# %%
REJECTED = {
    "eigenvalues": "eigenvalues",
    "token_jsd": "token JSD",
    "cluster_jsd": "cluster JSD",
    "cluster_jsd_matched": "cluster JSD, paired up",
}
others = with_steps("other_measures")
agreements = page.each(lambda s: rank_correlations(s, "energy", list(REJECTED)), others)
page.table(
    "rejected_measures",
    {
        (run.model_title, name): {
            "with energy": found[MEASURED, column],
            "with energy, length taken out": found[ADJUSTED, column],
            "with length": spearman(others[run][column], others[run]["n_tokens"]),
        }
        for run, found in agreements.items()
        for column, name in REJECTED.items()
    },
    f"Rank correlations of each rejected measure. From {sample_sizes(others)}.",
)

# %% tags=["hide-input"]
lines, closest = [], []
for run, found in agreements.items():
    plain = pd.Series({c: found[MEASURED, c].value for c in REJECTED}).dropna()
    best, steps = plain.idxmax(), others[run]
    closest.append(plain[best])
    lines.append(
        f"In **{run.model_title}**, the closest to energy is {REJECTED[best]}, at {found[MEASURED, best]}. "
        f"The change of eigenvalues makes up {(steps['eigenvalues'] / steps['energy']).median():.0%} of the median step's energy, "
        "and the turning of eigenvectors the rest. "
        f"Pairing up the clusters removes {1 - steps['cluster_jsd_matched'].sum() / steps['cluster_jsd'].sum():z.0%} of their divergence."
    )
say_list(lines)
if closest and max(closest) < 0.9:
    page.say(
        "So none of the three ranks the steps just as energy does: no correlation reaches 0.9. The choice of measure can change a result. "
        "These few traces cannot say which measure would find wrong answers best."
    )
elif closest:
    page.say(
        "So a rejected measure can rank the steps much as energy does, with a correlation of 0.9 or more. There, the choice of CKA matters little."
    )

# %% [markdown]
# ## Could a step exit early?
#
# *Early exit* saves time by skipping a model's last layers once its prediction is settled. The paper suggests that a step's
# [depth profile](glossary.md#depth-profile), the list of its energy's terms, could show which steps "stabilize quickly".
#
# A token's *exit layer* is the first from which the logit lens names the same next token as the whole model does, and goes on doing so. We average it over a step's tokens.
# If the paper is right, a step exits later when it has more energy, or when its energy lies deeper in the model.
# The control is the entropy of the model's predictions, which early-exit methods already use.


# %%
def exit_table(run):
    steps = sare.measured_steps(run, choices.analysis)
    steps = steps.merge(others[run][["id", "step", "exit_layers"]])
    terms = np.stack(steps["depth_profile"])
    depth = terms @ np.arange(terms.shape[1]) / terms.sum(axis=1)
    exit_layer = steps["exit_layers"].map(np.mean)
    return steps.assign(exit=exit_layer, depth=depth, entropy=-steps["neg_entropy"])


PREDICTORS = {
    "energy": "energy",
    "depth": "mean depth of the energy",
    "entropy": "entropy (control)",
}
exits = page.each(exit_table, {run: run for run in others})
predicted = page.each(lambda s: rank_correlations(s, "exit", list(PREDICTORS)), exits)
figure = plots.interval_panels(
    {
        reading: {
            run.model_title: {n: found[reading, c] for c, n in PREDICTORS.items()}
            for run, found in predicted.items()
        }
        for reading in (MEASURED, ADJUSTED)
        if predicted
    },
    label="rank correlation with the exit layer",
    null=0,
    colours=dict(
        zip(PREDICTORS.values(), [plots.GREEN, plots.GREEN, plots.GREY], strict=True)
    ),
)
caption = f"The paper's proposal needs the green dots to lie right of the dashed line. From {sample_sizes(exits)}."
page.figure("early_exit", figure, caption)

# %% [markdown]
# Two summaries could miss a pattern in the profile. So we also fit a ridge regression from all its terms to the exit layer, with length taken out, and score it on traces that it did not see.
# To learn what chance gives, we repeat that with the exit layers moved along to other steps.


# %%
def from_whole_profile(steps):
    X = scale(np.log(np.stack(steps["depth_profile"]).clip(1e-7)).astype(float))
    y = beyond_length(steps["exit"], steps["n_tokens"]).to_numpy()
    shifts = np.unique(np.linspace(0, len(y), 200, endpoint=False).astype(int))
    Y = np.column_stack([np.roll(y, shift) for shift in shifts])
    guess = cross_val_predict(
        Ridge(30), X, Y, groups=steps["problem_id"], cv=GroupKFold(5)
    )
    explained = 1 - ((Y - guess) ** 2).mean(axis=0) / y.var()
    return {
        "layers": len(steps["depth_profile"].iloc[0]) + 1,
        "exit layer, 5th to 95th percentile": span(
            steps["exit"].quantile([0.05, 0.95]), ".1f"
        ),
        "variance explained": explained[0],
        "by chance, 95th percentile": np.quantile(explained[1:], 0.95),
        "p": np.mean(explained >= explained[0]),
    }


fits = page.each(from_whole_profile, {run: exits[run] for run in predicted})
caption = "How much of a step's mean exit layer its whole depth profile predicts, beyond length."
page.table("early_exit", fits, caption)

# %% tags=["hide-input"]
lines, verdicts = [], {}
for run, fit in fits.items():
    tests = {name: predicted[run][ADJUSTED, name] for name in ("energy", "depth")}
    tests["profile"] = Estimate(fit["variance explained"], np.nan, np.nan, fit["p"])
    sure = {name: test.value > 0 for name, test in clear(tests).items()}
    ways = {True: "later", False: "earlier", None: "neither clearly later nor earlier"}
    line = (
        f"In **{run.model_title}**, with length taken out, a step with more energy exits {ways[sure.get('energy')]} ({tests['energy'].value:z.2f}), "
        f"and one whose energy lies deeper exits {ways[sure.get('depth')]} ({tests['depth'].value:z.2f}). "
        f"The control, entropy, correlates at {predicted[run][ADJUSTED, 'entropy'].value:z.2f}. "
    )
    if sure.get("profile"):
        line += f"The whole profile predicts {fit['variance explained']:.0%} of the variance."
    else:
        line += "The whole profile does not clearly beat chance."
    saved = 1 - exits[run]["exit"].quantile(0.05) / run.manifest["n_layers"]
    usual = 1 - exits[run]["exit"].mean() / run.manifest["n_layers"]
    line += f" The average step could skip {usual:.0%} of the layers, and the quickest one in twenty at least {saved:.0%}."
    lines.append(line)
    if sure.get("energy"):
        verdicts[run] = (
            "steps with less energy do settle on their predictions in earlier layers, as the paper's idea of early exit needs"
        )
    elif sure.get("profile") or sure.get("depth"):
        verdicts[run] = (
            "the depth profile says something about the layer at which predictions settle, but low energy does not mark an early one"
        )
    else:
        verdicts[run] = (
            "we find no sign that low energy marks the steps whose predictions settle in early layers"
        )
say_list(lines)
for run, verdict in first_only(verdicts).items():
    page.say(
        f"So in {run.model_title}, {verdict}. The words above allow for there being three tests of each model (Holm's method). "
        "A profile is known only after every layer has run, so even a good predictor would have to be carried over to later steps before it saved any time."
    )
    answer.append(f"In {run.model_title}, {verdict}.")

# %% [markdown]
# ## Which formula would give the paper's scale?
#
# The paper prints energies of 2 to 7 for LLaMA-3.2-3B, 6 to 18 for Phi-4-mini, and 10 to 27.5 for Gemma-3-4B.
# We compute its Eq. 4 on the studied steps, and then some formulas that differ from it in one respect. Each is a sum over the layers.


# %%
def nearby_formulas(steps):
    D = np.stack(steps["depth_profile"]).clip(0, 1)  # 1 - CKA, for each step and layer
    return {
        "1 - CKA, as printed": D.sum(axis=1),
        "with the embedding layer": D.sum(axis=1) + steps["embedding_term"],
        "debiased CKA": steps["energy_debiased"],
        "no centring": steps["uncentred"],
        "1 - CKA²": (1 - (1 - D) ** 2).sum(axis=1),
        "distance, √(2 - 2 CKA)": np.sqrt(2 * D).sum(axis=1),
        "each layer against the first": steps["from_first_layer"],
        "each layer against the last": steps["from_last_layer"],
        "1 - cosine of each token": steps["token_cosine"],
        "CKA in place of 1 - CKA": (1 - D).sum(axis=1),
    }


def usual_range(values):
    return Estimate(*np.nanquantile(values, [0.5, 0.05, 0.95]), p=np.nan)


ranges = {
    run.model_title: {
        name: usual_range(x) for name, x in nearby_formulas(steps).items()
    }
    for run, steps in others.items()
}
printed_ranges = np.array(list(paper_tables.ENERGY_RANGES.values()))
least, most = printed_ranges.min(), printed_ranges.max()

figure = plots.new_figure(2.4 + 0.9 * len(ranges))
if ranges:
    ax, label = figure.subplots(), "the paper's energies"
    ax.axvspan(least, most, color=plots.GREY, alpha=0.2, linewidth=0, label=label)
    colours = {name: plots.GREEN for own in ranges.values() for name in own}
    plots.intervals(ranges, ax=ax, label="sum over the layers", colours=colours)
    ax.set_xscale("log")
    plots.plain_log(ax.xaxis)
    plots.label_once(figure)
caption = "The median step under each formula, with a line from the 5th to the 95th percentile. The scale is logarithmic."
page.figure("nearby_formulas", figure, caption)

# %% tags=["hide-input"]
page.save(
    "nearby_formulas", ranges, "Each formula's median, and its 5th to 95th percentile."
)
lines = []
for name, own in ranges.items():
    printed, *rest = own
    fitting = [
        f"“{formula}”"
        for formula in rest
        if least <= own[formula].low and own[formula].high <= most
    ]
    lines.append(
        f"In **{name}**, Eq. 4 gives {own[printed].low:.2f} to {own[printed].high:.2f}. "
        f"The other formulas whose range lies within the paper's are: {in_words(fitting, 'none')}."
    )
say_list(lines)
if any(next(iter(own.values())).value < least for own in ranges.values()):
    page.say(
        "So we have a question for the authors: do the printed energies come from Eq. 4 exactly as it is written? "
        "A formula that fits is no evidence of what they ran. Models differ, and outsized tokens can raise energy a long way."
    )
elif ranges:
    page.say(
        "So Eq. 4 reaches the paper's scale here, and no other formula is needed to explain it."
    )
answer = answer or [
    "These runs are too small, or lack the tables, to say what energy measures."
]
page.summary("\n".join(f"- {line}" for line in answer))

# %% [markdown]
# *These analyses were settled on the SmolLM2 models before any of their results for SmolLM3-3B was seen. It was already known that its energy follows length,
# and that its first traces had no spikes.*
