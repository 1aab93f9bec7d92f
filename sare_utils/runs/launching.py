"""Run jobs through submitit: a process for each GPU of this machine, or a Slurm array."""

import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sare_utils.errors import SareError
from sare_utils.settings import MachineSettings

log = logging.getLogger(__name__)
# An hour suits most queues, and a job that runs out of time is queued again.
SLURM_DEFAULTS = {"time": 60, "cpus_per_task": 4, "mem": "32G"}
# sbatch refuses a default beside any of these.
_EXCLUSIVE = {"mem": {"mem_per_cpu", "mem_per_gpu"}, "cpus_per_task": {"cpus_per_gpu"}}
_REQUEUES = 100
_A_YEAR = 365 * 24 * 60


@dataclass
class _Job:
    """It reports through a text file, so that the command has no pickle to load."""

    work: Callable[[], object]
    environment: Mapping[str, str]
    outcome: Path  # empty if all went well, or else the error

    def __call__(self) -> None:
        os.environ.update(self.environment)
        ours = logging.getLogger("sare_utils")
        ours.setLevel(logging.INFO)
        ours.addHandler(logging.StreamHandler())
        try:
            self.work()
        except Exception as error:
            self.outcome.write_text(str(error) if isinstance(error, SareError) else repr(error), "utf-8")
            raise
        self.outcome.touch()

    def checkpoint(self) -> Any:
        """What submitit queues again after pre-emption. The work itself saves as it goes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def environments(settings: MachineSettings, cells: int) -> list[dict[str, str]]:
    """The variables to set in each job that may run at once."""
    if settings.slurm is not None:
        if not shutil.which("sbatch"):
            raise SareError("There is no sbatch here, so this is no Slurm cluster. Leave out --slurm.")
        return [{}] * (settings.jobs or cells)
    if settings.device not in (None, "cpu", "cuda"):
        raise SareError(
            f"Each job takes a GPU of its own, so --jobs cannot go with device {settings.device}."
        )
    import torch

    cards = [str(card) for card in range(torch.cuda.device_count() * (settings.device != "cpu"))]
    if cards and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        cards = visible.split(",")[: len(cards)]
    cores = os.cpu_count() or 1
    jobs = min(settings.jobs or 1, len(cards) or cores)
    shared = {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
    return [shared | {"CUDA_VISIBLE_DEVICES": cards[job] if cards else ""} for job in range(jobs)]


def run_jobs(
    works: Sequence[Callable[[], object]],
    places: Sequence[Mapping[str, str]],
    settings: MachineSettings,
    out: Path,
) -> list[str]:
    """Start each work in its place of `environments`, wait for all, and say what went wrong."""
    try:
        import submitit
    except ImportError as error:
        raise SareError("--jobs and --slurm need submitit: pip install submitit") from error
    (out / "jobs").mkdir(parents=True, exist_ok=True)
    # submitit hands a job its work as a pickle, so nobody else may write to this folder.
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=out / "jobs"))
    calls = [_Job(work, places[at], folder / f"{at}.outcome") for at, work in enumerate(works)]
    jobs: list[Any] = []
    try:
        if settings.slurm is None:
            executor: Any = submitit.LocalExecutor(folder)
            executor.update_parameters(timeout_min=_A_YEAR, stderr_to_stdout=True)
        else:
            executor = submitit.SlurmExecutor(folder, _REQUEUES)
            executor.update_parameters(**_slurm_parameters(settings))
        jobs = executor.submit_array(calls)
        log.info("Started jobs %s. Their logs are in %s", ", ".join(job.job_id for job in jobs), folder)
        _wait(jobs, settings.slurm is not None)
    except submitit.core.utils.FailedJobError as error:
        raise SareError(f"Slurm refused the jobs: {str(error).strip()}") from error
    except BaseException:
        for job in jobs:
            job.cancel(check=False)
        raise
    finally:
        for handed_over in folder.glob("*.pkl"):
            handed_over.unlink()
    outcomes = [c.outcome.read_text("utf-8") if c.outcome.exists() else "It was stopped." for c in calls]
    return [f"{text} (See {job.paths.stdout})" for job, text in zip(jobs, outcomes, strict=True) if text]


def _slurm_parameters(settings: MachineSettings) -> dict[str, Any]:
    given = {name.lstrip("-").replace("-", "_"): value for name, value in (settings.slurm or {}).items()}
    if settings.device != "cpu" and not any(name.startswith(("gpus", "gres")) for name in given):
        given["gpus_per_node"] = "1"
    replaced = {default for default, rivals in _EXCLUSIVE.items() if rivals & given.keys()}
    options = {name: value for name, value in SLURM_DEFAULTS.items() if name not in replaced} | given
    if not str(minutes := options.pop("time")).isdecimal():
        raise SareError(f"Give Slurm's time in whole minutes, not as {minutes}.")
    own = {"job_name": "sare", "time": int(str(minutes)), "stderr_to_stdout": True}
    # Since Slurm 22.05, srun may not inherit this option from sbatch, and the job would get one core.
    srun_args = [f"--cpus-per-task={options['cpus_per_task']}"] if "cpus_per_task" in options else []
    return own | {"additional_parameters": options, "srun_args": srun_args}


def _wait(jobs: Sequence[Any], on_slurm: bool) -> None:
    left, began = len(jobs), time.monotonic()
    while left:
        time.sleep(min(30, 0.5 + (time.monotonic() - began) / 50))
        still = _in_queue(jobs[0].job_id.split("_")[0]) if on_slurm else sum(not job.done() for job in jobs)
        if still is not None and still < left:
            log.info("%d of %d jobs have ended", len(jobs) - (left := still), len(jobs))


def _in_queue(array: str) -> int | None:
    """None if Slurm does not answer. submitit would ask sacct, which a cluster need not have."""
    asked = subprocess.run(
        ["squeue", "--me", "--all", "-h", "-r", "-o", "%F"], capture_output=True, text=True
    )
    return None if asked.returncode else asked.stdout.split().count(array)
