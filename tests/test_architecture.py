"""The architecture page is true, and nothing that users run needs a POSIX system."""

import ast
import re

from sare_utils.locations import SOURCES

PACKAGE = SOURCES / "sare_utils"
TREES = {file: ast.parse(file.read_text(encoding="utf-8")) for file in PACKAGE.rglob("*.py")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                f"{getattr(node, 'module', '')}.{name.name}".strip(".").split(".") for name in node.names
            )


def test_each_module_is_listed_and_imports_only_from_its_row_and_those_above():
    table = re.findall(r"^\| (`[a-z].*?) \|", (SOURCES / "book/architecture.md").read_text(), re.M)
    row = {name: at for at, cell in enumerate(table) for name in re.findall(r"\w+", cell)}
    modules = {file: file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in TREES}
    assert set(row) == set(modules.values()) - {"__init__", "__main__"}
    for file, module in modules.items():
        used = {parts[1] for parts in imports(TREES[file]) if parts[0] == "sare_utils"}
        assert not {name for name in used if row[name] > row.get(module, len(table))}, file


def test_the_files_to_read_exist():
    files = re.findall(r"`([\w/]+\.py)`", (SOURCES / "book/architecture.md").read_text())
    assert len(files) > 10
    assert [file for file in files if not (PACKAGE / file).exists() and not (SOURCES / file).exists()] == []


def test_no_module_makes_a_call_that_windows_lacks():
    posix = {
        "fcntl",
        "resource",
        "pwd",
        "fork",
        "symlink",
        "symlink_to",
        "alarm",
        "SIGKILL",
        "killpg",
        "nice",
    }
    for file, tree in TREES.items():
        names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert not posix & (names | {part for parts in imports(tree) for part in parts}), file
