"""The tool read."""

import asyncio
import codecs
import io
import itertools
import os

from workshop.tools.base import Context, Result, Tool, ToolError, View, parameters
from workshop.tools.cutting import MAX_BYTES, MAX_LINES, by_offset, count_lines, head, too_large
from workshop.tools.files import documents
from workshop.tools.files.paths import PATH, ToolPath
from workshop.tools.files.textfile import (
    as_text,
    open_regular,
    version_of,
)
from workshop.types.messages import Json
from workshop.util.files import image_type
from workshop.util.text import counted, is_unicode, size, with_lf

MAX_PICTURE_BYTES = 64 * 2**20
_BLOCK = 2**20
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_GUESSED = (
    "[This file is not UTF-8, so {} was guessed. If the text looks wrong, convert the "
    "file with iconv before you change it.]"
)
_CELLS = "[These are the notebook's cells. To change it, read its JSON with raw=true.]"


async def read(arguments: Json, context: Context) -> Result:
    place = await ToolPath.to_read("read", arguments["path"], context)
    first, limit = max(1, int(arguments.get("offset", 1))), int(arguments.get("limit", 0)) or None
    is_raw = arguments.get("raw", not context.is_for_model)  # A script may parse what it gets.
    with place.explaining("read"), open_regular(context.held_at(place.real)) as file:
        length = os.fstat(file.fileno()).st_size
        if media_type := image_type(file.peek()):
            if length > MAX_PICTURE_BYTES:
                raise ToolError(
                    f"{place.name} is {size(length)}, and the limit for a picture is "
                    f"{size(MAX_PICTURE_BYTES)}; make a smaller copy"
                )
            return Result(context.image(place.real.name, media_type, file.read()))
        if documents.is_pdf(file.peek()):
            return await asyncio.to_thread(_pages, file, first, limit, context)
        start = file.read(context.text_bytes + 1)
        is_small = len(start) <= context.text_bytes
        file.seek(0)
        if not (stream := as_text(io.BufferedReader(io.BytesIO(start)) if is_small else file)):
            raise ToolError(f"{place.name} is binary ({size(length)}); inspect it with bash")
        is_guess = not is_unicode(stream.encoding)
        notes = (_GUESSED.format(stream.encoding),) if is_guess and context.is_for_model else ()
        if is_guess and not context.is_for_model:
            context.warn(
                f"{place.name} is not UTF-8, so {stream.encoding} was guessed; "
                "if that is wrong, save it as UTF-8"
            )
        source: io.TextIOBase = stream
        if not is_raw and (cells := documents.cells(place.real.name, file)) is not None:
            source, notes = io.StringIO(cells), (_CELLS,)
        text = await _skip_to(first, source, place.name)
        room = context.text_bytes if context.wants_whole or is_small else 4 * MAX_BYTES
        text += source.read(max(0, room - len(text)))
        is_partial = bool(source.read(1))
    if is_small:
        context.remember(place.real, version_of(start))
    total = f"a {size(length)} file" if is_partial else first + count_lines(text) - 1
    context.secrets.note_read(text)
    shown = with_lf(text)
    if context.is_for_model and source is stream:  # A notebook's cells are not the file's lines.
        shown = _numbered(context.secrets.hide(shown), first)
    view = View(shown, "(empty file)", notes, limit, rest=by_offset(first, total))
    if not context.wants_whole:
        return Result("", view=view)
    if limit and text.count("\n") >= limit:
        text = text[: len(text) - len(text.split("\n", limit)[-1])]
    elif is_partial or len(text) > room:
        raise too_large(place.name, context, "read it in parts, with offset and limit")
    if context.is_raw:
        return Result("\ufeff" * (first == 1 and start.startswith(_MARKS)) + text, view=view)
    # LF stands for CRLF only where `write` can put it back.
    is_uniform = text.count("\r\n") == text.count("\n") and "\r\r\n" not in text
    return Result(with_lf(text) if is_uniform else text, view=view)


def _numbered(text: str, first: int) -> str:
    """Number the lines, up to one more than a model is shown, so that the cut is still noted."""
    lines = itertools.islice(io.StringIO(text, newline="\n"), MAX_LINES + 1)
    return "".join(f"{number}\t{line}" for number, line in enumerate(lines, first))


async def _skip_to(line: int, stream: io.TextIOBase, name: str) -> str:
    """Read up to `line`, and return what was read from there on."""
    passed, is_mid_line = 0, False
    while block := stream.read(_BLOCK):
        ends = block.count("\n")
        if passed + ends >= line - 1 and (rest := block.split("\n", line - 1 - passed)[-1]):
            return rest
        passed, is_mid_line = passed + ends, not block.endswith("\n")
        await asyncio.sleep(0)  # a file of any size can be stopped
    if line > 1:
        raise ToolError(f"offset {line} is past the end: {name} has {passed + is_mid_line} lines")
    return ""


def _pages(file: io.BufferedReader, first: int, limit: int | None, context: Context) -> Result:
    """A model gets whole pages, and those that it has no room for are not even parsed."""
    document = documents.Pdf(file)
    if first > document.length:
        raise OSError(
            0, f"offset {first} is past its end: it has {counted(document.length, 'page')}"
        )
    pages, shown, last, has_text = [], "", first - 1, False
    for number, text in itertools.islice(document.pages(first), limit):
        pages.append(page := documents.with_heading(number, text))
        has_text |= bool(text)
        if number == first or (number == last + 1 and head(shown + page) == shown + page):
            shown, last = shown + page, number
        elif not context.wants_whole:
            break
    if not has_text and len(pages) == document.length:
        raise OSError(0, documents.NO_TEXT)
    note = f"[Pages {first}-{last} of {document.length}. Go on with offset={last + 1}.]"
    return Result("".join(pages), view=View(shown, notes=(note,) * (last < document.length)))


TOOLS = [
    Tool(
        "read",
        "Read a text file, a PDF or a notebook, or see a PNG, JPEG, GIF or WebP picture. "
        "Each line of text comes after its number and a tab, which are not part of the file. "
        f"Gives at most {MAX_LINES} lines or {size(MAX_BYTES)}; use offset for more.",
        parameters(
            "path",
            path=PATH,
            offset={
                "type": "integer",
                "minimum": 0,
                "description": "First line, or page of a PDF, counted from 1",
            },
            limit={"type": "integer", "minimum": 1, "description": "How many lines or pages"},
            raw={"type": "boolean", "description": "Give a notebook's JSON, not its cells"},
        ),
        read,
        only_reads=True,
    )
]
