"""Where a run's time goes: by stage of the engine, and by GPU kernel."""

from collections import Counter

import pytest
import torch

from benchmarks.common import now
from sare_utils.model.engine import cuda, decoding, kv_cache, sampling, slots
from sare_utils.model.live_meter import LiveMeter
from sare_utils.model.meter import Meter
from sare_utils.store.folder import RunFolder

STAGES = {
    "model passes": (kv_cache.KVCache, "decode"),
    "second passes": (kv_cache.KVCache, "forward"),
    "recording graphs": (cuda.Graphs, "record"),
    "logits and confidence": (kv_cache.KVCache, "predict"),
    "sampling": (sampling.Sampler, "__call__"),
    "scheduling": (decoding.Decoder, "advance"),
    "moving slots": (slots.Slots, "_repack"),
    "finding ended steps": (LiveMeter, "take_ended_steps"),
    "grading and splitting": (decoding.Decoder, "finish"),
    "energies": (Meter, "_measure_stretches"),
    "spectra": (Meter, "_spectra"),
    "rows": (Meter, "take"),
    "saving": (RunFolder, "append"),
    "merging": (RunFolder, "merge"),
}


def seconds_by_stage(work):
    """Each stage's own seconds. Waiting for the device at every stage makes the whole a little slower."""
    seconds, calls, inside = Counter(), Counter(), ["the rest"]

    def timed(name, function):
        def wrapper(*arguments, **options):
            if (name, inside[-1]) == ("second passes", "model passes"):
                return function(*arguments, **options)
            inside.append(name)
            began = now()
            try:
                return function(*arguments, **options)
            finally:
                spent = now() - began
                seconds[inside.pop()] += spent
                seconds[inside[-1]] -= spent
                calls[name] += 1

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name, (owner, attribute) in STAGES.items():
            patch.setattr(owner, attribute, timed(name, getattr(owner, attribute)))
        began = now()
        work()
    seconds["the rest"] += now() - began
    return [{"stage": name, "seconds": spent, "calls": calls[name]} for name, spent in seconds.most_common()]


def milliseconds_by_kernel(work, every=50, most=16):
    """The GPU's costliest kernels, summed over one decoding pass in `every`."""
    advance, spent, launches, passes = decoding.Decoder.advance, Counter(), Counter(), iter(range(10**9))

    def sampled(decoder):
        if next(passes) % every != every // 2:
            return advance(decoder)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            finished = advance(decoder)
        for event in profile.key_averages():
            name = event.key.replace("at::native::", "").replace("(anonymous namespace)::", "")[:150]
            spent[name] += event.self_device_time_total / 1000
            launches[name] += event.count
        return finished

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding.Decoder, "advance", sampled)
        work()
    rows = [{"ms": ms, "launches": launches[name], "kernel": name} for name, ms in spent.most_common(most)]
    return [*rows, {"ms": spent.total(), "launches": launches.total(), "kernel": "all"}]
