"""Gives a run a process of its own, which outlives the one that asked for it."""

import asyncio
import os
import pickle
import signal
import sys
from pathlib import Path

from workshop import config
from workshop.errors import WorkshopError
from workshop.json_events import Event
from workshop.runtime.host import Host, config_for
from workshop.runtime.launch import Launch, Opening, Options


async def detach(launch: Launch, options: Options, opening: Opening, workspace: Path) -> str:
    """Returns the run's id once it is recorded as running. Raises what keeps it from starting."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", f"from {__name__} import own; own()"),  # -P: not from `cwd`
        cwd=workspace,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    report, _ = await process.communicate(pickle.dumps((launch, options, opening)))
    verdict, _, text = report.decode("utf-8", "replace").partition(" ")
    if verdict != "started":
        raise WorkshopError(text or "the run's process died as it started; try without --detach")
    return text


def own() -> None:
    """The run's process. It reports on stdout, and then closes it."""
    if os.fork():  # so that whoever started us has no child to wait for
        os._exit(0)
    work = pickle.load(sys.stdin.buffer)
    with open(os.dup(1), "w", encoding="utf-8", errors="replace") as starter:
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

        def report(text: str) -> None:
            if not starter.closed:
                with starter:
                    starter.write(text)

        async def hosted() -> None:
            host = Host(config_for(work[0], config.load()))
            asyncio.get_running_loop().add_signal_handler(
                signal.SIGTERM, host.interrupt, 128 + signal.SIGTERM
            )
            try:
                run = await host.open(*work)
                run.listen(hear)
                await run.finish()
            finally:
                await host.close()

        def hear(event: Event) -> None:
            is_stillborn = event["kind"] == "run_finished" and event["error"]
            report(f"failed {event['error']}" if is_stillborn else f"started {event['execution']}")

        try:
            asyncio.run(hosted())
        except WorkshopError as error:
            report(f"failed {error}")
    os._exit(0)  # a stuck script's thread would never end
