"""Whether a run may do something: by a flag, by the user's settings, or by asking."""

import asyncio
from collections.abc import Container, Iterable
from fnmatch import fnmatchcase

from workshop import events
from workshop.errors import WorkshopError, did_you_mean
from workshop.launch import Options
from workshop.runtime.recorder import Recorder
from workshop.runtime.requests import Request
from workshop.tools.base import Approval, ToolError

OUTSIDE = "outside"  # the permission to write outside the workspace
_ANSWERS = ("once", "run", "no")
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
        self,
        recorder: Recorder,
        options: Options,
        standing: Iterable[str],
        own_tools: Container[str],
    ) -> None:
        self._own_tools = own_tools  # The caller handed these to the run, and so has approved them.
        self._recorder = recorder
        self._flags, self._standing = _patterns(options.allow), _patterns(standing)
        self._granted: set[str] = set()  # for this run, for as long as its process lives
        self._can_ask = options.attended or options.answers_approvals
        self._turn = asyncio.Lock()  # so that one "for this run" answers those behind it
        self._question: tuple[str, asyncio.Future[str]] | None = None
        self._count = 0
        self._told: set[str] = set()
        self.last_lacked: list[str] = []  # what nobody was there to approve

    async def require(self, request: Request, approval: Approval) -> None:
        if not self._missing(approval):
            return
        async with self._turn:
            if not (missing := self._missing(approval)):
                return
            if not self._can_ask:
                self._tell_of_the_flag(request, approval, missing)
                why, self.last_lacked = _NOBODY, missing
            elif (answer := await self._ask(request, approval)) != "no":
                self._granted.update(missing if answer == "run" else ())
                return
            else:
                why = "the operator said no" if self._can_ask else _NOBODY
        raise ToolError(
            f"permission to {approval.summary} was refused: {why}. Nothing was done; "
            "don't try to reach the same end another way",
            denied=True,
        )

    def answer(self, approval: str, answer: str) -> None:
        if answer not in _ANSWERS:
            raise WorkshopError(f"an approval is answered with {', '.join(_ANSWERS)}")
        if self._question and self._question[0] == approval and not self._question[1].done():
            self._question[1].set_result(answer)

    def refuse_from_now_on(self) -> None:
        self._can_ask = False
        if self._question:
            self.answer(self._question[0], "no")

    def _missing(self, approval: Approval) -> list[str]:
        is_trusted = self._recorder.run.settings.trusted
        if approval.is_users_own and (is_trusted or approval.tool in self._own_tools):
            return []
        patterns = self._flags | self._standing if is_trusted else self._flags
        needs = [approval.tool, OUTSIDE] if approval.is_outside else [approval.tool]
        return [need for need in needs if need not in self._granted and not _covers(patterns, need)]

    async def _ask(self, request: Request, approval: Approval) -> str:
        self._count += 1
        name, answer = f"{request.id}.{self._count}", "no"
        self._question = name, asyncio.get_running_loop().create_future()
        outside = " (outside the workspace)" if approval.is_outside else ""
        summary = approval.summary + (outside if outside not in approval.summary else "")
        try:
            asking = events.ApprovalRequested(
                name, approval.tool, summary, approval.preview, approval.language
            )
            self._recorder.emit(asking, request)
            return (answer := await self._question[1])
        finally:
            self._question = None
            self._recorder.emit(events.ApprovalAnswered(name, answer), request)

    def _tell_of_the_flag(self, request: Request, approval: Approval, missing: list[str]) -> None:
        flags = " ".join(f"--allow {need}" for need in missing)
        if flags not in self._told:
            self._told.add(flags)
            message = f"refused to {approval.summary}; to permit it, run with {flags}"
            if approval.is_users_own or all(_covers(self._standing, need) for need in missing):
                message += ", or read the agent and run `workshop trust` in its project"
            self._recorder.emit(events.Warned(message), request)
