"""Runs an agent in the test's own process: the real host and VM, without the cost of a launch."""

import asyncio
from dataclasses import dataclass

from workshop import config
from workshop.json_events import Post
from workshop.runtime import Host, Opening, Options, Start


@dataclass
class Played:
    events: list

    def __getattr__(self, field):  # run, status, result, error, exit_code
        return self.events[-1][field]

    def of_kind(self, kind):
        return [event for event in self.events if event["kind"] == kind]

    @property
    def printed(self):
        return [event["text"] for event in self.of_kind("print")]


def drive(launch, on_event=None):
    """`launch(host)` gives a run. `on_event(event, post)` plays the operator."""

    async def hosted():
        host = Host(config.load())
        try:
            run = launch(host)
            run = await run if asyncio.iscoroutine(run) else run
            events = []
            run.listen(events.append)
            if on_event:
                run.listen(lambda event: on_event(event, lambda *a, **k: run.post(Post(*a, **k))))
            await run.finish()
            return Played(events)
        finally:
            await host.close()

    return asyncio.run(hosted())


def play(agent="test", *messages, on_event=None, args=None, name=None, **options):
    start = Start(str(agent), is_path_allowed=True, args=args or {}, name=name)
    opening = Opening(*messages[:1], lines=messages[1:])
    return drive(lambda host: host.start(start, Options(**options), opening), on_event)
