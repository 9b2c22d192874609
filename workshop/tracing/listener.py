"""The one listener that turns the events of a run, in this process, into spans."""

import os
from typing import Any

from msgspec import Struct
from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from workshop import events, tracing
from workshop.events import Event
from workshop.messages import Json, without_none
from workshop.runtime.local_run import LocalRun
from workshop.state import call_key
from workshop.text import to_json, well_formed
from workshop.tracing import conventions
from workshop.tracing.export import log
from workshop.tracing.tree import Node, Tree

_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class _Round(Struct):
    span: Span
    parent: Node
    thought: str = ""


class SpanListener:
    """Makes spans of a run's new work. What a resume reuses gets no second span."""

    def __init__(self, provider: trace.TracerProvider, run: LocalRun) -> None:
        self._tracer, self._run = provider.get_tracer("workshop"), run
        self._wants_content = tracing.variable(_CONTENT) in ("true", "span_only", "span_and_event")
        self._caller = _callers_context()
        self._spent_before = run.record.spent
        self._rounds: dict[int | None, _Round] = {}
        self._messages: list[Json] = []
        self._is_broken = False
        self._tree = Tree()
        for event in run.history:  # What was under way goes on in this process.
            if not isinstance(event, events.RunFinished):
                self._tree.opened_by(event)
                self._tree.closed_by(event)

    def __call__(self, event: Event) -> None:
        if self._is_broken or isinstance(event, events.TextDelta | events.ThinkingDelta):
            return
        try:
            self._take(event)
        except Exception as error:  # A run matters more than its trace.
            self._is_broken = True
            log.warning(f"run {event.execution} is no longer traced: {error!r}")

    def _take(self, event: Event) -> None:
        tree = self._tree
        if not tree.root.span:
            self._start_run(event)
        match event:
            case events.RoundStarted():
                self._start_round(event)
            case events.Thinking() if event.round in self._rounds:
                self._rounds[event.round].thought = event.text
            case events.RoundRetry() if event.round in self._rounds:
                retry = {"workshop.attempt": event.attempt, "workshop.delay": float(event.seconds)}
                self._rounds[event.round].span.add_event("retry", retry)
            case events.RoundEnded():
                self._end_round(event)
            case events.CallReused() if call := tree.call(call_key(event)):
                _note_old_work(call)
            case events.UserInput() if self._wants_content:
                self._messages.append(conventions.text_message("user", event.text))
        if opened := tree.opened_by(event):
            self._start_node(opened)
        for closed in tree.closed_by(event):
            self._end_node(closed, event)
        if isinstance(event, events.RunFinished):
            self._end_run(event)

    # The run

    def _start_run(self, first: Event) -> None:
        record = self._run.record
        attributes = {
            "gen_ai.agent.name": record.agent,
            "workshop.run.name": record.name,
            "workshop.run.resumed": isinstance(first, events.RunStarted) and first.resumed,
            "workshop.run.parent": record.parent,
            "workshop.batch.id": record.batch,
        }
        self._tree.root.span = self._start("invoke_agent", record.agent, None, attributes)
        for node in self._tree.open_nodes():
            self._start_node(node)

    def _end_run(self, event: events.RunFinished) -> None:
        for unended in self._rounds.values():
            unended.span.end()
        span = self._tree.root.span
        assert span
        span.set_attribute("workshop.run.status", event.status)
        span.set_attributes(
            conventions.of_spending(self._run.record.spent.since(self._spent_before))
        )
        self._add_content(span, "gen_ai.input.messages", self._messages)
        if event.text:
            answer = conventions.text_message("assistant", event.text, finish_reason="stop")
            self._add_content(span, "gen_ai.output.messages", [answer])
        if event.status == "failed":
            self._fail(span, str(event.code or "script"), event.error or "")
        span.end()

    # Rounds

    def _start_round(self, event: events.RoundStarted) -> None:
        provider, model = conventions.provider_and_model(event.model or "")
        parent = self._tree.place_of(event.provenance.task)
        attributes = {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
            "gen_ai.output.type": "json" if event.tentative else None,
            "workshop.section": event.section,
        }
        span = self._start("chat", model, parent, attributes, SpanKind.CLIENT)
        self._rounds[event.round] = _Round(span, parent)
        if self._wants_content and span.is_recording() and event.round is not None:
            prompt = map(conventions.input_message, self._run.prompt_of(event.round))
            self._add_content(span, "gen_ai.input.messages", list(prompt))

    def _end_round(self, event: events.RoundEnded) -> None:
        if not (ended := self._rounds.pop(event.round, None)):
            return _note_old_work(self._tree.place_of(event.provenance.task))
        span = ended.span
        match event:
            case events.AssistantReply() | events.AssistantToolCalls():
                provider, model = conventions.provider_and_model(event.model or "")  # or a fallback
                span.set_attributes(
                    {"gen_ai.provider.name": provider, "gen_ai.response.model": model}
                    | conventions.of_reply(event)
                )
                for node in ended.parent.lineage():
                    node.spent += conventions.spent_on(event.metrics)
                reply = conventions.output_message(event, ended.thought)
                self._add_content(span, "gen_ai.output.messages", [reply])
            case events.RoundFailed():
                self._fail(span, "provider", event.message)
            case _:
                span.set_attribute("workshop.outcome", event.kind.removeprefix("round_"))
        _finish(span, ended.parent)

    # Sub-agents and tool calls

    def _start_node(self, node: Node) -> None:
        match event := node.began_with:
            case events.TaskStarted():
                agent = {"gen_ai.agent.name": event.target}
                node.span = self._start("invoke_agent", event.target, node.parent, agent)
                given = [conventions.text_message("user", event.input)] if event.input else []
                self._add_content(node.span, "gen_ai.input.messages", given)
            case events.ToolCallStarted():
                tool = {
                    "gen_ai.tool.name": event.alias,
                    "gen_ai.tool.type": "function",
                    "gen_ai.tool.call.id": event.tool_call_id or None,
                }
                node.span = self._start("execute_tool", event.alias, node.parent, tool)
                self._add_content(node.span, "gen_ai.tool.call.arguments", event.arguments)

    def _end_node(self, node: Node, event: Event) -> None:
        if not (span := node.span) or (node.has_old_work and not node.has_new_work):
            return  # A span that is never ended is never sent.
        is_agent = isinstance(node.began_with, events.TaskStarted)
        if is_agent:
            span.set_attributes(conventions.of_spending(node.spent))
        match event:
            case events.ToolResult():
                self._add_content(span, "gen_ai.tool.call.result", event.unfenced)
                if not event.ok:
                    self._fail(span, "refused" if event.denied else "tool", event.unfenced)
            case events.TaskFailed():
                self._fail(span, "script", event.error)
            case events.TaskSucceeded():
                pass
            case _:
                span.set_attribute("workshop.outcome", "unfinished")
        _finish(span, node)

    # Any span

    def _start(
        self,
        operation: str,
        subject: str,
        parent: Node | None,
        attributes: Json,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        within = trace.set_span_in_context(parent.span) if parent and parent.span else self._caller
        common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._run.record.id}
        name = well_formed(f"{operation} {subject}")
        return self._tracer.start_span(name, within, kind, without_none(**common, **attributes))

    def _add_content(self, span: Span, name: str, value: Any) -> None:
        if self._wants_content and value:
            text = value if isinstance(value, str) else to_json(value)
            span.set_attribute(name, self._without_keys(text))

    def _fail(self, span: Span, kind: str, message: str) -> None:
        """Mark a span as failed. The message counts as content, since it may quote some."""
        span.set_attribute("error.type", kind)
        span.set_status(
            StatusCode.ERROR, self._without_keys(message) if self._wants_content else None
        )

    def _without_keys(self, text: str) -> str:
        return well_formed(self._run.without_keys(text))


def _note_old_work(within: Node) -> None:
    for node in within.lineage():
        node.has_old_work = True


def _finish(span: Span, within: Node) -> None:
    for node in within.lineage():
        node.has_new_work = True
    span.end()


def _callers_context() -> context.Context:
    """Return the context of the code that starts the run, or else of the parent process."""
    if trace.get_current_span().get_span_context().is_valid:
        return context.get_current()
    carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
    return TraceContextTextMapPropagator().extract(carrier, context.get_current())
