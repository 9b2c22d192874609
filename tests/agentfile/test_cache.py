import subprocess
import sys

import pytest

from workshop.agentfile import AgentFileError, parse
from workshop.agentfile.catalog import BUILTIN
from workshop.agentfile.parser import parse_once

KEY_BYTES = 32


@pytest.mark.parametrize("path", sorted(BUILTIN.glob("*.md")), ids=lambda path: path.stem)
def test_a_kept_agent_is_the_parsed_one(path, tmp_path):
    data = path.read_bytes()
    for _ in range(2):
        assert parse_once(data, path.name, tmp_path) == parse(data, path.name)


def test_another_text_or_place_is_parsed_anew(tmp_path):
    assert parse_once(b"One.", "a.md", tmp_path).system == "One."
    assert parse_once(b"Two.", "a.md", tmp_path).system == "Two."
    assert parse_once(b"Two.", "other/a.md", tmp_path).file == "other/a.md"
    with pytest.raises(AgentFileError):
        parse_once(b"\0", "a.md", tmp_path)


@pytest.mark.parametrize("body", [b"", b"junk", b"[]", b'{"stem": "a"}', b'{"stem": "\xff"}'])
def test_a_damaged_cache_is_passed_over(tmp_path, body):
    parse_once(b"One.", "a.md", tmp_path)
    slot = tmp_path / "parsed/a"
    slot.write_bytes(slot.read_bytes()[:KEY_BYTES] + body)
    assert parse_once(b"One.", "a.md", tmp_path).system == "One."


@pytest.mark.slow
def test_a_known_agent_starts_without_the_parsers(workshop):
    def imports():
        command = [sys.executable, "-X", "importtime", "-m", "workshop", "run", "chat", "hi"]
        done = subprocess.run(command, capture_output=True, text=True, input="", check=True)
        return {line.split()[-1] for line in done.stderr.splitlines()} & {"yaml", "markdown_it"}

    assert imports() == {"yaml", "markdown_it"}
    imports()
    assert imports() == set()
