"""The step detector, the Deep-Thinking Ratio and re-sampling, on a tiny model."""

import json
import math
from dataclasses import replace
from statistics import harmonic_mean

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import jensenshannon

import sare_utils as sare
from sare_utils.analysis.methods import Method
from sare_utils.beyond import deep_thinking, first_error, resampling, stacking, strategies
from sare_utils.beyond.feature_groups import features_of
from sare_utils.cli import arguments
from sare_utils.store.folder import RunFolder
from tests.beyond.test_detector import WORDS
from tests.inputs.test_traces import lines
from tests.support import tiny
from tests.support.chapters import definitions


def labelled_rows(n, seed, planted=True):
    """From the first wrong step on, steps end on another word."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(n):
        first = int(rng.integers(4)) if number % 2 else -1
        steps = [
            f"Take {' '.join(rng.choice(WORDS, 3))} "
            + ("oven oven" if planted and 0 <= first <= at else "is left")
            for at in range(4)
        ]
        rows.append({"question": f"Secret {number}?", "steps": steps, "first_error_step": first})
        rows[-1] |= {"is_correct": first < 0}
    return rows


def scored(folder, model, name, rows, **options):
    (folder / f"{name}.jsonl").write_text(lines(rows))
    return sare.score(folder / f"{name}.jsonl", model, folder, dtype="float32", **options)


@pytest.fixture(scope="module")
def labelled(tiny_folder, tmp_path_factory):
    return scored(tmp_path_factory.mktemp("steps"), tiny_folder, "labelled", labelled_rows(120, 0))


def test_steps_after_the_first_wrong_one_are_not_judged(labelled):
    for _, steps in first_error.labelled_steps(labelled).groupby("id"):
        first = steps["first_error_step"].iloc[0]
        expected = [False] * 4 if first < 0 else [False] * first + [True]
        assert steps["wrong"][steps["judged"]].tolist() == expected


def test_the_suspect_is_the_likeliest_first_error_and_not_the_riskiest_step():
    steps = pd.DataFrame({"id": list("aaabb"), "step": [1, 2, 3, 1, 2]})
    suspects = first_error.suspect_steps(steps, np.array([0.1, 0.6, 0.9, 0.1, 0.2]))
    assert suspects.to_dict() == {"a": 2, "b": 2}  # in a, 0.9 * 0.6 beats 0.9 * 0.4 * 0.9


def test_a_planted_sign_is_found_and_shared_as_numbers_alone(labelled, tiny_folder, tmp_path):
    out, file = labelled.path.parents[2], labelled.path.parents[2] / "labelled.jsonl"
    flags = ["--model", tiny_folder, "--no-book", "--out", str(out), "--share", str(tmp_path)]
    assert arguments.main(["score", str(file), *flags]) == 0
    ranking = first_error.step_ranking(pd.read_parquet(next(tmp_path.glob("*/labelled_steps.parquet"))))
    assert ranking.estimate("Our detector").value > 0.95 > 0.7 > ranking.estimate("Position").value
    texts = [pd.read_parquet(table).to_csv() for table in tmp_path.rglob("*.parquet")]
    assert not any(word in text for text in texts for word in ("Secret", "oven", "Take"))


def test_layers_keep_the_labelled_steps_and_change_their_energy(labelled):
    whole, part = (first_error.step_table(labelled, sare.Analysis(layers=span)) for span in (None, "2:3"))
    np.testing.assert_allclose(part["energy"], whole["depth_profile"].str[1], rtol=1e-5)
    assert len(first_error.step_ranking(part).wrong) == whole["judged"].sum()


def test_with_no_sign_the_step_detector_is_at_chance_though_traces_repeat(tiny_folder, tmp_path):
    run = scored(tmp_path, tiny_folder, "blank", labelled_rows(100, 1, planted=False) * 3)
    ranking = first_error.step_ranking(first_error.step_table(run, sare.Analysis()))
    assert ranking.estimate("Hidden states").value < 0.68


def test_steps_are_learned_from_another_runs_other_questions_alone(labelled, tiny_folder, tmp_path):
    own = scored(tmp_path, tiny_folder, "own", labelled_rows(40, 3))
    table = first_error.step_table(own, sare.Analysis(), [labelled])
    apart = first_error.fit_steps([replace(labelled, traces=labelled.traces.iloc[40:])])
    np.testing.assert_allclose(
        table[Method.OURS], first_error.step_risks(apart.stack, own)["risk"], atol=1e-5
    )
    assert first_error.step_ranking(table).scores[Method.OURS].ndim == 1

    # ProcessBench's F1, one solution at a time.
    table[Method.OURS] = np.random.default_rng(0).random(len(table)) * np.where(table["wrong"], 0.9, 0.3)
    table[first_error.threshold_of(Method.OURS)], hits = 0.55, {True: [], False: []}
    for _, steps in table.groupby("id"):
        risk = steps[Method.OURS].to_numpy()
        first = [risk[at] * np.prod(1 - risk[:at]) for at in range(len(risk))]
        named = np.arange(len(risk)) == (np.argmax(first) if sum(first) > 0.55 else -1)
        hits[steps["wrong"].any()].append((named == steps["wrong"]).all())
    expected = harmonic_mean([np.mean(each) for each in hits.values()])
    assert 0.3 < expected < 1
    assert definitions("08").process_f1(table, Method.OURS)["F1"][0] == pytest.approx(expected)


def test_the_threshold_parts_flawed_solutions_from_flawless_ones():
    judged = pd.DataFrame(
        {"marked": [0, 0, 2, 1, 3], "p_flawed": [0.2, 0.4, 0.5, 0.9, 0.3], "suspect": [1, 1, 2, 1, 1]}
    )
    assert 0.4 <= first_error._best_threshold(judged) < 0.5


def test_a_saved_detector_marks_the_suspect_step_in_the_viewer(labelled, tiny_folder, tmp_path):
    sare.fit_detector(labelled).save(tmp_path / "d.json")
    rows = labelled_rows(20, 2)[1::2]
    new = [{"question": row["question"], "steps": row["steps"]} for row in rows]
    run = scored(
        tmp_path, tiny_folder, "new", [*new, {"question": "q", "response": ""}], detector=tmp_path / "d.json"
    )
    assert run.traces["suspect_step"][:10].tolist() == [row["first_error_step"] + 1 for row in rows]
    before, _, after = sare.view(run).data.partition("Suspect step")
    assert before.count("Details of step") == rows[0]["first_error_step"] and "Suspect" not in after
    assert "Suspect" not in sare.view(run, "10").data


def test_the_ratio_of_the_papers_worked_example():
    depths = torch.tensor([1, 2, 8, 9, 10])

    def logits_at(layer, tokens):
        return 50 * torch.nn.functional.one_hot((depths[tokens] <= layer).long(), 2)

    assert deep_thinking.deep_tokens(logits_at, torch.arange(5), 10).tolist() == [3, 4]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
def test_the_deep_thinking_ratio_equals_a_plain_logit_lens(name, tmp_path, monkeypatch):
    monkeypatch.setattr(
        deep_thinking, "SETTLED_BITS", bar := {"llama": 0.15, "gpt2": 0.12, "gemma2": 0.04}[name]
    )
    rows = [{"prompt": "Go.\n", "response": " ".join(WORDS[n:] * 3), "is_correct": n < 2} for n in range(4)]
    run = scored(tmp_path, tiny.save(name, tmp_path / name), "few", rows, study=1)
    found, model, tokenizer = run.extra("deep_thinking").set_index("id"), tiny.model(name), tiny.tokenizer()
    assert sorted(found.index) == ["0", "2"]
    for place, ratio in found["ratio"].items():
        start, ids = len(tokenizer.encode("Go.\n")), tokenizer.encode("Go.\n" + rows[int(place)]["response"])
        with torch.no_grad():
            output = model(torch.tensor([ids]), output_hidden_states=True)
            norm = model.transformer.ln_f if name == "gpt2" else model.model.norm
            lens = [model.lm_head(norm(states)) for states in output.hidden_states[1:-1]]
        lens = [3 * (logits / 3).tanh() for logits in lens] if name == "gemma2" else lens
        chances = [logits[0, start:-1].double().softmax(-1).numpy() for logits in [*lens, output.logits]]
        settled = [jensenshannon(p, chances[-1], base=2, axis=1) ** 2 <= bar for p in chances]
        assert ratio == np.mean(np.argmax(settled, axis=0) + 1 >= math.ceil(0.85 * len(chances)))
    assert 0 < found["ratio"].mean() < 1


def test_resampling_keeps_the_start_spends_the_budget_and_hides_its_questions(
    labelled, tiny_folder, tmp_path, monkeypatch
):
    (tmp_path / "q.jsonl").write_text(lines([{"question": f"secret  {n} ?", "answer": n} for n in range(70)]))
    settings = {"max_new_tokens": 60, "retries": 0, "dtype": "float32", "prompt": "{question}"}
    # A random model writes no steps and no answers, so a step is twelve tokens and the verdicts are made up.
    monkeypatch.setattr("sare_utils.model.measurement.align", even_steps)
    run = sare.ensure_run(tiny_folder, str(tmp_path / "q.jsonl"), tmp_path, **settings)
    traces = pd.read_parquet(run.path / "traces.parquet")
    RunFolder(run.path).put("traces", traces.assign(parsed=True, correct=traces.index % 2 == 0))
    run, prompts, decode = sare.load_run(run.path), [], resampling.engine.decode
    monkeypatch.setattr(
        resampling.engine,
        "decode",
        lambda lm, job: (prompts.extend(r.prompt for r in job.queue), decode(lm, job)),
    )
    table, held = sare.resample(run, [labelled], n=8), run.traces.tail(8)

    assert set(table["problem_id"]) == set(held["problem_id"]) and set(table["detector"]) == {Method.OURS}
    tokenizer = tiny.tokenizer()
    starts = table.merge(held, on="problem_id").drop_duplicates(["problem_id", "step"])
    expected = [
        tokenizer.encode(s.prompt)[1:] + list(s.token_ids[: 12 * (s.step - 1)]) for s in starts.itertuples()
    ]
    assert sorted(prompts) == sorted(expected) and starts["step"].max() > 2
    lowest = run.steps.sort_values("energy").groupby("id")["step"].first()[held["id"]]
    picked = table[table["strategy"] == "the lowest-energy step"].groupby("problem_id")["step"].first()
    assert picked[held["problem_id"]].tolist() == lowest.tolist()
    spent = {name: rows["tokens"].mean() for name, rows in strategies.outcomes(table).items()}
    one = spent.pop(strategies.ONE)
    assert len(spent) == 5 and all(tokens == pytest.approx(3 * one, rel=0.15) for tokens in spent.values())
    assert table[table["step"] == 1]["p_wrong"].between(0, 1).all()

    unseen = labelled.traces[~labelled.traces["question"].isin([f"Secret {gold}?" for gold in held["gold"]])]
    stack, step_stack = resampling._detectors_without(held, run, [labelled])
    assert len(unseen) == 112
    assert np.allclose(
        stack.weights, stacking.fit_runs([replace(run, traces=run.traces.head(62))]).stack.weights
    )
    assert np.allclose(
        step_stack.weights, first_error.fit_steps([replace(labelled, traces=unseen)]).stack.weights
    )

    check_that_stored_samples_are_reused(run, labelled, tiny_folder, tmp_path, settings, prompts)
    monkeypatch.setattr(resampling, "load_model", None)
    assert arguments.main(["resample", str(run.path), str(labelled.path), "--n", "8"]) == 0
    pd.testing.assert_frame_equal(run.extra("resampling"), table)
    assert json.loads((run.path / "manifest.json").read_text()) == run.manifest


def check_that_stored_samples_are_reused(run, labelled, tiny_folder, tmp_path, settings, prompts):
    asked = {"seed": 1, "n": 4, "samples": 4}
    sampled = sare.ensure_run(tiny_folder, str(tmp_path / "q.jsonl"), tmp_path, **settings, **asked)
    with pytest.raises(sare.SareError, match="give another run"):
        sare.resample(sampled, [labelled])
    prompts.clear()
    table = sare.resample(sampled, [labelled, run])
    whole, stored = table[table["strategy"] == strategies.FROM_START], sampled.traces.query("sample < 3")
    assert whole["problem_id"].tolist() == stored["problem_id"].tolist()
    assert len(prompts) == len(table[table["step"] > 1].drop_duplicates(["problem_id", "step"]))
    other = run.traces[~run.traces["problem_id"].isin(stored["problem_id"])]
    stack = stacking.fit_runs([replace(run, traces=other)]).stack
    expected = stack.p_wrong(features_of(sampled, stack.groups).of(stored["id"]).groups)
    np.testing.assert_allclose(whole["p_wrong"], expected)


def even_steps(text, ends, mode, supplied, prompt):
    from sare_utils.text.steps import Alignment, Span

    cuts = range(0, len(ends), 12)
    return Alignment([Span(0, 0, cut, min(cut + 12, len(ends))) for cut in cuts], "lines", None)
