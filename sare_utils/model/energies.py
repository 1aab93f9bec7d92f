"""The energies of many steps at once, from their tokens' hidden states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sare_utils.columns import OUTSIZED, STEP_COLUMNS, Row
from sare_utils.errors import SareError
from sare_utils.model import geometry, hardware

# One step's hidden states, a float32 tensor of (L, tokens, d) for layers 1..L, to a number.
EnergyFunction = Callable[[Tensor], float | Tensor]


class Layers(NamedTuple):
    """Where the paper's layers are among an engine's L + 2 hidden states."""

    depth: int  # L

    @property
    def numbered(self) -> list[int]:
        """Layers 0..L as transformers gives them: the embedding, the blocks, and the last after its norm."""
        return [*range(self.depth), self.depth + 1]

    @property
    def before_final_norm(self) -> list[int]:
        """Layer L - 1, and the last block's own output."""
        return [self.depth - 1, self.depth]

    @property
    def pooled(self) -> list[int]:
        """Half and two thirds of the depth."""
        return sorted({max(1, self.depth // 2), max(1, round(2 * self.depth / 3))})


class StepMeasures(NamedTuple):
    columns: Row  # of the steps table
    token_shares: np.ndarray  # (tokens,), which add up to the energy
    means: np.ndarray  # (pooled layers, d)
    lasts: np.ndarray  # the last token's states, likewise


def checked_functions(energies: Mapping[str, EnergyFunction] | None) -> dict[str, EnergyFunction]:
    if not isinstance(energies, Mapping | None):
        raise SareError('energies must map names to functions, such as {"cosine": my_energy}.')
    for name, function in (energies or {}).items():
        if not isinstance(name, str) or not name.isidentifier() or name in (*STEP_COLUMNS, "state"):
            raise SareError(f"{name!r} cannot name an energy. Use a Python name that is not a step's column.")
        if not callable(function):
            raise SareError(f"The energy {name} must be a function of a step's states, not {function!r}.")
    return dict(energies or {})


def measure_steps(
    states: Tensor, steps: Sequence[np.ndarray], functions: Mapping[str, EnergyFunction]
) -> list[StepMeasures]:
    """`states` is (tokens, L + 2, d), and each step is the indices of its tokens."""
    layers = Layers(states.shape[1] - 2)
    found: dict[int, StepMeasures] = {}
    trimmed: dict[int, np.ndarray] = {}
    for batch in _batches(states, steps):
        for place, (measures, is_outsized) in zip(batch.places, _measure(batch, layers), strict=True):
            found[place] = measures
            if is_outsized.any():
                trimmed[place] = steps[place][~is_outsized]
    for place, energy in zip(trimmed, plain_energies(states, list(trimmed.values())), strict=True):
        found[place].columns["energy_trimmed"] = energy
    for place, tokens in enumerate(steps):
        for name, function in functions.items():
            own = states[tokens][:, layers.numbered[1:]].transpose(0, 1).float().contiguous()
            found[place].columns[name] = _call(name, function, own) if len(tokens) else np.nan
    return [found[place] for place in range(len(steps))]


def plain_energies(states: Tensor, steps: Sequence[np.ndarray]) -> np.ndarray:
    """Eq. 2-4 alone, for each step."""
    energies = np.empty(len(steps))
    for batch in _batches(states, steps):
        chain = Layers(states.shape[1] - 2).numbered[1:]
        totals = torch.cat([geometry.moments(h, batch.sizes).totals for h in batch.along(chain)], dim=1)
        energies[batch.places] = (1 - geometry.cka_from_moments(totals, batch.sizes)[0]).sum(1).cpu().numpy()
    return energies


class _Batch:
    """Steps of about one length, each padded with its first token."""

    def __init__(self, states: Tensor, steps: Sequence[np.ndarray], places: list[int]) -> None:
        self.states, self.places, self.lengths = states, places, [len(steps[place]) for place in places]
        tokens = np.zeros((len(places), max(1, *self.lengths)), np.int64)
        for row, place in zip(tokens, places, strict=True):
            row[:] = steps[place][0] if len(steps[place]) else 0
            row[: len(steps[place])] = steps[place]
        self.tokens = torch.from_numpy(tokens).to(states.device)
        self.sizes = torch.tensor(self.lengths, device=states.device).clamp(min=1)

    def at(self, layers: Sequence[int]) -> Tensor:
        """A float32 copy, (steps, layers, tokens, d)."""
        _, depth, width = self.states.shape
        rows = self.tokens[:, None] * depth + torch.tensor(layers, device=self.tokens.device)[:, None]
        return self.states.reshape(-1, width).index_select(0, rows.flatten()).view(*rows.shape, width).float()

    def along(self, chain: Sequence[int]) -> Iterator[Tensor]:
        """A chain of layers in overlapping stretches, which bounds the memory of a very long step."""
        numbers = self.tokens.numel() * self.states.shape[2]
        pairs = max(1, hardware.batch_limits(self.states.device).state_numbers // numbers)
        return (self.at(chain[start : start + pairs + 1]) for start in range(0, len(chain) - 1, pairs))


def _batches(states: Tensor, steps: Sequence[np.ndarray]) -> Iterator[_Batch]:
    most_tokens = hardware.batch_limits(states.device).state_numbers // states[0].numel()
    places = sorted(range(len(steps)), key=lambda place: -len(steps[place]))
    while places:
        count = max(1, most_tokens // max(1, len(steps[places[0]])))
        yield _Batch(states, steps, places[:count])
        places = places[count:]


def _measure(batch: _Batch, layers: Layers) -> Iterator[tuple[StepMeasures, np.ndarray]]:
    """Each step's measures, and which of its tokens are outsized."""
    plain, unit, norms, sizes = [], [], [], batch.sizes
    for states in batch.along(layers.numbered):
        lengths = states.norm(dim=-1, keepdim=True)
        norms.append(lengths[:, 1:, :, 0])
        unit.append(geometry.moments(states / lengths, sizes).totals)
        plain.append(geometry.moments(states, sizes))
    totals, token_terms = (torch.cat(parts, dim=1) for parts in zip(*plain, strict=True))
    terms, debiased_terms = (1 - cka for cka in geometry.cka_from_moments(totals, sizes))
    unit_terms = 1 - geometry.cka_from_moments(torch.cat(unit, dim=1), sizes)[0]
    prenorm = geometry.moments(batch.at(layers.before_final_norm), sizes).totals
    ratios = geometry.norm_ratios(torch.cat(norms, dim=1), sizes).amax(1)  # (steps, tokens)
    # The first pair is the embedding and layer 1, which Eq. 4 leaves out.
    energy = terms[:, 1:].sum(1)
    columns = {
        "energy": energy,
        "energy_debiased": debiased_terms[:, 1:].sum(1),
        "embedding_term": terms[:, 0],
        "prenorm_term": 1 - geometry.cka_from_moments(prenorm, sizes)[0][:, 0],
        "energy_without_answer": energy,
        "energy_trimmed": energy,
        "energy_unit": unit_terms[:, 1:].sum(1),
        "norm_ratio": ratios.amax(1).double(),
    }
    pooled = batch.at(layers.pooled)
    is_real = torch.arange(pooled.shape[2], device=sizes.device) < sizes[:, None]
    means = (pooled * is_real[:, None, :, None]).sum(2) / sizes[:, None, None]
    lasts = pooled[torch.arange(len(sizes), device=sizes.device), :, sizes - 1]
    arrays = (terms[:, 1:].float(), token_terms[:, 1:].sum(1).float(), means, lasts, ratios > OUTSIZED)
    numbers = torch.stack(list(columns.values()), dim=1).tolist()
    for n, row, *own in zip(batch.lengths, numbers, *(each.cpu().numpy() for each in arrays), strict=True):
        profile, shares, mean, last, is_outsized = own
        named = dict(zip(columns, row, strict=True)) | {"depth_profile": profile}
        if n == 0:
            named["norm_ratio"], mean, last = np.nan, mean * np.nan, last * np.nan
        yield StepMeasures(named, shares[:n], mean, last), is_outsized[:n]


def _call(name: str, function: EnergyFunction, states: Tensor) -> float:
    shape = tuple(states.shape)
    try:
        return float(function(states))
    except torch.OutOfMemoryError, MemoryError:
        raise
    except Exception as error:
        raise SareError(
            f"The energy {name} must give one number for a step's (layers, tokens, width) tensor. "
            f"For one of shape {shape}: {type(error).__name__}: {error}"
        ) from error
