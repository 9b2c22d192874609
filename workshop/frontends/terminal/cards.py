"""How each finished thing looks: a message, a tool call, a warning."""

import json
import re
from collections.abc import Iterator
from typing import Any

from workshop.events import ToolResult
from workshop.frontends.terminal.theme import ACCENT, AMBER, GREEN, GREY, RED, Row, hang, paint
from workshop.util.text import counted, one_line, printable
from workshop.views.phrases import SUBJECT_ARGUMENTS, diff_lines, fenced
from workshop.views.transcript import readable

PROMPT = "› "
_FILE = re.compile(r'^<file\d* name="(.*)">$', re.MULTILINE)
_COMMAND_LINES = 3
_RESULT_LINES = 4
_MESSAGE_LINES = 20
_DIFF_LINES = 60
_NEW_FILE_LINES = 12
_SCRIPT_LINES = 40
_HUNK = re.compile(r"@@ -(\d{1,9})(?:,\d+)? \+(\d{1,9})(?:,\d+)? @@")
_CUT_REMOVAL = re.compile(r"-… \((\d{1,9}) lines in all\)")
_PART = re.compile(
    r"\n\n\[(?:((?:Lines|Pages) \d+-\d+ of .*)\. Go on|Only the first|Output is cut)"
)
# These tools only look, so their results are just counted.
_COUNTED = {
    "ls": "name",
    "find": "file",
    **dict.fromkeys(["read", "grep", "fetch", "search", "skill"], "line"),
}


def welcome(hint: str, width: int) -> list[Row]:
    return ["", f"{paint('Workshop', ACCENT, bold=True)} {paint(f'· {hint}', GREY)}"]


def divider(title: str, width: int) -> list[Row]:
    return ["", paint(f"── {title} ──", GREY)]


def message(text: str, width: int) -> list[Row]:
    """Draw the start of a message, and the names of the files that were put at its end."""
    typed, *files = _FILE.split(text) if "\n</file" in text else [text]
    lines = typed.strip("\n").split("\n")
    start = "\n".join(clip(line, _MESSAGE_LINES * width) for line in lines[:_MESSAGE_LINES])
    rows = hang(paint(PROMPT, ACCENT, bold=True), start, width, bold=True)
    if (more := len(lines) - _MESSAGE_LINES) > 0:
        noun = "line" if more == 1 else "lines"
        rows.append(paint(f"  … {more} more {noun}", GREY))
    return rows + [paint(f"  attached: {name}", GREY) for name in files[::2]]


def plain(text: str, width: int) -> list[Row]:
    return [paint(line) for line in text.split("\n")]


def note(text: str, width: int) -> list[Row]:
    return hang("", text, width, GREY)


def warning(text: str, width: int) -> list[Row]:
    return hang(paint("! ", AMBER, bold=True), text, width, AMBER)


def error(text: str, width: int) -> list[Row]:
    return hang(paint("✗ ", RED, bold=True), text, width, RED)


def markdown(text: str, width: int, start: int = 0) -> list[Row]:
    from workshop.frontends.terminal.markdown import render

    return render(printable(text), width, start)


def result(value: Any, width: int) -> list[Row]:
    """Draw what a run returned, which may be prose or data."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.startswith(("{", "[")) else value
        except (ValueError, RecursionError):
            return plain(value, width)
    if isinstance(value, str):
        return markdown(value, width)
    code = f"```json\n{json.dumps(value, indent=2, ensure_ascii=False)}\n```"
    return markdown(code, width, start=1)  # without the fence's label


def call_title(alias: str, arguments: Any, width: int, *, brief: bool = False) -> Row:
    """Fit a tool's name and arguments on one row."""
    name = one_line(alias or "tool", 40)
    arguments = arguments or {}
    # Arguments come sorted by name, so the subject has to be moved to the front.
    subject = next((key for key in SUBJECT_ARGUMENTS if key in arguments), None)
    if subject:
        arguments = {subject: arguments[subject], **({} if brief else arguments)}
    words = " ".join(
        f"{_brief(key)}={_brief(value)}" if number or not _is_text(value) else _brief(value)
        for number, (key, value) in enumerate(arguments.items())
    )
    words = clip(words, max(width - len(name) - 1, 8))
    return paint(name, bold=True) + (words and f" {paint(words)}")


def is_one_line(outcome: ToolResult) -> bool:
    return outcome.ok and outcome.alias in _COUNTED and not outcome.diff


def script(code: str, width: int, *, whole: bool = False, hint: str = "") -> list[Row]:
    """Draw the code of a script that is starting."""
    rows = markdown(fenced(code.strip("\n"), "lua"), width, start=1)
    title = paint("○ ", ACCENT) + paint("script", bold=True)
    return [title, *(rows if whole else _first(rows, _SCRIPT_LINES, hint))]


def tool(
    outcome: ToolResult,
    width: int,
    *,
    arguments: Any,
    was_previewed: bool,
    has_title: bool = True,
    detail: str = "",
    whole: bool = False,
    hint: str = "",
) -> list[Row]:
    """Draw a finished call. A diff that its approval has just shown is only counted.

    Unless it is drawn `whole`, `hint` follows the count of the lines that are left out.
    """
    ok, text = outcome.ok, readable(outcome, with_notes=whole)
    mark = paint("● ", GREEN) if ok else paint("✗ ", RED, bold=True)
    if is_one_line(outcome) and not whole:
        detail, body = _amount(outcome, text), []
    elif outcome.diff and was_previewed:
        marks = [line[:1] for line in diff_lines(outcome.diff)]
        added, removed = marks.count("+"), marks.count("-")
        body = [paint(f"+{added} ", GREEN) + paint(f"-{removed}", RED)]
    elif outcome.diff:
        body = diff(outcome.diff, width - 2)
        most = _NEW_FILE_LINES if "\n@@ -0,0 " in outcome.diff else _DIFF_LINES
        body = body if whole else _first(body, most, hint)
    else:
        is_command = "command" in (arguments or {})
        most = _RESULT_LINES if ok and not is_command else 2 * _RESULT_LINES
        limit = None if whole else most
        body = _output(text, width - 2, limit, hint, ok=ok, from_end=is_command)
    if has_title and isinstance((arguments or {}).get("command"), str):
        title, *rest = _command(outcome.alias, arguments, width - 2, whole=whole, hint=hint)
        body = rest + body
    elif has_title:
        detail = detail and f" · {detail}"
        brief = outcome.alias in ("write", "edit") or bool(outcome.diff) or " of " in detail
        title = call_title(outcome.alias, arguments, width - 2 - len(detail), brief=brief)
        title += paint(detail, GREY)
    else:
        title, *body = body or [paint(detail or "Done", GREY)]
    return [mark + title, *(f"  {row}" for row in body)]


def _command(alias: str, arguments: Any, width: int, *, whole: bool, hint: str) -> list[Row]:
    """Draw a command line by line. If it needed no approval, it is shown nowhere else."""
    from rich.cells import chop_cells

    others = (
        f"{_brief(key)}={_brief(value)}" for key, value in arguments.items() if key != "command"
    )
    text = printable(" ".join([arguments["command"].strip(), *others])).expandtabs(4)
    name = f"{one_line(alias, 40)} "
    room = max(width - len(name), 8)
    first, *rest = (piece for line in text.split("\n") for piece in chop_cells(line, room) or [""])
    rows = [paint(name, bold=True) + paint(first), *(" " * len(name) + paint(row) for row in rest)]
    if whole or len(rows) <= _COMMAND_LINES + 1:
        return rows
    more = paint(f"… {len(rows) - _COMMAND_LINES} more lines of the command{hint}", GREY)
    return [*rows[:_COMMAND_LINES], more]


def _amount(outcome: ToolResult, text: str) -> str:
    if text in ("(no matches)", "(empty file)", "(empty folder)"):
        return text.strip("()")
    if re.fullmatch(r"\[image .* #\w+\]", text):
        return "picture"
    amount = counted(len(text.splitlines()), _COUNTED[outcome.alias])
    if part := _PART.search(outcome.content):
        return part[1].lower() if part[1] else f"first {amount}"
    return amount


def shell_command(
    command: str, output: str, width: int, *, ok: bool, whole: bool = False, hint: str = ""
) -> list[Row]:
    """Draw a command that the operator ran."""
    title = hang(paint("$ ", GREEN if ok else RED, bold=True), command, width, bold=True)
    limit = None if whole else _MESSAGE_LINES
    body = _output(output, width - 2, limit, hint, ok=True, from_end=True)
    return [*title, *(f"  {row}" for row in body)]


def _output(
    text: str, width: int, most: int | None, hint: str, *, ok: bool, from_end: bool
) -> list[Row]:
    """Draw about `most` lines of a result, or all of them if it is None.

    With `from_end` the last lines are kept, since those say how a command went.
    """
    lines = text.strip("\n").splitlines()
    if most is None:
        return [paint(line, GREY if ok else RED) for line in lines]
    left_out = len(lines) - most if len(lines) > most + 1 else 0
    if not (ok or left_out):  # A short error is worth reading whole, so it is wrapped.
        return [row for line in lines for row in hang("", clip(line, width * most), width, RED)]
    kept = lines[left_out:] if from_end else lines[: len(lines) - left_out]
    rows = [paint(clip(line, width), GREY if ok else RED) for line in kept]
    if not left_out:
        return rows
    if from_end:
        return [paint(f"… {left_out} earlier lines{hint}", GREY), *rows]
    return [*rows, paint(f"… {left_out} more lines{hint}", GREY)]


def diff(text: str, width: int) -> list[Row]:
    """Draw a diff. A long line wraps behind the signs, so that no part of it can pass for one."""
    from rich.cells import chop_cells

    lines, rows = list(_numbered(diff_lines(text))), []
    digits = max((len(number) for number, _ in lines), default=0)
    margin = digits + 1 if digits else 0
    for number, line in lines:
        sign, colour = line[:1], {"+": GREEN, "-": RED}.get(line[:1], GREY)
        code = printable(line[1:]).expandtabs(4)
        first, *rest = chop_cells(code, max(width - margin - 1, 8)) or [""]
        rows.append(paint(number.rjust(digits).ljust(margin), GREY) + paint(sign + first, colour))
        rows += [" " * margin + paint(f"…{piece}", colour) for piece in rest]
    return rows


def _numbered(lines: list[str]) -> Iterator[tuple[str, str]]:
    """Give each line its number: in the old file if it is removed, and otherwise in the new."""
    old = new = removed = 0  # `removed` counts the lines that were removed in a row.
    is_known = False
    for at, line in enumerate(lines):
        sign = line[:1]
        if line.startswith("@@"):
            if hunk := _HUNK.match(line):
                old, new = int(hunk[1]), int(hunk[2])
            is_known = bool(hunk)
            if at:
                yield "", "⋮"
        elif not is_known or sign not in ("+", "-", " "):
            yield "", line
        elif cut := _CUT_REMOVAL.fullmatch(line):
            old += int(cut[1]) - removed
            yield "", line
        else:
            yield str(old if sign == "-" else new), line
            old, new = old + (sign != "+"), new + (sign != "-")
        removed = removed + 1 if sign == "-" else 0


def clip(line: str, width: int) -> str:
    line = printable(line[: width * 8]).expandtabs(4)
    if line.isascii():
        return line if len(line) <= width else line[: width - 1] + "…"
    from rich.cells import cell_len, set_cell_size

    return line if cell_len(line) <= width else set_cell_size(line, width - 1) + "…"


def _first(rows: list[Row], count: int, hint: str) -> list[Row]:
    if len(rows) <= count + 1:
        return rows
    return [*rows[:count], paint(f"… {len(rows) - count} more lines{hint}", GREY)]


def _is_text(value: Any) -> bool:
    parts = value if isinstance(value, list) and value else [value]
    return all(isinstance(part, str) for part in parts)


def _brief(value: Any) -> str:
    if isinstance(value, list) and _is_text(value):
        value = " · ".join(value)
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 200)
