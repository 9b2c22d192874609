"""The private git repository that holds the snapshots of one workspace, and which files go in one.

A snapshot is a tree with two entries: `files`, and `notes` for what git does not record.
The ref `refs/runs/RUN/SNAPSHOT` keeps it for as long as that run is not forgotten.
"""

import contextlib
import fcntl
import io
import json
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from workshop.runtime.file_history import snapshots_folder, workspace_key
from workshop.types.changes import Change, Version
from workshop.types.errors import WorkshopError
from workshop.types.records import RunRecord
from workshop.util import locks
from workshop.util.files import real_path, sha256
from workshop.util.git import GitError, GitFailed, git, split
from workshop.util.text import size

MOST_FILES = 100_000
MOST_BYTES = 2**30
MOST_FILE_BYTES = 32 * 2**20
MOST_SECONDS = 5
# A file's times advance in steps, so a second write within one step may leave them as they are.
TICK_SECONDS, COARSE_TICK_SECONDS = 0.012, 2

Stamp = tuple[int, int] | None  # a file's ctime, which no program can set back, and its inode

# These outrank any .gitattributes in the workspace, so a file is kept byte for byte.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding\n"
_SETTINGS = """\
[core]
repositoryFormatVersion = 0
protectNTFS = false
protectHFS = false
compression = 1
"""
_REPACK = "repack", "-a", "-d", "-n", "-q", "--depth=250", "--no-write-bitmap-index"
_POLL_SECONDS = 0.01
_USUAL_MODES = (0o100644, 0o100755, stat.S_IFLNK)
_MOST_LOOSE_FILES = 200  # More new files than this go into one pack, which is quicker and smaller.
_MOST_PRELOADED_BYTES = 64 * 2**20
_MOST_LOOSE_KIB = 1024
_MOST_REPACKED_BYTES = 64 * 2**20


class GitState(Struct, frozen=True):
    """What is noted of one of the user's repositories, so that a change to it can be named."""

    commit: str = ""
    refs: str = ""  # a digest of its branches, tags and stash
    index: str = ""  # a digest of what is staged


class Survey:
    def __init__(self, folder: Path, empty_repository: Path, data: Path) -> None:
        """`empty_repository` lends git's ignore rules to a folder that is in no repository."""
        self.modes: dict[str, int] = {}  # of each file and link
        self.left_out: list[str] = []  # files and whole folders that exist and are not kept
        self.repositories: dict[str, GitState] = {}  # by the prefix of their paths
        self.stamps: dict[str, Stamp] = {}  # of each file
        self._folder_stamps: dict[str, Stamp] = {}
        self._folder, self._empty = folder, empty_repository
        self._data = f"{os.path.relpath(data.resolve(), folder)}/"
        self._bytes = 0
        self._began = time.time()
        self._deadline = time.monotonic() + MOST_SECONDS
        if Path.home().resolve().is_relative_to(folder):
            raise WorkshopError("the workspace is the whole home folder; work in a project's own")
        try:
            self._add_repository("")
        except subprocess.TimeoutExpired:
            raise _too_large(f"takes more than {MOST_SECONDS} s to list") from None
        skipped = [*self.left_out, self._data]
        self._stamp_folders(str(folder), {str(folder / name) for name in skipped})
        stamps = filter(None, [*self._folder_stamps.values(), *self.stamps.values()])
        newest, _ = max(stamps, default=(0, 0))
        tick = TICK_SECONDS if newest % 10**9 else COARSE_TICK_SECONDS
        self.is_settled = newest / 1e9 < self._began - tick  # Any later write changes a stamp.

    def is_current(self) -> bool:
        """Say, without git, whether a new survey would see the same files with the same bytes."""
        root = f"{self._folder}/"
        return (
            self.is_settled
            and all(stamp_of(path) == stamp for path, stamp in self._folder_stamps.items())
            and all(stamp_of(root + path) == stamp for path, stamp in self.stamps.items())
        )

    def _stamp_folders(self, top: str, skipped: set[str]) -> None:
        """A folder's stamp changes whenever a name in it comes, goes or is given another file."""
        pending = [top]
        while pending:
            folder = pending.pop()
            self._folder_stamps[folder] = stamp_of(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                below = (entry for entry in entries if entry.is_dir(follow_symlinks=False))
                pending += (
                    one.path for one in below if one.name != ".git" and one.path not in skipped
                )

    def _add_repository(self, prefix: str) -> None:
        listed, ignored = self._list(prefix)
        if len(self.modes) + len(listed) > MOST_FILES:
            raise _too_large(f"has more than {MOST_FILES:,} files")
        # Git also names a folder that is not ignored itself, if all that is in it is.
        holders = {name.rstrip("/").rpartition("/")[0] + "/" for name in ignored}
        self.left_out += [prefix + name.rstrip("/") for name in ignored if name not in holders]
        root = f"{self._folder}/"
        for path in self._reachable([prefix + name.rstrip("/") for name in listed]):
            try:
                status = os.lstat(root + path)
            except PermissionError:
                self.left_out.append(path)
                continue
            except OSError:  # The repository tracks it, and it has been deleted.
                continue
            self.stamps[path] = status.st_ctime_ns, status.st_ino
            mode = status.st_mode
            if stat.S_ISREG(mode) and status.st_size <= MOST_FILE_BYTES and mode & stat.S_IRUSR:
                self.modes[path] = mode
                self._bytes += status.st_size
            elif stat.S_ISLNK(mode):
                self.modes[path] = stat.S_IFLNK
            elif not stat.S_ISDIR(mode):
                self.left_out.append(path)
            elif os.path.lexists(f"{root}{path}/.git"):
                self._add_repository(f"{path}/")
        if self._bytes > MOST_BYTES:
            raise _too_large(f"holds more than {size(MOST_BYTES)}")

    def _reachable(self, paths: list[str]) -> Iterator[str]:
        """Skip the paths that a repository still lists under a folder that is now a link."""
        is_direct = {"": True}
        for path in paths:
            parent = path.rpartition("/")[0]
            if parent not in is_direct:
                place = f"{self._folder}/{parent}"
                is_direct[parent] = os.path.realpath(place) == place
            if is_direct[parent] and not path.startswith(self._data):
                yield path

    def _list(self, prefix: str) -> tuple[list[str], list[str]]:
        """Return the paths that git would add, and those that it ignores.

        The folder's own repository knows best: it has excludes, and may track an ignored file.
        """
        folder = self._folder / prefix
        above = [folder] if prefix else [folder, *folder.parents]
        if top := next((place for place in above if os.path.lexists(place / ".git")), None):
            own = {"GIT_WORK_TREE": str(top)}
            with contextlib.suppress(GitFailed):  # It is damaged, or belongs to someone else.
                staged, untracked, ignored = self._list_files(folder, own)
                self.repositories[prefix] = self._git_state(folder, own, staged)
                if top == folder or ((staged or untracked) and "./" not in ignored):
                    return [line.partition("\t")[2] for line in staged] + untracked, ignored
        lent = {"GIT_DIR": str(self._empty), "GIT_WORK_TREE": str(folder)}
        return self._list_files(folder, lent)[1:]

    def _list_files(
        self, folder: Path, variables: dict[str, str]
    ) -> tuple[list[str], list[str], list[str]]:
        """Return the lines of the index, the untracked paths, and the ignored ones."""
        command = "ls-files", "-z", "--others", "--exclude-standard"
        tagged = split(self._git(folder, variables, *command, "--stage", "-t"))
        return (
            [line[2:] for line in tagged if line[0] != "?"],
            [line[2:] for line in tagged if line[0] == "?"],
            split(self._git(folder, variables, *command, "--ignored", "--directory")),
        )

    def _git_state(self, folder: Path, variables: dict[str, str], staged: list[str]) -> GitState:
        named = self._git(folder, variables, "rev-parse", "--git-dir", "--git-common-dir")
        own, *_, common = (folder / name for name in os.fsdecode(named).splitlines())
        # Git replaces its files by renaming, which changes their folder's stamp.
        for path in (own, common, common / "reftable", common / "info/exclude"):
            self._folder_stamps[str(path)] = stamp_of(path)
        self._stamp_folders(str(common / "refs"), set())
        refs = {}
        with contextlib.suppress(GitFailed):  # There is no commit yet.
            words = os.fsdecode(self._git(folder, variables, "show-ref", "--head")).split()
            refs = dict(zip(words[1::2], words[::2], strict=False))
        commit = refs.pop("HEAD", "")
        # An editor may fetch at any time, so the remote branches are left out.
        local = [f"{name} {target}" for name, target in refs.items() if "/remotes/" not in name]
        return GitState(
            commit, _digest([os.fsdecode((own / "HEAD").read_bytes()), *local]), _digest(staged)
        )

    def _git(self, folder: Path, variables: dict[str, str], *arguments: str) -> bytes:
        # With no protocol allowed, a partial clone can't fetch what it lacks.
        offline = variables | {"GIT_ALLOW_PROTOCOL": ""}
        return git(folder, *arguments, variables=offline, seconds=self._deadline - time.monotonic())


def stamp_of(path: str | Path) -> Stamp:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_ino


def _digest(lines: list[str]) -> str:
    return sha256(os.fsencode("\0".join(lines)))[:16]


def _too_large(why: str) -> WorkshopError:
    return WorkshopError(f"the workspace {why}; name what need not be kept in a .gitignore")


class Notes(msgspec.Struct):
    modes: dict[str, int]  # those that git would not give back
    left_out: frozenset[str]
    repositories: dict[str, GitState] | None = None  # Format 3 did not note them.

    def version(self, path: str, mode: str, blob: str) -> Version | None:
        return Version(blob, self.modes.get(path, int(mode, 8))) if int(mode, 8) else None

    def leaves_out(self, path: str) -> bool:
        while path and path not in self.left_out:
            path = path.rpartition("/")[0]
        return bool(path)


class Repository:
    def __init__(self, data: Path, run: RunRecord) -> None:
        self.workspace = real_path(run.workspace)
        self._data, self._refs = data, f"refs/runs/{run.id}"
        self._folder = snapshots_folder(data, run)
        self._git_dir = self._folder / "git"
        self._index = self._git_dir / f"index-{workspace_key(run.workspace)}"
        self._latest: tuple[Survey, str] | None = None
        self._index_stamp: Stamp = None  # as the latest snapshot left it
        self._notes: dict[str, Notes] = {}
        self._preloaded: dict[str, bytes] = {}  # by blob

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the repository's lock. Every write needs it, since runs in one folder share it."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _holding(self._folder):
                if not (self._git_dir / "HEAD").exists():
                    self._create()
                yield
        except OSError as error:
            raise WorkshopError(f"{error.filename or self._folder}: {error.strerror}") from None

    def take(self) -> str:
        """Snapshot the workspace, and keep that. If nothing has changed, git is not even run."""
        settled_at = time.monotonic() + TICK_SECONDS
        if self._latest and self._latest[0].is_current():
            return self._latest[1]
        with self._locked():
            time.sleep(max(settled_at - time.monotonic(), 0))  # Then the next can be a quick one.
            survey, snapshot = self._store()
            self._keep([snapshot])
            self._latest, self._index_stamp = (survey, snapshot), stamp_of(self._index)
        return snapshot

    def _store(self) -> tuple[Survey, str]:
        self._index.with_suffix(".lock").unlink(missing_ok=True)  # A kill may have left it.
        survey = Survey(self.workspace, self._git_dir, self._data)
        try:
            files = self._write_tree(survey)
        except GitFailed:  # The index is damaged, or a file can't be read or has just gone.
            self._index.unlink(missing_ok=True)
            survey = Survey(self.workspace, self._git_dir, self._data)
            for path, mode in list(survey.modes.items()):
                if stat.S_ISREG(mode) and not os.access(self.workspace / path, os.R_OK):
                    del survey.modes[path]
                    survey.left_out.append(path)
            files = self._write_tree(survey)
        notes = {
            "modes": {
                path: mode for path, mode in survey.modes.items() if mode not in _USUAL_MODES
            },
            "left_out": survey.left_out,
            "repositories": survey.repositories,
        }
        text = json.dumps(notes, sort_keys=True, default=msgspec.structs.asdict)
        blob = self._line("hash-object", "-w", "--stdin", stdin=text)
        listing = f"040000 tree {files}\tfiles\n100644 blob {blob}\tnotes\n"
        return survey, self._line("mktree", stdin=listing)

    def keep(self, snapshots: Iterable[str]) -> None:
        with self._locked():
            self._keep(snapshots)

    def _keep(self, snapshots: Iterable[str]) -> None:
        updates = "".join(f"update {self._refs}/{name} {name}\n" for name in set(snapshots))
        self._git("update-ref", "--stdin", stdin=updates.encode())

    def pack(self) -> None:
        """Store the versions of each file as differences, once whole ones take up enough room."""
        with self._locked():
            packs = sorted(
                (path.stat().st_size, path.name)
                for path in self._git_dir.glob("objects/pack/*.pack")
            )
            # The first snapshot of a large workspace would be slow to rewrite, and seldom gains.
            spared = [packs.pop()[1]] if packs and packs[-1][0] > _MOST_REPACKED_BYTES else []
            loose_kib = int(self._line("count-objects").split()[2])
            if loose_kib > max(_MOST_LOOSE_KIB, sum(length for length, _ in packs) / 1024 / 8):
                self._git(*_REPACK, "-k", *(f"--keep-pack={name}" for name in spared))

    def changes(self, old: str, new: str) -> list[Change]:
        """Compare two snapshots. A file that either left out is skipped, and never restored."""
        if old == new:
            return []
        before, after = self.notes(old), self.notes(new)
        fields = split(self._git("diff-tree", "-r", "-z", f"{old}:files", f"{new}:files"))
        found = {}
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_blob, new_blob, _ = line.removeprefix(":").split()
            was = before.version(path, old_mode, old_blob)
            found[path] = was, after.version(path, new_mode, new_blob)
        if only_mode := dict(before.modes.items() ^ after.modes.items()).keys() - found.keys():
            for line in split(self._git("ls-tree", "-r", "-z", f"{new}:files")):
                about, _, path = line.partition("\t")
                if path in only_mode:
                    mode, _, blob = about.split()
                    found[path] = before.version(path, mode, blob), after.version(path, mode, blob)
        return [
            Change(was, now, path=path)
            for path, (was, now) in sorted(found.items())
            if (was or not before.leaves_out(path)) and (now or not after.leaves_out(path))
        ]

    def notes(self, snapshot: str) -> Notes:
        if snapshot not in self._notes:
            # Unlike msgspec, json can hold a name that is not UTF-8.
            notes = json.loads(self._git("cat-file", "blob", f"{snapshot}:notes"))
            self._notes[snapshot] = msgspec.convert(notes, Notes)
        return self._notes[snapshot]

    def read(self, version: Version) -> bytes:
        if version.blob in self._preloaded:
            return self._preloaded[version.blob]
        return self._git("cat-file", "blob", version.blob)

    def preload(self, versions: Iterable[Version | None]) -> None:
        """Read as many as fit in memory, the smallest first, and so spare each a run of git."""
        if not (blobs := "\n".join({version.blob for version in versions if version})):
            return
        with contextlib.suppress(GitError):  # Reading one of them will say what is wrong.
            lines = self._line("cat-file", "--batch-check", stdin=blobs).splitlines()
            found = (line.split() for line in lines if " blob " in line)
            room, lengths = _MOST_PRELOADED_BYTES, {}
            for length, blob in sorted((int(length), blob) for blob, _, length in found):
                if (room := room - length) >= 0:
                    lengths[blob] = length
            output = io.BytesIO(self._git("cat-file", "--batch", stdin="\n".join(lengths).encode()))
            for blob, length in lengths.items():
                if output.readline().split()[1:2] == [b"blob"]:  # It may have just been pruned.
                    self._preloaded[blob] = output.read(length + 1)[:-1]

    def has_snapshots(self) -> bool:
        return (self._git_dir / self._refs).exists()  # Refs are never packed.

    def release(self) -> None:
        """Stop keeping the run's snapshots. They are erased by `prune`."""
        with self._locked():
            shutil.rmtree(self._git_dir / self._refs, ignore_errors=True)

    def prune(self) -> None:
        """Erase all that no run keeps."""
        if not self._git_dir.exists():
            return
        with self._locked():
            if not any(self._git_dir.glob("refs/runs/*/*")):
                return shutil.rmtree(self._git_dir)
            for index in self._git_dir.glob("index-*"):  # It may name what is about to go.
                index.unlink()
            self._git(*_REPACK)
            self._git("prune", "--expire=now")

    def _create(self) -> None:
        for name in ("objects", "refs", "info"):
            (self._git_dir / name).mkdir(parents=True, exist_ok=True)
        (self._git_dir / "config").write_text(_SETTINGS)
        (self._git_dir / "info/attributes").write_text(_ATTRIBUTES)
        (self._git_dir / "HEAD").write_text("ref: refs/heads/unused\n")

    def _write_tree(self, survey: Survey) -> str:
        def update(*command: str, paths: list[str]) -> None:
            names = os.fsencode("\0".join([*paths, ""]))
            self._git(*command, "-z", "--stdin", stdin=names, is_in_workspace=True)

        last, paths = self._latest and self._latest[0], sorted(survey.modes)
        if last and last.is_settled and stamp_of(self._index) == self._index_stamp:
            known = set(last.modes)  # No other run has used the index since.
            paths = [
                path
                for path in paths
                if path not in known or survey.stamps[path] != last.stamps[path]
            ]
        else:
            known = set(split(self._git("ls-files", "-z")))
        if gone := known - survey.modes.keys():
            update("update-index", "--force-remove", paths=list(gone))
        is_bulk = len(survey.modes) - len(known) + len(gone) > _MOST_LOOSE_FILES
        packing = ("-c", "core.bigFileThreshold=1") if is_bulk else ()
        update(*packing, "update-index", "--add", "--replace", paths=paths)
        return self._line("write-tree")

    def _line(self, *arguments: str, stdin: str = "") -> str:
        """Run a command that prints one line, such as the name of the object that it writes."""
        return self._git(*arguments, stdin=stdin.encode()).decode().strip()

    def _git(self, *arguments: str, stdin: bytes = b"", is_in_workspace: bool = False) -> bytes:
        folder = self.workspace if is_in_workspace else self._folder
        variables = {
            "GIT_DIR": str(self._git_dir),
            "GIT_WORK_TREE": str(folder),
            "GIT_INDEX_FILE": str(self._index),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_PARAMETERS": "",
            "GIT_CONFIG_COUNT": "0",
        }
        return git(folder, *arguments, variables=variables, stdin=stdin)


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[None]:
    """Lock a folder off the loop. That holds up no screen, so the wait shows no notice."""
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + locks.MOST_SECONDS
    try:
        while not locks.try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise WorkshopError(f"another process has locked {folder}")
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)
