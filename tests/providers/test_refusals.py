"""Each class of refusal, in the words and shapes that vendors are reported to use."""

import json

import pytest
from support.models import APIS, Models, said, user
from support.server import Fail, Raw, Say

from workshop.config.values import Limits
from workshop.providers import pacing
from workshop.providers.base import Overflow, ProviderError, Refusal
from workshop.providers.endpoints import Endpoint
from workshop.providers.http.connection import Connection
from workshop.types.messages import Image, ToolSpec

SHAPE = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


def error(status, message, **fields):
    return Raw(json.dumps({"error": {"message": message, **fields}}), status=status)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    async def pause(seconds):
        pass

    monkeypatch.setattr(pacing, "pause", pause)


@pytest.fixture
def models(server):
    with Models.on(server.url) as models:
        yield models


def failure(models, *messages, **options):
    with pytest.raises(ProviderError) as raised:
        models.ask(*messages, **options)
    return raised.value


def test_overflow_in_many_wordings(server, models):
    wordings = [
        "prompt too long by 70 tokens",
        "Input is too long for requested model.",
        "Your input exceeds the context window of this model",
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
        "Please reduce the length of the messages or completion",
        "Input length 9000 exceeds the maximum allowed input length of 8192 tokens",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "prompt token count of 9000 exceeds the limit of 8192",
        "invalid params, context window exceeds limit",
        "Your request exceeded model token limit: 8192 (requested: 9000)",
        "Prompt contains 9000 tokens, too large for model with 8192 maximum context length",
        "Prompt has 9,000 tokens, but the configured context size is 8,192 tokens",
        "model_context_window_exceeded",
        "Range of input length should be [1, 8192]",
        "too many tokens",
        "the input does not fit in context length 4096",
        "Sequence of 9000 tokens is greater than max_seq_len",
        "The prompt goes beyond the model's context",
        "context is full",
        "输入长度超过上下文限制",
        "token limit exceeded",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Input length 5000 exceeds maximum allowed token size 4096",
        "Prompt exceeds max length",
        "Request body too large for m model. Max size: 8000 tokens.",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
        "Cannot truncate prompt with n_keep (5000) >= n_ctx (4096)",
        "Total tokens of image and text exceed max message tokens",
        "max_tokens must be at least 1, got -120.",
    ]
    per_minute = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 50000"
    for reply in [
        *(Fail(400, wording) for wording in wordings),
        Raw("Too big", "text/plain", 413),
        error(429, per_minute, code="rate_limit_exceeded"),
    ]:
        server.script(reply)
        fault = failure(models)
        assert isinstance(fault, Overflow), reply
        assert (fault.kind, fault.fields["status"]) == ("context_exhausted", reply.status)
    assert models.heard.retries == []


@pytest.mark.parametrize(
    ("reply", "refusal"),
    [
        (Fail(401, "who?"), "account"),
        (Fail(402, "Insufficient Balance"), "account"),
        (Fail(403, "not in your region"), "account"),
        (Fail(400, "Your credit balance is too low to access the API"), "account"),
        (Fail(400, "API key not valid. Please pass a valid API key."), "account"),
        (error(429, "You exceeded your current quota", code="insufficient_quota"), "account"),
        (Fail(403, "m requires moderation. Your input was flagged"), "message"),
        (error(400, "The response was filtered", code="content_filter"), "message"),
        (Fail(400, "no"), "message"),
        (Fail(400, "Invalid schema for function 'f'"), "schema"),
        (Fail(400, "Unknown parameter: 'foo'"), "option"),
    ],
)
def test_a_lasting_refusal_carries_its_class(server, models, reply, refusal):
    server.script(reply)
    fault = failure(models)
    assert fault.refusal is Refusal(refusal)
    assert fault.fields == {"status": reply.status, "retryable": False, "refusal": refusal}
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("name", "api", "field", "complaint"),
    [
        ("openrouter", "openai-chat", "reasoning", "Reasoning is mandatory for this endpoint"),
        ("ollama", "openai-chat", "reasoning_effort", '"m" does not support thinking'),
        ("lab", "anthropic", "thinking", '"thinking.type.disabled" is not supported'),
        ("lab", "openai-responses", "reasoning", "Reasoning is mandatory for this endpoint"),
    ],
)
def test_a_refused_thinking_switch_is_dropped_for_that_model(server, name, api, field, complaint):
    server.respond = lambda request: Fail(400, complaint) if field in request.body else "ok"
    with Models.on(server.url, api, name) as models:
        for model in ("m", "m", "other"):
            assert models.ask(model=f"{name}/{model}", thinking=False).text == "ok"
    assert [field in each.body for each in server.requests] == [True, False, False, True, False]
    assert [field in warning for warning in models.heard.warnings] == [True, True]


@pytest.mark.parametrize("api", APIS)
def test_a_refused_schema_is_dropped_though_no_field_is_named(server, api):
    server.script(Fail(400, "The compiled grammar is too large"))
    with Models.on(server.url, api) as models:
        models.ask(schema=SHAPE)
    assert ["json_schema" in str(each.body) for each in server.requests] == [True, False]
    assert "format`; continuing without it" in models.heard.warnings[0]


@pytest.mark.parametrize(
    ("api", "complaint"),
    [
        ("openai-responses", "Invalid schema for function 'odd': 'x' is not valid"),
        ("anthropic", "tools.1.custom.input_schema: JSON schema is invalid"),
        ("openai-chat", "Unknown name \"x\" at 'tools[0].function_declarations[1].parameters'"),
    ],
)
def test_a_tool_whose_schema_is_refused_is_the_only_one_dropped(server, api, complaint):
    server.script(Fail(400, complaint))
    plain, odd = (ToolSpec(name, "", {}) for name in ("plain", "odd"))
    with Models.on(server.url, api) as models:
        for tools in ([plain, odd], [plain, odd], [odd]):
            models.ask(tools=tools)
    assert [each.tools for each in server.requests] == [["plain", "odd"], ["plain"], ["plain"], []]
    assert "the tool `odd`" in models.heard.warnings[0]


def test_an_option_is_sent_again_if_dropping_it_did_not_help(server, models):
    server.script(*[Fail(400, "no talk of temperature here")] * 2)
    failure(models, temperature=0)
    models.ask(temperature=0)
    assert ["temperature" in each.body for each in server.requests] == [True, False, True]


@pytest.mark.parametrize(
    "reply",
    [
        Fail(400, "messages[0]: unknown variant `image_url`, expected `text` at line 1"),
        Fail(404, "No endpoints found that support image input"),
        Fail(500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
def test_earlier_pictures_are_left_out_once_refused(server, models, reply):
    history = [user("see", Image("data:image/png;base64,AAAA")), said(models.ask()), "and?"]
    server.script(reply)
    assert models.ask(*history).text == models.ask(*history).text == "echo: and?"
    assert ["image_url" in str(each.body) for each in server.requests[1:]] == [True, False, False]


@pytest.mark.parametrize(
    "reply", [Fail(400, "Model Not Exist"), Fail(404, "The model `flush-thinking` does not exist")]
)
def test_an_unknown_models_error_lists_the_servers(server, models, reply):
    server.models = dict.fromkeys([*(f"m{n}" for n in range(20)), "flash"], 100)
    server.script(reply)
    fault = failure(models, model="lab/flush")
    assert "the server has lab/flash, lab/m0, " in str(fault) and "and 9 more" in str(fault)
    assert fault.refusal is Refusal.MODEL


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}
GEMINI = [
    {"error": {"code": 429, "message": "Check your plan and billing", "details": [RETRY_INFO]}}
]
LATER = {"code": "rate_limit_exceeded", "message": "Rate limit reached. Please try again in 18.6s."}


@pytest.mark.parametrize(
    ("api", "reply", "seconds"),
    [
        ("openai-chat", Raw(json.dumps(GEMINI), "application/json", 429), 37),
        ("openai-chat", error(429, **LATER), 18.6),
        ("openai-chat", Fail(429, "Please try again in 1m2.5s"), 62.5),
        ("openai-chat", Fail(429, "Please try again in 250ms"), 0.25),
        ("openai-chat", Fail(429, "Try again in 500 milliseconds."), 0.5),
        ("openai-chat", Fail(429, "Retry after 2 minutes and 30 seconds"), 150),
        ("openai-chat", Fail(429, "Please wait 20 seconds before retrying."), 20),
        ("openai-chat", Raw.events({"error": LATER}), 18.6),
        ("openai-responses", Raw.events({"type": "error", **LATER}), 18.6),
        (
            "openai-responses",
            Raw.events({"type": "response.failed", "response": {"error": LATER}}),
            18.6,
        ),
    ],
)
def test_a_wait_that_the_server_names_is_obeyed(server, api, reply, seconds):
    server.script(reply)
    with Models.on(server.url, api) as models:
        assert models.ask().text == "echo: hi"
    assert [wait for _, wait, _ in models.heard.retries] == [seconds]


def test_a_bare_rate_limit_is_waited_out_for_a_minute(server, models):
    server.respond = lambda request: Fail(429, "Too many tokens, please wait before trying again.")
    fault = failure(models)
    assert sum(wait for _, wait, _ in models.heard.retries) >= 60
    assert fault.fields == {"status": 429, "retryable": True, "refusal": "rate_limit"}


@pytest.mark.parametrize("api", APIS)
def test_a_stream_of_keep_alive_comments_meets_the_overall_limit(server, api, monkeypatch):
    monkeypatch.setattr("support.server._frame", lambda event: ": keep-alive\n\n")
    server.script(Say(chunks=["x"] * 5000, chunk_delay=0.02))
    with Models.on(server.url, api, limits=Limits(reply_seconds=0.3)) as models:
        assert "in 0.3 s; `reply_seconds`" in str(failure(models))
    assert models.heard.retries == []


def test_the_error_for_silence_names_its_setting(server):
    server.respond = lambda request: Say("x", hang=True)
    with Models.on(server.url, limits=Limits(idle_seconds=0.1)) as models:
        assert "`idle_seconds`" in str(failure(models))


@pytest.mark.parametrize(
    ("host", "seconds"), [("example.com", 300), ("localhost", 900), ("192.168.1.5", 900)]
)
def test_a_local_server_may_be_silent_for_longer(host, seconds):
    connection = Connection(Endpoint("lab", f"http://{host}/v1"), None, "openai")  # It is not used.
    assert connection.client.timeout.read == seconds
