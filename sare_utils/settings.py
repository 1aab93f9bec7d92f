"""The settings of a run, declared once for the Python functions, the flags and the notebooks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self, TypedDict

from sare_utils.errors import SareError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_DATASET = "builtin"
BUILTIN_N, PAPER_N = 96, 800
PAPER_LIMIT, THINKING_LIMIT = 512, 8000
PAPER_MODELS = ("meta-llama/Llama-3.2-3B-Instruct", "microsoft/Phi-4-mini-instruct", "google/gemma-3-4b-it")
PAPER_DATASETS = ("gsm8k", "math", "csqa", "strategyqa", "hotpotqa", "musique")
STEP_MODES = ("auto", "headers", "paragraphs", "lines")
KINDS = ("number", "math", "choice", "boolean", "text")
DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def dtype_name(dtype: object) -> str:
    """The full name of a dtype given by either of its names, or as a torch dtype."""
    given = str(dtype).removeprefix("torch.").lower()
    for names in DTYPES.items():
        if given in names:
            return names[0]
    raise SareError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")


def option(default: Any, kind: type, about: str, least: float | None = None) -> Any:
    return field(default=default, metadata={"kind": kind, "about": about, "least": least})


def check_fields(settings: Any) -> None:
    for setting in fields(settings):
        if not setting.metadata:  # a function or an estimator, which is no flag
            continue
        name, value = setting.name, getattr(settings, setting.name)
        kind, least = setting.metadata["kind"], setting.metadata["least"]
        if value is None and setting.default is None:
            continue
        if not isinstance(value, {int: Integral, float: Real}.get(kind, kind)):
            raise SareError(f"{name} must be of type {kind.__name__}, not {value!r}.")
        if least is not None and not least <= value < float("inf"):
            raise SareError(f"{name} must be at least {least}, not {value}.")
        # 1 and 1.0 are one setting, and must name one folder.
        object.__setattr__(settings, name, kind(value))


class Thinking(TypedDict):
    """What a chat template does about thinking."""

    on: dict[str, Any]  # the template's arguments that turn it on
    off: dict[str, Any]
    always: bool  # it opens the thinking itself, and has no switch


NO_THINKING = Thinking(on={}, off={}, always=False)


def template_arguments(
    thinking: Thinking, think: bool, given: dict[str, Any] | None
) -> dict[str, Any] | None:
    """The user's own arguments win over the switch."""
    return (thinking["on"] if think else thinking["off"]) | (given or {}) or given


@dataclass(frozen=True, kw_only=True)
class _Checked:
    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class InputSettings(_Checked):
    """What reading a file needs: which of its rows to take, and how to read them."""

    n: int | None = option(None, int, f"problems a dataset ({BUILTIN_N} built-in ones, else {PAPER_N})", 1)
    seed: int = option(0, int, "seed of the sample and of the decoding", 0)
    prompt: str = option("auto", str, "auto, zero-shot, one-shot, thinking, or a text with {question}")
    columns: dict[str, str] | None = option(None, dict, "the column of your file that has a role")
    kind: str | None = option(None, str, f"how to grade your file: {', '.join(KINDS)} (from its answers)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in (None, *KINDS):
            raise SareError(f"kind must be one of {', '.join(KINDS)}, not {self.kind!r}.")


@dataclass(frozen=True, kw_only=True)
class MeasureSettings(_Checked):
    """What a loaded model needs to read a trace and measure its steps."""

    steps: str = option("auto", str, f"how to split a response: {', '.join(STEP_MODES)}")
    chat_template_args: dict[str, Any] | None = option(None, dict, "chat template arguments, as JSON")
    batch_size: int | None = option(None, int, "most sequences at once (from the free memory)", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps not in STEP_MODES:
            raise SareError(f"steps must be one of {', '.join(STEP_MODES)}, not {self.steps!r}.")


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(MeasureSettings, InputSettings):
    """What a loaded model needs to write traces, which are measured as they are written."""

    samples: int = option(1, int, "traces for each problem", 1)
    think: bool = option(False, bool, "turn thinking on, with a prompt, limit and step mode that suit it")
    temperature: float = option(0.7, float, "sampling temperature; 0 is greedy", 0)
    top_p: float = option(0.9, float, "probability mass to sample from")
    max_new_tokens: int | None = option(
        None, int, f"longest response ({PAPER_LIMIT}; {THINKING_LIMIT} if thinking)", 1
    )
    retries: int = option(5, int, "further attempts at a response with no final answer", 0)
    allow_truncation: bool = option(False, bool, "carry on though most traces hit the token limit")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_p <= 1:
            raise SareError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def suited_to(self, thinking: Thinking) -> Self:
        """With the defaults filled in that depend on whether the model will think."""
        think = self.think or thinking["always"]
        return replace(
            self,
            think=think,
            chat_template_args=template_arguments(thinking, think, self.chat_template_args),
            max_new_tokens=self.max_new_tokens or (THINKING_LIMIT if think else PAPER_LIMIT),
            prompt="thinking" if think and self.prompt == "auto" else self.prompt,
            steps="paragraphs" if think and self.steps == "auto" else self.steps,
        )


@dataclass(frozen=True, kw_only=True)
class MachineSettings(_Checked):
    """Where the work is done: how the model is loaded, and the jobs that share the work."""

    dtype: str | None = option(None, str, "float32, bfloat16 or float16 (the fastest safe one)")
    device: str | None = option(None, str, "cpu, cuda, cuda:1, mps, or auto for every GPU (the fastest one)")
    jobs: int | None = option(None, int, "split the work: a process for each GPU, or so many Slurm jobs", 1)
    slurm: dict[str, str] | None = option(None, dict, "run as a Slurm array, with these options of sbatch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype:
            object.__setattr__(self, "dtype", dtype_name(self.dtype))
        for name, value in (self.slurm or {}).items():
            if not re.fullmatch(r"[a-z_-]+=.+", f"{name}={value}"):
                raise SareError(f"A Slurm option looks like partition=gpu, not {f'{name}={value}'!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings(MachineSettings, GenerateSettings):
    """Everything about a run but its model and dataset. The defaults are the paper's.

    Each field is a flag of `sare run`, whose help explains it. Only `sare_utils.runs` needs them all.
    """

    study: int | None = option(None, int, "traces to read again, for what needs the model (none)", 1)


# The settings that decide what a model writes, and those that concern traces that exist.
DECODING = ("seed", "temperature", "top_p", "max_new_tokens", "retries", "prompt", "chat_template_args")
SCORING = ("n", "chat_template_args", "columns", "kind", "steps", "dtype", "device", "batch_size", "study")


def checked_settings(given: dict[str, Any], allowed: Sequence[str] = ()) -> Settings:
    known = allowed or [setting.name for setting in fields(Settings)]
    if unknown := set(given) - set(known):
        raise SareError(
            f"Unknown setting {', '.join(sorted(unknown))}. The settings are: {', '.join(known)}."
        )
    return Settings(**given)
