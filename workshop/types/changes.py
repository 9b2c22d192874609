"""What turns did to files, and what it takes to put those files back."""

import hashlib
import stat
from typing import Literal

from msgspec import Struct


class Version(Struct, frozen=True):
    """The state of a file or a link. None stands for a path where there is neither."""

    blob: str  # git's name for its bytes
    mode: int  # as `stat` gives it, or 0 if it is not known

    @classmethod
    def of(cls, content: bytes | None, mode: int = 0) -> "Version | None":
        if content is None:
            return None
        blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False)
        return cls(blob.hexdigest(), mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


def is_same(one: Version | None, other: Version | None) -> bool:
    if not (one and other):
        return one is other
    return one.blob == other.blob and (one.mode == other.mode or not (one.mode and other.mode))


class AboutFile(Struct, frozen=True, kw_only=True):
    path: str  # as `os.fsdecode` gives it; absolute if it is outside the workspace
    store: str = ""  # as in `runtime.file_history.File`

    @property
    def name(self) -> str:
        where = "the store" if self.store == "." else self.store  # A sub-agent's has a key.
        return f"{self.path} (in {where})" if self.store else self.path


class Change(AboutFile, frozen=True):
    before: Version | None
    after: Version | None
    is_certain: bool = True  # Otherwise someone else may have made it.
    folders: int | None = None  # how many folders were made for the file, if that is known
    diff: str = ""
    by_command: bool = False  # It is only known to have happened while a command ran.

    @property
    def kind(self) -> Literal["added", "deleted", "changed"]:
        return "added" if not self.before else "changed" if self.after else "deleted"


class FileRestore(AboutFile, frozen=True):
    now: Version | None
    wanted: Version | None
    is_edited: bool = False  # Restoring it may lose work that is not the agent's.
    folders: int | None = None
    content: bytes | None = None  # of `wanted`, unless a snapshot or a copy has it
    by_command: bool = False  # Someone who saved it during a command would look the same.
    is_merged: bool = False  # `wanted` keeps the edits that someone else has made since.
    is_moved: bool = False  # It counts as edited, since this may be its only copy.

    @property
    def action(self) -> Literal["delete", "bring back", "restore"]:
        return "delete" if not self.wanted else "restore" if self.now else "bring back"


class RestorePlan(Struct, frozen=True):
    files: list[FileRestore] = []
    irreversible: list[str] = []  # Each names something that can't be taken back.


class Restored(Struct, frozen=True):
    paths: list[str]
    left: dict[str, str]  # why each of the others was left as it is
