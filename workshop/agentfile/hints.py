"""Suggests what an author meant: a misspelt name, or a habit from Python or JavaScript.

Patterns are matched against masked code, in which a string is `"___"` and a comment is only `--`.
They are compiled when they are needed, which a right program's launch never does.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from workshop.agentfile.agent import Block
from workshop.agentfile.lua_names import BlockNames, masked, misused_result
from workshop.lua import syntax_error
from workshop.types import errors

_START = r"^[ \t]*+"
_STATEMENT = rf"(?:{_START}|(?:\b(?:then|do|else)|[;)]) ++)"
_LINE = r"[^\n]{0,200}"
_STRING = r'"[_\d]*+"'
_TEXT = r'"\d*+_[_\d]*+"'  # a string that is no number
_NOT_AFTER_KEYWORD = "".join(
    rf"(?<!\b{word})" for word in ("and", "or", "not", "if", "elseif", "while", "until", "return")
)
_OPERAND = r"(?:[=(,]|\.\.|\breturn) *+"  # It comes before a string that is no call's argument.
_VALUE = r"""[\w")\]}]"""  # the last character of an expression

_COMMENT = "a comment starts with --"
_FORMAT = "write ('%s has %d'):format(name, count), or join the parts with .."
_JOIN = "join text with .., as in 'a' .. b; + only adds numbers"
_FOR_EACH = "write `for _, value in ipairs(list) do`, or `for key, value in pairs(t) do`"
_FOR_COUNT = "write `for i = 1, n do`, which includes n"
_LENGTH = "write #x for the length of a list or of text"
_FROM_ONE = "lists start at 1: the first is list[1], and the last is list[#list]"
_FUNCTION = "write `function(x) return x + 1 end`"
_CHOICE = "write `test and a or b`, or an `if` where a may be nil or false"
_SECOND_VALUE = "gsub also returns a count; drop it with parentheses, as in (s:gsub(a, b))"
_NULL = "write nil, or json.null for a null in JSON"
_NO_TRY = "there is no try: write `local ok, result = pcall(function() ... end)`"
_NOT_THE_VALUE = (
    "a result of fanout is a table, so it is always true and never equals text or a number; use "
    "its .value, which is what the arm returned"
)
_NO_AWAIT = "a call waits by itself, so leave out async and await; fanout runs calls side by side"

# Lua can't compile these. The first in the code is named, and of two in one place, the first here.
SYNTAX = (
    (r"!==?", "write ~= for 'is not equal'"),
    (r"===", "write == for 'is equal'"),
    (r"\+\+|" + _START + r"[\w.]++--", "there is no ++ or --: write x = x + 1"),
    (r"(?:[-+*/%|&]|\.\.)=", "there is no += or the like: write x = x + 1, or s = s .. 'more'"),
    (r"&&", "write `and` for &&"),
    (r"\|\||\?\?", "write `or` for || and ??"),
    (r"\?\.", "there is no ?.: write `a and a.b`"),
    (r"\?", _CHOICE),
    (r"!", "write `not` for !"),
    (r"\*\*", "write ^ for a power"),
    (r"=>|\blambda\b *+[\w, ]*+:", _FUNCTION),
    (r"`", f"there are no template strings: {_FORMAT}"),
    (r"[‘’“”„«»]", "write straight quotes, ' or \", in place of curly ones"),
    (r'"""', "write text of several lines between [[ and ]]"),
    (r"/\*", "write a long comment between --[[ and ]]"),
    (rf"{_START}(?://|#)|; *+//|(?:[,{{]|\b(?:then|do|else)) *+//", _COMMENT),
    (rf"{_VALUE}{_NOT_AFTER_KEYWORD} ++#|[,{{] *+# ", _COMMENT),
    (r" // *+\w++ ++(?!(?:and|or|then|do|end|else)\b)[A-Za-z]++(?! *[=(.])", _COMMENT),
    (
        r"(?:(?:[=(]|\breturn) *+)?\[[^\]\n]{1,200}\bfor [\w, ]+ in\b",
        f"there are no comprehensions: {_FOR_EACH}",
    ),
    (r"(?<=[\w)\]])\[[^\[\]\n(]{0,40}:[^\[\]\n(]{0,40}\]", "for a slice of text write s:sub(1, 3)"),
    (
        r"(?:[=(]|\b(?:return|in|or|and)) *+\[|[{,]\s*+\[[^\[\]\n]*+\](?! *+=)",
        "write a list in braces, as in { 1, 2 }; json.array() is an empty one",
    ),
    (
        rf"[{{,]\s*+(?:\w++ *+:(?! *+\w++ *+[(\"{{])|\w++: |{_STRING} *+[:=](?!=))",
        "write a table as { name = 1 }, or { ['any key'] = 1 }",
    ),
    (
        rf"{_STATEMENT}continue\b(?! *+[=(.,])",
        "write `goto continue`, and `::continue::` last in the loop",
    ),
    (r"\belif\b", "write `elseif`"),
    (rf"{_START}(?:async )?def +\w", "write `local function name(a, b) ... end`"),
    (rf"{_STATEMENT}(?:const|let|var) ++[\w{{\[]", "write `local name = value`"),
    (r"\b(?:async|await) ++\w", _NO_AWAIT),
    (
        rf"{_STATEMENT}(?:try *+[:{{]|except\b{_LINE}:|try$)|\}} *+catch\b",
        _NO_TRY,
    ),
    (rf"{_STATEMENT}(?:raise|throw) ++\w", "write error('why')"),
    (
        rf"{_START}(?:import ++[\w{{*]|from ++[\w.]++ import\b)",
        "write `local csv = require 'csv'`; json, models, tools and store need no import",
    ),
    (rf"{_START}class ++\w", "there are no classes: use a table of values and functions"),
    (
        rf"{_START}(?:switch *+\({_LINE}\{{|match {_LINE}:$)",
        "write `if ... elseif ... else ... end`",
    ),
    (rf"{_START}pass *+$", "leave out `pass`: a block may be empty"),
    (rf"{_START}(?:del|delete) ++\w", "write t.key = nil, or table.remove(list, position)"),
    (rf"\bfor *+\({_LINE}\b(?:of|in)\b|\bfor ++\w++ ++of\b", _FOR_EACH),
    (rf"\bfor *+\(|\bfor\b{_LINE}\bin range\(", _FOR_COUNT),
    (rf"{_START}for\b{_LINE}: *+(?:--)? *+(?<!::)$", f"{_FOR_EACH}, and close it with `end`"),
    (rf"{_VALUE} is (?:not )?\w", "write == nil or ~= nil"),
    (
        r"\b(?:if|elseif|while|return)\b(?:(?!\bfor\b)[^\n]){0,200} in\b",
        "test for a key with t[key] ~= nil, and for text with s:find(part, 1, true)",
    ),
    (
        rf"{_START}(?:if|elseif|else|while|(?:local )?function)\b{_LINE}(?<!:): *+(?:--)? *+$"
        rf"|\b(?:if|while) *+\((?:(?!\b(?:then|do)\b)[^\n]){{0,200}}\) *+\{{|\belse *+[{{:](?!:)"
        r"|\bfunction\b[ \w.:]*+\([^()]*+\) *+\{",
        "write `if x then ... end`, `while x do ... end` and `function f() ... end`",
    ),
    (
        r"(?:[^=~<>\n]=|\breturn) (?:(?!\b(?:then|do|function)\b)[^\n]){1,200}"
        r" if (?:(?!\bthen\b)[^\n]){1,200} else\b",
        _CHOICE,
    ),
    (r"\bfunction\b[ \w.:]*+\([\w, ]*+=", "give a default in the body, as in `size = size or 10`"),
    (r"\b(?:if|elseif|while) ++[\w.]++ *+=(?!=)", "write == to compare"),
    (
        rf"[\w.:]\((?:(?:[\w.]++|{_STRING}), *+)*+\w++ *+=(?!=)",
        "pass named values in a table, as in f(text, { size = 10 })",
    ),
    (rf"{_OPERAND}{_STRING}\.join\(", "write table.concat(list, ', ')"),
    (rf"{_OPERAND}{_STRING}\.format\(", _FORMAT),
    (rf"{_OPERAND}{_STRING}[.:]\w", "put the string in parentheses, as in ('a'):upper()"),
)

# Lua's own complaints, where no pattern above has explained them.
SYNTAX_ERRORS = (
    (r"unfinished string", r"[‘’“”]", "close it with a straight quote, not a curly one"),
    (r"unfinished string", "", "for text of several lines, use [[ and ]]"),
    (r"invalid escape", "", r"patterns write %d, %s and %. for \d, \s and \.; a backslash is \\"),
    (r"'end' expected", r"\belse +if\b", "write `elseif` as one word"),
    (r"'end' expected", "", "each if, for, while and function needs an `end`"),
    (r"assign to const", r"\bfor\b", "a loop's variable is read-only; copy it to a local"),
)

CONSTANTS = {
    **dict.fromkeys(("True", "TRUE"), "write true"),
    **dict.fromkeys(("False", "FALSE"), "write false"),
    **dict.fromkeys(("None", "null"), _NULL),
    "undefined": "write nil",
    "await": _NO_AWAIT,
}

GLOBALS = {
    "f": f"there are no f-strings: {_FORMAT}",
    "len": _LENGTH,
    "range": _FOR_COUNT,
    **dict.fromkeys(("enumerate", "Object"), _FOR_EACH),
    **dict.fromkeys(("str", "String", "repr"), "write tostring(x), or json.encode(t) for a table"),
    **dict.fromkeys(("float", "Number", "parseFloat"), "write tonumber(x)"),
    **dict.fromkeys(("int", "parseInt"), "write math.floor(tonumber(x))"),
    **dict.fromkeys(("isinstance", "typeof"), "write type(x) == 'string'"),
    **{name: f"write math.{name}" for name in ("abs", "min", "max")},
    "round": "write math.floor(x + 0.5), or ('%.2f'):format(x)",
    "sum": "add up in a loop",
    "sorted": "write table.sort(list), which sorts in place",
    **dict.fromkeys(("dict", "set", "Array"), "lists, dictionaries and sets are all tables: {}"),
    "open": "write store.read(path), or tools.call('read', { path = path })",
    "console": "write print(x)",
    "JSON": "write json.encode and json.decode",
    "Math": "write math, in lower case",
    **dict.fromkeys(("re", "RegExp"), "write s:match, s:gmatch or s:gsub, which take Lua patterns"),
    **dict.fromkeys(("asyncio", "Promise"), _NO_AWAIT),
    **dict.fromkeys(("try", "catch"), _NO_TRY),
    **dict.fromkeys(("raise", "throw", "Exception", "Error"), "write error('why')"),
    "import": "write `local csv = require 'csv'`",
}

_FIND = "write s:find(part, 1, true) for text, or loop over a list"
_FOR_TEXT = "after `local text = require 'text'`"

# Functions that Lua has, though not as members of a value.
NOT_MEMBERS = {
    **{name: f"write table.{name}(list, ...)" for name in ("insert", "remove", "sort", "concat")},
    **{
        name: f"call a method of text with a colon, as in s:{name}(...)"
        for name in ("upper", "lower", "find", "match", "gmatch", "gsub", "sub", "rep", "format")
    },
}

METHODS = {
    **dict.fromkeys(("append", "push"), "write table.insert(list, value)"),
    "pop": "write table.remove(list)",
    "shift": "write table.remove(list, 1)",
    "extend": "write table.move(more, 1, #more, #list + 1, list)",
    "join": "write table.concat(list, ', ')",
    **dict.fromkeys(("length", "size"), _LENGTH),
    **dict.fromkeys(("items", "keys", "values", "entries", "forEach", "map", "filter"), _FOR_EACH),
    "get": "write `t[key] or default`",
    "split": f"write text.split(s, ',') {_FOR_TEXT}",
    "splitlines": f"write text.lines(s) {_FOR_TEXT}",
    **dict.fromkeys(("strip", "trim", "lstrip", "rstrip"), f"write text.trim(s) {_FOR_TEXT}"),
    **dict.fromkeys(("replace", "replaceAll"), "write (s:gsub(pattern, new)); %. matches a dot"),
    **dict.fromkeys(("startswith", "startsWith"), "write s:sub(1, #start) == start"),
    **dict.fromkeys(("endswith", "endsWith"), "write s:sub(-#ending) == ending"),
    **dict.fromkeys(("includes", "contains", "indexOf"), _FIND),
    **dict.fromkeys(("slice", "substring"), "write s:sub(first, last), counting from 1"),
    "toUpperCase": "write s:upper()",
    "toLowerCase": "write s:lower()",
    "toString": "write tostring(x)",
    **dict.fromkeys(("round", "toFixed"), GLOBALS["round"]),
    **dict.fromkeys(("dumps", "stringify"), "write json.encode(value)"),
    **dict.fromkeys(
        ("loads", "parse"), "write decode, as in json.decode(text) or csv.decode(text)"
    ),
}

# The errors in which a habit ends when the code runs.
RUN_ERRORS = (
    (r"attempt to call a (?:table|string) value \(for iterator", _FOR_EACH),
    (r"attempt to add a 'string'|attempt to add a '\w+' with a 'string'", _JOIN),
    (r"attempt to mod a 'string'", _FORMAT),
    (r"attempt to mul a 'string'", "write s:rep(3) to repeat text, or tonumber(s)"),
    (r"nil value \(field '(?:integer index|\?)'\)", f"no value is at that position; {_FROM_ONE}"),
    (r"nil value \(field '(?:length|size)'\)", _LENGTH),
    (r"attempt to concatenate a table", "write json.encode(t), or table.concat(list, ', ')"),
    (r"attempt to concatenate a boolean", "write tostring(x)"),
    (r"format' \(number has no integer", "%d takes a whole number: write %.2f, or math.floor(x)"),
    (r"attempt to compare (?:string with number|number with string)", "write tonumber(text)"),
    (r"attempt to compare (?:boolean with number|number with boolean)", "write a < b and b < c"),
    (r"bitwise operation on a boolean", "write `and` and `or` for & and |"),
    (r"to '\w+' \(string expected, got no value\)", "a method of text needs a colon: s:upper()"),
    (r"to 'i?pairs' \(table expected, got string\)", "split text first, or json.decode it"),
    (r"#2 to 'insert' \(number expected, got string\)|base out of range", _SECOND_VALUE),
)


class Trap(NamedTuple):
    """Code that compiles and then does something else than its author meant.

    `needs` must be somewhere in the file and `unless` nowhere. In both, NAME is the first group.
    """

    pattern: str
    advice: str
    needs: str = ""
    unless: str = ""
    is_certain: bool = True


_NAME = r"(?<![\w.:])(\w++)"
IS_LITERAL = rf"(?<![\w.])(?<![,{{] )NAME *= *(?:\{{|{_STRING}(?! *[=~<>])|json\.array\b)"
_IS_SEQUENCE = rf"{IS_LITERAL}|(?:#|\bipairs\(|\btable\.\w+\()NAME\b(?![.\[])"
_GIVES_LIST = (
    r"(?:(?:json|csv)\.decode|text\.(?:split|lines|chunks)|store\.glob|fanout|list_from_section)\b"
)
_HAS_OWN_KEYS = r"\[ *(?:0|-1) *\] *=(?!=)|\bNAME\[(?!#)[^\n]{1,80}?\] *=(?!=)|\bsetmetatable\b"
_LAST_GSUB = r"[\w.\[\]]++(?::\w++\([^()\n]*+\))*:gsub\([^()\n]*+\) *+\)"

TRAPS = (
    Trap(rf"\+ *+{_TEXT}|{_OPERAND}{_TEXT} *+\+", _JOIN),
    Trap(rf"{_OPERAND}{_TEXT} *+%", _FORMAT),
    # It divides by a global that is named nowhere else.
    Trap(
        r"// *+(?!item\b)([A-Za-z]\w*+) *+$",
        _COMMENT,
        unless=r"(?s)\bNAME\b.*\bNAME\b",
    ),
    Trap(
        rf"\bin ++{_NAME} ++do\b",
        _FOR_EACH,
        needs=rf"{IS_LITERAL}|\bNAME *= *{_GIVES_LIST}",
        unless=r"\bsetmetatable\b|\bfunction +NAME\b"
        rf"|\bNAME *= *+(?!\{{|\"|json\.array|{_GIVES_LIST})",
    ),
    Trap(
        rf"\bfor [\w, ]+ in *+(?:\{{|{_GIVES_LIST} *+\([^()]*+\) do\b|var\.[\w.]++ do\b)", _FOR_EACH
    ),
    Trap(
        r"\bfor ++(?!(?:\w|_\w*|at|idx|index|position|number)\b)(\w++) in ipairs\b",
        "the first variable of ipairs is the position: write `for _, value in ipairs(list) do`",
        unless=r"\[NAME\b",
        is_certain=False,
    ),
    Trap(rf"{_NAME}\[(?:0|-1)\]", _FROM_ONE, needs=_IS_SEQUENCE, unless=_HAS_OWN_KEYS),
    Trap(r"\b(\w++)\)?\[(?:0|-1)\]", _FROM_ONE, unless=_HAS_OWN_KEYS, is_certain=False),
    Trap(r"\bfor (\w++) *= *0, *#\w+(?: *- *1)? do\b", _FROM_ONE, r"\[NAME\]", is_certain=False),
    Trap(rf"{_NAME}\.length\b(?!\()", _LENGTH, needs=_IS_SEQUENCE, unless=r"\blength *=(?!=)"),
    Trap(r"(?<![\w.])(prose)\.length\b", _LENGTH, unless=r"\bNAME *=(?!=)"),
    Trap(r"[=~]= *+\{ *+\}", "tables are equal only to themselves: test `next(t) == nil`"),
    Trap(
        r"\b(?:if|while|elseif) (?:not )?#[\w.]++ (?:then|do)\b",
        "0 counts as true: write #x > 0, or #x == 0",
    ),
    Trap(
        rf"\bnot [\w.]++ *+[=~]= *+(?:\d|{_STRING})",
        "`not a == b` means (not a) == b: write a ~= b",
    ),
    Trap(rf"\b(?:tonumber\(|store\.read\(|table\.insert\([\w.]++, *+){_LAST_GSUB}", _SECOND_VALUE),
    Trap(
        r"(?:^[ \t]*+(?:local )?\w++, *+_, *+\w++ *= *)tasks\.(?:when|join)_any\b",
        "the task may have failed: look at the second value, `ok`",
        is_certain=False,
    ),
)

_MOST_MATCHES = 50  # Each match is judged by a search of the whole file.


def syntax_fault(code: str, first_line: int) -> tuple[int, str] | None:
    """Return the line and message of the code's first syntax error, with Lua's way to write it."""
    if not (fault := syntax_error(code, first_line)):
        return None
    line, message = fault
    # Lua may notice a habit only some lines later, but never before it.
    source = "\n".join(code.split("\n")[: line - first_line + 1])
    text = masked(source)
    searches = [(re.search(pattern, text, re.M), advice) for pattern, advice in SYNTAX]
    if habits := [(found.start(), found[0], advice) for found, advice in searches if found]:
        start, written, advice = min(habits, key=lambda habit: habit[0])
        found_on = first_line + text.count("\n", 0, start + len(written.rstrip()))
        later = f" (Lua stops at line {line}: {message})" if found_on != line else ""
        return found_on, f"this is not Lua; {advice}{later}"
    for complaint, needs, advice in SYNTAX_ERRORS:
        if re.search(complaint, message) and re.search(needs, source):
            return line, f"{message}; {advice}"
    return fault


def code_fault(code: str, first_line: int) -> tuple[int, str] | None:
    """Return what keeps the code from being run: a syntax error, or a test that can never hold."""
    if fault := syntax_fault(code, first_line):
        return fault
    line = misused_result(Block(code, first_line))
    return (line, _NOT_THE_VALUE) if line else None


def has(pattern: str, name: str, text: str) -> bool:
    return bool(re.search(pattern.replace("NAME", name), text))


def matches(pattern: str, blocks: list[BlockNames]) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the first matches in some blocks, each after its line."""
    found = ((code, match) for code in blocks for match in re.finditer(pattern, code.masked, re.M))
    for code, match in islice(found, _MOST_MATCHES):
        yield code.line + code.masked.count("\n", 0, match.start()), match


def traps_in(blocks: list[BlockNames], text: str) -> Iterator[tuple[int, Trap]]:
    """Yield the traps of a file, each after its line. `text` is all of its masked code."""
    for trap in TRAPS:
        for line, found in matches(trap.pattern, blocks):
            name = found[1] if found.groups() else ""
            if has(trap.needs, name, text) and not (trap.unless and has(trap.unless, name, text)):
                yield line, trap


DEFINITIONS = Path(__file__).resolve().parent.parent / "lua" / "workshop.d.lua"
_MOST_CANDIDATES = 300  # Comparing is slow, and a file may have thousands of names and faults.

# An editor knows these already, so the definitions leave them out.
STANDARD = (
    *("string", "table", "math", "utf8", "assert", "error", "pcall", "xpcall", "getmetatable"),
    *("setmetatable", "ipairs", "pairs", "next", "select", "tonumber", "tostring", "type"),
    *("print", "_G", "_VERSION"),
)
MODULES = ("csv", "text", "markdown", "date")
STRING_METHODS = (
    *("byte", "find", "format", "gmatch", "gsub", "len", "lower", "match", "rep", "reverse", "sub"),
    "upper",
)
_INSTEAD = {
    "io": "use store, print or user_input",
    "os": "use time.now, time.sleep or the bash tool",
    "coroutine": "use tasks.spawn",
    "unpack": "use table.unpack",
    **dict.fromkeys(("load", "loadfile", "dofile"), "share code in a `lua shared` block"),
}

_DECLARATION = (
    r"(?m)^---@class (?P<type>\w+)"
    r"|^---@field (?P<field>\w+)"
    r"|^(?:function )?(?:(?P<owner>\w+)[.:])?(?P<name>\w+)(?:\(| =)"
)
_MISSING = (
    r"attempt to \w+ a nil value \((?P<kind>global) '(?P<name>\w+)'\)"
    r"|attempt to call a nil value \((?P<member>field|method) '(?P<called>\w+)'\)"
    r"|(?P<owner>unknown sys|model handle has no) field '(?P<field>\w+)'"
)


@cache
def api() -> dict[str, list[str]]:
    """List the members of each global and of each type, such as Messages. "" has the globals."""
    names: dict[str, list[str]] = {"": list(STANDARD)}
    latest_type = ""
    for found in re.finditer(_DECLARATION, DEFINITIONS.read_text(encoding="utf-8")):
        if found["type"]:
            latest_type = found["type"]
        elif found["field"]:
            names.setdefault(latest_type, []).append(found["field"])
        else:
            names.setdefault(found["owner"] or "", []).append(found["name"])
    return names


def closest(word: str, known: Iterable[str]) -> str | None:
    """Find a close name. The cutoff is strict, since some short name always comes near."""
    return errors.closest(word[:80], islice(known, _MOST_CANDIDATES), cutoff=0.75)


def nearest(word: str, known: Iterable[str], prefix: str = "") -> str:
    close = closest(word, known)
    return f"; did you mean '{prefix}{close}'?" if close else ""


def for_global(name: str, own: Iterable[str] = ()) -> str:
    if name in _INSTEAD:
        return f"; the sandbox has no {name}: {_INSTEAD[name]}"
    if name in GLOBALS:
        return f"; {GLOBALS[name]}"
    if name in MODULES:
        return f"; for the module, write local {name} = require '{name}'"
    return nearest(name, [*api()[""], *own])


def for_script_error(message: str) -> str:
    """Return the hint for code that a model wrote, which has fewer names than an agent."""
    found = re.search(r"\(global '(\w+)'\)", message)
    name = found[1] if found else ""
    if name in CONSTANTS:
        return f"; {CONSTANTS[name]}"
    if name in api()[""] or name in ("io", "os", "coroutine", "open", "load"):
        return f"; a script has no {name}, and reaches the outside only through its tools"
    return for_error(message)


def for_error(message: str) -> str:
    """Return a hint to add to the message of a Lua error, or an empty text."""
    for pattern, advice in RUN_ERRORS:
        if re.search(pattern, message):
            return f"; {advice}"
    found, names = re.search(_MISSING, message), api()
    if not found:
        return ""
    if found["kind"]:
        return "" if found["name"] in names[""] else for_global(found["name"])
    if found["owner"]:
        known = names["sys" if "sys" in found["owner"] else "Model"]
        return "" if found["field"] in known else nearest(found["field"], known)
    # Lua names the member, but not the table that lacked it.
    if instead := (METHODS | NOT_MEMBERS).get(found["called"]):
        return f"; {instead}"
    if found["member"] == "method":
        methods = [*names["Messages"], *names["Channel"], *names["Worktree"], *STRING_METHODS]
        return "" if found["called"] in methods else nearest(found["called"], methods, ":")
    owners = {member: owner for owner in names[""] for member in names.get(owner, ())}
    close = closest(found["called"], owners)
    return f"; did you mean '{owners[close]}.{close}'?" if close else ""
