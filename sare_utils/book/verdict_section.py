"""A claim's verdicts as a chapter shows them: a table, a figure of the tests, and sentences."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from sare_utils.analysis.claims import Claim
from sare_utils.analysis.energies import TREATMENTS
from sare_utils.analysis.verdicts import Judgement
from sare_utils.book import plots
from sare_utils.columns import Row


def margins_figure(claim: Claim, tested: Sequence[Judgement]) -> tuple[Axes, str] | None:
    """The margin under each treatment and on each dataset, with a caption. None if there is just one."""
    margins = {}
    colours: dict[str, str] = {}
    has_several_runs = any(len(each.readings[0].by_run) > 1 for each in tested)
    for each in tested:
        reading = each.readings[0]
        own = {TREATMENTS[treatment]: test.margin for treatment, test in reading.treated.items()}
        colours |= dict.fromkeys(own, plots.GREEN)
        if len(reading.by_run) > 1:
            own |= {f"{run.dataset_title} alone": test.margin for run, test in reading.by_run.items()}
        margins[_title(each)] = own
    if len(colours) < 2:
        return None
    rows = list(dict.fromkeys([*colours, *(row for own in margins.values() for row in own)]))
    figure = plots.new_figure(1 + 0.2 * len(tested) + len(rows) * (0.1 + 0.075 * len(tested)))
    ax = figure.subplots()
    plots.intervals(
        margins, ax=ax, rows=rows, colours=colours, null=0, label=f"margin in {_lower(claim.unit)}"
    )
    if len(tested) > 1:
        figure.legend(loc="outside upper center", frameon=False)
    caption = "The claim holds where a whole interval lies right of the dashed line, and fails left of it."
    if has_several_runs:
        caption += " Green is the mean over a model's datasets. Single ones have energy as defined."
    if len(tested) == 1:
        caption = f"{_title(tested[0])}. {caption}"
    return ax, caption


def verdict_table(claim: Claim, tested: Sequence[Judgement]) -> tuple[dict[str, Row], str]:
    """The numbers that the front page shows, by model, with a caption."""
    rows = {}
    for each in tested:
        reading = each.readings[0]
        value, control, margin = reading.test
        rows[each.model] = {
            claim.unit: value,
            "Control": control,
            **({"Bar": control + claim.allowance} if claim.allowance else {}),
            "Margin": margin,
            "Datasets where it holds": f"{len(reading.runs_for)} of {len(reading.by_run)}",
            "Verdict": each.verdict,
        }
    caption = f"We measure {claim.statistic}. The control is {claim.control}. "
    if claim.allowance:
        side = "above" if claim.allowance > 0 else "below"
        caption += f"The bar to clear lies {abs(claim.allowance)} {side} it. "
    caption += f"The margin is the measure minus the {'bar' if claim.allowance else 'control'}."
    if levels := sorted({each.readings[0].level for each in tested if len(each.readings) > 1}):
        percents = " or ".join(f"{100 * level:.4g}%" for level in levels)
        caption += f" Its interval is {percents}, since the kindest of several readings decides."
    return rows, caption


def verdict_sentences(judgements: Sequence[Judgement]) -> str:
    """A Markdown list, with each model's verdict and its reason."""
    lines = []
    for each in judgements:
        note = each.row()["note"]
        if each.readings and each.readings[0].name:
            note = f"The kindest reading is *{each.readings[0].name}*. {note}"
        lines.append(f"- **{each.model}: {each.verdict.lower()}.** {note}")
    return "\n".join(lines)


def _title(judgement: Judgement) -> str:
    return ", ".join(filter(None, [judgement.model, judgement.readings[0].name]))


def _lower(unit: str) -> str:
    return unit if unit.isupper() else unit.lower()
