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
# # Do states and outcomes differ in energy?
#
# The paper's first research question (its 5.2) has three findings: states differ in energy, wrong traces have less energy at
# certain points, and each model has its own range. We draw its Figures 1 to 3 for our runs, then put a number on each finding.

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

# %% tags=["hide-input"]
import pandas as pd

import sare_utils as sare
from sare_utils.analysis import effect_sizes, paper_tables
from sare_utils.analysis.ranking import FEW, has_few, holm, mean_draws, summarise
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words, span

page = Chapter("04_profiles", globals())
page.say_sources()

# %% [markdown]
# ## Figures 1 to 3
#
# On the left is the energy of each state. On the right, the same steps are split by whether their trace ended on the right answer.
# Any steps with far more energy than the rest lie above the frame, and count in every statistic.


# %%
def with_states(run):
    return sare.find_states(effect_sizes.measured_steps(run), K)


clustered = page.each(with_states)

# %% tags=["hide-input"]
for label in sorted(clustered, key=lambda label: paper_tables.FIGURE_OF.get(label, 4)):
    number = paper_tables.FIGURE_OF.get(label)
    page.figure(
        f"figure_{number}" if number else f"figures_1_to_3-{label}",
        plots.energy_by_state,
        clustered[label],
        (f"Figure {number}, re-run. " if number else "")
        + f"Energy by state on {label}: all steps, and by answer. Dashed lines are quartiles.",
        title=page.runs[label].label,
    )

# %% [markdown]
# ## Finding 1: do the states differ?
#
# We ask what share of the variance in energy lies between the states. A step's length also sways its energy, so we ask again of
# the energy that is left after fitting a curve in length. A few outlying steps can swell a variance, so we also ask it of energy's ranks.
#
# The steps of one trace are not independent. So every interval on this page comes from resampling whole traces.

# %%
both = {"energy": "energy", "length taken out": "energy_beyond_length"}


def variance_shares(table):
    return {
        name: summarise(effect_sizes.share_between_states(table, column))
        for name, column in (both | {"ranks": "energy_rank"}).items()
    }


shares = page.each(variance_shares, clustered)

# %% tags=["hide-input"]
for label, row in shares.items():
    means = clustered[label].groupby("state")["energy"].mean()
    row["by chance"] = (K - 1) / (len(clustered[label]) - 1)
    row |= {"lowest state": means.idxmin(), "highest state": means.idxmax()}
page.table(
    "variance_shares",
    shares,
    "The share of the variance between states, with 95% intervals, and the states of lowest and highest mean energy.",
)
if shares:
    ends = [
        row[f"{end} state"] in (1, K)
        for row in shares.values()
        for end in ("lowest", "highest")
    ]
    raw, net, ranks = (
        span((row[name].value for row in shares.values()), ".0%")
        for name in [*both, "ranks"]
    )
    page.say(
        f"The states account for {raw} of the variance in energy, and {net} once length is out. "
        f"In its ranks they account for {ranks}. "
        "The paper expects the first and last states to hold the extremes: "
        f"they hold {sum(ends)} of these {len(ends)}. Chance would give them about "
        f"{2 * sum(map(effect_sizes.extremes_by_chance, clustered.values())):.0f}, since a small state's mean strays furthest."
    )

# %% [markdown]
# ## Finding 2: do wrong traces end on less energy?
#
# Draw one wrong trace and one right trace. How often does the wrong one's last step have the lower energy? That chance is the AUROC,
# and the finding predicts more than 0.5.
#
# The paper's pattern leaves open whether the last step includes the final-answer line, so we also measure it without.

# %%
ways = dict(both)
if layers is None:  # stored only for the whole depth
    ways["answer line left out"] = "energy_without_answer"

endings = page.each(
    lambda table: effect_sizes.low_energy(
        effect_sizes.last_steps(table), [*ways.values()]
    ),
    clustered,
)

# %% tags=["hide-input"]
rows = {
    label: {name: ranking.estimate(column) for name, column in ways.items()}
    for label, ranking in endings.items()
}
counted = page.counted(endings)
if len(counted) > 1:
    rows["mean"] = {
        name: summarise(mean_draws(r.draws(column) for r in counted.values()), 0.5)
        for name, column in ways.items()
    }
page.table(
    "last_step", rows, "The AUROC of low energy in the last step, with 95% intervals."
)


def clearly(tests):
    """Which tests show lower energy in wrong traces, and which higher, after Holm's correction."""
    p_values = holm([test.p for test in tests.values()])
    clear = [name for name, p in zip(tests, p_values, strict=True) if p < 0.05]
    lower = [name for name in clear if tests[name].value > 0.5]
    return lower, [name for name in clear if name not in lower]


for name in both if counted else []:
    lower, higher = clearly({label: rows[label][name] for label in counted})
    page.say(
        f"{'After correcting for the number of runs' if name == 'energy' else 'With length taken out'}, "
        f"wrong traces clearly end on *less* energy in {in_words(lower)}, and on *more* in {in_words(higher)}."
    )

# %% [markdown]
# The paper also sees the gap in some states before the end. We repeat the test in every state that holds enough right and wrong traces,
# on each trace's mean energy there.

# %% tags=["hide-input"]
by_state = {}
for label, table in clustered.items():
    for state, own in effect_sizes.graded(table).groupby("state"):
        traces = own.groupby(["id", "problem_id", "correct"])[[*both.values()]].mean()
        traces = traces.reset_index()
        if not has_few(~traces["correct"]):
            ranking = effect_sizes.low_energy(traces, [*both.values()])
            by_state[label, f"state {state}"] = {
                name: ranking.estimate(column) for name, column in both.items()
            }

panels = {}
for (label, state), row in sorted(
    by_state.items(), key=lambda item: (len(item[0][1]), item[0][1])
):
    panels.setdefault(label, {})[state] = row["energy"]
page.figure(
    "low_energy_by_state",
    plots.intervals,
    panels,
    f"Right of the dashed line, wrong traces have less energy. A state needs {FEW} right and {FEW} wrong traces.",
    label="AUROC of low energy",
    null=0.5,
)
page.save("low_energy_by_state", by_state, "The AUROC of low energy within each state.")
if by_state:
    (lower, higher), (net_lower, net_higher) = (
        clearly({cell: row[name] for cell, row in by_state.items()}) for name in both
    )
    page.say(
        f"Of {len(by_state)} states tested, wrong traces have clearly less energy in {len(lower)} "
        f"and clearly more in {len(higher)}, after Holm's correction. "
        f"With length taken out, the counts are {len(net_lower)} and {len(net_higher)}."
    )

# %% [markdown]
# ## Finding 3: does each model have its own range?
#
# Here we set every model in this book beside the ranges that the paper reports. Energy is a sum over layers, so a deeper model has
# more terms to add. The right panel and the last column allow for that.

# %% tags=["hide-input"]
of_model = {}
for run in page.all_runs.values():
    of_model.setdefault(run.model_title, []).append(run.steps.dropna(subset="energy"))
of_model = {name: pd.concat(parts) for name, parts in of_model.items()}
of_model = {name: table for name, table in of_model.items() if len(table)}
page.figure(
    "energy_ranges",
    plots.ranges,
    of_model,
    "Left: our thick bars span the 5th to the 95th percentile, and the thin ones every step. "
    "Right: the median term at each depth, in a band of the same percentiles.",
    printed=paper_tables.ENERGY_RANGES,
)


def energy_range(table):
    energy, terms = table["energy"], len(table["depth_profile"].iloc[0])
    return {
        "5th percentile": energy.quantile(0.05),
        "mean": energy.mean(),
        "95th percentile": energy.quantile(0.95),
        "terms": terms,
        "mean term": energy.mean() / terms,
    }


ranges = page.each(energy_range, of_model)
page.table(
    "energy_ranges", ranges, "A step's energy in each model, over all its runs.", 3
)
if ranges:
    page.say(
        f"Mean energy here is {span(row['mean'] for row in ranges.values())}. The paper's three models "
        f"span {span((end for ends in paper_tables.ENERGY_RANGES.values() for end in ends), '.1f')} between them. "
        "The further apart those are, the less our results say about theirs."
    )
