"""How real clients ask and retry. A turn's side effect happens once, whatever they do."""

import contextlib
import http.client
import json
import signal
import threading

import httpx2
import openai
import pytest
from support.endpoint import Served, user
from support.server import Fail, Say
from support.workshop import wait_for

# It refunds, asks a model, and shows every refund of this order.
REFUND = """
store.append(args, 'refund;')
return models.infer(args) .. ' ' .. store.read(args)
"""
RETRIED = {  # the statuses after which each client sends a request again by itself
    "AI SDK": lambda status: status in (408, 409, 429) or status >= 500,
    "LangChain.js": lambda status: status >= 408 and status != 409,
}
WAYS = [(api, stream) for api in ("chat", "responses") for stream in (False, True)]


def ask(client, api, stream, text, agent="refund"):
    if api == "chat":
        reply = client.chat.completions.create(model=agent, messages=[user(text)], stream=stream)
        if not stream:
            return reply.choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    reply = client.responses.create(model=agent, input=text, stream=stream)
    if not stream:
        return reply.output_text
    return "".join(event.delta for event in reply if event.type == "response.output_text.delta")


def post(served, body, route="chat/completions", **headers):
    headers["Authorization"] = f"Bearer {served.key}"
    return httpx2.post(f"{served.origin}/v1/{route}", json=body, headers=headers, timeout=60)


@contextlib.contextmanager
def given_up(served, body, **headers):
    connection = http.client.HTTPConnection(served.origin.removeprefix("http://"))
    with contextlib.closing(connection):
        headers["Authorization"] = f"Bearer {served.key}"
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        yield


def order(text):
    return {"model": "refund", "messages": [user(text)]}


@pytest.fixture
def refunds(served, model):
    served.workshop.agent(REFUND, "refund")


@pytest.mark.parametrize(("api", "stream"), WAYS)
def test_the_sdks_retry_after_a_timeout_joins_the_slow_turn(served, model, refunds, api, stream):
    has_retried = threading.Event()

    def on_request(request):
        if request.headers["x-stainless-retry-count"] != "0":
            has_retried.set()
            request.extensions["timeout"]["read"] = 60  # The machine may be busy.

    model.respond = lambda request: has_retried.wait(60) and "Done"
    http_client = openai.DefaultHttpxClient(event_hooks={"request": [on_request]})
    settings = {"base_url": served.client.base_url, "api_key": served.key, "timeout": 0.3}
    with openai.OpenAI(**settings, http_client=http_client) as client:
        assert ask(client, api, stream, f"slow-{api}-{stream}") == "Done refund;"
    assert len(model.requests) == 1


@pytest.mark.parametrize(("api", "stream"), WAYS)
def test_no_client_retries_a_turn_that_failed_after_an_effect(served, model, refunds, api, stream):
    client, text = served.client.with_options(max_retries=2), f"failing-{api}-{stream}"
    model.script(Fail(400), "Done")
    with pytest.raises(openai.APIStatusError, match="would repeat") as raised:
        ask(client, api, stream, text)
    assert raised.value.code == "provider"
    assert not any(is_retried(raised.value.status_code) for is_retried in RETRIED.values())
    assert ask(client, api, stream, text) == "Done refund;refund;"  # A person has asked again.


def test_a_marked_retry_gets_the_reply_or_the_error_that_was_lost(served, model, refunds):
    model.script("Done", Fail(400), "Again")
    marked = {"x-stainless-retry-count": "1"}
    for text in ("lost-reply", "lost-error"):
        first, again = post(served, order(text)), post(served, order(text), **marked)
        assert (first.status_code, first.json()) == (again.status_code, again.json())
    assert len(model.requests) == 2
    assert "Again refund;refund;" in post(served, order("lost-reply")).text


@pytest.mark.parametrize("headers", [{}, {"x-stainless-retry-count": "0"}], ids=list(RETRIED))
def test_a_retry_with_no_mark_takes_up_the_turn_that_its_client_left(
    served, model, refunds, headers
):
    body, may_reply = order(f"unmarked-{len(headers)}"), threading.Event()
    model.respond = lambda request: may_reply.wait(60) and "Done"
    with given_up(served, body, **headers):
        wait_for(lambda: model.requests)
    served.client.models.list()  # By now the server has seen the client leave.
    may_reply.set()
    reply = post(served, body, **headers).json()
    assert reply["choices"][0]["message"]["content"] == "Done refund;"


@pytest.mark.slow
def test_retries_after_a_crash_or_a_full_server(workshop, server):
    workshop.configure("[limits]\nserved_runs = 1")
    workshop.agent(REFUND, "refund")
    server.script(Say("Half", hang=True), "Done")
    with Served(workshop) as served:
        with given_up(served, order("crash")):
            wait_for(lambda: server.hanging)
            served.stop(signal.SIGKILL)
        served.start()
        assert 'Done refund;"' in post(served, order("crash")).text

        server.script(Say("Half", hang=True), "Done")
        with given_up(served, order("crowd")):
            wait_for(lambda: len(server.requests) == 3)
            for count in "01":  # Another caller, with the same words
                refused = post(served, order("crowd"), **{"x-stainless-retry-count": count})
                assert refused.status_code == 429


def test_open_webui_offers_its_tools_and_names_its_user_in_a_header(served):
    served.workshop.agent("return sys.user", "whoami")
    tool = {"name": "clock", "description": "The time", "parameters": {"type": "object"}}
    body = {
        "model": "whoami",
        "messages": [user("Who am I?")],
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": tool}],
    }
    assert '"content":"3f2a"' in post(served, body, **{"X-OpenWebUI-User-Id": "3f2a"}).text


def test_the_ai_sdk_names_earlier_replies_by_their_ids(served, model):
    def said(text):
        return user([{"type": "input_text", "text": text}])

    items = [{"role": "system", "content": "Be kind."}, said("First of the SDK's")]
    first = post(served, {"model": "counter", "input": items}, "responses").json()
    items += [{"type": "item_reference", "id": first["output"][0]["id"]}, said("Second")]
    second = post(served, {"model": "counter", "input": items}, "responses").json()
    assert second["output"][0]["content"][0]["text"] == "echo: Second\n\nturn 2"
    items += [second["output"][0], said("Third")]  # with `store: false`, and in LangChain
    assert "turn 3" in post(served, {"model": "counter", "input": items}, "responses").text


def test_a_response_continues_from_the_previous_one_of_the_same_user(served, model):
    def respond(text, previous=None, **fields):
        return served.client.responses.create(
            model="counter", input=text, previous_response_id=previous and previous.id, **fields
        )

    model.respond = lambda request: "Noted."
    first, twin = respond("Hi", instructions="Be brief."), respond("Hi", instructions="Be brief.")
    assert "Be brief." in model.requests[0].last and first.usage.total_tokens == 15
    second = respond("Tea", first, instructions="Be brief.")
    assert second.output_text == "Noted.\n\nturn 2" and model.requests[-1].last == "Tea"
    with served.client.responses.stream(
        model="counter", input="Milk", previous_response_id=second.id
    ) as stream:
        third = stream.get_final_response()
    assert third.output_text == "Noted.\n\nturn 3"
    assert third.id.split("-")[0] == first.id.split("-")[0] != twin.id.split("-")[0]
    assert respond("Jam", first).output_text.endswith("turn 2")
    with pytest.raises(openai.BadRequestError, match="never gave this user"):
        respond("Mine", first, user="eve")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "function_call_output", "output": "4"}]}, "input[0]"),
        ({"input": [user([{"type": "input_image", "file_id": "f"}])]}, "input[0].content[0]"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"background": True}, "background"),
    ],
)
def test_what_a_response_cannot_honour_is_refused_by_name(served, fields, param):
    reply = post(served, {"model": "chat", "input": "Hello"} | fields, "responses")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_failure_ends_the_stream_of_a_response(served):
    served.workshop.agent("print('So far') error('no further')", "faulty")
    with pytest.raises(openai.APIError, match="no further"):
        ask(served.client, "responses", True, "Go", agent="faulty")
