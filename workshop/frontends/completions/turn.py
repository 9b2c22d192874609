"""One turn of a conversation, from the request's message to the reply or the error."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Struct

from workshop import events
from workshop.agentfile import Entry
from workshop.engine import Engine, Run
from workshop.errors import Code, WorkshopError
from workshop.frontends.completions.conversations import Conversation, Conversations, ResumePoint
from workshop.frontends.completions.history import History
from workshop.frontends.completions.refusals import ApiError
from workshop.frontends.completions.reply import ReplyWriter
from workshop.frontends.completions.request import ChatRequest, digest
from workshop.records import Bookmark
from workshop.spending import Spending


class Completion(Struct, frozen=True):
    text: str
    is_cut_off: bool
    spent: Spending


class Receipt(Struct, frozen=True):
    """The record of a request with an Idempotency-Key, left as its turn begins and as it ends."""

    fingerprint: str
    id: str
    created: int
    spent_before: Spending
    completion: Completion | None = None


class Turn:
    """A turn runs in a task of its own, since a retry with the same key may watch it too."""

    def __init__(
        self, engine: Engine, conversations: Conversations, agent: Entry, request: ChatRequest
    ) -> None:
        self._engine, self._conversations = engine, conversations
        self._agent, self._request = agent, request
        self._history = History(request, str(engine.config.workspace))
        self.key = request.key and digest(self._history.owner, "key", request.key)
        self.fingerprint = digest(self._history.name, request.is_streamed)
        self.id, self.created = "", int(time.time())
        self.reply = ReplyWriter(request.is_streamed, self._wake_watchers)
        self.is_abandoned = False
        self._watchers: list[asyncio.Event] = []
        self._is_over = asyncio.Event()
        self._has_asked = False  # for the next message

    def start(self, on_done: Callable[[], object]) -> None:
        self.outcome = asyncio.create_task(self._outcome())
        self.outcome.add_done_callback(lambda _: on_done())
        self.outcome.add_done_callback(lambda _: self._wake_watchers())

    @contextlib.contextmanager
    def watched(self) -> Iterator[asyncio.Event]:
        """Yield an event that is set on each change. The last watcher to leave stops the turn."""
        self._watchers.append(changed := asyncio.Event())
        try:
            yield changed
        finally:
            self._watchers.remove(changed)
            if not self._watchers:
                self.abandon()

    def abandon(self) -> None:
        if not self._is_over.is_set():
            self.is_abandoned = True
            self._is_over.set()

    def check_same(self, fingerprint: str) -> None:
        if fingerprint != self.fingerprint:
            why = "this Idempotency-Key has been used for a different request; send a new one"
            raise ApiError(422, "idempotency_key_reused", why)

    def _wake_watchers(self) -> None:
        for changed in self._watchers:
            changed.set()

    async def _outcome(self) -> Completion | ApiError:
        try:
            return await self._work()
        except WorkshopError as error:
            return ApiError.of(error)
        except ApiError as error:
            return error

    async def _work(self) -> Completion:
        if self.key and (bookmarks := self._engine.bookmarks(self.key, limit=1)):
            earlier = bookmarks[0]
            receipt = msgspec.json.decode(earlier.data, type=Receipt)
            self.check_same(receipt.fingerprint)
            if receipt.completion:
                self.id, self.created = receipt.id, receipt.created
                self.reply.pieces.append(receipt.completion.text)
                return receipt.completion
            if self._must_resume(earlier):
                return await self._follow(await self._conversations.resume(earlier.run), earlier)
        found = await self._conversations.go_on(self._agent, self._request, self._history)
        return await self._follow(found, None)

    def _must_resume(self, begun: Bookmark) -> bool:
        """Whether a retry must resume the earlier try, which left the bookmark `begun`.

        A try that failed before it had any side effect can simply be made again.
        """
        log = self._engine.log(self._engine.find(begun.run))
        has_acted = any(entry.seq > begun.seq for entry in log.of("intent"))
        has_failed = any(isinstance(it, events.RoundFailed) for it in _since(begun, log.events()))
        return not begun.is_at_end and (has_acted or not has_failed)

    async def _follow(self, conversation: Conversation, begun: Bookmark | None) -> Completion:
        run, name = conversation.run, None
        conversation.listener = lambda event: self._hear(run, event)
        try:
            receipt = self._take_over(run, begun) if begun else await self._begin(run)
            run.begin().add_done_callback(self._on_run_done)
            await self._is_over.wait()
            run.begin().remove_done_callback(self._on_run_done)
            conversation.listener = None
            if self.is_abandoned:
                raise ApiError.of_run(None, f"the turn was stopped (run {run.id})")
            point = await self._conclude(run)
            spent = run.record.spent.since(receipt.spent_before)
            completion = Completion(self.reply.text, self.reply.is_cut_off, spent)
            done = msgspec.structs.replace(receipt, completion=completion)
            after = self._history.name_after(completion.text)
            # The point comes last, so that it is at the run's very end.
            await run.bookmark(self._keyed(done) | {after: _json(point)})
            name = after
            return completion
        finally:
            await self._conversations.release(conversation, name)

    async def _begin(self, run: Run) -> Receipt:
        self.id = f"chatcmpl-{run.id}-{run.state.seq}"
        receipt = Receipt(self.fingerprint, self.id, self.created, run.record.spent)
        if self.key:
            await run.bookmark(self._keyed(receipt))
        return receipt

    def _take_over(self, run: Run, begun: Bookmark) -> Receipt:
        """Take over an earlier try's receipt, and begin the reply with what that try had said."""
        receipt = msgspec.json.decode(begun.data, type=Receipt)
        self.id, self.created = receipt.id, receipt.created
        past = run.history() if run.is_local else self._engine.log(run.record).events()
        for event in _since(begun, past):
            self.reply.hear(event)
        return receipt

    def _keyed(self, receipt: Receipt) -> dict[str, str]:
        return {self.key: _json(receipt)} if self.key else {}

    def _hear(self, run: Run, event: events.Event) -> None:
        self.reply.hear(event)
        self._has_asked |= isinstance(event, events.InputRequested)
        asking = run.state.input_request
        if self._has_asked and asking and (asking.within_turn or not run.state.is_busy):
            self._is_over.set()

    def _on_run_done(self, _: object) -> None:
        self._is_over.set()

    async def _conclude(self, run: Run) -> ResumePoint:
        """Finish the reply, and return where the run stands.

        It raises if the turn has failed, even if the script has caught that and goes on.
        """
        messages, failure = len(run.state.messages), self.reply.failure
        if not (run.state.finished or run.begin().done()):
            if failure:
                raise ApiError.of_run(Code.PROVIDER, f"{failure.message} (run {run.id})")
            return ResumePoint(messages)
        finished = await run.finish()
        if question := next((it for it in finished.waits if it.kind == "question"), None):
            self.reply.ask(question)
            return ResumePoint(messages, question.id)
        if finished.status != "completed":
            why = finished.error or f"the run is {finished.status}"
            raise ApiError.of_run(finished.code, f"{why} (run {run.id})")
        self.reply.conclude(finished, self._engine.output(run.record))
        return ResumePoint(messages, has_ended=True)


def _since(bookmark: Bookmark, past: Iterable[events.Event]) -> Iterator[events.Event]:
    return (event for event in past if event.provenance.seq > bookmark.seq)


def _json(value: Struct) -> str:
    return msgspec.json.encode(value).decode()
