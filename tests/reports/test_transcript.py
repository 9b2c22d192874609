"""One scripted run, as every front end shows it."""

import asyncio
import random

import pytest
from support.editor import connected
from support.server import Say

from workshop import events
from workshop.frontends.completions.turn import ReplyWriter
from workshop.frontends.mcp import ResultCollector
from workshop.frontends.panel.feed import drawn
from workshop.frontends.terminal.run_view import RunView
from workshop.types.state import RunState
from workshop.util.text import printable
from workshop.views.transcript import Delta, OneAtATime, Text, TextEnd, Transcript

SCRIPT = """
    print('printed')
    ui.note('an aside')
    models.infer('private')
    local talk = messages.new():user('go')
    models.loop(talk)
    ui.say('Ann', 'said')
    return talk[2].content
"""


def in_terminal(heard):
    state = RunState()
    view = RunView(state, verbose=False, echo=False)
    for event in heard:
        state.apply(event)
        view.draw(event)
    return printable("\n".join(row for row, _ in view.scroll.take(200)))


def at_endpoint(heard):
    writer = ReplyWriter(True, lambda: None)
    for event in heard:
        writer.hear(event)
    writer.conclude(heard[-1], None)
    return writer.text


async def in_editor():
    async with connected("test") as editor:
        await editor.new()
        await editor.say("go")
        return editor.text()


@pytest.mark.slow
def test_front_ends_agree_on_one_run(workshop, server):
    workshop.agent(SCRIPT)
    server.script(*["hidden", Say("half", cut=True), "whole"] * 3)
    piped = workshop("run", "test", "-n", "piped")
    heard = list(map(events.from_json, workshop("run", "test", "--json").events))
    editor = asyncio.run(in_editor())
    terminal = in_terminal(heard)

    assert piped.out == "printed\nwhole\nAnn: said\n"
    assert at_endpoint(heard).endswith("broke off.]\n\nwhole\n\nAnn: said")
    for shown in (editor, terminal):
        assert "hidden" not in shown and shown.count("whole") == 1
        places = list(map(shown.index, ["printed", "half", "will start over", "whole", "said"]))
        assert places == sorted(places)

    panel = "\n".join(drawn(event).get("message", "") for event in heard)
    for shown in (piped.err, editor, terminal, panel):
        assert "an aside" in shown and ". Trying again in " in shown
    assert "an aside" in workshop("show", "piped").out

    collector = ResultCollector()
    for event in heard:
        collector(event)
    assert [part.text for part in collector.tool_result(heard[-1], None).content] == ["whole"]


def round_events(number, chance):
    """A round that may reason, be retried, be taken over or fail; and its accepted text."""
    about = {"turn": 1, "shown": True, "round": number, "speaker": str(number)}
    heard, text = [events.RoundStarted(False, **about)], ""
    for _ in range(chance.randrange(8)):
        piece = chance.choice(["a", "b ", "\n"])
        retry = events.RoundRetry(number, 1, 0, "cut")
        choices = [events.TextDelta(number, piece), events.ThinkingDelta(number, piece)]
        heard += chance.choices([*choices, retry, heard[0]], [8, 3, 1, 1])
        if heard[-1] is choices[0]:
            text += piece
        elif heard[-1] is not choices[1]:
            text = ""
    if chance.random() < 0.2:
        return [*heard, events.RoundFailed("no", **about)], None
    return [*heard, events.AssistantReply(text + "end", "stop", "chat", {}, **about)], text + "end"


@pytest.mark.parametrize("streams", [True, False])
def test_overlapping_rounds_give_each_accepted_reply_once_and_unmixed(streams):
    chance = random.Random(1)
    for _ in range(300):
        rounds = {str(number): round_events(number, chance) for number in range(1, 5)}
        transcript, order = Transcript(streams=streams, shows_thinking=False), OneAtATime()
        updates = []
        while unfinished := [heard for heard, _ in rounds.values() if heard]:
            for update in transcript.add(chance.choice(unfinished).pop(0)):
                updates += order.put(update)
        replies, opened, text = [], None, ""
        for update in updates:
            match update:
                case Text(round=None):
                    assert not opened
                    replies.append((update.speaker, update.text))
                case Text():
                    assert not opened
                    opened, text = update, update.text
                case Delta():
                    assert update.round == opened.round
                    text += update.text
                case TextEnd():
                    replies += [(opened.speaker, text)] if update.whole else []
                    opened = None
        assert sorted(replies) == [(name, text) for name, (_, text) in rounds.items() if text]


def test_a_result_belongs_to_the_innermost_open_call():
    about = {"turn": 1, "tool_call_id": "", "shown": True}
    transcript = Transcript()
    for alias in ("outer", "inner"):
        transcript.add(events.ToolCallStarted({}, alias=alias, **about))
    for alias in ("inner", "outer"):
        [end] = transcript.add(events.ToolResult("", True, True, alias=alias, **about))
        assert end.call.alias == alias
