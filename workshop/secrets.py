"""Keeps the user's keys out of child processes, messages and the journal."""

import os
import re
from collections.abc import Callable, Iterable, Mapping

from workshop.text import KEY_MARK

# A setting names a variable as ${LAB_KEY}. That of a tool may add a default: ${LAB_KEY:-none}.
REFERENCE = re.compile(r"\$\{(\w+)\}")
REFERENCE_OR_DEFAULT = re.compile(r"\$\{(\w+)(?::-([^}]{0,4096}+))?\}")
_SHORTEST_KEY = 6
_LONGEST_PLACEHOLDER = 11


class Secrets:
    """The keys in some environment variables, and those that `workshop login` has stored.

    A server that wants no key is often given a placeholder, such as `none` or `lm-studio`, which
    also turns up in ordinary text. So a value counts as a key only if it has at least twelve
    characters, or at least six with both a letter and a digit among them.
    """

    def __init__(
        self,
        variables: Iterable[str | None],
        only_hidden: Iterable[str] = (),
        stored: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._stored = stored
        self.variables = frozenset(filter(None, variables))  # No child process inherits these.
        self._hidden = self.variables.union(only_hidden)
        self._keys: list[str] = []
        self.refresh()

    def refresh(self) -> None:
        """Read the keys again. A key that has been replaced stays hidden."""
        values = (os.environ.get(name, "").strip() for name in self._hidden)
        keys = {*self._keys, *filter(_is_key, (*values, *self._stored().values()))}
        # The longest goes first, or a key that holds another would be hidden only in part.
        self._keys = sorted(keys, key=len, reverse=True)

    def add(self, token: str) -> None:
        """Hide from now on a secret that is in no variable."""
        if _is_key(token) and token not in self._keys:
            self._keys = sorted([*self._keys, token], key=len, reverse=True)

    def hide(self, text: str) -> str:
        """Return `text` with a mark in place of each key."""
        return without(self._keys, text)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(self._keys)


def variables_in(settings: Iterable[str]) -> list[str]:
    """List the variables that these settings of a tool name."""
    return [match[1] for text in settings for match in REFERENCE_OR_DEFAULT.finditer(text)]


def without(keys: Iterable[str], text: str) -> str:
    for key in keys:
        text = text.replace(key, KEY_MARK)
    return text


def _is_key(value: str) -> bool:
    if len(value) > _LONGEST_PLACEHOLDER:
        return True
    is_mixed = any(map(str.isalpha, value)) and any(map(str.isdigit, value))
    return is_mixed and len(value) >= _SHORTEST_KEY
