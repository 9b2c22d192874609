"""Fills in each `${NAME}` in a server's settings, so that no key need be in a file."""

import os
import re
from collections.abc import Mapping, Sequence

from workshop.tools.base import ToolError

SHORTEST_SECRET = 8
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SHELL_AND_FLAGS = re.compile(r"(^|[ /])(ba|da|k|z)?sh( -\S+)* -[a-z]*c$")


class Variables:
    """It remembers the values that it filled in, to keep them out of error messages."""

    def __init__(self) -> None:
        self.unset: list[str] = []
        self._secrets: list[str] = []

    def in_table(self, settings: Mapping[str, str]) -> dict[str, str]:
        def variable(match: re.Match[str]) -> str:
            if match[1] not in os.environ:
                raise ToolError(f"its settings use the variable {match[1]}, which is not set")
            self._secrets.append(os.environ[match[1]].strip())
            return os.environ[match[1]]

        expanded = {name: _VARIABLE.sub(variable, value) for name, value in settings.items()}
        self._secrets += [value.strip().rpartition(" ")[2] for value in expanded.values()]
        return expanded

    def in_command(self, command: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """A shell's script and an unset name stay as written: they are the command's own."""

        def variable(match: re.Match[str]) -> str:
            value = env.get(match[1], os.environ.get(match[1]))
            if value is None:
                self.unset.append(match[1])
                return match[0]
            if not os.path.exists(value):  # An error about a path must be able to show it.
                self._secrets.append(value.strip())
            return value

        return [
            word
            if _SHELL_AND_FLAGS.search(" ".join(command[:at]))
            else _VARIABLE.sub(variable, word)
            for at, word in enumerate(command)
        ]

    def hidden(self, text: str) -> str:
        for secret in self._secrets:
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text
