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
# # What are the states?
#
# The paper sorts steps into a few *states*, meant as kinds of reasoning such as setting up or checking, and follows each trace through them
# (its 3.2, 3.3 and A.1). This chapter builds the states, and asks what they track.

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
import textwrap

import numpy as np

import sare_utils as sare
from sare_utils.analysis.effect_sizes import mean_of, measured_steps, spearman
from sare_utils.analysis.ranking import holm, mean_draws, summarise
from sare_utils.analysis.state_words import state_guesses, typical_words
from sare_utils.analysis.states import memory_test, spectra_of, transitions
from sare_utils.book import plots
from sare_utils.book.chapter import Chapter, in_words, span

page = Chapter("03_states", globals())
page.say_sources()
measured = page.each(measured_steps)

# %% [markdown]
# ## A step's spectrum
#
# Take two steps of two tokens each, in two dimensions. Form $H^\top H$ for each step, keep a running sum, and take its eigenvalues.

# %%
H_1 = np.array([[2.0, 0.0], [0.0, 1.0]])
H_2 = np.array([[1.0, 0.0], [0.0, 1.0]])

M = np.cumsum([H_1.T @ H_1, H_2.T @ H_2], axis=0)
spectra = np.linalg.eigvalsh(M)[:, ::-1]
assert spectra.tolist() == [[4, 1], [5, 2]]

# %% [markdown]
# That is the paper's recipe. $H_i$ holds the last layer's states of step $i$, projected at random to 128 dimensions, and the
# *spectrum* of step $t$ is the 64 largest eigenvalues of
#
# $$
# M_t = \sum_{i=1}^{t} H_i^\top H_i .
# $$
#
# Each new term can only raise the eigenvalues. So within a trace the spectrum grows, whatever the steps say.

# %%
for table in measured.values():
    totals = table["spectrum"].map(np.sum)
    assert (totals.groupby(table["id"]).diff().dropna() >= 0).all()

# %% [markdown]
# ## Clustering
#
# K-Means groups the spectra of all steps into $K$ states. We number them by the position at which they most often occur.

# %%
clustered = page.each(lambda table: sare.find_states(table, K), measured)

# %% tags=["hide-input"]
shown = dict(list(clustered.items())[:1])  # the run that we look at closely
for label, table in shown.items():
    page.figure(f"spectra-{label}", plots.spectra, table, f"The states of {label}.")

# %% [markdown]
# ## What do their steps say?
#
# For each state, here are the words that set it apart, and the step whose spectrum is nearest its centre.


# %% tags=["hide-input"]
def portraits(table):
    words, rows = typical_words(table), {}
    for state, own in table.groupby("state"):
        spectra = spectra_of(own)
        nearest = np.linalg.norm(spectra - spectra.mean(axis=0), axis=1).argmin()
        rows[f"state {state}"] = {
            "steps": len(own),
            "usual position": own["step"].mode()[0],
            "typical words": ", ".join(words[state]) or "none",
            "central step": textwrap.shorten(own["text"].iloc[nearest], 150),
        }
    return rows


for label, rows in page.each(portraits, clustered).items():
    show = page.table if label in shown else page.save
    show(f"typical_steps-{label}", rows, f"The states of {label}, in words.")

# %% [markdown]
# And here is one whole trace with its states.

# %% tags=["hide-input"]
for label, table in shown.items():
    page.trace(page.runs[label], table["id"].iloc[0], table)

# %% [markdown]
# ## Do states say more than "tokens so far"?
#
# Since the spectrum grows with every token, the states might only count tokens. If so, these boxes will barely overlap.

# %% tags=["hide-input"]
page.figure(
    "states_by_tokens",
    plots.states_by_progress,
    clustered,
    "How many tokens a trace has written by the end of a step, for the steps of each state.",
    column="tokens_so_far",
    label="tokens so far",
)
page.figure(
    "states_by_position",
    plots.states_by_progress,
    clustered,
    "The same for the step's position. Outlying steps are not drawn.",
    column="step",
    label="position",
)

# %% [markdown]
# To put a number on it, we guess each step's state twice, on questions held out: once from the words of the step, and once from the count
# of tokens so far. If a state is a kind of reasoning, the words should be the better clue.


# %%
def guessed_right(table):
    right = state_guesses(table)
    return {clue: mean_of(table, right[clue]) for clue in right}


guesses = page.each(guessed_right, clustered)

# %% tags=["hide-input"]
page.table(
    "state_guesses",
    {
        label: {clue: summarise(draws) for clue, draws in row.items()}
        | {
            "Spearman of state and count": spearman(
                clustered[label]["state"], clustered[label]["tokens_so_far"]
            )
        }
        for label, row in guesses.items()
    },
    "The share of steps whose state is guessed right from each clue, or by always naming the commonest, with 95% intervals.",
)
if guesses:
    lead = summarise(
        mean_draws(g["tokens so far"] - g["words"] for g in guesses.values())
    )
    reading = "Neither clue is clearly the better."
    if lead.low > 0:
        reading = "So a state says more about how far a trace has come than about what its step says."
    elif lead.high < 0:
        reading = "So a state says more about its step's content than about its place, as the paper holds."
    page.say(f"On average, the count's lead over the words is {lead}. {reading}")

# %% [markdown]
# ## Moving between states
#
# The paper treats the states as a Markov chain, with transition probabilities (Eq. 1)
#
# $$
# P_{ij} = P(s_{t+1} = C_j \mid s_t = C_i),
# $$
#
# and calls the change in energy over a move its *velocity*. We estimate both by counting.

# %%
for table in clustered.values():
    P = sare.transition_matrix(table)
    assert np.allclose(P.dropna().sum(axis=1), 1)

# %% tags=["hide-input"]
for label, table in shown.items():
    page.figure(
        f"moves-{label}",
        plots.moves,
        table,
        f"Moves between the states of {label}. A grey cell is a move that no trace made.",
    )
    page.figure(
        f"state_graph-{label}",
        plots.state_graph,
        table,
        "The same chain as a graph. Forward moves arch above and backward ones below; "
        "moves under 2% are not drawn.",
    )
for label, table in clustered.items():
    page.save(
        f"transitions-{label}", sare.transition_matrix(table), f"Eq. 1 for {label}."
    )
    page.save(
        f"velocities-{label}", sare.energy_velocities(table), f"Velocities for {label}."
    )

# %% [markdown]
# A model that returned to an earlier kind of reasoning, say to check its work, would move backward. A spectrum that only grows leaves little room for that.


# %% tags=["hide-input"]
def directions(table):
    moves = transitions(table)
    change = moves["to"] - moves["from"]
    return {
        "forward": (change > 0).sum(),
        "staying": (change == 0).sum(),
        "backward": (change < 0).sum(),
        "mean velocity": moves["velocity"].mean(),
    }


moved = page.each(directions, clustered)
page.table("directions", moved, "Moves from one step to the next, by direction.")
back = sum(row["backward"] for row in moved.values())
if total := back + sum(row["forward"] + row["staying"] for row in moved.values()):
    page.say(f"Of {total:,} moves, {back:,} go backward ({back / total:.1%}).")

# %% [markdown]
# ## Is it a Markov chain?
#
# In a Markov chain the next state depends on the present one alone. So once we know the present state, the one before it should tell us
# nothing more. We measure what it does tell, in bits, and compare that with shuffles that cut the link.

# %%
memory = page.each(memory_test, clustered)

# %% tags=["hide-input"]
corrected = dict(zip(memory, holm([p for *_, p in memory.values()]), strict=True))
page.table(
    "markov",
    {
        label: {
            "bits": bits,
            "bits, shuffled": chance,
            "p, corrected": corrected[label],
        }
        for label, (bits, chance, _) in memory.items()
    },
    "What the previous state says about the next, beyond the present one.",
    digits=3,
)
if memory:
    rejected = [label for label, p in corrected.items() if p < 0.05]
    extra = span((bits - chance for bits, chance, _ in memory.values()), ".3f")
    page.say(
        f"After Holm's correction, the Markov assumption is rejected for {in_words(rejected)}. "
        f"The previous state is worth {extra} bits over chance, of the {np.log2(K):.1f} that {K} states can hold."
    )
