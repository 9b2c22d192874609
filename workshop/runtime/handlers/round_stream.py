"""What a provider gets of the run: a listener that makes events, and a context in which to act."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import asdict, replace

from workshop import events
from workshop.providers.base import Action, ModelName
from workshop.providers.endpoints import CODING_CLIS
from workshop.providers.model_json import may_be_calls
from workshop.runtime.context import RunContext
from workshop.runtime.handlers import effects
from workshop.runtime.handlers.tool_calls import ToolContext
from workshop.runtime.permissions import secret_files
from workshop.runtime.requests import Answer, Request, stopped
from workshop.tools.base import Approval, ToolError
from workshop.types.messages import Json, Reply, ToolCall, Usage, without_none
from workshop.types.spending import Spending
from workshop.util.files import real_path
from workshop.util.processes import Child
from workshop.util.text import one_line

_UNTRUSTED_TOOLS = ("fetch", "search")
_BEGINNING = 200  # So many characters are enough to tell whether a reply begins as a call.

_NAMED_EFFECTS = 10


class RoundStream:
    """This fits `providers.base.Listener`, which documents its methods."""

    def __init__(self, run: RunContext, request: Request) -> None:
        self._run, self._request = run, request
        self._pricing = run.project.providers.pricing
        self._parts: list[str] = []
        self._held: list[str] = []  # the reply so far, while it may be calls that are written out
        self._beginning = ""
        self._began = time.monotonic()
        self._first = self._last = 0.0  # when chunks came
        self._chunks = 0
        self._own_calls: dict[str, Json] = {}  # under way, each with the fields of its events
        self._is_open = False  # A round_started has yet to be ended.
        self._left_out: dict[ModelName, list[str]] = {}
        self.model: ModelName | None = None
        args = request.args
        self._turn: Json = {
            "turn": args["turn"],
            "speaker": args.get("speaker"),
            "shown": args.get("shown", False),
        }
        # These are the fields that all of the round's events share.
        self.about: Json = self._turn | {"round": request.id, "model": args.get("model")}

    def _emit(self, event: events.Event) -> None:
        self._run.recorder.emit(event, self._request)

    def use(self, model: ModelName) -> None:
        """From now on, events name this model and replies are charged at its price."""
        self.model, self.about["model"] = model, str(model)
        self._request.left_out = self._left_out.setdefault(model, [])

    def open(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._emit(events.RoundStarted(tentative="schema" in self._request.args, **self.about))

    def text(self, delta: str) -> None:
        self._count_chunk()
        self._held.append(delta)
        self._beginning = (self._beginning + delta)[:_BEGINNING]
        if self._parts or not (self._takes_written_calls and may_be_calls(self._beginning)):
            self.release_text()

    @property
    def _takes_written_calls(self) -> bool:
        """Only `models.loop` sends `shown`, and a coding CLI makes its calls by itself."""
        args = self._request.args
        is_cli = self.model is not None and self.model.provider in CODING_CLIS
        return "shown" in args and bool(args.get("tools")) and not is_cli

    @property
    def is_holding_text(self) -> bool:
        return bool(self._held)

    def release_text(self) -> None:
        """Show the text that was held back, since it is not being taken as calls."""
        if text := "".join(self._held):
            self._held = []
            self._parts.append(text)
            self._emit(events.TextDelta(self._request.id, text))

    def thinking(self, delta: str) -> None:
        self._count_chunk()
        self._emit(events.ThinkingDelta(self._request.id, delta))

    def call_arriving(self, name: str, path: str, characters: int) -> None:
        self.open()
        path = self._run.project.secrets.hide(path)
        self._emit(events.CallArriving(self._request.id, name, path, characters))

    def _count_chunk(self) -> None:
        self.open()
        self._last = time.monotonic()
        self._first = self._first or self._last
        self._chunks += 1

    def retrying(self, attempt: int, seconds: float, message: str) -> None:
        self._parts, self._first, self._chunks = [], 0, 0
        self._held, self._beginning = [], ""
        self._emit(events.RoundRetry(self._request.id, attempt, seconds, message))

    def start_over(self, reason: str) -> None:
        """Take back what has been shown of a reply that is to be asked for in another way."""
        if self._chunks:
            self.retrying(1, 0, reason)

    def progress(self, label: str, done: int, total: int) -> None:
        self._emit(events.Progress(label, done, total))

    def warning(self, message: str) -> None:
        self._emit(events.Warned(message))

    def leaving_out(self, part: str) -> None:
        if part not in self._request.left_out:
            self._request.left_out.append(part)

    def tool_started(self, call: ToolCall, so_far: Reply) -> None:
        """Show a coding CLI's own tool call as a loop's would be: as the end of a round."""
        self.open()
        if so_far.thinking.strip():
            self._emit(events.Thinking(so_far.thinking, **self.about))
        metrics = self.metrics(so_far)
        self.charge(so_far.usage)
        calls = [{"id": call.id, "name": call.name, "arguments": call.arguments}]
        self._emit(events.AssistantToolCalls(so_far.text, calls, metrics, **self.about))
        self._is_open, self._parts, self._first, self._chunks = False, [], 0, 0
        about: Json = self._turn | {"tool_call_id": call.id, "alias": call.name}
        self._own_calls[call.id] = about
        self._emit(events.ToolCallStarted(call.arguments, **about))

    def tool_ended(self, call_id: str, text: str, ok: bool, diff: str = "") -> None:
        about, hide = self._own_calls.pop(call_id), self._run.project.secrets.hide
        self._emit((events.ToolCallSucceeded if ok else events.ToolCallFailed)(**about))
        trusted = about["alias"] not in _UNTRUSTED_TOOLS
        self._emit(events.ToolResult(hide(text), trusted, ok, hide(diff) or None, **about))
        if not self._own_calls:
            self._began = time.monotonic()
            self.open()

    def stop(self) -> Answer:
        text = "".join(self._parts)
        error = stopped(text=text) if text.strip() else stopped()
        notes: list[events.Event] = [events.RoundStopped(text, **self.about)]
        if self._chunks and self.model and self._pricing.covers(self.model):
            # The vendor bills what was written so far, but it never says how much that was.
            self._run.record.spent += Spending(cost_is_partial=True)
            notes.append(events.UsageChanged.of(self._run.record.spent))
        return Answer(error=error, events=notes)

    def drop(self, reason: str) -> None:
        self._is_open = True  # A tool that ends later must open no new round.
        self._emit(events.RoundDropped("".join(self._parts), reason, **self.about))

    def charge(self, usage: Usage, estimate: tuple[int, int] = (0, 0)) -> int:
        """Add a reply to the run's totals, and return its tokens.

        `estimate` has the tokens in and out, for a reply with no counts.
        """
        sent, received = usage.prompt_tokens or 0, usage.completion_tokens or 0
        total = (0 if usage.prompt_tokens is None else sent + received) or sum(estimate)
        spent = Spending(total, sent, received, usage.cached_tokens or 0, self._cost(usage))
        if spent.cost is None and isinstance(self._run.record.settings.budget, str):
            guess = self._cost(Usage(*estimate))  # Without it, the budget would never be spent.
            spent = replace(spent, cost=guess, cost_is_partial=guess is not None)
        self._run.record.spent += spent
        self._request.spent += spent
        return total

    def _cost(self, usage: Usage) -> float | None:
        return self._pricing.cost(self.model, usage) if self.model else None

    def metrics(self, reply: Reply) -> Json:
        usage = without_none(**asdict(reply.usage) | {"cost": self._cost(reply.usage)})
        if "prompt_tokens" in usage:
            usage["total_tokens"] = usage["prompt_tokens"] + usage.get("completion_tokens", 0)
        client: Json = {"e2e_ms": round((time.monotonic() - self._began) * 1000)}
        if reply.queued_seconds:
            client["queued_ms"] = round(reply.queued_seconds * 1000)
        if self._chunks:
            client["ttft_ms"] = round((self._first - self._began) * 1000)
        if self._chunks > 1:
            client["mean_itl_ms"] = round((self._last - self._first) * 1000 / (self._chunks - 1), 1)
        return without_none(usage=usage or None, client=client)


class RoundContext:
    """This fits `providers.base.ProviderContext`, which documents its methods."""

    def __init__(self, call: ToolContext, stream: RoundStream) -> None:
        self._call, self._run, self._stream = call, call.run, stream
        self._effects: list[str] = []

    @property
    def folder(self) -> Path:
        return self._call.folder

    async def start(self, command: list[str], keys: Iterable[str], **variables: str) -> Child:
        if refusal := await self.refusal(Action("read", str(self.folder), is_path=True)):
            raise ToolError(refusal)
        kept = {name: os.environ[name] for name in keys if name in os.environ}
        environment = self._call.environment | kept | variables
        return await self._run.children.start(command, self.folder, environment)

    async def refusal(self, action: Action) -> str | None:
        tool, preview = action.tool, action.preview
        named = self.folder / action.subject
        is_outside = action.is_path and not self._call.is_inside(named)
        summary = one_line(f"{'run' if tool == 'bash' else tool} {action.subject}")
        changes_a_file = tool in ("write", "edit")
        only_reads = action.is_path and not changes_a_file
        paths = (Path(os.path.abspath(named)), real_path(named)) if action.is_path else ()
        if tool in ("find", "grep") and self._run.permissions.hides_something_in(named.resolve()):
            return f"{summary} was refused: a rule closes a file in there; narrow the path"
        if only_reads and is_outside:
            summary += " (outside the workspace)"
        if is_outside:
            preview = f"{real_path(named)}\n{preview}".rstrip()
        language = "diff" if changes_a_file else "bash" if tool == "bash" else ""
        is_search = tool == "grep" and action.is_path
        secrets = secret_files.met_by_ripgrep(real_path(named), action.glob) if is_search else ()
        approval = Approval(
            tool,
            summary,
            preview,
            language,
            is_outside and changes_a_file,
            is_free=only_reads and not is_outside,
            command=action.subject if tool == "bash" and not action.is_open_ended else None,
            paths=paths,
            secrets=tuple(secrets),
        )
        try:
            await self._call.require(approval)
        except ToolError as error:
            return str(error)
        if changes_a_file or tool == "bash":
            self._effects.append(summary)
            if not self._run.snapshots.can_skip(approval.command):
                await self.begin_acting(action.subject)
            intent = {"effects": self._effects[-_NAMED_EFFECTS:]}
            await effects.begin(self._run, self._call.request, intent)
        return None

    async def begin_acting(self, call: str = "") -> None:
        await self._run.snapshots.begin(self._call.request, call)

    async def end_acting(self) -> None:
        await self._run.snapshots.end(self._call.request)

    def diff(self, name: str, new: str, old: str | None = None) -> str:
        from workshop.tools.files import diffs

        if old is None and secret_files.is_secret(self.folder / name):
            old = "(secret)"  # An approval is shown and recorded before it is given.
        if old is None:
            return diffs.of_writing(name, self.folder / name, new)
        # These are only pieces of the file, so their line numbers would mislead.
        return re.sub(r"(?m)^@@.*", "@@ … @@", diffs.unified(name, f"{old}\n", f"{new}\n"))

    def spend(self, usage: Usage) -> None:
        self._stream.charge(usage)
