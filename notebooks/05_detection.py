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
# # Does energy predict a wrong answer?
#
# The paper's second research question (its 5.3) is practical: without the right answer to hand, can we tell that a trace got it wrong? Its
# [SARE detector](glossary.md#sare-detector) tries to, from a trace's energies and reasoning states. We build that detector, redraw the
# paper's tables, and then test it more strictly against its cheap rivals: a trace's length, and the model's own confidence.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # number of reasoning states
folds = 5  # of the cross-validation
repeats = 3

# %% tags=["hide-input"]
from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import seaborn as sns
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.bootstrap import mean_draws, summarise
from sare_utils.analysis.eligibility import eligible
from sare_utils.analysis.energies import TREATMENTS
from sare_utils.analysis.methods import CONFIDENCES, Method
from sare_utils.analysis.paper_protocol import Protocol
from sare_utils.analysis.ranking import Ranking
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.store.comparing import by_model, first_of_each_model, first_only

choices = sare.Choices(globals())
page = sare.Page("05_detection", choices)

# %% [markdown]
# ## The detector
#
# It starts from each step's [energy](glossary.md#energy) and [reasoning state](glossary.md#reasoning-state). Here they are for one trace.

# %%
clusterer = KMeans(K, n_init=10, random_state=42)
choices.use(clusterer=clusterer)


def with_states(run):
    steps = sare.measured_steps(run, choices.analysis)
    return sare.find_states(steps, clusterer=clusterer)


example = page.each(with_states, first_only({run: run for run in choices.runs}))
for run, steps in example.items():
    trace = steps[steps["id"] == steps["id"].iloc[0]].set_index("step")
    trace = trace[["energy", "state"]].rename(index="step {}".format)
    page.table("one_trace", trace, f"The first trace of {run.label}.")

# %% [markdown]
# The trace becomes twelve *features*: seven numbers about its energies, and five about its reasoning states. The paper names them, and
# [the definitions are ours](choices.md#states-and-features). Every result below uses this function, so a line added to it is a 13th feature.


# %%
def features(steps):
    E, states = steps["energy"].to_numpy(), steps["state"].tolist()
    change = np.diff(E)
    rises, falls = change > 0, change < 0
    shares = np.array(list(Counter(states).values())) / len(states)
    moves = max(len(states) - 1, 1)
    distinct_moves = len(set(pairwise(states)))
    return {
        "mean": E.mean(),
        "median": np.median(E),
        "std": E.std(),
        "range": np.ptp(E),
        "volatility": np.abs(change).sum() / moves,
        "peaks": np.sum(rises[:-1] & falls[1:]),
        "valleys": np.sum(falls[:-1] & rises[1:]),
        "cluster_entropy": np.sum(shares * np.log(1 / shares)),
        "state_revisits": len(states) - len(shares),
        "unique_transitions": distinct_moves,
        "transition_diversity": distinct_moves / moves,
        "top_state_ratio": shares.max(),
    }


choices.use(features=features)

for steps in example.values():
    ours = sare.trace_features(steps, features)
    page.table("features", ours.iloc[0].to_frame("value"), "That trace's features.")
    page.compare("features", ours, sare.trace_features(steps))

# %% [markdown]
# A logistic regression turns the features into a chance of being wrong. Its penalty depends on their scale, so we standardise them first.

# %%
classifier = make_pipeline(
    StandardScaler(), LogisticRegression(solver="newton-cholesky")
)

choices.use(classifier=classifier)
print(classifier)

# %% [markdown]
# We call that detector *SARE*. The paper's main one, *SARE + count*, also sees the number of tokens in the trace. They compete with five
# *baselines* that need no training: the token count, and four [confidence scores](glossary.md#confidence-scores) that say how sure the model
# was of its tokens. Every score is turned so that higher means wrong.
#
# ## The paper's Tables 1 to 3, beside ours
#
# The paper trains on 70% of the traces, picks a threshold on 10%, and flags the last 20% as wrong or not. It reports [F1](glossary.md#f1),
# which is high if most flags are deserved and most wrong answers are flagged. We do the same, with its grader.
#
# The last column is our addition, in the paper's rows too: the F1 of simply flagging every answer.

# %%
protocols = page.each(lambda run: Protocol(run.traces, run.steps, choices.analysis))
f1 = page.each(lambda protocol: protocol.split(seed=42).table().loc["F1"], protocols)

page.table(
    "tables_1_to_3",
    paper_tables.beside_printed(f1, 1, 2, 3),
    "F1 for finding wrong answers, by the paper's protocol.",
    digits=3,
    paper=["Table 1", "Table 2", "Table 3"],
)

# %% [markdown]
# Flagging every answer misses nothing, and its flags are deserved as often as the model is wrong. With an error rate of $e$, its F1 is
#
# $$
# F_1 = \frac{2e}{1 + e}.
# $$
#
# That is high wherever a model is mostly wrong, and the paper prints $e$ in its Table 4.

# %% tags=["hide-input"]
printed = paper_tables.scores(1, 2, 3)[[Method.SARE_AND_COUNT]]
ax = plots.new_figure(3).subplots()
page.figure(
    "f1_printed",
    plots.against_error_rate(printed, paper_tables.error_rates(), "F1", ax=ax),
    "The paper's own numbers. Each dot is one of its models on one dataset, and a dot on the line does no better than flagging every answer.",
)
seen = paper_tables.observations()
lines = [
    f"- In the paper's tables, where a *cell* is one model on one dataset, {seen['dummy']}",
    f"- {seen['zeros']}",
]
if leads := [
    row[Method.SARE_AND_COUNT] - row[Method.FLAG_EVERYTHING] for row in f1.values()
]:
    if max(leads) <= 0:
        lines.append("- In our runs, SARE never beats flagging every answer.")
    else:
        lines.append(
            f"- In our runs, SARE beats flagging every answer in {sum(lead > 0 for lead in leads)} of {len(leads)}, "
            f"and by {max(leads):.3f} at most."
        )
for run, row in f1.items():
    if run.dataset == "strategyqa":
        lines.append(
            f"- For {run.label}, the same protocol gives the confidence scores an F1 of {span(row[CONFIDENCES])}."
        )
page.say("\n".join(lines))

# %% [markdown]
# None of this shows that SARE has no signal. It shows that F1 mostly reflects the error rate, and is a poor place to look for one.
#
# ## How much is the luck of the split?
#
# A fifth of a run is little to test on. We repeat the paper's protocol with 30 random splits, and score each by [AUROC](glossary.md#auroc):
# the chance that a wrong answer gets a higher score than a right one. Guessing gives 0.5, whatever the error rate.


# %%
def auroc_on(split):
    chances = split.scores[Method.SARE_AND_COUNT]
    return roc_auc_score(split.wrong[split.test], chances[split.test])


def over_splits(protocol):
    return [auroc_on(protocol.split(seed)) for seed in [42, *range(29)]]


spread = page.each(over_splits, first_of_each_model(protocols))
print(
    f"The best and the worst split differ in AUROC by {span(map(np.ptp, spread.values()))}."
)

# %% tags=["hide-input"]
figure = plots.new_figure(0.9 + 0.5 * len(spread))
if spread:
    names = [f"{run.model_title}\non {run.dataset_title}" for run in spread]
    table = pd.DataFrame(dict(zip(names, spread.values(), strict=True)))
    ax, dots = figure.subplots(), {"color": plots.GREEN, "alpha": 0.45, "jitter": False}
    sns.stripplot(table, orient="h", ax=ax, **dots)
    ax.scatter(table.iloc[0], table.columns, s=90, fc="none", ec=plots.INK, zorder=3)
    ax.axvline(0.5, color=plots.GREY, linestyle="--")
    ax.set(xlabel="AUROC of SARE + count", ylim=(len(names) - 0.5, -0.5))
caption = "Each dot is one split of the same traces. The split of the table above is ringed, and the dashed line is guessing."
page.figure("split_spread", figure, caption)

# %% [markdown]
# Two detectors that differ by less than that spread cannot be told apart on a single split.
#
# ## A stricter test
#
# So we use cross-validation. The questions are dealt into folds, and each fold is scored by a detector that was trained on the others, with
# reasoning states fitted on those alone. That is repeated with new folds. We use our own grader, and leave out traces with no final answer.
#
# Two more detectors learn from all five baselines at once, one with SARE's features and one without. A last one shows what no signal looks like:
# it is SARE, with each trace given another trace's features.


# %%
def out_of_fold(wrong, splits, inputs):
    chances = np.empty((choices.analysis.repeats, len(wrong)))
    for fold in splits:
        X = np.column_stack(inputs(fold))
        fitted = clone(classifier).fit(X[fold.train], wrong[fold.train])
        chances[fold.repeat, fold.test] = fitted.predict_proba(X[fold.test])[:, 1]
    return chances


def shuffled(fold):
    return np.random.default_rng(fold.repeat).permutation(fold.features.to_numpy())


def detect(cases, controls=True):
    baselines = cases.baselines()
    count, all_five = baselines[Method.TOKEN_COUNT], list(baselines.values())
    learn = partial(out_of_fold, cases.wrong, cases.folds())
    scores = baselines | {
        Method.SARE_AND_COUNT: learn(lambda fold: [fold.features, count]),
        Method.BASELINES: learn(lambda fold: all_five),
        Method.BASELINES_AND_SARE: learn(lambda fold: [fold.features, *all_five]),
    }
    if controls:
        scores[Method.SARE] = learn(lambda fold: [fold.features])
        scores[Method.SHUFFLED] = learn(lambda fold: [shuffled(fold)])
    return Ranking(cases.wrong, scores, cases.groups, choices.analysis.folds)


def cases_of(run):
    return sare.Cases(run.traces, run.steps, analysis=choices.analysis)


cases = page.each(cases_of)
rankings = page.each(detect, cases)
for run, ranking in first_only(rankings).items():
    library = sare.detect(cases[run]).scores
    ours, library = (
        np.vstack([*ranking.scores.values()]),
        np.vstack([library[name] for name in ranking.scores]),
    )
    page.compare("cross-validation", ours, library)

# %% [markdown]
# Here is every score's AUROC, as a mean over each model's runs: those that [count towards a verdict](01_generation.ipynb), if it has any. A learned score's [interval](glossary.md#interval) covers the luck of its
# training too, so it is wider than a baseline's.


# %%
def mean_scores(rankings, metric="AUROC"):
    methods = next(iter(rankings.values())).scores
    return {
        method: summarise(
            mean_draws(r.draws(method, metric) for r in rankings.values())
        )
        for method in methods
    }


fit = [run for own in by_model(rankings).values() for run in eligible(own) or own]
counted = page.counted({run: rankings[run] for run in fit})
means = page.each(mean_scores, by_model(counted))
print(f"The means are over {len(counted)} of {len(choices.runs)} runs.")


# %% tags=["hide-input"]
def best_first(scores):
    """The methods in the order of the first model's scores."""
    first = next(iter(scores.values()), {})
    return sorted(first, key=lambda method: -first[method].value)


def lead_over_count(rankings):
    return summarise(
        mean_draws(
            r.draws(Method.SARE_AND_COUNT) - r.draws(Method.TOKEN_COUNT)
            for r in rankings.values()
        )
    )


figure = plots.new_figure(1.3 + 10 * (0.14 + 0.09 * len(means)))
if means:
    ax = figure.subplots()
    plots.intervals(means, ax=ax, rows=best_first(means), label="AUROC", null=0.5)
    plots.label_once(figure)
caption = "Mean AUROC under cross-validation, with 95% intervals. Scores that use SARE are green, and the dashed line is guessing."
page.figure("mean_auroc", figure, caption)
page.save("mean_auroc", pd.DataFrame(means), "Mean AUROC, with 95% intervals.")

of_runs = {run: mean_scores({run: ranking}) for run, ranking in rankings.items()}
page.save("auroc", of_runs, "AUROC under cross-validation, with 95% intervals.")
if len(of_runs) > len(means):
    three = [Method.SARE_AND_COUNT, Method.TOKEN_COUNT, Method.ENTROPY]
    shown = {
        run: {method: row[method] for method in three} for run, row in of_runs.items()
    }
    figure = plots.interval_panels(plots.by_dataset(shown), label="AUROC", null=0.5)
    page.figure("auroc", figure, "Three of those scores, dataset by dataset.")

lines = []
for name, row in means.items():
    sare_auroc, count = row[Method.SARE_AND_COUNT], row[Method.TOKEN_COUNT]
    confidence = span(row[method].value for method in CONFIDENCES)
    reading = "clearly beats" if sare_auroc.low > 0.5 else "does not clearly beat"
    lines.append(
        f"- In {name}, SARE + count {reading} guessing, with an AUROC of {sare_auroc.value:.2f}. "
        f"The token count alone gets {count.value:.2f}, and the confidence scores {confidence}."
    )
if lines:
    page.say("\n".join(lines))
    ahead = [name for name in means if lead_over_count(by_model(counted)[name]).low > 0]
    against_count = "It does not clearly beat the token count alone, in any model."
    if ahead:
        against_count = f"It clearly beats the token count alone in {in_words(ahead)}."
    page.summary(
        "The paper's detector, *SARE + count*, learns from a trace's energies, its reasoning states and its token count. "
        f"{against_count} "
        "A score's AUROC is the chance that it ranks a wrong answer above a right one, so guessing gets 0.5."
    )
    page.summary("\n".join(lines))

# %% [markdown]
# ## Does SARE match or beat confidence?
#
# That is the abstract's claim. We compare SARE + count with the mean of the four confidence scores, which is easier to match than the best of
# them, and allow it to fall 0.02 short. Both are scored on the same resamples, so their difference has an interval of its own. A run counts
# only if one of the two clearly beats guessing there.
#
# As for [every verdict](choices.md#how-a-verdict-is-reached), the detectors are trained again under each treatment of outliers and length.
# With length taken out, neither side can use the token count.


# %%
def under_treatments(run):
    others = [treatment for treatment in TREATMENTS if treatment != "energy"]
    return {"energy": rankings[run]} | {
        treatment: detect(cases[run].treated(treatment), controls=False)
        for treatment in others
    }


treated = page.each(under_treatments, {run: run for run in eligible(counted)})
page.verdict("against_confidence", treated)

# %% [markdown]
# Confidence comes free with generation, while SARE needs every layer's hidden states and graded traces to train on. So a match alone is no
# reason to use it. The next test asks for one.
#
# ## Does geometry tell more than surface signals?
#
# The abstract concludes that SARE holds information "beyond surface-level signals". If so, a detector that already has the token count and
# all four confidence scores should improve when it is given SARE's features too.
# In a run with only a few dozen wrong answers, extra features can also lower the AUROC by overfitting. So a lower AUROC there shows only that they do not help with so little data.

# %%
page.verdict("beyond_surface", treated)

# %% [markdown]
# Twelve more features cost a detector a little even if they are harmless, since it has to learn their weights from a few hundred traces.
# To see how much, we add shuffled ones.


# %%
def gains(run):
    own, all_five = cases[run], cases[run].baselines().values()
    noise = out_of_fold(
        own.wrong, own.folds(), lambda fold: [shuffled(fold), *all_five]
    )
    with_noise = Ranking(
        own.wrong, {"noise": noise}, own.groups, choices.analysis.folds
    )
    without = rankings[run].draws(Method.BASELINES)
    return {
        "SARE's features": rankings[run].draws(Method.BASELINES_AND_SARE) - without,
        "shuffled features": with_noise.draws("noise") - without,
    }


def mean_gains(own):
    added = pd.DataFrame(list(own.values()))
    return {name: summarise(mean_draws(draws)) for name, draws in added.items()}


added = page.each(gains, {run: run for run in counted})
mean_added = page.each(mean_gains, by_model(added))
caption = "What each adds to the AUROC of the five baselines together."
page.table("gains_mean", mean_added, caption, digits=3)

# %% tags=["hide-input"]
page.save(
    "gains", {run: mean_gains({run: row}) for run, row in added.items()}, caption, 3
)
lines = []
for name, own in by_model(added).items():
    lead = summarise(
        mean_draws(
            row["SARE's features"] - row["shuffled features"] for row in own.values()
        )
    )
    if lead.low > 0:
        reading = "do clearly better than shuffled ones, so they hold something that the baselines lack"
    elif lead.high < 0:
        reading = "do clearly worse than shuffled ones"
    else:
        reading = "are not clearly worth more than shuffled ones"
    lines.append(
        f"- In {name}, SARE's features {reading}. The difference is {lead.text(3)}."
    )
page.say("\n".join(lines))

# %% [markdown]
# ## How many of the flags are deserved?
#
# Suppose that we check the traces with the highest scores first. *Precision* is the share of those that are wrong, and *recall* is the share of
# all wrong answers found so far. [AUPRC](glossary.md#auprc) is the mean height of this curve.


# %%
def curves(ranking, ax):
    recalls = np.linspace(0.05, 1, 96)
    lines = {Method.SARE_AND_COUNT: "-", Method.ENTROPY: "-", Method.TOKEN_COUNT: ":"}
    for method, line in lines.items():
        precisions = []
        for score in np.atleast_2d(ranking.scores[method]):
            precision, recall, _ = precision_recall_curve(ranking.wrong, score)
            precisions.append(np.interp(recalls, recall[::-1], precision[::-1]))
        mean = np.mean(precisions, axis=0)
        ax.plot(recalls, mean, line, color=method.colour, label=method.label)
    ax.axhline(ranking.wrong.mean(), color=plots.GREY, linestyle="--", label="Guessing")
    ax.set(xlabel="recall", ylabel="precision")


figure = plots.panels(curves, first_of_each_model(rankings), height=2, share="xy")
caption = "Precision against recall, in each model's first run. Guessing has the precision of the model's error rate."
page.figure("precision_recall", figure, caption)

# %% tags=["hide-input"]
auprcs = {run: mean_scores({run: own}, "AUPRC") for run, own in rankings.items()}
page.save("auprc", auprcs, "AUPRC under cross-validation, with 95% intervals.")
mean_auprcs = {
    name: mean_scores(own, "AUPRC") for name, own in by_model(counted).items()
}
page.save("mean_auprc", pd.DataFrame(mean_auprcs), "Mean AUPRC, with 95% intervals.")
page.say(
    "\n".join(
        f"- For {run.label}, SARE + count has an AUPRC of {row[Method.SARE_AND_COUNT].value:.2f} and entropy {row[Method.ENTROPY].value:.2f}, "
        f"where guessing gets {rankings[run].wrong.mean():.2f}."
        for run, row in first_of_each_model(auprcs).items()
    )
)

# %% [markdown]
# The gap above guessing is what a reviewer of traces would gain by following a score.
#
# ## What does the detector lean on?
#
# We fit the logistic regression once on all of a run's traces, and read its weights.


# %%
def weights(cases):
    X = cases.features(cases.states()).assign(token_count=cases.traces["n_tokens"])
    scaled = StandardScaler().fit_transform(X)
    regression = LogisticRegression(solver="newton-cholesky").fit(scaled, cases.wrong)
    return pd.Series(regression.coef_[0], X.columns.str.replace("_", " "))


fitted = page.each(weights, {run: cases[run] for run in rankings})
page.save("coefficients", fitted, "The weight of each standardised feature.")

# %% tags=["hide-input"]
figure = plots.new_figure(5.2)
if fitted:
    ax, of_models = figure.subplots(), by_model(fitted)
    for place, (name, own) in enumerate(of_models.items()):
        table = pd.DataFrame(own.values())
        rows = np.arange(table.shape[1]) + 0.6 * (place + 0.5) / len(of_models) - 0.3
        look = {
            "marker": "os^Dv*"[place % 6],
            "s": 20,
            "ec": plots.GREEN,
            "label": name,
        }
        ax.scatter(
            table,
            np.tile(rows, (len(table), 1)),
            fc="white" if place % 2 else plots.GREEN,
            **look,
        )
    ax.set(
        yticks=range(table.shape[1]),
        yticklabels=table.columns,
        ylim=(table.shape[1] - 0.5, -0.5),
    )
    ax.axvline(0, color=plots.GREY, linestyle="--", linewidth=1)
    ax.set(xlabel="weight, for one standard deviation of the feature")
    plots.label_once(figure)
caption = "Each dot is one run. Right of the dashed line, more of the feature points to a wrong answer."
page.figure("coefficients", figure, caption)

lines = []
for name, own in by_model(fitted).items():
    mean = pd.DataFrame(list(own.values())).mean()
    heaviest = mean[mean.abs().nlargest(2).index]
    listed = in_words(
        f"*{feature}* ({weight:+.2f})" for feature, weight in heaviest.items()
    )
    lines.append(f"- In {name}, the largest mean weights are on {listed}.")
page.say("\n".join(lines))

# %% [markdown]
# Features that move together share their weight, and can even take opposite signs. So only a feature whose dots keep to one side, run after
# run, says something about reasoning.
