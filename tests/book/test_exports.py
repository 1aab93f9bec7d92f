"""We delete or replace only files that we wrote."""

import json

import pytest

import sare_utils as sare
from sare_utils.book.exports import LEDGER, OLD_MARKER, OwnFiles, require_room_for_book


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != LEDGER)
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def publish(out, files):
    OwnFiles(out / "book", out).replace_with(write(out / "new", files))
    return read(out / "book")


def test_our_stale_files_go_and_the_users_stay(tmp_path):
    publish(tmp_path, {"index.html": "1", "gone/stale.html": "1"})
    users = {".git/HEAD": "ref", "CNAME": "example.invalid", "gone/mine.txt": "mine"}
    write(tmp_path / "book", users)
    assert publish(tmp_path, {"index.html": "2"}) == {"index.html": "2"} | users


def test_a_file_in_the_way_that_is_not_as_we_wrote_it_is_kept(tmp_path):
    publish(tmp_path, {"a.tex": "ours", "stale.tex": "ours"})
    write(tmp_path / "book", {"a.tex": "edited", "b.tex": "mine", "stale.tex": "edited"})
    assert publish(tmp_path, {"a.tex": "new", "b.tex": "new"}) == {
        "a.tex": "new",
        "b.tex": "new",
        "a.yours-1.tex": "edited",
        "b.yours-1.tex": "mine",
        "stale.tex": "edited",
    }


def test_a_book_from_before_the_ledger_is_replaced_file_by_file(tmp_path):
    write(tmp_path / "book", {OLD_MARKER: "", "index.html": "old", "CNAME": "mine"})
    assert publish(tmp_path, {"index.html": "new"}) == {OLD_MARKER: "", "index.html": "new", "CNAME": "mine"}


@pytest.mark.parametrize("damage", [lambda text: text[:20], lambda text: text.replace("a.txt", "../a.txt")])
def test_a_damaged_ledger_claims_nothing(tmp_path, damage):
    publish(write(tmp_path, {"a.txt": "same"}), {"a.txt": "same"})
    ledger = tmp_path / "book" / LEDGER
    ledger.write_text(damage(ledger.read_text()))
    assert publish(tmp_path, {"b.txt": ""}) == {"a.txt": "same", "b.txt": ""}
    assert (tmp_path / "a.txt").exists() and list(json.loads(ledger.read_text())["files"]) == ["b.txt"]


def test_a_first_book_may_go_into_a_folder_that_is_set_up_for_hosting(tmp_path):
    require_room_for_book(write(tmp_path, {".git/HEAD": "ref", "CNAME": "example.invalid"}))
    with pytest.raises(sare.SareError, match="not a built book"):
        require_room_for_book(write(tmp_path, {"novel.md": "mine"}))
