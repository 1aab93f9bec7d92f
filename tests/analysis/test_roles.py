"""The jackknife, and the test of reasoning states against labelled roles."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import homogeneity_score

import sare_utils as sare
from sare_utils.analysis import roles
from sare_utils.analysis.jackknife import jackknife
from sare_utils.errors import CannotCompute
from sare_utils.runs.sharing import share_labelled_steps
from tests.support.stored import write_rows
from tests.support.thinking import ROLES, labelled_table, rows_with_roles, sticky


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.integers(5, 40))
def test_the_jackknife_of_a_mean_is_students_t_test_of_the_questions(seed, questions):
    values = np.random.default_rng(seed).normal(0.3, size=(questions, 3))
    rows = pd.DataFrame({"problem_id": np.repeat(range(questions), 3), "x": values.ravel()})
    expected = stats.ttest_1samp(values.mean(1), 0)
    found = jackknife(lambda part: {"mean": part["x"].mean()}, rows)["mean"]
    assert found == pytest.approx((values.mean(), *expected.confidence_interval(), expected.pvalue))


def test_the_jackknife_refuses_too_few_questions_and_finds_nothing_in_what_one_question_decides():
    rows = pd.DataFrame({"problem_id": range(6), "x": [9.0, *[np.nan] * 5]})
    assert jackknife(lambda part: {"mean": part["x"].mean()}, rows)["mean"].p == 1
    with pytest.raises(CannotCompute, match="5 questions"):
        jackknife(lambda part: {}, rows[:4])


def test_with_much_data_the_share_explained_is_the_homogeneity():
    rng = np.random.default_rng(0)
    labels, questions = rng.integers(4, size=(2, 20_000))
    groups = np.where(rng.random(20_000) < 0.5, labels, rng.integers(6, size=20_000))
    expected = homogeneity_score(labels, groups)
    assert roles.share_explained(groups, labels, questions) == pytest.approx(expected, abs=0.002)


def test_groups_that_only_memorise_their_question_explain_nothing():
    questions = np.repeat(range(12), 30)
    assert roles.share_explained(questions, questions % 3, questions) == pytest.approx(0, abs=1e-12)


def agreement(seed, states):
    rng = np.random.default_rng(seed)
    steps = labelled_table(rng).assign(previous_role="")
    steps = steps.assign(tokens_so_far=steps.groupby("id")["n_tokens"].cumsum(), position=steps["step"] / 60)
    return roles.role_agreement(steps.assign(state=states(steps, rng)))


def test_states_that_follow_the_roles_beat_the_controls():
    def noisy_roles(steps, rng):
        return np.where(rng.random(len(steps)) < 0.8, pd.factorize(steps["role"])[0], 0)

    found = agreement(0, noisy_roles)
    assert found[roles.LEAD].low > 0.1 and found["length"].low > 0


@pytest.mark.parametrize(
    "states",
    [
        lambda steps, rng: sticky(rng, len(steps), 7),
        lambda steps, rng: pd.qcut(steps["n_tokens"] + rng.random(len(steps)), 7, labels=False),
    ],
    ids=["unrelated", "only length"],
)
def test_states_that_know_no_more_than_a_control_do_not_beat_it(states):
    assert sum(agreement(seed, states)[roles.LEAD].low > 0 for seed in range(8)) <= 1


def test_a_scored_files_roles_are_found_and_else_the_shared_ones(lm, tmp_path, monkeypatch):
    rows = rows_with_roles(6)
    run = sare.score(write_rows(tmp_path / "own.jsonl", rows), lm, tmp_path)
    share_labelled_steps(run, tmp_path / "shared", sare.Analysis())
    monkeypatch.setattr(roles, "RECORDED_ROLES", tmp_path / "shared")
    (own,), ((named, shared),) = roles.role_tables([run]).values(), roles.role_tables([]).items()
    assert own["role"].tolist() == shared["role"].tolist() == [r for row in rows for r in row["step_roles"]]
    assert named.model == run.model and "text" not in shared
    steps = roles.labelled_states(shared, sare.Analysis(K=3, layers="2:3"))
    assert steps["state"].nunique() == 3 and set(steps["role"]) <= set(ROLES)
    np.testing.assert_allclose(steps["energy"], shared["depth_profile"].str[1][steps.index], rtol=1e-5)
    monkeypatch.setattr(roles, "RECORDED_ROLES", tmp_path / "nowhere")
    assert roles.role_tables([]) == {}
