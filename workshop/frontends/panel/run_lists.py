"""The lists of runs: the latest or those that match, the inbox, and a conversation's branches."""

import asyncio
import re
from collections.abc import Iterator, Mapping

from workshop import events
from workshop.engine import Engine
from workshop.events import Wait
from workshop.frontends.panel.feed import asking
from workshop.frontends.panel.routes import Panel, Routes
from workshop.types.messages import Json, split_off_files
from workshop.types.records import RunRecord
from workshop.util.text import counted, one_line, printable
from workshop.views import batches, listing
from workshop.views.markup import to_html
from workshop.views.transcript import Notice, Text, Transcript, UserMessage

Waiting = list[tuple[RunRecord, list[Wait]]]

_MOST_IN_INBOX = 50
_MOST_LISTED = 100
_MOST_WAITING = 500  # for a message. All that wait for anything else are listed.
_MOST_ROWS = 25  # of batches, which could otherwise crowd out every other match
_EVENTS_READ = 40  # of each run, for its excerpt
_LEAD = 24  # characters before a match
_MOST_REPLY = 1000  # characters

routes = Routes()


@routes.get("/inbox")
async def inbox(panel: Panel) -> Json:
    found = _that_ask(await _waiting_runs(panel.engine))
    shown = [
        listing.summary(run) | {"asking": asking(waits)} for run, waits in found[:_MOST_IN_INBOX]
    ]
    return {"runs": shown, "count": len(found), "workspace": str(panel.engine.config.workspace)}


async def _waiting_runs(engine: Engine) -> Waiting:
    """List what waits for a person, the longest wait first, but for chats with no process."""
    live = engine.runs(status="running")
    waits = await asyncio.gather(*map(engine.waits_of, live))
    found = [*zip(live, waits, strict=True)]
    for run in engine.waiting():  # A batch asks about the stale calls of all its rows at once.
        own = await engine.waits_of(run)
        found.append((run, [wait for wait in own if not (run.batch and wait.is_about_stale_call)]))
    found += [(batch, [*batch.outcome.waits]) for batch in engine.batches()]
    return sorted((pair for pair in found if pair[1]), key=lambda pair: pair[0].updated)


def _that_ask(found: Waiting) -> Waiting:
    """Keep the runs that want an approval or an answer, and not just their next message."""
    return [(run, waits) for run, waits in found if any(wait.takes_answer for wait in waits)]


@routes.get("/runs")
async def search(panel: Panel, words: str = "") -> Json:
    """List the latest runs, batches and rows that match. Without words, those that wait too."""
    engine, words = panel.engine, printable(words)[:200]
    waiting = await _waiting_runs(engine)
    latest = engine.runs(words, with_batches=True, limit=_MOST_LISTED + 1)
    shown = {run.id: run for run in latest[:_MOST_LISTED]}
    rows = engine.runs(words, all_rows=True, limit=_MOST_ROWS + 1) if words.split() else []
    shown |= {run.id: run for run in rows[:_MOST_ROWS]}
    if not words.split():
        older = [*engine.runs(status="waiting", limit=_MOST_WAITING), *engine.waiting()]
        older.sort(key=lambda run: -run.updated)
        shown |= {run.id: run for run in older if not (run.batch or run.id in shown)}
    waits_for = {run.id: "input" for run in shown.values() if _takes_a_message(run)}
    waits_for |= {run.id: waits[0].kind for run, waits in waiting}
    groups = listing.conversations(list(shown.values()))
    return {
        "runs": [_row(engine, run, words.split(), waits_for) for run in shown.values()],
        "conversations": [[run.id for run in _cancelled_last(group)] for group in groups],
        "asking": len(_that_ask(waiting)),
        "has_more": len(latest) > _MOST_LISTED or len(rows) > _MOST_ROWS,
    }


def _takes_a_message(run: RunRecord) -> bool:
    return run.status == "waiting" and any(wait.kind == "input" for wait in run.outcome.waits)


def _cancelled_last(branches: list[RunRecord]) -> list[RunRecord]:
    """Put cancelled branches last: an undo updates the old run last, but its fork continues."""
    return sorted(branches, key=lambda run: run.status == "cancelled")


def _row(engine: Engine, run: RunRecord, words: list[str], waits_for: Mapping[str, str]) -> Json:
    excerpt = (words and _match(engine, run, max(words, key=len))) or _fork_excerpt(engine, run)
    if state := run.settings.batch:
        excerpt = {"text": batches.counts_text(state.counts)}
    return listing.summary(run) | {"waits_for": waits_for.get(run.id), "excerpt": excerpt}


def _match(engine: Engine, run: RunRecord, word: str) -> Json | None:
    for event in engine.events_with(run, word, limit=_EVENTS_READ):
        text = getattr(event, "text", "")
        if found := re.search(re.escape(word), text, re.I):
            start = max(found.start() - _LEAD, 0)
            excerpt = one_line(text[start : start + 200], 120)
            return {"text": f"…{excerpt}" if start else excerpt, "seq": event.provenance.seq}
    return None


def _fork_excerpt(engine: Engine, run: RunRecord) -> Json | None:
    """Quote a fork's latest message, since its title is the same as its parent's."""
    if not run.parent:
        return None
    latest = engine.latest_events(run, before=None, limit=_EVENTS_READ)
    said = next((event.text for event in latest if isinstance(event, events.UserInput)), "")
    return None if said == run.title else {"text": one_line(split_off_files(said)[0][:200], 120)}


@routes.get("/runs/{run}/branches")
async def branches(panel: Panel, run: RunRecord) -> Json:
    """List the run's branches, each after the one that it was forked from."""
    return {"branches": list(_tree(panel.engine, panel.engine.branches(run)))}


def _tree(engine: Engine, family: list[RunRecord]) -> Iterator[Json]:
    """Yield each branch and then its forks. Each undo is a fork, so the tree can be deep."""
    forks: dict[str | None, list[RunRecord]] = {}
    for member in family:
        forks.setdefault(member.parent, []).append(member)
    known = {member.id for member in family}
    roots = [member for member in family if member.parent not in known] or family[:1]
    # Each has its depth, and the messages of the branch that it left.
    pending: list[tuple[RunRecord, int, list[str] | None]]
    pending = [(root, 0, None) for root in reversed(roots)]
    while pending:
        run, depth, parents = pending.pop()
        turns = _turns(engine.log(run).events())
        said = [turn["said"] for turn in turns]
        parting, at = _divergence(said, parents)
        turn = turns[at] if turns else {}
        yield listing.summary(run) | {
            "depth": depth,
            "parting": parting,
            "message": one_line(split_off_files(turn.get("said", ""))[0], 200),
            "reply_html": to_html(turn.get("reply", "")[:_MOST_REPLY]),
            "error": one_line(turn.get("error", ""), 200),
        }
        own = (fork for fork in reversed(forks.get(run.id, ())) if fork is not roots[0])
        pending += ((fork, depth + 1, said) for fork in own)


def _turns(recorded: list[events.Event]) -> list[dict[str, str]]:
    """List each message as `said`, with the last `reply` of its turn and any `error` after that."""
    turns, transcript = list[dict[str, str]](), Transcript()
    for update in (update for event in recorded for update in transcript.add(event)):
        match update:
            case UserMessage("turn", text):
                turns.append({"said": text})
            case Text("reply" | "stopped" | "say", text) if turns:
                turns[-1] |= {"reply": text, "error": ""}
            case Notice("error", text, events.RoundFailed()) if turns:
                turns[-1]["error"] = text
    return turns


def _divergence(said: list[str], parents: list[str] | None) -> tuple[str, int]:
    """Say where a branch leaves its parent, and give the index of the message that shows it."""
    shared = 0
    while parents and shared < min(len(said), len(parents)) and said[shared] == parents[shared]:
        shared += 1
    if parents is not None and shared < len(said):
        return f"Differs from message {shared + 1}", shared
    count = counted(len(said), "message")
    return f"The original, with {count}" if parents is None else f"Shares {count}", -1
