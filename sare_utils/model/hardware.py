"""What the machine offers: the device, the fastest safe dtype, and free memory."""

from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from sare_utils.errors import SareError

GB = 10**9


class BatchLimits(NamedTuple):
    """How much work a kind of device does at once."""

    rows: int  # more live sequences than this gain little
    idle_rows: int  # up to here a pass costs about what reading the weights does
    pass_tokens: int  # tokens in one pass while decoding
    read_tokens: int  # and while reading text that is already written
    logit_numbers: int  # rows x vocabulary handled at once: the CPU's cache, or a small part of a GPU
    meter_tokens: int  # whose hidden states are gathered before they are measured
    state_numbers: int  # tokens x layers x width measured at once


_GPU = BatchLimits(
    rows=1024,
    idle_rows=256,
    pass_tokens=2048,
    read_tokens=8192,
    logit_numbers=2**26,
    meter_tokens=4096,
    state_numbers=2**27,
)
_CPU = BatchLimits(
    rows=96,
    idle_rows=16,
    pass_tokens=768,
    read_tokens=768,
    logit_numbers=2**20,
    meter_tokens=512,
    state_numbers=2**21,
)


def batch_limits(device: torch.device) -> BatchLimits:
    return _GPU if device.type == "cuda" else _CPU


def choose_device(name: str | None) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or found or "cpu")
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SareError(f"Device {name!r} is not available. This machine has: {found or 'cpu'}.") from error
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products run in hardware. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return True


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What to multiply in. Widening bfloat16 is exact, and several times quicker than a CPU's emulation."""
    widen = dtype == torch.bfloat16 and device.type == "cpu" and not has_fast_bfloat16(device)
    return torch.float32 if widen else dtype


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on `device`."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, _container_headroom())


def cache_budget(device: torch.device, weights: int, frugal: bool) -> int:
    """Bytes for live sequences, leaving room for a pass's temporaries and for other programs."""
    free = free_memory(device)
    if device.type == "cuda":
        return int(0.8 * (free - 2 * GB))
    # Main memory is shared with the user's other work, and more of it than this gains little.
    enough = min(6 * GB, max(1.5 * GB, 9.5 * GB - weights))
    return int(min(0.6 * free, enough)) if frugal else int(0.6 * free)


def _container_headroom(group: Path = Path("/sys/fs/cgroup")) -> int:
    """In a container, the host's free memory is not ours to use."""
    limit = group / "memory.max"
    if not limit.exists() or limit.read_text().strip() == "max":
        return 2**62
    usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int(limit.read_text()) - int(usage["anon"])


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
