"""A browser on a built book, and what every book's pages must pass."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.support.chapters import SCRIPTS

WIDTHS = (390, 1280)
OVERFLOWING = """() => {
    const edge = document.querySelector('article').getBoundingClientRect().right + 1;
    const wide = [...document.querySelectorAll('article :is(table, img, .sare-trace, .sare-verdicts)')]
        .filter(each => each.getBoundingClientRect().right > edge || each.scrollWidth > each.clientWidth + 2);
    const scrolls = document.documentElement.scrollWidth > innerWidth;
    return [scrolls, ...wide.map(each => each.innerText.slice(0, 60))];
}"""
IMAGES_LOAD = """async () => {
    const images = [...document.querySelectorAll('article img')];
    await Promise.all(images.map(image => (image.loading = 'eager', image.decode())));
    return images.every(image => image.alt);
}"""


@contextmanager
def visitor():
    """Gives a function that opens a file, and fails on a console error or a request that leaves the disk."""
    executable = os.environ.get("SARE_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not executable and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH, or SARE_CHROMIUM")
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        page, faults = browser.new_page(has_touch=True, reduced_motion="reduce"), []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))

        def visit(file, width=1280, theme="light"):
            assert faults == [], page.url  # from what a test did there
            page.set_viewport_size({"width": width, "height": 900})
            page.emulate_media(color_scheme=theme)
            page.goto(file if isinstance(file, str) else file.as_uri())
            page.evaluate("window.MathJax?.startup?.promise")
            found, faults[:] = faults[:], []
            assert found == [], file
            return page

        yield visit


def prose(page):
    return "\n".join(page.locator("article .cell_output").all_inner_texts())


def page_of(script):
    return "index.html" if script.stem == "00_front" else f"{script.stem}.html"


def assert_pages_open_cleanly_and_fit(out, visit):
    formulas = 0
    for file in sorted((out / "book").glob("*.html")):
        page = visit(file)
        assert page.locator(".math").count() == page.locator(".math mjx-container").count(), file.name
        assert page.locator("mjx-merror, mjx-mtext[style*=red]").count() == 0, file.name
        assert page.evaluate(IMAGES_LOAD), file.name
        assert not re.search(r"\bnan\b|Edited\.", prose(page), re.IGNORECASE), file.name
        formulas += page.locator("mjx-container").count()
        for width in WIDTHS if page.locator("article").count() else ():
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate(OVERFLOWING) == [False], (file.name, width)
    assert formulas > 10 and all((out / "book" / page_of(script)).exists() for script in SCRIPTS)
    for kind, suffix, twin in (("tables", ".csv", ".tex"), ("figures", ".png", ".pdf")):
        files = list(out.glob(f"{kind}/*/*{suffix}"))
        assert len(files) > 10 and all(file.with_suffix(twin).stat().st_size for file in files)
    for file in out.glob("book/_sources/*.ipynb"):  # the pages leave out stderr, and these keep it
        assert str(out) not in file.read_text() and '"stderr"' not in file.read_text(), file.name
