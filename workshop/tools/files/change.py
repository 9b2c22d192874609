"""The tools write and edit."""

import asyncio
import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from workshop.tools.base import (
    NEVER_SEEN,
    ORDER,
    Approval,
    Context,
    Effect,
    Result,
    Tool,
    ToolError,
    Write,
    parameters,
)
from workshop.tools.cutting import count_lines, too_large
from workshop.tools.files import diffs, documents, paths
from workshop.tools.files.paths import PATH, ToolPath
from workshop.tools.files.textfile import (
    TextFile,
    open_regular,
    version_of,
)
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.util.files import write_atomically
from workshop.util.secrets import is_secret_file, restored
from workshop.util.text import counted, size, well_formed, with_lf

_PAIR = {"old_text": {"type": "string"}, "new_text": {"type": "string"}}
_EDIT = _PAIR | {"replace_all": {"type": "boolean", "description": "Replace every match"}}
_LINE_NUMBER = re.compile(r"^ *(\d+)\t", re.M)
_NUMBERED = "the line numbers that read shows, which are not in the file; leave them out"


async def write(arguments: Json, context: Context) -> Effect[Result]:
    place, content = ToolPath.of(arguments["path"], context), well_formed(arguments["content"])
    if place.name.endswith("/"):
        raise ToolError(f"{place.name} names a folder; write a file in it, and it will be made")

    if place.look_alike:
        raise ToolError(
            f"{place.name} only looks the same as a name that is there; write to "
            f"{place.look_alike!a}, use edit, or choose another name"
        )

    def rewrite(old: bytes | None) -> bytes:
        if old is not None and seen not in (None, NEVER_SEEN, version_of(old)):
            raise ToolError(
                f"{place.name} has changed since you last saw it, and was left alone; "
                "read it again, and keep those changes"
            )
        if old is None or not (file := TextFile.of(old)):
            return content.encode()
        if seen == NEVER_SEEN and file.text not in ("", content) and not documents.is_pdf(old):
            raise ToolError(
                f"{place.name} already exists, and was left alone; read it before you replace it"
            )
        if (
            context.is_for_model
            and _is_notebook(place, old)
            and not _is_notebook(place, content.encode())
        ):
            raise ToolError(f"{place.name} is a notebook, and this is not one; write its JSON")
        try:
            return file.with_content(restored(context.secrets.keys, file.text, content))
        except WorkshopError as error:
            raise ToolError(f"{place.name} was left alone: {error}, or use edit") from None

    def report(change: Write) -> str:
        context.remember(place.real, version_of(change.new))
        verb = "Created" if change.old is None else "Replaced"
        return f"{verb} {place.name} ({size(len(change.new))})."

    seen = context.last_seen(place.real)
    return await _change("write", place, rewrite, report, context, arguments)


def _is_notebook(place: ToolPath, data: bytes) -> bool:
    return documents.cells(place.real.name, io.BytesIO(data)) is not None


async def edit(arguments: Json, context: Context) -> Effect[Result]:
    place = ToolPath.of(arguments["path"], context)
    replacements, lines = _replacements(arguments), list[int]()

    def replace(data: bytes | None) -> bytes:
        if data is None:
            raise FileNotFoundError
        lines.clear()
        for number, (old_text, new_text, replace_all) in enumerate(replacements, 1):
            if not (file := TextFile.of(data)):
                raise ToolError(f"{place.name} is binary, so it can't be edited as text")
            with _naming_edit(number, len(replacements)):
                starts = _matches(file.text, old_text, replace_all, place.name, context)
                line = file.line_of(starts[0])
                if _is_numbered_from(line, new_text) and not _LINE_NUMBER.search(file.text):
                    raise ToolError(f"new_text has {_NUMBERED}")
            lines.extend(map(file.line_of, starts))
            data = file.with_changes(starts, old_text, new_text)
        return data

    def report(change: Write) -> str:
        # The model knows the result only if it knew all that the edit left as it was.
        if context.last_seen(place.real) == version_of(change.old or b""):
            context.remember(place.real, version_of(change.new))
        where = f"in {len(lines)} places" if lines[1:] else f"at line {lines[0]}"
        return f"Edited {place.name} {where}."

    return await _change("edit", place, replace, report, context, arguments)


def _is_numbered_from(line: int, text: str) -> bool:
    return _LINE_NUMBER.findall(text)[:2] == [str(line), str(line + 1)]


def _replacements(arguments: Json) -> list[tuple[str, str, bool]]:
    """Collect the pairs of texts. Some models send a blank pair beside `edits`; it is ignored."""
    edits = arguments.get("edits", [])
    if arguments.get("old_text") or arguments.get("new_text") or not edits:
        edits = [arguments, *edits]
    pairs = []
    for number, one in enumerate(edits, 1):
        with _naming_edit(number, len(edits)):
            pairs.append((*_pair(one), one.get("replace_all", arguments.get("replace_all", False))))
    return pairs


def _pair(one: Json) -> tuple[str, str]:
    if missing := [key for key in _PAIR if key not in one]:
        raise ToolError(f"{missing[0]} is required; give old_text and new_text, or else edits")
    old_text, new_text = (with_lf(well_formed(one[key])) for key in _PAIR)
    if not old_text:
        raise ToolError("old_text is empty; quote the text to replace, or use write for a new file")
    if old_text == new_text:
        raise ToolError("old_text and new_text are the same, line ends aside; nothing to change")
    return old_text, new_text


@contextmanager
def _naming_edit(number: int, count: int) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        if count == 1:
            raise
        raise ToolError(f"edit {number} of {count} failed, so none was made: {error}") from None


def _matches(text: str, wanted: str, replace_all: bool, name: str, context: Context) -> list[int]:
    shown, typed = context.secrets.hide(text), wanted
    # A match on part of a key would confirm a guess at it, so each is blanked in its place.
    for number, key in enumerate(context.secrets.keys):
        blank = chr(0xD800 + number) * len(key)  # No argument holds a lone surrogate.
        text, wanted = text.replace(key, blank), wanted.replace(key, blank)
    starts = [text.find(wanted)]
    if starts[0] < 0:
        raise ToolError(f"found 0 matches for old_text in {name}; {_why_not(shown, typed)}")
    if replace_all:
        return [match.start() for match in re.finditer(re.escape(wanted), text)]
    while len(starts) <= 10 and (start := text.find(wanted, starts[-1] + 1)) >= 0:
        starts.append(start)  # overlapping ones too: they are just as ambiguous
    if len(starts) == 1:
        return starts
    lines = ", ".join(str(text.count("\n", 0, start) + 1) for start in starts[:10])
    raise ToolError(
        f"found {max(len(starts), text.count(wanted))} matches for old_text in {name}, at lines "
        f"{lines}{', …' * (len(starts) > 10)}; add the lines around it so that it matches once, "
        "or set replace_all"
    )


def _why_not(text: str, wanted: str) -> str:
    def squeezed(part: str) -> str:
        return "\n".join("".join(line.split()) for line in paths.plain(part).split("\n"))

    if (bare := _LINE_NUMBER.sub("", wanted)).strip() and bare in text:
        return f"it has {_NUMBERED}"
    loose, target = squeezed(text), squeezed(wanted).strip("\n")
    if not target or (start := loose.find(target)) < 0:
        return "read the file again and copy the text exactly"
    skipped = loose.count("\n", 0, start)
    found = "\n".join(text.split("\n")[skipped : skipped + count_lines(target)])
    if "".join(wanted.split()) in "".join(found.split()):
        how = "white space"
    else:
        how = "characters that look alike"
    odd = paths.differences(found, wanted)
    how += f" (it has {odd})" if odd else ""
    return f"this, at line {skipped + 1}, differs only in {how}:\n{found}"


async def _change(
    tool: str,
    place: ToolPath,
    make: Callable[[bytes | None], bytes],
    report: Callable[[Write], str],
    context: Context,
    arguments: Json,
) -> Effect[Result]:
    """Work out the new content, so that its diff can be approved."""
    summary = f"{tool} {place.name}"
    label = str(place.real) if place.is_outside else os.path.relpath(place.real, context.folder)
    # An approval is shown and recorded before it is given, so it holds nothing of a secret file.
    call = Approval.of_call(tool, arguments) if any(map(is_secret_file, place.paths)) else None

    def approval(preview: str, language: str = "") -> Approval:
        shown = (call.preview, call.language) if call else (preview, language)
        return Approval(tool, summary, *shown, place.is_outside, paths=place.paths)

    try:
        with place.explaining(tool):
            old = _load(place, context)
            new = await asyncio.to_thread(make, old)
        try:
            context.secrets.check_copy(old, new)
        except WorkshopError as error:
            raise ToolError(f"{place.name} was left alone: {error}") from None
    except ToolError as error:
        if place.is_outside or call:  # even a failure tells something of the file
            preview = f"{label}\nNothing would change. The agent would be told:\n{error}"
            await context.require(structs.replace(approval(preview), has_effects=False))
        raise
    diff = await asyncio.to_thread(diffs.of_bytes, label, old, new)
    planned = Write(place.real, old, new)

    async def act() -> Result:
        # Nothing is awaited from this look to the write, so calls in parallel lose no change.
        place.check_unmoved(context)
        with place.explaining(tool):
            current = _load(place, context)
            if current != old and tool == "write":
                raise ToolError(f"{place.name} changed meanwhile and was left alone; read it again")
            made = planned if current == old else Write(place.real, current, make(current))
            path = context.held_at(place.real)
            note = _other_names(path) if current not in (None, made.new) else ""
            if made.new != current:
                write_atomically(path, made.new)
        shown = diff if made is planned else diffs.of_bytes(label, made.old, made.new)
        return Result(report(made) + note, diff=shown)

    return Effect(approval(diff or "(no line changes)", "diff"), act, planned)


def _other_names(path: Path) -> str:
    """Return a note if the file has other hard links, which keep the old content.

    The file is replaced rather than changed in place, since a link may be outside the workspace, as
    in a package cache.
    """
    if not (others := path.stat().st_nlink - 1):
        return ""
    return f" It was a hard link, and the old content stays under {counted(others, 'other name')}."


def _load(place: ToolPath, context: Context) -> bytes | None:
    """Read a file that may be changed, or None if there is no file yet."""
    path = context.held_at(place.real)
    try:
        with open_regular(path) as file:
            data = file.read(context.text_bytes + 1)
    except FileNotFoundError:
        return None
    # Replacing a file needs only its folder to be writable, so the system would not object.
    if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    if len(data) > context.text_bytes:
        raise too_large(place.name, context, "use bash")
    return data


TOOLS = [
    Tool(
        "write",
        "Create a file, and its folders, or replace a whole file that you have read. To change a "
        "part, use edit.",
        parameters("path", "content", path=PATH, content={"type": "string"}),
        write,
    ),
    Tool(
        "edit",
        "Replace old_text with new_text in a file. old_text must match exactly one place, white "
        "space included: quote enough lines to make it unique, or set replace_all. For several "
        "changes to one file, give edits instead: they are made in order, and all or none.",
        parameters(
            "path",
            path=PATH,
            **_EDIT,
            edits={"type": "array", "items": parameters(*_PAIR, **_EDIT), "maxItems": 100},
        )
        | {ORDER: ["path", *_EDIT]},
        edit,
    ),
]
