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
# the [choices that the paper leaves open](choices.md), and try the two economies that it proposes.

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
K = 7  # number of states
layers = None  # "FIRST:LAST", to sum energy over part of the depth
folds = 5
repeats = 3

# %% tags=["hide-input"]
from dataclasses import replace

import numpy as np
import pandas as pd

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.detection import CONFIDENCES, DUMMY, make_folds, out_of_fold
from sare_utils.analysis.effect_sizes import beyond_length, spearman
from sare_utils.analysis.paper_protocol import Protocol
from sare_utils.analysis.ranking import Ranking, holm, mean_draws, summarise
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words, span
from sare_utils.columns import BATCHES, STRIDES

page = Chapter("06_ablations", globals())
page.say_sources()
splits = page.each(lambda run: Protocol(run.traces, run.steps, K).split())
published = page.each(lambda split: split.table(), splits)

# %% [markdown]
# ## Tables 5 to 7: without the token count
#
# The protocol is the paper's, as in the last chapter.

# %% tags=["hide-input"]
page.table(
    "tables_5_to_7",
    page.each(lambda table: table.loc["F1"].drop("SARE + count"), published),
    "Tables 5 to 7, re-run: F1 with SARE's twelve features alone.",
    digits=3,
)
page.printed("F1", 5, 6, 7)
page.say(f"{paper_tables.observations()['count']} That is in the paper's own tables.")
if published:
    change = [
        t.loc["F1", "SARE + count"] - t.loc["F1", "SARE"] for t in published.values()
    ]
    page.say(f"In ours, the count changes F1 by {span(change, '+.3f')}.")

# %% [markdown]
# ## Tables 8 to 10: AUPRC
#
# AUPRC needs no threshold. A score that knows nothing gets about the error rate, which the last column shows.

# %% tags=["hide-input"]
page.table(
    "tables_8_to_10",
    page.each(lambda table: table.loc["AUPRC"].drop("SARE"), published),
    "Tables 8 to 10, re-run: AUPRC for finding wrong answers.",
    digits=3,
)
page.printed("AUPRC", 8, 9, 10)

# %% [markdown]
# The same yardstick fits the paper's printed values.

# %% tags=["hide-input"]
page.figure(
    "auprc_printed",
    plots.against_error_rate,
    paper_tables.scores(8, 9, 10)[["SARE + count", "Log-probability"]],
    "From the paper's Tables 4 and 8 to 10. The line is chance.",
    error_rates=paper_tables.error_rates(),
    metric="AUPRC",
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

    chance = split.metrics(split.scores[DUMMY])["AUPRC"]
    return {"negated": auprc(1), "chance": chance, "left as it is": auprc(-1)}


signs = page.each(both_signs, splits)

# %% tags=["hide-input"]
page.table(
    "signs",
    signs,
    "The four confidence scores' mean AUPRC, by the paper's protocol.",
    3,
)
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
# From here on we use the stricter test of the last chapter, on SARE's twelve features alone. First come other ways to define a step's energy.
# None needs the model again.


# %%
def other_energies(table):
    energy, length = table["energy"], table["n_tokens"]
    first, last = (table["depth_profile"].str[end] for end in (0, -1))
    others = {
        "no first term": energy - first,
        "no last term": energy - last,
        "neither end": energy - first - last,
        "length taken out": beyond_length(energy, length),
        "step length for energy": length,
    }
    if layers is None:  # these are stored only for the whole depth
        others["debiased CKA"] = table["energy_debiased"]
        others["embedding layer added"] = energy + table["embedding_term"]
        others["before the final norm"] = energy - last + table["prenorm_term"]
        others["answer line left out"] = table["energy_without_answer"]
    return others


# %% [markdown]
# Then other groups of features, and other states. Every variant sees the same folds.


# %%
def variants(run):
    cases = sare.Cases(run.traces, run.steps)
    energy, usual = cases.energy_features(), make_folds(cases, page.analysis)

    def score(*features, folds=usual, states=True):
        return out_of_fold(cases.wrong, folds, *features, states=states)

    scores = {"default": score(energy)}
    for name, other in other_energies(cases.steps).items():
        scores[name] = score(cases.energy_features(other))
    scores["energy features only"] = score(energy, states=False)
    scores["state features only"] = score()
    scores["token count added"] = score(energy, cases.traces["n_tokens"])
    pooled = make_folds(cases, page.analysis, pooled_states=True)
    scores["states from all traces"] = score(energy, folds=pooled)
    for k in (K // 2 or 1, 2 * K):
        other = make_folds(cases, replace(page.analysis, K=k))
        scores[f"K = {k}"] = score(energy, folds=other)
    return Ranking(cases.wrong, scores, cases.groups)


rankings = page.each(variants)

# %% tags=["hide-input"]
changes = {
    label: {name: r.difference(name, "default") for name in list(r.scores)[1:]}
    for label, r in rankings.items()
}
caption = "The change in AUROC from the default, with 95% intervals."
page.figure(
    "variants", plots.intervals, changes, caption, label="change in AUROC", null=0
)
page.save("variants", changes, caption)

counted = page.counted(rankings)
if counted:
    means = {
        name: summarise(
            mean_draws(r.draws(name) - r.draws("default") for r in counted.values())
        )
        for name in next(iter(changes.values()))
    }
    p_values = holm([mean.p for mean in means.values()])
    rows = {
        name: {"change in AUROC": mean, "p, corrected": p}
        for (name, mean), p in zip(means.items(), p_values, strict=True)
    }
    page.table("variants_mean", rows, "The same changes, as means over the runs.", 3)
    clear = [
        f"*{name}* ({means[name].value:+.3f})"
        for name, row in rows.items()
        if row["p, corrected"] < 0.05
    ]
    default = summarise(mean_draws(r.draws("default") for r in counted.values()))
    page.say(
        f"The default's mean AUROC is {default}. "
        f"The variants that clearly move it, after Holm's correction: {in_words(clear, 'none')}."
    )

# %% [markdown]
# The intervals leave out the noise of refitting, and the best of many variants will flatter the method by luck alone. Read this as a map of what matters, and test any favourite on new traces.
#
# ## Which traces, and which grader?
#
# Two choices change the cases themselves, so their results are not paired with the default's.


# %% tags=["hide-input"]
def auroc_on(label, **selection):
    run, default = page.runs[label], rankings[label]
    cases = sare.Cases(run.traces, run.steps, **selection)
    if np.array_equal(cases.wrong, default.wrong):
        return default.estimate("default")
    folds = make_folds(cases, page.analysis)
    scores = out_of_fold(cases.wrong, folds, cases.energy_features())
    return Ranking(cases.wrong, {"SARE": scores}, cases.groups).estimate("SARE")


def selections(label):
    return {
        "default": auroc_on(label),
        "the paper's grader": auroc_on(label, grader="correct_paper"),
        "with unanswered traces": auroc_on(label, every_trace=True),
    }


page.table(
    "selections",
    page.each(selections, {label: label for label in rankings}),
    "SARE's AUROC on each choice of cases, with 95% intervals.",
)
traces = pd.concat([run.traces.dropna(subset="correct") for run in page.runs.values()])
page.say(
    f"Of {len(traces):,} graded traces, the graders differ on {(traces['correct'] != traces['correct_paper']).sum()}, "
    f"and a final answer is missing from {(~traces['parsed']).sum()}."
)

# %% [markdown]
# ## bfloat16 against float32
#
# A model usually runs in bfloat16, which keeps two or three decimal digits. Does that rounding reach the energy?

# %% tags=["hide-input"]
source, studied = page.studied("study")
error = (studied["energy_bfloat16"] / studied["energy"] - 1).abs()
page.say(
    f"This section and the next need the model again. They use the first {studied['id'].nunique()} traces "
    f"({len(studied)} steps) of {source.label}, read once in each precision."
)
page.figure(
    "rounding",
    plots.rounding,
    studied,
    "Each dot is a step. The further right it is, the more one token's state dwarfs the others.",
)
page.say(
    f"The error is {error.median():.2%} at the median and {error.max():.1%} at worst. The two precisions rank the steps "
    f"with a Spearman correlation of {spearman(studied['energy'], studied['energy_bfloat16']):.3f}."
)
towering = studied["norm_ratio"] > 2 * studied["norm_ratio"].median()
if towering.any():
    energies, errors = (
        v.groupby(towering).median() for v in (studied["energy"], error)
    )
    page.say(
        f"In {towering.sum()} of the steps, one token's state stands out over twice as far as usual. "
        "Such a token fills the Gram matrix, so the layers where it swells and shrinks each look like a great change. "
        f"There, median energy is {energies[True]:.2f} and median error {errors[True]:.2%}, "
        f"against {energies[False]:.2f} and {errors[False]:.2%} in the rest."
    )

# %% [markdown]
# ## The paper's two economies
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


economies = {}
for s in STRIDES:
    kept = len({*range(0, depth, s), depth - 1})
    economies["layers", f"1 in {s}"] = judged(
        studied[f"stride_{s}"], studied["energy"], full_cost * kept / depth
    )
for b in BATCHES:
    size = n_tokens.clip(upper=b)
    economies["batches", f"of {b}"] = judged(
        studied[f"batch_{b}"],
        studied["energy_debiased"],
        depth * (n_tokens // size * size**2).sum(),
    )

# %% tags=["hide-input"]
economies = pd.DataFrame(economies).T
page.figure(
    "economies",
    plots.economies,
    economies,
    "What each economy saves, and what it loses.",
)
page.table(
    "economies",
    economies,
    "The economies' cost, error, and rank correlation with the full measure.",
)
forward = studied["parameters"][0] * n_tokens.sum()
page.say(
    "Neither shortens the forward pass, which takes about one multiplication for each parameter and token. "
    f"Beside that, the Gram matrices cost {studied['width'][0] * full_cost / forward:.2%} as much, "
    "and that is all that either economy could save."
)
