"""Runs one embedded model: it reads requests as JSON lines and writes Chat Completions chunks.

This is a process of its own, so it is free to take over its stdout and its signals.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workshop.errors import WorkshopError
from workshop.messages import Json
from workshop.providers.local import weights

DEFAULT_MAX_TOKENS = 4096  # Small models can repeat themselves without end.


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
        folder = weights.find(name, workspace) or weights.download(
            name, lambda done, total: send({"done": done, "total": total})
        )
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        step = "load"
        import mistralrs

        plain: Any = mistralrs.Which.Plain
        runner = mistralrs.Runner(which=plain(model_id=str(folder)))
        sampling = weights.sampling(folder)
        send({"loaded": {"tools": weights.has_tools(folder)}})
    except (Exception, KeyboardInterrupt) as error:
        is_ours = isinstance(error, WorkshopError)
        send({"error": str(error) if is_ours else f"could not {step} the model: {error}"})
        os._exit(1)
    while True:
        if request := inbox.get():
            try:
                for chunk in _generate(runner, request, sampling):
                    if not inbox.empty():
                        break
                    send({"round": request["round"], **_as_json(chunk)})
                else:  # The host reads this only if no chunk carried a finish reason.
                    send({"round": request["round"], "error": "the reply ended early"})
            except Exception as error:
                send({"round": request["round"], "error": str(error)})


def _listen(inbox: "queue.SimpleQueue[Json]") -> None:
    for line in sys.stdin.buffer:
        inbox.put(json.loads(line))
    os._exit(0)  # The host is gone.


def _generate(runner: Any, request: Json, sampling: Json) -> Iterator[Any]:
    import mistralrs

    options: Json = {
        "model": "default",
        "stream": True,
        "messages": request["messages"],
        "max_tokens": request["max_tokens"] or DEFAULT_MAX_TOKENS,
        "enable_thinking": request["thinking"],
        **sampling,
    }
    for name in ("temperature", "top_p"):
        if request[name] is not None:
            options[name] = request[name]
    if request["tools"]:
        options["tool_schemas"] = [json.dumps(tool) for tool in request["tools"]]
        options["tool_choice"] = mistralrs.ToolChoice.Auto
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


def _as_json(chunk: Any) -> Json:
    choice, usage = chunk.choices[0], chunk.usage
    calls = [
        {
            "id": call.id,
            "function": {"name": call.function.name, "arguments": call.function.arguments},
        }
        for call in choice.delta.tool_calls or ()
    ]
    delta = {"content": choice.delta.content, "reasoning": choice.delta.reasoning_content}
    return {
        "choices": [
            {"delta": delta | {"tool_calls": calls}, "finish_reason": choice.finish_reason}
        ],
        "usage": usage
        and {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens},
    }


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
