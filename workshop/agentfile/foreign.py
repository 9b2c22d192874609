"""Recognises files that were written for other assistants, and translates their tools' names."""

import re
from collections.abc import Collection, Iterator

RUNVIL = (
    "`runvil` marks another dialect, the successor of PromptForge's, which Workshop does not run; "
    "rewrite the file for `promptforge: 0` (see `workshop docs language`)"
)
NO_TOOLS = (
    "this agent has no tools, though the assistant that it was written for would give it all; "
    "add a line such as `tools: read, grep, find, edit, bash`, or `tools: []` for none"
)
LUA_IS_TEXT = (
    "`{key}` makes this file a chat, so its Lua is only text; to run it, remove that key and use "
    "tools.add or models.use; to quote it with no warning, fence it with four backticks"
)
# Only the agent and skill files of other assistants have these keys.
KEYS = (
    *("allowed-tools", "argument-hint", "color", "disallowedTools", "handoffs", "license"),
    *("mode", "permissionMode"),
)
MODELS = ("inherit", "sonnet", "opus", "haiku")

_CLAUDE_CODE = {"glob": "find", "multiedit": "edit", "webfetch": "fetch", "websearch": "search"}
_MCP_TOOL = re.compile(r"mcp__(.+?)(?:__(.+))?")
# Copilot names a set of tools, a tool, or both, as in edit/editFiles.
_COPILOT_SETS = {"search": "grep", "execute": "bash", "shell": "bash", "web": "fetch"}
_COPILOT_TOOLS = {
    **dict.fromkeys(("codebase", "textsearch", "usages"), "grep"),
    **dict.fromkeys(("filesearch", "listdirectory"), "find"),
    **dict.fromkeys(("runinterminal", "runcommands"), "bash"),
    "readfile": "read",
    "editfiles": "edit",
    "createfile": "write",
}
_ONLY_COPILOTS = re.compile(r"(search|edit|execute|read|vscode)/.+|editfiles|runcommands")


def our_tools(names: Collection[str], file: str) -> Iterator[str]:
    """Translate lower-case tool names. `search` means the web, unless the file is Copilot's."""
    is_copilots = file.lower().endswith((".agent.md", ".chatmode.md"))
    is_copilots |= any(map(_ONLY_COPILOTS.fullmatch, names))
    for name in names:
        if mcp := _MCP_TOOL.fullmatch(name):
            yield f"{mcp[1]}.{mcp[2] or '*'}"
        elif is_copilots:
            yield _COPILOT_SETS.get(name) or _COPILOT_TOOLS.get(name.rpartition("/")[2], name)
        else:
            yield _CLAUDE_CODE.get(name, name)
