"""What `sare runs` prints. It reads manifests and ids, so it is quick, and a damaged run does not stop it."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from sare_utils.errors import SareError
from sare_utils.store.folder import RunFolder
from sare_utils.store.manifest import Manifest, is_scored, read_manifest
from sare_utils.store.run import run_folders
from sare_utils.store.samples import parse_ids
from sare_utils.store.superseding import last_asked, superseded

_CONTENTS = {"problems_digest": "problems", "traces_digest": "traces", "templates_digest": "templates"}
_LONGEST_VALUE = 40


def describe_runs(folders: Sequence[Path]) -> str:
    """Under each model, its runs' folders, each with its size, what tells it apart, and its state."""
    manifests: dict[Path, Manifest] = {}
    sizes, damaged = {}, []
    for path in dict.fromkeys(path for folder in folders for path in run_folders(folder)):
        try:
            manifest = read_manifest(path)
            sizes[path], manifests[path] = _size(path, manifest), manifest
        except SareError as error:
            damaged.append(str(error))
    replaced = superseded([path for path in manifests if RunFolder(path).file("traces").exists()])
    lines = []
    for model in dict.fromkeys(manifest["generation"]["model"] for manifest in manifests.values()):
        own = {path: each for path, each in manifests.items() if each["generation"]["model"] == model}
        lines.append(model)
        for path, manifest in own.items():
            facts = [sizes[path], *_differences(manifest, list(own.values())), *_state(path, manifest)]
            facts += [f"superseded by {replaced[path].name}"] if path in replaced else []
            lines += [f"  {_shortest(path)}", f"    {'; '.join(facts)}"]
    lines += damaged
    if not lines:
        return f"There is no run under {', '.join(map(str, folders))}. Make one with `sare run`."
    return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _size(path: Path, manifest: Manifest) -> str:
    folders = [path, *path.glob("shards/*")]
    folders += [part for folder in folders for part in folder.glob("parts/part-*")]
    ids = {each for folder in folders for each in RunFolder(folder).ids("traces")}
    dataset = manifest["generation"]["dataset"]
    if is_scored(manifest):
        return f"{len(ids)} traces scored from {dataset}"
    problems = parse_ids(sorted(ids))["problem_id"].nunique()
    return f"{len(ids)} traces of {f'{problems} problems of ' if problems < len(ids) else ''}{dataset}"


def _differences(manifest: Manifest, others: Sequence[Manifest]) -> list[str]:
    """The settings in which the model's runs of this dataset differ."""
    own = _settings(manifest)
    rivals = [_settings(each) for each in others if each["generation"]["dataset"] == own["dataset"]]
    names = [name for name in own if any(rival.get(name) != own[name] for rival in rivals)]
    if "prompt" in names:  # which says it more plainly
        names.remove("templates_digest")
    return [f"{_CONTENTS.get(name, name)} {_value_text(own[name])}" for name in names]


def _settings(manifest: Manifest) -> dict[str, Any]:
    return manifest["generation"] | manifest["measurement"]


def _value_text(value: Any) -> str:
    text = value if isinstance(value, str) and value.isalnum() else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _state(path: Path, manifest: Manifest) -> list[str]:
    asked, facts = last_asked(path), []
    if asked.file:
        facts.append(f"file {asked.file}")
    if asked.at:
        facts.append(f"last asked for {datetime.fromisoformat(asked.at).astimezone():%Y-%m-%d %H:%M}")
    if manifest.get("unfinished"):
        facts.append("unfinished")
    elif not RunFolder(path).file("problems").exists():
        facts.append("a shared copy")
    return facts


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
