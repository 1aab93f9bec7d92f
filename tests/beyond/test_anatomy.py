"""The study's tables on what energy measures, against plain float64 passes of the stock model."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cosine, jensenshannon

import sare_utils as sare
from sare_utils.beyond import anatomy, other_measures
from sare_utils.beyond.untrained import untrained_decoder, untrained_states
from sare_utils.columns import ANATOMY_TABLES
from sare_utils.model.engine.jobs import Transcript
from sare_utils.model.geometry import projection
from sare_utils.model.language_model import find_blocks
from sare_utils.runs.sharing import share
from sare_utils.store.folder import RunFolder
from sare_utils.text import prompts
from tests.support import oracle, tiny
from tests.support.stored import contents, forbid, write_rows

PROMPT = "Solve the problem.\n"
RESPONSES = [
    f"Step 1: Identify the number of apples, which is {n}.\nStep 2: Subtract {'the number ' * n}eaten."
    for n in range(1, 5)
]


def score(folder, model, **options):
    file = write_rows(folder / "a.jsonl", [{"prompt": PROMPT, "response": text} for text in RESPONSES])
    return sare.score(file, model, folder, **options)


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    return score(tmp_path_factory.mktemp("anatomy"), tiny_folder, dtype="float32", study=4)


@torch.no_grad()
def stock_layers(model, prompt_ids, response_ids):
    """(L, tokens, d), in float64."""
    states = model(torch.tensor([prompt_ids + response_ids]), output_hidden_states=True).hidden_states
    return torch.cat(states[1:])[:, len(prompt_ids) :].double().numpy()


def each_step(run, table, model, reorder=lambda ids, steps, place: ids):
    """The rows of a table, each with its step's hidden states from the stock model."""
    tokenizer, rows = tiny.tokenizer(), run.extra(table)
    for place, (trace_id, own) in enumerate(rows.groupby("id", sort=False)):
        text = RESPONSES[int(trace_id)]
        ids, steps = tokenizer.encode(text, add_special_tokens=False), oracle.step_tokens(tokenizer, text)
        layers = stock_layers(model, tokenizer.encode(PROMPT), reorder(ids, steps, place))
        yield from zip(own.to_dict("records"), (layers[:, tokens] for tokens in steps), strict=True)


def assert_energies(row, layers):
    expected = {"energy": oracle.energy(layers), **oracle.outlier_measures(layers)}
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_the_minimal_pairs(run):
    pairs, tokenizer = run.extra("minimal_pairs"), tiny.tokenizer()
    turn = [{"role": "user", "content": prompts.user_turn(anatomy.QUESTION, "number", "one-shot")}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    assert pairs["text"].is_unique and pairs["is_true"].equals(pairs["text"].str.endswith("12."))
    for row in pairs.to_dict("records"):
        ids = [tokenizer.encode(text, add_special_tokens=False) for text in (prompt, row["text"])]
        layers = stock_layers(tiny.model("llama"), *ids)
        assert_energies(row, layers)
        assert "".join(row["tokens"]) == row["text"]
        np.testing.assert_allclose(row["energy_shares"], oracle.token_shares(layers), rtol=1e-3)
        norms = np.linalg.norm(layers, axis=2)
        ratios = norms / np.median(norms, axis=1, keepdims=True)
        assert ratios[row["largest_at_layer"] - 1, row["largest_token"]] == ratios.max()


def test_the_formulas_of_gram_matrices(run):
    assert len(run.extra("other_measures")) == len(run.steps) == 8
    for row, layers in each_step(run, "other_measures", tiny.model("llama")):
        spectra = [np.linalg.svd(h - h.mean(0), compute_uv=False) ** 2 for h in layers]
        expected = {
            "eigenvalues": sum(cosine(a, b) for a, b in pairwise(spectra)),
            "uncentred": sum(cosine((a @ a.T).ravel(), (b @ b.T).ravel()) for a, b in pairwise(layers)),
            "from_first_layer": sum(1 - oracle.cka(layers[0], h) for h in layers),
            "from_last_layer": sum(1 - oracle.cka(layers[-1], h) for h in layers),
            "token_cosine": sum(np.mean(list(map(cosine, a, b, strict=True))) for a, b in pairwise(layers)),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@settings(max_examples=20)
@given(st.integers(0, 2**16), st.integers(3, 12))
def test_the_change_of_eigenvalues_is_at_most_the_energy(seed, tokens):
    layers = np.random.default_rng(seed).normal(size=(4, tokens, 6)).cumsum(0)
    assert 0 < other_measures.gram_measures(torch.from_numpy(layers))["eigenvalues"] < oracle.energy(layers)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_exit_layers_and_token_divergence_equal_a_plain_logit_lens(name, tmp_path):
    model = tiny.model(name)
    run = score(tmp_path, sare.load_model(model, tiny.tokenizer()), study=2)
    for row, layers in each_step(run, "other_measures", model):
        with torch.no_grad():
            states = torch.from_numpy(layers).float()
            logits = model.lm_head(torch.cat([model.model.norm(states[:-1]), states[-1:]])).double()
        chances = (3 * (logits / 3).tanh() if name == "gemma2" else logits).softmax(-1).numpy()
        best, depth = chances.argmax(-1).T.tolist(), len(layers)
        exits = [min(at + 1 for at in range(depth) if len(set(own[at:])) == 1) for own in best]
        assert row["exit_layers"].tolist() == exits
        sample = chances[:, np.linspace(0, len(best) - 1, 8).round().astype(int)]
        bits = sum(jensenshannon(p, q, base=2, axis=1) ** 2 for p, q in pairwise(sample))
        assert row["token_jsd"] == pytest.approx(bits.mean(), rel=1e-3)
    assert len(set(np.concatenate(run.extra("other_measures")["exit_layers"]))) > 1


def test_the_last_layers_spectra_are_the_runs_own(run):
    steps = [layers for _, layers in each_step(run, "other_measures", tiny.model("llama"))][:2]
    spectra = other_measures.layer_spectra([torch.from_numpy(layers) for layers in steps])
    np.testing.assert_allclose(spectra[:, -1, :10], np.stack(run.steps["spectrum"][:2])[:, :10], rtol=1e-3)
    so_far = np.vstack([layers[1] for layers in steps]) @ projection(64)
    np.testing.assert_allclose(spectra[1, 1, :10], np.linalg.svd(so_far, compute_uv=False)[:10] ** 2)


def test_matched_clusters_see_only_the_step_that_changes_its_cluster():
    rng = np.random.default_rng(0)
    members = np.tile(np.repeat(range(7), 4), (6, 1))
    members[3:, 0] = 5
    layers = [100 * rng.normal(size=(7, 64))[own] + rng.normal(size=(28, 64)) for own in members]
    found = other_measures.cluster_jsd(np.stack(layers, axis=1))
    np.testing.assert_allclose(found["cluster_jsd_matched"], [1] + [0] * 27, atol=1e-6)
    assert found["cluster_jsd"].mean() > 1


def test_shuffling_keeps_each_steps_own_tokens(run):
    def shuffle(ids, steps, place):
        rng = np.random.default_rng(place)
        return [int(token) for step in steps for token in rng.permutation([ids[at] for at in step])]

    assert run.extra("shuffled")["id"].nunique() == 2
    for row, layers in each_step(run, "shuffled", tiny.model("llama"), shuffle):
        assert_energies(row, layers)


def whole_untrained_model(lm):
    """A stock decoder with all the weights which ours draws block by block, and the most that ours held."""
    decoder, weights, held = untrained_decoder(lm), {}, []

    def note(module, inputs):
        live = {name: weight.clone() for name, weight in decoder.named_parameters() if not weight.is_meta}
        weights.update(live)
        held.append(sum(weight.numel() for weight in live.values()))

    for block in find_blocks(decoder, lm.n_layers):
        block.register_forward_pre_hook(note)
    decoder(torch.tensor([[5, 6]]))
    whole = transformers.AutoModel.from_config(decoder.config).eval()
    fresh = {name: weight.detach().clone() for name, weight in whole.named_parameters()}
    whole.load_state_dict(weights)
    return whole, fresh, max(held)


@pytest.mark.parametrize("name", ["llama", "smollm3", "phi3", "gemma3", "gpt2", "lfm2"])
def test_untrained_weights_are_the_librarys_own_and_only_one_block_is_held(name):
    model = tiny.model(name)
    before = {key: each.clone() for key, each in model.state_dict().items()}
    lm, random_state = sare.load_model(model, tiny.tokenizer()), torch.get_rng_state()
    transcripts = [Transcript(0, [1, 7, 9], list(range(20, 50))), Transcript(1, [1], list(range(60, 70)))]
    found = list(untrained_states(lm, transcripts))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(before[key], each) for key, each in model.state_dict().items())

    whole, fresh, held = whole_untrained_model(lm)
    for key, weight in whole.named_parameters():
        moments = [(float(each.mean()), float(each.std())) for each in (weight.detach(), fresh[key])]
        assert moments[0] == pytest.approx(moments[1], abs=0.03), key
    sizes = sorted(sum(p.numel() for p in block.parameters()) for block in find_blocks(whole, lm.n_layers))
    assert held == whole.num_parameters() - sum(sizes[:-1])
    for transcript, states in found:
        expected = stock_layers(whole, transcript.prompt, transcript.response)
        np.testing.assert_allclose(states[:, 1:-1].transpose(0, 1), expected, atol=1e-3)


def test_the_table_of_untrained_energies(run, lm):
    for row, layers in each_step(run, "untrained", whole_untrained_model(lm)[0]):
        assert_energies(row, layers)


def test_a_run_gains_only_the_tables_that_it_lacks_and_shares_them(run, tiny_folder, tmp_path, monkeypatch):
    folder, out = RunFolder(run.path), run.path.parents[2]
    before, shuffled = contents(run.path), run.extra("shuffled")
    folder.file("shuffled").unlink()
    for name in ("minimal_pairs", "_other_measures", "_untrained"):
        forbid(monkeypatch, f"sare_utils.beyond.anatomy.{name}")
    pd.testing.assert_frame_equal(score(out, tiny_folder, study=4).extra("shuffled"), shuffled)
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    share([score(out, tiny_folder, study=3)], tmp_path, sare.Analysis())
    for table in ANATOMY_TABLES:
        assert folder.file(table).read_bytes() == before[folder.file(table)]
        assert len(pd.read_parquet(next(tmp_path.rglob(f"{table}.parquet")))) == len(run.extra(table))


def test_a_larger_study_gives_what_it_would_have_given_at_once(run, tiny_folder, tmp_path):
    assert score(tmp_path, tiny_folder, dtype="float32", study=1).extra("other_measures")["id"].nunique() == 1
    larger = score(tmp_path, tiny_folder, dtype="float32", study=4)
    for table in ANATOMY_TABLES:
        pd.testing.assert_frame_equal(larger.extra(table), run.extra(table))
