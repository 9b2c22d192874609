"""Reads a function's name, docstring and parameters, through decorators and partials."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints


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
    return next(str(it.__name__) for it in _layers(function) if hasattr(it, "__name__"))


def docstring_of(function: Callable[..., Any]) -> str:
    # A partial that was given no docstring shows that of its class.
    docstrings = (inspect.getdoc(it) for it in _layers(function) if it.__doc__ != partial.__doc__)
    return next(filter(None, docstrings), "")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the parameters that a model fills in, each with its type hint evaluated."""
    if isinstance(function, partial):  # After update_wrapper, it would show the full signature.
        function = partial(function.func, *function.args, **function.keywords)
    # What a partial has fixed, such as a user's id, is not the model's to see or to override.
    fixed = {name for it in _layers(function) if isinstance(it, partial) for name in it.keywords}
    names = getattr(definition_of(function), "__globals__", {})
    return inspect.Signature(
        [
            parameter.replace(annotation=_hint(parameter, names))
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name not in fixed
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
    )


class MissingHint(TypeError):
    pass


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
