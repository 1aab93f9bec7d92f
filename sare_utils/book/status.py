"""The book's status page: what one build was computed from."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from sare_utils.store.comparing import by_model, told_apart
from sare_utils.store.run import Run

_LIBRARIES = ("sare-utils", "numpy", "pandas", "scikit-learn", "papermill", "jupyter-book")


def status_page(runs: Sequence[Run], seconds: dict[str, float]) -> str:
    lines = ["# Status", "", "What this copy of the book was computed from.", ""]
    for model, own in by_model(dict.fromkeys(told_apart(runs))).items():
        lines += [f"## {model}", "", *dict.fromkeys(line for run in own for line in _machines(run)), ""]
        rows = [
            (run.dataset_title, len(run.traces), f"{run.manifest.get('seconds', 0) / 60:.1f}") for run in own
        ]
        lines += _table(("Dataset", "Traces", "Minutes"), rows)
    lines += [
        "Minutes are by the clock, so other work on the machine lengthens them. They cover every trace in a "
        "run's folder, which may hold more than are shown. "
        "The [speed page](speed.md) has controlled timings.",
        "",
    ]
    taken = [(f"`{name}`", f"{value:.1f}") for name, value in seconds.items()]
    lines += ["## Notebooks", "", *_table(("Notebook", "Seconds"), taken)]
    lines += ["## Libraries", "", *_table(("Library", "Version"), [(n, version(n)) for n in _LIBRARIES])]
    return "\n".join(lines)


def _machines(run: Run) -> list[str]:
    settings = run.manifest["generation"]
    sentences = [
        f"Revision {settings['revision'][:8]} in {settings['dtype']}, by the {machine['engine'].split()[0]} "
        f"engine on {machine['device']}, with torch {machine['versions']['torch']} and "
        f"transformers {machine['versions']['transformers']}."
        for machine in run.manifest["computed_on"]
    ]
    return ["- " + re.sub(r"[^\w .,()+-]", "", sentence) for sentence in sentences]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    return [*(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)), ""]
