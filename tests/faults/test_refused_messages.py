"""No refusal ends a conversation, and no unfinished reply passes for success."""

import json

import pytest
from support.play import play
from support.server import Fail, Say

from workshop.types.errors import Code
from workshop.views.prompts import prompts

LOG = "ERROR line of a log\n" * 8300
FILTERED = Fail(400, "Content Exists Risk")


def sent(request):
    return "\n".join(message["content"] for message in request.messages)


def refusing(server, reply=FILTERED, word="taboo"):
    server.respond = lambda request: reply if word in str(request.body) else "fine"


def left_out(played):
    return [it["message"] for it in played.of_kind("warning") if "continuing" in it["message"]]


@pytest.mark.parametrize(
    ("message", "reply"),
    [
        ("taboo", FILTERED),
        ("taboo", Fail(413, "")),
        ("taboo", Fail(400, "Requests for hidden reasoning are not allowed")),
        ("taboo", Say("Well, ", finish="refusal")),
        ("taboo", Say(finish="refusal")),
        (f"taboo {LOG}", None),  # This one fails our own check of the window.
    ],
    ids=["400", "413", "like an option", "half-way", "blank", "log"],
)
def test_the_chat_continues_without_a_refused_message(workshop, server, message, reply):
    refusing(server, reply)
    played = play("chat", "hi", message, "hello", "more")
    assert [it["text"] for it in played.of_kind("assistant_reply") if it["shown"]] == ["fine"] * 3
    assert len(played.of_kind("round_failed")) == 1
    [warning] = left_out(played)
    assert "without the message 'taboo" in warning
    in_vain = 3 * (reply == Fail(413, ""))  # A summary is tried, and taken back.
    assert len(server.requests) - in_vain == (5 if reply else 3)  # The last is not refused first.
    assert server.requests[-1].messages[0]["content"] == "hi"
    assert server.requests[-2].last.endswith("refused it.]\n\nhello")
    assert server.refused == []


@pytest.mark.slow
@pytest.mark.parametrize("message", ["taboo", f"taboo {LOG}"], ids=["filtered", "log"])
def test_it_continues_after_each_resume(workshop, server, message):
    refusing(server)
    run = play("chat", "hi", message).run
    for text in ("hello", "more"):
        done = workshop("resume", run, text)
        assert (done.code, done.out.strip()) == (0, "fine")
        assert "continuing without the message 'taboo" in done.err
    assert workshop("replay", run).code == 0


def test_a_failed_round_shows_the_prompt_that_it_sent(workshop, server):
    refusing(server)
    run = play("chat", "hi", "taboo one", "hello", "taboo two", "taboo three").run
    shown = json.loads(workshop("show", run, "--prompts", "--json").out)
    assert [prompt["status"] for prompt in shown][-2:] == ["failed", "failed"]
    for prompt, last in zip(shown[-2:], ("taboo two", "taboo three"), strict=True):
        first_try = next(request for request in server.requests if request.last.endswith(last))
        assert "taboo one" not in sent(first_try)
        assert "\n".join(message["content"] for message in prompt["messages"]) == sent(first_try)


def test_only_what_is_refused_is_left_out(workshop, server):
    refusing(server)
    server.script("fine", FILTERED, Fail(402, "no credit"))
    played = play("chat", "hi", "taboo one", "innocent", "taboo two", "hello")
    assert len(played.of_kind("round_failed")) == 3
    assert "innocent" in sent(server.requests[-1]) and server.requests[-1].last.endswith("hello")


@pytest.mark.parametrize("summary", ["We met.", "We met a taboo."])
def test_a_summary_goes_only_if_nothing_else_helps(workshop, server, summary):
    posts = [("command", "", "compact"), *[("message", "taboo", None)] * 3]
    posts += [("message", "hello", None), ("end_input", "", None)]

    def operator(event, post):
        if event["kind"] == "input_requested":
            kind, text, name = posts.pop(0)
            post(kind, text, name=name)

    refusing(server)
    server.script("fine", summary)
    assert len(left_out(play("chat", "hi", on_event=operator, attended=True))) == 1
    assert (summary in sent(server.requests[-1])) == ("taboo" not in summary)


def test_a_stopped_message_stays_withdrawn(workshop, server):
    stops, texts = ["stop"], iter(["taboo", "taboo", "taboo", "hello"])

    def operator(event, post):
        if event["kind"] == "round_started" and stops:
            post(stops.pop())
        elif event["kind"] == "input_requested":
            post(*(("message", text) if (text := next(texts, None)) else ("end_input",)))

    refusing(server)
    [warning] = left_out(play("chat", "delete it all", on_event=operator, attended=True))
    assert "withdrew" in server.requests[-1].last and "withdrew" not in warning


@pytest.mark.parametrize("refused", ["message", "picture"])
def test_prompts_show_what_stood_in_for_what_was_refused(workshop, server, refused):
    if refused == "message":
        refusing(server)
        run = play("chat", "hi", "taboo", "hello", "again").run
    else:
        (workshop.project / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
        refusal = Fail(400, "this model does not support image input")
        server.script(Say(calls=[("read", {"path": "a.png"})]), refusal, "I can't see it.")
        run = play("coder", "Look", "again").run
    *_, last = prompts(workshop.journal().entries(run))
    shown = [message["content"] for message in last["messages"]]
    assert shown == [message["content"] for message in server.requests[-1].messages]
    assert "is left out" in str(shown)


def test_a_joined_message_that_is_taken_goes_whole(workshop, server):
    server.script("fine", FILTERED)
    played = play("chat", "hi", "first", "second")
    assert server.requests[-1].last == "first\n\nsecond" and not left_out(played)


def test_only_the_picture_of_a_message_is_left_out(lua, server):
    refusing(server, Fail(400, "unknown variant `image_url`, expected `text`"), "image_url")
    played = lua("""
        local talk = messages.new():user{
          { type = 'text', text = 'my cat' },
          { type = 'image_url', image_url = { url = 'data:image/png;base64,AAAA' } },
        }
        print(select(2, pcall(models.loop, talk)).refusal)
        models.loop(talk:user('hello'))
    """)
    assert played.printed == ["picture"]
    assert "without the pictures of the message 'my cat'" in left_out(played)[0]
    assert server.requests[-1].last.startswith("my cat\n\n[A picture is left out")


def test_a_refused_tool_result_is_left_out_for_that_model_alone(lua, server):
    refusing(server)
    server.script(Say(calls=[("look", {})]))
    lua("""
        tools.add{ name = 'look', run = function() return 'taboo' end }
        local talk = messages.new()
        assert(not pcall(models.loop, talk:user('look')))
        models.loop(talk:user('hello'))
        models.loop(models.get('lab/other'), talk:user('more'))
    """)
    seen = [(each.model, "taboo" in sent(each)) for each in server.requests[2:]]
    assert seen == [("m", True), ("m", False), ("other", True), ("other", False)]
    assert server.refused == []


def test_a_part_of_a_scripts_own_question_is_never_left_out(lua, server):
    refusing(server)
    played = lua("models.loop(messages.new():user('a taboo document'):user('Summarise it.'))")
    assert played.exit_code == 1 and len(server.requests) == 1


@pytest.mark.parametrize(("size", "kind"), [(100, "internal"), (3600, "context_exhausted")])
def test_a_rejection_of_a_nearly_full_window_is_an_overflow(lua, server, size, kind):
    server.models["m"] = 1000
    server.script(Fail(400, "Bad Request"))
    played = lua(f"""
        local _, fault = pcall(models.infer, ('x'):rep({size}))
        print(fault.kind, fault.status, fault.retryable)
    """)
    assert played.printed == [f"{kind}\t400\tfalse"]


@pytest.mark.parametrize(
    ("api", "finish", "named"),
    [
        ("openai-chat", "content_filter: RECITATION", "content_filter: RECITATION"),
        ("openai-chat", "brand_new", "brand_new"),
        ("anthropic", "refusal", "refusal"),
        ("anthropic", "brand_new", "brand_new"),
        ("openai-responses", "refusal", "content_filter"),
    ],
)
def test_an_unfinished_reply_is_no_success(workshop, server, api, finish, named):
    workshop.configure(f'[providers.vendor]\napi = "{api}"\nbase_url = "{server.url}/v1"')
    server.script(Say("Half a sen", calls=[("ls", {})], finish=finish))
    played = play("coder", "hi", model="vendor/m")
    assert (played.exit_code, played.code) == (1, Code.PROVIDER)
    assert f"({named})" in played.error and not played.of_kind("tool_result")


@pytest.mark.parametrize(("times", "exit_code"), [(2, 0), (3, 1)])
def test_a_malformed_call_is_asked_again_and_then_reported(workshop, server, times, exit_code):
    malformed = Say(finish="function_call_filter: MALFORMED_FUNCTION_CALL")
    server.script(Say(calls=[("ls", {})]), *[malformed] * times, "Done.")
    played = play("coder", "hi")
    assert played.exit_code == exit_code and len(server.requests) == 4
    assert "MALFORMED_FUNCTION_CALL" in played.error if exit_code else played.last_reply == "Done."
