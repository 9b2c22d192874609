"""Finds the user's Python tools, in their folders and through entry points."""

import ast
import inspect
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from workshop.tools.base import Tool
from workshop.tools.quiet import diverted
from workshop.util.files import sha256
from workshop.util.threads import importing


def load(folders: Iterable[Path], skipped: Container[Path] = ()) -> tuple[list[Tool], list[str]]:
    """Return the tools, and why others failed to load. Of two with one name, the later wins."""
    tools: dict[str, Tool] = {}
    problems: list[str] = []
    for origin, source in _sources(folders, skipped):
        with importing, diverted(lambda text: None):
            from workshop.tools.function_tool import MissingHint, as_tool, describe

            try:
                functions = _functions(source())
            except BaseException as error:
                problems.append(describe(error, origin))
                continue
            for name, function in functions.items():
                try:
                    tool = as_tool(name, function, origin)
                except Exception as error:
                    line = inspect.unwrap(function).__code__.co_firstlineno
                    reason = str(error).partition("\n")[0]
                    if isinstance(error, MissingHint):
                        reason += ", or start the function's name with '_'"
                    problems.append(f"{origin}:{line}: {name} is not a tool: {reason}")
                    continue
                if name in tools:
                    problems.append(f"{tools[name].origin}: {name} is hidden by that of {origin}")
                tools[name] = tool
    return list(tools.values()), problems


def _sources(
    folders: Iterable[Path], skipped: Container[Path]
) -> Iterator[tuple[str, Callable[[], object]]]:
    from importlib.metadata import entry_points

    for point in entry_points(group="workshop.tools"):
        yield f"{point.dist.name if point.dist else point.name} ({point.value})", point.load
    for folder in folders:
        for path in sorted(folder.glob("*.py")):
            if path.is_file() and not path.name.startswith(".") and path not in skipped:
                yield str(path), partial(_run_file, path)


def _run_file(path: Path) -> ModuleType:
    """Run the source without importing it: trust covers neither bytecode nor other files."""
    module = ModuleType(f"workshop_tool_{sha256(bytes(path))[:12]}")
    tree = ast.parse(path.read_bytes(), path)
    if not any(map(_may_be_a_tool, ast.walk(tree))):
        return module  # many projects keep scripts in tools/, which must not run
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and type hints look for it there
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return module


def _may_be_a_tool(node: ast.AST) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    return not node.name.startswith("_") and bool(ast.get_docstring(node))


def _functions(source: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(source, ModuleType):
        if not _is_documented_function(source):
            raise TypeError("an entry point must name a module, or a function with a docstring")
        return {source.__name__: source}
    return {
        name: value
        for name, value in vars(source).items()
        if not name.startswith("_")
        and _is_documented_function(value)
        and value.__module__ == source.__name__
    }


def _is_documented_function(value: Any) -> bool:
    is_function = inspect.isroutine(value) and inspect.isfunction(inspect.unwrap(value))
    return is_function and bool(inspect.getdoc(value))
