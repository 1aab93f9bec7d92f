"""A detector's file: plain JSON, which is checked as it is read. Some come with the package."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sare_utils.beyond.feature_groups import TRACE_GROUPS
from sare_utils.beyond.novelty import HIDDEN_STATE, Limits, Subspace
from sare_utils.beyond.stacking import Linear, Stack
from sare_utils.beyond.step_groups import STEP_GROUPS
from sare_utils.beyond.training_prompts import Prompt
from sare_utils.beyond.wording import Wording
from sare_utils.errors import SareError
from sare_utils.locations import DETECTORS
from sare_utils.settings import KINDS, STEP_MODES, GenerateSettings
from sare_utils.store.folder import replacing

FORMAT = 2
_DIGITS = 4  # far finer than any weight is known, and a third of the size
_EXACT = 9  # for a mean, whose error a small scale would magnify
_SPECTRUM = 64


def ready_made() -> dict[str, Path]:
    """The detectors that come with the package, by their model's Hub id."""
    return {f"{file.parent.name}/{file.stem}": file for file in sorted(DETECTORS.glob("*/*.json"))}


def _find(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    for model, file in ready_made().items():
        # A model's folder is often named as on the Hub. Its weights are checked when it is used.
        if path.name.casefold() == file.stem.casefold() and (path.is_dir() or _names(path, model)):
            return file
    raise SareError(
        f"{source} is not a detector: there is no such file, and no ready-made detector for such a model. "
        f"There is one for: {', '.join(ready_made()) or 'no model'}. Make your own with `sare fit`."
    )


def _names(path: Path, model: str) -> bool:
    return len(path.parts) == 1 or path.as_posix().casefold() == model.casefold()


def read(source: str | Path) -> dict[str, Any]:
    """The fields of the `Detector` in a file, or of a model's ready-made one."""
    if not isinstance(source, str | Path):
        raise SareError(f"A detector is named by its file or its model, not by a {type(source).__name__}.")
    file = _find(source)
    try:
        data = json.loads(file.read_bytes())
        version = _typed(_typed(data, dict, "it")["detector_format"], int, "detector_format")
        if version <= FORMAT:
            return from_data(data)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        message = f"{source} is not a detector from `sare fit`, or is damaged: {_cause(error)}."
        raise SareError(message) from error
    raise SareError(f"{source} has format {version}, and this version reads {FORMAT}. Upgrade sare-utils.")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
        return f"it is cut short, or is not JSON ({error})"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")


def write(file: str | Path, data: Mapping[str, Any]) -> None:
    """A line for each field, so that the head of the file can be read."""
    path = Path(file).expanduser()
    if path.is_dir() or (path.exists() and path.stat().st_size and not _is_detector(path)):
        raise SareError(f"{file} exists, and is not a detector. Choose another name.")
    lines = [
        f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in data.items()
    ]
    with replacing(path) as draft:
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _is_detector(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"detector_format"' in file.read(100)


def as_data(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A `Detector`'s `fields`, as its file holds them."""
    steps, limits = fields["step_stack"], fields["limits"]
    return {
        "detector_format": FORMAT,
        **{
            name: fields[name] for name in ("model", "revision", "weights", "steps", "trained_on", "settings")
        },
        "prompts": {kind: prompt and prompt._asdict() for kind, prompt in fields["prompts"].items()},
        "centroids": _rounded(fields["centroids"], _EXACT),
        **_stack_as_data(fields["stack"], fields["folds"]),
        "first_error": steps and _stack_as_data(steps, fields["step_folds"]),
        "limits": limits and _limits_as_data(limits),
    }


def _limits_as_data(limits: Limits) -> dict[str, Any]:
    return limits._asdict() | {
        "subspace": _arrays_as_data(limits.subspace),
        "wording": limits.wording and limits.wording._asdict(),
    }


def _stack_as_data(stack: Stack, folds: Mapping[str, int]) -> dict[str, Any]:
    weights = dict(zip(stack.experts, stack.weights.tolist(), strict=True))
    return {
        "calibration": {"weights": weights, "intercept": stack.intercept},
        "experts": {name: _arrays_as_data(expert) for name, expert in stack.experts.items()},
        "folds": folds,
    }


def _arrays_as_data(arrays: Linear | Subspace) -> dict[str, Any]:
    given = {name: values for name, values in arrays._asdict().items() if values is not None}
    return {name: _rounded(values, _EXACT if name == "mean" else _DIGITS) for name, values in given.items()}


def _rounded(values: ArrayLike, digits: int) -> Any:
    array = np.asarray(values, float)
    return np.reshape([float(f"{each:.{digits}g}") for each in array.ravel().tolist()], array.shape).tolist()


def from_data(data: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `as_data`."""
    if data["detector_format"] == 1:
        lacking: dict[str, Any] = {
            "weights": None,
            "settings": {},
            "prompts": {},
            "limits": None,
            "folds": {},
        }
        data = (
            lacking | data | {"first_error": data.get("first_error") and data["first_error"] | {"folds": {}}}
        )
    if data["steps"] not in STEP_MODES:
        raise ValueError(f"steps must be one of {', '.join(STEP_MODES)}")
    GenerateSettings(**_typed(data["settings"], dict, "settings"))
    steps, trained_on = data["first_error"], _typed(data["trained_on"], dict, "trained_on")
    return {
        **{name: _typed(data[name], str, name) for name in ("model", "revision", "steps")},
        "weights": data["weights"] and _typed(data["weights"], str, "weights"),
        "trained_on": {name: _typed(count, int, "trained_on") for name, count in trained_on.items()},
        "settings": data["settings"],
        "prompts": {_kind(kind): prompt and _prompt(prompt) for kind, prompt in data["prompts"].items()},
        "centroids": _numbers(data, "centroids", len(data["centroids"]), _SPECTRUM),
        "stack": _stack(data, TRACE_GROUPS),
        "folds": data["folds"],
        "step_stack": None if steps is None else _stack(steps, STEP_GROUPS),
        "step_folds": {} if steps is None else steps["folds"],
        "limits": None if data["limits"] is None else _limits(data["limits"]),
    }


def _kind(kind: str) -> str:
    if kind not in KINDS:
        raise ValueError(f"it has a prompt for the unknown kind {kind!r}")
    return kind


def _prompt(data: dict[str, Any]) -> Prompt:
    return Prompt(*(_typed(data[name], kind, name) for name, kind in Prompt.__annotations__.items()))


def _stack(data: dict[str, Any], known: Collection[str]) -> Stack:
    names, calibration = list(_typed(data["experts"], dict, "experts")), data["calibration"]
    if not names or set(names) != set(calibration["weights"]):
        raise ValueError("its experts are not those of its calibration")
    if unknown := set(names) - set(known):
        raise ValueError(f"this version does not know the features {min(unknown)!r}")
    folds = {_typed(fold, int, "a fold") for fold in _typed(data["folds"], dict, "folds").values()}
    experts = {name: _linear(data["experts"][name], folds) for name in names}
    weights = np.array([_numbers(calibration["weights"], name) for name in names])
    return Stack(experts, weights, float(_numbers(calibration, "intercept")))


def _linear(data: dict[str, Any], folds: set[int]) -> Linear:
    mean, scale = _mean_and_scale(data)
    linear = Linear(mean, scale, _numbers(data, "weights", len(mean)), float(_numbers(data, "intercept")))
    if not folds:
        return linear
    count = len(data["fold_intercepts"])
    if not folds <= set(range(count)):
        raise ValueError("it names a fold that has no weights")
    return linear._replace(
        fold_weights=_numbers(data, "fold_weights", count, len(mean)),
        fold_intercepts=_numbers(data, "fold_intercepts", count),
    )


def _limits(data: dict[str, Any]) -> Limits:
    subspace = data["subspace"]
    mean, scale = _mean_and_scale(subspace)
    components = _numbers(subspace, "components", len(subspace["components"]), len(mean))
    return Limits(
        subspace=Subspace(mean, scale, components),
        most_distance=float(_numbers(data, "most_distance")),
        least_mean_logprob=float(_numbers(data, "least_mean_logprob")),
        needs_final_answer=_typed(data["needs_final_answer"], bool, "needs_final_answer"),
        needs_prompt=_typed(data["needs_prompt"], bool, "needs_prompt"),
        wording=None if data.get("wording") is None else _wording(data["wording"]),
        most_rarity=float(_numbers(data, "most_rarity")) if data.get("wording") else 0.0,
    )


def _wording(data: dict[str, Any]) -> Wording:
    counts, questions = _typed(data["counts"], dict, "counts"), _typed(data["questions"], int, "questions")
    if not counts or not all(0 < _typed(count, int, "a count") <= questions for count in counts.values()):
        raise ValueError("its wording needs counts from 1 to the number of questions")
    return Wording(counts, questions)


def _mean_and_scale(data: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    mean, scale = (_numbers(data, name, len(data["mean"])) for name in ("mean", "scale"))
    if (scale <= 0).any():
        raise ValueError("a scale is not positive")
    return mean, scale


def _numbers(data: dict[str, Any], name: str, *shape: int) -> np.ndarray:
    values = np.array(data[name], object)
    if values.shape != shape or not set(map(type, values.flat)) <= {int, float}:
        wanted = f"{' by '.join(map(str, shape))} numbers" if shape else "a number"
        raise ValueError(f"the field {name!r} must be {wanted}")
    if not np.isfinite(numbers := values.astype(float)).all():
        raise ValueError(f"the field {name!r} must be finite")
    return numbers


def _typed(value: Any, kind: type, name: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def require_widths(stack: Stack, limits: Limits | None, groups: Mapping[str, np.ndarray]) -> None:
    """Only measured traces can show that a file's arrays are of the wrong length for the model."""
    means = [(name, expert.mean) for name, expert in stack.experts.items()]
    for name, mean in [*means, *([(HIDDEN_STATE, limits.subspace.mean)] if limits else [])]:
        if len(mean) != groups[name].shape[1]:
            raise SareError(
                f"This detector is damaged, or is for another model: it weighs {len(mean)} numbers of "
                f"{name!r}, and these traces have {groups[name].shape[1]}."
            )
