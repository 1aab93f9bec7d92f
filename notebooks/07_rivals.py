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
# # What is the best way to tell that an answer is wrong?
#
# The paper compares SARE with a trace's length and the model's confidence. This chapter adds stronger rivals, controls that never look inside the model,
# and the best detector that we could build. It then asks what energy contributes, and what several answers to one question add.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # number of reasoning states
folds = 5  # of the cross-validation
repeats = 3

# %% tags=["hide-input"]
from contextlib import suppress

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import sare_utils as sare
from sare_utils.analysis.bootstrap import (
    Bootstrap,
    cover_training,
    mean_draws,
    summarise,
)
from sare_utils.analysis.energies import has_energy
from sare_utils.analysis.methods import Method
from sare_utils.analysis.ranking import Ranking
from sare_utils.beyond import rivals, voting
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.errors import CannotCompute
from sare_utils.store.comparing import by_model

choices = sare.Choices(globals())
page = sare.Page("07_rivals", choices)

# %% [markdown]
# ## The contenders
#
# A *score* gives each [trace](glossary.md#trace) a number, which should be higher when its answer is wrong. We judge it by [AUROC](glossary.md#auroc):
# the chance that a wrong answer gets a higher score than a right one. Guessing gives 0.5.
#
# | Score | What it reads | Learns from graded traces |
# |---|---|---|
# | Question length, token count | The length of the question, or of the response | No |
# | TF-IDF | Which words occur in the question, or in it and the response, weighted by their rarity | Yes |
# | Number checks | The text's numbers: sums that are wrong, figures of the question that go unused, an answer that is a fraction | Yes |
# | Log-probability, entropy, self-certainty | The paper's [confidence scores](glossary.md#confidence-scores). Perplexity ranks traces as log-probability does | No |
# | Least log-probability | The single most surprising token | No |
# | DeepConf ([Fu et al.](references.md)) | How sharply the 20 likeliest tokens' probabilities fall away | No |
# | CoE-R, CoE-C ([Wang et al.](references.md)) | How far the response's mean [hidden state](glossary.md#hidden-state) moves and turns, layer by layer | No |
# | SARE + count | [The paper's detector](glossary.md#sare-detector): 12 features of energy and reasoning states, and the token count | Yes |
# | Length and confidence | The lengths and the confidence scores together, step by step | Yes |
# | Linear probe | The response's mean hidden state, two thirds of the way up the model | Yes |
#
# The first three rows are controls: they need no model. What they reach can be had from the text, and says nothing about the model's reasoning.
#
# **Our detector** fits a ridge regression to each of several groups of features, and then a logistic regression to their predictions.
# Its output, `p_wrong`, is the chance that the answer is wrong. The groups are:
#
# - the lengths of the question and the response, and the model's mean confidence, step by step;
# - its confidence just at the numbers, the operators and the answer;
# - the number checks;
# - the last step's mean hidden state, and its last token's, each at two depths.
#
# **Our earlier detector** has only lengths, mean confidence, and the last step's mean hidden state. A run that was recorded without its tokens can be scored only by that one.
#
# ## The leaderboard
#
# Every score is judged on the same traces: those that give a final answer. A score that learns is judged [out of fold](glossary.md#out-of-fold), on questions that it was not trained on.

# %%
runs, analysis = choices.runs, choices.analysis
learned = dict(zip(runs, rivals.learned_scores(runs, analysis), strict=True))
boards = page.counted(
    page.each(lambda run: rivals.leaderboard(run, learned[run], analysis))
)


def mean_auroc(own, method):
    """Over some of one model's runs: the value, and then each bootstrap resample's."""
    return mean_draws(board.draws(method) for board in own.values())


def lead(own, method, other):
    return summarise(mean_auroc(own, method) - mean_auroc(own, other))


# %% tags=["hide-input"]
NO_MODEL = [
    Method.QUESTION_WORDS,
    Method.ALL_WORDS,
    Method.NUMBER_CHECKS,
    Method.QUESTION_LENGTH,
    Method.TOKEN_COUNT,
]
CONTENDERS = [
    Method.OURS,
    Method.FIRST_DESIGN,
    Method.PROBE,
    Method.PLAIN,
    Method.SARE_AND_COUNT,
    *NO_MODEL,
    Method.LOG_PROBABILITY,
    Method.ENTROPY,
    Method.SELF_CERTAINTY,
    Method.LEAST_LOG_PROBABILITY,
    Method.DEEPCONF,
    Method.COE_R,
    Method.COE_C,
]


def all_have(own, method):
    return all(method in board.scores for board in own.values())


def newest(own):
    """The later of our two designs by which all these runs were scored."""
    return Method.OURS if all_have(own, Method.OURS) else Method.FIRST_DESIGN


def datasets_of(own):
    titles = [run.dataset_title for run in own]
    return in_words(titles) if len(titles) < 3 else f"{len(titles)} datasets"


def best_first(series):
    """The rows of several series of estimates, by the value in the first that has each."""
    values = {}
    for estimates in series.values():
        values = {row: estimate.value for row, estimate in estimates.items()} | values
    return sorted(values, key=values.get, reverse=True)


def show_aurocs(name, series, caption, **options):
    panels = {"": series} if series else {}
    figure = plots.interval_panels(
        panels, rows=best_first(series), label="AUROC", null=0.5, **options
    )
    page.figure(name, figure, caption)
    page.save(name, pd.DataFrame(series).reindex(best_first(series)), caption, 3)


models = by_model(boards)
means = {
    f"{name}, {datasets_of(own)}": {
        method: summarise(mean_auroc(own, method))
        for method in CONTENDERS
        if all_have(own, method)
    }
    for name, own in models.items()
}
show_aurocs(
    "leaderboard",
    means,
    "Mean AUROC over each model's runs, with 95% intervals, sorted by the first model's. The dashed line is guessing. "
    "The grey controls read only the text, and green is the paper's detector. A score is shown only if all of a model's runs have it.",
)
shown = [
    Method.QUESTION_WORDS,
    Method.ALL_WORDS,
    Method.SARE_AND_COUNT,
    Method.PROBE,
    Method.FIRST_DESIGN,
    Method.OURS,
]
by_run = {
    run: {
        method: board.estimate(method) if method in board.scores else "not scored"
        for method in shown
    }
    for run, board in boards.items()
}
page.table("by_run", by_run, "AUROC in each run, with 95% intervals.")
if not all(run.has_pooled for run in boards):
    page.say(
        "A shared run holds neither questions nor hidden states. The scores that need those were recorded with it, "
        "and do not follow this page's parameters."
    )

# %% tags=["hide-input"]
lines, answer = [], []
for name, own in models.items():
    ours = newest(own)
    value = {m: mean_auroc(own, m)[0] for m in CONTENDERS if all_have(own, m)}
    control = max((method for method in NO_MODEL if method in value), key=value.get)
    leads = [
        f"*{other.label}* is {lead(own, ours, other).text(3)}"
        for other in (Method.SARE_AND_COUNT, Method.PROBE, control)
    ]
    line = f"- **{name}:** {ours.label.lower()}'s lead over {'; over '.join(leads)}."
    if flattered := [run.dataset_title for run in own if rivals.is_design_run(run)]:
        line += f" It was designed on {in_words(flattered)}, which flatters it."
    lines.append(line)
    called = "our detector" if ours is Method.OURS else "our detector's earlier design"
    answer.append(
        f"For {name} on {datasets_of(own)}, {called} finds wrong answers with an AUROC of {value[ours]:.2f}. "
        f"A linear probe reaches {value[Method.PROBE]:.2f}, the text alone {value[control]:.2f}, and the paper's detector {value[Method.SARE_AND_COUNT]:.2f}."
    )
    if all(map(rivals.is_design_run, own)):
        answer[-1] += " Ours was designed on these traces, which flatters it."
if lines:
    opening = "Three comparisons matter most: with the paper's detector, with the probe, and with the best score that needs no model."
    page.say("\n".join([opening, "", *lines]))

from_the_question = [
    run
    for run, board in boards.items()
    if Method.QUESTION_WORDS in board.scores
    and board.difference(newest({run: board}), Method.QUESTION_WORDS).low <= 0
]
if from_the_question:
    where = [
        f"{name} on {in_words(run.dataset_title for run in own)}"
        for name, own in by_model(dict.fromkeys(from_the_question)).items()
    ]
    page.say(
        f"For {'; and '.join(where)}, our detector is not clearly better than the question's words alone. "
        "There it may only have learned which kinds of question are easy, such as those answered by yes or no."
    )

deep = {}
for run, board in boards.items():
    with suppress(CannotCompute):
        deep[run] = rivals.with_deep_thinking(run, board, analysis)
if deep:
    sizes = span((len(board.wrong) for board in deep.values()), ".0f")
    results = [
        f"{summarise(mean_auroc(own, Method.DEEP_THINKING))} for {name}, where entropy has {mean_auroc(own, Method.ENTROPY)[0]:.2f}"
        for name, own in by_model(deep).items()
    ]
    page.say(
        "One more rival is too costly for every trace. The *Deep-Thinking Ratio* ([Chen et al.](references.md)) is the share of tokens "
        f"that the model settles on only in its last layers. On {sizes} traces of each run, its AUROC is {'; and '.join(results)}."
    )
if answer:
    page.headline(answer[0])

# %% [markdown]
# ## How the design was chosen, and whether it met its aims
#
# A design that is picked for doing well on some traces will look too good on them. So we picked ours on one *design run*, SmolLM2-1.7B on GSM8K,
# by adding each candidate to our earlier detector and keeping the three that helped. The earlier one had itself been picked on the same run, and on CommonsenseQA.
# [Step risks](glossary.md#step-risk) were ruled out beforehand, since they need steps that people labelled, and were tried only to see what that costs.
#
# The other runs are not wholly untouched. Before any design, a pilot tried SARE, confidence and six probes on 625 of the design run's traces.
# And we had seen how the earlier detector and its rivals did on SmolLM3-3B's GSM8K run before we designed this one, though no candidate was tried there.

# %% tags=["hide-input"]
on_design = []
for run, board in boards.items():
    tried = [key for key in rivals.CANDIDATES if key in board.scores]
    if tried:
        rows = {
            key: {
                "AUROC": board.estimate(key),
                "gain over the earlier detector": board.difference(
                    key, Method.FIRST_DESIGN
                ),
            }
            for key in [*tried, Method.OURS]
        }
        caption = f"Every candidate that was tried on {run.label}, with 95% intervals. The last row is the one chosen."
        page.table(page.name_for("tried", run), rows, caption, digits=3)
        before, after = (
            board.estimate(m).value for m in (Method.FIRST_DESIGN, Method.OURS)
        )
        on_design.append(
            f"On the run that it was designed on, {run.label}, our detector's present design has an AUROC of {after:.2f}, where the earlier one has {before:.2f}."
        )


def against_aim(estimate, aim, lacking=()):
    if lacking:
        outcome = f"Not yet testable: it needs {in_words(lacking)} too"
    else:
        outcome = "Met" if estimate.value >= aim else "Missed"
    return {"aim": aim, "result": estimate, "outcome": outcome}


AIMED_AT = {"gsm8k": "GSM8K", "math": "MATH"}
tests = {
    run: board
    for run, board in boards.items()
    if run.model == "HuggingFaceTB/SmolLM3-3B"
    and run.dataset in AIMED_AT
    and {Method.OURS, Method.ALL_WORDS} <= board.scores.keys()
}
if tests:
    tested = {run.dataset for run in tests}
    lacking = [title for name, title in AIMED_AT.items() if name not in tested]
    results = {
        "AUROC": (summarise(mean_auroc(tests, Method.OURS)), 0.87),
        "Lead over the linear probe": (lead(tests, Method.OURS, Method.PROBE), 0.03),
        "Lead over TF-IDF of the text": (
            lead(tests, Method.OURS, Method.ALL_WORDS),
            0.10,
        ),
    }
    sizes = [f"{len(tests[run].wrong)} of {run.dataset_title}" for run in tests]
    caption = f"The aims are for SmolLM3-3B's mean over GSM8K and MATH. The traces judged are {in_words(sizes)}."
    aims = {name: against_aim(*result, lacking) for name, result in results.items()}
    page.table("aims", aims, caption, digits=3)
    gain = lead(tests, Method.OURS, Method.FIRST_DESIGN)
    if gain.low > 0:
        meaning = "so the gain carries over to a model that it was not designed on"
    elif gain.high < 0:
        meaning = "so on this model the earlier design is the better one"
    else:
        meaning = "so the new design is not clearly better on this model"
    on_design.append(
        f"For SmolLM3-3B, its AUROC minus the earlier one's is {gain.text(3)}, {meaning}."
    )
else:
    page.say(
        "The aims are for SmolLM3-3B on GSM8K and MATH: an AUROC of 0.87, which is 0.03 above the probe's and 0.10 above TF-IDF's. "
        "They are **not yet testable**, since no such run here was scored by our present detector."
    )
if on_design:
    page.say(" ".join(on_design))

# %% [markdown]
# ## Does energy add anything?
#
# A score can lose alone and still know something that the others do not. So we give a detector all of the paper's *geometry* as well:
# SARE's 12 features, the steps' energies beside their lengths, and their [depth profiles](glossary.md#depth-profile).

# %%
additions = {
    "added to length and confidence": (Method.PLAIN_AND_GEOMETRY, Method.PLAIN),
    "added to our detector": (Method.OURS_AND_GEOMETRY, Method.OURS),
}
gains = {
    name: {
        column: lead(own, *pair) if all_have(own, pair[0]) else "not scored"
        for column, pair in additions.items()
    }
    for name, own in models.items()
}
caption = "The change in mean AUROC that geometry brings, with 95% intervals."
page.table("geometry", gains, caption, digits=3)

# %% tags=["hide-input"]
helped = [
    f"{name}, when {column}"
    for name, row in gains.items()
    for column, gain in row.items()
    if not isinstance(gain, str) and gain.low > 0
]
if helped:
    on_energy = f"The paper's geometry clearly adds to AUROC only for {'; and for '.join(helped)}."
else:
    on_energy = "For no model does the paper's geometry clearly add to what length and confidence tell."
if gains:
    page.say(on_energy)

# %% [markdown]
# ## Several answers to one question
#
# A score can do well just by knowing which questions are hard. To rule that out, we let the model answer each question several times,
# and compare only right and wrong answers to the *same* question.

# %% tags=["hide-input"]
sampled, sample_scores = {}, {}
for run in choices.all_runs:
    has_samples = run.traces["problem_id"].duplicated().any()
    if has_samples and has_energy(run.steps, analysis.energy):
        same = [r for r in runs if r.path == run.path and r.traces.equals(run.traces)]
        (sample_scores[run],) = (
            [learned[same[0]]] if same else rivals.learned_scores([run], analysis)
        )
        sampled[run] = run
sampled = page.each(
    lambda run: rivals.leaderboard(run, sample_scores[run], analysis), sampled
)
if not sample_scores:
    page.say(
        "> **Not yet testable:** no run here has several traces of a question. `sare run --samples 8` makes one."
    )

on_samples = []
for run, within in page.each(Ranking.within_questions, sampled).items():
    board, ours = sampled[run], newest({run: sampled[run]})
    methods = [method for method in CONTENDERS if method in board.scores]
    series = {
        "within a question": {method: within.estimate(method) for method in methods},
        "over all traces": {method: board.estimate(method) for method in methods},
    }
    if np.ndim(board.scores[ours]) == 1:
        training = "The scores that learn were trained on another run, without any of these questions."
    else:
        training = "A question's traces always share a fold."
    caption = (
        f"AUROC for {run.label}, with 95% intervals: on all {len(board.wrong)} traces, and within each of the "
        f"{len(set(within.groups))} questions that have both right and wrong answers. {training}"
    )
    show_aurocs(page.name_for("within", run), series, caption)
    line = (
        f"Within a question, {ours.label.lower()} has an AUROC of {within.estimate(ours)} for {run.model_title}, "
        f"and the paper's detector {within.estimate(Method.SARE_AND_COUNT)}."
    )
    if within.estimate(ours).low > 0.5:
        line += " So ours sees something in the trace itself, beyond how hard its question is."
    else:
        line += " So ours may know no more than how hard the question is."
    if controls := [method for method in NO_MODEL if method in methods]:
        control = max(controls, key=lambda method: within.estimate(method).value)
        ahead = within.difference(ours, control)
        line += (
            f" The best score that needs no model, *{control.label}*, has {within.estimate(control).value:.2f}, "
            f"and ours is {'clearly' if ahead.low > 0 else 'not clearly'} better: its lead is {ahead}."
        )
    if (by_length := within.estimate(Method.TOKEN_COUNT)).high < 0.5:
        line += f" The token count points the other way, at {by_length}: of two answers to one question, the wrong one tends to be the shorter."
    page.say(line)

# %% [markdown]
# Several answers are also evidence about each other, since a model repeats a right answer more often than any one wrong answer.
# Let each trace vote for its answer with its odds of being right, $(1 - p) / p$, where $p$ is its `p_wrong`. Counting only that question's traces, an answer's chance is then
#
# $$P(\text{right}) = \frac{\text{the odds of its traces}}{1 + \text{the odds of all traces}}$$
#
# The 1 stands for no answer being right. A lone trace keeps its own chance, and nothing is fitted. Two spellings of one answer, such as `18` and `$18.00`, vote together.
# We compared this rule with two others on GPT-3's and SmolLM2-360M's answers, and fixed it before scoring the run below.

# %%
three = pd.DataFrame({"problem_id": "a question", "answer": ["18", "$18.00", "20"]})
three["alone"] = [0.5, 0.6, 0.3]
three["with agreement"] = voting.with_agreement(three, three["alone"])
caption = "A made-up example: p_wrong of three answers to one question."
page.table("agreement_example", three.set_index("answer").iloc[:, 1:], caption)

# %% [markdown]
# Does that find more wrong answers? And does it choose a better answer than a plain majority vote?


# %%
def with_agreement(run):
    board, ours = sampled[run], newest({run: sampled[run]})
    traces = rivals.judged_traces(run, sample_scores[run], analysis)
    if (traces["answer"] == "").all():
        raise CannotCompute("its traces' answers were not extracted")
    chances = board.scores[ours]
    scores = {
        ours: chances,
        "agreement alone": voting.with_agreement(traces, 0.5).to_numpy(),
        "both": np.apply_along_axis(
            lambda row: voting.with_agreement(traces, row).to_numpy(), -1, chances
        ),
    }
    return Ranking(board.wrong, scores, board.groups, board.folds)


def accuracies(run):
    """Of each way to choose a question's answer. A question with no answer counts as wrong."""
    board, ours = sampled[run], newest({run: sampled[run]})
    traces = rivals.judged_traces(run, sample_scores[run], analysis)
    graded = run.traces.dropna(subset="correct").astype({"correct": bool})
    questions = graded.groupby("problem_id")["correct"].agg(["mean", "max"])
    resamples = Bootstrap(questions.reset_index())

    def accuracy(chances):
        chosen = voting.best_answers(traces, chances).set_index("problem_id")
        return resamples.mean(
            chosen["correct"].reindex(questions.index, fill_value=False)
        )

    def weighted_by(method):
        chances = board.scores[method]
        if chances.ndim == 1:
            return accuracy(chances)
        return cover_training(mean_draws(map(accuracy, chances)), board.folds)

    return {
        "One sample": resamples.mean(questions["mean"]),
        "Majority vote": accuracy(np.nan),
        "Vote weighted by SARE + count": weighted_by(Method.SARE_AND_COUNT),
        "Vote weighted by the probe": weighted_by(Method.PROBE),
        "Vote weighted by p_wrong": weighted_by(ours),
        "A perfect choice": resamples.mean(questions["max"]),
    }


# %% tags=["hide-input"]
for run, agreed in page.each(with_agreement, {run: run for run in sampled}).items():
    ours, right = newest({run: sampled[run]}), accuracies(run)
    majority, weighted = right["Majority vote"], right["Vote weighted by p_wrong"]
    rows = {
        rule: {
            "accuracy": summarise(draws),
            "minus the majority's": summarise(draws - majority),
        }
        for rule, draws in right.items()
    }
    rows["Majority vote"]["minus the majority's"] = ""
    per_question = run.traces.groupby("problem_id").size()
    caption = f"{run.label}: the share of {len(per_question)} questions that each rule answers rightly, with paired 95% intervals."
    page.table(page.name_for("chosen", run), rows, caption)
    page.say(
        f"{ours.label} has an AUROC of {agreed.estimate(ours)} alone, and {agreed.estimate('both')} with agreement. "
        f"Agreement alone has {agreed.estimate('agreement alone')}, so the detector adds {agreed.difference('both', 'agreement alone').text(3)} to it."
    )
    gain = summarise(weighted - majority)
    is_aimed_at = (run.model, run.dataset, per_question.max(), ours) == (
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "gsm8k",
        8,
        Method.OURS,
    )
    if is_aimed_at:
        aims = {
            "AUROC with agreement": against_aim(agreed.estimate("both"), 0.92),
            "Accuracy over majority vote": against_aim(gain, 0.05),
        }
        caption = "The aims for this run. Its traces are new, but some of its questions are also in the design run."
        page.table(page.name_for("aims", run), aims, caption, digits=3)
    is_clear = gain.low > 0 or gain.high < 0
    dataset = run.dataset_title if on_samples else run.bare_dataset_title
    on_samples.append(
        f"For {run.model_title} on {dataset}, with {span(per_question, '.0f')} answers to each question, "
        f"a vote weighted by {ours.label.lower()} picks a right one {weighted[0]:.0%} of the time, and a majority vote {majority[0]:.0%}. "
        f"On {len(per_question)} questions, that gap {'is more than' if is_clear else 'could be'} chance."
    )
    (page.say if on_samples[1:] else page.headline)(on_samples[-1])

# %% [markdown]
# ## Can `p_wrong` be taken at its word?
#
# Of the traces given a 70% chance of being wrong, 70% should be. To check, we sort a run's traces into ten bins by `p_wrong`.
# The *calibration error* is the mean gap between a bin's chance and its share of wrong answers. Even exact chances show some gap in bins this small, so we simulate that too.
#
# The last two columns are what a reviewer gains, who has time to check only the tenth of the answers with the highest `p_wrong`.


# %%
def reliability(wrong, chances):
    bins = np.array_split(np.argsort(chances, kind="stable"), 10)
    rows = [(chances[held].mean(), wrong[held].mean(), len(held)) for held in bins]
    return np.array(rows).T  # predicted, observed, traces


def calibration_error(wrong, chances):
    predicted, observed, traces = reliability(wrong, chances)
    return np.average(np.abs(observed - predicted), weights=traces)


def calibration(run):
    ours, wrong = newest({run: boards[run]}), boards[run].wrong
    rounds = np.atleast_2d(boards[run].scores[ours])
    simulated = np.random.default_rng(0).random((50, len(wrong))) < rounds[0]
    return {
        "scored by": ours.label,
        "calibration error": np.mean([calibration_error(wrong, p) for p in rounds]),
        "from noise alone": np.mean(
            [calibration_error(w, rounds[0]) for w in simulated]
        ),
        "wrong, of all": wrong.mean(),
        "wrong, of the top tenth": np.mean(
            [reliability(wrong, p)[1, -1] for p in rounds]
        ),
    }


errors = {run: calibration(run) for run in boards}
page.table("calibration", errors, "How far the chances are from the truth.", digits=3)

# %% tags=["hide-input"]
if errors:
    error = {run: row["calibration error"] for run, row in errors.items()}
    missed = [
        f"{run.label}, where noise alone would give {row['from noise alone']:.2f}"
        for run, row in errors.items()
        if error[run] >= 0.05
    ]
    reading = f"missed in {'; and in '.join(missed)}" if missed else "met in every run"
    page.say(
        f"On traces like those it was trained on, `p_wrong` is off by {span(error.values())} on average. "
        f"The aim of under 0.05 is {reading}."
    )

# %% [markdown]
# ## Does it carry over to another dataset?
#
# Here the detector is fitted on one dataset, and tested on the same model's traces from another.

# %% tags=["hide-input"]
lines = []
for name, own in models.items():
    for design in (Method.OURS, Method.FIRST_DESIGN):
        moved, changes, moved_errors = {}, [], []
        for target, board in own.items():
            for source in own:
                if (key := rivals.trained_on(source, design)) in board.scores:
                    auroc = roc_auc_score(board.wrong, board.scores[key])
                    at_home = board.estimate(design).value
                    column = moved.setdefault(target.dataset_title, {})
                    column |= {
                        source.dataset_title: auroc,
                        target.dataset_title: at_home,
                    }
                    changes.append(auroc - at_home)
                    moved_errors.append(
                        calibration_error(board.wrong, board.scores[key])
                    )
        if moved:
            table = pd.DataFrame(moved).reindex([run.dataset_title for run in own])
            caption = f"AUROC of {design.label.lower()} for {name}, fitted on the row and tested on the column. Where they are the same, it is out of fold."
            page.table(f"transfer-{name}-{design.label}", table, caption)
            lines.append(
                f"For {name}, moving {design.label.lower()} to another dataset changes its AUROC by {np.mean(changes):+.2f} on average, "
                f"and its calibration error there is {np.mean(moved_errors):.2f}."
            )
page.say(
    " ".join(lines)
    or "> **Cannot be computed:** it needs one model on two datasets, with enough answers of both kinds."
)

# %% [markdown]
# A detector is only known to work on the kind of trace that it was fitted on. [Find wrong answers](detector.md) shows how to use ours, or to fit your own.
# [The next chapter](08_steps.ipynb) asks which step went wrong.

# %% tags=["hide-input"]
points = [*answer[:2], *on_design[:1], on_energy if gains else "", *on_samples[:1]]
page.summary(
    "We compare the paper's detector with [our own](glossary.md#our-detector), with a [linear probe](glossary.md#linear-probe) of the model's hidden states, "
    "and with scores that read only the text. A score's AUROC is the chance that it ranks a wrong answer above a right one, so guessing gets 0.5."
)
page.summary(
    "\n".join(f"- {point}" for point in points if point)
    or "These runs have too few right or wrong answers to compare detectors."
)
