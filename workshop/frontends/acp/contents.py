"""What a tool call shows: changes as the editor's own diffs, and all else as literal text."""

import os
import re
from pathlib import Path

from acp import schema

from workshop.reports.phrases import fenced
from workshop.text import printable

Content = schema.ContentToolCallContent | schema.FileEditToolCallContent

_FILE_HEADER = re.compile(r"^--- .*\n\+\+\+ (.*)\n(?=@@ )", re.MULTILINE)
_HUNK_HEADER = re.compile(r"^@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@.*\n", re.MULTILINE)


def literal(text: str, language: str = "") -> list[Content]:
    """Show text as it is. Editors read it as Markdown, so it goes in a fence."""
    if not (text := printable(text).strip("\n")):
        return []
    block = schema.TextContentBlock(text=fenced(text, language))
    return [schema.ContentToolCallContent(content=block)]


def changes(diff: str, folder: Path) -> tuple[list[Content], list[schema.ToolCallLocation]]:
    """Return each hunk of a unified diff as the text before and after, and where it is."""
    lead, *files = _FILE_HEADER.split(diff)
    if lead:  # It is not all in that form, and no part of what is approved may go unseen.
        return literal(diff, "diff"), []
    contents: list[Content] = []
    locations = []
    for name, hunks in zip(files[::2], files[1::2], strict=True):
        path, parts = os.path.normpath(folder / name), _HUNK_HEADER.split(hunks)
        for old_line, new_line, hunk in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            old = None if old_line == "0" else _side(hunk, "-")
            new = _side(hunk, "+")
            contents.append(schema.FileEditToolCallContent(path=path, old_text=old, new_text=new))
            locations.append(schema.ToolCallLocation(path=path, line=int(new_line)))
    return contents, locations


def _side(hunk: str, sign: str) -> str:
    """Return a hunk's text before ("-") or after ("+") the change.

    A line that starts with a backslash says that the one before it had no line end.
    """
    lines = re.findall(rf"^[ {sign}](.*)(?:\n\\.*|(\n))?", hunk, re.MULTILINE)
    return "".join(text + end for text, end in lines)
