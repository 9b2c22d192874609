"""Reads the frontmatter, checks its keys, and turns them into the fields of an `Agent`.

Its tree keeps each value's line, and its text as typed: `no`, `on` and `2024-01-01` stay text
until a key asks for another type.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import yaml
from frontmatter.default_handlers import SafeLoader, YAMLHandler
from msgspec import Struct
from msgspec.structs import replace

from workshop.agentfile.agent import MOST_FAULTS, Arg, Capability, FaultList, Role, StoreFile
from workshop.agentfile.arguments import TYPES, from_text
from workshop.types.errors import did_you_mean
from workshop.util.text import one_line

MAX_DEPTH = 32
MAX_VALUES = 20_000  # with aliases expanded

_STANDARD_TAG = "tag:yaml.org,2002:"
_OPENING = re.compile(r"\s*---[ \t\xa0]*\n")
_DELIMITER = re.compile(r"^[ \t]*---[ \t\xa0]*$", re.M)
_FLUSH_DELIMITER = re.compile(r"^---[ \t\xa0]*$", re.M)
_BLOCK_TEXT = re.compile(r":[ \t]+[|>][-+\d]{0,2}[ \t]*$", re.M)
# This is a line's indent, and the space after its dash or its key. Web pages paste U+00A0 there.
_SPACING = re.compile(r"^[ \t\xa0]*(-[ \xa0]+)?([\w-]+:[ \xa0]+)?", re.M)
# A key that may hold free text, with its value and the deeper lines that continue it.
_FREE_TEXT = re.compile(
    r"^(?P<key>(?P<indent> *)(?:description|name|argument-hint) *:[ \t]+|[\w-]+:[ \t]+(?![\[{]))"
    r"(?P<text>\S.*(?:\n(?(indent)(?P=indent)) +(?![a-z_]+:\s)\S.*)*)",
    re.M,
)

PROSE_KEYS = ("name", "description", "model", "tools", "max_tool_iterations")
SCRIPT_KEYS = (
    *("name", "description", "promptforge", "store", "max_tool_iterations", "input", "output"),
    *("capabilities", "plugins", "tools", "models", "args"),
)
KEYWORDS = ("thinking", "no-thinking", "frontier", "fast", "small", "creative", "chat")
SHORT_PACKS = ("web", "user-input")

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_SEGMENT = re.compile(r"[a-z0-9._-]+")
_OFFERED = re.compile(r"(?:[^,\s(]|\([^()]*\)|\()+")  # Bash(git add:*) is one name

RUNVIL = (
    "`runvil` marks another dialect, the successor of PromptForge's, which Workshop does not run; "
    "rewrite the file for `promptforge: 0` (see `workshop docs language`)"
)
NO_TOOLS = (
    "this agent has no tools, though the assistant that it was written for would give it all; "
    "add a line such as `tools: read, grep, find, edit, bash`, or `tools: []` for none"
)
LUA_IS_TEXT = (
    "`{key}` makes this file a chat, so its Lua is only text; to run it, remove that key and use "
    "tools.add or models.use; to quote it with no warning, fence it with four backticks"
)
# Only the agent and skill files of other assistants have these keys.
FOREIGN_KEYS = (
    *("allowed-tools", "argument-hint", "color", "disallowedTools", "handoffs", "license"),
    *("mode", "permissionMode"),
)
FOREIGN_MODELS = ("inherit", "sonnet", "opus", "haiku")


class Node(Struct, frozen=True):
    line: int  # of its key, if it has one
    value: "Value"
    count: int = 1  # of the values in it, itself included


Value = str | list[Node] | dict[str, Node] | None


def split(source: str, report: FaultList) -> tuple[dict[str, Node], str, int]:
    """Return the frontmatter's keys, the body, and the line on which the body starts."""
    opening = _OPENING.match(source)
    if not opening:
        return {}, source, 1
    line = opening[0].count("\n")
    rest = source[opening.end() :]
    closing = _DELIMITER.search(rest)
    if not closing:
        report.fault(line, "the frontmatter is never closed; end it with a line of ---")
        return {}, rest, line + 1
    # Inside `key: |` text, an indented --- is part of the text.
    in_text = _BLOCK_TEXT.search(rest, 0, closing.start()) and _FLUSH_DELIMITER.search(rest)
    handler = YAMLHandler(_FLUSH_DELIMITER if in_text else _DELIMITER)
    header, body = handler.split("---\n" + rest)
    return _read(header, line, report), body[1:], line + header.count("\n") + 1


_ABSENT = Node(0, None)

Keys = dict[str, Node]


def chat_key(keys: Keys) -> str | None:
    """Return the key, if any, which shows that a file is a chat whatever its body holds."""
    if any(key in SCRIPT_KEYS and key not in PROSE_KEYS for key in keys):
        return None
    if isinstance(keys.get("tools", _ABSENT).value, str | list):
        return "tools"
    return next((key for key in keys if key == "model" or key in FOREIGN_KEYS), None)


def prose_fields(keys: Keys, report: FaultList) -> dict[str, Any]:
    """Read the fields of a file with no Lua. Faults only warn, so other assistants' files run."""
    read = _Reader(report, lenient=True)
    given = read.record(Node(1, keys), "the frontmatter", PROSE_KEYS)
    tools = given["tools"]
    if isinstance(tools.value, dict):  # name: true
        names = [name for name, on in tools.value.items() if read.typed(on, name, "boolean")]
    else:
        names = [read.text(item, "a tool") for item in read.items(tools)]
    model = read.text(given["model"], "model").strip()
    if "tools" not in keys and (keys.keys() & FOREIGN_KEYS or model.lower() in FOREIGN_MODELS):
        report.warn(1, NO_TOOLS)
    return {
        **read.common(given),
        "model": None if model.lower() in ("", "inherit") else model,
        "offered": tuple(dict.fromkeys(_OFFERED.findall(",".join(names).lower()))),
    }


def script_fields(keys: Keys, report: FaultList) -> dict[str, Any]:
    """Read the fields of a file that has Lua."""
    read = _Reader(report)
    given = read.record(Node(1, keys), "the frontmatter", SCRIPT_KEYS)
    version = given["promptforge"]
    if "promptforge" in keys and version.value != "0":
        read.wrong(version, "promptforge", "0, the one version that Workshop runs")
    files = {key: read.store_file(given[key], key) for key in ("input", "output")}
    store = read.choice(given["store"], "store", ("agent", "run"))
    args = {name: read.arg(node, name) for name, node in read.named(given["args"], "args")}
    return {
        **read.common(given),
        **files,
        "store": store or ("run" if any(files.values()) else None),
        "capabilities": read.capabilities(
            [*read.items(given["capabilities"]), *read.items(given["plugins"])]
        ),
        "tools": {
            alias: read.identifier(node, f"tools.{alias}", "promptforge/web/fetch")
            for alias, node in read.named(given["tools"], "tools")
        },
        "roles": {
            label: read.role(node, label) for label, node in read.named(given["models"], "models")
        },
        "args": None if given["args"].value is None else args,
    }


class _Reader:
    """Each method reports what is wrong with its node and returns a stand-in, to read on."""

    def __init__(self, report: FaultList, lenient: bool = False) -> None:
        self.report = report
        self.lenient = lenient
        self.complain = report.warn if lenient else report.fault

    def wrong(self, node: Node, what: str, wanted: str, hint: str = "") -> None:
        if isinstance(node.value, str):
            found = f"'{one_line(node.value, 40)}'"
        elif node.value is None:
            found = "empty"
        else:
            found = "a list" if isinstance(node.value, list) else "a map"
        self.complain(node.line, f"{what} must be {wanted}, not {found}{hint}")

    def text(self, node: Node, what: str) -> str:
        if isinstance(node.value, list | dict):
            self.wrong(node, what, "text", "; put it in quotes")
            return ""
        return node.value or ""

    def typed(self, node: Node, what: str, type: str) -> Any:
        if node.value is None:
            return None
        value = from_text(node.value, type) if isinstance(node.value, str) else None
        if value is None:
            self.wrong(node, what, TYPES[type])
        return value

    def count(self, node: Node, what: str, most: int) -> int | None:
        value = from_text(node.value, "integer") if isinstance(node.value, str) else None
        if isinstance(value, int) and 1 <= value <= most:
            return value
        if node.value is not None:
            self.wrong(node, what, f"a whole number from 1 to {most}")
        return None

    def choice(self, node: Node, what: str, choices: Collection[str]) -> str | None:
        word = node.value.strip().lower() if isinstance(node.value, str) else ""
        if word in choices:
            return word
        if node.value is not None:
            self.wrong(node, what, "one of " + ", ".join(choices), did_you_mean(word[:80], choices))
        return None

    def items(self, node: Node) -> list[Node]:
        """A lone value counts as a list of one."""
        if node.value is None:
            return []
        return node.value if isinstance(node.value, list) else [node]

    def record(
        self, node: Node, what: str, known: Collection[str], required: Collection[str] = ()
    ) -> Keys:
        """Return a node for each `known` key, whether it is there or not."""
        if not isinstance(node.value, dict | None):
            self.wrong(node, what, "a map with the keys " + ", ".join(known))
            return dict.fromkeys(known, _ABSENT)
        keys = node.value or {}
        for key in [key for key in keys if key not in known][: MOST_FAULTS + 1]:
            hint = did_you_mean(key[:80], known) or "; the keys are " + ", ".join(known)
            if self.lenient and key in SCRIPT_KEYS and key != "models":
                hint = "; it needs a lua block to act on"
            elif key == "runvil":
                hint = f"; {RUNVIL}"
            elif key == "model" and known is SCRIPT_KEYS:
                hint = "; in a file with Lua, pick one with models.use(ID)"
            verdict = "is ignored" if self.lenient else "is unknown"
            self.complain(keys[key].line, f"the key '{one_line(key)}' in {what} {verdict}{hint}")
        for key in required:
            if keys.get(key, _ABSENT).value is None:
                self.complain(node.line, f"{what} needs a value for '{key}'")
        return {key: keys.get(key, _ABSENT) for key in known}

    def named(self, node: Node, what: str) -> Iterator[tuple[str, Node]]:
        if not isinstance(node.value, dict | None):
            hint = "; in a file with Lua, offer a host tool with tools.add('read')"
            self.wrong(node, what, "a map of `name: value`", hint if what == "tools" else "")
            return
        for name, member in (node.value or {}).items():
            if _NAME.fullmatch(name):
                yield name, member
            else:
                rule = "a letter and then up to 63 letters, digits, _ or -"
                self.wrong(Node(member.line, name), f"a name in {what}", rule)

    def common(self, keys: Keys) -> dict[str, Any]:
        """Read the fields that an agent has with or without Lua."""
        fields: dict[str, Any] = {
            key: self.text(keys[key], key).strip() for key in ("name", "description")
        }
        key = "max_tool_iterations"
        rounds = self.count(keys[key], key, 1000)
        return fields | ({key: rounds} if rounds else {})

    def identifier(self, node: Node, what: str, example: str) -> str:
        parts = node.value.split("/") if isinstance(node.value, str) else [""]
        length = example.count("/") + 1
        if parts[0] in SHORT_PACKS and len(parts) == length - 1:
            parts.insert(0, "promptforge")
        if len(parts) != length or not all(map(_SEGMENT.fullmatch, parts)):
            self.wrong(node, what, f"a lower-case id such as {example}")
        return "/".join(parts)

    def capabilities(self, nodes: list[Node]) -> tuple[Capability, ...]:
        optional: dict[str, bool] = {}
        for node in nodes:
            keys = {"ref": node, "optional": _ABSENT}
            if isinstance(node.value, dict):
                keys = self.record(node, "a capability", ("ref", "optional", "config"), ["ref"])
                if keys["ref"].value is None:
                    continue
            ref = self.identifier(keys["ref"], "a capability", "promptforge/web")
            spare = self.typed(keys["optional"], "optional", "boolean")
            optional[ref] = optional.get(ref, True) and bool(spare)
        return tuple(Capability(*pair) for pair in optional.items())

    def store_file(self, node: Node, what: str) -> StoreFile | None:
        if node.value is None:
            return None
        fields = ("path", "description")
        keys = self.record(node, what, fields, required=fields)
        return StoreFile(*(self.text(keys[key], f"{what}.{key}") for key in fields))

    def role(self, node: Node, label: str) -> Role:
        what = f"models.{label}"
        keys = self.record(node, what, ("keywords", "min_context", "description"))
        words = self.items(keys["keywords"])
        return Role(
            tuple(filter(None, (self.choice(word, "a keyword", KEYWORDS) for word in words))),
            self.count(keys["min_context"], f"{what}.min_context", 2**32 - 1),
            self.text(keys["description"], f"{what}.description"),
        )

    def arg(self, node: Node, name: str) -> Arg:
        what = f"args.{name}"
        keys = self.record(node, what, ("type", "optional", "default", "description"), ["type"])
        type = self.choice(keys["type"], f"{what}.type", TYPES) or "string"
        return Arg(
            type,
            bool(self.typed(keys["optional"], f"{what}.optional", "boolean")),
            self.typed(keys["default"], f"{what}.default", type),
            self.text(keys["description"], f"{what}.description"),
        )


def _read(header: str, first_line: int, report: FaultList) -> dict[str, Node]:
    try:
        try:
            tree = _Tree(header, first_line)
        except yaml.YAMLError:
            header = _as_meant(header)
            tree = _Tree(header, first_line)
    except _Refused as refusal:
        report.fault(*refusal.args)
        return {}
    except yaml.YAMLError as error:
        offset, problem = _explain(error, header)
        report.fault(first_line + offset, f"the frontmatter is not valid YAML: {problem}")
        return {}
    for line, message in tree.faults:
        report.fault(line, message)
    if isinstance(tree.root.value, dict):
        return tree.root.value
    if tree.root.value is not None:
        report.fault(tree.root.line, "the frontmatter must be lines of `key: value`")
    return {}


def _explain(error: yaml.YAMLError, header: str) -> tuple[int, str]:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        # Where something was left open, its start says more than the place of giving up.
        left_open = re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if left_open and error.context_mark else error.problem_mark
        advice = "check the indentation and brackets, and quote text that has punctuation"
        return mark.line, f"{error.problem}; {advice}"
    found = yaml.reader.Reader.NON_PRINTABLE.search(header)
    return header.count("\n", 0, found.start() if found else 0), "remove the control character"


def _as_meant(header: str) -> str:
    """Fix what people type and YAML refuses: tabs that indent, and punctuation in bare text."""

    def quote(match: re.Match[str]) -> str:
        try:
            _Tree(match[0], 0)
        except yaml.YAMLError:
            return match["key"] + "'" + match["text"].rstrip().replace("'", "''") + "'"
        except _Refused:
            pass  # It is refused again, with its true line, when the whole is read.
        return match[0]

    header = _SPACING.sub(lambda spacing: spacing[0].replace("\xa0", " ").expandtabs(4), header)
    return _FREE_TEXT.sub(quote, header)


def _stray(event: yaml.Event, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


class _Refused(Exception):
    """The frontmatter is past a limit. The arguments are a line and a message."""


class _Tree:
    """Builds nodes from the parser's events, so that a limit stops it before it reads the rest."""

    def __init__(self, header: str, first_line: int) -> None:
        self.header, self.first_line = header, first_line
        self.faults: list[tuple[int, str]] = []
        self.anchors: dict[str, Node] = {}
        self.count = 0
        self.events: Iterator[yaml.Event] = yaml.parse(self.header, SafeLoader)
        self.root = Node(self.first_line, None)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                if self.count:
                    raise _stray(event, "--- must stand alone on its line")
                self.root = self.node(event, 0)

    def node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = self.first_line + (event.start_mark.line if event.start_mark else 0)
        if depth > MAX_DEPTH:
            raise _Refused(line, f"the frontmatter nests over {MAX_DEPTH} deep; flatten it")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _stray(event, "* starts an alias")
            self.spend(self.anchors[event.anchor].count, line)
            return replace(self.anchors[event.anchor], line=line)
        if not (getattr(event, "tag", None) or _STANDARD_TAG).startswith(_STANDARD_TAG):
            raise _stray(event, "! starts a tag")
        before = self.count
        self.spend(1, line)
        value: Value
        if isinstance(event, yaml.ScalarEvent):
            self.spend(len(event.value) // 100, line)  # Aliases can multiply long text too.
            blank = event.implicit[0] and event.value in ("", "~", "null", "Null", "NULL")
            value = None if blank else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.node(item, depth + 1) for item in self.members()]
        else:
            value = self.mapping(depth + 1)
        node = Node(line, value, self.count - before)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def members(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self.events), yaml.NodeEvent):
            yield event

    def mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        members = self.members()
        for event in members:
            key, value = self.node(event, depth), self.node(next(members), depth)
            name = event.value if isinstance(event, yaml.ScalarEvent) else key.value
            if not isinstance(name, str):
                self.faults.append((key.line, "a key must be a word; quote text that has braces"))
            elif name == "<<" and isinstance(value.value, dict):
                merged |= value.value
            elif name in own:
                again = f"'{one_line(name)}' is already set on line {own[name].line}; remove one"
                self.faults.append((key.line, again))
            else:
                own[name] = replace(value, line=key.line)
        return merged | own

    def spend(self, count: int, line: int) -> None:
        self.count += count
        if self.count > MAX_VALUES:
            raise _Refused(line, f"the frontmatter expands to over {MAX_VALUES} values; trim it")
