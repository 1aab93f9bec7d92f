"""The paper's Eq. 2-4 and A.1, and the baselines, in float64. It shares no code with the package."""

import re

import numpy as np
import torch

PAPER_PATTERN = re.compile(r"(Step\s*\d+\s*:.*?)(?=Step\s*\d+\s*:|$)", re.DOTALL)


def cka(h, h_next):
    n = len(h)
    centring = np.eye(n) - np.ones((n, n)) / n
    g, g_next = centring @ h @ h.T @ centring, centring @ h_next @ h_next.T @ centring
    return np.trace(g @ g_next) / (np.linalg.norm(g) * np.linalg.norm(g_next))


def step_tokens(tokenizer, response):
    """The token indices of each step, by the paper's pattern and the tokenizer's offsets."""
    offsets = tokenizer(response, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [
        [index for index, (_, end) in enumerate(offsets) if step.start() < end <= step.end()]
        for step in PAPER_PATTERN.finditer(response)
    ]


@torch.inference_mode()
def measure(model, prompt_ids, response_ids, steps, projection):
    """Each step's depth profile and spectrum, and the trace's scores, from one plain forward pass."""
    ids = torch.tensor([prompt_ids + response_ids], device=model.device)
    output, start = model(input_ids=ids, output_hidden_states=True), len(prompt_ids)
    embedding, *layers = [states[0, start:].double().cpu().numpy() for states in output.hidden_states]

    profiles, spectra, cumulative = [], [], np.zeros((128, 128))
    for tokens in steps:
        profiles.append([1 - cka(layers[i][tokens], layers[i + 1][tokens]) for i in range(len(layers) - 1)])
        projected = layers[-1][tokens] @ projection
        cumulative = cumulative + projected.T @ projected
        spectra.append(sorted(np.abs(np.linalg.eigvalsh(cumulative)), reverse=True)[:64])

    log_p = output.logits[0, start - 1 : -1].double().log_softmax(-1).cpu().numpy()
    chosen, uniform = log_p[np.arange(len(response_ids)), response_ids], 1 / log_p.shape[1]
    scores = {
        "n_tokens": len(response_ids),
        "mean_logprob": chosen.mean(),
        "neg_entropy": (np.exp(log_p) * log_p).sum(1).mean(),
        "neg_perplexity": -np.exp(-chosen.mean()),
        "self_certainty": (uniform * (np.log(uniform) - log_p)).sum(1).mean(),
        "min_logprob": chosen.min(),
        "deepconf": -np.sort(log_p, axis=1)[:, -20:].mean(),
    }
    return {
        "profiles": np.array(profiles),
        "spectra": np.array(spectra),
        "scores": scores,
        "logprobs": chosen,
        "layers": [embedding, *layers],
    }


def energy(layers):
    """Eq. 4, of one step's (L, tokens, d) states."""
    return sum(1 - cka(layers[i], layers[i + 1]) for i in range(len(layers) - 1))


def outlier_measures(layers):
    norms = np.linalg.norm(layers, axis=2)
    ratios = norms / np.median(norms, axis=1, keepdims=True)
    return {
        "norm_ratio": ratios.max(),
        "energy_trimmed": energy(layers[:, (ratios <= 6).all(0)]),
        "energy_unit": energy(layers / norms[:, :, None]),
    }


def token_shares(layers):
    n = layers.shape[1]
    centring = np.eye(n) - np.ones((n, n)) / n
    grams = [centring @ h @ h.T @ centring for h in layers]
    return (np.diff([gram / np.linalg.norm(gram) for gram in grams], axis=0) ** 2).sum((0, 2)) / 2
