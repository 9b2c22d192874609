"""Writes a new agent's file, from the starter or as a copy of another."""

import os
import re
import unicodedata
from pathlib import Path

from workshop.agentfile.catalog import Entry
from workshop.config.values import Config
from workshop.errors import WorkshopError
from workshop.text import one_line

_STARTER = Path(__file__).with_name("starter.md")
_NAME = r"\w(?:[\w .-]{0,62}\w)?"
_NAME_LINE = r"\A(\s*---.*\n(?:(?!\s*---).*\n)*?name:[ \t]+)[^\s|>].*(?=\n\S)"


def clean_name(name: str) -> str:
    name = unicodedata.normalize("NFC", re.sub(r"(?i)\.md$", "", name.strip()))
    if not re.fullmatch(_NAME, name) or name.lower() == "readme":
        raise WorkshopError(
            f"'{one_line(name)}' can't name an agent; use up to 64 letters, digits, - or _, "
            "as in my-helper (README is never an agent)"
        )
    return name


def create(config: Config, name: str, original: Entry | None) -> None:
    """Write a copy of `original`, or else the starter. `name` must come from `clean_name`."""
    text = original.load().source if original else _STARTER.read_text("utf-8")
    create_from(config, name, text)


def create_from(config: Config, name: str, text: str) -> None:
    """Write `text` as a new agent, with its `name:` line changed to match."""
    _write_new(
        config.project_agents / f"{name}.md", re.sub(_NAME_LINE, lambda m: m[1] + name, text)
    )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _write_new(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for taken in os.listdir(path.parent):
            if _folded(taken) == _folded(path.name):
                raise WorkshopError(f"{path.with_name(taken)} exists already; pick another name")
        path.touch(exist_ok=False)
        try:
            path.write_text(text, "utf-8")
        except OSError:
            path.unlink()
            raise
    except OSError as error:
        raise WorkshopError(f"can't write {path}: {error.strerror}") from None
