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
# # Where does a trace spend its energy?
#
# The paper's first research question (its 5.2) is whether [energy](glossary.md#energy) differs between kinds of step, between right and
# wrong traces, and between models. It answers from three figures. We draw those figures for our runs, and then put a number and a
# [control](glossary.md#control) to each claim.

# %% tags=["parameters"]
model = None  # None: as the first chapter or the command was last asked
datasets = None
energy = "energy"  # or another column of the steps, such as "energy_debiased"
layers = None  # "FIRST:LAST", to sum energy over part of the depth
K = 7  # number of reasoning states

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

import sare_utils as sare
from sare_utils.analysis import effect_sizes, paper_tables
from sare_utils.analysis.bootstrap import Bootstrap, clear, mean_draws, summarise
from sare_utils.analysis.effect_sizes import last_steps, late_states
from sare_utils.analysis.eligibility import eligible
from sare_utils.analysis.energies import TREATMENTS, graded, has_energy
from sare_utils.analysis.ranking import FEW, Ranking, has_few
from sare_utils.book import plots
from sare_utils.book.sentences import in_words, span
from sare_utils.errors import CannotCompute
from sare_utils.store.comparing import by_model, first_only

choices = sare.Choices(globals())
page = sare.Page("04_profiles", choices)

# %% [markdown]
# ## The paper's Figures 1 to 3, on our runs
#
# We give each step its [reasoning state](glossary.md#reasoning-state), as in [the last chapter](03_states.ipynb). State 1 opens a trace,
# and higher numbers come later.

# %%
clusterer = KMeans(K, n_init=10, random_state=42)
choices.use(clusterer=clusterer)


def with_states(run):
    steps = sare.measured_steps(run, choices.analysis)
    return sare.find_states(steps, clusterer=clusterer)


clustered = page.each(with_states)
print(f"{sum(map(len, clustered.values())):,} steps in {len(clustered)} runs")

# %% [markdown]
# On the left are the energies in each reasoning state. On the right, the same steps are split by whether their trace ended on the right answer.


# %%
def profiles(runs):
    figure = plots.new_figure(0.7 + len(runs) * (0.6 + 0.26 * K))
    grid = figure.subplots(len(runs), 2, sharex="row", sharey="row", squeeze=False)
    for run, (left, right) in zip(runs, grid, strict=True):
        steps = clustered[run]
        limit = plots.outlier_limit(steps["energy"])
        plots.boxes(steps, ax=left, limit=limit)
        plots.violins(
            graded(steps), ax=right, limit=limit, order=np.unique(steps["state"])
        )
        left.set_title(run.model_title, fontsize="medium", loc="left", pad=16)
    plots.label_once(figure)
    figure.supylabel("reasoning state", fontsize="medium")
    return figure


by_dataset = {}
for run in clustered:
    by_dataset.setdefault(run.dataset_title, []).append(run)
print(f"There is a figure for each dataset: {in_words(by_dataset)}.")


# %% tags=["hide-input"]
def show_profiles(title, runs, number=None):
    caption = f"Energy by reasoning state on {title}, with the number of steps beside each row."
    if any(plots.outlier_limit(clustered[run]["energy"]) for run in runs):
        caption += " The grey band counts the steps that lie past the edge."
    if len(runs) > 1:
        caption += " Each model has its own scale, as in the paper."
    if number:
        caption = f"Our Figure {number}. {caption}"
        page.figure(
            f"figure_{number}", profiles(runs), caption, paper=f"Figure {number}"
        )
    else:
        page.figure(f"figures_1_to_3-{title}", profiles(runs), caption)


other_datasets = dict(by_dataset)
for dataset, number in paper_tables.FIGURE_OF.items():
    for title in [run.dataset_title for run in clustered if run.dataset == dataset][:1]:
        show_profiles(title, other_datasets.pop(title), number)
if not any(run.dataset in paper_tables.FIGURE_OF for run in clustered):
    for title in list(other_datasets):
        show_profiles(title, other_datasets.pop(title))

# %% [markdown]
# The paper's findings predict boxes that stand apart, and orange shapes that lie left of the blue ones in the late rows. The eye is a poor
# judge of both, since the last rows hold few steps. So the rest of this chapter measures them.
#
# Each test ends on a [verdict](glossary.md#verdict) for each model. It is repeated on ranks, without outliers and with length taken out, for
# the reasons in [chapter 2](02_energy.ipynb). Where a claim can be read in two ways, the reading that is kinder to the paper decides.
# [How a verdict is reached](choices.md#how-a-verdict-is-reached) has the rules in full.
#
# ## Is energy highly non-uniform?
#
# We ask what share of energy's variance lies between kinds of step:
#
# $$
# \eta^2 = \frac{\sum_s p_s \, (\bar E_s - \bar E)^2}{\operatorname{Var}(E)},
# $$
#
# where kind $s$ holds a share $p_s$ of the steps, and has a mean energy of $\bar E_s$. It is 0 if all kinds have the same mean, and 1 if a
# step's kind tells its energy exactly. A kind is either a reasoning state, or a position: first, middle or last.
#
# In the code, `mean` gives an array of *draws*: the mean on the data, and then on each of 2,000 resamples of the questions. `summarise` turns
# draws into a value with a 95% [interval](glossary.md#interval).


# %%
def share_between(steps, column, by):
    steps = steps.dropna(subset=column)
    mean, E = Bootstrap(steps).mean, steps[column] - steps[column].mean()
    overall, between = mean(E), 0
    for kind in steps[by].unique():
        inside = steps[by] == kind
        gap = np.nan_to_num(mean(E, where=inside) - overall)  # 0 if none is drawn
        between += mean(inside) * gap**2
    variance = mean(E**2) - overall**2
    return between / variance.clip(1e-12)


def variance_shares(steps):
    return {
        "between reasoning states": summarise(share_between(steps, "energy", "state")),
        "between positions": summarise(share_between(steps, "energy", "position")),
    }


for steps in first_only(clustered).values():
    ours = share_between(steps, "energy", "state")
    page.compare("share of variance", ours, effect_sizes.share_between(steps))
shares = page.each(variance_shares, clustered)
page.table("variance_shares", shares, "The share of energy's variance.")

# %% [markdown]
# With thousands of steps, even a trivial difference is detectable, and the paper says *highly* non-uniform. So the share must be 0.06 above
# chance, which by convention is a medium effect.

# %%
page.verdict("non_uniform", clustered, statistic=share_between)

# %% [markdown]
# A trace's first step follows the prompt and not other reasoning, so it may stand apart for that reason alone. To see whether the rest differ,
# we leave it out. We added this check after seeing SmolLM3-3B's result, so it decides no verdict.


# %%
def after_the_first(steps):
    later, beyond_length = steps[steps["step"] > 1], "energy_beyond_length"
    if len(later) < FEW:
        raise CannotCompute(f"it needs {FEW} steps that are not a trace's first")
    return {
        "all steps": share_between(steps, "energy", "state")[0],
        "with length taken out": share_between(steps, beyond_length, "state")[0],
        "and without first steps": share_between(later, beyond_length, "state")[0],
    }


narrowed = page.each(after_the_first, clustered)
means = {
    name: pd.DataFrame(own.values()).mean() for name, own in by_model(narrowed).items()
}
caption = (
    "The share of variance between reasoning states, as a mean over each model's runs."
)
page.table("variance_after_the_first", means, caption, digits=3)

# %% tags=["hide-input"]
for name, row in means.items():
    every, level, later = row
    sentence = f"In {name}, reasoning states account for {every:.1%} of energy's variance, and for {level:.1%} with length taken out."
    if later < level / 3 and level > 0.03:
        sentence += (
            f" Most of that is a trace's first step: without it, {later:.1%} is left."
        )
    if name == next(iter(means)):
        page.headline(sentence)
        where = "within" if every < 0.5 else "between"
        page.summary(
            f"Energy varies mostly {where} the paper's kinds of step, its [reasoning states](glossary.md#reasoning-state). {sentence}"
        )
    else:
        page.say(sentence)

# %% [markdown]
# ## Does energy jump between phases?
#
# The abstract speaks of *phase-like transitions*. If reasoning states are phases, energy should hold steady within one, and jump when a trace
# moves to the next. So we divide the mean jump at a change of reasoning state by the mean jump between steps that stay in one.


# %%
def jump_ratio(steps, column):
    before = steps.groupby("id")[[column, "state"]].shift()
    moves = steps.assign(
        jump=(steps[column] - before[column]).abs(),
        changes=steps["state"] != before["state"],
    ).dropna(subset="jump")
    mean, jump, changes = Bootstrap(moves).mean, moves["jump"], moves["changes"]
    return mean(jump, where=changes) / mean(jump, where=~changes).clip(1e-12)


def check_jumps(steps):
    ours = jump_ratio(steps, "energy")
    page.compare("ratio of jumps", ours, effect_sizes.jump_ratio(steps))


page.each(check_jumps, first_only(clustered))
page.verdict("phases", clustered, statistic=jump_ratio)

# %% [markdown]
# A ratio of 1 means that energy takes no notice of the reasoning states, and sharp phases would give a ratio of several. A ratio that falls to 1
# with length taken out has a plainer cause: a long step is likelier to change the reasoning state, and its energy also varies more.
#
# ## Do the first and last stages hold the extremes?
#
# The paper's Finding 1 is that setting up and concluding have the highest or the lowest energy, while the middle of a trace is moderate and
# stable. We find each trace's highest and lowest step, and count how often they lie in its first or last *stage*. A stage is either a single
# step, or all the steps in one reasoning state. By chance, that share is the share of the trace's steps that those two stages hold.


# %%
def extremes_at_the_ends(steps, column, by):
    def is_either(name, one, other):
        of_trace = steps.groupby("id")[name].transform
        return (steps[name] == of_trace(one)) | (steps[name] == of_trace(other))

    steps = steps.dropna(subset=column)
    at_an_end = is_either(by, "first", "last")
    of_extremes = at_an_end.astype(float).where(is_either(column, "min", "max"))
    traces = pd.DataFrame({"found": of_extremes, "by_chance": at_an_end})
    traces = traces.groupby([steps["problem_id"], steps["id"]]).mean().reset_index()
    traces = traces[traces["by_chance"] < 1]  # it needs a middle
    mean = Bootstrap(traces).mean
    return mean(traces["found"]), mean(traces["by_chance"])


def check_extremes(steps):
    ours = extremes_at_the_ends(steps, "energy", "state")
    page.compare("share of extremes", ours, effect_sizes.extremes_at_the_ends(steps))


page.each(check_extremes, first_only(clustered))
page.verdict("extremes", clustered, statistic=extremes_at_the_ends)

# %% [markdown]
# That test does not say which end is high, nor whether the middle is stable. These medians and spreads do.


# %%
def by_position(steps):
    row = {}
    for position in ("first", "middle", "last"):
        own = steps["energy"][steps["position"] == position]
        low, median, high = own.quantile([0.25, 0.5, 0.75])
        row |= {f"{position}: median": median, f"{position}: spread": high - low}
    return row


positions = pd.DataFrame(page.each(by_position, clustered)).T.dropna()
caption = "The energy of a trace's first step, its middle steps and its last. The spread is the interquartile range."
page.table("positions", dict(positions.iterrows()), caption)

# %% tags=["hide-input"]
if len(positions):
    medians, spreads = (positions.filter(like=part) for part in ("median", "spread"))
    moderate = (medians.rank(axis=1)["middle: median"] == 2).sum()
    stable = (spreads.rank(axis=1)["middle: spread"] == 1).sum()
    page.say(
        f"The middle's median lies between those of the two ends in {moderate} of {len(positions)} runs, and its spread is the "
        f"smallest in {stable}. By chance, each would be so in a third of them."
    )

# %% [markdown]
# ## Do wrong traces end on less energy?
#
# That is the paper's Finding 2. Draw one wrong trace and one right trace: how often does the wrong one have the lower energy near its end?
# That chance is an [AUROC](glossary.md#auroc). It is 0.5 if energy tells nothing, and the finding predicts more.
#
# *Near its end* is either the last step, or the mean over a trace's steps in the *late* reasoning states. Those are the last ones, counting
# back until they hold a quarter of all steps.


# %%
def low_energy(steps, column):
    by_trace = graded(steps).groupby(["problem_id", "id", "correct"], as_index=False)
    traces = by_trace[column].mean().dropna()
    return Ranking(~traces["correct"], {column: -traces[column]}, traces["problem_id"])


junctions = {"last step": last_steps, "late states": late_states}


def endings(steps):
    return {
        name: low_energy(select(steps), "energy").draws("energy")
        for name, select in junctions.items()
    }


ending_draws = page.each(endings, clustered)
for run, ours in first_only(ending_draws).items():
    library = effect_sizes.low_energy(last_steps(clustered[run])).draws("energy")
    page.compare("AUROC of the last step", ours["last step"], library)
page.verdict("low_endings", clustered, statistic=low_energy)

# %% [markdown]
# ### By domain
#
# A mean over datasets can hide a split, and the paper's clearest example is in maths. So we also take the mean for each of its three domains.

# %%
by_domain = {}
for name, own in by_model(ending_draws).items():
    for run in eligible(own) or own:
        domain = paper_tables.DOMAINS.get(run.dataset, run.dataset_title)
        by_domain.setdefault((name, domain), []).append(own[run])


def mean_aurocs(runs):
    return {
        name: summarise(mean_draws(draws[name] for draws in runs), null=0.5)
        for name in junctions
    }


domains = page.each(mean_aurocs, by_domain)
page.table("last_step_domains", domains, "The AUROC of low energy, by domain.")


# %% [markdown]
# Among many intervals, some miss 0.5 by luck. `clear` keeps those that survive Holm's correction for their number.


# %%
def where_clear(model_name, aurocs):
    found, parts = clear(aurocs), []
    less = [place for place, auroc in found.items() if auroc.value > 0.5]
    more = [place for place in found if place not in less]
    for amount, places in {"less": less, "more": more}.items():
        if places:
            parts.append(f"clearly {amount} energy in {in_words(places)}")
    reading = ", and ".join(parts) or "no clear difference in any of these"
    return f"In {model_name}, wrong traces show {reading}."


tests = {}
for (name, domain), row in domains.items():
    for junction, auroc in row.items():
        tests.setdefault(name, {})[f"{domain} ({junction})"] = auroc
for name, aurocs in tests.items():
    page.say(where_clear(name, aurocs))

# %% [markdown]
# The paper does not say whether a last step includes the final-answer line. Ours does, so here is each run with that line left out too.


# %%
def by_run(run):
    row = mean_aurocs([ending_draws[run]])
    if choices.analysis.is_papers_energy:  # the only one stored without that line
        column = "energy_without_answer"
        ranking = low_energy(last_steps(clustered[run]), column)
        row["last step, without the answer line"] = ranking.estimate(column)
    return row


of_runs = page.each(by_run, {run: run for run in ending_draws})
page.table("last_step", of_runs, "The AUROC of low energy, in each run.")

# %% tags=["hide-input"]
shifts = [
    abs(bare.value - row["last step"].value)
    for row in of_runs.values()
    if (bare := row.get("last step, without the answer line"))
]
if shifts:
    page.say(f"Leaving the line out moves an AUROC by {max(shifts):.2f} at most.")
last = [
    f"{span(row['last step'].value for row in own.values())} in {name}"
    for name, own in by_model(of_runs).items()
]
if last:
    n_lower = sum(
        auroc.value > 0.5
        for own in by_model(of_runs).values()
        for auroc in clear({run: row["last step"] for run, row in own.items()}).values()
    )
    page.summary(
        f"Wrong traces clearly end on less energy in {n_lower or 'none'} of {len(of_runs)} runs. "
        f"The chance that a wrong trace's last step has less than a right one's is {in_words(last)}, where 0.5 is no difference."
    )

# %% [markdown]
# ### In single reasoning states
#
# The paper also sees the gap in some reasoning states before the end. We repeat the test, and the correction, for each one that holds enough right and wrong traces.


# %%
def within_states(steps):
    return {
        f"state {state}": low_energy(own, "energy").estimate("energy")
        for state, own in graded(steps).groupby("state")
        if not has_few(~own.drop_duplicates("id")["correct"])
    }


by_state = page.each(within_states, clustered)
print(f"{sum(map(len, by_state.values()))} reasoning states hold enough of both.")

# %% tags=["hide-input"]
by_state = {run: rows for run, rows in by_state.items() if rows}
order = sorted(set().union(*by_state.values()), key=lambda row: int(row.split()[1]))
figure = plots.interval_panels(
    plots.by_dataset(by_state), rows=order, label="AUROC of low energy", null=0.5
)
caption = f"Right of the dashed line, wrong traces have less energy in that reasoning state. A dot needs {FEW} right and {FEW} wrong traces."
page.figure("low_energy_by_state", figure, caption)

page.save(
    "low_energy_by_state",
    {run: pd.Series(rows).to_frame("AUROC") for run, rows in by_state.items()},
    "The AUROC of low energy in each reasoning state.",
)
for name, own in by_model(by_state).items():
    aurocs = {
        f"{state} of {run.dataset_title}": auroc
        for run, rows in own.items()
        for state, auroc in rows.items()
    }
    page.say(where_clear(name, aurocs))

# %% [markdown]
# ### Within one question
#
# Wrong traces mostly answer harder questions, and those may differ in energy for reasons of their own. A run with several traces of each
# question removes that: we compare only right and wrong traces of the same question.


# %%
def within_questions(run):
    steps = with_states(run)
    rows = {}
    for column, treatment in TREATMENTS.items():
        ranking = low_energy(last_steps(steps), column)
        rows[treatment] = {
            "any two traces": ranking.estimate(column),
            "two traces of one question": ranking.within_questions().estimate(column),
            "questions with both": len(set(ranking.within_questions().groups)),
        }
    return pd.DataFrame(rows, dtype=object).T


sampled = {
    run: run
    for run in choices.all_runs
    if run.traces["problem_id"].duplicated().any()
    and has_energy(run.steps, choices.analysis.energy)
}
within = page.each(within_questions, sampled)
print(f"Runs with several traces of a question: {len(sampled)}")

# %% tags=["hide-input"]
if within:
    caption = "The AUROC of low energy in the last step, in runs with several traces of each question."
    page.table("within_questions", within, caption)
else:
    page.say("This test needs such a run, which `sare run --samples 8` makes.")
for run, table in within.items():
    aurocs = table["two traces of one question"]
    auroc = aurocs[TREATMENTS["energy"]]
    if all(each.low > 0.5 for each in aurocs):
        meaning = "Wrong traces end on less energy even when the question is the same."
    elif all(each.high < 0.5 for each in aurocs):
        meaning = (
            "When the question is the same, wrong traces end on more energy, not less."
        )
    elif auroc.low > 0.5 or auroc.high < 0.5:
        meaning = "That is a clear difference, but not under every treatment of outliers and length."
    else:
        meaning = "So when the question is the same, the last step's energy does not clearly tell a wrong trace from a right one."
    page.say(f"For {run.label}, the AUROC within a question is {auroc}. {meaning}")

# %% [markdown]
# ## Do models differ in their range?
#
# Finding 3 is that some models use a wider range of energy than others. We take a range to run from the 5th to the 95th percentile of a run's
# steps. Energy is a sum over layers, so a deeper model has more terms to add, and a single term can outweigh the rest.


# %%
def energy_range(steps):
    E, terms = steps["energy"], np.array(steps["depth_profile"].tolist())
    low, high = E.quantile([0.05, 0.95])
    return {
        "from": low,
        "to": high,
        "width": high - low,
        "terms": terms.shape[1],
        "width without the first term": np.ptp(
            np.quantile(terms[:, 1:].sum(axis=1), [0.05, 0.95])
        ),
    }


ranges = page.each(energy_range, clustered)
page.table("energy_ranges", ranges, "The range of a step's energy.")

# %% [markdown]
# For the verdict, we divide one model's width by another's, on the datasets that both have. The control is the ratio that two samples of a
# single model would give, which we find by dealing the traces out to the two at random.

# %%
page.verdict("model_ranges", clustered)

# %% [markdown]
# A difference in width shows that energy must be compared within a model, and not across models. It does not show that one model thinks harder.
#
# ## Are energies as large as the paper's?
#
# Finding 3 also gives the only energies that the paper prints: a range for each of its three models.

# %% tags=["hide-input"]
of_model = {
    name: pd.concat(steps["energy"] for steps in own.values())
    for name, own in by_model(clustered).items()
}
printed = paper_tables.ENERGY_RANGES
ax = plots.new_figure(1 + 0.33 * (len(of_model) + len(printed))).subplots()
for row, E in enumerate(of_model.values()):
    least, low, high, most = E.quantile([0, 0.05, 0.95, 1]).clip(1e-6)
    ax.hlines([row, row], [least, low], [most, high], plots.GREEN, lw=[1, 8])
for row, (low, high) in enumerate(printed.values(), len(of_model)):
    ax.hlines(row, low, high, plots.GREY, lw=8)
names = [*of_model, *(f"{name}, as printed" for name in printed)]
ax.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
ax.set(xscale="log", xlabel="energy of a step (logarithmic scale)")
plots.plain_log(ax.xaxis)
caption = "Our models' energies in green, and the paper's ranges in grey. A thick green bar spans the 5th to the 95th percentile, and its thin line every step."
page.figure("energy_ranges", ax, caption)

# %% [markdown]
# Our models are not the paper's, so we ask little: that a model's mean energy reach the lowest value in any of those ranges.

# %%
page.verdict("scale", clustered)

# %% tags=["hide-input"]
if of_model:
    every_step, (least, *_, most) = (
        pd.concat(of_model.values()),
        sorted(np.ravel(list(printed.values()))),
    )
    inside = every_step.between(least, most).sum()
    sentence = (
        f"The paper prints energies of {least:g} to {most:g}. Of our {len(every_step):,} steps, {inside:,} lie in that range, "
        f"and the median is {every_step.median():.2f}."
    )
    page.say(sentence)
    page.summary(sentence)
    if every_step.median() < least:
        page.say(
            "Either the paper's models differ greatly from these, or its numbers come from a formula other than the one that it prints. "
            "We cannot tell which, and [chapter 9](09_anatomy.ipynb) tries some nearby formulas. If it is the formula, our other verdicts "
            "test the printed equations, and not the authors' own computation."
        )
if other_datasets:
    page.say(
        "## The other datasets\n\nThe paper draws Figures 1 to 3 for three of its datasets. Here is the same view of the rest."
    )
for title, runs in other_datasets.items():
    show_profiles(title, runs)
