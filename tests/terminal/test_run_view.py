import random
import re
import time

from rich.cells import cell_len

from workshop import events
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.run_view import RunView
from workshop.tools.files import diffs
from workshop.types.state import RunState
from workshop.util.text import printable

# Each test names only the fields that matter to it.
OTHER_FIELDS = {
    **dict.fromkeys(["run", "alias", "finish_reason", "origin", "language"], ""),
    **dict.fromkeys(["last_reply", "output", "error", "exit_code", "resume"]),
    "turn": 1,
    "shown": True,
    "tentative": False,
    "metrics": {},
    "trusted": True,
    "ok": True,
}


class View:
    def __init__(self, verbose=False):
        self.state = RunState()
        self.view = RunView(self.state, verbose=verbose, echo=True)
        self.rows = []

    def __call__(self, kind, **fields):
        event = events.from_json({**OTHER_FIELDS, "kind": kind, "time": time.time(), **fields})
        self.state.apply(event)
        self.view.draw(event)
        self.rows += [row for row, _ in self.view.scroll.take(60)]

    @property
    def text(self):
        return printable("\n".join(self.rows))

    @property
    def live(self):
        return printable("\n".join(self.view.live_rows(60)))


def test_concurrent_replies_never_mix():
    view = View()
    view("round_started", round=1, speaker="ann")
    view("round_started", round=2, speaker="bob")
    for number in "12":
        view("text_delta", round=1, text=f"a{number}\n\n")
        view("text_delta", round=2, text=f"b{number}\n\n")
    assert "ann, bob Thinking" in view.live
    view("assistant_reply", round=2, speaker="bob", text="b1\n\nb2")
    view("assistant_reply", round=1, speaker="ann", text="a1\n\na2")
    assert view.text == "ann\na1\n\na2\n\nbob\nb1\n\nb2"
    ann, bob = (row for row in view.rows if "ann" in row or "bob" in row)
    assert ann.replace("ann", "bob") != bob


def test_a_hidden_round_shows_only_a_spinner_and_its_failure():
    view = View()
    view("round_started", round=1, shown=False)
    view("text_delta", round=1, text="secret\n\n")
    assert "Thinking" in view.live
    view("thinking", round=1, shown=False, text="secret")
    view("round_failed", round=1, shown=False, message="no luck")
    assert view.text == "✗ no luck"


def test_reasoning_is_shown_once_and_a_reply_that_never_streamed_is_shown():
    view = View()
    view("round_started", round=1)
    view("thinking_delta", round=1, text="hmm")
    view("thinking", round=1, text="hmm")
    view("assistant_reply", round=1, text="yes")
    view("run_finished", status="completed", result="yes")
    assert view.text == "hmm\n\nyes"


def test_a_view_that_is_opened_during_a_reply_draws_all_of_it():
    view = View()
    view("round_started", round=1)
    view("text_delta", round=1, text="Hel")
    view.view = RunView(view.state, verbose=False, echo=True)
    view.view.draw_recap([], "run")
    view("text_delta", round=1, text="lo")
    view("assistant_reply", round=1, text="Hello")
    assert view.text == "Hello"


def test_a_retry_says_that_the_text_so_far_is_void():
    view = View()
    view("round_started", round=1)
    view("text_delta", round=1, text="Hal")
    view("round_retry", round=1, attempt=1, seconds=4, message="cut")
    assert "Trying again in 4s" in view.live
    view("text_delta", round=1, text="Whole")
    view("assistant_reply", round=1, text="Whole")
    assert view.text == "Hal\n\n! cut. Trying again in 4s. The reply will start over.\n\nWhole"


def test_a_tool_shows_its_output_live_and_its_result_in_brief():
    view = View()
    view("tool_call_started", tool_call_id="1", alias="bash", arguments={"command": "ls", "n": 2})
    view("tool_output", tool_call_id="1", text="a\nb\x1b[2J\n")
    assert "bash ls n=2\n  a\n  b\n" in view.live
    view("tool_result", tool_call_id="1", alias="bash", ok=True, content="\n".join("abcdefghij"))
    assert view.text == "\n  ".join(["● bash ls n=2", "… 2 earlier lines", *"cdefghij"])
    view("tool_result", tool_call_id="2", alias="look", ok=True, content="\n".join("abcdefghij"))
    assert view.text.endswith("● look\n  a\n  b\n  c\n  d\n  … 6 more lines")


def test_a_failed_command_shows_its_end_and_wide_characters_fit():
    view = View()
    view("tool_call_started", tool_call_id="1", alias="bash", arguments={"command": "語" * 80})
    view(
        "tool_result",
        tool_call_id="1",
        alias="bash",
        ok=False,
        content=f"{'語' * 80}\n" * 30 + "1 failed",
    )
    assert view.text.endswith("\n  1 failed")
    assert max(map(cell_len, view.text.split("\n"))) == 60


def test_a_command_keeps_its_lines_and_can_be_read_whole():
    view = View()
    command = "python - <<E\nif x:\n    y()\n" + "z = 1\n" * 5 + "E\nrm old"
    view("tool_call_started", tool_call_id="1", alias="bash", arguments={"command": command})
    view("tool_result", tool_call_id="1", alias="bash", content="ok")
    assert view.text == (
        "● bash python - <<E\n       if x:\n           y()\n  … 7 more lines of the command\n  ok"
    )
    view.view.expand(60)
    whole = [printable(row) for row, _ in view.view.scroll.take(60)]
    assert [row[7:] for row in whole[1:-1]] == command.split("\n")


def test_a_stopped_command_says_so_after_its_output():
    view = View()
    view("tool_call_started", tool_call_id="1", alias="bash", arguments={"command": "make"})
    content = "half\n\n[Stopped by the operator.]"
    view("tool_result", tool_call_id="1", alias="bash", ok=False, content=content)
    assert view.text == "✗ bash make\n  half\n  Stopped by the operator."


def test_a_diff_takes_the_place_of_a_result():
    view = View()
    view("tool_result", tool_call_id="1", alias="edit", content="ok", diff="--- a\n+++ a\n-x\n+y\n")
    assert view.text.split("\n")[1:] == ["  -x", "  +y"]


def test_an_approval_is_shown_whole_and_does_not_wait_for_a_reply():
    view = View()
    view("round_started", round=1)
    view("text_delta", round=1, text="still going")
    script = "\n".join(f"step {n}" for n in range(200))
    view("approval_requested", approval="1", tool="bash", summary="run it", preview=script)
    assert view.text == "? bash: run it\n  " + script.replace("\n", "\n  ")


def test_progress_lasts_until_it_is_done():
    view = View()
    view("round_started", round=1)
    view("progress", label="weights", done=2**20, total=2**22)
    assert "1 MiB of 4 MiB" in view.live
    view("progress", label="weights", done=2**22, total=2**22)
    assert "weights" not in view.live


def test_logs_are_for_verbose_runs_and_a_result_ends_the_run():
    for verbose in (False, True):
        view = View(verbose)
        view("lua", message="a log")
        view("print", text="**as is**")
        view("run_finished", status="completed", result='{"a": 1}')
        assert view.text == "a log\n" * verbose + '**as is**\n\n{\n  "a": 1\n}'


def test_the_numbers_of_a_diff_are_those_of_the_files():
    draw = random.Random(1)
    for size in (1, 5, 40, 300, 3000):
        old = [f"line {n}" for n in range(size)]
        new = [f"new {n}" if draw.random() < 0.1 else line for n, line in enumerate(old)]
        new = ["first", *(line for line in new if draw.random() < 0.95)]
        rows = cards.diff(diffs.unified("a", "\n".join(old), "\n".join(new)), 60)
        numbered = re.findall(r"(?m)^ *(\d+) ([-+ ])(.*)", printable("\n".join(rows)))
        assert len(numbered) > size // 10
        for number, sign, text in numbered:
            assert (old if sign == "-" else new)[int(number) - 1] == text


def test_a_long_line_of_a_diff_is_folded_behind_its_sign():
    rows = cards.diff("-old\n+" + "new-" * 5 + "\n ", 10)
    assert list(map(printable, rows)) == ["-old", "+new-new-n", "…ew-new-ne", "…w-", " "]
