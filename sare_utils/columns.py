"""The columns of the measured tables. The manual's page on stored runs defines each."""

from typing import Any

Row = dict[str, Any]

# The means of confidence.SIGNALS, in that order, and two more that follow from the log-probabilities.
CONFIDENCE_COLUMNS = (
    "mean_logprob",
    "neg_entropy",
    "self_certainty",
    "deepconf",
    "neg_perplexity",
    "min_logprob",
)
ENERGY_COLUMNS = ("energy", "energy_debiased", "embedding_term", "prenorm_term", "energy_without_answer")
# Energies that outsized tokens cannot sway, and how outsized a step's largest token is.
OUTLIER_COLUMNS = ("energy_trimmed", "energy_unit", "norm_ratio")
OUTSIZED = 6  # times the step's median norm, in any layer
STEP_COLUMNS = (
    "id",
    "step",
    "text",
    "start",
    "end",
    "n_tokens",
    *ENERGY_COLUMNS,
    *OUTLIER_COLUMNS,
    "depth_profile",
    "spectrum",
    *CONFIDENCE_COLUMNS,
)
POOLED_COLUMNS = ("id", "step", "layer", "state", "last_state")
TOKEN_COLUMNS = ("id", "step", "token", "logprob", "entropy", "energy_share")
# A benchmark's own text, kept apart so that a run can be shared without it.
PROBLEM_COLUMNS = ("question", "gold", "choices", "aliases", "prompt")
# The study's economies: `stride_2` keeps every second layer, and `batch_8` takes eight tokens at a time.
STRIDES, BATCHES = (2, 4, 8), (16, 8, 4)
# What `study` stores for the chapter on what energy measures.
ANATOMY_TABLES = ("minimal_pairs", "other_measures", "shuffled", "untrained")
