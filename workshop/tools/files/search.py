"""The tools ls, find and grep."""

import os
import signal
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Struct

from workshop.tools.base import Context, Result, Tool, ToolError, View, parameters
from workshop.tools.cutting import MAX_LINES, around, count_lines, too_large
from workshop.tools.files.paths import ToolPath
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json, without_none
from workshop.util.files import read_limited
from workshop.util.processes import Child
from workshop.util.text import KEY_MARK, decode

MAX_SECONDS = 60
GREP_LINES = 200
_NAMED = 3  # files that could not be read

_FLAG = {"type": "boolean"}
_FOLDER = {"type": "string", "description": "A folder; the workspace by default"}


class Found(Struct, array_like=True):
    """A name, or a line of a file, as the scanner writes it."""

    path: str
    text: str = ""  # the line, or where a link leads
    line: int | None = None
    page: int | None = None
    match: int | None = None  # its place in the line; None for a line around a match

    def as_line(self, text: str) -> str:
        sign = "-" if self.match is None else ":"
        place = f"page {self.page}" if self.page else self.line
        rest = f"{sign}{place}{sign}{text}" if self.line else text and f" -> {text}"
        return (self.path + rest).replace("\n", "\\n")

    def as_data(self) -> str | Json:
        if not self.line:
            return self.path
        is_context = self.match is None or None
        return without_none(
            path=self.path, line=self.line, page=self.page, text=self.text, context=is_context
        )


class Summary(Struct):
    """The scanner's last line."""

    has_more: bool = False
    ignored: int = 0
    closed: int = 0
    secret: list[str] = []
    unread: list[str] = []  # each with the reason


_read_found = msgspec.json.Decoder(Found).decode


async def _scan(tool: str, arguments: Json, context: Context) -> Result:
    place = await ToolPath.to_read(tool, arguments.get("path", ""), context)
    with place.explaining(tool):
        place.real.stat()
    if tool == "grep":
        arguments = arguments | {"open_secrets": context.rules.open_secrets()}
    limit = int(arguments.get("limit", 0)) or None
    lines = min(limit or (GREP_LINES if tool == "grep" else MAX_LINES), MAX_LINES)
    most = limit if context.wants_whole else lines
    child = Child()
    await child.call(
        *("workshop.tools.files.scanner", "main", tool, MAX_SECONDS, most, context.text_bytes),
        *(str(place.real), os.path.realpath(context.folder), arguments),
        *(list(context.secrets.keys), context.rules.unsearchable(place.real)),
        libraries=("msgspec", "wcmatch", "bracex", "pypdf"),
        env=context.environment,
    )
    try:
        rows = (await child.output.read()).split(b"\n")[:-1]
        await child.wait()
    finally:
        await child.stop()
    if child.code == 128 + signal.SIGALRM:
        note = f"[Gave up after {MAX_SECONDS} s; narrow the path or simplify the pattern.]"
        found = list(map(_read_found, (row for row in rows if row.startswith(b"["))))
        raise ToolError(note, view=_view(tool, found, lines, Summary(), note) if found else None)
    if child.code:
        reason = (await child.last_words()).rpartition("\n")[2]
        raise ToolError(f"can't {tool} in {place.name}: {reason or 'the search was killed'}")
    summary = msgspec.json.decode(rows.pop(), type=Summary)
    found = list(map(_read_found, rows))
    for path in {context.folder / one.path for one in found if one.line and KEY_MARK in one.text}:
        with suppress(WorkshopError):  # Only the file can tell a key from a mark of its own.
            context.secrets.note_read(decode(read_limited(path, context.text_bytes))[0])
    view = _view(tool, found, lines, summary)
    if not context.wants_whole:
        return Result("", view=view)
    if summary.has_more and len(found) != limit:
        raise too_large(f"what {tool} found", context, "narrow the pattern or the path")
    if summary.unread and not context.is_for_model:
        raise ToolError(
            f"can't {tool} all of {place.name}, since {summary.unread[0]}; "
            "leave that out, with a narrower path or glob"
        )
    if summary.secret and not context.is_for_model:
        context.warn(
            f"grep left out secret files: {', '.join(summary.secret)[:120]}; "
            "to search one, give it as the path"
        )
    text = "\n".join(one.as_line(one.text) for one in found)
    return Result(text, [one.as_data() for one in found] if context.is_raw else None, view=view)


def _view(tool: str, found: list[Found], lines: int, summary: Summary, *notes: str) -> View:
    def rest(kept: str) -> str:
        advice = "Use find with a pattern" if tool == "ls" else "Narrow the pattern or the path"
        return f"Only the first {count_lines(kept)} lines. {advice} to see the rest"

    text = "\n".join(one.as_line(around(one.text, one.match or 0)) for one in found[:lines])
    left_out = []
    if summary.ignored and (tool == "ls" or not found):
        left_out += [
            f"{summary.ignored} left out by .gitignore; include_ignored=true takes them in"
        ]
    if summary.closed:
        left_out += [f"{summary.closed} left out by the operator's rules"]
    if summary.secret:
        names = ", ".join(summary.secret)[:120]
        left_out += [f"Secret files were left out: {names}. To ask for one, give it as the path"]
    left_out += summary.unread[:_NAMED]
    if unnamed := len(summary.unread[_NAMED:]):
        left_out += [f"{unnamed} more could not be read"]
    is_empty = tool == "ls" and not (summary.ignored or summary.closed)
    return View(
        text,
        "(empty folder)" if is_empty else "(no matches)",
        (*(f"[{note}.]" for note in left_out), *notes),
        is_partial=summary.has_more or len(found) > lines,
        rest=rest,
    )


TOOLS = [
    Tool(
        "ls",
        "List a folder, without what .gitignore names. Folders end in /.",
        parameters(path=_FOLDER, include_ignored=_FLAG),
        partial(_scan, "ls"),
        only_reads=True,
    ),
    Tool(
        "find",
        "Find files and folders by glob, without what .gitignore names. A glob with no slash "
        "matches names at any depth.",
        parameters(
            "pattern",
            pattern={"type": "string", "description": "Such as *.py or src/**/*.{ts,tsx}"},
            path=_FOLDER,
            include_ignored=_FLAG,
        ),
        partial(_scan, "find"),
        only_reads=True,
    ),
    Tool(
        "grep",
        "Search text files and PDFs line by line, without what .gitignore names. "
        "Gives path:line:text.",
        parameters(
            "pattern",
            pattern={"type": "string", "description": "A Python regular expression"},
            path={"type": "string", "description": "A file or folder; the workspace by default"},
            glob={"type": "string", "description": "Only these files, such as *.py"},
            literal={"type": "boolean", "description": "The pattern is plain text"},
            ignore_case=_FLAG,
            context={
                "type": "integer",
                "minimum": 0,
                "maximum": 100,
                "description": "Lines around",
            },
            names_only={"type": "boolean", "description": "List only the files that match"},
            limit={"type": "integer", "minimum": 1, "description": f"Lines; default {GREP_LINES}"},
            include_ignored=_FLAG,
        ),
        partial(_scan, "grep"),
        only_reads=True,
    ),
]
