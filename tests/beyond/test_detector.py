"""Our detector and its rivals, on a tiny model's readings of text with and without a planted sign."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import sare_utils as sare
from sare_utils.analysis.methods import Method
from sare_utils.beyond import rivals
from sare_utils.cli import arguments
from sare_utils.runs.sharing import share
from tests.inputs.test_traces import lines
from tests.support import tiny

ANALYSIS = sare.Analysis(K=3, repeats=1)
WORDS = ["the", "number", "of", "apples", "which", "is", "left", "Rome", "milk", "cold"]


def rows(n, seed, copies=1):
    """Wrong traces end on another word. Each question's copies are the same."""
    rng = np.random.default_rng(seed)
    made = []
    for number in range(n):
        right, words = bool(rng.random() < 0.5), " ".join(rng.choice(WORDS, 6))
        response = f"Take {words}.\nSo it is {'final answer' if right else 'oven oven'}."
        made += [{"question": f"{seed}: {number}?", "response": response, "is_correct": right}] * copies
    return made


@pytest.fixture(scope="module")
def score(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")

    def write_and_score(name, content, **options):
        (folder / f"{name}.jsonl").write_text(lines(content))
        return sare.score(folder / f"{name}.jsonl", tiny_folder, folder, dtype="float32", **options)

    return write_and_score


@pytest.fixture(scope="module")
def training(score):
    return score("training", rows(120, 0))


@pytest.fixture(scope="module")
def saved(training, tmp_path_factory):
    file = tmp_path_factory.mktemp("saved") / "detector.json"
    assert arguments.main(["fit", str(training.path), "--out", str(file)]) == 0
    return file


def test_a_saved_detector_gives_the_same_chances_in_a_new_process(
    training, saved, score, tiny_folder, tmp_path
):
    new = rows(150, 0)[120:]
    unlabelled = [row | {"is_correct": None} for row in new] + [{"question": "q", "response": ""}]
    expected = sare.fit_detector(training).p_wrong(score("new", unlabelled))
    scored = expected.notna().to_numpy()
    assert scored.sum() >= 28 and not scored[-1]
    assert (
        roc_auc_score(np.array([not row["is_correct"] for row in new])[scored[:30]], expected[scored]) > 0.95
    )
    (tmp_path / "new.jsonl").write_text(lines(unlabelled))
    command = [
        "score",
        "new.jsonl",
        "--model",
        tiny_folder,
        "--dtype",
        "fp32",
        "--detector",
        saved,
        "--no-book",
    ]
    subprocess.run([sys.executable, "-m", "sare_utils", *command], cwd=tmp_path, check=True)
    for table in (
        pd.read_csv(next(tmp_path.glob("output/tables/scores/*.csv"))),
        pd.read_parquet(next(tmp_path.glob("output/runs/*/*/traces.parquet"))).sort_values("row"),
    ):
        np.testing.assert_allclose(table["p_wrong"], expected, atol=1e-5)


def test_a_run_with_chances_can_be_extended_and_given_the_training_states(training, saved, score):
    score("extended", rows(8, 0), detector=saved, n=3)
    assert score("extended", rows(8, 0), detector=saved).traces["p_wrong"].between(0, 1).all()
    states = sare.load_detector(saved).with_states(training)["state"]
    assert states.equals(sare.find_states(training.steps)["state"])


def test_another_model_or_step_mode_is_refused_before_anything_is_scored(training, saved, score, tmp_path):
    with pytest.raises(sare.SareError, match="step mode auto, not lines"):
        score("other", rows(2, 3), detector=saved, steps="lines")
    with pytest.raises(sare.SareError, match="made for the model"):
        sare.score(
            training.path / "none.jsonl", tiny.save("gpt2", tmp_path / "gpt2"), tmp_path, detector=saved
        )
    by_lines = score("other", rows(2, 3), steps="lines")
    with pytest.raises(sare.SareError, match="one model and one step mode"):
        sare.fit_detector([training, by_lines])
    with pytest.raises(sare.SareError, match="needs 20 right and 20 wrong"):
        sare.fit_detector(by_lines)


def test_saving_replaces_only_a_detector(saved, tmp_path):
    (tmp_path / "traces.json").write_text("[]")
    with pytest.raises(sare.SareError, match="not a detector"):
        sare.load_detector(saved).save(tmp_path / "traces.json")
    before = saved.read_text()
    sare.load_detector(saved).save(saved)
    assert saved.read_text() == before


def test_a_shared_copy_keeps_the_leaderboard_and_no_question(training, score, tmp_path):
    runs = [training, score("second", rows(60, 4))]
    share(runs, tmp_path, ANALYSIS)
    copy = sare.load_run(tmp_path / training.path.parent.name / training.path.name)
    assert "question" not in copy.traces and not list(tmp_path.rglob("pooled.parquet"))
    board = rivals.leaderboard(copy, *rivals.learned_scores([copy], ANALYSIS), ANALYSIS)
    for name in (Method.OURS, Method.PROBE, rivals.trained_on(runs[1])):
        assert board.estimate(name).value > 0.9, name
    with pytest.raises(sare.SareError, match="holds a full run"):
        share(runs, training.path.parents[1], ANALYSIS)


def test_shuffled_labels_give_chance_even_when_a_question_repeats(score):
    made = rows(100, 5)
    labels = np.random.default_rng(0).permutation([row["is_correct"] for row in made]).tolist()
    run = score(
        "shuffled", [row | {"is_correct": right} for row, right in zip(made, labels, strict=True)] * 3
    )
    board = rivals.leaderboard(run, *rivals.learned_scores([run], ANALYSIS), ANALYSIS)
    for name in (Method.OURS, Method.PROBE):
        assert board.estimate(name).low < 0.5 < board.estimate(name).high < 0.85, name
    assert board.scores[Method.OURS].std() < 0.2  # and it does not claim to know


def test_layers_reach_the_shared_scores(training, tmp_path):
    share([training], tmp_path / "whole", ANALYSIS)
    share([training], tmp_path / "part", ANALYSIS.using(layers="2:3"))
    whole, part = (
        pd.read_parquet(next(tmp_path.glob(f"{name}/*/*/scores.parquet"))) for name in ("whole", "part")
    )
    moved = set(whole["method"][whole["score"] != part["score"]])
    assert Method.PLAIN_AND_GEOMETRY in moved and Method.OURS not in moved


def test_fit_has_no_flag_that_changes_no_chance(training, tmp_path):
    with pytest.raises(SystemExit):
        arguments.main(["fit", str(training.path), "--out", str(tmp_path / "d.json"), "--K", "3"])


def test_confidence_agrees_with_scipy_and_transformers_own_loss(lm):
    prompt, response = "Solve it.\n", "Step 1: The number of apples is 5."
    start, ids = len(lm.encode_prompt(prompt)), torch.tensor([lm.encode_prompt(prompt + response)])
    with torch.no_grad():
        stock = tiny.model("llama")(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < start, -100))
    p = stock.logits[0, start - 1 : -1].double().softmax(-1).numpy()
    (found,) = sare.measure(lm, pd.DataFrame([{"prompt": prompt, "response": response}])).traces.itertuples()
    assert (found.mean_logprob, found.neg_perplexity) == pytest.approx(
        (-stock.loss.item(), -stock.loss.exp().item()), rel=1e-4
    )
    assert found.neg_entropy == pytest.approx(-stats.entropy(p, axis=1).mean(), rel=1e-4)
    assert found.self_certainty == pytest.approx(stats.entropy(np.ones_like(p), p, axis=1).mean(), rel=1e-4)
