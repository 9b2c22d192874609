"""Finds the run that a request continues, and keeps a few that are between turns.

The protocol has no name for a conversation: each request repeats all of it. So each reply leaves a
bookmark in its run, named after the words so far. A run resumes only from a bookmark at its very
end, and for one request alone. Whoever else comes with the same words gets a fork from that place,
and words that fit several runs get none of them.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence

import msgspec
from msgspec import Struct

from workshop.agentfile import AgentEntry, build_args, programs
from workshop.agentfile.arguments import json_object
from workshop.agentfile.programs import Needs
from workshop.engine import Engine, Run
from workshop.events import Event, InputRequested
from workshop.frontends import commands
from workshop.frontends.completions.request import (
    ApiError,
    ChatRequest,
    ClientMessage,
    digest,
    invalid,
    unsupported,
)
from workshop.frontends.intake import Upload, as_files
from workshop.types.errors import Code, WorkshopError
from workshop.types.options import Fork, Launch, Opening, Options, Post, Resume, Start
from workshop.types.records import Bookmark, RunRecord

MOST_COMPARED = 200  # A trimmed history is recognised by up to this many of its last messages.

_INSTRUCTIONS = "These instructions are from the program that the user is talking through."
_EARLIER = "These messages came before the one above. Answer that one, in their light."

MOST_REPLIES_BACK = 50  # A history that differs from ours for longer counts as unknown.
_MOST_ALIKE = 50  # Only this many bookmarks of one name are looked at.
_GRACE_SECONDS = 25  # for a background task's side effect, when its run must make room
_OPTIONS = Options(more_input=True, require_model=True)


class ResumePoint(Struct, frozen=True, omit_defaults=True):
    """Where a run stood after a reply. The bookmark that follows the reply holds one."""

    messages: int  # how many the run had taken
    question: str | None = None  # the id of the question that the reply asked
    has_ended: bool = False
    said: list[str] = []  # for a caller with a `user`, the hashes of the last messages
    instructions: list[str] | None = None  # the hashes of the system messages that it has

    @classmethod
    def of(cls, bookmark: Bookmark) -> "ResumePoint":
        return msgspec.json.decode(bookmark.data, type=cls)


class NewInput(Struct, frozen=True):
    """The messages that a run has yet to get, as the last one and its context."""

    text: str
    files: tuple[Upload, ...]
    context: tuple[Upload, ...]  # It is attached, so that any agent passes it on to its model.
    has_replies: bool

    @classmethod
    def of(cls, messages: Sequence[ClientMessage]) -> "NewInput":
        *earlier, last = (message for message in messages if message.role != "system")
        system = [message.text for message in messages if message.role == "system"]
        said = [f"{message.name or message.role}: {message.text}" for message in earlier]
        context = [
            *_as_file("instructions", _INSTRUCTIONS, list(filter(str.strip, system))),
            *_as_file("earlier messages", _EARLIER, said),
            *(file for message in messages if message is not last for file in message.files),
        ]
        has_replies = any(message.role == "assistant" for message in earlier)
        return cls(last.text or "See what is attached.", last.files, tuple(context), has_replies)


class ClientHistory:
    """Two requests get the same names only if their folder, agent, caller and words are equal.

    A place in it is the number of messages before that place.
    """

    def __init__(self, request: ChatRequest, folder: str) -> None:
        self._messages = request.messages
        self.owner = digest(folder, request.caller)
        self.names = [digest(self.owner, request.agent)]  # of each place
        if request.previous:
            self.names = [digest(self.names[0], request.previous)]
        for message in request.messages:
            self.names.append(_following(self.names[-1], message))
        self._hashes = [_short_hash(message) for message in request.messages]

    def name_after(self, reply: str) -> str:
        """Return the name that the next request will have, if it follows this reply."""
        return _following(self.names[-1], ClientMessage("assistant", reply))

    def alias_after(self, reply: str) -> str:
        """Return a name that the next request will have even if it leaves out all before."""
        return _following(self.names[0], ClientMessage("assistant", reply))

    def alias_at(self, place: int) -> str:
        return _following(self.names[0], self._messages[place - 1])

    def places_after_replies(self) -> list[int]:
        """List them, the latest first."""
        numbered = enumerate(self._messages, 1)
        return [place for place, message in numbered if message.role == "assistant"][::-1]

    def said(self, start: int = 0, end: int | None = None) -> list[str]:
        """Return the hashes of what the user and the agent said between two places."""
        pairs = zip(self._messages[start:end], self._hashes[start:end], strict=True)
        return [hashed for message, hashed in pairs if message.role != "system"][-MOST_COMPARED:]

    def likeness(self, point: ResumePoint, place: int) -> int:
        """Rank `point` as a match for the messages before `place`, from 3 down to 0 for none."""
        said, unmatched = self.said(0, place), iter(point.said)
        if said == point.said[-len(said) :]:
            return 3 if len(said) == len(point.said) else 2
        return int(all(hashed in unmatched for hashed in said))  # It leaves out some in between.

    def since(self, point: ResumePoint, place: int) -> NewInput:
        """Return the messages after `place`, and any system message that has changed before it."""
        known = set(self._hashes if point.instructions is None else point.instructions)
        pairs = zip(self._messages[:place], self._hashes, strict=False)
        changed = [one for one, hashed in pairs if one.role == "system" and hashed not in known]
        return NewInput.of([*changed, *self._messages[place:]])

    def instructions(self) -> list[str]:
        """Return the hashes of the system messages."""
        pairs = zip(self._messages, self._hashes, strict=True)
        return [hashed for message, hashed in pairs if message.role == "system"]


def with_reply(said: list[str], reply: str) -> list[str]:
    return [*said, _short_hash(ClientMessage("assistant", reply))][-MOST_COMPARED:]


def _following(name: str, message: ClientMessage) -> str:
    # Clients trim what they keep, and some sign each reply with a name of their own.
    speaker = message.name if message.role == "user" else ""
    return digest(name, message.role, speaker, message.text.strip(), message.files)


def _short_hash(message: ClientMessage) -> str:
    return _following("", message)[:10]


def _as_file(name: str, heading: str, texts: list[str]) -> list[Upload]:
    return [Upload(name, "\n\n".join([heading, *texts]).encode())] if texts else []


class ServedConversation:
    """A run in this process, whose events go to the turn under way."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.said: list[str] = []  # the hashes of its messages, if a request may have trimmed them
        self.instructions: list[str] | None = None  # those that it has, if it could take no more
        self.listener: Callable[[Event], None] | None = None
        run.listen(lambda event: self.listener(event) if self.listener else None)


class HistoryPoint(Struct, frozen=True):
    """The place in a run after one of its replies."""

    run: str
    name: str  # of the bookmark there
    point: ResumePoint


class _Idle(Struct):
    conversation: ServedConversation
    place: HistoryPoint
    timer: asyncio.TimerHandle

    @property
    def has_heard_no_more(self) -> bool:
        """Someone who has attached to an idle run may have sent it a message."""
        return len(self.conversation.run.state.messages) == self.place.point.messages


class Conversations:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._limits = engine, engine.config.limits
        self._idle: dict[str, _Idle] = {}  # by run, the longest idle first
        self._busy: set[str] = set()
        self._moving: dict[str, asyncio.Task[None]] = {}  # on their way out of memory, or into it

    # Finding the run

    async def deliver(
        self,
        agent: AgentEntry,
        request: ChatRequest,
        history: ClientHistory,
        previous: HistoryPoint | None,
    ) -> ServedConversation:
        """Give the request's message to a run, and return that. Hand it back with `release`."""
        ends = history.places_after_replies()
        for end in ends[-1:] if previous else ends[:MOST_REPLIES_BACK]:
            if not (place := previous or self._only_place(request, history, end)):
                continue
            if place.point.has_ended:
                break
            if _can_take(place.point, new_input := history.since(place.point, end)):
                if not place.point.question:
                    _refuse_command(new_input)
                found = await self._deliver_at(place, new_input)
                found.said = [*(place.point.said or history.said(0, end)), *history.said(end)]
                found.instructions = place.point.instructions if place.point.question else None
                return found
        if previous:
            why = "names a run that can't continue with this; send the whole conversation as input"
            raise invalid("previous_response_id", why)
        return await self._start(agent, NewInput.of(request.messages), request.user)

    def _only_place(
        self, request: ChatRequest, history: ClientHistory, end: int
    ) -> HistoryPoint | None:
        """Return the place that the messages before `end` lead to, unless that is in doubt."""
        places = self._places(history.names[end])
        if request.user and not places:
            places = self._likeliest_places(history, end)
        if len(places) < 2:
            return next(iter(places), None)
        standing = [place for place in places if self._stands_at(place)]
        if request.user:  # One person may well say the same every day.
            places = standing or places
        # A regeneration may give the same reply again, and then its fork is the same caller's.
        is_one_run = len({place.run for place in places}) == 1
        if is_one_run or len({(self._first_run(place.run), place.name) for place in places}) == 1:
            return (standing or places)[0]
        if all(place.point.question for place in places):
            why = (  # A new run would take the answer for its task.
                "several runs have asked this question after the same words, so the answer could "
                "reach the wrong one; begin again, with a `user` that no other conversation has"
            )
            raise ApiError(400, "ambiguous_conversation", why, "user")
        return None

    def _first_run(self, run: str) -> str:
        """Return the run that this one was forked from, at any remove."""
        with contextlib.suppress(WorkshopError):  # It may have been forgotten.
            while parent := self._engine.find(run).parent:
                run = parent
        return run

    def _places(self, name: str) -> list[HistoryPoint]:
        bookmarks = self._engine.bookmarks(name, limit=_MOST_ALIKE)
        return [
            HistoryPoint(bookmark.run, name, ResumePoint.of(bookmark)) for bookmark in bookmarks
        ]

    def _likeliest_places(self, history: ClientHistory, end: int) -> list[HistoryPoint]:
        """Look for a history that the client has trimmed, or given another system message."""
        aliases = self._engine.bookmarks(history.alias_at(end), limit=_MOST_ALIKE)
        names = dict.fromkeys(msgspec.json.decode(alias.data, type=str) for alias in aliases)
        places = [place for name in names for place in self._places(name)]
        ranks = [history.likeness(place.point, end) for place in places]
        best = max([1, *ranks])
        return [place for place, rank in zip(places, ranks, strict=True) if rank == best]

    def _bookmark_at(self, place: HistoryPoint) -> Bookmark:
        return self._engine.bookmarks(place.name, limit=1, run=place.run)[0]

    def _stands_at(self, place: HistoryPoint) -> bool:
        if place.point.has_ended:
            return False
        if idle := self._idle.get(place.run):
            is_asking = idle.conversation.run.state.input_request is not None
            return idle.place == place and idle.has_heard_no_more and is_asking
        return place.run not in self._busy and self._bookmark_at(place).is_at_end

    # Giving it the message

    async def resume(self, run: str) -> ServedConversation:
        """Resume a turn that was cut short."""
        return await self._open(Resume(run))

    async def _deliver_at(self, place: HistoryPoint, new_input: NewInput) -> ServedConversation:
        await self._settled(place.run)
        if new_input.has_replies or not self._stands_at(place):
            return await self._fork(place, new_input)
        if idle := self._idle.get(place.run):
            with as_files(new_input.files + new_input.context) as files:
                idle.conversation.run.post(Post("queue", new_input.text, files=files))
            self._idle.pop(place.run).timer.cancel()
            self._busy.add(place.run)
            return idle.conversation
        try:
            if place.point.question:
                return await self._answer(place.run, place.point.question, new_input)
            return await self._open(
                Resume(place.run, bookmark=self._bookmark_at(place).seq), new_input
            )
        except WorkshopError as error:
            if error.code not in (Code.RUN_IS_LIVE, Code.NOT_WAITING):
                raise
        return await self._fork(
            place, new_input
        )  # Another process has the run, or has moved it on.

    async def _fork(self, place: HistoryPoint, new_input: NewInput) -> ServedConversation:
        fork = Fork(place.run, place.point.messages + 1, bookmark=self._bookmark_at(place).seq)
        if not place.point.question:
            forked = await self._open(fork, new_input)
            await self._set_aside(place.run)
            return forked
        asking = await self._engine.open(fork, _OPTIONS)
        await asking.finish()  # It comes to the question again, and waits.
        return await self._answer(asking.id, place.point.question, new_input)

    async def _set_aside(self, run: str) -> None:
        """Stop a forked run until it is asked again, or both would do its background tasks."""
        await self._settled(run)
        if run in self._idle:
            self._unload(run, _GRACE_SECONDS, wakes=False)
            return
        with contextlib.suppress(WorkshopError):
            if self._engine.find(run).outcome.suspended:
                await self._engine.cancel(run)

    async def _answer(self, run: str, question: str, new_input: NewInput) -> ServedConversation:
        return await self._open(Resume(run, answer=new_input.text, answer_to=question))

    async def _start(
        self, entry: AgentEntry, new_input: NewInput, user: str | None
    ) -> ServedConversation:
        agent = programs.load(entry, cache_in=self._engine.config.data)
        converses = Needs.of(agent, self._engine.catalog).may_take_input
        options = Options(more_input=converses, require_model=True)
        is_data = agent.input or (
            agent.args is not None and json_object(new_input.text) is not None
        )
        if converses and not is_data:
            _refuse_command(new_input)
        if is_data and new_input.files:
            raise unsupported("messages", f"{entry.name} takes this one as data, with no files")
        build_args(agent, {}, "" if agent.input else new_input.text)
        if agent.input:
            start = Start(entry.name, input=new_input.text, user=user)
            return await self._open(start, None, options)
        if is_data:  # Context would spoil the JSON.
            new_input = NewInput(new_input.text, (), (), has_replies=False)
        return await self._open(Start(entry.name, user=user), new_input, options)

    async def _open(
        self, launch: Launch, new_input: NewInput | None = None, options: Options = _OPTIONS
    ) -> ServedConversation:
        while self._idle and self._is_full:
            self._unload(next(iter(self._resting() or self._idle)), _GRACE_SECONDS)
        with as_files(new_input.files + new_input.context if new_input else ()) as files:
            opening = Opening(new_input.text if new_input else "", files)
            run = await self._engine.open(launch, options, opening)
        self._busy.add(run.id)
        return ServedConversation(run)

    # Between turns

    async def release(self, conversation: ServedConversation, place: HistoryPoint | None) -> None:
        """Keep the run idle for a while at its latest reply's `place`, or else cancel it."""
        run, conversation.listener = conversation.run, None
        try:
            if place and not run.state.finished:
                self._idle[run.id] = _Idle(conversation, place, self._idle_timer(run))
            elif run.is_local:
                await run.cancel()
        finally:
            self._busy.discard(run.id)

    async def wake(self, record: RunRecord) -> None:
        """Bring back a conversation whose background task is due."""
        if record.workspace != str(self._engine.config.workspace):
            return  # The server of that folder must find it free.
        if record.id in self._moving or record.id in self._busy or record.id in self._idle:
            return
        if self._is_full and not self._resting():
            raise WorkshopError("the server is at its limit of served_runs")
        await self._move(record.id, self._load(record))

    async def close(self) -> None:
        for run in list(self._idle):
            self._unload(run, 0)
        await asyncio.gather(*self._moving.values(), return_exceptions=True)

    @property
    def _is_full(self) -> bool:
        return len(self._idle) + len(self._busy) >= self._limits.served_runs

    def _resting(self) -> list[str]:
        """List the idle runs that have no background work under way."""
        return [run for run, idle in self._idle.items() if not idle.conversation.run.is_working]

    def _idle_timer(self, run: Run) -> asyncio.TimerHandle:
        def expire() -> None:
            if run.is_working:
                self._idle[run.id].timer = self._idle_timer(run)
            else:
                self._unload(run.id, 0)

        return asyncio.get_running_loop().call_later(self._limits.detached_idle_seconds, expire)

    def _move(self, run: str, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._moving[run] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._moving.pop(run))
        return task

    async def _settled(self, run: str) -> None:
        while moving := self._moving.get(run):
            await asyncio.wait([moving])

    def _unload(self, run: str, grace: float, *, wakes: bool = True) -> None:
        """Unload an idle run. Its closing code is skipped, since the conversation may continue."""
        idle = self._idle.pop(run)
        idle.timer.cancel()
        if wakes:
            idle.conversation.run.suspend(grace)
        else:
            idle.conversation.run.leave(grace=grace)
        self._move(run, self._keep_place(idle))

    async def _keep_place(self, idle: _Idle) -> None:
        """Move the bookmark past any background work, so that the run itself can resume."""
        run, place = idle.conversation.run, idle.place
        is_open = (await run.finish()).status in ("waiting", "interrupted")
        with contextlib.suppress(WorkshopError, IndexError):  # It has been taken or reloaded.
            if is_open and idle.has_heard_no_more and not self._bookmark_at(place).is_at_end:
                await run.bookmark({place.name: msgspec.json.encode(place.point).decode()})

    async def _load(self, record: RunRecord) -> None:
        *_, last = self._engine.log(record).of("bookmark")
        place = HistoryPoint(record.id, last.task, msgspec.json.decode(last.body, type=ResumePoint))
        conversation, is_ready = await self._open(Resume(record.id)), asyncio.Event()
        conversation.listener = lambda event: is_ready.set() if _asks(event) else None
        conversation.run.begin().add_done_callback(lambda _: is_ready.set())
        await is_ready.wait()
        await self.release(conversation, place)


def _asks(event: Event) -> bool:
    return isinstance(event, InputRequested)


def _refuse_command(new_input: NewInput) -> None:
    """Refuse a built-in command, since a caller must not touch the operator's runs or files."""
    if name := commands.built_in_name(new_input.text):
        why = f"/{name} is a command of Workshop's own, and callers can't run it."
        raise ApiError(400, "unsupported_command", f"{why} {commands.AS_TEXT}", "messages")


def _can_take(point: ResumePoint, new_input: NewInput) -> bool:
    """Whether a run at `point` can take the input. An answer to a question must be bare text."""
    return not (point.question and (new_input.files or new_input.has_replies))
