"""The book of the recorded runs, as a reader meets it in a browser. All these tests share one build."""

import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import jupytext
import nbformat
import pytest
from axe_playwright_python.sync_playwright import Axe
from bs4 import BeautifulSoup
from playwright.sync_api import expect
from pypdf import PdfReader

from docs import readme
from sare_utils.analysis import paper_tables
from sare_utils.analysis.claims import claims
from sare_utils.locations import RECORDED
from sare_utils.runs import showcase
from sare_utils.store.run import load_runs
from tests.support.browser import WIDTHS, assert_pages_open_cleanly_and_fit, page_of, prose, visitor
from tests.support.chapters import CHAPTER, SCRIPTS, run_papermill

pytestmark = pytest.mark.slow
SOURCE = "https://example.invalid/owner/book"
NUMBER = r"-?\d+(?:[.,]\d+)*"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    if built := os.environ.get("SARE_TEST_BOOK"):
        return Path(built).resolve()
    folder = tmp_path_factory.mktemp("recorded")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "no-models")}
    flags = ["--out", folder, "--pdf", "--repository", f"{SOURCE}@v1"]
    subprocess.run([sys.executable, "-m", "sare_utils", "book", *flags], env=offline, check=True)
    return folder


@pytest.fixture(scope="module")
def book(out):
    return out / "book"


@pytest.fixture(scope="module")
def pages(book):
    return {file.name: BeautifulSoup(file.read_text(), "html.parser") for file in sorted(book.glob("*.html"))}


@pytest.fixture(scope="module")
def visit():
    with visitor() as opened:
        yield opened


def test_every_page_opens_cleanly_and_fits_a_desktop_and_a_phone(out, visit):
    assert_pages_open_cleanly_and_fit(out, visit)


# axe takes its time over each element, so of those that are styled alike, the first few stand for the rest.
WITHOUT_REPEATS = """() => {
    const seen = new Map();
    for (const each of document.querySelectorAll('article :is(pre span, tbody tr, li, p, .math, .step)')) {
        if (!each.isConnected) continue;
        const parents = each.parentElement.closest('[class]').className;
        const inside = new Set([...each.querySelectorAll('*')].map(child => child.tagName));
        const kind = [each.tagName, each.className, parents, ...inside].join();
        seen.set(kind, (seen.get(kind) ?? 0) + 1);
        if (seen.get(kind) > 2) each.remove();
    }
}"""


def low_contrast(page):
    found = Axe().run(page, options={"runOnly": ["color-contrast"], "resultTypes": ["violations"]}).response
    return [each["html"] for rule in found["violations"] for each in rule["nodes"]]


def test_pages_follow_the_devices_theme_with_text_of_enough_contrast(book, visit):
    for file in sorted(book.glob("*.html")):
        page = visit(file)
        page.add_style_tag(content="* { transition: none !important }")
        page.evaluate(WITHOUT_REPEATS)
        # A phone changes no colour of the text, so the front page stands for the rest there.
        for theme, width in product(["dark", "light"], WIDTHS if file.stem == "index" else [max(WIDTHS)]):
            page.emulate_media(color_scheme=theme)
            page.set_viewport_size({"width": width, "height": 900})
            expect(page.locator("html")).to_have_attribute("data-theme", theme)
            assert low_contrast(page) == [], (file.name, theme, width)
    page = visit(book / "index.html", theme="dark")
    page.add_style_tag(content="figcaption { background: #ced6dd }")
    assert len(low_contrast(page)) == 1


def test_every_link_resolves_inside_the_book_and_every_result_can_be_downloaded(book, pages):
    ids = {name: {each["id"] for each in page.select("[id]")} for name, page in pages.items()}
    for name, page in pages.items():
        for link in page.select("article a[href], .sare-links a"):
            address = urlsplit(link["href"])
            if not address.scheme:
                target = (book / (address.path or name)).resolve()
                assert target.is_relative_to(book) and target.stat().st_size, (name, link)
                assert not address.fragment or address.fragment in ids[target.name], (name, link)
        for kind, formats in {".sare-figure": ["PNG", "PDF"], ".sare-table": ["CSV", "LaTeX"]}.items():
            for result in page.select(kind):
                assert [link.text for link in result.parent.select("a[download]")] == formats, name
    assert sum(len(page.select("article a[download]")) for page in pages.values()) > 100


def test_no_page_is_heavy_before_its_images(book, visit):
    """All that the browser asks for, uncompressed: the page, and its scripts, styles and fonts."""
    page, asked = visit(book / "search.html"), set()

    def note(request):
        if request.resource_type != "image" and request.url.startswith("file:"):
            asked.add(Path(url2pathname(urlsplit(request.url).path)))

    page.on("request", note)
    for file in sorted(book.glob("*.html")):
        asked.clear()
        visit(file).evaluate("document.fonts.ready")
        assert len(asked) > 5 and sum(each.stat().st_size for each in asked) < 1_500_000, file.name
    page.remove_listener("request", note)


def test_a_chapter_opens_with_its_answer(pages):
    for script in SCRIPTS:
        page = pages[page_of(script)]
        first = page.select_one("article h1").find_next_sibling()
        assert len(first.select_one(".sare-summary").get_text().split()) > 20, script.name
        assert "sare.Choices(" in page.select_one("#about-this-page").get_text()
    assert all(len(link.get_text().strip()) < 30 for link in page.select(".bd-docs-nav a"))


def test_each_number_on_the_front_page_is_in_the_section_that_its_link_opens(pages):
    front = pages["index.html"]
    assert "other models" in front.select_one(".sare-summary").get_text()
    assert not re.search(
        "worked out here|was changed", " ".join(each.text for each in front.select(".cell_output"))
    )
    shown = [
        (row.a, row.select(".numbers, .track, .cell:not(.untested) .said")) for row in front.select(".claim")
    ]
    assert len(shown) == len(claims())
    shown += [(line.select("a")[-1], [line]) for line in front.select("#beyond-the-paper li")]
    numbers = 0
    for link, parts in shown:
        address = urlsplit(link["href"])
        section = pages[address.path].find(id=address.fragment).find_parent("section")
        evidence = " ".join(each.get_text(" ") for each in section.select(".cell_output"))
        for part in parts:
            own = re.findall(NUMBER, part.get("title") or part.get_text(" "))
            assert set(own) <= set(re.findall(NUMBER, evidence)), (link, own)
            assert "said" not in part.get("class", []) or part.text.lower() in evidence.lower()
            numbers += len(own)
    assert numbers > 5 * len(claims())


def test_the_map_has_every_figure_table_and_equation_of_the_paper(pages):
    links = {link.text: link["href"] for link in pages["index.html"].select("article table a")}
    counts = {"Equation": 4, "Figure": 3, "Table": 10}
    assert set(links) == {f"{kind} {at + 1}" for kind, count in counts.items() for at in range(count)}
    recorded = {run.dataset for run in load_runs([RECORDED])}
    lacking = {f"Figure {at}" for dataset, at in paper_tables.FIGURE_OF.items() if dataset not in recorded}
    assert {item for item, address in links.items() if "#" not in address} == lacking


def test_the_readme_gives_the_books_answer_and_verdicts(out):
    """`make readme` mends a failure. A number's last digit may differ from one machine to the next."""
    written = readme.README.read_text(encoding="utf-8")
    fresh = readme.updated(written, out)
    assert re.sub(NUMBER, "0", written) == re.sub(NUMBER, "0", fresh)
    assert all(f"| {claim.title} |" in written for claim in claims().values())
    for old, new in zip(re.findall(NUMBER, written), re.findall(NUMBER, fresh), strict=True):
        assert old == new or abs(int(re.sub("[.,]", "", old)) - int(re.sub("[.,]", "", new))) <= 1


def test_every_page_links_to_the_pdf_and_the_source(pages):
    for page in pages.values():
        links = {link.text: link["href"] for link in page.select(".sare-links a")}
        assert (links["PDF"], links["Source"]) == ("book.pdf", SOURCE)
    assert f'pip install "git+{SOURCE}@v1"' in pages["get_started.html"].article.get_text()


def test_the_pdf_holds_every_chapter_with_its_figures_and_its_maths(book):
    pages = PdfReader(book / "book.pdf").pages
    text = " ".join(" ".join(page.extract_text() for page in pages).split())
    for script in SCRIPTS:
        assert re.search(r"^# # (.{20})", script.read_text(), re.M)[1] in text
    assert sum(len(page.images) for page in pages) > 25
    assert r"\sum_" in CHAPTER["02"].read_text() and r"\sum_" not in text
    assert b"file://" not in (book / "book.pdf").read_bytes()


def test_a_downloaded_notebook_reproduces_its_page(out, book, pages, tmp_path):
    page = pages["02_energy.html"]
    notebook = nbformat.read(book / page.select_one(".sare-links a[download]")["href"], 4)
    assert f'%pip install --quiet "git+{SOURCE}@v1"' in notebook.cells[0].source
    assert "pip install" not in page.article.get_text()
    assert run_papermill(tmp_path, jupytext.writes(notebook, "py:percent")).returncode == 0
    published = {file.name: file.read_text() for file in book.glob("downloads/tables/02_energy/*.tex")}
    again = {file.name: file.read_text() for file in tmp_path.glob("output/tables/02_energy/*.tex")}
    assert published and again == published


def test_search_finds_prose_and_not_code(book, visit):
    assert all("sare_utils" in script.read_text() and "globals()" in script.read_text() for script in SCRIPTS)
    for word, expected in {"Slurm": "clusters.html", "globals": "chapter_names.html"}.items():
        page = visit(f"{(book / 'search.html').as_uri()}?q={word}")
        expect(page.locator(".search-summary")).to_contain_text("finished")
        found = {link.get_attribute("href").split("#")[0] for link in page.locator("ul.search a").all()}
        assert expected in found and len(found & set(map(page_of, SCRIPTS))) <= 1


def test_a_figure_enlarges_by_keyboard_and_by_touch_and_focus_shows(book, visit):
    page = visit(book / "index.html", width=390)
    figure, enlarged = page.locator("a.sare-enlarge").first, page.locator("dialog.sare-enlarged img")
    page.keyboard.press("Tab")
    for control in (page.locator(".sare-links a").first, figure):
        control.focus()
        expect(control).to_have_css("outline-style", "solid")
    page.keyboard.press("Enter")
    assert enlarged.bounding_box()["width"] > 2 * figure.bounding_box()["width"]
    page.keyboard.press("Escape")
    expect(figure).to_be_focused()
    figure.tap()
    expect(enlarged).to_be_visible()
    page.get_by_role("button", name="Close").tap()
    expect(enlarged).to_be_hidden()


BROKEN_WORDS = """() => {
    const broken = [], range = document.createRange();
    for (const holder of document.querySelectorAll('article :is(td, pre, code)')) {
        const texts = document.createTreeWalker(holder, NodeFilter.SHOW_TEXT);
        while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/--[\\w-]+|\\w+/g)) {
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


def test_a_phone_cuts_no_word_or_flag_in_the_manual(book, visit):
    for file in sorted(book.glob("[a-z]*.html")):
        assert visit(file, width=390).evaluate(BROKEN_WORDS) == [], file.name


@pytest.mark.parametrize(("theme", "width"), [("light", 1280), ("dark", 390)])
def test_the_explorer_works_by_keyboard_and_by_touch(book, visit, theme, width):
    page, questions = visit(book / "explorer.html", width, theme), showcase.questions()
    trace, menu = page.locator(".sare-trace"), page.locator("select[name=question]")

    def expect_chosen_trace():
        problem = questions.iloc[int(menu.input_value())]
        expect(trace.locator(".question")).to_contain_text(problem["question"])
        expect(trace.locator(".outcome")).to_contain_text(f"The gold answer is {problem['gold']}.")
        expect(
            trace.locator(f".outcome .{page.locator('[name=outcome]:checked').input_value()}")
        ).to_be_visible()

    expect(page.get_by_label("wrong", exact=True)).to_be_checked()
    expect_chosen_trace()
    page.get_by_label("right", exact=True).tap()
    expect(trace.locator(".outcome .right")).to_be_visible()
    for control in (menu, page.locator("select[name=model]")):
        before, was = trace.inner_text(), control.input_value()
        control.focus()
        page.keyboard.press("ArrowDown" if was == "0" else "ArrowUp")
        expect(trace).not_to_have_text(before, use_inner_text=True)
        expect_chosen_trace()

    page = visit(book / "explorer.html", width, theme)
    step = trace.locator(".step").first
    token = step.locator(".text span").nth(3)
    expect(step).to_contain_text(re.compile(r"energy \d.*reasoning state \d.*layer 1"))
    by_energy = token.evaluate("token => getComputedStyle(token).backgroundColor")
    trace.get_by_label("share of energy").focus()
    page.keyboard.press("ArrowRight")
    expect(token).not_to_have_css("background-color", by_energy)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(step.locator("details")).to_contain_text("Highest entropies", use_inner_text=True)
    token.tap()
    assert "of the energy" in token.evaluate("token => getComputedStyle(token, '::after').content")
    assert not re.search(r"\bnan\b", prose(page) + trace.inner_text())
