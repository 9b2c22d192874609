"""`run`, `resume`, `answer`, `batch` and `compare`, for callers that simply wait for the result."""

import asyncio
import contextlib
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, Generic, TypeVar, Unpack

from workshop.api import BatchFlags, CompareFlags, FilePath, Flags, Rows, Workshop
from workshop.engine import Run
from workshop.events import ApprovalRequested, Event
from workshop.types.errors import WorkshopError
from workshop.types.options import Offer, Post
from workshop.types.records import Progress
from workshop.types.results import BatchResult, Comparison, Result

T = TypeVar("T")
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
    flags = _blocking_flags(flags, approve)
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
    """Resume a run, given by its name or its id, to its end."""
    flags = _blocking_flags(flags, approve)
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
    """Answer what a run waits for, and run it until it ends or waits again."""
    flags = _blocking_flags(flags, approve)
    return _BlockingRun(on_event, approve).wait(
        folder, lambda shop: shop.answer(run, answer, to=to, **flags)
    )


def batch(
    agent: FilePath,
    rows: Rows,
    *,
    output: FilePath,
    folder: FilePath | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **flags: Unpack[BatchFlags],
) -> BatchResult:
    """Run an agent on each row of a table. Rows that fail are counted, and raise nothing."""
    return _with_progress(
        lambda shop, tell: shop.batch(agent, rows, output=output, on_progress=tell, **flags),
        folder,
        on_progress,
    )


def compare(
    *baselines: str,
    folder: FilePath | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **flags: Unpack[CompareFlags],
) -> Comparison:
    """Run today's agent over the inputs of a batch or of some runs, with no side effects."""
    return _with_progress(
        lambda shop, tell: shop.compare(*baselines, on_progress=tell, **flags), folder, on_progress
    )


def _with_progress(
    start: Callable[[Workshop, Callable[[Progress], object]], Awaitable[T]],
    folder: FilePath | None,
    on_progress: Callable[[Progress], object] | None,
) -> T:
    if inspect.iscoroutinefunction(on_progress):
        raise TypeError("on_progress can't be async")
    background = _Background[T]()

    async def work() -> T:
        async with Workshop(folder) as shop:
            return await start(shop, background.tell)

    return background.wait(work(), on_progress or (lambda _: None))


def _blocking_flags(flags: Flags, approve: Approve | None) -> Flags:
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
    def __init__(self, on_event: OnEvent | None, approve: Approve | None) -> None:
        for name, callback in (("on_event", on_event), ("approve", approve)):
            if inspect.iscoroutinefunction(callback):
                raise TypeError(f"{name} can't be async here; use Workshop.start and run.events()")
        self._on_event, self._approve = on_event, approve
        self._background = _Background[Result]()
        self._run: Run | None = None

    def wait(self, folder: FilePath | None, launch: Callable[[Workshop], Awaitable[Run]]) -> Result:
        return self._background.wait(self._follow(folder, launch), self._call_back)

    def _call_back(self, event: Event) -> None:
        if self._on_event:
            self._on_event(event)
        if self._approve and self._run and isinstance(event, ApprovalRequested):
            answer = Post("approval", _answer_text(self._approve(event), event), event.approval)
            with contextlib.suppress(RuntimeError):  # The run has ended meanwhile.
                self._background.loop.call_soon_threadsafe(self._run.post, answer)

    async def _follow(
        self, folder: FilePath | None, launch: Callable[[Workshop], Awaitable[Run]]
    ) -> Result:
        async with Workshop(folder) as shop:
            self._run = await launch(shop)
            if self._on_event or self._approve:
                self._run.listen(self._background.tell)
            return await self._run.result()


class _Background(Generic[T]):
    """Runs work on a thread and a loop of its own, leaving the caller's loop and signals alone.

    The callback runs on the caller's thread, where it may block or ask at the terminal.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._reports: queue.SimpleQueue[object] = queue.SimpleQueue()  # None follows the last.
        self._outcome: Future[T] = Future()

    def tell(self, report: object) -> None:
        self._reports.put(report)

    def wait(self, work: Coroutine[Any, Any, T], call_back: Callable[[Any], object]) -> T:
        task = self.loop.create_task(work)
        thread = threading.Thread(target=self._work, args=(task,), name="workshop", daemon=True)
        thread.start()
        try:
            while (report := self._reports.get()) is not None:
                call_back(report)
        except BaseException:  # After Ctrl-C or a callback's fault, the work can be resumed.
            with contextlib.suppress(RuntimeError):  # It has just ended by itself.
                self.loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.join()
        return self._outcome.result()

    def _work(self, task: asyncio.Task[T]) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                self._outcome.set_result(runner.get_loop().run_until_complete(task))
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            self._reports.put(None)
