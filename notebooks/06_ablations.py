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
# An *ablation* changes one part of a method, to see what that part was worth. The paper's appendix has two: it drops the token count from the
# [SARE detector](glossary.md#sare-detector), and it scores by another metric. We redraw those tables. Then we vary the
# [choices that the paper leaves open](choices.md), in case a result rests on one of ours, and try its two proposals for speed.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # number of reasoning states
folds = 5  # of the cross-validation, which is not repeated here

# %% tags=["hide-input"]
import numpy as np
import pandas as pd

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.bootstrap import clear, holm, mean_draws, summarise
from sare_utils.analysis.effect_sizes import spearman
from sare_utils.analysis.eligibility import eligible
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
# ## The paper's Tables 5 to 7, beside ours
#
# Here SARE has its twelve features, and not the token count. The protocol is the paper's, as in [the last chapter](05_detection.ipynb): one
# split of the traces, scored by [F1](glossary.md#f1). The last column is our addition.

# %%
splits = page.each(
    lambda run: Protocol(run.traces, run.steps, choices.analysis).split()
)
metrics = page.each(lambda split: split.table(), splits)
f1 = page.each(lambda table: table.loc["F1"], metrics)

page.table(
    "tables_5_to_7",
    paper_tables.beside_printed(f1, 5, 6, 7),
    "F1 for finding wrong answers, with SARE's twelve features alone.",
    digits=3,
    paper=["Table 5", "Table 6", "Table 7"],
)

# %% tags=["hide-input"]
seen = paper_tables.observations()
text = f"The paper says that the token count consistently improves SARE. Set its Tables 1 to 3 against these, where a *cell* is one model on one dataset. {seen['count']}"
if f1:
    change = [row[Method.SARE_AND_COUNT] - row[Method.SARE] for row in f1.values()]
    text += f" In our runs it changes F1 by {span(change, '+.3f')}."
page.say(f"{text} One split cannot settle so small a matter, so we return to it below.")

# %% [markdown]
# ## The paper's Tables 8 to 10, beside ours
#
# [AUPRC](glossary.md#auprc) is the share of flags that are deserved, averaged over all thresholds. A score that knows nothing gets about the
# model's error rate, which our last column shows.

# %% tags=["hide-input"]
auprc = page.each(lambda table: table.loc["AUPRC"], metrics)
page.table(
    "tables_8_to_10",
    paper_tables.beside_printed(auprc, 8, 9, 10),
    "AUPRC for finding wrong answers, by the paper's protocol.",
    digits=3,
    paper=["Table 8", "Table 9", "Table 10"],
)
printed = paper_tables.scores(8, 9, 10)[[Method.SARE_AND_COUNT, Method.LOG_PROBABILITY]]
ax = plots.new_figure(3.2).subplots()
page.figure(
    "auprc_printed",
    plots.against_error_rate(printed, paper_tables.error_rates(), "AUPRC", ax=ax),
    "The paper's own numbers. Each dot is one of its models on one dataset, and a dot under the line is worse than guessing.",
)
page.say("Three things stand out in the paper's rows.")
page.say("\n".join(f"- {seen[name]}" for name in ("signal", "zeros", "sign")))

# %% [markdown]
# ## Which way does confidence point?
#
# A confidence score is high for *right* answers, and the task is to find *wrong* ones, so it has to be negated. We cannot tell whether the
# paper did that. We can show what each choice gives on our runs.


# %%
def both_signs(split):
    def mean_auprc(sign):
        scores = (sign * split.scores[name] for name in CONFIDENCES)
        return np.mean([split.metrics(score)["AUPRC"] for score in scores])

    return {
        "negated": mean_auprc(1),
        "guessing": split.wrong[split.test].mean(),
        "left as it is": mean_auprc(-1),
    }


signs = page.each(both_signs, splits)
caption = "The four confidence scores' mean AUPRC, by the paper's protocol."
page.table("signs", signs, caption, digits=3)

# %% tags=["hide-input"]
if signs:
    above = sum(row["negated"] > row["guessing"] for row in signs.values())
    below = sum(row["left as it is"] < row["guessing"] for row in signs.values())
    sentence = f"Negated, confidence beats guessing in {above} of our {len(signs)} runs. Left as it is, it does worse than guessing in {below}."
    if below > len(signs) / 2:
        sentence += " That is the pattern in the paper's tables, so a missing minus sign could explain its weak baselines. It is a question for the authors."
    page.say(sentence)

# %% [markdown]
# ## One choice at a time
#
# From here on we score SARE's twelve features by [AUROC](glossary.md#auroc), under one round of the last chapter's cross-validation. Each
# variant changes one thing, and all see the same folds.
#
# The first variants define a step's energy in another way. Its first and last *terms* are those of the lowest and the highest pair of layers.
# The paper does not say whether it counts the embedding as a layer, takes the last layer before or after the model's final normalisation, or
# keeps the final-answer line in the last step.


# %%
def other_energies(steps, analysis):
    E, length = steps["energy"], steps["n_tokens"]
    first, last = steps["depth_profile"].str[0], steps["depth_profile"].str[-1]
    others = {}
    if analysis.energy == "energy":  # the sum of the depth profile
        others["no first term"] = E - first
        others["no last term"] = E - last
        others["no first or last term"] = E - first - last
    others["step length taken out"] = beyond_length(E, length)
    others["step length as the energy"] = length
    if analysis.is_papers_energy:  # these are stored only for the whole depth
        others["debiased CKA"] = steps["energy_debiased"]
        others["embedding as a layer"] = E + steps["embedding_term"]
        others["before final normalisation"] = E - last + steps["prenorm_term"]
        others["no final-answer line"] = steps["energy_without_answer"]
    return others


analysis = choices.analysis.using(repeats=1)
WITH_COUNT = "token count added"


def variants(run):
    cases = sare.Cases(run.traces, run.steps, analysis=analysis)
    usual, score = cases.folds(), cases.out_of_fold

    scores = {Method.SARE: score(usual)}
    for name, other in other_energies(cases.steps, analysis).items():
        scores[name] = score(usual, cases.energy_features(other), keep=STATE_FEATURES)
    scores["energy features only"] = score(usual, keep=ENERGY_FEATURES)
    scores["state features only"] = score(usual, keep=STATE_FEATURES)
    scores[WITH_COUNT] = score(usual, cases.traces["n_tokens"])
    scores["states fitted on all traces"] = score(cases.folds(pooled_states=True))
    for k in (max(1, K // 2), 2 * K):
        other = cases.under(analysis.using(K=k))
        scores[f"{k} reasoning states"] = score(other.folds())
    return Ranking(cases.wrong, scores, cases.groups, analysis.folds)


def mean_changes(rankings):
    names = [name for name in rankings[0].scores if name != Method.SARE]
    return {
        name: summarise(
            mean_draws(r.draws(name) - r.draws(Method.SARE) for r in rankings)
        )
        for name in names
    }


rankings = page.each(variants)
fit = [run for own in by_model(rankings).values() for run in eligible(own) or own]
counted = by_model(page.counted({run: rankings[run] for run in fit}))
changes = page.each(lambda own: mean_changes(list(own.values())), counted)
print(
    f"The means are over {sum(map(len, counted.values()))} of {len(choices.runs)} runs."
)

# %% tags=["hide-input"]
rows = next(iter(changes.values()), {})
figure = plots.new_figure(1.3 + len(rows) * (0.14 + 0.08 * len(changes)))
if changes:
    colours = dict.fromkeys(rows, plots.GREEN)
    plots.intervals(
        changes, ax=figure.subplots(), label="change in AUROC", null=0, colours=colours
    )
    plots.label_once(figure)
caption = "What each variant changes, as a mean over each model's runs, with 95% intervals. Right of the dashed line, it does better than our default."
page.figure("variants", figure, caption)
page.save("variants_mean", pd.DataFrame(changes), "Mean change in AUROC.", digits=3)
of_runs = {run: mean_changes([ranking]) for run, ranking in rankings.items()}
page.save("variants", of_runs, "The change in AUROC, in each run.", digits=3)

corrected, lines = {}, []
for name, means in changes.items():
    corrected[name] = holm({variant: mean.p for variant, mean in means.items()})
    moved = [
        f"*{variant}* ({mean.value:+.3f})" for variant, mean in clear(means).items()
    ]
    default = mean_draws(r.draws(Method.SARE) for r in counted[name].values())[0]
    reading = (
        f"It is clearly moved by {in_words(moved)}."
        if moved
        else "No variant clearly moves it."
    )
    lines.append(f"- In {name}, the default's AUROC is {default:.2f}. {reading}")
page.save("variants_p", pd.DataFrame(corrected), "Corrected p-values.", digits=3)
if lines:
    page.say("Allowing for the number of variants, by Holm's method:")
    page.say("\n".join(lines))
    counts = [
        f"{means[WITH_COUNT].text(3)} in {name}" for name, means in changes.items()
    ]
    page.say(
        f"Adding the token count changes AUROC by {in_words(counts)}. The best of many variants flatters a method by luck alone, "
        "so test any favourite on new traces."
    )
    page.summary(
        f"We tried {len(rows)} variants of [the paper's detector](glossary.md#sare-detector) of wrong answers, without the token count unless a variant adds it. "
        "Each is scored by AUROC: the chance that it ranks a wrong answer above a right one, so guessing gets 0.5."
    )
    page.summary("\n".join(lines))

# %% [markdown]
# ## Which traces, and which grader?
#
# We grade with our own grader, and leave out traces that give no final answer. The paper's grader calls some other traces wrong, and the paper
# keeps every trace. Here is SARE's AUROC under each choice.


# %% tags=["hide-input"]
def auroc_on(run, **selection):
    cases = sare.Cases(run.traces, run.steps, analysis=analysis, **selection)
    if np.array_equal(cases.wrong, rankings[run].wrong):
        return rankings[run].estimate(Method.SARE)
    scores = {Method.SARE: cases.out_of_fold(cases.folds())}
    ranking = Ranking(cases.wrong, scores, cases.groups, analysis.folds)
    return ranking.estimate(Method.SARE)


def selections(run):
    return {
        "our default": rankings[run].estimate(Method.SARE),
        "the paper's grader": auroc_on(run, grader="correct_paper"),
        "with unanswered traces": auroc_on(run, every_trace=True),
    }


selected = page.each(selections, {run: run for run in rankings})
page.table("selections", selected, "SARE's AUROC, with 95% intervals.")
if selected:
    others = [
        (row["our default"], other)
        for row in selected.values()
        for other in list(row.values())[1:]
    ]
    inside = sum(
        default.low <= other.value <= default.high for default, other in others
    )
    page.say(
        f"Of these {len(others)} other results, {inside} lie within the interval of their run's default. "
        "Those differ from it by no more than a new sample of traces might."
    )

# %% [markdown]
# ## Does rounding reach the energy?
#
# A model usually runs in bfloat16, a number format that keeps only two or three digits. We measure the same steps in it and in float32, which
# keeps seven.

# %% tags=["hide-input"]
source, studied = choices.studied("study")
error = (studied["energy_bfloat16"] / studied["energy"] - 1).abs()
page.say(
    f"This section and the next use the first {studied['id'].nunique()} traces ({len(studied)} steps) of {source.label}."
)
ax = plots.new_figure(2.8).subplots()
look = {"s": 16, "alpha": 0.6, "lw": 0, "color": plots.GREEN}
ax.scatter(studied["norm_ratio"], 100 * error.clip(1e-5), **look)
ax.set(xscale="log", xlabel="norm of the step's largest hidden state, over the median")
ax.set(yscale="log", ylabel="error in energy (%)")
plots.plain_log(ax.xaxis)
ax.yaxis.set_major_formatter("{x:g}")
caption = "Each dot is a step. The further right it is, the more one token's hidden state dwarfs the others. Errors under 0.001% are drawn at that value."
page.figure("rounding", ax, caption)

agreement = spearman(studied["energy"], studied["energy_bfloat16"])
matters = "does not change" if agreement > 0.99 else "can change"
page.say(
    f"The error is {error.median():.2%} at the median and {error.max():.1%} at worst, and the two formats' energies have a rank correlation "
    f"of {agreement:.3f}. So rounding {matters} the broad order of the steps."
)

# %% [markdown]
# ## Are the paper's two shortcuts worth taking?
#
# The paper proposes two ways to make SARE cheaper. *Layer subsampling* keeps one layer in every few, and sums 1 - CKA between those.
# *Mini-batch CKA* shuffles a step's tokens into small batches, and pools debiased CKA over them ([Nguyen et al.](references.md)), so we judge it
# against the debiased energy.
#
# Both save work on the [Gram matrices](glossary.md#gram-matrix). One of $n$ tokens in $d$ dimensions takes $n^2 d$ multiplications, and we count
# cost in those.

# %%
n_tokens, depth = studied["n_tokens"], source.manifest["n_layers"]
full_cost = depth * (n_tokens**2).sum()


def judged(estimate, truth, cost):
    return {
        "% of the full cost": 100 * cost / full_cost,
        "median error (%)": 100 * (estimate / truth - 1).abs().median(),
        "rank correlation": spearman(estimate, truth),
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

caption = "Each shortcut against the full measure."
page.table("economies", rows, caption)

# %% tags=["hide-input"]
points = pd.DataFrame(rows).T
ax = plots.new_figure(3).subplots()
for (shortcut, own), marker in zip(points.groupby(level=0), "os", strict=True):
    costs, agreements = own["% of the full cost"], own["rank correlation"]
    ax.plot(costs, agreements, marker=marker, label=shortcut)
    for (_, size), x, y in zip(own.index, costs, agreements, strict=True):
        ax.annotate(size, (x, y), xytext=(6, -12), textcoords="offset points")
ax.set(xlabel="cost of the Gram matrices (% of the full cost)", xlim=(0, 100))
ax.set(ylabel="rank correlation with\nthe full measure")
ax.margins(y=0.15)
ax.legend()
page.figure(
    "economies",
    ax,
    "What each shortcut saves, and how well it keeps the order of the steps. Up and to the left is better.",
)

forward = studied["parameters"][0] * n_tokens.sum()
share = studied["width"][0] * full_cost / forward
page.say(
    "Neither shortens the model's forward pass, which takes about one multiplication for each parameter and token. "
    f"The Gram matrices cost {share:.2%} as much as that pass, and that is all that either shortcut could save."
)
page.summary(
    f"In {source.model_title}, the paper's two shortcuts could save at most {share / (1 + share):.2%} of the work of measuring."
)
