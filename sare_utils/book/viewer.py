"""One trace as HTML, for Jupyter and for the book's explorer. It needs no script, and text stays text."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from html import escape
from importlib.resources import files

import numpy as np
import pandas as pd
from IPython.display import HTML

from sare_utils.analysis.energies import with_energy
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.states import find_states
from sare_utils.beyond.first_error import suspect_steps
from sare_utils.columns import Row
from sare_utils.errors import CannotCompute, SareError
from sare_utils.runs.showcase import with_questions
from sare_utils.store.comparing import Measured, as_run
from sare_utils.store.run import Run
lazy from sare_utils.beyond.detector import Detector

STYLE = f"<style>{files(__package__).joinpath('viewer.css').read_text(encoding='utf-8')}</style>"
# Fixed scales, so that a shade or a bar means the same in every trace.
_FULL_SHARE = 3  # times an even share of the step's energy
_FULL_ENTROPY = 2  # nats
_LEAST_TERM = 1e-4


def view(
    run: Measured,
    trace_id: object = None,
    k: int | None = None,
    *,
    analysis: Analysis | None = None,
    detector: Detector | None = None,
) -> HTML:
    """The trace `trace_id` of a `run`, by default its first, for Jupyter to show. `.data` is the HTML.

    `analysis` chooses the energy and the reasoning states, and `k` replaces its number of states.
    Steps show the risks that are stored with the run, or those that a `detector` gives them.
    """
    run, analysis = as_run(run), (analysis or Analysis()).using(K=k)
    chosen = run.traces if trace_id is None else run.traces[run.traces["id"].astype(str) == str(trace_id)]
    if chosen.empty:
        raise SareError(f"{run.label} has no trace {trace_id!r}. The ids are in run.traces['id'].")
    steps = with_energy(run.steps, analysis)
    with suppress(CannotCompute):
        states = find_states(steps.dropna(subset="energy"), analysis.K, analysis.clusterer)["state"]
        steps = steps.assign(state=states)
    risks = detector.step_risks(run) if detector else None
    return HTML(STYLE + Viewer(run, steps, analysis, risks).html(chosen["id"].iloc[0]))


class Viewer:
    """Shows the traces of a `run`. Its `steps` have the energy of the `analysis`, and may have a `state`.

    `risks` has the `risk` of each `id` and `step`. By default they are those stored with the run.
    """

    def __init__(
        self, run: Run, steps: pd.DataFrame, analysis: Analysis, risks: pd.DataFrame | None = None
    ) -> None:
        self._run, self._steps, self._analysis = run, steps, analysis
        self._traces = with_questions(run).set_index("id")
        self._given_risks = risks
        self._first_layer = analysis.first_layer if "whole_depth_profile" in steps else 1
        self._full_energy = steps["energy"].quantile(0.99)

    @cached_property
    def _tokens(self) -> dict[object, pd.DataFrame]:
        return _by_id(self._run.extra("tokens"))

    @cached_property
    def _risks(self) -> dict[object, pd.DataFrame]:
        return _by_id(self._run.extra("step_risks") if self._given_risks is None else self._given_risks)

    def html(self, trace_id: object) -> str:
        """Without the `STYLE`, which a page needs only once."""
        trace, tokens = self._traces.loc[trace_id], self._tokens.get(trace_id)
        steps = self._with_risks(self._steps[self._steps["id"] == trace_id], trace)
        if tokens is None:
            pieces = _pieces_of_text(trace["response"], steps)
        else:
            pieces = _pieces_of_tokens(tokens, steps)
        rows = [self._step(step, text, tokens) if step else _aside(text) for step, text in pieces]
        # A form keeps each trace's radio buttons apart. The other classes keep MathJax off the text.
        return (
            f'<form class="sare-trace tex2jax_ignore mathjax_ignore">{_head(trace)}'
            f"{_shading(tokens is not None, self._analysis)}{''.join(rows)}{self._key(steps)}</form>"
        )

    def _with_risks(self, steps: pd.DataFrame, trace: pd.Series) -> pd.DataFrame:
        suspect, risks = trace.get("suspect_step"), pd.Series(dtype=float)
        if trace.name in self._risks:
            own = self._risks[trace.name]
            risks, suspect = own.set_index("step")["risk"], suspect_steps(own, own["risk"].to_numpy()).item()
        elif np.ndim(listed := trace.get("step_risks")) == 1:
            risks = pd.Series(listed, range(1, len(listed) + 1), float)
        is_suspect = steps["step"] == (int(suspect) if pd.notna(suspect) else 0)
        return steps.assign(risk=steps["step"].map(risks), is_suspect=is_suspect)

    def _step(self, step: Row, text: str, tokens: pd.DataFrame | None) -> str:
        facts, detail = [], f"{step['n_tokens']} tokens."
        if pd.isna(step["energy"]):
            facts.append("<div>energy undefined</div>")
        else:
            fullness = step["energy"] / self._full_energy if self._full_energy > 0 else 0
            facts.append(_meter(f"energy {step['energy']:.2f}", fullness, "energy"))
            terms = np.asarray(step["depth_profile"], float)
            layer = self._first_layer + int(terms.argmax())
            detail += (
                f" Its energy is {step['energy']:.4f}. The largest term of its depth profile is "
                f"{terms.max():.3f}, from layer {layer} to {layer + 1}."
            )
        if pd.notna(step["risk"]):
            facts.append(_meter(f"risk {step['risk']:.0%}", step["risk"], "risk"))
        if pd.notna(step.get("state")):
            facts.append(f"<div>reasoning state {step['state']:.0f}</div>")
        if pd.notna(step["energy"]):
            facts.append(_profile(terms, self._first_layer))
        if tokens is not None:
            detail += _leading_tokens(tokens[tokens["step"] == step["step"]])
        mark = '<div class="suspect-label">Suspect step</div>' if step["is_suspect"] else ""
        return (
            f'<div class="step{" suspect" if mark else ""}"><div class="words">{mark}<div class="text">{text}'
            f"</div><details><summary>Details of step {step['step']}</summary>{detail}</details></div>"
            f'<div class="facts">{"".join(facts)}</div></div>'
        )

    def _key(self, steps: pd.DataFrame) -> str:
        said = []
        if steps["energy"].notna().any():
            said.append(
                f"A full energy bar is {self._full_energy:.2f}, which 1% of this run's steps exceed. "
                "The small chart is the step's depth profile: its change from each layer to the next, "
                f"on a log scale from {_LEAST_TERM:g} to 1."
            )
        if steps["risk"].notna().any():
            said.append(
                "Risk is a step detector's chance that the step is wrong, if all before it are right."
            )
        if steps["is_suspect"].any():
            said.append(
                "The suspect step is the one that the step detector finds likeliest to be the first wrong "
                "one, if any is wrong. It does not follow from low energy."
            )
        return f'<div class="key">{" ".join(said)}</div>' if said else ""


def _by_id(table: pd.DataFrame | None) -> dict[object, pd.DataFrame]:
    return {} if table is None else dict(iter(table.groupby("id", sort=False)))


def _pieces_of_text(response: str, steps: pd.DataFrame) -> Iterator[tuple[Row | None, str]]:
    """Each step with its HTML, and None with the text between steps."""
    shown = 0
    for step in steps.to_dict("records"):
        if response[step["start"] : step["end"]] == step["text"]:  # a tokenizer may have moved the offsets
            yield None, escape(response[shown : step["start"]].strip())
            shown = step["end"]
        else:
            shown = len(response)
        yield step, escape(step["text"].strip())
    yield None, escape(response[shown:].strip())


def _pieces_of_tokens(tokens: pd.DataFrame, steps: pd.DataFrame) -> Iterator[tuple[Row | None, str]]:
    """As `_pieces_of_text`, with each step's tokens shaded."""
    by_number = {step["step"]: step for step in steps.to_dict("records")}
    for _, stretch in tokens.groupby(tokens["step"].diff().ne(0).cumsum()):
        step, texts = by_number.get(stretch["step"].iloc[0]), stretch["token"].tolist()
        if step is None:
            yield None, escape("".join(texts).strip())
            continue
        while len(texts) > 1 and not texts[-1].strip():
            texts.pop()
        texts[0], texts[-1] = texts[0].lstrip("\n"), texts[-1].strip("\n")
        measures = zip(texts, _fractions(stretch), stretch["entropy"], strict=False)
        yield step, "".join(_token(*each, n_tokens=len(stretch)) for each in measures)


def _fractions(tokens: pd.DataFrame) -> np.ndarray:
    """Each token's part of its step's energy, or 0 where that is undefined."""
    shares = np.nan_to_num(tokens["energy_share"].to_numpy(float))
    return shares / (shares.sum() or 1)


def _token(text: str, fraction: float, entropy: float, n_tokens: int) -> str:
    by_share, by_entropy = min(fraction * n_tokens / _FULL_SHARE, 1), min(abs(entropy) / _FULL_ENTROPY, 1)
    return (
        f'<span style="--s:{by_share:.2f};--e:{by_entropy:.2f}" '
        f'data-is="{fraction:.1%} of the energy, entropy {entropy:z.2f}">{escape(text)}</span>'
    )


def _leading_tokens(tokens: pd.DataFrame) -> str:
    """What the shades show, in words, for a keyboard or a screen reader."""

    def top_three(values: np.ndarray, form: str) -> str:
        texts = [text.strip() or repr(text)[1:-1] for text in tokens["token"]]
        return ", ".join(f"“{escape(texts[at])}” {values[at]:{form}}" for at in np.argsort(-values)[:3])

    fractions = _fractions(tokens)
    shares = f" Largest shares of energy: {top_three(fractions, '.0%')}." if fractions.any() else ""
    return f"{shares} Highest entropies: {top_three(tokens['entropy'].to_numpy(float), 'z.2f')}."


def _head(trace: pd.Series) -> str:
    question = trace.get("question")
    asked = (
        f'<div class="question"><strong>Question.</strong> {escape(question.strip())}</div>'
        if isinstance(question, str)
        else ""
    )
    if pd.isna(trace["correct"]):
        outcome, word = "ungraded", "Not graded"
    elif trace["correct"]:
        outcome, word = "right", "Right"
    else:
        outcome, word = "wrong", "Wrong" if trace["parsed"] else "No final answer"
    said = []
    if isinstance(trace.get("answer"), str) and trace["answer"]:
        said.append(f"The model answers {trace['answer']}.")
    if isinstance(trace.get("gold"), str):
        said.append(f"The gold answer is {trace['gold']}.")
    if trace["unmeasured"]:
        said.append(f"Not measured: {trace['unmeasured']}.")
    if pd.notna(trace.get("p_wrong")):
        said.append(f"The detector gives it a {trace['p_wrong']:.0%} chance of being wrong.")
    elif isinstance(trace.get("why_unscored"), str) and trace["why_unscored"]:
        said.append(f"The detector gives it no score: {trace['why_unscored'].rstrip('.')}.")
    return f'{asked}<div class="outcome"><span class="{outcome}">{word}</span> {escape(" ".join(said))}</div>'


def _shading(has_tokens: bool, analysis: Analysis) -> str:
    if not has_tokens:
        return '<div class="key">No token is shaded, since none was stored for this trace.</div>'
    energy = "energy" if analysis.is_papers_energy else "the paper's energy"
    return (
        '<div class="shading" role="radiogroup" aria-label="Shade tokens by">Shade tokens by '
        f'<label><input type="radio" name="shade" value="share" checked> share of {energy}</label> '
        '<label><input type="radio" name="shade" value="entropy"> entropy</label></div><div class="key">'
        f'<span class="of-share">0 <span class="scale"></span> {_FULL_SHARE} times an even share of the step.'
        f'</span><span class="of-entropy">0 <span class="scale"></span> {_FULL_ENTROPY} nats. '
        "Higher means that the model was less sure.</span> Touch or point at a token for its numbers.</div>"
    )


def _aside(text: str) -> str:
    return f'<div class="text aside">{text}</div>' if text else ""


def _meter(label: str, fullness: float, kind: str) -> str:
    return f'<div class="meter {kind}" style="--full:{np.clip(fullness, 0, 1):.0%}">{label}</div>'


def _profile(terms: np.ndarray, first_layer: int) -> str:
    heights = np.interp(np.log10(terms.clip(_LEAST_TERM)), [np.log10(_LEAST_TERM), 0], [1, 40])
    bars = "".join(f"M{place}.5 40v-{height:.0f}" for place, height in enumerate(heights))
    last_layer = first_layer + len(terms)
    return (
        f'<div class="profile"><svg viewBox="0 0 {len(terms)} 40" preserveAspectRatio="none" role="img" '
        f'aria-label="The depth profile"><path d="{bars}"/></svg>'
        f"<span>layer {first_layer}</span><span>{last_layer}</span></div>"
    )
