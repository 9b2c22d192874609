"""The embedded provider, with a real model."""

import json
import re
from pathlib import Path

import pytest
from support.models import Models, result, said
from support.play import play
from support.server import Raw

from workshop.providers import local_engine
from workshop.providers.base import Overflow, ProviderError
from workshop.providers.endpoints import SMALL_MODEL, TOOL_MODEL, has_local_extra
from workshop.types.messages import Reply, ToolCall, ToolSpec

pytestmark = [
    pytest.mark.skipif(not has_local_extra(), reason="the `local` extra is not installed"),
    pytest.mark.timeout(600),
]
NOW = ToolSpec("time.now", "The time.", {})
TUTORIAL = Path(__file__).parents[2] / "docs/start/tutorial.md"


@pytest.fixture(scope="module")
def small():
    with Models(SMALL_MODEL) as models:
        yield models


@pytest.mark.usefixtures("embedded_model")
def test_it_answers_in_silence_and_says_once_what_it_is_for(small, capfd):
    small.heard.texts.clear()
    reply = small.ask("What is the capital of France?", temperature=0, max_tokens=12)
    assert "Paris" in reply.text
    assert "".join(small.heard.texts) == reply.text
    assert reply.usage.prompt_tokens > 5
    assert small.ask("Tell a long story.", max_tokens=2, tools=[NOW]).finish_reason == "length"
    assert sum("trying things" in warning for warning in small.heard.warnings) == 1
    assert "cannot use tools" in small.heard.warnings[-1]
    assert small.info().context == 8192
    assert capfd.readouterr() == ("", "")


@pytest.mark.usefixtures("embedded_model")
def test_the_first_reply_of_a_new_user_makes_sense():
    with Models(SMALL_MODEL) as models:
        text = models.ask("Name three planets.", max_tokens=40).text
    assert any(planet in text for planet in ("Mercury", "Venus", "Earth", "Mars", "Jupiter"))


@pytest.mark.usefixtures("embedded_model")
def test_the_model_that_is_offered_for_tools_does_the_tutorials_multiplication(workshop):
    page = TUTORIAL.read_text()
    chat = re.search(r"````markdown\n(.*?)````", page, re.S)[1]
    tool, question = re.search(r"## A tool.*?```lua\n(.*?)```.*?› (What.*?)\n", page, re.S).groups()
    chat = chat.replace("while true do", f"{tool}while true do")
    greedy = "talk:user(text), { temperature = 0, max_tokens = 80 })"
    workshop.write("agents/chat.md", chat.replace("talk:user(text))", greedy))
    played = play("agents/chat.md", question, model=TOOL_MODEL)
    (asked,), (reply,) = played.of_kind("assistant_tool_calls"), played.of_kind("assistant_reply")
    assert [call["arguments"] for call in asked["calls"]] == [{"a": 1234, "b": 5678}]
    assert "7006652" in reply["text"].replace(",", "")
    assert "".join(delta["text"] for delta in played.of_kind("text_delta")) == reply["text"]


CALL = '<tool_call>\n{"name": "now", "arguments": {"zone": "é"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "shown", "count"),
    [
        (f"1 < 2. {CALL}\n{CALL}", "1 < 2. ", 2),
        (f"{CALL} is the form.", f"{CALL} is the form.", 0),
        (CALL[:30], CALL[:30], 0),
        ("a <tool", "a <tool", 0),
    ],
)
def test_tagged_calls_are_read_from_the_engines_text(text, shown, count):
    pieces = [
        *({"text": letter, "finish": None} for letter in text),
        {"text": "", "finish": "stop"},
    ]
    chunks = list(local_engine._with_calls(iter(pieces)))
    assert "".join(chunk["text"] for chunk in chunks) == shown
    assert chunks[-1]["calls"] == [("now", '{"zone":"é"}')] * count


def test_a_model_that_the_engine_cannot_run_gets_a_plain_message(tmp_path, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    (tmp_path / "config.json").write_text('{"architectures": ["NewForCausalLM"]}')
    with Models(f"local/{tmp_path}") as models, pytest.raises(ProviderError) as raised:
        models.ask()
    assert re.fullmatch(r".*could not load the model: .*serve it with .*", str(raised.value))


@pytest.mark.usefixtures("embedded_model")
def test_a_fault_of_the_engine_in_a_round_has_no_backtrace(small, tmp_path, monkeypatch):
    small.ask(max_tokens=1)
    for file in local_engine.find(SMALL_MODEL.removeprefix("local/"), tmp_path).iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('unfit') }}")
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    with Models(f"local/{tmp_path}") as models, pytest.raises(ProviderError) as raised:
        models.ask()
    assert re.fullmatch(r".*unfit.*serve it with .*", str(raised.value))


def test_a_model_is_sampled_as_its_makers_say(tmp_path):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert local_engine.sampling(tmp_path) == {"temperature": 0.6, "top_k": 20}


@pytest.mark.usefixtures("embedded_model")
def test_a_schema_is_held_even_with_keywords_that_the_engine_lacks(small):
    fields = {"city": {"enum": ["Paris", "Rome"], "not": {"const": "Oslo"}}}
    schema = {"type": "object", "properties": fields, "required": ["city"]}
    reply = small.ask("Name a city.", schema=schema, temperature=0, max_tokens=40)
    assert json.loads(reply.text)["city"] in ("Paris", "Rome")


@pytest.mark.usefixtures("embedded_model")
def test_a_stopped_round_leaves_nothing_in_the_next(small):
    small.heard.texts.clear()
    assert small.stop_when(lambda: small.heard.texts, "Tell a very long story.")
    assert small.ask(schema={"const": "next"}, max_tokens=10).text.strip() == '"next"'


@pytest.mark.usefixtures("embedded_model")
def test_overflow(small):
    with pytest.raises(Overflow):
        small.ask("one two " * 5000)


@pytest.mark.usefixtures("embedded_model")
def test_a_cached_model_makes_no_hub_request(small, server, monkeypatch):
    small.ask(max_tokens=1)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    with Models(SMALL_MODEL) as models:
        assert models.ask(max_tokens=2).text
    assert (server.gets, models.heard.steps) == ([], [])


@pytest.mark.usefixtures("embedded_model")
def test_a_folder_whose_template_has_tools_is_sent_them(small, tmp_path):
    small.ask(max_tokens=1)
    for file in local_engine.find(SMALL_MODEL.removeprefix("local/"), tmp_path).iterdir():
        if file.name != "tokenizer_config.json":
            (tmp_path / file.name).symlink_to(file)
        else:
            settings = json.loads(file.read_text())
            settings["chat_template"] = "{{ tools | tojson }}" + settings["chat_template"]
            (tmp_path / file.name).write_text(json.dumps(settings))
    call = ToolCall("a", "time.now", {})
    history = ["hi", said(Reply(tool_calls=(call,))), result(call, "noon")]
    with Models(f"local/{tmp_path}") as models:
        offered, bare = (models.ask(*history, tools=tools, max_tokens=1) for tools in ([NOW], []))
        history[1] = said(Reply(tool_calls=(ToolCall("a", "time.now", {"zone": "far " * 20}),)))
        longer = models.ask(*history, max_tokens=1)
    assert offered.usage.prompt_tokens > bare.usage.prompt_tokens + 10
    assert not models.heard.warnings
    assert longer.usage.prompt_tokens > bare.usage.prompt_tokens + 10  # It sees its own calls.


@pytest.mark.parametrize(("name", "words"), [("./absent", "no folder"), (".", "could not load")])
def test_a_folder_without_a_model(name, words):
    with Models(f"local/{name}") as models, pytest.raises(ProviderError, match=words):
        models.ask()


def test_a_folder_is_found_from_the_workspace_and_not_the_working_folder(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/config.json").write_text('{"max_position_embeddings": 77}')
    with Models("local/./weights", workspace=tmp_path) as models:
        assert models.info().context == 77
        with pytest.raises(ProviderError, match="could not load"):
            models.ask()


def test_a_download_shows_progress_and_takes_only_what_is_needed(server, tmp_path, monkeypatch):
    files = {"config.json": b"{}", "model.safetensors": bytes(998), "onnx/config.json": b"{}"}
    commit = "a" * 40
    siblings = [{"rfilename": name} for name in files]
    server.pages["/api/models/a/b"] = {"id": "a/b", "sha": commit, "siblings": siblings}
    for number, (name, body) in enumerate(files.items()):
        headers = {"ETag": f'"{number}"', "X-Repo-Commit": commit}
        for revision in ("main", commit):
            server.pages[f"/a/b/resolve/{revision}/{name}"] = Raw(body, headers=headers)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    with Models("local/a/b") as models, pytest.raises(ProviderError, match="could not load"):
        models.ask()
    assert (models.heard.steps[0], models.heard.steps[-1]) == ((0, 1000), (1000, 1000))
    assert not any("onnx" in path for path in server.gets)
