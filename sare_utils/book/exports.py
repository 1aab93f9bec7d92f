"""Folders that hold our files beside the user's. We delete or replace only files that we wrote."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from sare_utils.errors import SareError
from sare_utils.store.folder import replacing, write_json

log = logging.getLogger(__name__)
LEDGER = ".sare-files.json"
# Versions up to 0.3 kept no ledger, and marked their book with this file.
OLD_MARKER = ".sare-book"


class OwnFiles:
    """The files that we wrote under `folder`, which a ledger there lists with their digests.

    A file that is not listed, or has changed since, is the user's. If it is in the way, it is renamed.
    `owner` says whose results the files are. `out` is the output folder that `folder` lies in.
    """

    def __init__(self, folder: Path, out: Path) -> None:
        self.folder = folder
        self.owner, self._digests = _read_ledger(folder / LEDGER)
        self._is_from_old_build = not (folder / LEDGER).exists() and (out / "book" / OLD_MARKER).exists()

    def write(self, name: str, content: bytes) -> None:
        self._make_way(name)
        with replacing(self.folder / name) as draft:
            draft.write_bytes(content)
        self._digests[name] = _digest(content)
        self._save()

    def clear(self, owner: str) -> None:
        """Delete our files, ready for a new `owner`'s."""
        self._delete(list(self._digests))
        self.owner = owner
        if self.folder.exists():
            self._save()

    def replace_with(self, source: Path) -> None:
        """Make our files those under the folder `source`, which may not exist."""
        self.owner, _ = _read_ledger(source / LEDGER)
        files = {file.relative_to(source).as_posix(): file for file in source.rglob("*") if file.is_file()}
        files.pop(LEDGER, None)
        try:
            self._delete(set(self._digests) - set(files))
            for name, file in files.items():
                self._make_way(name)
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._digests[name] = _digest(file.read_bytes())
                shutil.move(file, self.folder / name)
        finally:
            if files or self.folder.exists():
                self._save()

    def _is_ours(self, name: str) -> bool:
        file = self.folder / name
        return file.is_file() and self._digests.get(name) == _digest(file.read_bytes())

    def _make_way(self, name: str) -> None:
        file = self.folder / name
        if not file.exists() or self._is_ours(name) or (self._is_from_old_build and file.is_file()):
            return
        names = (file.with_stem(f"{file.stem}.yours-{number}") for number in count(1))
        kept = file.rename(next(name for name in names if not name.exists()))
        log.warning("%s was not as we wrote it, and is kept as %s", file, kept.name)

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            if self._is_ours(name):
                (self.folder / name).unlink()
            del self._digests[name]

    def _save(self) -> None:
        write_json(self.folder / LEDGER, {"owner": self.owner, "files": self._digests})


def _read_ledger(file: Path) -> tuple[str | None, dict[str, str]]:
    """A damaged ledger claims nothing, and none claims a file outside its folder."""
    try:
        ledger = json.loads(file.read_text(encoding="utf-8"))
        inside = [name for name in ledger["files"] if not Path(name).anchor and ".." not in Path(name).parts]
        return ledger["owner"], {name: ledger["files"][name] for name in inside}
    except OSError, ValueError, KeyError, TypeError:
        return None, {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def require_room_for_book(book: Path) -> None:
    """A first build goes into an empty folder, or one that is set up for hosting, with `.git` or `CNAME`."""
    if not book.exists() or (book / LEDGER).exists() or (book / OLD_MARKER).exists():
        return
    if not book.is_dir() or any(file.name[0] != "." and file.name != "CNAME" for file in book.iterdir()):
        raise SareError(f"{book} holds files that are not a built book. Choose another --out.")
