"""The one tree of spans, as the panel's timeline and a live listener see it."""

import gc
import random
import weakref

import pytest
from support.play import drive, play
from support.server import Say

from workshop.engine import RunLog
from workshop.frontends.panel.timeline import _bars
from workshop.tracing.spans import Tree
from workshop.types.options import Opening, Options, Start

STEPS = (
    "models.infer('plain')",
    "models.infer('uncounted')",
    "pcall(models.infer, 'blank')",
    "agents.run('chat', 'plain')",
    "pcall(models.infer, 'plain', { schema = { type = 'object' } })",
    "models.loop(messages.new():user('call'))",
    "tasks.join{ tasks.spawn(function() %s end), tasks.spawn(function() %s end) }",
    "pcall(fanout, function() %s %s error('no') end, { 1 })",
)


def script(chance, depth=0):
    step = chance.choice(STEPS if depth < 2 else STEPS[:-2])
    return step % tuple(script(chance, depth + 1) for _ in range(step.count("%s")))


def bars_of(workshop, run):
    journal = workshop.journal()
    return _bars(RunLog(run, journal.entries(run)), 0), journal.find(run).spent


def test_a_sub_agent_with_one_round_has_its_bar(workshop):
    workshop.agent("models.infer('one') agents.run('chat', 'two')")
    bars, spent = bars_of(workshop, play().run)
    shown = [(bar.depth, bar.span.kind, bar.span.spent.total_tokens) for bar in bars]
    assert shown[:3] == [(0, "section", 30), (1, "round", 15), (1, "task", 15)]
    assert shown[-1][1:] == ("round", 15) and spent.total_tokens == 30


@pytest.mark.slow
def test_the_bars_of_generated_runs_add_up_to_the_run(workshop, server):
    chance = random.Random(1)

    def respond(request):
        calls = [("ask", {}), ("ls", {}), ("ls", {})] if request.last == "call" else []
        usage = (chance.randint(10, 999), chance.randint(1, 99), 3)
        text = "" if request.last == "blank" else "ok"
        return Say(text, calls, usage=None if request.last == "uncounted" else usage)

    server.respond = respond
    workshop.configure("price = { input = 1000, output = 2000 }")
    tools = """
        tools.add('ls')
        tools.add{ name = 'ask', run = function() return agents.run('chat', 'plain') end }
    """
    for seed in range(8):
        steps = random.Random(seed)
        workshop.agent(tools + " ".join(script(steps) for _ in range(3)))
        before, played = len(server.requests), play()
        assert played.status == "completed", played.error
        bars, spent = bars_of(workshop, played.run)
        rounds = [bar.span.spent for bar in bars if bar.span.kind == "round"]
        assert len(server.requests) - before >= len(rounds) >= 3
        assert sum(rounds[1:], rounds[0]) == bars[0].span.spent == spent
    assert {request.last for request in server.requests} >= {"uncounted", "blank", "call"}


def test_a_live_tree_keeps_only_its_open_spans(workshop):
    workshop.agent("for _ = 1, 20 do user_input() agents.run('chat', 'plain') end")
    alive, counts = weakref.WeakSet(), []
    tree = Tree(alive.add, lambda span: counts.append(len(alive)))

    async def launch(engine):
        run = await engine.open(Start("test"), Options(), Opening("a", lines=("b",) * 19))
        run.listen(tree.take)
        return run

    assert drive(launch).status == "completed"
    gc.collect()
    assert len(counts) > 60 and max(counts) < 8 and not alive
