"""Finds the secret files in a folder, and the files that a command would read."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from workshop.runtime.permissions import shell_rules
from workshop.util.files import real_path
from workshop.util.secrets import has_secret_name, is_secret_file

_NOT_THE_USERS = {".git", "node_modules", "site-packages", "__pycache__"}
_MOST_MATCHES, _MOST_FOLDERS = 10_000, 8
# These use a file's name at most.
_NOT_READERS = (
    r"(basename|cd|chmod|dirname|du|echo|ls|printf|realpath|stat|test|touch|wc"
    r"|git (check-ignore|ls-files|status))( |$)"
)
_READS_FOLDERS = (
    r"[ef]?grep .*(?<= )(-[a-zA-Z]*[rR]|--(dereference-)?recursive|(-d ?|--directories=)recurse)"
    r"|find .*-(exec|ok)|git .*--(no-index|no-exclude-standard)|(diff|tar|zip|rsync|cp|ack) "
    r"|(rg|ag) .*(?<= )(-[a-zA-Z]*[ug]|--(no-ignore|unrestricted|i?glob))"
)
_READS_UNIGNORED = r"(rg|ag)( |$)|git .*--untracked"


def is_secret(named: Path) -> bool:
    """Say whether a path is a secret file, or a link to one."""
    return is_secret_file(named) or is_secret_file(real_path(named))


def below(folder: Path) -> Iterator[Path]:
    """Yield the secret files at any depth, apart from those of installed packages."""
    pending = [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in _NOT_THE_USERS:
                        pending.append(entry.path)
                elif has_secret_name(entry.name) and is_secret_file(entry.path):
                    yield Path(entry.path)


def above(folder: Path) -> Iterator[Path]:
    """Yield the secret files that lie directly in the folders above this one."""
    for parent in folder.parents:
        with suppress(OSError):
            names = filter(has_secret_name, os.listdir(parent))
            yield from filter(is_secret_file, (parent / name for name in names))


def met_by_ripgrep(folder: Path, only: str = "") -> Iterator[Path]:
    """Yield the secret files that it would search. It honours .gitignore, unless a glob fits."""
    from workshop.tools.files.paths import BadGlob, matcher, readings
    from workshop.tools.files.scanner import Walk

    if only and "!" not in only:
        try:
            fits = matcher([each for word in only.split() for each in readings(word, False)])
        except BadGlob:
            fits = bool
        yield from (path for path in below(folder) if fits(str(path.relative_to(folder))))
        return
    if re.search(r"[\s,]", only):  # Beside an exclusion, there may be a glob that takes more in.
        yield from below(folder)
    with suppress(OSError):
        for entry in Walk(str(folder), str(folder), include_ignored=False).entries():
            if is_secret_file(entry.path):
                yield Path(entry.path)


def named_by(line: str, folder: Path) -> list[Path]:
    """List the existing files that a command line hands to a program that may read them."""
    return [path for _, paths in _arguments(line, folder) for path in paths if os.path.isfile(path)]


def read_by(line: str, folder: Path) -> Iterator[Path]:
    """Yield the secret files that a line names, or that are in a folder which it searches."""
    for command, paths in _arguments(line, folder):
        yield from filter(is_secret, paths)
        is_whole = re.match(_READS_FOLDERS, command)
        if is_whole or re.match(_READS_UNIGNORED, command):
            is_search = re.match(r"([ef]?grep|rg|ag|ack|git|find)\b", command)
            # A search's pattern may happen to be a file's name, so only its last word counts.
            operands = [word for word in command.split()[1:] if not word.startswith("-")]
            has_target = len(operands) > 1 and os.path.lexists(folder / operands[-1])
            implied = [folder] if is_search and not has_target else []
            searched = [*filter(os.path.isdir, paths), *implied]
            for start in searched:
                yield from below(start) if is_whole else met_by_ripgrep(real_path(start))


def _arguments(line: str, folder: Path) -> Iterator[tuple[str, list[Path]]]:
    """Yield each command that may read, with the paths that its words could stand for."""
    folders = [folder]
    for name, *words in shell_rules.commands_in(line):
        command = " ".join([os.path.basename(name), *words])
        if name in ("cd", "pushd") and words and len(folders) < _MOST_FOLDERS:
            folders += [start / os.path.expanduser(words[-1]) for start in folders]
        elif not re.match(_NOT_READERS, command):
            # A name may follow an option's =, a revision's : or curl's @.
            names = {part for word in words for part in (word, re.split("[=:@]", word)[-1]) if part}
            found = (path for name in names for start in folders for path in _expanded(name, start))
            yield command, sorted(set(found))


def _expanded(word: str, folder: Path) -> Iterator[Path]:
    import bracex

    spellings = [word]
    with suppress(bracex.ExpansionLimitException, RecursionError, ValueError):
        spellings += bracex.expand(word, limit=100) if "{" in word else []
    for spelling in map(os.path.expanduser, spellings):
        with suppress(ValueError, OSError, RecursionError):
            for match in islice(glob.iglob(spelling, root_dir=folder), _MOST_MATCHES):
                yield Path(os.path.abspath(folder / match))
