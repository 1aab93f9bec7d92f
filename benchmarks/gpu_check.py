"""Check and time the GPU core, with no network, and write one report that you can send us.

python -m benchmarks.gpu_check

Each part is a process of its own, so one that fails or hangs does not stop the others.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.synthetic import SHAPES
from sare_utils.locations import SOURCES
from tests.support import tiny

MACHINE = """
import platform, torch, transformers
print(platform.platform(), "torch", torch.__version__, "transformers", transformers.__version__)
print(torch.cuda.get_device_properties(0))
"""


def parts(scratch, shapes):
    """Each part's arguments for Python, and its share of the time that is left."""
    model = tiny.save("llama", scratch / "model")
    run = ["run", "--model", model, "--n", "16", "--retries", "0", "--no-book", "--out", str(scratch)]
    timing = ["-m", "benchmarks.gpu", "--free-gb", "16", "--profile", "--out", str(scratch), "--shape"]
    tests = ["-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider", "tests/model/test_gpu.py"]
    return {
        "The machine": (["-c", MACHINE], 1),
        "Attention kernels against float32, and the GPU tests": (tests, 3),
        "sare run": (["-m", "sare_utils", *run], 2),
        **{f"Timing and profile: {shape}": ([*timing, shape], 2) for shape in shapes},
    }


def run_part(arguments, seconds):
    """The outcome in a word or two, and all that the part printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        try:
            command = [sys.executable, *arguments]
            done = subprocess.run(
                command, stdout=log, stderr=log, timeout=seconds, cwd=SOURCES, env=environment
            )
            outcome = "FAILED" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        log.seek(0)
        return outcome, log.read()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=[*SHAPES, "tiny"])
    parser.add_argument("--minutes", type=float, default=7.5, help="after which no part goes on")
    parser.add_argument("--report", type=Path, default=Path("output/speed/gpu-check.txt"))
    options = parser.parse_args(arguments)
    deadline, summary, details = time.monotonic() + 60 * options.minutes, [], []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        left = parts(Path(scratch), options.shape or SHAPES)
        for name, (command, share) in list(left.items()):
            began, shares = time.monotonic(), sum(each for _, each in left.values())
            # Most parts end early, so one may overrun its share by half.
            outcome, printed = run_part(command, (deadline - began) * min(1, 1.5 * share / shares))
            del left[name]
            summary.append(f"{name}: {outcome} ({time.monotonic() - began:.0f} s)")
            details.append(f"\n===== {summary[-1]}\n{printed}")
            print(summary[-1], flush=True)
            options.report.write_text("\n".join([*summary, *details]), encoding="utf-8")
    print(f"Wrote {options.report}")
    return int(not all(": passed" in line for line in summary))


if __name__ == "__main__":
    sys.exit(main())
