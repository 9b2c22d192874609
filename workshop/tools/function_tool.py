"""Makes a tool of a typed function, seeing through its decorators and partials.

This is the one use of pydantic: users' hints may be its models and `Field`s, which msgspec can't
read. The module is imported only when there is a function to describe.
"""

import ast
import asyncio
import inspect
import json
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from workshop.tools.base import Approval, Context, Effect, Result, Tool, ToolError
from workshop.tools.hit_by_signal import unknown_if_hit
from workshop.tools.quiet import diverted
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.util.files import sha256
from workshop.util.text import well_formed
from workshop.util.threads import on_thread

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class MissingHint(TypeError):
    pass


class _PlainSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title repeats the name, at a cost in tokens on every round

    def emit_warning(self, kind: Any, detail: str) -> None:
        """A default that JSON can't hold is simply not shown."""


def as_tool(name: str, function: Callable[..., Any], origin: str) -> Tool:
    if not re.fullmatch(r"\w{1,64}", name, re.ASCII):
        raise TypeError("models take only names of up to 64 ASCII letters, digits and '_'")
    docstring = docstring_parser.parse(docstring_of(function))
    signature = signature_of(function)
    model = _arguments_model(signature, {p.arg_name: p.description for p in docstring.params})
    schema = model.model_json_schema(schema_generator=_PlainSchema)
    del schema["title"]
    file = definition_of(function).__code__.co_filename

    async def run(arguments: Json, context: Context) -> Effect[Result]:
        approval = Approval.of_call(name, arguments, is_users_own=True)
        return Effect(approval, lambda: call(arguments, context))

    async def call(arguments: Json, context: Context) -> Result:
        async with unknown_if_hit():
            return await _perform(function, _bind(signature, model, arguments), context, file)

    description = (docstring.description or name).strip()
    source, literals = source_of(function)
    return Tool(name, description, schema, run, origin=origin, source=source, literals=literals)


def passed_tool(function: Callable[..., Any]) -> Tool:
    """Make a tool of a function that a program has passed, or raise a `WorkshopError`."""
    definition = definition_of(function)
    if not (callable(function) and inspect.isfunction(definition)):
        what = getattr(function, "__name__", None) or f"a value of type {type(function).__name__}"
        raise WorkshopError(
            f"{what} can't be a tool; pass a function or a method that is written with def"
        )
    name, code = name_of(function), definition.__code__
    origin = f"{code.co_filename}:{code.co_firstlineno}"
    try:
        _check_kind(function, definition)
        return as_tool(name, function, origin)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise WorkshopError(f"{origin}: {name} can't be a tool: {reason}") from None


def _check_kind(function: Callable[..., Any], definition: Callable[..., Any]) -> None:
    """Refuse the functions that would make a tool of no use to a model."""
    if definition.__name__ == "<lambda>":
        raise TypeError("a lambda has no name or type hints; write it with def")
    if inspect.isasyncgenfunction(definition):
        raise TypeError("it yields its results; return them as a list")
    parameters = inspect.signature(function).parameters.values()
    if parameters and all(
        parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in parameters
    ):
        raise TypeError(
            "it takes only *args or **kwargs; name its parameters, or use functools.wraps in "
            "its decorator"
        )


def _arguments_model(
    signature: inspect.Signature, notes: dict[str, str | None]
) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {}
    for name, parameter in signature.parameters.items():
        hint, default = parameter.annotation, parameter.default
        extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        described = [extra.description for extra in extras if isinstance(extra, FieldInfo)]
        written = [extra for extra in extras if isinstance(extra, str)]
        note = next(filter(None, [*written, *described, notes.get(name)]), None)
        field = pydantic.Field(alias=name, description=note)
        # Under an alias, since a model keeps names such as `json` and `copy` for itself.
        fields[f"p_{name}"] = Annotated[hint, field], ... if default is parameter.empty else default
    try:
        return pydantic.create_model("Arguments", __config__={"extra": "forbid"}, **fields)
    except pydantic.PydanticSchemaGenerationError as error:
        raise TypeError(str(error).partition(". Set ")[0]) from None


def _bind(
    signature: inspect.Signature, model: type[pydantic.BaseModel], arguments: Json
) -> inspect.BoundArguments:
    """Convert the arguments to the hinted types, such as a date or a dataclass."""
    try:
        values = model.model_validate(arguments)
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise ToolError("; ".join(faults)) from None
    bound = signature.bind_partial()
    bound.arguments.update((field.removeprefix("p_"), value) for field, value in values)
    return bound


async def _perform(
    function: Callable[..., Any], bound: inspect.BoundArguments, context: Context, file: str
) -> Result:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    is_running = True

    def show(text: str) -> None:
        if is_running:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(context.output, text)

    def call() -> Any:
        try:
            with diverted(show):  # The thread may keep printing after the call has been stopped.
                value = function(*bound.args, **bound.kwargs)
                return value if inspect.isawaitable(value) else _result(value)
        except BaseException as error:  # caught here, since a future can't carry StopIteration
            raise _failure(error, file) from None

    try:
        if inspect.iscoroutinefunction(function):
            outcome = function(*bound.args, **bound.kwargs)
        else:
            outcome = await on_thread(call)
        if isinstance(outcome, Result):
            return outcome
        with diverted(show):
            return _result(await outcome)
    except BaseException as error:
        if task and task.cancelling():
            raise
        raise _failure(error, file) from None
    finally:
        is_running = False
        await asyncio.sleep(0)  # so that the last of the output comes before the result


def _result(value: Any) -> Result:
    if value is None or isinstance(value, str):
        return Result(well_formed(value or ""))
    text = to_json(value, inf_nan_mode="null", fallback=str).decode()
    plain = json.loads(text)
    if isinstance(plain, dict | list):
        return Result(text, plain)
    # Lua would round a longer integer, so that one stays text.
    if isinstance(plain, float) or (isinstance(plain, int) and plain.bit_length() < 64):
        return Result(text, scalar=plain)
    return Result(plain if isinstance(plain, str) else text)


def _failure(error: BaseException, file: str) -> ToolError:
    return error if isinstance(error, ToolError) else ToolError(describe(error, file))


def describe(error: BaseException, file: str) -> str:
    """Put an exception on one line, with the last line of `file` that it came through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == file]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename == file and error.lineno:
        lines, message = [error.lineno], error.msg
    place = f"{file}:{lines[-1]}" if lines else file
    return f"{place}: {type(error).__name__}" + (f": {message}" if message else "")


def _layers(function: Any) -> Iterator[Any]:
    """Yield the callable, then each one that it wraps, from the outside in."""
    while function is not None:
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        else:
            function = getattr(function, "__wrapped__", None)


def definition_of(function: Callable[..., Any]) -> Any:
    """Return the innermost function, which is the one that the user wrote."""
    return [function, *_layers(function)][-1]


def name_of(function: Callable[..., Any]) -> str:
    return next(str(layer.__name__) for layer in _layers(function) if hasattr(layer, "__name__"))


def docstring_of(function: Callable[..., Any]) -> str:
    # A partial that was given no docstring shows that of its class.
    docstrings = (
        inspect.getdoc(layer) for layer in _layers(function) if layer.__doc__ != partial.__doc__
    )
    return next(filter(None, docstrings), "")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the parameters that a model fills in, each with its type hint evaluated."""
    if isinstance(function, partial):  # After update_wrapper, it would show the full signature.
        function = partial(function.func, *function.args, **function.keywords)
    # What a partial has fixed, such as a user's id, is not the model's to see or to override.
    fixed = {
        name for layer in _layers(function) if isinstance(layer, partial) for name in layer.keywords
    }
    names = getattr(definition_of(function), "__globals__", {})
    return inspect.Signature(
        [
            parameter.replace(annotation=_hint(parameter, names))
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name not in fixed
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
    )


def _hint(parameter: inspect.Parameter, names: dict[str, Any]) -> Any:
    name = parameter.name
    if parameter.annotation is parameter.empty:
        raise MissingHint(f"give '{name}' a type hint")
    annotated = SimpleNamespace(__annotations__={name: parameter.annotation})
    try:
        return get_type_hints(annotated, names, include_extras=True)[name]
    except NameError as error:
        raise TypeError(
            f"the type hint of '{name}' can't be read ({error}); define or import that type at "
            "the top level of the module"
        ) from None


def source_of(function: Callable[..., Any]) -> tuple[str, tuple[str, ...]]:
    """Return a digest of a function's code, and of all in its file that it leads to by name.

    So a changed constant or helper counts, while a comment, a docstring or another tool does not.
    Also return the texts in that code.
    """
    definition = definition_of(function)
    code = definition.__code__
    try:
        status = os.stat(code.co_filename)
        parts = _parts_of(code.co_filename, status.st_ctime_ns, code.co_firstlineno)
    except (OSError, SyntaxError, ValueError):  # It was typed at a prompt.
        parts = [code.co_code.hex(), *map(repr, filter(_is_plain, code.co_consts))]
    partials = (layer for layer in _layers(function) if isinstance(layer, partial))
    fixed = [value for layer in partials for value in (*layer.args, *layer.keywords.values())]
    literals = re.findall(r"Constant\(value='([^'\\\s]+)'\)", "".join(parts))
    return sha256(ascii([parts, *filter(_is_plain, fixed)]))[:16], tuple(dict.fromkeys(literals))


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | float)


@lru_cache(256)
def _parts_of(file: str, edition: int, line: int) -> list[str]:
    tree = ast.parse(Path(file).read_bytes())
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    for node in functions:
        node.body = node.body[ast.get_docstring(node) is not None :]
    own = (node for node in functions if min(_first_lines(node)) == line)
    used: list[ast.AST] = [next(own, tree)]
    unused = [statement for statement in tree.body if statement not in used]
    for part in used:  # It grows as names lead on.
        names = {node.id for node in ast.walk(part) if isinstance(node, ast.Name)}
        used += (found := [statement for statement in unused if names & _bound_by(statement)])
        unused = [statement for statement in unused if statement not in found]
    return sorted(map(ast.dump, used))


def _first_lines(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[int]:
    return [function.lineno, *(decorator.lineno for decorator in function.decorator_list)]


def _bound_by(statement: ast.stmt) -> set[str]:
    """List the names that a statement defines or assigns to, in whole or in part."""
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        return {statement.name}
    stores = (node for node in ast.walk(statement) if type(getattr(node, "ctx", 0)) is ast.Store)
    return {node.id for store in stores for node in ast.walk(store) if isinstance(node, ast.Name)}
