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

# %% tags=["parameters", "remove-input"]
model = None  # None: as the first chapter or the command was last asked
datasets = None

# %% tags=["hide-input"]
from collections import Counter

import numpy as np

import sare_utils as sare
from sare_utils.analysis import paper_tables
from sare_utils.analysis.bootstrap import Estimate
from sare_utils.analysis.claims import claims
from sare_utils.analysis.judging import AGAINST, SUPPORTED, UNTESTABLE
from sare_utils.analysis.ranking import FEW, has_few
from sare_utils.book import plots
from sare_utils.book.reports import chapter_reports, reported_verdicts
from sare_utils.book.sentences import in_words
from sare_utils.settings import PAPER_MODELS

choices = sare.Choices(globals())
page = sare.Page("00_front", choices, quiet=True)
titles = in_words(dict.fromkeys(run.model_title for run in choices.runs))
if any(run.model in PAPER_MODELS for run in choices.runs):
    page.say(f"This book re-runs a paper on {titles}.")
else:
    if all(run.is_recorded for run in choices.runs):
        titles += ", the largest that our machines could get and run"
    page.say(
        f"> **These are not the paper's models.** It studies {in_words(paper_tables.ENERGY_RANGES)}. "
        f"This book re-runs it on {titles}. A claim that fails here may still hold there."
    )

# %% [markdown]
# When a language model reasons step by step, do some steps cost it more than others? And can that tell us when it is wrong?
# [Wei et al.](references.md) propose a way to look, which they call *Step-Aware Reasoning Energy*, or SARE.
#
# ## The idea
#
# Take one step of a model's reasoning. At each layer, draw which of its tokens are alike. The more that pattern changes on the way up,
# the more energy the step has.

# %% tags=["hide-input"]
source, example = choices.studied("example")
hidden_states = [np.stack(rows) for rows in example["states"]]
centred = [H - H.mean(axis=0) for H in hidden_states]
grams = np.array([(H @ H.T).ravel() for H in centred])
grams /= np.linalg.norm(grams, axis=1, keepdims=True)
page.figure(
    "idea",
    plots.one_step(hidden_states, terms=1 - (grams[:-1] * grams[1:]).sum(axis=1)),
    f"A real step, measured in {source.model_title}: “{example['text'][0].strip()}” "
    "Green marks tokens that are alike, and purple those that differ.",
)

# %% [markdown]
# The paper then sorts steps into a few *reasoning states*, and predicts wrong answers from a trace's energies and states.
#
# ## Does it hold on these models?

# %% tags=["hide-input"]
reports = chapter_reports(choices)
verdicts = reported_verdicts(choices, reports)
by_claim = {claims()[key]: rows for key, rows in verdicts.groupby("key", sort=False)}
overall = {claim: rows.iloc[0] for claim, rows in by_claim.items()}


def estimate(row, value="value", low="low", high="high"):
    return Estimate(row[value], row[low], row[high], np.nan)


tally = Counter(row["verdict"] for row in overall.values()).most_common()
page.say(
    f"We test {len(overall)} claims, each against a control and by a rule stated below. "
    f"The verdicts: {in_words(f'*{word.lower()}* for {count}' for word, count in tally)}."
)

lines = ["| Claim | The paper | Ours | Control | Verdict |", "|---|---|---|---|---|"]
for claim, row in overall.items():
    ours, control = f"It needs {claim.needs}", "none"
    if row["verdict"] != UNTESTABLE:
        value, interval = estimate(row).text().split(" ", 1)
        ours = f"{claim.unit} **{value}** {interval}"
        control = f"{row['control']:.2f}, {claim.control}"
    link = f"[{claim.title}]({claim.chapter}.ipynb)"
    lines.append(
        f"| {link} | {claim.printed} | {ours} | {control} | **{row['verdict']}** |"
    )
page.say("\n".join(["```{div} sare-claims", *lines, "```"]))
page.say(
    "Each figure is a mean over the runs that can test it, with a 95% interval. "
    "An *AUROC* is the chance that a wrong answer is ranked above a right one, so 0.5 is guessing."
)

changed = {}
for chapter, report in reports.items():
    if report.departures:
        changed.setdefault(in_words(report.departures), []).append(f"`{chapter}`")
for departures, chapters in changed.items():
    page.say(
        f"> **The method was changed** in {in_words(chapters)}, to use {departures}."
    )
if (verdicts["chapter"] == "").any():
    page.say(
        "*A claim whose chapter has not been run on these runs is worked out here, by `sare.verdicts`.*"
    )

apart = {}
for claim, rows in by_claim.items():
    words = rows.set_index("model")["verdict"]
    apart[claim.title] = words
    if {SUPPORTED, AGAINST} <= set(words):
        split = in_words(f"*{word.lower()}* for {name}" for name, word in words.items())
        page.say(f"The models disagree on “{claim.title}”: {split}.")
for report in reports.values():
    for headline in report.headlines:
        page.say(headline)
page.say_sources()

# %% [markdown]
# ## Recomputed from the paper's own tables
#
# These need no model of ours. They follow from the numbers that the paper prints, where a *cell* is one model on one dataset.
# F1 and AUPRC are its two scores for finding wrong answers.

# %% tags=["hide-input"]
page.say(
    "\n".join(f"- {sentence}" for sentence in paper_tables.observations().values())
)

# %% [markdown]
# ## Read on
#
# | Chapter | The question |
# |---|---|
# | [Generation](01_generation.ipynb) | How are traces made and graded? |
# | [Energy](02_energy.ipynb) | What is the energy of a step, and why CKA? |
# | [States](03_states.ipynb) | What are the states, and how does a trace move through them? |
# | [Profiles](04_profiles.ipynb) | Do states differ in energy, and wrong traces from right ones? |
# | [Detection](05_detection.ipynb) | Does energy predict a wrong answer? |
# | [Ablations](06_ablations.ipynb) | How much does each choice matter? |
# | [Rivals](07_rivals.ipynb) | What is the best way to tell that an answer is wrong? |
# | [Steps](08_steps.ipynb) | Which step went wrong, and can we mend it? |
#
# This is an independent implementation, written from the paper's text. Every result is computed when the book is built, and so are the
# sentences that read it. You can [run it for your own model](running.md), or [score traces that you have](scoring.md).
#
# ## How each verdict is reached
#
# A claim is *supported* if its rule holds over the whole interval, and has *evidence against* it if the rule fails over the whole interval.
# Between the two there is *no clear evidence*. Where step length could be the cause, we test again with length taken out, and a claim
# that passes only the first test is *partly supported*.

# %% tags=["hide-input"]
lines = []
for claim, row in overall.items():
    line = f"- **{claim.title}.** We measure {claim.statistic}. It must {claim.rule}."
    ours, control = f"it needs {claim.needs}", "none"
    if row["verdict"] != UNTESTABLE:
        ours, control = estimate(row), row["control"]
        line += f" It rests on {row['runs']} of {len(choices.runs)} runs."
    lines.append(line)
page.say("\n".join(lines))
page.save(
    "verdicts",
    verdicts.set_index(["model", "claim"]),
    "The verdict on each of the paper's claims.",
)

few = [
    run.label
    for run in choices.runs
    if has_few(run.traces["correct"].dropna().eq(False))
]
if few:
    page.say(
        f"With under {FEW} right or {FEW} wrong answers, these are left out "
        f"wherever answers matter: {in_words(few)}."
    )
if verdicts["model"].nunique() > 1:
    page.table("verdicts_by_model", apart, "The same rules, for each model alone.")
