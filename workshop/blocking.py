"""`run`, `resume` and `answer`, for callers that simply wait for the result."""

import asyncio
import contextlib
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Unpack

from workshop.api import FilePath, Flags, Workshop
from workshop.engine import Run
from workshop.errors import WorkshopError
from workshop.events import ApprovalRequested, Event
from workshop.posts import Offer, Post
from workshop.results import Result

OnEvent = Callable[[Event], object]
Approve = Callable[[ApprovalRequested], bool | Offer]


def run(
    agent: FilePath,
    text: str = "",
    *,
    args: Mapping[str, object] | None = None,
    name: str | None = None,
    input: FilePath | None = None,
    folder: FilePath | None = None,
    on_event: OnEvent | None = None,
    approve: Approve | None = None,
    **flags: Unpack[Flags],
) -> Result:
    """Run an agent to its end. It raises `RunFailed` if the run fails."""
    flags = _for_a_caller_who_waits(flags, approve)
    return _BlockingRun(on_event, approve).wait(
        folder, lambda shop: shop.start(agent, text, args=args, name=name, input=input, **flags)
    )


def resume(
    run: str,
    text: str = "",
    *,
    moved_to: FilePath | None = None,
    folder: FilePath | None = None,
    on_event: OnEvent | None = None,
    approve: Approve | None = None,
    **flags: Unpack[Flags],
) -> Result:
    """Go on with a run, given by its name or its id, to its end."""
    flags = _for_a_caller_who_waits(flags, approve)
    return _BlockingRun(on_event, approve).wait(
        folder, lambda shop: shop.resume(run, text, moved_to=moved_to, **flags)
    )


def answer(
    run: str,
    answer: str | bool,
    *,
    to: str | None = None,
    folder: FilePath | None = None,
    on_event: OnEvent | None = None,
    approve: Approve | None = None,
    **flags: Unpack[Flags],
) -> Result:
    """Answer what a run waits for, and go on with it until it ends or waits again."""
    flags = _for_a_caller_who_waits(flags, approve)
    return _BlockingRun(on_event, approve).wait(
        folder, lambda shop: shop.answer(run, answer, to=to, **flags)
    )


def _for_a_caller_who_waits(flags: Flags, approve: Approve | None) -> Flags:
    if flags.get("attended") or flags.get("more_input"):
        raise WorkshopError("nobody could send this run a message; use Workshop.start for that")
    return {**flags, "answers_approvals": approve is not None}


def _answer_text(given: object, asked: ApprovalRequested) -> str:
    if isinstance(given, bool):
        return "once" if given else "no"
    if isinstance(given, Offer) and given in asked.offers:
        return given.answer
    # The text "no" must not pass for a yes.
    raise TypeError(f"approve must return True or False, or one of the offers, not {given!r}")


class _BlockingRun:
    """The run has a thread and a loop of its own, so the caller's loop and signals stay theirs.

    The callbacks run on the caller's thread, where they may block or ask at the terminal.
    """

    def __init__(self, on_event: OnEvent | None, approve: Approve | None) -> None:
        for name, callback in (("on_event", on_event), ("approve", approve)):
            if inspect.iscoroutinefunction(callback):
                raise TypeError(f"{name} can't be async here; use Workshop.start and run.events()")
        self._on_event, self._approve = on_event, approve
        self._loop = asyncio.new_event_loop()
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._outcome: Future[Result] = Future()
        self._run: Run | None = None

    def wait(self, folder: FilePath | None, launch: Callable[[Workshop], Awaitable[Run]]) -> Result:
        task = self._loop.create_task(self._follow(folder, launch))
        thread = threading.Thread(target=self._work, args=(task,), name="workshop", daemon=True)
        thread.start()
        try:
            while (event := self._events.get()) is not None:
                self._call_back(event)
        except BaseException:  # After Ctrl-C or a callback's fault, the run can be resumed.
            with contextlib.suppress(RuntimeError):  # It has just ended by itself.
                self._loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.join()
        return self._outcome.result()

    def _call_back(self, event: Event) -> None:
        if self._on_event:
            self._on_event(event)
        if self._approve and self._run and isinstance(event, ApprovalRequested):
            answer = Post("approval", _answer_text(self._approve(event), event), event.approval)
            with contextlib.suppress(RuntimeError):  # The run has ended meanwhile.
                self._loop.call_soon_threadsafe(self._run.post, answer)

    async def _follow(
        self, folder: FilePath | None, launch: Callable[[Workshop], Awaitable[Run]]
    ) -> Result:
        async with Workshop(folder) as shop:
            self._run = await launch(shop)
            if self._on_event or self._approve:
                self._run.listen(self._events.put)
            return await self._run.result()

    def _work(self, task: asyncio.Task[Result]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                self._outcome.set_result(runner.get_loop().run_until_complete(task))
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            self._events.put(None)
