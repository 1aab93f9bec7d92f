"""What the book changes in Sphinx and its theme: the search reads only prose, and pages load less."""

import io
import re
from pathlib import Path

from docutils import nodes
from fontTools.subset import Options, Subsetter
from fontTools.ttLib import TTFont
from sphinx.builders.html import StandaloneHTMLBuilder

# The theme also loads Thebe's scripts twice, which throws an error.
UNUSED_ASSETS = ("thebe", "togglebutton", "design", "comments")
NOT_PROSE = ('class="sare-trace', 'class="sare-table', 'class="sare-explorer', 'class="sare-downloads"><s')


def is_not_prose(node):
    if isinstance(node, nodes.raw):
        return any(mark in node.astext() for mark in NOT_PROSE)
    return isinstance(node, nodes.container) and node.get("nb_element") == "cell_code_source"


class ProseSearchBuilder(StandaloneHTMLBuilder):
    def index_page(self, pagename, doctree, title):
        prose = doctree.deepcopy()
        for node in list(prose.findall(is_not_prose)):
            node.parent.remove(node)
        super().index_page(pagename, prose, title)


def drop_unused_assets(app, page, template, context, doctree):
    def is_used(asset):
        about = f"{asset.filename} {asset.attributes.get('body', '')}".lower()
        return not any(name in about for name in UNUSED_ASSETS)

    for assets in ("script_files", "css_files"):
        context[assets][:] = filter(is_used, context[assets])


def drop_icon_script(app, error):
    """It weighs 1.5 MB on every page, and the theme's style sheet draws the same icons from a small font."""
    for script in Path(app.outdir).glob("_static/scripts/fontawesome.js"):
        script.write_text("")


def drop_unused_styles(app, error):
    """Most of the theme's 400 KB of style rules, and of its icons, are for classes that nothing names."""
    site = Path(app.outdir)
    files = [*site.glob("*.html"), *site.glob("_static/*.js"), *site.glob("_static/scripts/*.js")]
    words = {word for file in files for word in re.findall(r"[\w-]+", file.read_text(encoding="utf-8"))}

    def if_used(rule):
        selectors = rule[1]
        if "(" in selectors or "@" in selectors:  # :not() and the like may match without the class
            return rule[0]
        classes = (re.findall(r"\.([a-zA-Z][\w-]*)", selector) for selector in selectors.split(","))
        return rule[0] if any(words.issuperset(names) for names in classes) else ""

    icons = set()
    for sheet in [*site.glob("_static/styles/*.css"), *site.glob("_static/mystnb*.css")]:
        rules = re.sub(r"/\*[^!].*?\*/", "", sheet.read_text(encoding="utf-8"), flags=re.DOTALL)
        rules = re.sub(r"(?<=[{}])([^{}]+)\{[^{}]*\}", if_used, rules)
        sheet.write_text(re.sub(r'url\([^)]*fa-solid-900.woff2\) format\("woff2"\),', "", rules), "utf-8")
        icons |= {int(code, 16) for code in re.findall(r'"\\([0-9a-f]{2,5})"', rules)}
    for file in site.glob("_static/vendor/fontawesome/webfonts/fa-solid-900.ttf"):
        font, subsetter = TTFont(io.BytesIO(file.read_bytes())), Subsetter(Options(name_IDs=[0]))
        subsetter.populate(unicodes=icons)
        subsetter.subset(font)
        font.save(file)


def search_only_on_its_page(app, error):
    """The theme loads the index everywhere, for a search as you type that is turned off."""
    scripts = r'<script src="(_static/searchtools|_static/language_data|searchindex)\.js"></script>'
    for page in Path(app.outdir).glob("*.html"):
        if page.name != "search.html":
            page.write_text(re.sub(scripts, "", page.read_text(encoding="utf-8")), encoding="utf-8")


def load_mathjax_in_parts(app, config):
    """The usual bundle also holds a context menu, which is a third of its weight."""
    config.mathjax_path = "mathjax/startup.js"
    parts = ["input/tex", "output/chtml", "a11y/assistive-mml"]
    config.mathjax3_config = {"loader": {"load": parts}, "options": {"enableAssistiveMml": True}}


def setup(app):
    app.connect("config-inited", load_mathjax_in_parts)
    for lighten in (drop_icon_script, drop_unused_styles, search_only_on_its_page):
        app.connect("build-finished", lighten)
    app.add_builder(ProseSearchBuilder, override=True)
    app.connect("html-page-context", drop_unused_assets, priority=900)
    return {"parallel_read_safe": True}
