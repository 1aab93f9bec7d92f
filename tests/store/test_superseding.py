"""A corrected file takes its earlier run's place, and a namesake does not."""

import pandas as pd
import pytest

import sare_utils as sare
from sare_utils.runs.sharing import share
from sare_utils.store.run import load_runs
from tests.support.stored import QUICK, command, write_rows


def traces(count=8, flipped=False, first=0, word="Take"):
    return [
        {
            "question": f"Double {n}.",
            "response": f"{word} the {n}.\nDoubled it is {2 * n}." + " So it is, surely." * (n % 2),
            "is_correct": (n % 2 == 0) != flipped,
        }
        for n in range(first, first + count)
    ]


@pytest.fixture
def score(lm, tmp_path):
    def write_and_score(name, rows, **settings):
        return sare.score(write_rows(tmp_path / name, rows), lm, tmp_path / "out", **settings).path

    return write_and_score


def gathered(*folders):
    return {run.path for run in load_runs(folders)}


def test_fit_learns_from_the_corrected_labels_alone(score, tmp_path, capsys):
    old, new = score("a.jsonl", traces(60, flipped=True)), score("a.jsonl", traces(60))
    for folders in ([old.parent], [new, old]):
        assert command("fit", *folders, "--out", tmp_path / "detector.json") == 0
        said, run = capsys.readouterr(), sare.load_run(new)
        assert "fitted on 60 traces" in said.out and f"Leaving out {old}" in said.err
        chances = sare.load_detector(tmp_path / "detector.json").p_wrong(run).to_numpy()
        assert ((chances > 0.5) != run.traces["correct"]).all()
    assert gathered(old) == {old}


def test_going_back_to_the_first_version_makes_it_the_latest(score, tmp_path):
    first, second = score("a.jsonl", traces()), score("a.jsonl", traces(flipped=True))
    assert gathered(tmp_path) == {second}
    assert score("a.jsonl", traces()) == first and gathered(tmp_path) == {first}


@pytest.mark.parametrize(
    ("name", "rows", "settings", "supersedes"),
    [
        ("a.jsonl", traces(flipped=True), {"n": 2}, True),
        ("a.jsonl", traces(12), {}, True),
        ("a.jsonl", traces(word="See"), {}, True),
        ("moved/a.jsonl", traces(flipped=True), {}, True),
        ("a-fixed.jsonl", traces(flipped=True), {}, True),
        ("a.jsonl", traces(first=100), {}, False),
        ("other-model/a.jsonl", traces(word="See"), {}, False),
        ("hard.jsonl", traces(3), {}, False),
        ("a.jsonl", traces(), {"steps": "paragraphs"}, False),
    ],
)
def test_what_counts_as_the_same_file(score, tmp_path, name, rows, settings, supersedes):
    first, second = score("a.jsonl", traces()), score(name, rows, **settings)
    assert first != second and gathered(tmp_path) == ({second} if supersedes else {first, second})


def test_a_run_with_no_record_of_its_time_is_the_older(score, tmp_path):
    first = score("a.jsonl", traces())
    (first / "asked.json").unlink()
    second = score("a.jsonl", traces(flipped=True))
    (first / "manifest.json").touch()
    assert gathered(tmp_path) == {second}


def test_corrected_golds_supersede_a_generated_run_and_its_shared_copy(lm, tmp_path):
    def run(name, golds, first=0, **changes):
        rows = [{"question": f"Halve {first + n}.", "answer": gold} for n, gold in enumerate(golds)]
        return sare.ensure_run(
            lm, str(write_rows(tmp_path / name, rows)), tmp_path / "out", **QUICK | changes
        )

    run("q.jsonl", [7, 7, 7])
    almost, right = run("q.jsonl", [0, 1, 9]), run("q.jsonl", [0, 1, 2])
    others = run("q.jsonl", [0, 1, 2], temperature=1), run("v2/q.jsonl", [0, 1, 2], first=50)
    assert gathered(tmp_path / "out") == {right.path, *(each.path for each in others)}
    share([right, almost], tmp_path / "shared", sare.Analysis())
    assert [path.name for path in gathered(tmp_path / "shared")] == [right.path.name]


def test_asking_for_fewer_traces_leaves_the_scores_file_whole(tiny_folder, tmp_path):
    asked = [
        write_rows(tmp_path / "a.jsonl", traces()),
        "--model",
        tiny_folder,
        "--out",
        tmp_path,
        "--no-book",
    ]
    for fewer in ([], ["--n", 5]):
        assert command("score", *asked, *fewer) == 0
        (file,) = tmp_path.glob("tables/scores/*.csv")
        assert len(pd.read_csv(file)) == 8
