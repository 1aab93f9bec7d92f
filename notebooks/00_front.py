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
from collections import Counter

import numpy as np

from sare_utils.analysis import claims, effect_sizes, paper_tables
from sare_utils.analysis.ranking import FEW, has_few, mean_draws, summarise
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words
from sare_utils.settings import PAPER_MODELS

page = Chapter("00_front", globals(), compares=True)
used = {run.manifest["generation"]["model"] for run in page.runs.values()}
if used & set(PAPER_MODELS):
    page.say(f"This book re-runs a paper on {in_words(page.models)}.")
else:
    page.say(
        f"> **These are not the paper's models.** It studies {in_words(paper_tables.ENERGY_RANGES)}. "
        f"This book re-runs it on {in_words(page.models)}"
        + (", the largest that our machines could get and run" * page.is_recorded)
        + ". A claim that fails here may still hold there."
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
source, example = page.studied("example")
states = [np.stack(rows) for rows in example["states"]]
grams = [(H - H.mean(0)) @ (H - H.mean(0)).T for H in states]
unit = np.array([G.ravel() / np.linalg.norm(G) for G in grams])
page.figure(
    "idea",
    plots.one_step,
    states,
    f"A real step, measured in {source.model_title}: “{example['text'][0].strip()}” "
    "Green marks tokens that are alike, and purple those that differ.",
    terms=1 - (unit[:-1] * unit[1:]).sum(axis=1),
)

# %% [markdown]
# The paper then sorts steps into a few *states*, and predicts wrong answers from a trace's energies and states.
#
# ## Does it hold on these models?

# %% tags=["hide-input"]
evidence = [claims.Evidence(run, page.analysis) for run in page.runs.values()]
verdicts = {claim: claims.judge(claim, evidence) for claim in claims.claims()}

tally = Counter(verdict.word for verdict in verdicts.values()).most_common()
page.say(
    f"We test {len(verdicts)} claims, each against a control and by a rule stated below. "
    f"The verdicts: {in_words(f'*{word.lower()}* for {n}' for word, n in tally)}."
)

rows = ["| Claim | The paper | Ours | Control | Verdict |", "|---|---|---|---|---|"]
for claim, verdict in verdicts.items():
    ours, control = verdict.reason.replace("it", "It", 1), "none"
    if verdict.ours:
        ours = f"{claim.unit} **{verdict.ours.text().replace(' ', '** ', 1)}"
        control = f"{verdict.control.value:.2f}, {claim.control}"
    link = f"[{claim.title}]({claim.page}.ipynb)"
    rows.append(
        f"| {link} | {claim.printed} | {ours} | {control} | **{verdict.word}** |"
    )
page.say("\n".join(["```{div} sare-claims", *rows, "```"]))
page.say(
    "Each figure is a mean over the runs that can test it, with a 95% interval. "
    "An *AUROC* is the chance that a wrong answer is ranked above a right one, so 0.5 is guessing."
)
if tested := next(iter(verdicts.values())).runs:
    steps_of_runs = (e.steps for e in evidence if e.run.label in tested)
    draws = (
        effect_sizes.share_between_states(table, "energy_rank")
        for table in steps_of_runs
    )
    page.say(
        "Read the first row with care, since a few outlying steps can swell a variance. "
        f"On the ranks of energy, the states' share is {summarise(mean_draws(draws))}, against the same bar."
    )

of_model = {m: [e for e in evidence if e.run.model_title == m] for m in page.models}
apart = {
    claim.title: {m: claims.judge(claim, own).word for m, own in of_model.items()}
    for claim in verdicts
}
for title, words in apart.items():
    if {claims.SUPPORTED, claims.AGAINST} <= set(words.values()):
        split = in_words(f"*{word.lower()}* for {m}" for m, word in words.items())
        page.say(f"The models disagree on “{title}”: {split}.")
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
for claim, verdict in verdicts.items():
    line = f"- **{claim.title}.** We measure {claim.statistic}. It must {claim.rule}."
    if verdict.beyond_length:
        line += f" With length taken out it is {verdict.beyond_length}."
    if verdict.runs:
        line += f" It rests on {len(verdict.runs)} of {len(evidence)} runs."
    lines.append(line)
page.say("\n".join(lines))

graded = {r.label: r.traces["correct"].dropna() for r in page.runs.values()}
few = [label for label, correct in graded.items() if has_few(~correct.astype(bool))]
if few:
    page.say(
        f"With under {FEW} right or {FEW} wrong answers, these are left out "
        f"wherever answers matter: {in_words(few)}."
    )
page.save(
    "verdicts",
    {
        claim.title: {"paper": claim.printed, "ours": v.ours or v.reason}
        | {"control": v.control or "none", "verdict": v.word}
        for claim, v in verdicts.items()
    },
    "The verdict on each of the paper's claims.",
)

# %% tags=["hide-input"]
if len(page.models) > 1:
    page.table("verdicts_by_model", apart, "The same rules, for each model alone.")
