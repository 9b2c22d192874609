"""Reads a run's log: what to feed Lua again, and from where the run goes on."""

import time
from collections import deque

from msgspec import Struct, field

from workshop import events
from workshop.errors import WorkshopError
from workshop.journal import FROM_LUA, Entry
from workshop.lua.vm import Step
from workshop.messages import Json
from workshop.records import RunRecord
from workshop.runtime.requests import Answer, Nature, Request
from workshop.runtime.resume.log import RunLog
from workshop.text import to_json


class Plan(Struct):
    """The log up to a cut. For a new run it has only the start."""

    log: RunLog
    kept: list[Entry] = []
    superseded: list[int] = []
    steps: list[Step] = []
    expected: deque[Entry] = field(default_factory=deque)  # what Lua sent, and must send again
    closed: set[int] = set()  # requests that were answered or withdrawn
    intents: dict[int, Json] = {}
    # Work whose answer came after the cut. It is not done again if the same is asked again.
    reusable: dict[str, deque[Answer]] = {}
    waited: float = 0  # seconds since the cut, which no timer counts
    images: dict[str, str] = {}
    sub_agents: dict[str, Json] = {}
    last_seq: int = 0

    @classmethod
    def read(cls, log: RunLog, cut: int | None = None) -> "Plan":
        entries = log.all_entries
        plan = cls(log, last_seq=entries[-1].seq if entries else 0)
        live = [entry for entry in entries if not entry.superseded]
        before = {e.request for e in live if e.kind == "request" and (cut is None or e.seq < cut)}
        for entry in live:
            is_earlier = cut is None or entry.seq < cut
            if is_earlier or (entry.kind == "intent" and entry.request in before):
                plan._keep(entry)
            else:
                plan.superseded.append(entry.seq)
        if after := [entry for entry in live if cut is not None and entry.seq >= cut]:
            plan.waited = max(0, time.time() - after[0].time)
            plan._save_work(live, after, before)
        if not plan.steps or plan.steps[0][0] != 0:
            raise WorkshopError("this run's record is damaged: it has no start")
        return plan

    def _keep(self, entry: Entry) -> None:
        self.kept.append(entry)
        if entry.kind in ("start", "answer"):
            self.steps.append((entry.request, entry.body))
        elif entry.kind in FROM_LUA:
            self.expected.append(entry)
        elif entry.kind == "intent":
            self.intents[entry.request] = entry.data()
        elif entry.kind == "image":
            self.images.update(entry.data())
        elif entry.kind == "source" and "name" in (source := entry.data()):
            self.sub_agents[source["name"]] = source
        if entry.kind in ("answer", "cancel"):
            self.closed.add(entry.request)

    def _save_work(self, entries: list[Entry], after: list[Entry], before: set[int]) -> None:
        """Of what was under way at the cut; and, past a failure, of the tasks beside it."""
        with_effects = {entry.request for entry in entries if entry.kind == "intent"}
        failed = f"{after[0].task}." if "error" in after[0].data() else None
        saved = None
        for entry in after[1:]:
            if entry.kind == "note" and saved and "round" in (event := entry.data()):
                saved.events.append(events.from_json(event))
                continue
            saved = None
            is_beside = failed and not failed.startswith(f"{entry.task}.")
            if entry.kind == "answer" and (entry.request in before or is_beside):
                asked, data = self.log.requests[entry.request], entry.data()
                is_change = asked.kind.is_immediate and asked.nature is Nature.CHANGES
                is_paid = asked.nature is Nature.PAYS and "error" not in data
                is_taken_back = "stop" in data and entry.request in before  # its intent is kept
                if (is_paid or is_change or entry.request in with_effects) and not is_taken_back:
                    saved = Answer.from_json(data)
                    self.reusable.setdefault(
                        to_json([asked.task, asked.op, asked.args]), deque()
                    ).append(saved)

    def take_reusable(self, asked: Request) -> Answer | None:
        answers = self.reusable and self.reusable.get(to_json([asked.task, asked.op, asked.args]))
        return answers.popleft() if answers else None

    def request_of(self, entry: Entry) -> Request:
        request = self.log.requests[entry.request]
        request.time = entry.time + self.waited
        return request

    def unedited_rounds(self) -> set[int]:
        """Those, counted from 1, before which Lua found only additions to its message lists."""
        rounds = enumerate(RunLog(self.log.run, self.kept).rounds(), 1)
        return {count for count, request in rounds if not request.args.get("edited")}

    def unread_opening(self) -> list[str]:
        """What the last launch gave and the agent never got to ask for."""
        opening = next(entry for entry in reversed(self.kept) if entry.kind == "opening")
        taken = sum(
            text is not None and seq > opening.seq
            for seq, text in RunLog(self.log.run, self.kept).inputs
        )
        return list(opening.data()["messages"][taken:])

    def untaken(self) -> list[str]:
        """What the operator had sent, and the agent not taken, when the last process ended."""
        for entry in reversed(self.kept):
            if entry.kind in ("untaken", "opening"):
                return list(entry.data()["messages"]) if entry.kind == "untaken" else []
        return []


def _retry_point(log: RunLog, request: int | None) -> int | None:
    """The seq of the failure that ended a run. A stop is taken back for every task that it hit."""
    answers = list(log.of("answer"))
    failure = next((entry for entry in answers if entry.request == request), None)
    if failure and (stop := failure.data().get("stop")):
        return next(entry.seq for entry in answers if entry.data().get("stop") == stop)
    return _first_of_outage(log, failure).seq if failure else None


def _first_of_outage(log: RunLog, failure: Entry) -> Entry:
    """A provider that is down fails several tasks, and any of them may be first to end the run."""
    entries, idle = log.entries, (Nature.LOOKS_UP, Nature.SLEEPS)
    matters = {it.id for it in log.requests.values() if it.nature not in idle}
    first = failure
    for entry in reversed(entries):
        is_done = entry.kind == "intent" or (entry.kind == "answer" and entry.request in matters)
        if is_done and entry.seq < failure.seq and not entry.superseded:
            kind = entry.data().get("error", {}).get("kind")
            if kind != "internal" or entry.task == failure.task:
                break
            first = entry
    return first


def resume_point(run: RunRecord, log: RunLog, has_text: bool, has_input: bool) -> int | None:
    """The seq before which a replay stops, or None if the run has nothing more to do."""
    entries = log.all_entries
    end = entries[-1].seq + 1
    ran_out = next((seq for seq, text in log.inputs if text is None), None)
    if ran_out and has_text and run.status != "completed":
        later = (entry for entry in entries if entry.seq > ran_out and not entry.superseded)
        if any(entry.kind == "intent" for entry in later):
            raise WorkshopError(
                f"run {run.label} has done work since it last asked for input, which new input "
                "would repeat; resume it with no text"
            )
    if ran_out and (has_text or (has_input and run.status == "completed")):
        return ran_out
    if retry := _retry_point(log, run.outcome.retry):
        return retry
    return end if run.status in ("interrupted", "cancelled") or run.outcome.paused else None


def fork_point(run: RunRecord, log: RunLog, at: int) -> int:
    """The seq of the `at`th answer to user_input(). One more than there are means the end."""
    answers = log.inputs
    said = [seq for seq, text in answers if text is not None]
    if not answers and run.status in ("completed", "failed"):
        raise WorkshopError(
            f"run {run.label} took no messages, so it has no point to fork at; start it afresh"
        )
    if not 1 <= at <= len(said) + 1:
        raise WorkshopError(
            f"run {run.label} has {len(said)} messages, so --at takes 1 to {len(said) + 1}; "
            f"`workshop show {run.label}` numbers them"
        )
    after = [seq for seq, text in answers if text is None and seq > max(said, default=0)]
    return [*said, *after, log.entries[-1].seq + 1][at - 1]
