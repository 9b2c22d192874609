"""Speaks Claude Code's stream-json protocol. MCP and approvals travel on the same two pipes."""

import json
import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from workshop.providers.base import Action, ProviderError
from workshop.providers.coding_cli.adapter import CliAdapter, CliProcess, Parts
from workshop.providers.encoding import anthropic_block
from workshop.types.messages import Image, Json, Reply, Usage

_SERVER = "workshop"
_LUA_TOOL = f"mcp__{_SERVER}__"
# It gets only these tools, each with the permission that it needs.
_TOOLS = {
    "Bash": "bash",
    "Read": "read",
    "Write": "write",
    "Edit": "edit",
    "Glob": "find",
    "Grep": "grep",
    "WebFetch": "fetch",
    "WebSearch": "search",
}
_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_CLOUD_KEYS = ("AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_FOUNDRY_API_KEY")
_FOREVER = str(2**31 - 1)  # milliseconds: a Lua tool may wait for a person
_VARIABLES = {
    "MCP_TOOL_TIMEOUT": _FOREVER,
    "CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": _FOREVER,
    "CLAUDE_CODE_SDK_MCP_TOOL_IDLE_TIMEOUT": _FOREVER,
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # they would begin turns that no round asked for
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",
    "CLAUDE_ENV_FILE": str(Path(__file__).with_name("claude_code.sh")),
}
_FLAGS = [
    *("--print", "--verbose", "--include-partial-messages", "--no-session-persistence"),
    *("--input-format=stream-json", "--output-format=stream-json"),
    *("--setting-sources=", "--strict-mcp-config", "--disable-slash-commands"),
    *("--permission-prompt-tool=stdio", f"--tools={','.join(_TOOLS)}"),
    # Without a rule to ask, it would read files and run commands that it deems harmless.
    "--settings=" + json.dumps({"permissions": {"defaultMode": "default", "ask": list(_TOOLS)}}),
    "--mcp-config=" + json.dumps({"mcpServers": {_SERVER: {"type": "sdk", "name": _SERVER}}}),
]
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)


class ClaudeCodeProcess(CliProcess):
    name, login = "Claude Code", "claude auth login"
    models = ("default", "opus", "sonnet", "haiku")

    async def open(self) -> None:
        request, flags, variables = self.request, list(_FLAGS), dict(_VARIABLES)
        self._calls: dict[str, Json] = {}  # These are announced but not yet begun.
        self._diffs: dict[str, str] = {}
        self._streamed_id: str | None = None  # of the latest message that came as a stream
        self._counted_id: str | None = None
        self._is_cut_off = False  # The next message then continues in mid-word.
        if request.model.name != "default":
            flags.append(f"--model={request.model.name}")
        if effort := request.model.effort:
            flags.append(f"--effort={'low' if effort in ('none', 'minimal') else effort}")
        if request.thinking is False or effort == "none":
            variables["MAX_THINKING_TOKENS"] = "0"
        if request.max_tokens:
            variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(request.max_tokens)
        # It would bill a key in place of the login, so it gets one only for a named server.
        keys = _KEYS if os.environ.get("ANTHROPIC_BASE_URL") else ()
        await self.start(flags, (*keys, *_CLOUD_KEYS), **variables)
        greeting = {"subtype": "initialize", "appendSystemPrompt": request.system}
        self.send(type="control_request", request_id="initialize", request=greeting)

    def not_logged_in(self) -> ProviderError:
        advice = "or, to bill ANTHROPIC_API_KEY, set ANTHROPIC_BASE_URL=https://api.anthropic.com"
        return ProviderError(f"{super().not_logged_in()} {advice}")

    def begin_turn(self, parts: Parts) -> None:
        message = {"role": "user", "content": [anthropic_block(part) for part in parts if part]}
        # As composed text it is sent as it is: `@path` would otherwise read a file, unasked.
        self.send(type="user", message=message, client_composed=True)

    async def handle(self, message: Json) -> Reply | None:
        match message:
            case {"type": "stream_event", "event": event}:
                self._stream(event)
            case {"type": "control_request", "request": {"subtype": "mcp_message"} as request}:
                return self._serve(message["request_id"], request["message"])
            case {"type": "control_request", "request": {"subtype": "can_use_tool"} as request}:
                self._respond(message["request_id"], await self._decide(request))
            case {"type": "control_request", "request_id": request_id}:
                refusal = {"subtype": "error", "request_id": request_id, "error": "not supported"}
                self.send(type="control_response", response=refusal)
            case {"type": "assistant", "error": "authentication_failed"}:
                raise self.not_logged_in()
            case {"type": "assistant", "message": {"content": blocks} as said}:
                if said.get("id") != self._streamed_id and said.get("model") != "<synthetic>":
                    self._take_whole(said)
                self.keep_text()
                self._calls |= {
                    block["id"]: block for block in blocks if block.get("name") in _TOOLS
                }
            case {"type": "user", "message": {"content": list(blocks)}}:
                for block in blocks:
                    self._take_result(block)
            case {"type": "system", "subtype": "api_retry"}:
                why = f"{message.get('error_status') or 'no answer'} ({message.get('error')})"
                self.retrying(message["attempt"], round(message["retry_delay_ms"] / 1000, 1), why)
            case {"type": "result", "is_error": True}:
                raise ProviderError(message.get("result") or "; ".join(message.get("errors", ())))
            case {"type": "result"}:
                words = {"max_tokens": "length", "refusal": "refusal"}
                reply = self.reply(words.get(message.get("stop_reason", ""), "stop"))
                return reply if reply.text else replace(reply, text=message.get("result") or "")
        return None

    def _stream(self, event: Json) -> None:
        match event:
            case {"delta": {"type": "text_delta", "text": text}}:
                self.text(text)
            case {"delta": {"type": "thinking_delta", "thinking": text}}:
                self.thinking(text)
            case {"type": "message_start", "message": message}:
                self._streamed_id = message.get("id")
                self._begin_message(message)
            case {"type": "message_delta"}:
                self._end_message(event.get("delta", {}) | event)

    def _take_whole(self, message: Json) -> None:
        """Take a part of a message that it asked for without streaming, after a broken stream."""
        if message.get("id") != self._counted_id:
            self._counted_id = message.get("id")
            self._begin_message(message)
            self._end_message(message)
        for block in message["content"]:
            if block.get("type") == "text":
                self.text(block["text"])

    def _begin_message(self, message: Json) -> None:
        self.drop_unkept_text()
        if not self._is_cut_off:
            self.new_paragraph()
            self.keep_text()
        self._is_cut_off = True
        if usage := message.get("usage"):
            cached = usage.get("cache_read_input_tokens") or 0
            written = usage.get("cache_creation_input_tokens") or 0
            self.record_usage(Usage(usage.get("input_tokens", 0) + written + cached, 0, cached))

    def _end_message(self, ending: Json) -> None:
        self._is_cut_off = ending.get("stop_reason") == "max_tokens"
        if (count := ending.get("usage", {}).get("output_tokens")) is None:
            return
        if self.usage.prompt_tokens is None:
            # It asks to run a tool as soon as the call is whole, which may be before this.
            # The reply has then been given already, with only its input counted.
            self.context.spend(Usage(0, count))
        else:
            self.usage = replace(self.usage, completion_tokens=count)

    def _respond(self, request_id: str, response: Json) -> None:
        answer = {"subtype": "success", "request_id": request_id, "response": response}
        self.send(type="control_response", response=answer)

    def _serve(self, request_id: str, request: Json) -> Reply | None:
        def answer(**result: Any) -> None:
            response = {"jsonrpc": "2.0", "id": request.get("id"), "result": result}
            self._respond(request_id, {"mcp_response": response})

        match request:
            case {"method": "initialize", "params": {"protocolVersion": version}}:
                server = {"name": _SERVER, "version": "1"}
                answer(protocolVersion=version, capabilities={"tools": {}}, serverInfo=server)
            case {"method": "tools/list"}:
                answer(
                    tools=[self.encoder.tool(tool, "inputSchema") for tool in self.request.tools]
                )
            case {"method": "tools/call", "params": call}:
                return self.call_lua(
                    call["name"],
                    call.get("arguments"),
                    lambda parts: answer(content=[_mcp_block(part) for part in parts]),
                )
            case _:
                answer()
        return None

    async def _decide(self, request: Json) -> Json:
        name, arguments, call = request["tool_name"], request["input"], request["tool_use_id"]
        refusal = None if name.startswith(_LUA_TOOL) else f"Workshop does not offer {name}"
        if name in _TOOLS:
            self._calls.pop(call, None)
            self._begin(call, name, arguments)
            actions = self._actions(_TOOLS[name], arguments)
            if name in ("Write", "Edit"):
                self._diffs[call] = actions[0].preview
            refusal = await self.refusal(call, actions)
        if refusal:
            return {"behavior": "deny", "message": refusal}
        return {"behavior": "allow", "updatedInput": arguments}

    def _begin(self, call: str, name: str, arguments: Json) -> None:
        shown = dict(arguments)
        if isinstance(path := shown.pop("file_path", None), str):
            shown = {"path": self.short_path(path)} | shown
        self.start_tool(call, _TOOLS[name], shown)

    def _actions(self, tool: str, arguments: Json) -> list[Action]:
        for field in ("command", "url", "query"):
            if field in arguments and tool in ("bash", "fetch", "search"):
                return [Action(tool, arguments[field], arguments[field])]
        folder = self.context.folder
        given = arguments.get("path" if tool in ("find", "grep") else "file_path") or "."
        path = os.path.normpath(folder / os.path.expanduser(given.strip()))  # as the CLI reads it
        names, preview = [self.short_path(path)], ""
        if tool == "write":
            preview = self.context.diff(names[0], arguments["content"])
        elif tool == "edit":
            preview = self.context.diff(names[0], arguments["new_string"], arguments["old_string"])
            preview += "(at every place where it occurs)\n" if arguments.get("replace_all") else ""
        elif tool == "find":  # A pattern may lead out of the folder.
            pattern = os.path.expanduser(arguments["pattern"])
            names.append(self.short_path(os.path.join(path, pattern)))
        glob = arguments.get("glob") or ""
        return [Action(tool, name, preview, is_path=True, glob=glob) for name in names]

    def _take_result(self, block: Json) -> None:
        call, ok = block.get("tool_use_id", ""), not block.get("is_error")
        if unasked := self._calls.pop(call, None):
            self._begin(call, unasked["name"], unasked["input"])
        content = block.get("content") or ""
        if not isinstance(content, str):
            content = "\n".join(part.get("text", f"({part['type']})") for part in content)
        self.end_tool(call, content, ok, self._diffs.pop(call, ""))
        if unasked and ok:
            self.check_approved(call)


def _mcp_block(part: str | Image) -> Json:
    if isinstance(part, Image) and (found := _DATA_URL.fullmatch(part.url)):
        return {"type": "image", "mimeType": found[1], "data": found[2]}
    return {"type": "text", "text": part if isinstance(part, str) else part.url}


class Adapter(CliAdapter):
    process_type = ClaudeCodeProcess
