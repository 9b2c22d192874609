"""Finds or downloads an embedded model, and runs it.

`main` is a process of its own, so it is free to take over its stdout and its signals. It reads
requests as JSON lines, and writes each piece of a reply as one.
"""

import contextlib
import json
import os
import queue
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workshop.providers.model_json import CALL_TAG, read_calls
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.util import threads
from workshop.util.text import to_json

_WANTED = (".safetensors", ".json", ".jinja")
_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")
# The engine's own default draws from the whole vocabulary, which makes a small model babble.
_CAUTIOUS = {"temperature": 0.2, "top_p": 0.9, "repetition_penalty": 1.1}


def main(name: str, workspace: Path) -> None:
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Native code logs to stdout.

    def send(event: Json) -> None:
        print(json.dumps(event), file=out, flush=True)

    inbox: queue.SimpleQueue[Json] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    step = "download"
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        folder = find(name, workspace) or download(
            name, lambda done, total: send({"done": done, "total": total})
        )
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        step = "load"
        import mistralrs

        plain: Any = mistralrs.Which.Plain
        with loadable(folder) as source:
            runner = mistralrs.Runner(which=plain(model_id=str(source)))
        defaults, template = sampling(folder), chat_template(folder)
        is_tagged = CALL_TAG in template and '"arguments' in template.replace("\\", "")
        send({"loaded": {"tools": "tools" in template, "is_tagged": is_tagged}})
    except BaseException as error:  # A panic in the engine is no `Exception`.
        if isinstance(error, WorkshopError):
            send({"error": str(error)})
        else:
            send({"error": f"could not {step} the model: {error}", "is_unfit": step == "load"})
        os._exit(1)
    while True:
        if request := inbox.get():
            try:
                chunks = map(_as_json, _generate(runner, request, defaults, is_tagged))
                for chunk in _with_calls(chunks) if is_tagged and request["tools"] else chunks:
                    if not inbox.empty():
                        break
                    send({"round": request["round"], **chunk})
                else:  # The host reads this only if no chunk carried a finish reason.
                    send({"round": request["round"], "error": "the reply ended early"})
            except Exception as error:
                send({"round": request["round"], "error": str(error)})


def _listen(inbox: "queue.SimpleQueue[Json]") -> None:
    for line in sys.stdin.buffer:
        inbox.put(json.loads(line))
    os._exit(0)  # The host is gone.


def _generate(runner: Any, request: Json, defaults: Json, is_tagged: bool) -> Iterator[Any]:
    """Yield the engine's chunks. `is_tagged` says that the model's calls are JSON in `CALL_TAG`."""
    import mistralrs

    options: Json = {"model": "default", "stream": True, **defaults, **request["options"]}
    if request["tools"]:
        options.pop("repetition_penalty", None)  # Arguments and results must be copied exactly.
        options["tool_schemas"] = [json.dumps(tool) for tool in request["tools"]]
        # The engine's grammar for tagged calls forbids the line break before the JSON, which forces
        # the model into XML that it never learnt. `NoTools` shows it the tools with no grammar.
        choices = mistralrs.ToolChoice
        options["tool_choice"] = choices.NoTools if is_tagged else choices.Auto
    for schema in [*request["schemas"], None]:
        grammar: Json = (
            {"grammar_type": "json_schema", "grammar": json.dumps(schema)} if schema else {}
        )
        try:
            asked = mistralrs.ChatCompletionRequest(**options, **grammar)
            yield from runner.send_chat_completion_request(asked)
            return
        except ValueError as error:
            if not (schema and "Invalid grammar" in str(error)):
                raise


def _with_calls(chunks: Iterator[Json]) -> Iterator[Json]:
    """Hold back the text from `CALL_TAG` on, and give it in the last chunk: as calls, if it is."""
    held = ""
    for chunk in chunks:
        text = held + chunk["text"]
        start = _start_of_tag(text)
        chunk["text"], held = text[:start], text[start:]
        if chunk["finish"]:
            chunk["calls"] = [(call.name, to_json(call.arguments)) for call, _ in read_calls(held)]
            if not chunk["calls"]:
                chunk["text"] = text
        yield chunk


def _start_of_tag(text: str) -> int:
    """Find `CALL_TAG`, or its beginning at the end of the text. Without one, give the length."""
    if CALL_TAG in text:
        return text.index(CALL_TAG)
    last = text.rfind("<")
    return last if last >= 0 and CALL_TAG.startswith(text[last:]) else len(text)


def _as_json(chunk: Any) -> Json:
    choice, usage = chunk.choices[0], chunk.usage
    functions = (call.function for call in choice.delta.tool_calls or ())
    return {
        "text": choice.delta.content or "",
        "thinking": choice.delta.reasoning_content or "",
        "calls": [(function.name, function.arguments) for function in functions],
        "finish": choice.finish_reason,
        "tokens": (usage.prompt_tokens, usage.completion_tokens) if usage else (),
    }


def find(name: str, workspace: Path) -> Path | None:
    """Return the model's folder if all of it is on this machine, without making a request."""
    if (folder := workspace / Path(name).expanduser()).is_dir():
        return folder.resolve()
    with threads.importing:
        from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    shards = _read(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    needed = {"tokenizer.json", "tokenizer_config.json", *(shards or ["model.safetensors"])}
    return folder if all((folder / file).exists() for file in needed) else None


def window(name: str, workspace: Path) -> int | None:
    folder = find(name, workspace)
    return _read(folder / "config.json").get("max_position_embeddings") if folder else None


def chat_template(folder: Path) -> str:
    separate = folder / "chat_template.jinja"
    if separate.exists():
        return separate.read_text("utf-8")
    return str(_read(folder / "tokenizer_config.json").get("chat_template"))


@contextlib.contextmanager
def loadable(folder: Path) -> Iterator[Path]:
    """Give the folder from which the engine should load the model.

    mistral.rs 0.9.5 gives every Granite 4 a hybrid cache, which fails unless some layer is
    recurrent. A layer type past the last layer satisfies the cache, and is never run.
    """
    config = _read(folder / "config.json")
    layers = config.get("layer_types")
    if config.get("model_type") != "granitemoehybrid" or not layers or "mamba" in layers:
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        links = Path(name)
        for file in folder.iterdir():
            if file.name != "config.json":
                (links / file.name).symlink_to(file)
        (links / "config.json").write_text(json.dumps(config | {"layer_types": [*layers, "mamba"]}))
        yield links


def sampling(folder: Path) -> dict[str, float]:
    """Return the sampling that the model's makers recommend, or else a cautious one."""
    config = _read(folder / "generation_config.json")
    return {name: config[name] for name in _SAMPLING if config.get(name) is not None} or _CAUTIOUS


def download(name: str, progress: Callable[[int, int], None]) -> Path:
    if name.startswith((".", "/", "~")) or name.count("/") != 1:
        raise WorkshopError(f"there is no folder {name}; give a folder or a hub id (owner/model)")
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from tqdm import tqdm  # type: ignore[import-untyped]

    listed = HfApi().model_info(name, files_metadata=True).siblings or []
    # A mirror's list may leave out the sizes.
    sizes = {
        file.rfilename: file.size
        or get_hf_file_metadata(hf_hub_url(name, file.rfilename)).size
        or 0
        for file in listed
        if "/" not in file.rfilename and file.rfilename.endswith(_WANTED)
    }
    if not any(file.endswith(".safetensors") for file in sizes):
        raise WorkshopError(
            f"{name} has no safetensors weights; serve other formats with llama.cpp"
        )
    finished, total = 0, sum(sizes.values())

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            if finished + self.n < total:
                progress(finished + int(self.n), total)

    # The weights come last, so that a model whose weights are there is whole.
    for file in sorted(sizes, key=lambda file: file.endswith(".safetensors")):
        path = hf_hub_download(name, file, tqdm_class=Bar)
        finished += sizes[file]
    progress(total, total)
    return Path(path).parent


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
