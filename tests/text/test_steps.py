import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from sare_utils import SareError, split_steps
from sare_utils.text.steps import align, token_ends
from tests.support import oracle, tiny

PIECES = [
    "Step 1:",
    "Step 2:",
    "step 3.",
    "\n",
    "\n\n",
    " ",
    "word",
    "$$",
    "♩",
    "é",
    "🙂",
    "<think>",
    "</think>",
    ".",
]
texts = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Hi.\nStep 1: a\nStep 2: b\nThe final answer is: 3",
            ["Step 1: a", "Step 2: b\nThe final answer is: 3"],
        ),
        ("## Step 1: a\n**Step 2:** b\nstep 3. c", ["## Step 1: a", "**Step 2:** b", "step 3. c"]),
        ("Step 1: a\nStep 2: as in Step 1: b", ["Step 1: a", "Step 2: as in Step 1: b"]),
        ("Step 1: a. Step 2: b. Step 1: again", ["Step 1: a.", "Step 2: b. Step 1: again"]),
        ("one\n\nStep 3: a\nStep 4: b", ["one", "Step 3: a\nStep 4: b"]),
        ("one\r\ntwo\r\n\r\nthree", ["one\r\ntwo", "three"]),
        ("one\ntwo\n", ["one", "two"]),
        ("so\n$$\na\n\nb\n$$\nthen", ["so", "$$\na\n\nb\n$$", "then"]),
        ("one\n\n---\n\ntwo", ["one\n\n---", "two"]),
        ("<think>\nhm\n\nah\n</think>\nOk.\nStep 1: a", ["hm", "ah", "Step 1: a"]),
        ("hm\nStep 1: x\n\nah</think>Step 1: a", ["hm\nStep 1: x", "ah", "Step 1: a"]),
        (" \n", []),
        ("Let us solve it step by step.\n\nStep 1: a", ["Step 1: a"]),
        ("Tin melts first.\nStep 1: a", ["Tin melts first.", "Step 1: a"]),
        ("Pens are 2.\n\nSo, in steps:\nStep 1: a", ["Pens are 2.", "So, in steps:", "Step 1: a"]),
        ("It is 17. Step 1: a. Step 2: b.", ["It is 17.", "Step 1: a.", "Step 2: b."]),
        ("### Step 1\na\n\nb\n### Step 2\nc", ["### Step 1\na\n\nb", "### Step 2\nc"]),
        ("Step 1) a\nStep 2) b\n\nc", ["Step 1) a", "Step 2) b\n\nc"]),
        ("Step 1: a\nStep 2 - b\nStep 2: c", ["Step 1: a\nStep 2 - b", "Step 2: c"]),
        ("So:\n1) a\n2) b\n\nc", ["So:", "1) a", "2) b", "c"]),
        ("**1.** a\r\n**2.** b\r\n\r\nc", ["**1.** a", "**2.** b", "c"]),
        ("1. a\n   - x\n   - y\n2. b\n\nc", ["1. a\n   - x\n   - y", "2. b", "c"]),
        ("a\n\n  • b\n  • c", ["a", "• b", "• c"]),
        ("a is 1.\nb is 2.\nc is 3.\n\nSo 6.", ["a is 1.", "b is 2.", "c is 3.", "So 6."]),
        ("a\n\n\\[\nx\n- y\n\\]", ["a", "\\[\nx\n- y\n\\]"]),
        ("a\n~~~\nx\n\n- y\n~~~\nb", ["a", "~~~\nx\n\n- y\n~~~", "b"]),
        (
            "a\n```py\n# Step 1: x\n\n# Step 2: y\n```\nb",
            ["a", "```py\n# Step 1: x\n\n# Step 2: y\n```", "b"],
        ),
        ("a\n````\n```\n\nx\n```\n````\nb", ["a", "````\n```\n\nx\n```\n````", "b"]),
        ("a\n\n```py\nx\n\ncut off", ["a", "```py\nx\n\ncut off"]),
        ("Step 1: a ```\nStep 2: b", ["Step 1: a ```", "Step 2: b"]),
        ("Step 1: a ```\nStep 2: b ```", ["Step 1: a ```", "Step 2: b ```"]),
    ],
)
def test_splitting(text, expected):
    assert [step.text.strip() for step in split_steps(text)] == expected


def test_markdown_headers_start_at_their_marks():
    text = "**Step 1:** Add 2 and 3.\n\n**Step 2:** As in Step 1: it is 5."
    assert [step.start for step in split_steps(text)] == [0, text.index("**Step 2")]
    text = "## Step 1: Halve it\n\\[\nx = 4\n\\]\n\n## Step 2: Done\nThe final answer is: $\\boxed{4}$"
    assert [step.start for step in split_steps(text)] == [0, text.index("## Step 2")]


def test_a_forced_mode_is_obeyed():
    assert len(split_steps("Step 1: a\nb\n\nc", "lines")) == 3
    assert len(split_steps("Step 1: a\nb\n\nc", "paragraphs")) == 2
    assert split_steps("a\nb", "headers") == []
    with pytest.raises(SareError, match="sentences"):
        split_steps("a", "sentences")


def test_headers_equal_the_papers_pattern_on_real_traces(real_data):
    import pandas as pd

    responses = pd.read_json(real_data / "trajectories/mr_gsm8k.jsonl", lines=True)["response"]
    same = [[step.text for step in split_steps(r)] == oracle.PAPER_PATTERN.findall(r) for r in responses]
    assert sum(same) > 0.98 * len(same)  # the rest mention a step inside a line


@given(texts, st.sampled_from(["auto", "headers", "paragraphs", "lines"]))
def test_steps_are_ordered_disjoint_slices(text, mode):
    end = 0
    for step in split_steps(text, mode):
        assert end <= step.start < step.end and text[step.start : step.end] == step.text
        end = step.end


@given(st.lists(st.sampled_from([*PIECES[:6], "7 pens", "- ", "```", "$$"]), max_size=30).map("".join))
def test_no_reasoning_is_left_outside_every_step(text):
    assert sum(step.text.count("7") for step in split_steps(text)) == text.count("7")


def test_token_ends_decode_a_bounded_tail_of_a_loop():
    backend, lengths = tiny.tokenizer().backend_tokenizer, []
    encoding = backend.encode("🙂" * 300, add_special_tokens=False)

    def decode(ids):
        lengths.append(len(ids))
        return backend.decode(ids)

    assert token_ends(encoding.ids, decode) == [end for _, end in encoding.offsets]
    assert len(token_ends(encoding.ids[:1] * 500, decode)) == 500 and max(lengths) < 100


@given(texts)
def test_token_ends_equal_the_tokenizers_offsets(text):
    backend = tiny.tokenizer().backend_tokenizer
    encoding = backend.encode(text, add_special_tokens=False)
    assert token_ends(encoding.ids, backend.decode) == [end for _, end in encoding.offsets]


@given(texts)
def test_token_ends_under_byte_fallback(text):
    """As Gemma's tokenizer writes rare characters, with Llama 2's leading space."""
    vocabulary = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁Stepword123:.$<>/hinks\n")
    backend = Tokenizer(
        models.BPE({t: i for i, t in enumerate(dict.fromkeys(vocabulary))}, [], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(parts)
    encoding = backend.encode(text)
    found = token_ends(encoding.ids, backend.decode)
    for token, end, (_, expected) in list(zip(encoding.tokens, found, encoding.offsets, strict=True))[1:]:
        assert end == expected or (token.startswith("<0x") and end < expected)


def test_a_character_of_several_tokens_stays_whole():
    backend, text = tiny.tokenizer().backend_tokenizer, "Step 1: ♩\nStep 2: b c"
    ids = backend.encode(text, add_special_tokens=False).ids
    spans = align(text, token_ends(ids, backend.decode), "auto").spans
    assert [backend.decode(ids[s.first_token : s.end_token]) for s in spans] == ["Step 1: ♩\n", "Step 2: b c"]


def test_a_fragment_joins_its_neighbour_unless_supplied():
    text = "a\nbcdef\ng\nhijkl"
    ends = range(1, len(text) + 1)
    assert [text[s.start : s.end] for s in align(text, ends, "lines").spans] == ["a\nbcdef\ng\n", "hijkl"]
    assert [s.n_tokens for s in align(text, ends, "lines", text.split()).spans] == [1, 5, 1, 5]
