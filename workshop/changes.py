"""What turns did to the workspace's files, and what it takes to put those files back."""

import stat
from typing import Literal

from msgspec import Struct


class Version(Struct, frozen=True):
    """A file or a link as a snapshot holds it. None stands for a path where there is neither."""

    blob: str
    mode: int  # as `stat` gives it

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


class Change(Struct, frozen=True):
    path: str  # from the workspace, as `os.fsdecode` gives it
    before: Version | None
    after: Version | None
    diff: str = ""

    @property
    def kind(self) -> Literal["added", "deleted", "changed"]:
        return "added" if not self.before else "changed" if self.after else "deleted"


class FileRestore(Struct, frozen=True):
    path: str
    now: Version | None
    wanted: Version | None
    is_edited: bool = False  # Restoring it may lose work that is not the agent's.

    @property
    def action(self) -> Literal["delete", "bring back", "restore"]:
        return "delete" if not self.wanted else "restore" if self.now else "bring back"


class Restored(Struct, frozen=True):
    paths: list[str]
    left: dict[str, str]  # why each of the others was left as it is
