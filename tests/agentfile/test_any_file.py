import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import to_builtins
from msgspec.structs import replace
from support.mutations import floor

from workshop.agentfile import AgentFileError, parse

CLEAN = """\
---
name: café
description: a: b
args:
  n: {type: integer, default: 2}
---
# Title
Say “hi”.
```lua
return 1
```
## List
- one
"""

PIECES = [
    *("---\n", "\n", "\n", " ", "  ", "\t", ": ", "- ", "> ", "# ", "## ", "### ", "===\n", "? "),
    *("```lua\n", "```lua shared\n", "```\n", "~~~", "<a>", "<!--", "[", "]", "{", "}", ", ", "'"),
    *("args: ", "models: ", "tools: ", "plugins: ", "input: ", "description: ", "promptforge: "),
    *("type: ", "default: ", "ref: ", "integer", "0", "1e999", "&a ", "*a", "<<: ", "!", "|", '"'),
    *("!!binary ", "%YAML", "...", "\\", '"\\ud800"', "\ud800", "\x85", "\u2028", "\ufeff", "é"),
]  # fmt: skip
soup = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


def check(data):
    try:
        agent = parse(data, "a.md")
    except AgentFileError as error:
        assert error.faults
        assert all(fault.line >= 1 and "\n" not in fault.message for fault in error.faults)
        return False
    assert json.dumps(to_builtins(agent), allow_nan=False, ensure_ascii=False).encode()
    assert replace(agent, warnings=()) == replace(parse(agent.source, "a.md"), warnings=())
    return True


@pytest.mark.slow
@given(st.binary() | st.text())
def test_anything_gives_an_agent_or_faults(data):
    check(data)


@floor(0.15)
@settings(max_examples=300)
@given(soup, soup)
def test_near_misses_give_an_agent_or_faults(header, body):
    return check(f"---\n{header}\n---\n{body}")


@floor(0.3)
@settings(max_examples=200)
@given(st.integers(0, len(CLEAN)), st.integers(0, 8), st.sampled_from(PIECES))
def test_a_slip_gives_an_agent_or_faults(at, cut, piece):
    return check(CLEAN[:at] + piece + CLEAN[at + cut :])


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["---", "--- \t", " ---"]),
    st.sampled_from(["", "\n", "\n\n \n"]),
)
def test_however_it_is_saved_it_is_the_same_agent(encoding, newline, delimiter, ending):
    text = (CLEAN.replace("---", delimiter).rstrip() + ending).replace("\n", newline)
    found = parse(text.encode(encoding), "a.md")
    assert replace(found, source=CLEAN, warnings=()) == parse(CLEAN, "a.md")
    assert bool(found.warnings) == (encoding == "cp1252")


@pytest.mark.parametrize("above", ["\n", " \n\t\n"])
def test_blank_lines_above_shift_the_lines(above):
    found = parse(above + CLEAN, "a.md")
    assert (found.name, found.root.blocks[0].line) == ("café", 10 + above.count("\n"))
