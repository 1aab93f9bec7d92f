"""A job's share of a run: a run folder of its own inside that run's, until it is taken up."""

import shutil

from sare_utils.errors import InUse
from sare_utils.store.folder import TABLES, RunFolder, replacing, write_json
from sare_utils.store.manifest import Manifest, read_manifest


def open_shard(folder: RunFolder, name: str, manifest: Manifest) -> RunFolder:
    if not (folder.path / "manifest.json").exists():  # by which a later command finds the shard
        write_json(folder.path / "manifest.json", manifest | {"unfinished": True})
    return RunFolder(folder.path / "shards" / name)


def take_up_shards(folder: RunFolder) -> int:
    """Merge in the shards whose jobs have ended, and count the others. The caller holds the run's lock."""
    running = 0
    for file in sorted(folder.path.glob("shards/*/manifest.json")):
        try:
            with (shard := RunFolder(file.parent)).writing():
                _take_up(folder, shard)
        except InUse:
            running += 1
    if not running:
        shutil.rmtree(folder.path / "shards", ignore_errors=True)
    return running


def _take_up(folder: RunFolder, shard: RunFolder) -> None:
    """Safe to kill and to repeat, since a merge takes each trace once."""
    ours, theirs = read_manifest(folder.path), read_manifest(shard.path)
    machines = ours.get("computed_on", [])
    manifest = theirs | {
        "templates": ours.get("templates", {}) | theirs["templates"],
        "computed_on": machines + [machine for machine in theirs["computed_on"] if machine not in machines],
        "seconds": round(ours.get("seconds", 0) + theirs.get("seconds", 0), 2),
    }
    write_json(folder.path / "manifest.json", manifest | {"unfinished": True})
    if tables := [table for table in TABLES if shard.file(table).exists()]:
        with folder.new_part() as part:
            for table in tables:
                with replacing(part.file(table)) as copy:
                    shutil.copyfile(shard.file(table), copy)
        folder.merge()
    for file in [*map(shard.file, reversed(tables)), shard.path / "manifest.json"]:
        file.unlink()
    write_json(folder.path / "manifest.json", manifest | {"unfinished": folder.is_unfinished})
