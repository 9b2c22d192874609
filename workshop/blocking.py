"""`run`, `resume`, `answer`, `batch` and `compare`, for callers that simply wait for the result."""

import asyncio
import contextlib
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar, Unpack

from workshop.api import BatchFlags, CompareFlags, FilePath, Flags, Rows, Workshop
from workshop.engine import Run
from workshop.events import ApprovalRequested, Event
from workshop.types.errors import WorkshopError
from workshop.types.options import Offer, Post
from workshop.types.records import Progress
from workshop.types.results import BatchResult, Comparison, Result

T = TypeVar("T")
Callback = Callable[[Any], object]
# It wraps a callback, so that the work may call it and it runs on the caller's thread.
Relay = Callable[[Callback | None], Callable[[Any], None]]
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
    start = partial(Workshop.start, agent=agent, text=text, args=args, name=name, input=input)
    return _result(start, flags, folder, on_event, approve)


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
    start = partial(Workshop.resume, run=run, text=text, moved_to=moved_to)
    return _result(start, flags, folder, on_event, approve)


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
    start = partial(Workshop.answer, run=run, answer=answer, to=to)
    return _result(start, flags, folder, on_event, approve)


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
    _refuse_async("on_progress", on_progress)
    return _wait(
        folder,
        lambda shop, relay: shop.batch(
            agent, rows, output=output, on_progress=relay(on_progress), **flags
        ),
    )


def compare(
    *baselines: str,
    folder: FilePath | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    **flags: Unpack[CompareFlags],
) -> Comparison:
    """Run today's agent over the inputs of a batch or of some runs, with no side effects."""
    _refuse_async("on_progress", on_progress)
    return _wait(
        folder,
        lambda shop, relay: shop.compare(*baselines, on_progress=relay(on_progress), **flags),
    )


def _refuse_async(name: str, callback: object, advice: str = "") -> None:
    if inspect.iscoroutinefunction(callback):
        raise TypeError(f"{name} can't be async{advice}")


def _result(
    start: Callable[..., Awaitable[Run]],
    flags: Flags,
    folder: FilePath | None,
    on_event: OnEvent | None,
    approve: Approve | None,
) -> Result:
    if flags.get("attended") or flags.get("more_input"):
        raise WorkshopError("nobody could send this run a message; use Workshop.start for that")
    for name, callback in (("on_event", on_event), ("approve", approve)):
        _refuse_async(name, callback, " here; use Workshop.start and run.events()")
    flags["answers_approvals"] = approve is not None

    async def follow(shop: Workshop, relay: Relay) -> Result:
        run, loop = await start(shop, **flags), asyncio.get_running_loop()

        def ask(event: Event) -> None:
            if approve and isinstance(event, ApprovalRequested):
                answer = Post("approval", _answer_text(approve(event), event), event.approval)
                with contextlib.suppress(RuntimeError):  # The run has ended meanwhile.
                    loop.call_soon_threadsafe(run.post, answer)

        run.listen(relay(on_event))
        run.listen(relay(approve and ask))
        return await run.result()

    return _wait(folder, follow)


def _answer_text(given: object, asked: ApprovalRequested) -> str:
    if isinstance(given, bool):
        return "once" if given else "no"
    if isinstance(given, Offer) and given in asked.offers:
        return given.answer
    # The text "no" must not pass for a yes.
    raise TypeError(f"approve must return True or False, or one of the offers, not {given!r}")


def _wait(folder: FilePath | None, work: Callable[[Workshop, Relay], Awaitable[T]]) -> T:
    """Do the work on a thread and a loop of its own, leaving the caller's loop and signals alone.

    Callbacks run on the caller's thread, where they may block or ask at the terminal.
    """
    loop, outcome = asyncio.new_event_loop(), Future[T]()
    calls = queue.SimpleQueue[Callable[[], object] | None]()  # None follows the last.

    def relay(callback: Callback | None) -> Callable[[Any], None]:
        return lambda report: calls.put(partial(callback, report)) if callback else None

    async def in_workshop() -> T:
        async with Workshop(folder) as shop:
            return await work(shop, relay)

    def run_loop() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                outcome.set_result(runner.get_loop().run_until_complete(task))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            calls.put(None)

    task = loop.create_task(in_workshop())
    thread = threading.Thread(target=run_loop, name="workshop", daemon=True)
    thread.start()
    try:
        while call := calls.get():
            call()
    except BaseException:  # After Ctrl-C or a callback's fault, the work can be resumed.
        with contextlib.suppress(RuntimeError):  # It has just ended by itself.
            loop.call_soon_threadsafe(task.cancel)
        raise
    finally:
        thread.join()
    return outcome.result()
