"""The source's imports point one way, and DSPy's insides stay in their place."""

import ast
import graphlib
import re

from tests.support import PROJECT

SOURCE = PROJECT / "src/sandbox_rlm"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix("__init__").rstrip("."): path
    for path in SOURCE.rglob("*.py")
}


def imports_of(name):
    """Those inside functions and those for type checkers count too."""
    path = MODULES[name]
    package = path.relative_to(SOURCE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("sandbox_rlm")):
            parts = node.module.split(".") if node.module else []
            base = ".".join([*package[: len(package) - node.level + 1], *parts] if node.level else parts[1:])
            for alias in node.names:
                inner = f"{base}.{alias.name}".lstrip(".")
                yield inner if inner in MODULES else base


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter({name: set(imports_of(name)) - {name} for name in MODULES}).prepare()


def test_imports_point_down_the_list_in_the_manual():
    page = (PROJECT / "CONTRIBUTING.md").read_text(encoding="utf-8").partition("## The source")[2]
    rows = re.findall(r"^\| (`.*?) \|", page.partition("\n## ")[0], re.MULTILINE)
    level = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    level[""] = level["interpreter"]  # the package's public names, which the command line uses
    for name in MODULES:
        for imported in imports_of(name):
            assert level[imported.partition(".")[0]] >= level[name.partition(".")[0]], (name, imported)


def test_only_the_adapter_knows_dspys_insides():
    for name, path in MODULES.items():
        if not (name.startswith("rlm") or name == "guest.worker.dspy_internals"):
            text = path.read_text(encoding="utf-8")
            assert not re.search(r"__dspy|dspy\.(primitives|predict|adapters)|f_locals", text), name
