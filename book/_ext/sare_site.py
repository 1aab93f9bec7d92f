"""What the book changes in Sphinx and its theme: the search reads only prose, and pages load less."""

from pathlib import Path

from docutils import nodes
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


def setup(app):
    app.connect("build-finished", drop_icon_script)
    app.add_builder(ProseSearchBuilder, override=True)
    app.connect("html-page-context", drop_unused_assets, priority=900)
    return {"parallel_read_safe": True}
