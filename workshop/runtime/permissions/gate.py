"""Whether a run may do something: by a flag, by the user's settings, or by asking."""

import asyncio
import zlib
from collections.abc import Container, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from workshop import events
from workshop.errors import did_you_mean
from workshop.launch import Options
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Request
from workshop.runtime.waits import Waits
from workshop.tools.base import Approval, ToolError

OUTSIDE = "outside"  # the permission to write outside the workspace
_NOBODY = "nobody is there to approve it"
# Words that stand for more than a tool of that name.
_ALSO = {
    "all": ["*"],
    "web": ["fetch", "search"],
    "bash": ["worktree"],
    "edit": ["worktree"],
    "write": ["worktree"],
}


def _patterns(words: Iterable[str]) -> set[str]:
    names = {name.strip().rpartition("/")[2] for word in words for name in word.split(",")}
    return names.union(*(_ALSO.get(name, ()) for name in names))


def misspelt(words: Iterable[str], source: str) -> list[str]:
    """Warnings about --allow. A word that the agent's `source` has may name some other tool."""
    known = [*_ALSO, *_ALSO["web"], OUTSIDE, "worktree", "read", "ls", "find", "grep"]
    unknown = (
        word for word in sorted(_patterns(words)) if word not in known and word not in source
    )
    return [
        f"--allow {word} names no built-in tool{hint}"
        for word in unknown
        if (hint := did_you_mean(word, known))
    ]


def _covers(patterns: set[str], need: str) -> bool:
    return any(fnmatchcase(need, pattern) for pattern in patterns)


class Permissions:
    def __init__(
        self, recorder: Recorder, waits: Waits, options: Options, own_tools: Container[str]
    ) -> None:
        self._recorder, self._waits = recorder, waits
        self._own_tools = own_tools  # The caller handed these to the run, and so has approved them.
        self._flags, self._standing = _patterns(options.allow), set[str]()
        self.is_trusted = recorder.run.settings.trusted
        self.granted: set[str] = set()  # for this run, until it ends or is interrupted
        self._turn = asyncio.Lock()  # One "for this run" then answers those behind it.
        self.is_sandboxed = False  # The sandbox was chosen, and its probe has passed.
        self.denied_paths: tuple[Path, ...] = ()  # real paths that exist and may not be read
        self._told: set[str] = set()
        self.last_lacked: list[str] = []  # what nobody was there to approve

    def use_standing(self, words: Iterable[str]) -> None:
        self._standing = _patterns(words)

    def limit_trust(self, is_file_trusted: bool) -> None:
        """All of a run's code shares one VM, so it is only as trustworthy as the least of it."""
        self._recorder.run.settings.trusted &= is_file_trusted
        self.is_trusted &= is_file_trusted

    async def require(self, request: Request, approval: Approval) -> None:
        if not self._missing(approval):
            return
        with self._waits.idle(request):
            await self._turn.acquire()
        try:
            why = await self._refusal(request, approval)
        finally:
            self._turn.release()
        if why:
            raise ToolError(
                f"permission to {approval.summary} was refused: {why}. Nothing was done; "
                "don't try to reach the same end another way",
                denied=True,
            )

    async def _refusal(self, request: Request, approval: Approval) -> str | None:
        if not (missing := self._missing(approval)):
            return None
        waits = self._waits
        if not (waits.can_approve or waits.parks):
            self._tell_of_the_flag(request, approval, missing)
            self.last_lacked = missing
            return _NOBODY
        if (answer := await self._ask(request, approval)) == "no":
            return "the operator said no" if waits.can_approve or waits.parks else _NOBODY
        self.granted.update(missing if answer == "run" else ())
        return None

    def _missing(self, approval: Approval) -> list[str]:
        if approval.is_users_own and (self.is_trusted or approval.tool in self._own_tools):
            return []
        patterns = self._flags | self._standing if self.is_trusted else self._flags
        needs = [approval.tool, OUTSIDE] if approval.is_outside else [approval.tool]
        return [need for need in needs if need not in self.granted and not _covers(patterns, need)]

    async def _ask(self, request: Request, approval: Approval) -> str:
        outside = " (outside the workspace)" if approval.is_outside else ""
        summary = approval.summary + (outside if outside not in approval.summary else "")
        # The name is the same in any process that asks the same.
        name = f"{request.id}.{zlib.crc32(ascii((summary, approval.preview)).encode()):x}"
        tool, preview = approval.tool, (approval.preview, approval.language)
        wait = events.Wait("approval", name, summary, ("yes", "no"), tool, *preview)
        if brought := self._waits.take_brought(wait):
            return brought
        if self._waits.brought and self._waits.brought[0].id.startswith(f"{request.id}."):
            self._waits.brought = None
            changed = "what was to be approved has changed since, so that answer does not count"
            self._recorder.emit(events.Warned(changed), request)
        is_shown, answer = self._waits.can_approve, "no"

        def announce() -> None:
            if is_shown:
                self._recorder.emit(
                    events.ApprovalRequested(name, tool, summary, *preview), request
                )

        try:
            return (answer := await self._waits.answer_to(request, wait, announce))
        finally:
            if is_shown:
                self._recorder.emit(events.ApprovalAnswered(name, answer), request)

    def _tell_of_the_flag(self, request: Request, approval: Approval, missing: list[str]) -> None:
        flags = " ".join(f"--allow {need}" for need in missing)
        if flags not in self._told:
            self._told.add(flags)
            message = f"refused to {approval.summary}; to permit it, run with {flags}"
            if approval.is_users_own or all(_covers(self._standing, need) for need in missing):
                message += ", or read the agent and run `workshop trust` in its project"
            self._recorder.emit(events.Warned(message), request)
