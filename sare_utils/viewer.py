"""A trace as HTML, with a bar for each step's energy. A model's text stays text."""

from html import escape

import pandas as pd


def trace_html(trace: pd.Series, steps: pd.DataFrame) -> str:
    """One row of a run's traces. `steps` are the whole run's, which set the bars' scale."""
    own, top = steps[steps["id"] == trace["id"]], steps["energy"].max()
    question = trace.get("question")
    asked = (
        escape(question)
        if isinstance(question, str)
        else "<em>The question is not stored with this run.</em>"
    )
    rows = [_row(asked, "", "font-weight:600")]
    for step in own.to_dict("records"):
        note = "energy undefined" if pd.isna(step["energy"]) else f"energy {step['energy']:.2f}"
        note += f", state {step['state']}" if "state" in step else ""
        width = 0 if pd.isna(step["energy"]) or not top else 100 * step["energy"] / top
        bar = f'<div style="height:6px;width:{width:.0f}%;background:#029e73"></div>'
        rows.append(_row(escape(step["text"].strip()), f"{note}{bar}"))
    if own.empty:
        rows.append(_row(escape(trace["response"]), "no steps"))
    verdict = "Right" if trace["correct"] else "Wrong" if trace["parsed"] else "No final answer"
    gold = f" The gold answer is {escape(trace['gold'])}." if isinstance(trace.get("gold"), str) else ""
    rows.append(_row(f"{verdict}.{gold}", "", "font-style:italic"))
    edge = "#0173b2" if trace["correct"] else "#de8f05"
    return (
        f'<div class="sare-trace tex2jax_ignore mathjax_ignore" '
        f'style="border-left:4px solid {edge};padding-left:.8em;margin:.6em 0">{"".join(rows)}</div>'
    )


def _row(text: str, note: str, style: str = "") -> str:
    side = f'<div style="flex:0 0 11em;font-size:.85em">{note}</div>' if note else ""
    return (
        '<div style="display:flex;gap:1em;padding:.25em 0">'
        f'<div style="flex:1;white-space:pre-wrap;overflow-wrap:anywhere;{style}">{text}</div>{side}</div>'
    )
