"""Feeds Lua the answers of its log, and checks that it asks for them again in the same way."""

import json
import time
from collections import deque

from workshop import events
from workshop.errors import Code, WorkshopError
from workshop.journal import FROM_LUA, Entry
from workshop.lua.vm import Step
from workshop.runtime.requests import Request
from workshop.runtime.resume.plan import Plan


class Diverged(WorkshopError):
    """Lua did not do what the journal says that it did."""

    code = Code.DIVERGED


class CatchUp:
    def __init__(self, plan: Plan) -> None:
        self._log = log = plan.kept
        given = (entry for entry in log.entries if entry.kind in ("start", "answer"))
        self.steps: list[Step] = [(entry.request, entry.body) for entry in given]
        if not self.steps or self.steps[0][0] != 0:
            raise WorkshopError("this run's record is damaged: it has no start")
        self.closed = {it.request for it in log.entries if it.kind in ("answer", "cancel")}
        self._expected = deque(entry for entry in log.entries if entry.kind in FROM_LUA)
        self._intents = {entry.request: entry for entry in log.of("intent")}
        self._idle_seconds = max(0, time.time() - (plan.cut_time or time.time()))

    @property
    def is_complete(self) -> bool:
        return not self._expected

    def recognise(self, kind: str, text: str) -> Request | events.Event | None:
        """Check Lua's output against the log. Return it if it is a request or a needed event."""
        if kind == "event":
            sent = json.loads(text)["event"]
            if not events.KINDS[sent["kind"]].is_recorded:
                event = events.from_json(sent)
                return event if isinstance(event, events.CommandsChanged) else None
        entry = self._expected[0]
        if kind != entry.kind or (kind != "event" and text != entry.body):
            data = json.loads(text)
            raise self._diverged(f"sent another {data.get('op', kind)}", data.get("place"))
        self._expected.popleft()
        return self._request(entry) if kind == "request" else None

    def skip(self) -> list[Request]:
        """Return all of the log's requests, for a VM that has sent them in a rehearsal."""
        self._expected.clear()
        return list(map(self._request, self._log.of("request")))

    def check_complete(self, what_lua_did: str) -> None:
        if self._expected:
            raise self._diverged(what_lua_did)

    def _request(self, entry: Entry) -> Request:
        request = self._log.requests[entry.request]
        request.time = entry.time + self._idle_seconds
        if request.id in self._intents and request.id not in self.closed:
            request.intent = self._intents[request.id].data()
        return request

    def _diverged(self, what: str, place: str | None = None) -> Diverged:
        entry = self._expected[0]
        recorded = entry.data()
        return Diverged(
            f"{place or recorded.get('place') or 'the agent'}: the replay diverged at entry "
            f"{entry.seq}: the script {what} where the run has its "
            f"{recorded.get('op', entry.kind)}. "
            "Does it walk a table whose keys are tables or functions? The run was not changed; "
            "fork it from an earlier message"
        )
