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
# # How Hard Does It Think?

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None

# %% tags=["hide-input"]
import numpy as np

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.claims import claims
from sare_utils.analysis.judging import (
    AGAINST,
    DEPENDS,
    MEANINGS,
    OPEN,
    SUPPORTED,
    UNTESTABLE,
)
from sare_utils.book import anchors, plots
from sare_utils.book.reports import chapter_reports, reported_verdicts
from sare_utils.book.sentences import in_words
from sare_utils.settings import PAPER_MODELS

choices = sare.Choices(globals())
page = sare.Page("00_front", choices)
reports = chapter_reports(choices)
verdicts = reported_verdicts(choices, reports)

# %% tags=["remove-input"]
tested = verdicts[verdicts["verdict"] != UNTESTABLE]
models = list(verdicts["model"].unique())
judged = [name for name in models if name in set(tested["model"])]
ANSWERS = {SUPPORTED: "Yes", AGAINST: "No", OPEN: OPEN}
ANSWERS |= {word: f"It {word.lower()}" for word in DEPENDS}


def answered(question, key):
    """The question, linked to its evidence, and each model's verdict as its answer."""
    answers = []
    for word, own in tested[tested["key"] == key].groupby("verdict", sort=False):
        is_unanimous = len(own) == len(judged) > 2
        names = (
            ", with each model" if is_unanimous else f" for {in_words(own['model'])}"
        )
        answers.append(f"**{ANSWERS[word]}**{names}.")
    link = anchors.link(question, claims()[key].chapter, anchors.of_verdict(key))
    return f"- {link} {' '.join(answers) or 'These runs cannot tell.'}"


page.summary(
    "[Wei et al. (2026)](references.md) measure how hard a language model works on each step of its "
    "reasoning. They call it *Step-Aware Reasoning Energy*, or SARE, and claim that it differs between "
    "kinds of step, drops where reasoning goes wrong, and reveals wrong answers. We re-ran their method:"
)
questions = {
    "Does energy differ much between kinds of step?": "non_uniform",
    "Do wrong answers end on less energy?": "low_endings",
    "Does energy reveal wrong answers, beyond what length and confidence do?": "beyond_surface",
}
page.summary("\n".join(answered(*question) for question in questions.items()))
if not any(run.model in PAPER_MODELS for run in choices.runs):
    page.summary(
        f"The paper studies other models: {in_words(paper_tables.ENERGY_RANGES)}. "
        "A claim that fails here may hold there."
    )

changed = {}
for chapter, report in reports.items():
    if report.departures:
        changed.setdefault(in_words(report.departures), []).append(f"`{chapter}`")
for departures, chapters in changed.items():
    page.say(
        f"> **The method was changed** in {in_words(chapters)}, to use {departures}."
    )

# %% [markdown]
# ## The idea
#
# A model reads a [step](glossary.md#step) of reasoning as a row of [tokens](glossary.md#token), and passes them up through its [layers](glossary.md#layer).
# At each layer, we can draw which tokens it treats as alike. The more that picture changes from layer to layer, the more *energy* the step has.

# %% tags=["remove-input"]
source, example = choices.studied("example")
hidden_states = [np.stack(rows) for rows in example["states"]]
centred = [H - H.mean(axis=0) for H in hidden_states]
grams = np.array([(H @ H.T).ravel() for H in centred])
grams /= np.linalg.norm(grams, axis=1, keepdims=True)
page.figure(
    "idea",
    plots.one_step(hidden_states, terms=1 - (grams[:-1] * grams[1:]).sum(axis=1)),
    f"A real step in {source.model_title}: “{example['text'][0].strip()}” Each square has a row and a "
    "column for each token: green where two are alike, and purple where they differ. "
    "Each bar is the change from one layer's square to the next one's.",
)

# %% [markdown]
# The paper then sorts steps into seven clusters, its [reasoning states](glossary.md#reasoning-state). From the energies and reasoning states of a whole
# response, or [trace](glossary.md#trace), it predicts whether the answer is wrong. You can [see the energy of real traces](explorer.md), token by token.
#
# ## Does it hold?
#
# Each claim is tested on each model, against a *control*: what we would see if the claim were false. Follow a claim's link for its evidence.

# %% tags=["remove-input"]
page.verdict_chart(verdicts)

used = [word for word in MEANINGS if word in set(tested["verdict"])]
lines = [f"- **{word}.** {MEANINGS[word]}" for word in used]
if lines:
    page.say(
        "Each test is repeated with outlying steps tamed, and with the effect of length taken out. "
        "[The rules](choices.md#how-a-verdict-is-reached) give these words:"
    )
    page.say("\n".join(lines))
if unfit := [name for name in models if name not in judged]:
    page.say(
        f"No run of {in_words(unfit)} is fit to test a claim. [Chapter 1](01_generation.ipynb) says why."
    )
page.say(
    "The paper's own tables raise questions too, with no model of ours. "
    "Chapters [5](05_detection.ipynb) and [6](06_ablations.ipynb) set them out."
)
if (verdicts["chapter"] == "").any():
    page.say(
        "*A claim whose chapter has not been run on these runs is worked out here, by `sare.verdicts`.*"
    )

# %% [markdown]
# ## Beyond the paper
#
# An [AUROC](glossary.md#auroc) is the chance that a score ranks a wrong answer, or a wrong step, above a right one. Guessing gets 0.5.

# %% tags=["remove-input"]
lines = [
    f"- {headline} {anchors.link('Evidence', chapter, anchors.of_headline(chapter, place))}."
    for chapter, report in reports.items()
    for place, headline in enumerate(report.headlines)
]
page.say("\n".join(lines) or "The chapters have no further result for these runs.")

# %% [markdown]
# ## Where is each part of the paper?
#
# Every figure, table and equation of [arXiv:2607.28674](https://arxiv.org/abs/2607.28674) has its place here.

# %% tags=["remove-input"]
CHAPTERS = [
    "01_generation",
    "02_energy",
    "03_states",
    "04_profiles",
    "05_detection",
    "06_ablations",
]
PARTS = [  # the kind, the numbers, what they show, and the chapter
    ("Equation", [1], "Transitions between reasoning states", 3),
    ("Equation", [2, 3], "The change between two layers, and CKA", 2),
    ("Equation", [4], "The energy of a step", 2),
    (
        "Figure",
        [1, 2, 3],
        "Energy by reasoning state, on GSM8K, HotpotQA and StrategyQA",
        4,
    ),
    ("Table", [1, 2, 3], "F1 for finding wrong answers", 5),
    ("Table", [4], "Sample sizes and accuracy", 1),
    ("Table", [5, 6, 7], "F1 without the token count", 6),
    ("Table", [8, 9, 10], "AUPRC for finding wrong answers", 6),
]


def place_of(item, chapter):
    """A figure that these runs cannot give links to the top of its chapter."""
    is_shown = item.startswith("Equation") or (
        chapter in reports and item in reports[chapter].answers
    )
    return anchors.link(item, chapter, anchors.of_paper(item) if is_shown else "")


lines = ["| In the paper | What it shows | Chapter |", "|---|---|---|"]
for kind, numbers, what, chapter in PARTS:
    links = [place_of(f"{kind} {number}", CHAPTERS[chapter - 1]) for number in numbers]
    lines.append(f"| {', '.join(links)} | {what} | {chapter} |")
page.say("\n".join(lines))

# %% [markdown]
# ## Run it yourself
#
# This is an independent implementation, written from the paper's text. Every result is computed when the book is built, and so are the sentences that read it.
# [Get started](get_started.md) shows how to build it for a model of your own.
