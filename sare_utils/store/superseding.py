"""Which stored runs a corrected file has replaced. They stay on disk, and can be opened by name."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from sare_utils.errors import SareError
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.manifest import is_scored, read_manifest

_ASKED = "asked.json"
# What a correction to a file changes in its run's manifest. The dtype may be another machine's default.
_MAY_DIFFER = ("dataset", "problems_digest", "traces_digest", "templates_digest", "dtype")


class Asked(NamedTuple):
    """When a run was last asked for, and from which file. Each is "" if it is not known."""

    at: str = ""  # in ISO 8601 and UTC, so that it sorts as text
    file: str = ""


def note_asked(path: Path, file: str = "", at: str | None = None) -> None:
    """It has a file of its own, so that it needs no lock. A read-only run is left as it is."""
    if at is None:
        at = datetime.now(UTC).isoformat(timespec="microseconds")
    with suppress(SareError):
        write_json(path / _ASKED, Asked(at, file)._asdict())


def last_asked(path: Path) -> Asked:
    try:
        return Asked(**json.loads((path / _ASKED).read_text(encoding="utf-8")))
    except OSError, ValueError, TypeError:
        return Asked()


def superseded(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each of these runs that was made from an earlier version of another's file, with the latest such."""
    versions = sorted(map(_Version, paths), key=lambda version: version.age)
    return {old.path: new.path for old, new in combinations(versions, 2) if _is_corrected_by(old, new)}


class _Version:
    def __init__(self, path: Path) -> None:
        self.path, self.folder, self.asked = path, RunFolder(path), last_asked(path)
        manifest = read_manifest(path)
        made = manifest["generation"] | manifest["measurement"]
        self.is_scored, self.name = is_scored(manifest), made["dataset"]
        self.digest = made.get("traces_digest") or made.get("problems_digest")
        self.settings = {name: value for name, value in made.items() if name not in _MAY_DIFFER}
        self.age = self.asked.at, (path / "manifest.json").stat().st_mtime_ns

    @cached_property
    def problems(self) -> set[str]:
        return {row["problem_id"] for row in self.folder.rows("traces", ["problem_id"])}

    @cached_property
    def questions(self) -> set[str]:
        """A problem's id changes with its gold, and its question does not."""
        return {row["question"] for row in self.folder.rows("problems", ["question"]) if row["question"]}

    @cached_property
    def prompts(self) -> set[str]:
        return {row["prompt"] for row in self.folder.rows("problems", ["prompt"])}

    @cached_property
    def traces(self) -> set[tuple[str, str]]:
        rows = self.folder.rows("traces", ["problem_id", "response"])
        return {(row["problem_id"], row["response"]) for row in rows}

    @property
    def responses(self) -> set[str]:
        return {response for _, response in self.traces}


def _is_corrected_by(old: _Version, new: _Version) -> bool:
    """A name is not enough: files of one name often hold other questions, or other models' traces."""
    if old.settings != new.settings or old.digest == new.digest:
        return False
    if old.name != new.name:  # corrected, and saved under another name
        if old.is_scored:
            return old.traces == new.traces
        return bool(old.prompts) and old.prompts == new.prompts
    same_questions = _mostly_same(old.problems, new.problems) or _mostly_same(old.questions, new.questions)
    if not old.is_scored:
        return same_questions
    if old.asked.file and old.asked.file == new.asked.file:
        return same_questions or _mostly_same(old.responses, new.responses)
    return _mostly_same(old.traces, new.traces)


def _mostly_same(one: set, other: set) -> bool:
    """By the smaller, since `n` may have cut either short."""
    return 2 * len(one & other) > min(len(one), len(other))
