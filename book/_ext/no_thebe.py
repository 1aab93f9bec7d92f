"""The theme loads Thebe's scripts twice, which throws an error, and the book has no use for them."""


def drop_thebe(app, page, template, context, doctree):
    def mentions_thebe(asset):
        return "thebe" in f"{asset.filename} {asset.attributes.get('body', '')}".lower()

    for assets in ("script_files", "css_files"):
        context[assets][:] = [asset for asset in context[assets] if not mentions_thebe(asset)]


def setup(app):
    app.connect("html-page-context", drop_thebe, priority=900)
    return {"parallel_read_safe": True}
