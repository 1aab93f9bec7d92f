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
# # How much does each choice matter?
#
# The paper's appendix drops the token count, and swaps F1 for AUPRC. We redraw those tables. Then we vary, one at a time,
# the [choices that the paper leaves open](choices.md), and try the two shortcuts that it proposes for speed.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # number of reasoning states
folds = 5  # of the cross-validation
repeats = 3

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
import seaborn as sns

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.bootstrap import clear, holm, mean_draws, summarise
from sare_utils.analysis.effect_sizes import spearman
from sare_utils.analysis.energies import beyond_length
from sare_utils.analysis.features import ENERGY_FEATURES, STATE_FEATURES
from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.analysis.paper_protocol import Protocol
from sare_utils.analysis.ranking import Ranking
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.columns import BATCHES, STRIDES
from sare_utils.store.comparing import by_model

choices = sare.Choices(globals())
page = sare.Page("06_ablations", choices)

# %% [markdown]
# ## Tables 5 to 7: without the token count
#
# The protocol is the paper's, as in the last chapter.

# %%
splits = page.each(
    lambda run: Protocol(run.traces, run.steps, choices.analysis).split()
)
f1 = page.each(lambda split: split.table().loc["F1"], splits)

without_count = page.each(lambda row: row.drop(Method.SARE_AND_COUNT), f1)
caption = "Tables 5 to 7, re-run: F1 with SARE's twelve features alone."
page.table("tables_5_to_7", without_count, caption, digits=3)

# %% tags=["hide-input"]
page.printed("F1", [5, 6, 7])
page.say(f"{paper_tables.observations()['count']} That is in the paper's own tables.")
if f1:
    change = [row[Method.SARE_AND_COUNT] - row[Method.SARE] for row in f1.values()]
    page.say(f"In ours, the count changes F1 by {span(change, '+.3f')}.")

# %% [markdown]
# ## Tables 8 to 10: AUPRC
#
# AUPRC needs no threshold. A score that knows nothing gets about the error rate, which the last column shows.

# %% tags=["hide-input"]
page.table(
    "tables_8_to_10",
    page.each(lambda split: split.table().loc["AUPRC"].drop(Method.SARE), splits),
    "Tables 8 to 10, re-run: AUPRC for finding wrong answers.",
    digits=3,
)
page.printed("AUPRC", [8, 9, 10])

# %% [markdown]
# The same yardstick fits the paper's printed values.

# %% tags=["hide-input"]
printed = paper_tables.scores(8, 9, 10)[[Method.SARE_AND_COUNT, Method.LOG_PROBABILITY]]
ax = plots.new_figure(3.2).subplots()
page.figure(
    "auprc_printed",
    plots.against_error_rate(printed, paper_tables.error_rates(), "AUPRC", ax=ax),
    "From the paper's Tables 4 and 8 to 10. The line is chance.",
)
seen = paper_tables.observations()
page.say("\n".join(f"- {seen[name]}" for name in ("signal", "zeros", "sign")))

# %% [markdown]
# ## The baselines' sign
#
# A confidence is high for *right* answers, and the task is to find *wrong* ones, so it has to be negated. We cannot tell whether the paper did.
# We can show what each choice gives on our runs.


# %%
def both_signs(split):
    def auprc(sign):
        scores = (sign * split.scores[name] for name in CONFIDENCES)
        return np.mean([split.metrics(score)["AUPRC"] for score in scores])

    chance = split.metrics(split.scores[Method.FLAG_EVERYTHING])["AUPRC"]
    return {"negated": auprc(1), "chance": chance, "left as it is": auprc(-1)}


signs = page.each(both_signs, splits)
caption = "The four confidence scores' mean AUPRC, by the paper's protocol."
page.table("signs", signs, caption, digits=3)

# %% tags=["hide-input"]
if signs:
    above = sum(row["negated"] > row["chance"] for row in signs.values())
    below = sum(row["left as it is"] < row["chance"] for row in signs.values())
    page.say(
        f"Negated, confidence is above chance in {above} of {len(signs)} runs. "
        f"Left as it is, it falls below chance in {below}."
    )

# %% [markdown]
# ## One choice at a time
#
# From here on we use the stricter test of the last chapter, on SARE's twelve features alone. We try other ways to define a step's energy,
# other groups of features, and other reasoning states. None needs the model again, and every variant sees the same folds.


# %%
def other_energies(steps, analysis):
    E, length = steps["energy"], steps["n_tokens"]
    first, last = steps["depth_profile"].str[0], steps["depth_profile"].str[-1]
    others = {}
    if analysis.energy == "energy":  # the sum of the depth profile
        others["no first term"] = E - first
        others["no last term"] = E - last
        others["neither end"] = E - first - last
    others["length taken out"] = beyond_length(E, length)
    others["step length for energy"] = length
    if analysis.is_papers_energy:  # these are stored only for the whole depth
        others["debiased CKA"] = steps["energy_debiased"]
        others["embedding layer added"] = E + steps["embedding_term"]
        others["before the final norm"] = E - last + steps["prenorm_term"]
        others["answer line left out"] = steps["energy_without_answer"]
    return others


def variants(run):
    analysis = choices.analysis
    cases = sare.Cases(run.traces, run.steps, analysis=analysis)
    usual, score = cases.folds(), cases.out_of_fold

    scores = {Method.SARE: score(usual)}
    for name, other in other_energies(cases.steps, analysis).items():
        scores[name] = score(usual, cases.energy_features(other), keep=STATE_FEATURES)
    scores["energy features only"] = score(usual, keep=ENERGY_FEATURES)
    scores["state features only"] = score(usual, keep=STATE_FEATURES)
    scores[Method.SARE_AND_COUNT] = score(usual, cases.traces["n_tokens"])
    scores["states from all traces"] = score(cases.folds(pooled_states=True))
    for k in (max(1, K // 2), 2 * K):
        scores[f"K = {k}"] = score(cases.under(analysis.using(K=k)).folds())
    return Ranking(cases.wrong, scores, cases.groups)


def mean_changes(rankings):
    names = [name for name in rankings[0].scores if name != Method.SARE]
    return {
        name: summarise(
            mean_draws(r.draws(name) - r.draws(Method.SARE) for r in rankings)
        )
        for name in names
    }


rankings = page.each(variants)
changes = page.each(lambda ranking: mean_changes([ranking]), rankings)
figure = plots.interval_panels(
    plots.by_dataset(changes), label="change in AUROC", null=0
)
caption = "The change in AUROC from SARE's default, with 95% intervals."
page.save("variants", changes, caption)
page.figure("variants", figure, caption)

# %% tags=["hide-input"]
columns, corrected, lines = {}, {}, []
for name, own in by_model(page.counted(rankings)).items():
    columns[name] = means = mean_changes(list(own.values()))
    corrected[name] = holm({variant: mean.p for variant, mean in means.items()})
    moved = [
        f"*{variant}* ({mean.value:+.3f})" for variant, mean in clear(means).items()
    ]
    default = summarise(
        mean_draws(ranking.draws(Method.SARE) for ranking in own.values())
    )
    reading = (
        f"These variants clearly move it: {in_words(moved)}."
        if moved
        else "No variant clearly moves it."
    )
    lines.append(f"- In {name}, the default's mean AUROC is {default}. {reading}")
if lines:
    caption = "The same changes, as means over each model's runs."
    page.table("variants_mean", pd.DataFrame(columns), caption, digits=3)
    page.save(
        "variants_p", pd.DataFrame(corrected), "Their corrected p-values.", digits=3
    )
    page.say("Allowing for the number of variants, by Holm's method:")
    page.say("\n".join(lines))

# %% [markdown]
# One of those variants tests a claim of the paper: that the token count adds to SARE.

# %%
page.verdict("count_gain", rankings)

# %% [markdown]
# The intervals leave out the noise of refitting, and the best of many variants will flatter the method by luck alone. Read this as a map of what matters, and test any favourite on new traces.
#
# ## Which traces, and which grader?
#
# Two choices change the cases themselves, so their results are not paired with the default's.


# %% tags=["hide-input"]
def auroc_on(run, **selection):
    cases = sare.Cases(run.traces, run.steps, analysis=choices.analysis, **selection)
    if np.array_equal(cases.wrong, rankings[run].wrong):
        return rankings[run].estimate(Method.SARE)
    scores = {Method.SARE: cases.out_of_fold(cases.folds())}
    return Ranking(cases.wrong, scores, cases.groups).estimate(Method.SARE)


def selections(run):
    return {
        "default": auroc_on(run),
        "the paper's grader": auroc_on(run, grader="correct_paper"),
        "with unanswered traces": auroc_on(run, every_trace=True),
    }


page.table(
    "selections",
    page.each(selections, {run: run for run in rankings}),
    "SARE's AUROC on each choice of cases, with 95% intervals.",
)
traces = pd.concat([run.traces.dropna(subset="correct") for run in choices.runs])
page.say(
    f"Of {len(traces):,} graded traces, the graders differ on {(traces['correct'] != traces['correct_paper']).sum()}, "
    f"and a final answer is missing from {(~traces['parsed']).sum()}."
)

# %% [markdown]
# ## bfloat16 against float32
#
# A model usually runs in bfloat16, which keeps two or three decimal digits. Does that rounding reach the energy?

# %% tags=["hide-input"]
source, studied = choices.studied("study")
error = (studied["energy_bfloat16"] / studied["energy"] - 1).abs()
page.say(
    f"This section and the next need the model again. They use the first {studied['id'].nunique()} traces "
    f"({len(studied)} steps) of {source.label}, read once in each precision."
)
ax = plots.new_figure(2.8).subplots()
ax.scatter(studied["norm_ratio"], 100 * error.clip(1e-5), s=14, alpha=0.6, lw=0)
ax.set(xscale="log", xlabel="the step's largest token norm over its median one")
ax.set(yscale="log", ylabel="error in energy (%)")
plots.plain_log(ax.xaxis)
ax.yaxis.set_major_formatter("{x:g}")
page.figure(
    "rounding",
    ax,
    "Each dot is a step. The further right it is, the more one token's hidden state dwarfs the others.",
)
page.say(
    f"The error is {error.median():.2%} at the median and {error.max():.1%} at worst. The two precisions rank the steps "
    f"with a Spearman correlation of {spearman(studied['energy'], studied['energy_bfloat16']):.3f}."
)
towering = studied["norm_ratio"] > 2 * studied["norm_ratio"].median()
if towering.any():
    energies = studied["energy"].groupby(towering).median()
    errors = error.groupby(towering).median()
    page.say(
        f"In {towering.sum()} of the steps, one token's hidden state stands out over twice as far as usual. "
        "Such a token fills the Gram matrix, so the layers where it swells and shrinks each look like a great change. "
        f"There, median energy is {energies[True]:.2f} and median error {errors[True]:.2%}, "
        f"against {energies[False]:.2f} and {errors[False]:.2%} in the rest."
    )

# %% [markdown]
# ## The paper's two shortcuts
#
# The paper suggests *layer subsampling* and *mini-batch CKA* to make SARE cheaper.
#
# For the first, we keep every few layers and sum 1 - CKA between those. For the second, we shuffle a step's tokens into small batches,
# and pool the debiased estimator over them ([Nguyen et al.](references.md)). That estimates the debiased energy, so we judge it against that.
#
# A Gram matrix of $n$ tokens in $d$ dimensions takes $n^2 d$ multiplications. We count cost in those.

# %%
n_tokens, depth = studied["n_tokens"], source.manifest["n_layers"]
full_cost = depth * (n_tokens**2).sum()


def judged(estimate, truth, cost):
    return {
        "cost, %": 100 * cost / full_cost,
        "median error, %": 100 * (estimate / truth - 1).abs().median(),
        "Spearman": spearman(estimate, truth),
    }


rows = {}
for stride in STRIDES:
    kept = len({*range(0, depth, stride), depth - 1})
    rows["layer subsampling", f"1 in {stride}"] = judged(
        studied[f"stride_{stride}"], studied["energy"], full_cost * kept / depth
    )
for batch in BATCHES:
    size = n_tokens.clip(upper=batch)
    cost = depth * (n_tokens // size * size**2).sum()
    rows["mini-batches", f"of {batch}"] = judged(
        studied[f"batch_{batch}"], studied["energy_debiased"], cost
    )

caption = "Each shortcut's cost, error, and rank correlation with the full measure."
page.table("economies", rows, caption)

# %% tags=["hide-input"]
points = pd.DataFrame(rows).T.rename_axis(["shortcut", "size"]).reset_index()
ax = plots.new_figure(2.9).subplots()
sns.lineplot(
    points, x="cost, %", y="median error, %", hue="shortcut", marker="o", ax=ax
)
for size, x, y in points[["size", "cost, %", "median error, %"]].to_numpy():
    ax.annotate(size, (x, y), xytext=(5, 5), textcoords="offset points")
ax.set(xlabel="cost of the Gram matrices (% of the full cost)", xlim=(0, 100))
ax.margins(y=0.15)
page.figure("economies", ax, "What each shortcut saves, and what it loses.")
forward = studied["parameters"][0] * n_tokens.sum()
page.say(
    "Neither shortens the forward pass, which takes about one multiplication for each parameter and token. "
    f"Beside that, the Gram matrices cost {studied['width'][0] * full_cost / forward:.2%} as much, "
    "and that is all that either shortcut could save."
)
