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
# The paper's second research question (its 5.3) is practical: without knowing the answer, can we tell that a trace got it wrong?
# We build its detector, run its protocol, look at what its tables can show, and then ask again with a stricter test.
#
# In the code, `choices` holds the runs and the method, and `page.each` applies a function to every run. [Edit the method](notebooks.md#change-the-method), and the results follow.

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
from sare_utils.analysis.bootstrap import clear, mean_draws, summarise
from sare_utils.analysis.methods import Method
from sare_utils.analysis.paper_protocol import Protocol
from sare_utils.analysis.ranking import Ranking
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.store.comparing import by_model, first_only

choices = sare.Choices(globals())
page = sare.Page("05_detection", choices)

# %% [markdown]
# ## Twelve features
#
# The detector starts from each step's energy and reasoning state. Here is one trace.

# %%
clusterer = KMeans(K, n_init=10, random_state=42)
choices.use(clusterer=clusterer)


def with_states(run):
    steps = sare.measured_steps(run, choices.analysis)
    return sare.find_states(steps, clusterer=clusterer)


example = page.each(with_states, first_only({run: run for run in choices.runs}))
for run, steps in example.items():
    trace = steps[steps["id"] == steps["id"].iloc[0]].set_index("step")
    caption = f"The steps of the first trace of {run.label}."
    page.table("one_trace", trace[["energy", "state"]], caption)

# %% [markdown]
# A trace becomes seven numbers about its energies and five about its states. The paper names them, and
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
# ## The detector
#
# A logistic regression turns these features, with the token count, into a chance of being wrong. Its penalty depends on their scale,
# so we standardise them first.

# %%
classifier = make_pipeline(
    StandardScaler(), LogisticRegression(solver="newton-cholesky")
)

choices.use(classifier=classifier)
print(classifier)

# %% [markdown]
# It competes with five baselines: the token count alone, and four measures of the model's confidence. Each is turned so that higher means wrong.
#
# ## Tables 1 to 3, by the paper's protocol
#
# The paper trains on 70% of the traces, picks a threshold on 10%, and reports F1 on the last 20%. We do the same, with its grader.
# We add one column, for flagging every answer as wrong.

# %%
protocols = page.each(lambda run: Protocol(run.traces, run.steps, choices.analysis))
splits = page.each(lambda protocol: protocol.split(seed=42), protocols)
f1 = page.each(lambda split: split.table().loc["F1"].drop(Method.SARE), splits)

page.table("tables_1_to_3", f1, "Tables 1 to 3, re-run: F1 for wrong answers.", 3)

# %% tags=["hide-input"]
leads = [
    row[Method.SARE_AND_COUNT] - row[Method.FLAG_EVERYTHING] for row in f1.values()
]
if leads and max(leads) <= 0:
    page.say("By F1, SARE never beats flagging every answer.")
elif leads:
    page.say(
        f"By F1, SARE beats flagging every answer in {sum(lead > 0 for lead in leads)} of {len(leads)} runs, "
        f"and by {max(leads):.3f} at most."
    )

# %% [markdown]
# Flagging every answer misses nothing, and its precision is the error rate $e$. So its F1 is
#
# $$
# F_1 = \frac{2e}{1 + e},
# $$
#
# which is high wherever a model is mostly wrong. The paper prints $e$ in its Table 4, so we can add that column to its own tables.

# %% tags=["hide-input"]
page.printed("F1", [1, 2, 3])
printed = paper_tables.scores(1, 2, 3)[[Method.SARE_AND_COUNT]]
ax = plots.new_figure(3.2).subplots()
page.figure(
    "f1_printed",
    plots.against_error_rate(printed, paper_tables.error_rates(), "F1", ax=ax),
    "From the paper's Tables 1 to 4. Each dot is one model on one dataset.",
)
page.say(
    f"{paper_tables.observations()['dummy']} This does not show that SARE has no signal, "
    "only that F1 is a poor place to look for one."
)

# %% [markdown]
# ### The zeros on StrategyQA
#
# The paper prints an F1 of zero for all four confidence scores on StrategyQA, and puts it down to a threshold that flags nothing.
# A search for the best F1 can always do better than that, by flagging everything, which is our control.

# %%
page.verdict("zeros", splits)

# %% [markdown]
# ### How much is the luck of the split?
#
# A fifth of a run is little to test on. We repeat the paper's protocol with other random splits, and score each by AUROC: the chance
# that a wrong answer is ranked above a right one.


# %%
def auroc_on(split):
    chances = split.scores[Method.SARE_AND_COUNT]
    return roc_auc_score(split.wrong[split.test], chances[split.test])


def over_splits(protocol):
    return [auroc_on(protocol.split(seed)) for seed in [42, *range(29)]]


spread = page.each(over_splits, protocols)
figure = plots.new_figure(1 + 0.25 * len(spread))
if spread:
    table = pd.DataFrame({run.label: aurocs for run, aurocs in spread.items()})
    ax, dots = figure.subplots(), {"color": plots.GREEN, "alpha": 0.45, "jitter": False}
    sns.stripplot(table, orient="h", ax=ax, **dots)
    ax.scatter(table.iloc[0], table.columns, s=70, fc="none", ec="black")
    ax.axvline(0.5, color=plots.GREY, linestyle="--")
    ax.set_xlabel("AUROC of SARE with the token count")
page.figure("split_spread", figure, "30 splits. The one in the tables is ringed.")

# %% tags=["hide-input"]
if spread:
    page.say(
        f"The luckiest and the unluckiest split differ by {span(map(np.ptp, spread.values()))} in AUROC."
    )

# %% [markdown]
# ## A stricter test
#
# So we cross-validate, several times over. We use the better grader, leave out traces with no final answer, and score the whole ranking,
# so that no threshold is needed. `cases.folds()` fits the clusterer on each fold's training traces alone, and gives the fold its `features`.
#
# Two controls show what no signal looks like: flagging every answer, and SARE's detector when each label is given another trace's features.


# %%
def out_of_fold(wrong, splits, inputs):
    chances = np.empty((choices.analysis.repeats, len(wrong)))
    for fold in splits:
        X = np.column_stack(inputs(fold))
        fitted = clone(classifier).fit(X[fold.train], wrong[fold.train])
        chances[fold.repeat, fold.test] = fitted.predict_proba(X)[fold.test, 1]
    return chances


def shuffled(fold):
    return np.random.default_rng(fold.repeat).permutation(fold.features.to_numpy())


def detect(cases):
    baselines = cases.baselines()
    count, all_five = baselines[Method.TOKEN_COUNT], list(baselines.values())
    learn = partial(out_of_fold, cases.wrong, cases.folds())
    scores = {
        Method.SARE_AND_COUNT: learn(lambda fold: [fold.features, count]),
        Method.SARE: learn(lambda fold: [fold.features]),
        **baselines,
        Method.BASELINES: learn(lambda fold: all_five),
        Method.BASELINES_AND_SARE: learn(lambda fold: [fold.features, *all_five]),
        Method.SHUFFLED: learn(lambda fold: [shuffled(fold)]),
        Method.FLAG_EVERYTHING: np.ones(len(cases.wrong)),
    }
    return Ranking(cases.wrong, scores, groups=cases.groups)


def cases_of(run):
    return sare.Cases(run.traces, run.steps, analysis=choices.analysis)


cases = page.each(cases_of)
rankings = page.each(detect, cases)
for run, ranking in first_only(rankings).items():
    ours, library = ranking.scores, sare.detect(cases[run]).scores
    page.compare(
        "cross-validation", np.vstack([*ours.values()]), np.vstack([*library.values()])
    )

# %% [markdown]
# A `Ranking` gives each score's AUROC, with an interval from resampling the traces. The controls are grey.


# %%
def estimates(ranking, metric="AUROC"):
    return {method: ranking.estimate(method, metric) for method in ranking.scores}


aurocs = page.each(estimates, rankings)
figure = plots.interval_panels(plots.by_dataset(aurocs), label="AUROC", null=0.5)
caption = "AUROC under cross-validation, with 95% intervals. The dashed line is chance."
page.save("auroc", aurocs, caption)
page.figure("auroc", figure, caption)

# %% [markdown]
# The paper claims that SARE matches or beats the confidence scores. We compare it with their mean.

# %%
page.verdict("against_confidence", rankings)

# %% [markdown]
# Here is every score, as a mean over each model's runs.


# %%
def mean_scores(rankings, metric):
    methods = next(iter(rankings.values())).scores
    return {
        method: summarise(
            mean_draws(r.draws(method, metric) for r in rankings.values())
        )
        for method in methods
    }


def side_by_side(metric):
    columns = {name: mean_scores(own, metric) for name, own in counted.items()}
    return pd.DataFrame(columns)


counted = by_model(page.counted(rankings))
page.table("mean_auroc", side_by_side("AUROC"), "Mean AUROC, with 95% intervals.")

# %% [markdown]
# AUPRC is the mean precision as more and more of the wrong answers are caught. Its chance level is the error rate, which differs from run
# to run, and is what flagging every answer gets.

# %% tags=["hide-input"]
auprcs = page.each(lambda ranking: estimates(ranking, "AUPRC"), rankings)
caption = "AUPRC under cross-validation, with 95% intervals."
page.figure(
    "auprc", plots.interval_panels(plots.by_dataset(auprcs), label="AUPRC"), caption
)
page.save("auprc", auprcs, caption)
page.save("mean_auprc", side_by_side("AUPRC"), "Mean AUPRC, with 95% intervals.")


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
    ax.axhline(ranking.wrong.mean(), color=plots.GREY, linestyle="--", linewidth=1)
    ax.set(xlabel="recall", ylabel="precision")


page.figure(
    "precision_recall",
    plots.panels(curves, rankings, share="x"),
    "The curves behind three of those rows. The dashed line is chance.",
)

# %% [markdown]
# ## What does the detector lean on?
#
# We fit a logistic regression once on all of a run's traces, with every feature scaled to one standard deviation. Features that move together share
# their weight, so read a pattern across runs, and not one cell.


# %%
def weights(cases):
    X = cases.features(cases.states()).assign(token_count=cases.traces["n_tokens"])
    scaled = StandardScaler().fit_transform(X)
    regression = LogisticRegression(solver="newton-cholesky").fit(scaled, cases.wrong)
    return pd.Series(regression.coef_[0], X.columns.str.replace("_", " "))


fitted = page.each(weights, {run: cases[run] for run in rankings})
figure = plots.new_figure(5)
if fitted:
    table = pd.DataFrame({run.label: own for run, own in fitted.items()}).T
    colours = sns.blend_palette([plots.BLUE, "white", plots.ORANGE], as_cmap=True)
    look = {"annot": True, "fmt": "z.1f", "annot_kws": {"size": 8}, "cbar": False}
    sns.heatmap(table, cmap=colours, center=0, ax=figure.subplots(), **look)
caption = (
    "Change in log odds. Orange points to a wrong answer, and blue to a right one."
)
page.figure("coefficients", figure, caption)

# %% [markdown]
# ## Does SARE add to length and confidence?
#
# Overlapping intervals can hide a steady difference, so we compare scores on the same resamples.
# The token count alone is not fitted, so it is easy to beat wherever long answers tend to be right. The last comparison is the fair one.

# %%
comparisons = {
    "over chance": (Method.SARE, Method.FLAG_EVERYTHING),
    "over the token count": (Method.SARE_AND_COUNT, Method.TOKEN_COUNT),
    "over all baselines": (Method.BASELINES_AND_SARE, Method.BASELINES),
}


def mean_gains(rankings):
    return {
        name: summarise(mean_draws(r.draws(more) - r.draws(less) for r in rankings))
        for name, (more, less) in comparisons.items()
    }


gains = page.each(lambda ranking: mean_gains([ranking]), rankings)
page.table("gains", gains, "What SARE adds to AUROC, with 95% intervals.")

# %% tags=["hide-input"]
means = {name: mean_gains(own.values()) for name, own in counted.items()}
page.table("gains_mean", means, "The same, as means over each model's runs.")

lines = []
for name, own in counted.items():
    found = clear(
        {(run, test): gains[run][test] for run in own for test in comparisons}
    )
    fair = {
        run.dataset_title: gain
        for (run, test), gain in found.items()
        if test == "over all baselines"
    }
    parts = []
    if helps := [dataset for dataset, gain in fair.items() if gain.value > 0]:
        parts.append(f"SARE clearly adds to the baselines on {in_words(helps)}")
    if hurts := [dataset for dataset in fair if dataset not in helps]:
        parts.append(
            f"adding SARE clearly makes the baselines worse on {in_words(hurts)}"
        )
    reading = (
        "; ".join(parts)
        or "adding SARE to the baselines makes no clear difference on any dataset"
    )
    lines.append(f"- In {name}, {reading}.")
if lines:
    page.say("Allowing for the number of a model's tests, by Holm's method:")
    page.say("\n".join(lines))

# %% [markdown]
# These answers hold for the models and data on this page. The intervals cover the choice of traces, and not the refitting of the detector,
# so they are somewhat narrow for a small run.
