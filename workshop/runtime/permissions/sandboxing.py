"""Whether a run has the sandbox, what that spares the operator, and what its commands share.

The sandbox's own modules are imported late, since most launches need none of them.
"""

import asyncio
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from workshop.config.quarantine import LOADED
from workshop.events import Mode
from workshop.runtime.permissions.policy import WRITERS
from workshop.runtime.project import Project
from workshop.tools.base import OPENINGS, Approval
from workshop.types.messages import Json
from workshop.types.records import RunRecord
from workshop.util.files import is_within, passes_through_git, real_path

if TYPE_CHECKING:
    from workshop.tools.sandbox.network import Network
    from workshop.tools.sandbox.walls import Walls


class Sandboxing:
    def __init__(self, record: RunRecord) -> None:
        self._record, self._settings = record, record.settings
        self._is_proven = self._has_failed = False
        self._network: Network | None = None

    def use(self, project: Project) -> None:
        self._config, self._workspace = project.config, Path(self._record.workspace)
        self._worktrees = project.worktrees_folder(self._record)
        self._temporary = project.run_folder(self._record) / "tmp"

    @property
    def _is_wanted(self) -> bool:
        return self._settings.sandbox or self._config.permissions.sandbox

    @property
    def is_on(self) -> bool:
        return self._is_wanted and self._is_proven

    @property
    def writable(self) -> tuple[Path, ...]:
        """This ignores the folder of a call, which a script chooses."""
        return self._workspace, *(link.parent for link in self._worktrees.glob("*/.git"))

    def walls(
        self, read_only: list[Path], hidden: list[Path], variables: tuple[str, ...]
    ) -> "Walls":
        """Add what every run keeps from its commands to what its rules do."""
        from workshop.tools.sandbox import network, walls

        self._network = self._network or network.Network()
        config, workspace, writable = self._config, self._workspace, self.writable
        links = (worktree / ".git" for worktree in writable[1:])
        return walls.Walls(
            writable,
            (*walls.protected_paths(config, workspace), *links, *read_only),
            (*walls.credential_paths(), config.data, config.user_file.parent, *hidden),
            self._temporary,
            self._network,
            config.data,
            variables,
            walls.agent_folders(config, workspace),
        )

    def in_private_tmp(self, path: Path) -> Path | None:
        """Return where a path in /tmp really is, if commands see a /tmp of their own there."""
        if not self.is_on or sys.platform == "darwin":
            return None
        named = Path(os.path.abspath(path))
        mounted = self._workspace.parts[:3], self._temporary.parent.parts[:3]
        if not named.is_relative_to("/tmp") or named.parts[:3] in mounted:
            return None
        return self._temporary / named.relative_to("/tmp")

    async def close(self) -> None:
        if self._network:
            self._network.close()
        if self._is_proven:
            for folder in (self._temporary, self._temporary.with_name("caches")):
                await asyncio.to_thread(_remove, folder)

    def modes(self, *, allows_all: bool) -> tuple[Mode, ...]:
        """List the modes that the operator can choose. None undoes a flag or a setting."""
        if self.is_on and self._config.permissions.sandbox:
            return ("sandbox",)
        unconfined: tuple[Mode, ...] = ("all",) if allows_all else ("ask", "edits")
        return unconfined if self._has_failed else (*unconfined, "sandbox")

    async def prove(self) -> str | None:
        """Test the sandbox if it is wanted, and return the reason if it does not work."""
        return await self._probe() if self._is_wanted else None

    def description(self) -> Json | None:
        """Describe the walls, if they are up, for a prompt to state."""
        if not self.is_on:
            return None
        from workshop.tools.sandbox.walls import PROTECTED

        temporary = "$TMPDIR" if sys.platform == "darwin" else "/tmp"
        return {"temporary": temporary, "read_only": list(PROTECTED), "opens": list(OPENINGS)}

    def frees(self, approval: Approval, is_trusted: bool) -> bool:
        """Say whether the run's mode makes this approval unnecessary.

        If only the settings turn it on, an untrusted agent is confined but must still ask.
        """
        if not (self.is_on and (self._settings.sandbox or is_trusted)):
            return self._settings.accepts_edits and self._is_ordinary_edit(approval)
        return approval.is_sandboxed or self._is_ordinary_edit(approval)

    async def would_free(self, approval: Approval) -> bool:
        """Whether choosing the sandbox would be an answer to this approval."""
        is_contained = approval.can_be_sandboxed or self._is_ordinary_edit(approval)
        return is_contained and not approval.is_outside and not await self._probe()

    def hides(self, secret: Path) -> bool:
        """Whether a secret file is in one of the places where the walls look for those."""
        from workshop.tools.sandbox.walls import credential_paths

        is_above = real_path(secret).parent in self._workspace.parents
        return is_above or is_within(secret, self._workspace, self._worktrees, *credential_paths())

    def protects(self, approval: Approval) -> bool:
        """Whether it changes something that Workshop or git would later trust or run."""
        if approval.tool not in WRITERS or not approval.paths:
            return False
        from workshop.tools.sandbox import walls

        real = approval.paths[-1]
        if passes_through_git(real):
            return True
        if any(_is_within_any_case(real, own) for own in (self._worktrees, self._temporary)):
            return False  # These lie in the data folder, but are the run's own.
        own = (self._config.user_file.parent, *walls.credential_paths())
        guarded = [place for place in own if not _is_within_any_case(self._workspace, place)]
        guarded += walls.protected_paths(self._config, self._workspace)
        if repository := walls.GitFolders.around(self._workspace):
            guarded += repository.obeyed()
        if any(path.name.lower().endswith(LOADED) for path in approval.paths):
            guarded += walls.agent_folders(self._config, self._workspace)
        return any(_is_within_any_case(real, path) for path in guarded)

    def _is_ordinary_edit(self, approval: Approval) -> bool:
        is_edit = approval.tool in WRITERS and bool(approval.paths)
        return is_edit and not (approval.is_outside or self.protects(approval))

    async def _probe(self) -> str | None:
        from workshop.tools.shell.process import probe

        why = await probe()
        self._is_proven, self._has_failed = why is None, why is not None
        return why


def _is_within_any_case(path: Path, folder: Path) -> bool:
    """Letter case is ignored, since many file systems ignore it."""
    return Path(os.path.realpath(path).lower()).is_relative_to(os.path.realpath(folder).lower())


def _remove(folder: Path) -> None:
    """Remove a folder, though Go's cache and an overlay leave read-only ones in it."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
