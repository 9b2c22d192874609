"""A chat wraps its loop in pcall, which must not hide the author's slips."""

import pytest
from support.server import Fail

HI = "messages.new():user('hi')"


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (f"{HI}, {{ max_token = 5 }}", "has no option 'max_token'"),
        (f"{HI}, {{ before_round = function(_, size) return size.token > 1 end }}", "compare"),
        (f"{HI}, {{ before_round = function() store.read('none') end }}", "none"),
        ("messages.new():user(print)", "messages[1]"),
    ],
)
def test_what_ends_a_caught_loop_is_shown_with_its_line(lua, arguments, told):
    played = lua(f"pcall(models.loop, {arguments})")
    [failure] = played.of_kind("round_failed")
    assert told in failure["message"] and "agents/test.md:7:" in failure["message"]
    assert played.exit_code == 1


def test_a_fault_that_passes_through_two_loops_is_shown_once(lua):
    inner = f"function() models.loop({HI}, {{ max_token = 5 }}) end"
    played = lua(f"pcall(models.loop, {HI}, {{ before_round = {inner} }})")
    assert len(played.of_kind("round_failed")) == 1


def test_a_failure_that_nothing_waited_for_is_told(lua):
    played = lua("""
        local function fail(why) error(why) end
        local lost, taken = tasks.spawn(fail, 'lost'), tasks.spawn(fail, 'taken')
        local waved_away = tasks.spawn(fail, 'waved away')
        tasks.when_all{ taken }
        tasks.cancel(waved_away)
    """)
    assert played.status == "completed"
    assert played.of_kind("task_failed")[0]["error"] == "agents/test.md:7: lost"
    assert [event["message"] for event in played.of_kind("warning")] == [
        "task 0.0 failed, and nothing waited for it: agents/test.md:7: lost"
    ]


def test_a_stop_that_leads_to_a_deadlock_cancels_and_says_both(lua, server):
    played = lua(
        "tasks.spawn(function() print('asleep') time.sleep(100) end) tasks.channel():receive()",
        on_event=lambda event, post: event["kind"] == "print" and post("stop"),
    )
    assert played.status == "cancelled" and played.of_kind("warning") == []
    assert "deadlock" in played.error and "Stopped by the operator" in played.error


def test_a_quiet_fallback_makes_up_for_a_failed_reply(lua, server):
    server.script(Fail(400, "not now"))
    played = lua("pcall(models.loop, messages.new():user('a')) store.write('o', models.infer('b'))")
    assert played.status == "completed"
