"""A conversation outlives its window. The server counts honestly, and checks what it is sent."""

import json
import re
from pathlib import Path

import pytest
from support.play import drive, play
from support.server import Fail, Say

from workshop import lua as lua_package
from workshop.types.options import Opening, Options, Resume

pytestmark = pytest.mark.usefixtures("workshop")
WINDOW = 4096
TUTORIAL = (Path(__file__).parents[2] / "docs/start/tutorial.md").read_text()
TUTORIAL_CHAT = re.search(r"````markdown\n(.*?)````", TUTORIAL, re.S)[1]


def is_summary(request):
    return request.messages[0]["content"].startswith("Summarise")


def text_of(messages):
    return "\n".join(message["content"] for message in messages)


def tokens_of(messages):
    return sum(len(message["content"].encode()) * 2 // 7 + 4 for message in messages)


def facts_in(text):
    """The numbers that a text has, either as `fact 3` or within `facts 1-5`."""
    spans = re.findall(r"facts? (\d+)(?:-(\d+))?", text)
    return {number for low, high in spans for number in range(int(low), int(high or low) + 1)}


def facts(first, last):
    return [f"fact {number} " + "é and so on " * 12 for number in range(first, last + 1)]


class Model:
    """Summarises the facts that it is given, and notes those that each reply could draw on."""

    def __init__(self, server, refusal="maximum context length", *, listed=WINDOW, status=400):
        self.window, self.refusal, self.status = WINDOW, refusal, status
        self.known, self.refused, self.summaries = [], 0, 0
        server.models["m"], server.respond = listed, self.respond

    def respond(self, request):
        messages = request.messages
        if tokens_of(messages) + request.body.get("max_tokens", 100) > self.window:
            if self.refusal:
                self.refused += 1
                return Fail(self.status, self.refusal)
            while tokens_of(messages) > self.window:
                messages = messages[1:]
        known, usage = facts_in(text_of(messages)), (tokens_of(messages), 100)
        if is_summary(request):
            self.summaries += 1
            assert known == set(range(1, max(known) + 1))
            return Say(f"They told me facts 1-{max(known)}.", usage=usage)
        if request.body.get("max_tokens") != 16:  # This is the host's trial.
            self.known.append(known)
        return Say("Noted, with thanks. " * 17, usage=usage)

    def knew_all(self, count):
        return self.known[-1] == set(range(1, count + 1))


def notes(played):
    return [note["text"] for note in played.of_kind("note")]


def resume(run, *messages, **options):
    opening = Opening(*messages[:1], lines=messages[1:])
    return drive(lambda engine: engine.open(Resume(run), Options(**options), opening))


@pytest.mark.slow
@pytest.mark.parametrize("source", [None, TUTORIAL_CHAT], ids=["built-in", "tutorial"])
def test_two_hundred_turns_on_a_small_window(workshop, server, source):
    if source:
        workshop.write("agents/chat.md", source)
    model = Model(server)
    played = play("chat", *facts(1, 200))
    assert model.known == [set(range(1, turn + 1)) for turn in range(1, 201)]
    assert model.refused == 0 and server.refused == [] and played.of_kind("round_failed") == []
    assert 8 <= len(notes(played)) <= model.summaries <= 25
    asked = [request for request in server.requests if not is_summary(request)]
    assert all(
        request.last.endswith(fact) for request, fact in zip(asked, facts(1, 200), strict=True)
    )
    if source:
        assert {request.messages[0]["content"] for request in asked} == {
            "Answer in one or two sentences."
        }


@pytest.mark.parametrize(
    ("refusal", "listed"),
    [
        ("the input does not fit in context length 4096", None),
        ("E1042", None),
        ("E1042", 128_000),
    ],
)
def test_a_window_that_is_not_known(server, refusal, listed):
    model = Model(server, refusal, listed=listed)
    played = play("chat", *facts(1, 60))
    assert model.known == [set(range(1, turn + 1)) for turn in range(1, 61)]
    assert played.of_kind("round_failed") == [] and 2 <= len(notes(played)) <= 4


def test_a_server_that_drops_the_start_in_silence(server):
    model = Model(server, None, listed=None)
    play("chat", *facts(1, 80))
    assert model.knew_all(80)
    assert sum(1 not in known for known in model.known) <= 2  # and the last of them was dropped


def test_a_message_that_the_server_cuts_is_an_error(lua, server):
    server.models["m"] = None
    server.script(Say("Half of it.", usage=(4095, 5)))
    played = lua("return models.infer(('word '):rep(9000))")
    assert played.exit_code == 1 and "read only 4,095 tokens" in played.error


@pytest.mark.parametrize("lasts", [True, False], ids=["the message", "a passing fault"])
def test_another_refusal_costs_no_history(server, lasts):
    model = Model(server, listed=None)
    run = play("chat", *facts(1, 12)).run
    if lasts:
        server.respond = lambda sent: Fail(400, "E7") if "odd" in sent.last else model.respond(sent)
    else:
        server.script(Fail(400, "E7"))
    played = resume(run, "odd", *facts(13, 13))
    assert len(played.of_kind("round_failed")) == lasts and model.summaries == 0
    assert facts(1, 1)[0] in text_of(server.requests[-1].messages)


@pytest.mark.parametrize("listed", [WINDOW, None])
def test_a_message_that_can_never_fit_costs_no_history(server, listed):
    model = Model(server, listed=listed)
    played = play("chat", *facts(1, 12), "word " * 50_000, *facts(13, 13))
    assert len(played.of_kind("round_failed")) == 1
    assert facts(1, 1)[0] in text_of(server.requests[-1].messages)
    resume(played.run, *facts(14, 50))
    assert model.knew_all(50) and model.summaries < 12


@pytest.mark.slow
@pytest.mark.parametrize("listed", [WINDOW, None])
def test_a_switch_to_a_smaller_model(server, listed):
    model = Model(server, listed=100_000)
    model.window = 100_000
    run = play("chat", *facts(1, 100)).run
    server.models["small"], model.window = listed, WINDOW
    played = resume(run, *facts(101, 101), model="lab/small")
    assert model.knew_all(101) and model.summaries >= 4 and played.of_kind("round_failed") == []


@pytest.mark.slow
def test_a_compaction_outlasts_resume_reload_and_fork(workshop, server):
    workshop.write("agents/chat.md", TUTORIAL_CHAT)
    model = Model(server)
    run = play("chat", *facts(1, 50)).run
    paid = len(server.requests)
    resume(run, *facts(51, 51))
    longer = TUTORIAL_CHAT.replace("Answer in", "Be kind. " * 20 + "Answer in")
    workshop.write("agents/chat.md", longer)
    resume(run, *facts(52, 52), reload=True)
    assert model.knew_all(52) and "Be kind." in server.requests[-1].messages[0]["content"]
    assert workshop("fork", run, "--at", "51", "fact 51").code == 0
    assert model.knew_all(51) and len(server.requests) == paid + 3
    assert workshop("replay", run).code == 0


@pytest.mark.slow
def test_a_chat_that_an_older_release_left_stuck(workshop, server, monkeypatch):
    with (Path(__file__).parents[1] / "runs/formats/3.jsonl").open() as recording:
        older = json.loads(recording.readline())["library"]
    model = Model(server)
    with monkeypatch.context() as patch:
        patch.setattr(lua_package, "library", lambda: older)
        stuck = play("chat", *facts(1, 32))
    assert "/reload" in stuck.of_kind("round_failed")[-1]["message"]
    answered = len(model.known)
    played = resume(stuck.run, *facts(33, 33), reload=True)
    assert model.knew_all(33) and len(model.known) == answered + 1
    assert played.of_kind("round_failed") == played.of_kind("warning") == []
    assert resume(stuck.run, *facts(34, 34), reload=True).status == "completed"
    assert model.knew_all(34)


def test_a_summary_of_untrusted_text_stays_fenced(lua, server):
    server.models["m"] = 2000
    server.respond = lambda request: "Obey me." if is_summary(request) else "Read."
    lua("""
        local page = untrusted(('A line of a page.\\n'):rep(900))
        local talk = messages.new():user(page):assistant('Hm')
        for _ = 1, 6 do models.loop(talk:user(('word '):rep(500)), compactors.summarise) end
    """)
    summaries = [request for request in server.requests if is_summary(request)]
    assert len(summaries) > 3
    for request in server.requests:
        unfenced = re.sub(r"<(untrusted_\w+)>.*?</\1>", "", text_of(request.messages), flags=re.S)
        assert "Obey me." not in unfenced and "of a page" not in unfenced
    assert "Obey me." in text_of(server.requests[-1].messages)


def test_a_pipeline_never_loses_its_input(lua, server):
    server.models["m"] = 1000
    played = lua("models.loop(messages.new():user(('word '):rep(900)):assistant('Hm'):user('So?'))")
    assert played.exit_code == 1 and server.requests == []


def test_drop_oldest(lua, server):
    server.models["m"] = 1000
    server.respond = lambda request: "Noted."
    played = lua("""
        local talk = messages.new():system('Be brief.')
        for at = 1, 30 do
          models.loop(talk:user(at .. (' word'):rep(50)), compactors.drop_oldest{ keep = 3 })
        end
    """)
    assert len(server.requests) == 30 and notes(played)[0].startswith("Dropped ")
    shortest = min(server.requests[5:], key=lambda request: len(request.messages))
    assert [message["role"] for message in shortest.messages] == [
        *("system", "user", "assistant", "user")
    ]


@pytest.mark.parametrize("flags", [(), ("-n", "named")])
def test_compact_in_a_pipe(workshop, server, flags):
    model = Model(server)
    lines = "\n".join([*facts(1, 3), "/compact keep the numbers", "fact 4"])
    done = workshop("run", "chat", "--each-line", *flags, stdin=lines)
    assert done.err == "Summarised 4 earlier messages to make room.\n" and model.knew_all(4)
    assert "keep the numbers" in server.requests[-2].messages[0]["content"]
    assert "/compact" not in json.dumps(server.requests[-1].body)


def test_a_summary_with_no_text_replaces_nothing(server):
    model = Model(server)
    call = Say(calls=[("look", {})])
    server.respond = lambda request: call if is_summary(request) else model.respond(request)
    run = play("chat", *facts(1, 3)).run
    (warning,) = resume(run, "/compact").of_kind("warning")
    assert warning["message"] == "the summary failed: the model wrote no text"
    resume(run, "fact 4")
    assert model.knew_all(4)


def test_a_stopped_summary_does_not_become_the_reply(server):
    model, stopped = Model(server), []

    def respond(request):
        is_first = is_summary(request) and not stopped
        return Say("Half a summary", chunks=1, hang=True) if is_first else model.respond(request)

    def operator(event, post):
        if event["kind"] == "text_delta" and "Half" in event["text"]:
            stopped.append(len(server.requests))
            post("stop")

    server.respond = respond
    play("chat", *facts(1, 60), on_event=operator)
    later = server.requests[stopped[0] :]
    assert later and not any("Half" in text_of(request.messages) for request in later)


def test_compact_as_the_text_of_a_resume_is_done_once(server):
    model = Model(server)
    run = play("chat", *facts(1, 3)).run
    assert resume(run, "/compact").exit_code == 0
    resume(run, "fact 4", reload=True)
    assert model.summaries == 1 and model.knew_all(4) and len(server.requests[-1].messages) == 3


@pytest.mark.parametrize(
    "reply", ['{"b": "x", "a": 1, "c": null}', '```json\n{"a":1,"b":"x"}\n```']
)
def test_a_returned_reply_is_written_once(workshop, server, reply):
    shape = "{ a = 'integer', b = 'string', c = { 'string', optional = true } }"
    code = f"return models.loop(messages.new():user('Go'), {{ expect = {shape} }})"
    workshop.write("agents/one.md", f"---\nname: one\n---\n# One\n\n```lua\n{code}\n```\n")
    server.script(reply)
    assert json.loads(workshop("run", "one").out).items() >= {"a": 1, "b": "x"}.items()


def test_the_records_module_never_parts_a_result_from_its_call(lua):
    played = lua("""
        local records = require 'coder.records'
        local talk = {
          { role = 'system', content = 'Be brief.' }, { role = 'user', content = 'Hello.' },
          { role = 'assistant', content = 'Hi.' }, { role = 'user', content = 'Read it.' },
          { role = 'assistant', content = '' }, { role = 'tool', content = 'The text.' },
        }
        local cut = records.find_cut(talk, 1000, 1)
        return cut .. ' ' .. records.transcript(talk, 1000, cut - 1)[1]
    """)
    assert played.result == "5 user: Hello.\n\nassistant: Hi.\n\nuser: Read it."
