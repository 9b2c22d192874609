"""Generates agents that ask models, call tools and use the store, in tasks, arms and sub-agents.

Each chain keeps a trail, with a line `label seen value` for every step, and returns it. `seen` is
the value of the step before, or `-` for a step that always asks the same.
"""

import itertools
import textwrap
from dataclasses import dataclass, field

# How often each kind of step is drawn.
LEAVES = {"ask": 8, "turn": 2, "act": 6, "deploy": 1, "check": 1, "note": 3, "count": 3, "read": 1}
BRANCHES = {"tasks": 3, "fanout": 2, "agent": 1, "late": 3, "swallow": 1}
ROUNDS, TOOLS = ("ask", "turn"), ("act", "deploy", "check")

SHARED = """\
function trail(seen) return { seen = seen } end
function keep(t, label, seen, value)
  t.seen = value:match('^#%d+$') or 'skipped'
  t[#t + 1] = ('%s %s %s'):format(label, seen, t.seen)
end
function ask(t, label, seen) keep(t, label, seen, models.infer(label .. ' ' .. seen)) end
function turn(t, label, seen)
  local talk = messages.new():user(label .. ' ' .. seen)
  models.loop(talk, { tools = { 'act' } })
  keep(t, label, seen, talk[#talk].content)
end
function use(tool, t, label, seen, ...)
  keep(t, label, seen, tools.call(tool, { label = label, seen = seen }, ...))
end
function act(...) use('act', ...) end
function deploy(...) use('deploy', ...) end
function check(t, label, seen) use('check', t, label, seen, { repeatable = true }) end
function note(t, label, seen)
  store.append('notes', label .. ' ' .. seen .. '\\n')
  t[#t + 1] = label .. ' ' .. seen .. ' noted'
end
function count(t)
  local count = (store.exists('count') and tonumber(store.read('count')) or 0) + 1
  store.write('count', tostring(count))
  t.seen = 'count' .. count
end
function read(t) t.seen = 'size' .. #(store.exists('notes') and store.read('notes') or '') end
function late(t, block)
  local ok, fault = pcall(block)
  if not ok then t.fault = t.fault or fault end
end
function swallow(block)
  local ok, fault = pcall(block)
  if not ok and fault.kind ~= 'internal' and fault.kind ~= 'tool' then error(fault, 0) end
end
function finish(t)
  if t.fault then error(t.fault, 0) end
  return t.seen .. '\\n' .. table.concat(t, '\\n')
end
function merge(t, text)
  t.seen, t[#t + 1] = text:match('^(.-)\\n(.*)$')
end
function beside(t, meanwhile, ...)
  local started = {}
  for at, work in ipairs{ ... } do started[at] = tasks.spawn(work, trail(t.seen)) end
  local ok, fault = pcall(meanwhile)
  local ended = tasks.when_all(started)
  if not ok then error(fault, 0) end
  for _, task in ipairs(ended) do
    if not task.ok then error(task.result, 0) end
    merge(t, task.result)
  end
end
function arms(t, section, count)
  local items = {}
  for at = 1, count do items[at] = t.seen end
  for _, arm in ipairs(fanout(section, items)) do merge(t, arm.text) end
end"""


@dataclass
class Step:
    kind: str
    label: str
    is_constant: bool = False  # It asks the same, whatever came before.
    wording: str = ""  # An edit adds to this, and so changes what the step asks.
    inline: list = field(default_factory=list)  # steps of the same chain
    chains: list = field(default_factory=list)  # lists of steps, which run beside each other


class Script:
    def __init__(self, random):
        self._random, self._numbers = random, itertools.count(1)
        self._constants = []
        self.steps = self._block(depth=0, most=5)
        if random.random() < 0.2:
            self._insert(Step("typo", self._label()))
        self.edited = {step.label for step in self.of_kind("typo")}
        self._comments = 0

    # Drawing

    def _label(self):
        return f"s{next(self._numbers)}"

    def _block(self, depth, most=3):
        return [self._step(depth) for _ in range(self._random.randint(most // 2, most))]

    def _step(self, depth):
        random = self._random
        if random.random() >= (0.55, 0.25, 0.1, 0)[depth]:
            return self._leaf()
        step = Step(_weighted(random, BRANCHES), self._label())
        if step.kind in ("late", "swallow") or (step.kind == "tasks" and random.random() < 0.4):
            step.inline = self._block(depth + 1)
        chains = {"tasks": random.randint(1, 3), "fanout": random.randint(2, 3), "agent": 1}
        step.chains = [self._block(depth + 1) for _ in range(chains.get(step.kind, 0))]
        return step

    def _leaf(self):
        random = self._random
        if self._constants and random.random() < 0.08:  # a twin, which asks just what another does
            twin = random.choice(self._constants)
            return Step(twin.kind, twin.label, is_constant=True)
        step = Step(_weighted(random, LEAVES), self._label(), is_constant=random.random() < 0.35)
        if step.is_constant and step.kind in ("ask", "act", "note"):
            self._constants.append(step)
        return step

    def _insert(self, new):
        inner = (block for step in walk(self.steps) for block in (step.inline, *step.chains))
        block = self._random.choice([self.steps, *filter(None, inner)])
        block.insert(self._random.randint(0, len(block)), new)

    # Editing

    def edit(self):
        """Make a change such as an author would, and say what it was."""
        self._comments += 1  # Every line moves too.
        kind, rounds = self._random.choice(["reword", "add", "comment"]), self.of_kind(*ROUNDS)
        if kind == "reword" and rounds:
            step = self._random.choice(rounds)
            step.wording += "+"
        elif kind == "add":
            self._insert(step := Step(self._random.choice(["ask", "act", "note"]), self._label()))
        else:
            return "add a comment"
        self.edited.add(step.label)
        return f"{kind} {step.label}"

    def mend(self):
        for step in self.of_kind("typo"):
            step.kind = "mended"

    # What a test can expect

    def of_kind(self, *kinds):
        return [step for step in walk(self.steps) if step.kind in kinds]

    def times(self, label):
        """How many steps have this label."""
        return sum(step.label == label for step in walk(self.steps))

    def certain(self):
        """The labels that a complete trail has, since nothing swallows their failure."""
        steps = walk(self.steps, without="swallow")
        return [step.label for step in steps if step.kind in (*ROUNDS, *TOOLS, "note")]

    def reached_by(self, changed):
        """The labels of the steps that are, or come after, one of those that `changed`."""
        reached = set()

        def follow(steps, is_reached):
            for step in steps:
                is_reached |= step.label in changed
                if is_reached:
                    reached.add(step.label)
                ends = [follow(block, is_reached) for block in (step.inline, *step.chains)]
                is_reached = any(ends)
            return is_reached

        follow(self.steps, False)
        return reached

    # Writing

    def files(self, shared=SHARED):
        """The text of each agent by its name. The run starts with `main`."""
        agents = {step.label: step.chains[0] for step in self.of_kind("agent")}
        agents = {"main": self.steps} | agents
        return {name: self._agent(steps, shared) for name, steps in agents.items()}

    def _agent(self, steps, shared):
        main = ["-- a comment"] * self._comments + ["local t = trail(args)", _chain(steps)]
        sections = {"Main": "\n".join(main)}
        for step in walk(steps, without="agent"):
            if step.kind == "fanout":
                arms = [
                    f"if sys.index == {at} then\n{_indent(_chain(arm))}\nend"
                    for at, arm in enumerate(step.chains, 1)
                ]
                sections[step.label] = "\n".join(["local t = trail(item)", *arms])
        body = "".join(f"## {name}\n```lua\n{lua}\n```\n" for name, lua in sections.items())
        return f"---\npromptforge: 0\n---\n# Generated\n```lua shared\n{shared}\n```\n{body}"

    def __str__(self):
        files = self.files(shared="-- SHARED, from support/scripts.py")
        return "\n".join(f"agents/{name}.md\n{_indent(text)}" for name, text in files.items())


def walk(steps, without=None):
    for step in steps:
        if step.kind != without:
            yield step
            for block in (step.inline, *step.chains):
                yield from walk(block, without)


def _weighted(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def _indent(text):
    return textwrap.indent(text, "  ")


def _chain(steps):
    return "\n".join([*map(_lua, steps), "return finish(t)"])


def _lua(step):
    inline = "\n".join(["function()", *(_indent(_lua(inner)) for inner in step.inline), "end"])
    match step.kind:
        case "tasks":
            tasks = [f"function(t)\n{_indent(_chain(chain))}\nend" for chain in step.chains]
            return f"beside(t, {', '.join([inline, *tasks])})"
        case "fanout":
            return f"arms(t, '## {step.label}', {len(step.chains)})"
        case "agent":
            return f"merge(t, agents.run('{step.label}', t.seen))"
        case "late":
            return f"late(t, {inline})"
        case "swallow":
            return f"swallow({inline})"
        case "count" | "read":
            return f"{step.kind}(t)"
        case "typo":
            return "tostirng(t)"
        case "mended":
            return "tostring(t.seen)"
    seen = "'-'" if step.is_constant else "t.seen"
    wording = f" .. '{step.wording}'" if step.wording else ""
    return f"{step.kind}(t, '{step.label}', {seen}{wording})"
