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
# the [choices that the paper leaves open](choices.md).

# %% tags=["parameters", "hide-input"]
# None: as the first chapter, or `sare run`, was last given. The first chapter explains each.
model = None
datasets = None
n = None
seed = None
temperature = None
top_p = None
max_new_tokens = None
retries = None
prompt = None
chat_template_args = None
allow_truncation = None
steps = None
dtype = None
device = None
batch_size = None
out = None
stored = None
K = 7  # number of states
layers = None  # "FIRST:LAST", to sum energy over part of the depth
folds = 5
repeats = 3

# %% tags=["hide-input"]
from dataclasses import replace

import pandas as pd

import sare_utils as sare
from sare_utils import paper, plots
from sare_utils.chapter import Chapter
from sare_utils.detection import make_folds, out_of_fold
from sare_utils.metrics import Ranking, has_few, holm

page = Chapter("06_ablations", globals())
published = page.each(lambda run: sare.as_published(run.traces, run.steps, K))

# %% [markdown]
# ## Tables 5 to 7: without the token count
#
# The protocol is the paper's, as in the last chapter. The scores are F1.

# %%
page.table(
    "tables_5_to_7",
    page.each(lambda table: table.loc["F1"].drop("SARE + count"), published),
    digits=3,
)

# %% tags=["hide-input"]
change = paper.scores(5, 6, 7)["SARE"] - paper.scores(1, 2, 3)["SARE + count"]
page.say(
    f"In the paper's own tables, dropping the count lowers F1 in {(change < 0).sum()} cells, raises it in "
    f"{(change > 0).sum()}, and leaves {(change == 0).sum()} as they were."
)

# %% [markdown]
# ## Tables 8 to 10: AUPRC
#
# AUPRC needs no threshold. A score that knows nothing gets about the error rate, which the last column shows.

# %%
page.table(
    "tables_8_to_10",
    page.each(lambda table: table.loc["AUPRC"].drop("SARE"), published),
    digits=3,
)

# %% [markdown]
# The same yardstick fits the paper's printed values.

# %%
e, printed = paper.error_rates(), paper.scores(8, 9, 10)
shown = printed[["SARE + count", "Log-probability"]]
page.figure(
    "auprc", plots.against_error_rate(e, shown, "AUPRC", "The paper's Tables 8 to 10")
)

# %% tags=["hide-input"]
logprob = printed["Log-probability"]
nonzero = logprob[logprob > 0]
page.say(
    f"- SARE is above chance in {(printed['SARE + count'] > e).sum()} of {len(e)} cells, "
    "so there may be a real signal that F1 hides.\n"
    f"- Log-probability is printed as 0.000 in {(logprob == 0).sum()} cells, all on StrategyQA. "
    "No ranking has an AUPRC of zero when wrong answers exist.\n"
    f"- In {(nonzero < e[nonzero.index]).sum()} of the other {len(nonzero)} it is below chance. "
    "That is what a useful confidence gives if its sign is not reversed to mean *wrong*."
)

# %% [markdown]
# ## One choice at a time
#
# From here on we use the stricter test of the last chapter, on SARE's twelve features alone. First come other ways to define a step's energy.
# None needs the model again.


# %%
def other_energies(table):
    energy = table["energy"]
    first, last = (
        table["depth_profile"].map(lambda terms, end=end: terms[end]) for end in (0, -1)
    )
    others = {
        "no first or last term": energy - first - last,
        "step length for energy": table["n_tokens"],
    }
    if layers is None:  # these are stored only for the whole depth
        others["debiased CKA"] = table["energy_debiased"]
        others["embedding layer added"] = energy + table["embedding_term"]
        others["last term before the norm"] = energy - last + table["prenorm_term"]
        others["answer line left out"] = table["energy_without_answer"]
    return others


# %% [markdown]
# Then other states, and each half of the features alone. Every variant sees the same folds.


# %%
def variants(run):
    cases = sare.Cases(run.traces, run.steps)
    wrong, energy, splits = (
        cases.wrong,
        cases.energy_features(),
        make_folds(cases, page.analysis),
    )
    scores = {"default": out_of_fold(wrong, splits, energy)}
    for name, other in other_energies(cases.steps).items():
        scores[name] = out_of_fold(wrong, splits, cases.energy_features(other))
    scores["energy features only"] = out_of_fold(wrong, splits, energy, states=False)
    scores["state features only"] = out_of_fold(wrong, splits)
    pooled = make_folds(cases, page.analysis, pooled_states=True)
    scores["states fitted on all traces"] = out_of_fold(wrong, pooled, energy)
    for k in (K // 2 or 1, 2 * K):
        scores[f"K = {k}"] = out_of_fold(
            wrong, make_folds(cases, replace(page.analysis, K=k)), energy
        )
    return Ranking(wrong, scores, cases.groups)


rankings = page.each(variants)

# %%
changes = page.each(
    lambda r: {name: r.difference(name, "default") for name in list(r.scores)[1:]},
    rankings,
)
for label, change in changes.items():
    page.figure(
        "variants",
        plots.differences(change, "change in AUROC, with 95% interval", label),
    )

# %% tags=["hide-input"]
p_values = iter(
    holm([each.p for change in changes.values() for each in change.values()])
)
for label, change in changes.items():
    clear = [
        f"{name} ({each.value:+.2f})"
        for name, each in change.items()
        if next(p_values) < 0.05
    ]
    reading = (
        f"these clearly move it: {'; '.join(clear)}"
        if clear
        else "no variant clearly moves it"
    )
    reading = (
        "there are too few cases to judge the variants"
        if has_few(rankings[label].wrong)
        else reading
    )
    page.say(
        f"For **{label}**, the default's AUROC is {rankings[label].estimate('default')}. "
        f"After Holm's correction, {reading}."
    )
    page.save(f"variants-{label}", pd.DataFrame(change.values(), index=list(change)))

# %% [markdown]
# The best of many variants will flatter the method by luck alone. Read this as a map of what matters, and test any favourite on new traces.
#
# ## Which traces, and which grader?
#
# Two choices change the cases themselves, so their results are not paired with the default's. The cells are AUROCs.


# %%
def auroc_on(run, **selection):
    cases, default = sare.Cases(run.traces, run.steps, **selection), rankings[run.label]
    if (
        cases.traces.equals(sare.Cases(run.traces, run.steps).traces)
        and (cases.wrong == default.wrong).all()
    ):
        return default.estimate("default")
    scores = out_of_fold(
        cases.wrong, make_folds(cases, page.analysis), cases.energy_features()
    )
    return Ranking(cases.wrong, {"SARE": scores}, cases.groups).estimate("SARE")


def selections(run):
    return {
        "default": auroc_on(run),
        "paper's grader": auroc_on(run, grader="correct_paper"),
        "with traces that lack an answer": auroc_on(run, every_trace=True),
    }


page.table(
    "selections", page.each(selections, {label: page.runs[label] for label in rankings})
)
