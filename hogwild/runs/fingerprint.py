"""Telling whether two versions of a source file are the same code. Studies store the result."""

import ast
import hashlib
import re
import symtable
from collections.abc import Iterator
from typing import Any

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_BINDINGS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Import, ast.ImportFrom)


def fingerprint(content: bytes, *, script: bool = False) -> str:
    """Blind to comments, layout and the version of Python.

    Of a script, only the classes and functions count, and the assignments and imports that they depend on.
    So its call of `fit` may get other limits.
    """
    tree = ast.parse(content)
    return hashlib.sha256(repr(_plain(_task_part(tree) if script else tree.body)).encode()).hexdigest()


def calls_trainer(statement: ast.stmt) -> bool:
    return bool(re.search(r"\b(fit|spawn)\(", ast.unparse(statement)))


def _plain(node: Any) -> Any:
    """Without empty fields, which `ast.dump` shows or not by version, and which new versions add."""
    if isinstance(node, ast.AST):
        filled = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, sorted((name, _plain(value)) for name, value in filled)
    return list(map(_plain, node)) if isinstance(node, list) else ascii(node)


def _task_part(tree: ast.Module) -> list[ast.stmt]:
    statements = list(_top_level(tree))
    kept: list[ast.stmt] = [node for node in statements if isinstance(node, _DEFINITIONS)]
    fresh = kept
    bindings = [node for node in statements if isinstance(node, _BINDINGS) and not calls_trainer(node)]
    while fresh:
        read = {name for node in fresh for name in _globals_read(_symbols(node))}
        fresh = [node for node in bindings if node not in kept and read & _written(node)]
        kept = kept + fresh
    return [node for node in statements if node in kept]


def _top_level(node: ast.AST) -> Iterator[ast.stmt]:
    """Also those under an `if`, `with`, `try` or loop."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _DEFINITIONS + _BINDINGS):
            yield child
        else:
            yield from _top_level(child)


def _symbols(statement: ast.stmt) -> symtable.SymbolTable:
    return symtable.symtable(ast.unparse(statement), "<script>", "exec")


def _globals_read(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (name.get_name() for name in scope.get_symbols() if name.is_global() and name.is_referenced())
    for inner in scope.get_children():
        yield from _globals_read(inner)


def _written(statement: Any) -> set[str]:
    """`options["width"] = 8` writes `options`."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(_symbols(statement).get_identifiers())
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
