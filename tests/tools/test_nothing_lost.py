"""A tool neither guesses at a file's bytes nor gives away a key."""

import asyncio
import os
import re

import pytest
from support.play import drive, play
from support.server import Say
from support.tools import Bench

from workshop.tools.base import Result
from workshop.tools.cutting import MAX_BYTES, for_model
from workshop.tools.shell.capture import Capture
from workshop.types.options import Fork, Opening, Options, Resume

KEY = "sk-abcdef123456"
READ = Say(calls=[("read", {"path": "a"})])
WRITE = Say(calls=[("write", {"path": "a", "content": "the model's\n"})])


@pytest.fixture
def bench():
    bench = Bench()
    bench.is_for_model = True
    bench.secrets.add(KEY)
    return bench


def go_on(launch, **options):
    options = Options(allow=("write",), **options)
    return drive(lambda engine: engine.open(launch, options, Opening("Go on")))


@pytest.mark.parametrize("way", ["resume", "reload", "fork"])
def test_a_model_may_not_write_over_what_it_has_not_seen(workshop, server, way):
    path = workshop.write("a", "one\n")
    server.script(READ, "Read.", *([READ, "Read again."] if way == "fork" else ["Nothing."]))
    run = play("coder", "Read it").run
    path.write_text("one\nthe user's\n")
    go_on(Resume(run))  # The fork leaves out this turn, and so knows nothing of its read.
    server.script(WRITE, READ, WRITE, WRITE, "Done.")
    go_on(Fork(run, 2) if way == "fork" else Resume(run), reload=way == "reload")
    refused, read, *written = (request.last for request in server.requests[-4:])
    assert "changed since you last saw it" in refused and "the user's" in read
    assert all(result.startswith("Replaced a") for result in written)


@pytest.mark.parametrize(("tools", "result"), [("'read', 'write'", "changed"), ("'write'", "Rep")])
def test_its_own_write_counts_as_seen_and_a_script_is_never_bound(lua, server, tools, result):
    server.script(WRITE, "Done.", WRITE, "Done.")
    code = f"""
        tools.add{{ {tools} }}
        models.loop(messages.new():user('go'))
        tools.call('bash', {{ command = 'echo more >> a' }})
        tools.call('write', {{ path = 'a', content = 'the script' }})
        models.loop(messages.new():user('go'))
    """
    assert lua(code, allow=("all",)).status == "completed"
    assert result in server.requests[-1].last


def test_an_edit_keeps_a_view_fresh_but_does_not_make_it_so(bench):
    path = bench.put("a", "one\n")
    bench("read", path="a")
    bench("edit", path="a", old_text="one", new_text="two")
    bench("write", path="a", content="three\n")
    path.write_text("three\ntheirs\n")
    bench("edit", path="a", old_text="three", new_text="four")
    assert "read it again" in bench.error("write", path="a", content="five\n")
    assert path.read_text() == "four\ntheirs\n"


def test_a_file_that_is_not_utf8_takes_only_what_it_can_hold(bench):
    # Python would spell the last character with other bytes than Windows does.
    path = bench.put("a", data := "配送が遅かったです\nend\n".encode("cp932") + b"\xfb\xfc\n")
    shown = bench("read", path="a")
    assert (
        re.sub(r"(?m)^\d\t", "", shown).startswith("配送が遅かったです\nend\n髙")
        and "cp932 was guessed" in shown
    )
    cause = "cp932, which can't hold '😀'"
    assert cause in bench.error("edit", path="a", old_text="end", new_text="😀")
    assert cause in bench.error("write", path="a", content="😀")
    bench("edit", path="a", old_text="end", new_text="追加")
    assert path.read_bytes() == data.replace(b"end", "追加".encode("cp932"))


@pytest.mark.parametrize("is_for_model", [False, True])
def test_a_guessed_encoding_is_told_to_the_model_or_else_the_operator(bench, is_for_model):
    bench.put("a", "配送が遅かったです\n".encode("cp932"))
    bench.put("b", "配送が遅かったです\n")
    bench.is_for_model = is_for_model
    assert "guessed" not in bench("read", path="b")
    assert ("cp932 was guessed" in bench("read", path="a", raw=True)) is is_for_model
    warning = "a is not UTF-8, so cp932 was guessed; if that is wrong, save it as UTF-8"
    assert bench.shown == ([] if is_for_model else [warning])


def test_text_that_looks_alike_is_shown(bench):
    bench.put("a", "first\nsay “it’s”\n")
    error = bench.error("edit", path="a", old_text='say "it\'s"', new_text="x")
    assert "at line 2" in error and "U+201C LEFT DOUBLE" in error and error.endswith("say “it’s”")


def test_the_one_name_that_looks_alike_is_found(bench):
    bench.put("cafe\u0301/9.41\u202fAM.txt", "tea")
    typed = "café/9.41 AM.txt"
    assert bench("read", path=typed) == "1\ttea"
    assert "9.41\\u202fAM" in bench.error("write", path=typed, content="x")
    bench.put("cafe\u0301/9.41\u00a0AM.txt")
    assert "does not exist" in bench.error("read", path=typed)


def test_a_new_file_makes_no_twin_of_its_folder(bench):
    bench.put("Ann’s/old.txt")
    assert "Ann\\u2019s/new/a.txt" in bench.error("write", path="Ann's/new/a.txt", content="x")
    assert not os.path.exists("Ann's")
    assert "Created" in bench("write", path="Ann’s/new/a.txt", content="x")


def test_a_look_alike_that_leads_outside_is_asked_about(bench):
    os.symlink(bench.put("../secret", "x"), "a\u202fb")
    bench.refuses = True
    assert "outside the workspace" in bench.error("read", path="a b")


def test_parting_hard_links_is_said(bench):
    os.link(bench.put("a", "one"), "b")
    assert "stays under 1 other name" in bench("edit", path="a", old_text="one", new_text="two")
    assert bench("edit", path="a", old_text="two", new_text="three") == "Edited a at line 1."


def test_a_guess_at_a_key_is_not_confirmed(bench):
    path = bench.put("conf", f"KEY={KEY}\nDEBUG=0\n")
    assert bench("grep", pattern="KEY=sk-a") == "(no matches)"
    assert bench("grep", pattern="KEY") == "conf:1:KEY=[key]"
    guesses = ("KEY=sk-a", "KEY=sk-z", "KEY = sk-a")
    assert len({bench.error("edit", path="conf", old_text=it, new_text="") for it in guesses}) == 1
    bench("edit", path="conf", old_text="DEBUG=0", new_text="DEBUG=1")
    assert path.read_text() == f"KEY={KEY}\nDEBUG=1\n"


def test_no_cut_leaves_half_a_key_and_no_saved_output_a_whole_one(bench):
    bench.put("a", long := "x" * (MAX_BYTES - 8) + KEY + "y" * 100)
    assert "sk-" not in bench("read", path="a") + for_model(Result(long), bench)
    assert "Output is cut" in bench("bash", command="cat a; seq 3000")
    saved = [path.read_text() for path in bench.scratch.iterdir()]
    assert len(saved) == 2 and all("x[key]y" in text for text in saved)


def test_a_key_that_comes_in_pieces_is_hidden(bench):
    async def captured():
        capture = Capture(bench, bench.output)
        for byte in f"a {KEY} sk-a".encode():
            capture.add(bytes([byte]))
        return capture.finish(100).whole

    assert asyncio.run(captured()) == "".join(bench.shown) == "a [key] sk-a"
