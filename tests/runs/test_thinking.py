"""`--think`, and the rule that a run holds one prompt's traces."""

import pytest

import sare_utils as sare
from sare_utils.settings import PAPER_LIMIT, THINKING_LIMIT
from sare_utils.store.folder import RunFolder, write_json
from sare_utils.store.run import find_runs
from tests.support import tiny
from tests.support.stored import command, contents, flags, forbid, write_rows

NO_THOUGHTS = "<think>\n\n</think>\n"
THINKS_UNLESS_TOLD = tiny.TEMPLATE + f"{{% if enable_thinking is false %}}{NO_THOUGHTS}{{% endif %}}"
THINKS_IF_TOLD = tiny.TEMPLATE + "{% if thinking %}<think>\n{% endif %}"
ALWAYS_THINKS = tiny.TEMPLATE + "<think>\n"
SHORT = {"n": 2, "max_new_tokens": 16, "retries": 0, "dtype": "float32"}


def with_template(template, **changes):
    return sare.load_model(tiny.model("llama", **changes), tiny.tokenizer(template))


def thinks(run):
    made = run.manifest["generation"]["prompt"], run.measured_by[2]
    assert made in (("thinking", "paragraphs"), ("auto", "auto"))
    assert run.traces["prompt"].str.contains("Step 1:").all() == (made[0] == "auto")
    return made[0] == "thinking"


@pytest.mark.parametrize(
    ("template", "off", "on"),
    [(THINKS_UNLESS_TOLD, "</think>", "assistant:"), (THINKS_IF_TOLD, "assistant:", "<think>")],
)
def test_a_switch_is_off_unless_think_is_given(tmp_path, monkeypatch, template, off, on):
    folder = tiny.save("llama", tmp_path / "m")
    tiny.tokenizer(template).save_pretrained(folder)
    for think in ([], ["--think"]):
        assert command("run", "--model", folder, "--out", tmp_path, "--no-book", *flags(SHORT), *think) == 0
    forbid(monkeypatch, "sare_utils.model.loading.load_model")
    plain, thinking = (sare.ensure_run(folder, out=tmp_path, think=think, **SHORT) for think in (False, True))
    assert not thinks(plain) and plain.traces["prompt"].str.rstrip().str.endswith(off).all()
    assert thinks(thinking) and thinking.traces["prompt"].str.rstrip().str.endswith(on).all()


def test_a_template_that_always_thinks_gets_the_same_run_with_or_without_the_flag(tmp_path):
    lm = with_template(ALWAYS_THINKS)
    run = sare.ensure_run(lm, out=tmp_path, **SHORT)
    assert thinks(run) and sare.ensure_run(lm, out=tmp_path, think=True, **SHORT).path == run.path


@pytest.mark.parametrize(("think", "limit"), [(False, PAPER_LIMIT), (True, THINKING_LIMIT)])
def test_the_limit_suits_the_thinking(tmp_path, think, limit):
    lm = with_template(THINKS_UNLESS_TOLD)
    lm.stop_ids = frozenset(range(100, 150))
    run = sare.ensure_run(lm, out=tmp_path, think=think, n=1, retries=0)
    assert run.manifest["generation"]["max_new_tokens"] == limit


def test_the_users_own_settings_win(tmp_path):
    own = {"prompt": "Say {question}", "steps": "lines", "chat_template_args": {"enable_thinking": True}}
    for think in (False, True):
        run = sare.ensure_run(with_template(THINKS_UNLESS_TOLD), out=tmp_path, think=think, **SHORT | own)
        assert run.measured_by[2] == "lines" and not run.traces["prompt"].str.contains("</think>").any()
    assert len(find_runs([tmp_path])) == 1


def as_format_1(run, **generation):
    """The released version knew nothing of switches, and stored no digest of the template."""
    manifest = {
        name: value for name, value in run.manifest.items() if name not in ("thinking", "chat_digest")
    }
    write_json(run.path / "manifest.json", manifest | {"generation": manifest["generation"] | generation})
    return run.path.rename(run.path.with_name(f"{run.dataset}-00000000"))


@pytest.mark.parametrize("n", [2, 3])
def test_an_older_run_that_thought_by_default_is_not_taken_for_one_that_does_not(tmp_path, n):
    lm = with_template(THINKS_UNLESS_TOLD)
    thought = sare.ensure_run(lm, out=tmp_path, chat_template_args={"enable_thinking": True}, **SHORT)
    RunFolder(thought.path).put("traces", thought.extra("traces").assign(response="<think>Hm.</think> 5"))
    old = as_format_1(thought, chat_template_args=None)
    new = sare.ensure_run(lm, out=tmp_path, **SHORT | {"n": n})
    assert new.traces["prompt"].str.contains("</think>").all()
    assert sare.load_run(old).traces["prompt"].equals(thought.traces["prompt"])


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("more", [{"n": 3}, {"samples": 2}, {"n": 3, "steps": "paragraphs"}])
def test_a_changed_template_never_extends_a_run(lm, tmp_path, is_old, more):
    run = sare.ensure_run(lm, out=tmp_path, **SHORT)
    path = as_format_1(run) if is_old else run.path
    changed, before = with_template("Be brief. " + tiny.TEMPLATE), contents(path)
    with pytest.raises(sare.SareError, match="another prompt"):
        sare.ensure_run(changed, out=tmp_path, **SHORT | more)
    assert contents(path).items() >= before.items()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_changed_template_never_extends_a_scored_run(lm, tmp_path, is_old):
    rows = [{"question": f"{n}?", "response": "It is so, as ever."} for n in range(3)]
    run = sare.score(write_rows(tmp_path / "a.jsonl", rows), lm, tmp_path, n=1)
    if is_old:
        as_format_1(run)
    with pytest.raises(sare.SareError, match="another prompt"):
        sare.score(tmp_path / "a.jsonl", with_template("Be brief. " + tiny.TEMPLATE), tmp_path)


def test_a_scored_trace_is_read_with_the_switch_that_its_text_shows(tmp_path):
    texts = ["<think>\nAdd the two.\n</think>\nIt is five.", "It is five, of course."]
    file = write_rows(tmp_path / "a.jsonl", [{"question": "2 + 3?", "response": text} for text in texts])
    run = sare.score(file, with_template(THINKS_UNLESS_TOLD), tmp_path)
    assert run.traces["prompt"].str.contains("</think>").tolist() == [False, True]
