"""`workshop.Workshop` and the runs that it gives."""

import asyncio
import functools
import inspect
import threading

import pytest
from support.server import Fail, Say

import workshop
from workshop import Code


def in_a_shop(test):
    """Runs an async test on a loop of its own, and gives it an open Workshop as `shop`."""

    @functools.wraps(test)
    def run(project, **fixtures):
        async def hosted():
            async with workshop.Workshop() as shop:
                await test(shop, project, **fixtures)

        asyncio.run(hosted())

    run.__signature__ = inspect.signature(functools.partial(test, None))
    return run


async def until(run, kind):
    async for event in run.events():
        if event.kind == kind:
            return event
    pytest.fail(f"the run ended with no {kind}")


@in_a_shop
async def test_a_conversation_is_held_forked_and_resumed(shop, project, server):
    run = await shop.start("chat", attended=True)
    for text in ("one", "two"):
        await run.send(text)
        assert (await until(run, "assistant_reply")).text == f"echo: {text}"
    await run.end_input()
    assert (await run.result()).text == "echo: two"
    with pytest.raises(workshop.WorkshopError) as raised:
        await run.send("late")
    assert raised.value.code is Code.RUN_HAS_ENDED

    for launch, said in (
        (lambda: shop.fork(run.id, "other", at=2), ["one", "other"]),
        (lambda: shop.resume(run.id, "three"), ["one", "two", "three"]),
    ):
        await (await launch()).result()
        sent = server.requests[-1].messages
        assert [it["content"] for it in sent if it["role"] == "user"] == said


@in_a_shop
async def test_a_late_reader_gets_the_recorded_events(shop, project):
    async def recorded(run):
        return [event.as_body() async for event in run.events() if event.is_recorded]

    prompt = await recorded(await shop.start("chat", "hi"))
    late = await shop.start("chat", "hi")
    await late.result()
    heard = await recorded(late)
    assert [it["kind"] for it in heard] == [it["kind"] for it in prompt]
    assert await recorded(await shop.attach(late.id)) == heard


@pytest.mark.parametrize("answer", [True, False])
@pytest.mark.parametrize("detach", [False, True])
@in_a_shop
async def test_the_caller_answers_an_approval(shop, project, answer, detach):
    project.agent("return (pcall(tools.call, 'bash', { command = 'touch made' }))")
    run = await shop.start("test", attended=True, detach=detach)
    assert (await until(run, "approval_requested")).tool == "bash"
    await run.answer(answer)
    assert (await run.result()).text == str(answer).lower()
    assert (project.project / "made").exists() == answer
    with pytest.raises(workshop.WorkshopError, match="not waiting"):
        await run.answer(True)


@in_a_shop
async def test_an_answer_that_means_nothing_is_refused(shop, project):
    project.agent("tools.call('bash', { command = 'touch made' })")
    run = await shop.start("test", attended=True)
    await until(run, "approval_requested")
    with pytest.raises(workshop.WorkshopError):
        await run.answer("perhaps")
    await run.answer("yes")
    assert (await run.result()).status == "completed"


@in_a_shop
async def test_a_stop_ends_the_turn_and_a_cancel_the_run(shop, project, server):
    server.script(Say("Once", hang=True), Say("Twice", hang=True), "Done.")
    run = await shop.start("chat", "one", attended=True)
    await until(run, "text_delta")
    await run.stop()
    await until(run, "input_requested")
    await run.send("two")
    await until(run, "text_delta")
    await run.cancel()
    assert (await run.result()).status == "cancelled"
    assert (await (await shop.resume(run.id)).result()).text == "Done."


@in_a_shop
async def test_a_timeout_gives_up_the_wait_and_not_the_run(shop, project):
    may_go = asyncio.Event()

    async def gate() -> str:
        """Wait on the caller's own loop."""
        await may_go.wait()
        return "through"

    project.agent("return tools.call('gate')")
    run = await shop.start("test", tools=[gate])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.result(), 0.01)
    may_go.set()
    assert (await run.result()).text == "through"


@in_a_shop
async def test_a_failure_is_an_event_and_then_an_exception(shop, project, server):
    server.script(Fail(400, "not today"))
    run = await shop.start("chat", "hi")
    assert [event async for event in run.events()][-1].status == "failed"
    with pytest.raises(workshop.RunFailed, match="not today"):
        await run.result()


def test_an_exception_in_the_callers_loop_leaves_the_run_resumable(project, server):
    async def careless():
        async with workshop.Workshop() as shop:
            await until(await shop.start("chat", "hi", name="cut"), "text_delta")
            raise ZeroDivisionError

    server.script(Say("Hel", hang=True), "Hello.")
    with pytest.raises(ZeroDivisionError):
        asyncio.run(careless())
    assert workshop.resume("cut").text == "Hello."


def test_a_closed_workshop_says_so_and_keeps_its_results(project):
    async def late():
        async with workshop.Workshop() as shop:
            run = await shop.start("chat", "hi")
            await run.result()
        await shop.close()
        assert (await run.result()).text == "echo: hi"
        with pytest.raises(workshop.WorkshopError, match="closed"):
            await shop.start("chat", "hi")

    asyncio.run(late())


@pytest.mark.slow
@in_a_shop
async def test_a_hundred_runs_at_once_each_have_their_own_tool(shop, project, server):
    together = threading.Barrier(100, timeout=60)

    def respond(request):
        together.wait()  # No round is answered until all of them are open.
        return request.last

    async def one(n):
        def number() -> str:
            """This run's number."""
            return str(n)

        return await (await shop.start("test", tools=[number])).result()

    server.respond = respond
    project.agent("return models.infer(tools.call('number'))")
    results = await asyncio.gather(*map(one, range(100)))
    assert [it.text for it in results] == [str(n) for n in range(100)]
    assert [it.status for it in project.journal().runs()] == ["completed"] * 100
