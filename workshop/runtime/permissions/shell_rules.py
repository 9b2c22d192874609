"""Matches command lines against the patterns of `bash(...)` rules, and proposes such patterns.

Lines are parsed with tree-sitter, whose grammar forgives what bash reads otherwise. So a line is
plain only if every piece of it is of a kind that is listed here, with only blanks in between.
"""

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from workshop.util.files import real_path

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

MOST_BYTES = 2**17  # Linux passes no longer line to a shell.
_MOST_PIPES = 2000  # The grammar's time and memory grow with the square of a pipeline's length.
_WORDS = {"word", "number", "raw_string", "string", "string_content", "concatenation"}
_STRUCTURE = {"program", "list", "pipeline", "subshell", "negated_command", "redirected_statement"}
_PLAIN = _WORDS | _STRUCTURE | {"command", "command_name", "comment", "file_descriptor"}
_PLAIN |= {"heredoc_redirect", "heredoc_start", "heredoc_body", "heredoc_end"}  # See `read`.
_COMMANDS = {"command", "declaration_command", "unset_command"}
_NOT_ARGUMENTS = {"file_redirect", "herestring_redirect", "variable_assignment"}
_HARMLESS_REDIRECT = r"\d?>&[12]|(\d?>>?|&>>?|<) ?/dev/null"
_BETWEEN_WORDS = r"[ \t]+(\\\n[ \t]*)*"
_QUOTED = r"""\\.|'[^']*'|"(?:[^"\\$`]|\\[^$`\n])*\""""
# The grammar takes these for blanks or joins lines at them, and bash does not.
_MISREAD = r"[\0\r\v\f]|[^ \t]\\\n|\n[ \t]*\\|(?:^|\s)\\\s(?<!\n)"
# No line of the body may even begin like the last, since bash and the grammar differ on those.
_BODY = r"\n(?P<body>(?:(?![ \t]*(?P=end))[^\n]*\n)*)(?P=end)"
_HERE_DOCUMENT_START = (
    r"""<< ?(?P<quote>['"]?)(?P<end>\w+)(?P=quote)( 2>&1| (\||&&) [\w |&.-]*\w)?""" + _BODY
)
_HERE_STRING = r""""\$\(cat << ?(['"])(?P<end>\w+)\1""" + _BODY + r'\n[ \t]*\)"'
_SIMPLE_BRACKETS = r"""(?<!\\)\([^()'"`\\#\n]*\)"""

_BREAK = "\0"  # It stands between words, since no word can hold it.
_DEEPEST = 4  # shells within shells
_MOST_CACHED = 4096  # patterns
_SHELLS = {"bash", "sh", "zsh", "dash", "eval", "trap", "watch"}
_WRAPPERS = {
    *("builtin", "command", "coproc", "doas", "env", "exec", "find", "nice", "nohup", "setsid"),
    *("stdbuf", "sudo", "time", "timeout", "watch", "xargs"),
}
_GIT_OPTIONS_WITH_VALUE = {"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"}
# A saved rule lets the arguments vary only after these. For any other, it is the exact command.
_CHECKERS = {"eslint", "jest", "ls", "mypy", "pyright", "pytest", "ruff", "tsc", "vitest", "wc"}
_WITH_SUBCOMMANDS = {
    *("bun", "cargo", "dotnet", "git", "go", "gradle", "just", "make", "mvn", "npm", "pnpm"),
    *("pip", "pip3", "poetry", "uv", "yarn"),
}
_INTERPRETERS = r"python[\d.]*|node|deno|npx|ruby|perl|php|Rscript|lua|rg|tox|cc|gcc|javac|uvx"
_OPEN_ENDED = {"run", "exec", "dlx", "x", "tool", "config"}  # What follows decides what they do.
_READERS = {
    *("basename", "cat", "cd", "cmp", "cut", "date", "df", "diff", "dirname", "du", "echo"),
    *("false", "find", "grep", "head", "ls", "nl", "printf", "pwd", "realpath", "rg", "seq"),
    *("sleep", "stat", "tail", "test", "tr", "true", "wc", "which"),
    *("git blame", "git diff", "git grep", "git log", "git ls-files", "git show", "git status"),
}
# With one of these options, some of the readers write a file or run another program.
_ACTING_OPTION = r"-(delete|exec|ok|fprint|fls|O|-pre\b|-output|-open|-ext-diff)"
# With no more than these arguments, a filter reads only its input and writes only its output.
# A space stands between words, and _ for a space within one.
_GREP_OPTION = r" -[EFGPHIachinoqsvwx]+| -[ABCm] ?\d+| --(color=\w+|line-buffered)"
_FILTER = (
    r"(head|tail)( -\d+| -[nc] ?[+-]?\d+| --(lines|bytes)=[+-]?\d+)*"
    r"|wc( -[clmw]+)*|uniq( -[cdiu]+)*|cat( -n)?"
    r"|sort( -[Vbdfghnrsu]+| -k ?\d[\d,.hnr]*| -t ?\S)*"
    rf"|grep({_GREP_OPTION})*( [^-\s]\S*|( -e \S+)+)({_GREP_OPTION})*"
)
_HERE_DOCUMENT = "<<"  # A rule sees one as a last word, so that no exact rule covers it unasked.
_MOST_FOLDERS = 16  # that a line's `cd`s may lead to


class ShellCommand(Struct, frozen=True):
    words: tuple[str, ...]  # without their quotes
    known: int  # how many of the first words bash will pass on just as they are
    input: str | None = None  # its here-document


class ShellLine(Struct, frozen=True):
    commands: tuple[ShellCommand, ...]  # at any depth, those in substitutions included
    is_understood: bool  # Otherwise it may hold commands that are not listed.
    is_plain: bool  # It does nothing but run those commands.


_UNREAD = ShellLine((), is_understood=False, is_plain=False)


@functools.cache
def _parser() -> "Parser":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


@functools.lru_cache(maxsize=32)
def read(line: str) -> ShellLine:
    source = line.encode(errors="replace")
    if len(source) > MOST_BYTES or source.count(b"|") > _MOST_PIPES:
        return _UNREAD
    root = _parser().parse(source).root_node
    nodes = list(_descendants(root))
    found = [node for node in nodes if node.type in _COMMANDS]
    if sum(node.end_byte - node.start_byte for node in found) > 4 * MOST_BYTES:
        return _UNREAD  # A command within others is read again for each of them.
    is_understood = not (root.has_error or re.search(_MISREAD, line))
    is_understood &= not any(_is_misread(node, source) for node in nodes)
    is_understood &= all(_has_clean_gaps(node, source) for node in found)
    redirects = [node for node in nodes if node.type == "heredoc_redirect"]
    inputs = dict(filter(None, (_here_document(node, source) for node in redirects)))
    commands = tuple(_command(node, source, inputs) for node in found)
    is_plain = is_understood and all(map(_is_plain, nodes))
    is_plain &= sum(command.input is not None for command in commands) == len(redirects)
    is_plain &= all(command.known for command in commands)
    return ShellLine(commands, is_understood, is_plain and bool(commands))


def _descendants(root: "Node") -> Iterator["Node"]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        if _here_string(node) is None:
            pending += reversed(node.named_children)


def _here_document(redirect: "Node", source: bytes) -> tuple[int, str] | None:
    """If a here-document is only text, return where its command ends, and that text."""
    match = re.fullmatch(_HERE_DOCUMENT_START, _text(redirect))
    if not match or source[redirect.end_byte : redirect.end_byte + 1] not in b"\n":
        return None
    if not match["quote"] and re.search(r"[$`\\]", match["body"]):
        return None
    return len(source[: redirect.start_byte].rstrip(b" ")), match["body"]


def _here_string(node: "Node") -> str | None:
    """Return the text of `"$(cat <<'EOF' … EOF)"`, which is one more way to quote a word."""
    if not (match := node.type == "string" and re.fullmatch(_HERE_STRING, _text(node))):
        return None
    if sys.platform == "darwin":  # Its bash 3 looks for the closing bracket within the text too.
        is_quoted_on = re.search(r"""['"`]""", match["body"]) and _is_followed(node)
        if is_quoted_on or ")" in re.sub(_SIMPLE_BRACKETS, "", match["body"]):
            return None
    return match["body"].rstrip("\n")


def _is_followed(node: "Node") -> bool:
    """Whether a closing bracket comes later in the line."""
    root = node
    while root.parent:
        root = root.parent
    return b")" in (root.text or b"")[node.end_byte - root.start_byte :]


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def _is_misread(node: "Node", source: bytes) -> bool:
    """Whether the grammar has taken for text something that bash would run."""
    if node.type == "file_redirect":  # It swallows the arguments that follow it.
        return len(node.children_by_field_name("destination")) > 1
    if node.type == "heredoc_redirect":
        is_literal = any(
            child.type == "heredoc_start" and re.search(r"""['"\\]""", _text(child))
            for child in node.children
        )
        return not is_literal and bool(re.search(r"`|\$\(", _text(node)))
    if node.type == "command_substitution":  # Backticks nest by backslashes.
        return _text(node).startswith("`") and bool(re.search(r"[\\`]", _text(node)[1:-1]))
    if node.type == "comment":  # It begins only where a word could.
        return node.start_byte > 0 and source[node.start_byte - 1] not in b" \t\n;&|("
    unescaped = re.sub(r"\\.", "", _text(node)) if node.type in ("word", "string_content") else ""
    return bool(re.search(r"`|\$\(" + (r"|[ \t\n;&|<>]" if node.type == "word" else ""), unescaped))


def _has_clean_gaps(command: "Node", source: bytes) -> bool:
    gaps = (source[one.end_byte : two.start_byte] for one, two in pairwise(command.children))
    return all(re.fullmatch(_BETWEEN_WORDS, gap.decode(errors="replace")) for gap in gaps)


def _is_plain(node: "Node") -> bool:
    if node.type == "file_redirect":
        return bool(re.fullmatch(_HARMLESS_REDIRECT, _text(node)))
    if node.type == "command":
        written = " ".join(map(_written, node.children))
        return "$" not in re.sub(r"""\\.|'[^']*'|"(?:[^"\\$]|\\.)*\$?\"""", "", written)
    return node.type in _PLAIN


def _written(word: "Node") -> str:
    return _text(word) if (text := _here_string(word)) is None else shlex.quote(text)


def _command(node: "Node", source: bytes, inputs: dict[int, str]) -> ShellCommand:
    written = [_written(child) for child in node.children if child.type not in _NOT_ARGUMENTS]
    end = node.end_byte
    if source.startswith(b" - <<", end):  # The grammar drops this dash.
        written, end = [*written, "-"], end + 2
    expanded = (at for at, word in enumerate(written) if _is_expanded(word))
    return ShellCommand(
        tuple(map(_unquoted, written)), next(expanded, len(written)), inputs.get(end)
    )


def _is_expanded(word: str) -> bool:
    return word != "{}" and bool(re.search(r"[$`*?\[{(]|^~", re.sub(_QUOTED, "_", word)))


def _unquoted(word: str) -> str:
    if not re.search(r"""['"\\\s]""", word):  # shlex is slow, and most words have no need of it.
        return word
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word


def only_reads(line: str) -> bool:
    """Whether the line is known to change no file. It spares a snapshot, and allows nothing."""

    def is_reader(words: tuple[str, ...]) -> bool:
        is_listed = words[0] in _READERS or " ".join(words[:2]) in _READERS
        is_excerpt = re.fullmatch(r"sed -n [\d,$]+p( [^-]\S*)*", " ".join(words))
        return bool(is_listed or is_excerpt) and not any(
            re.match(_ACTING_OPTION, word) for word in words
        )

    return read(line).is_plain and all(is_reader(command.words) for command in read(line).commands)


def reads_code(words: Sequence[str]) -> bool:
    """Whether a command may read source files that it does not name, by importing or building."""
    name = os.path.basename(words[0])
    is_script = words[0].startswith("./") or any(word.endswith(".sh") for word in words[:2])
    is_listed = name in (_CHECKERS | _WITH_SUBCOMMANDS) - _READERS
    return is_script or is_listed or bool(re.fullmatch(_INTERPRETERS, name))


def covers(patterns: Sequence[str], line: str, folder: Path | None = None) -> bool:
    """Whether the line only runs commands that the patterns allow, or that need no rule."""
    return bool(patterns) and read(line).is_plain and not _uncovered(patterns, line, folder)


def commands_in(line: str) -> list[tuple[str, ...]]:
    """List the words of each command that the line may run. A file after `<` counts as `cat`'s."""
    redirected = re.findall(r"""(?<!<)<[ \t]*["']?([^\s<>|&;()"']+)""", line)
    return [command.words for command in _all_commands(line) if command] + [("cat", *redirected)]


def catches(pattern: str, line: str) -> bool:
    """Whether a command of the line fits the pattern, however deep it stands."""
    return any(command and _fits(pattern, command.words) for command in _all_commands(line))


def may_catch(pattern: str, line: str) -> bool:
    """Whether a command could fit, since part of the line is known only once it runs."""
    fixed = _globs(pattern)[-1].partition("*")[0].removesuffix(_BREAK)
    for command in _all_commands(line):
        if command is None:
            return True
        if command.known < len(command.words):
            start = "".join(word + _BREAK for word in command.words[: command.known])
            if fixed.startswith(start) or start.startswith(fixed):
                return True
    return False


def proposal(patterns: Sequence[str], line: str, folder: Path | None = None) -> list[str]:
    """Return the patterns that would cover the line, or none if no rule should cover it."""
    if not read(line).is_plain:
        return []
    added = list(dict.fromkeys(map(_pattern_for, _uncovered(patterns, line, folder))))
    return added if all(pattern and pattern.isprintable() for pattern in added) else []


def _uncovered(patterns: Sequence[str], line: str, folder: Path | None) -> list[ShellCommand]:
    def allows(pattern: str, command: ShellCommand) -> bool:
        words = command.words if command.input is None else (*command.words, _HERE_DOCUMENT)
        # The star of `pytest*` must not reach a program such as pytest/../mine.
        is_same_depth = words[0].count("/") == _words(pattern)[0].count("/")
        return (is_same_depth or pattern == "*") and _fits(pattern, words)

    commands = read(line).commands
    may_move = folder is not None and _stays_inside(commands, folder)
    needing_rules = [
        command
        for command in commands
        if not (_is_filter(command) or (may_move and command.words[0] == "cd"))
    ]
    return [
        command
        for command in needing_rules or commands
        if not any(allows(pattern, command) for pattern in patterns)
    ]


def _is_filter(command: ShellCommand) -> bool:
    spelt = " ".join(re.sub(r"\s", "_", word) or "_" for word in command.words)
    return command.known == len(command.words) and bool(re.fullmatch(_FILTER, spelt))


def _stays_inside(commands: Sequence[ShellCommand], start: Path) -> bool:
    """Whether every `cd` stays within `start`, whichever of the earlier ones have taken effect."""
    root, folders = real_path(start), {start}
    for command in commands:
        name, *arguments = command.words
        if name in ("pushd", "popd"):
            return False
        if name != "cd":
            # A rule for ./check.sh must not reach another folder's program of that name.
            if "/" in name and not os.path.isabs(name) and set(map(real_path, folders)) != {root}:
                return False
            continue
        if command.known != 2 or len(arguments) != 1 or (target := arguments[0]).startswith("-"):
            return False
        if os.environ.get("CDPATH") and not target.startswith(("/", "./")):
            return False
        # Bash takes `..` from the path as it was written, and failing that from the real one.
        reached = {folder / target for folder in folders}
        reached |= {Path(os.path.abspath(folder)) for folder in reached}
        folders |= reached
        if len(folders) > _MOST_FOLDERS or not any(map(os.path.isdir, reached)):
            return False
        if not all(_is_plain_folder(real_path(folder), root) for folder in reached):
            return False
    return True


def _is_plain_folder(folder: Path, root: Path) -> bool:
    """Git takes a folder with a HEAD for a repository, and runs what its settings name."""
    below = (step for step in (folder, *folder.parents) if root in step.parents)
    return folder.is_relative_to(root) and not any(os.path.lexists(step / "HEAD") for step in below)


@functools.lru_cache(maxsize=_MOST_CACHED)
def _words(pattern: str) -> list[str]:
    return shlex.split(pattern)


@functools.lru_cache(maxsize=_MOST_CACHED)
def _globs(pattern: str) -> list[str]:
    """Turn a pattern into globs. A final `*` may match no word; other agents write it `:*`."""
    glob = re.sub(r"[?\[]", r"[\g<0>]", _BREAK.join(_words(pattern)))
    if glob.endswith((":*", f"{_BREAK}*")):
        return [glob, f"{glob[:-2]}{_BREAK}*", glob[:-2]]
    return [glob]


def _fits(pattern: str, words: Sequence[str]) -> bool:
    return any(fnmatchcase(_BREAK.join(words), glob) for glob in _globs(pattern))


@functools.lru_cache(maxsize=4)
def _all_commands(line: str) -> list[ShellCommand | None]:
    """List every command, with those that others start, and None for an unreadable part."""
    commands: list[ShellCommand | None] = []
    lines, room = [line], 4 * MOST_BYTES  # Wrappers and shells multiply the ways to read a line.
    for _ in range(_DEEPEST + 1):
        scripts: list[str] = []
        for each in map(read, dict.fromkeys(lines)):
            if not each.is_understood:
                commands.append(None)
            for command in (reading for written in each.commands for reading in _readings(written)):
                commands.append(command)
                name, *arguments = command.words
                if (room := room - len(" ".join(command.words))) < 0:
                    return [*commands, None]
                if name in _SHELLS:
                    scripts += [" ".join(arguments)] if name == "eval" else arguments
                    scripts += [command.input] if command.input else []
        lines = scripts
    return [*commands, None] if lines else commands


def _readings(command: ShellCommand) -> Iterator[ShellCommand]:
    """Yield each command that this may run. Under a wrapper, one may begin at any word."""
    words = command.words
    if not words:
        return
    yield command
    is_wrapper = os.path.basename(words[0]) in _WRAPPERS
    for at in range(min(len(words), 64) if is_wrapper else 1):
        known = max(command.known - at, 0)
        yield (
            started := ShellCommand(
                (os.path.basename(words[at]), *words[at + 1 :]), known, command.input
            )
        )
        if started.words[0] == "git":
            yield _without_git_options(started)


def _without_git_options(command: ShellCommand) -> ShellCommand:
    """Read `git -C . push` as `git push`."""
    words, at = command.words, 1
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in _GIT_OPTIONS_WITH_VALUE else 1
    return ShellCommand(("git", *words[at:]), max(command.known - at + 1, min(command.known, 1)))


def _pattern_for(command: ShellCommand) -> str:
    words = command.words
    name, second = os.path.basename(words[0]), "".join(words[1:2])
    if name in _CHECKERS:
        fixed = 1
    elif name in _WITH_SUBCOMMANDS and re.fullmatch(r"[a-z][\w-]*", second):
        fixed = 0 if second in _OPEN_ENDED else 2
    elif name.startswith("python") and words[1:4] == ("-m", "pip", "install"):
        fixed = 4
    else:
        is_checker = name.startswith("python") and second == "-m" and _CHECKERS & set(words[2:3])
        fixed = 3 if is_checker else 0
    kept = words[:fixed] if fixed else words
    if any("*" in word for word in kept):  # In a rule, that star would stand for anything.
        return ""
    pattern = " ".join(map(_quoted, kept))
    if command.input is not None and not fixed:
        return f"{pattern} {_HERE_DOCUMENT} *"
    return pattern + " *" * bool(fixed)


def _quoted(word: str) -> str:
    """Quote a word as a person would. `shlex` spends five characters on each apostrophe."""
    suits_double_quotes = "'" in word and not re.search(r'["\\$`]', word)
    return f'"{word}"' if suits_double_quotes else shlex.quote(word)
