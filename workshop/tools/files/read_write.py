"""The tools read, write and edit."""

import asyncio
import errno
import io
import os
from collections.abc import Callable

from workshop.files import image_type, write_atomically
from workshop.messages import Json
from workshop.text import KEY_MARK, size, well_formed
from workshop.tools.base import Approval, Context, Result, Tool, ToolError, parameters
from workshop.tools.files import diffs
from workshop.tools.files.paths import Place
from workshop.tools.files.textfile import TextFile, as_text, open_regular, with_lf
from workshop.tools.output_limits import MAX_BYTES, MAX_IMAGE_BYTES, MAX_LINES, count_lines, head

MAX_FILE_BYTES = 8 * 2**20  # to change a file, or to count its lines
_BLOCK = 2**20


async def read(arguments: Json, context: Context) -> Result:
    place = await Place.to_read("read", arguments["path"], context)
    first = max(1, int(arguments.get("offset", 1)))
    limit = min(int(arguments.get("limit", MAX_LINES)), MAX_LINES)
    with place.explaining("read"), open_regular(place.real) as file:
        length = os.fstat(file.fileno()).st_size
        if media_type := image_type(file.peek()):
            if length > MAX_IMAGE_BYTES:
                raise ToolError(
                    f"{place.name} is {size(length)}, and the limit for a picture is "
                    f"{size(MAX_IMAGE_BYTES)}; make a smaller copy"
                )
            return Result(context.image(place.real.name, media_type, file.read()))
        if not (stream := as_text(file)):
            raise ToolError(f"{place.name} is binary ({size(length)}); inspect it with bash")
        is_small = length <= MAX_FILE_BYTES
        rest = await _skip_to(first, stream, place.name)
        rest = with_lf(rest + stream.read(MAX_FILE_BYTES if is_small else 4 * MAX_BYTES))
    shown = head(rest, limit)
    if shown == rest:
        return Result(shown or "(empty file)")
    last = first + count_lines(shown) - 1
    whole = first + count_lines(rest) - 1 if is_small else f"a {size(length)} file"
    if shown.endswith("\n"):
        return Result(f"{shown}\n[Lines {first}-{last} of {whole}. Go on with offset={last + 1}.]")
    return Result(
        f"{shown}\n\n[Line {first} is cut at {size(MAX_BYTES)}. For the rest of it use grep, or "
        f"bash with sed -n {first}p and cut -c. For any later lines, use offset={first + 1}.]"
    )


async def _skip_to(line: int, stream: io.TextIOWrapper, name: str) -> str:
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


async def write(arguments: Json, context: Context) -> Result:
    place, content = Place.of(arguments["path"], context), well_formed(arguments["content"])
    if place.name.endswith("/"):
        raise ToolError(f"{place.name} names a folder; write a file in it, and it will be made")

    def rewrite(old: bytes | None) -> bytes:
        file = TextFile.of(old or b"")
        if file and KEY_MARK in content and context.without_keys(file.text) != file.text:
            raise ToolError(
                f"{place.name} holds a key that you see only as {KEY_MARK}, and writing that "
                "would destroy it; use edit, and leave the key out of old_text"
            )
        return file.with_content(content) if file else content.encode()

    old, new, diff = await _change("write", place, rewrite, context)
    verb = "Created" if old is None else "Replaced"
    return Result(f"{verb} {place.name} ({size(len(new))}).", diff=diff)


async def edit(arguments: Json, context: Context) -> Result:
    place = Place.of(arguments["path"], context)
    old_text, new_text = (with_lf(well_formed(arguments[key])) for key in ("old_text", "new_text"))
    if not old_text:
        raise ToolError("old_text is empty; quote the text to replace, or use write for a new file")
    if old_text == new_text:
        raise ToolError("old_text and new_text are the same, line ends aside; nothing to change")
    line = 0

    def replace(old: bytes | None) -> bytes:
        nonlocal line
        if old is None:
            raise FileNotFoundError
        if not (file := TextFile.of(old)):
            raise ToolError(f"{place.name} is binary, so it can't be edited as text")
        start = _only_match(file.text, old_text, place.name)
        line = file.text.count("\n", 0, start) + 1
        try:
            return file.with_change(start, start + len(old_text), new_text)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"{place.name} is not UTF-8 and can't hold {error.object[error.start]!r}; "
                "use an escape, or convert the file first"
            ) from None

    *_, diff = await _change("edit", place, replace, context)
    return Result(f"Edited {place.name} at line {line}.", diff=diff)


def _only_match(text: str, wanted: str, name: str) -> int:
    starts = [text.find(wanted)]
    if starts[0] < 0:
        raise ToolError(f"found 0 matches for old_text in {name}; {_why_not(text, wanted)}")
    while len(starts) <= 10 and (start := text.find(wanted, starts[-1] + 1)) >= 0:
        starts.append(start)  # overlapping ones too: they are just as ambiguous
    if len(starts) == 1:
        return starts[0]
    lines = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts[:10])
    raise ToolError(
        f"found {max(len(starts), text.count(wanted))} matches for old_text in {name}, at lines "
        f"{lines}{', …' * (len(starts) > 10)}; add the lines around it so that it matches once"
    )


def _why_not(text: str, wanted: str) -> str:
    def squeezed(part: str) -> str:
        return "\n".join("".join(line.split()) for line in part.split("\n"))

    loose, target = squeezed(text), squeezed(wanted).strip("\n")
    if not target or (start := loose.find(target)) < 0:
        return "read the file again and copy the text exactly"
    skipped = loose.count("\n", 0, start)
    lines = text.split("\n")[skipped : skipped + count_lines(target)]
    return f"this, at line {skipped + 1}, differs only in white space:\n" + head("\n".join(lines))


async def _change(
    tool: str, place: Place, make: Callable[[bytes | None], bytes], context: Context
) -> tuple[bytes | None, bytes, str]:
    """Ask with the diff, then write. Return the old bytes, the new ones and the diff."""
    summary = f"{tool} {place.name}"
    label = str(place.real) if place.is_outside else os.path.relpath(place.real, context.folder)
    try:
        with place.explaining(tool):
            old = _load(place)
            new = await asyncio.to_thread(make, old)
    except ToolError as error:
        if place.is_outside:  # even a failure tells something of the file
            preview = f"{label}\nNothing would change. The agent would be told:\n{error}"
            await context.approve(
                Approval(tool, summary, preview, is_outside=True, has_effects=False)
            )
        raise
    diff = await asyncio.to_thread(diffs.of_bytes, label, old, new)
    preview = diff or "(no line changes)"
    await context.approve(Approval(tool, summary, preview, "diff", is_outside=place.is_outside))
    # Nothing is awaited from this look to the write, so calls in parallel lose no change.
    place.check_unmoved(context)
    with place.explaining(tool):
        if is_stale := (current := _load(place)) != old:
            if tool == "write":
                raise ToolError(f"{place.name} changed meanwhile and was left alone; read it again")
            old, new = current, make(current)
        if new != old:
            write_atomically(place.real, new)
    return old, new, await asyncio.to_thread(diffs.of_bytes, label, old, new) if is_stale else diff


def _load(place: Place) -> bytes | None:
    """Read a file that may be changed, or None if there is no file yet."""
    try:
        with open_regular(place.real) as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return None
    # Replacing a file needs only its folder to be writable, so the system would not object.
    if not place.real.stat().st_mode & 0o222 or not os.access(place.real, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    if len(data) > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, f"it is over the limit of {size(MAX_FILE_BYTES)}; use bash")
    return data


_PATH = {"type": "string", "description": "Relative to the workspace, or absolute"}

TOOLS = [
    Tool(
        "read",
        "Read a text file, or see a PNG, JPEG, GIF or WebP picture. "
        f"Gives at most {MAX_LINES} lines or {size(MAX_BYTES)}; use offset for more.",
        parameters(
            "path",
            path=_PATH,
            offset={"type": "integer", "minimum": 0, "description": "First line, counted from 1"},
            limit={"type": "integer", "minimum": 1, "description": "How many lines"},
        ),
        read,
    ),
    Tool(
        "write",
        "Create a file, and its folders, or replace a whole file. To change a part, use edit.",
        parameters("path", "content", path=_PATH, content={"type": "string"}),
        write,
    ),
    Tool(
        "edit",
        "Replace old_text with new_text in a file. old_text must match exactly one place, white "
        "space included: quote enough lines to make it unique.",
        parameters(
            *("path", "old_text", "new_text"),
            path=_PATH,
            old_text={"type": "string"},
            new_text={"type": "string"},
        ),
        edit,
    ),
]
