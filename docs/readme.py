"""Copy the opening answer and the verdicts of a built book into the README: `python -m docs.readme OUT`."""

import re
import sys
from pathlib import Path

import nbformat
import pandas as pd
from playwright.sync_api import sync_playwright

from sare_utils.analysis.judging import UNTESTABLE
from sare_utils.book.printing import find_browser
from sare_utils.book.reports import read_all

README = Path(__file__).resolve().parents[1] / "README.md"
# So that the picture shares a screen with the opening answer.
ONE_LINE_A_CLAIM = """
body .sare-verdicts { width: 1040px; padding: 8px; font-family: Arial, sans-serif; }
body .sare-verdicts :is(.claim, .models) { grid-template-columns: 1.45fr repeat(var(--abreast), 1fr); }
body .sare-verdicts .claim { align-items: center; padding: 5px 0; }
body .sare-verdicts .about { font-size: 0; }
body .sare-verdicts .about a { color: inherit; font-weight: 400; text-decoration: none; }
body .sare-verdicts .cell { display: grid; grid-template-columns: 2fr 3fr; align-items: center; }
body .sare-verdicts .said { grid-column: 2; margin: 0; }
body .sare-verdicts .numbers { display: none; }
"""


def opening(out: Path) -> str:
    """The front page's summary, with its links pointing into the source."""
    cells = nbformat.read(out / "book/_sources/index.ipynb", 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", []) if "data" in output]
    text = "\n\n".join(
        output.data["text/markdown"]
        for output in outputs
        if output.metadata.get("text/markdown", {}).get("role") == "summary"
    )
    text = re.sub(r'<a href="[^"]*">(.*?)</a>', r"\1", text).replace("&#x27;", "'")
    return text.replace("(references.md)", "(https://arxiv.org/abs/2607.28674)")


def verdict_table(out: Path) -> str:
    verdicts = pd.read_csv(out / "tables/00_front/verdicts.csv")
    words = verdicts.pivot(index="claim", columns="model", values="verdict")
    words = words.loc[verdicts["claim"].unique(), verdicts["model"].unique()]
    words = words.loc[:, (words != UNTESTABLE).any()]
    rows = [["The paper's claim", *words.columns], ["---"] * (1 + words.shape[1]), *words.itertuples()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def headlines(out: Path) -> str:
    reports = sorted(read_all(out), key=lambda report: report.chapter)
    return "\n".join(f"- {headline}" for report in reports for headline in report.headlines)


def updated(readme: str, out: Path) -> str:
    """Each part stands between the comments `<!-- name -->` and `<!-- /name -->`."""
    for name, part in {"opening": opening, "verdicts": verdict_table, "beyond": headlines}.items():
        before, _, rest = readme.partition(f"<!-- {name} -->")
        after = rest[rest.index(f"<!-- /{name} -->") :]
        readme = f"{before}<!-- {name} -->\n\n{part(out)}\n\n{after}"
    return readme


def take_pictures(out: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser())
        for theme in ("light", "dark"):
            page = browser.new_page(color_scheme=theme, device_scale_factor=2)
            page.goto((out / "book/index.html").as_uri())
            chart = page.locator(".sare-verdicts")
            chart.evaluate("chart => document.body.replaceChildren(chart.parentElement)")
            page.add_style_tag(content=ONE_LINE_A_CLAIM)
            chart.screenshot(path=README.parent / f"docs/verdicts-{theme}.png")


if __name__ == "__main__":
    built = Path(sys.argv[1]).resolve()
    README.write_text(updated(README.read_text(encoding="utf-8"), built), encoding="utf-8")
    take_pictures(built)
