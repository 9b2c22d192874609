"""Turns the bytes of an agent file into an `Agent`, and keeps that for the next launch."""

import contextlib
import functools
import hashlib
import unicodedata
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import TypeVar

import msgspec

from workshop.agentfile.agent import Agent, AgentFileError, Fault, FaultList, Section
from workshop.util.files import write_atomically
from workshop.util.text import decode, well_formed, without_cr

T = TypeVar("T")

_STRAY_LUA = (
    "this Lua does not run, so the file is a chat; a block's fence is at the margin, "
    "and is labelled only `lua`"
)


def stem_of(file: str) -> str:
    """Return the name of a file's agent, normalised since file systems differ over accents."""
    return unicodedata.normalize("NFC", well_formed(PurePath(file).stem))


def parse(data: bytes | str, file: str) -> Agent:
    """Parse a file, or raise `AgentFileError` with every fault. The Lua is not compiled here."""
    # YAML and Markdown load slowly, and finding or listing agents needs neither.
    from workshop.agentfile import header, outline

    report = FaultList(file)
    stem = stem_of(file)
    source = source_of(data, report)
    keys, body, line = header.split(source, report)
    marks = list(outline.landmarks(body, line, report))

    code = [mark for mark in marks if mark.kind in ("lua", "shared")]
    if "runvil" in keys and code:  # Its other keys and its calls would only bury this fault.
        raise AgentFileError([Fault(file, keys["runvil"].line, header.RUNVIL)])
    if code and all(mark.kind == "lua" for mark in code) and (key := header.chat_key(keys)):
        report.warn(line + code[0].start, header.LUA_IS_TEXT.format(key=key))
        code = []
    elif not (code or header.chat_key(keys)) and (stray := outline.stray_lua(body)) is not None:
        report.warn(line + stray, _STRAY_LUA)

    if "promptforge" in keys or code:
        fields = header.script_fields(keys, report)
        name = fields.pop("name") or stem
        root, fields["shared"] = outline.outline(body, line, marks, name, report)
    else:
        fields = header.prose_fields(keys, report)
        name = fields.pop("name") or stem
        root, fields["system"] = Section(name, 1, line), body.strip()

    warnings = tuple(map(str, sorted(report.warnings, key=lambda warning: warning.line)))
    agent = Agent(stem, file, source, name, root=root, warnings=warnings, **fields)
    if report.faults:
        raise AgentFileError(report.faults, agent)
    return agent


def parse_once(data: bytes, file: str, data_folder: Path) -> Agent:
    """Parse an agent, or load the cached result if both its text and the parser are unchanged."""
    if not data_folder.is_dir():  # Only the journal creates it, since it must be private.
        return parse(data, file)
    slot = data_folder / "parsed" / stem_of(file)
    return cached(slot, ascii(file).encode() + data, Agent, lambda: parse(data, file))


def cached(slot: Path, given: bytes, kind: type[T], parse: Callable[[], T]) -> T:
    """Keep in `slot` what `parse` makes of `given`, since loading a parser would delay a launch."""
    key = hashlib.sha256(_parser_version() + given).digest()
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):  # It may be damaged.
        if (kept := slot.read_bytes()).startswith(key):
            return msgspec.json.decode(kept.removeprefix(key), type=kind)
    parsed = parse()
    with contextlib.suppress(OSError, UnicodeError):
        write_atomically(slot, key + msgspec.json.encode(parsed), mode=0o600, synced=False)
    return parsed


@functools.cache
def _parser_version() -> bytes:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return ascii([(file.name, file.stat().st_mtime_ns) for file in files]).encode()


def source_of(data: bytes | str, report: FaultList) -> str:
    text, guessed = decode(data) if isinstance(data, bytes) else (well_formed(data), None)
    text = without_cr(text.lstrip("\ufeff"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise AgentFileError([Fault(report.file, line, "this is not text; save it as UTF-8")])
    if not text.strip():
        report.warn(1, "the file is empty, so it is a chat with no system message")
    if guessed:
        report.warn(1, f"the file is not UTF-8, so {guessed} was guessed; save it as UTF-8")
    return text if text.endswith("\n") else text + "\n"
