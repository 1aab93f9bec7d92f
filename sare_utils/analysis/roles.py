"""Are reasoning states semantic roles? The test against the roles that a scored file gives its steps."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sare_utils.analysis.bootstrap import Estimate
from sare_utils.analysis.energies import with_energy
from sare_utils.analysis.jackknife import jackknife, question_groups
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.states import find_states, papers_clusterer
from sare_utils.errors import CannotCompute
from sare_utils.locations import RECORDED_ROLES
from sare_utils.store.run import Run, plain_name, recorded_tables
from sare_utils.text.steps import MIN_TOKENS

STATE, LEAD = "reasoning state", "lead over the controls"
# What can be counted with no model, and the column of each.
CONTROLS = {"tokens so far": "tokens_so_far", "position in the trace": "position", "length": "n_tokens"}
_PREVIOUS = "the previous step's role"


def role_table(run: Run) -> pd.DataFrame:
    """The `run`'s steps that came with a `role`, as numbers alone."""
    traces = run.traces.reindex(columns=["id", "problem_id", "step_mode", "step_roles"])
    traces = traces[traces["step_roles"].notna() & (traces["step_mode"] == "supplied")]
    roles = traces.explode("step_roles").rename(columns={"step_roles": "role"})
    roles["step"] = roles.groupby("id").cumcount() + 1
    numbers = run.steps.drop(columns=["text", "start", "end"])
    numbers = numbers.astype(dict.fromkeys(numbers.select_dtypes("floating"), "float32"))
    return roles[["id", "problem_id", "step", "role"]].merge(numbers, on=["id", "step"])


def role_tables(runs: Sequence[Run]) -> dict[Run, pd.DataFrame]:
    """The `role_table` of each of the `runs` that has roles. If none has, the recorded tables."""
    own = {run: role_table(run) for run in runs if "step_roles" in run.traces}
    own = {run: table for run, table in own.items() if len(table)}
    return own or recorded_tables(RECORDED_ROLES, "step_roles")


def labelled_states(table: pd.DataFrame, analysis: Analysis) -> pd.DataFrame:
    """The steps of a `table` of roles that have an energy and four tokens, each with its `state`.

    Both follow the `analysis`. They also gain `tokens_so_far`, `position` from 0 to 1, and `previous_role`.
    """
    steps = with_energy(table, analysis)
    steps = steps.assign(role=steps["role"].map(lambda role: plain_name(str(role)), na_action="ignore"))
    traces = steps.groupby("id")
    steps = steps.assign(
        tokens_so_far=traces["n_tokens"].cumsum(),
        position=steps["step"] / traces["step"].transform("max"),
        previous_role=traces["role"].shift().fillna(""),
    )
    steps = steps[steps["n_tokens"] >= MIN_TOKENS].dropna(subset=["energy", "role"])
    if steps["role"].nunique() < 2:
        raise CannotCompute("it needs measured steps of two roles")
    return find_states(steps, analysis.K, analysis.clusterer)


def share_explained(groups: np.ndarray, labels: np.ndarray, questions: np.ndarray) -> float:
    """The share of the uncertainty about steps' `labels` that knowing their `groups` removes.

    All three arguments number things from 0. Each of the `questions` is predicted from the others, so a
    grouping that says nothing gets 0 or a little less, and one that names every label gets nearly 1.
    """
    counts = np.zeros((questions.max() + 1, groups.max() + 1, labels.max() + 1))
    np.add.at(counts, (questions, groups, labels), 1)
    others = counts.sum(0) - counts
    usual = others.sum(1, keepdims=True) + 0.5
    usual /= usual.sum(2, keepdims=True)
    # A group starts from the usual mix of labels, with the weight of one step for each label.
    in_group = others + usual * counts.shape[2]
    in_group /= in_group.sum(2, keepdims=True)
    return float(1 - (counts * np.log(in_group)).sum() / (counts * np.log(usual)).sum())


def groupings(steps: pd.DataFrame) -> dict[str, np.ndarray]:
    """Ways to group the `steps` of `labelled_states`. K-Means makes as many groups as there are states."""
    found = {STATE: steps["state"].to_numpy()}
    for name, column in (CONTROLS | {"energy": "energy"}).items():
        k = min(steps["state"].nunique(), steps[column].nunique())
        found[name] = papers_clusterer(k).fit_predict(steps[[column]].to_numpy(float))
    return found | {_PREVIOUS: pd.factorize(steps["previous_role"])[0]}


def role_agreement(steps: pd.DataFrame) -> dict[str, Estimate]:
    """The `share_explained` of the roles by each of the `groupings` of some `steps` from `labelled_states`.

    Under `LEAD` is the states' least certain lead over a control. States are roles only if it is above 0.
    """
    sorted_by = groupings(steps)
    rows = pd.DataFrame(sorted_by).assign(
        role=pd.factorize(steps["role"])[0], problem_id=question_groups(steps)
    )

    def shares(rows: pd.DataFrame) -> dict[str, float]:
        roles, questions = rows["role"].to_numpy(), rows["problem_id"].to_numpy()
        found = {name: share_explained(rows[name].to_numpy(), roles, questions) for name in sorted_by}
        return found | {f"{LEAD}: {name}": found[STATE] - found[name] for name in CONTROLS}

    estimates = jackknife(shares, rows)
    leads = [estimates.pop(f"{LEAD}: {name}") for name in CONTROLS]
    return estimates | {LEAD: min(leads, key=lambda lead: lead.low)}
