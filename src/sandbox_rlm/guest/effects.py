"""What a step's code can do to the variables, as far as can be told before it runs."""

import ast
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

_UNCHANGEABLE = frozenset({str, bytes, int, float, bool, complex, type(None)})
_WAYS_TO_ANY_VARIABLE = frozenset({"globals", "locals", "vars", "eval", "exec", "getattr", "f_globals", "f_locals"})


class Import(NamedTuple):
    """Where a name came from: `import_module(module)`, and then `attribute` of it, if there is one."""

    module: str
    attribute: str | None = None

    def value(self) -> Any:
        module = sys.modules.get(self.module)
        return vars(module).get(self.attribute) if module and self.attribute else module


def names_in(constants: Iterable[object]) -> set[str]:
    """Every global name and attribute that compiled code mentions."""
    names: set[str] = set()
    for code in constants:
        if isinstance(code, types.CodeType):
            names.update(code.co_names, names_in(code.co_consts))
    return names


def leaves_other_variables_alone(names: set[str], namespace: dict[str, Any], harmless: Container[str]) -> bool:
    """Whether code with these names has no way to an existing object that it could change."""
    for name in names:
        if name in _WAYS_TO_ANY_VARIABLE or name.startswith("__"):
            return False
        if name in namespace and name not in harmless and type(namespace[name]) not in _UNCHANGEABLE:
            return False
    return True


def import_statements(tree: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(tree) if isinstance(node, (ast.Import, ast.ImportFrom))]


def imported_names(statements: Iterable[ast.Import | ast.ImportFrom]) -> Iterator[tuple[str, Import]]:
    """After they have run. `import a.b` gives the name "a.b", since it is more than a name for `a`."""
    for statement in statements:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                yield alias.name, Import(alias.name)
            elif alias.name != "*":
                yield alias.asname or alias.name, Import(statement.module or "", alias.name)
            elif module := sys.modules.get(statement.module or ""):
                yield from ((name, Import(module.__name__, name)) for name in list(vars(module)))
