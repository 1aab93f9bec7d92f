"""A trace as HTML: each step shaded by its energy, beside its depth profile. A model's text stays text."""

from contextlib import suppress
from html import escape

import numpy as np
import pandas as pd
from IPython.display import HTML

from sare_utils.analysis.energies import with_energy
from sare_utils.analysis.options import Analysis
from sare_utils.analysis.states import find_states
from sare_utils.columns import Row
from sare_utils.errors import CannotCompute, SareError
from sare_utils.store.comparing import Measured, as_run

# Styles are inline, since Jupyter has no style sheet of ours. The classes keep MathJax off the text.
_TEXT = "flex:1 1 18em;min-width:0;white-space:pre-wrap;overflow-wrap:anywhere;padding:.2em .4em"


def view(
    run: Measured, trace_id: object = None, k: int | None = None, *, analysis: Analysis | None = None
) -> HTML:
    """The trace `trace_id` of a `run`, by default its first, for Jupyter to show. `.data` is the HTML.

    `analysis` chooses the energy and the reasoning states, and `k` replaces its number of states.
    """
    run, analysis = as_run(run), (analysis or Analysis()).using(K=k)
    chosen = run.traces if trace_id is None else run.traces[run.traces["id"].astype(str) == str(trace_id)]
    if chosen.empty:
        raise SareError(f"{run.label} has no trace {trace_id!r}. The ids are in run.traces['id'].")
    steps = with_energy(run.steps, analysis)
    with suppress(CannotCompute):
        states = find_states(steps.dropna(subset="energy"), analysis.K, analysis.clusterer)["state"]
        steps = steps.assign(state=states)
    return HTML(trace_html(chosen.iloc[0], steps, analysis.first_layer))


def trace_html(trace: pd.Series, steps: pd.DataFrame, first_layer: int = 1) -> str:
    """One row of a run's traces. `steps` are the whole run's, among which a step's shade is its rank."""
    own = steps.assign(rank=steps["energy"].rank(pct=True))[steps["id"] == trace["id"]]
    question, response = trace.get("question"), trace["response"]
    rows = [_plain(question, "font-weight:600")] if isinstance(question, str) else []
    shown, suspect = 0, trace.get("suspect_step")
    for step in own.to_dict("records"):
        if response[step["start"] : step["end"]] == step["text"]:  # a tokenizer may have moved the offsets
            rows.append(_plain(response[shown : step["start"]], "opacity:.6"))
            shown = step["end"]
        else:
            shown = len(response)
        rows.append(_step(step, first_layer, pd.notna(suspect) and step["step"] == int(suspect)))
    rows += [_plain(response[shown:], "opacity:.6"), _plain(_verdict(trace), "font-style:italic")]
    edge = "#949494" if pd.isna(trace["correct"]) else "#0173b2" if trace["correct"] else "#de8f05"
    return (
        '<div class="sare-trace tex2jax_ignore mathjax_ignore" '
        f'style="border-left:4px solid {edge};padding-left:.5em;margin:.8em 0">{"".join(rows)}</div>'
    )


def _verdict(trace: pd.Series) -> str:
    if pd.isna(trace["correct"]):
        said = ["Not graded."]
    elif trace["correct"]:
        said = ["Right."]
    else:
        said = ["Wrong." if trace["parsed"] else "No final answer."]
    if isinstance(trace.get("gold"), str):
        said.append(f"The gold answer is {trace['gold']}.")
    if trace["unmeasured"]:
        said.append(f"Not measured: {trace['unmeasured']}.")
    if pd.notna(trace.get("p_wrong")):
        said.append(f"The detector gives it a {trace['p_wrong']:.0%} chance of being wrong.")
    return " ".join(said)


def _plain(text: str, style: str) -> str:
    return f'<div style="{_TEXT};{style}">{escape(text.strip())}</div>' if text.strip() else ""


def _step(step: Row, first_layer: int, is_suspect: bool) -> str:
    note, hover, shade, strip = "energy undefined", f"{step['n_tokens']} tokens", 0.0, ""
    if pd.notna(step["energy"]):
        note, shade = f"energy {step['energy']:.2f}", 0.03 + 0.42 * step["rank"]
        hover = (
            f"energy {step['energy']:.4f}, as high as {step['rank']:.0%} of this run's steps; {hover}; "
            f"mean log-probability {step['mean_logprob']:.2f}"
        )
        strip = "".join(_term(layer, term) for layer, term in enumerate(step["depth_profile"], first_layer))
    if pd.notna(step.get("state")):
        note += f", state {step['state']:.0f}"
    frame = ""
    if is_suspect:
        note += "<br><b>suspect step</b>"
        frame = ";outline:2px solid #d55e00;outline-offset:-2px"
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:0 .7em;margin:3px 0">'
        f'<div title="{escape(hover)}" style="{_TEXT};background:rgba(2,158,115,{shade:.2f}){frame}">'
        f'{escape(step["text"].strip())}</div><div style="flex:0 0 12em;font-size:.8em">{note}'
        f'<div style="display:flex;height:12px">{strip}</div></div></div>'
    )


def _term(layer: int, term: float) -> str:
    darkness = np.interp(np.log10(max(term, 1e-9)), [-3.5, 0], [0.03, 1])
    return (
        f'<span title="layers {layer} to {layer + 1}: {term:.4f}" '
        f'style="flex:1;background:rgba(110,70,160,{darkness:.2f})"></span>'
    )
