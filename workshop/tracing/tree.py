"""Works out from a run's events what lies within what: agents, and the tool calls that are open."""

from collections.abc import Iterator

from msgspec import Struct
from opentelemetry.trace import Span

from workshop import events
from workshop.spending import Spending
from workshop.state import CallKey, call_key


class Node(Struct, eq=False):
    """The run, one of its sub-agents, or a tool call."""

    parent: "Node | None" = None
    began_with: events.TaskStarted | events.ToolCallStarted | None = None
    span: Span | None = None
    spent: Spending = Spending()
    has_old_work: bool = False  # Something in it was done by an earlier attempt.
    has_new_work: bool = False

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent


class Tree:
    def __init__(self) -> None:
        self.root = Node()
        self._tasks: dict[str, Node] = {}  # A task that is no agent has the node that it began in.
        self._agents: dict[str, Node] = {}
        self._calls: dict[str, list[tuple[CallKey, Node]]] = {}  # by task, the latest last
        self._asked: dict[CallKey, Node] = {}  # the parents of calls that a model has asked for

    def place_of(self, task: str) -> Node:
        """Return the node that the task's next piece of work belongs under."""
        calls = self._calls.get(task)
        return calls[-1][1] if calls else self._tasks.get(task, self.root)

    def call(self, key: CallKey) -> Node | None:
        return next((node for its, node in self._calls.get(key[0], [])[::-1] if its == key), None)

    def open_nodes(self) -> list[Node]:
        """List the open sub-agents and calls, each after its parent."""
        calls = [node for calls in self._calls.values() for _, node in calls]
        return sorted([*self._agents.values(), *calls], key=lambda it: len([*it.lineage()]))

    def opened_by(self, event: events.Event) -> Node | None:
        task = event.provenance.task
        match event:
            case events.AssistantToolCalls():  # Such calls may overlap, but none holds another.
                self._asked |= {(task, call["id"]): self.place_of(task) for call in event.calls}
            case events.ToolCallStarted():
                node = Node(self._asked.pop(call_key(event), None) or self.place_of(task), event)
                self._calls.setdefault(task, []).append((call_key(event), node))
                return node
            case events.TaskStarted(is_agent=True):
                node = Node(self.place_of(task), event)
                self._tasks[event.task] = self._agents[event.task] = node
                return node
            case events.TaskStarted():
                self._tasks[event.task] = self.place_of(task)
        return None

    def closed_by(self, event: events.Event) -> list[Node]:
        """Close the nodes that the event ends, and return them, the innermost first."""
        match event:
            case events.ToolResult() if node := self.call(key := call_key(event)):
                self._calls[key[0]].remove((key, node))
                return [node]
            case events.TaskEnded():
                self._tasks.pop(event.task, None)
                calls = [node for _, node in self._calls.pop(event.task, [])[::-1]]
                return [*calls, agent] if (agent := self._agents.pop(event.task, None)) else calls
            case events.RunFinished():
                return self.open_nodes()[::-1]
        return []
