import pytest
from support.play import play
from support.terminal import CTRL_C, CTRL_D, CTRL_U, ESC, Terminal
from support.workshop import wait_for

pytestmark = pytest.mark.slow

PAINT = "local colour = ui.ask('Which colour?', {choices = {'red', 'green'}}) "
BOTH = PAINT + "return colour .. ' for ' .. ui.ask('For whom?')"
PICK = "Type a choice or its number."


def test_a_choice_by_number_and_then_free_text(workshop):
    workshop.agent(BOTH)
    with Terminal("run", "test") as terminal:
        terminal.expect("? Which colour?\n  1. red\n  2. green").expect(PICK).send("2")
        terminal.expect("  2. green\n  › green").expect("Type your answer.").send("Ann Lee")
        assert terminal.finish() == 0
        assert "green for Ann Lee" in terminal.text


def test_a_wrong_choice_is_handed_back_and_can_be_fixed(workshop):
    workshop.agent(PAINT + "return 'painted ' .. colour")
    with Terminal("run", "test") as terminal:
        terminal.expect(PICK).send("gree")
        terminal.expect("'gree' is not one of the choices: red, green").prompt("gree").send("n")
        terminal.expect("painted green")


def test_choices_that_are_numbers_mean_themselves(workshop):
    workshop.agent("return 'took ' .. ui.ask('How many?', {choices = {'2', '1'}})")
    with Terminal("run", "test") as terminal:
        terminal.expect("  - 2\n  - 1").expect("Type a choice.").send("1").expect("took 1")


def test_a_line_begun_before_the_question_is_a_message(workshop):
    workshop.agent("user_input() " + PAINT + "return colour .. ' then ' .. user_input()")
    with Terminal("run", "test") as terminal:
        terminal.prompt().type("go\rre").expect("first send or clear").send("d")
        terminal.expect("steering: red").expect(PICK).send("green").expect("green then red")


def test_a_hidden_conversation_shows_that_it_has_a_question(chat, workshop):
    workshop.agent(PAINT + "return 'painted ' .. colour")
    chat.send("/open test").expect(PICK).send("/switch 1")
    chat.expect("? test has a question · /switch 2").expect("2 test ?").send("/switch 2")
    chat.expect(PICK).send("1").expect("painted red")


def test_a_dumb_terminal_asks_again_after_a_wrong_choice(workshop):
    workshop.agent(BOTH)
    with Terminal("run", "test", env={"TERM": "dumb"}) as terminal:
        terminal.expect("  2. green").expect(PICK).send("3").expect("not one of the choices")
        terminal.until(lambda: terminal.text.count(PICK) == 2).send("1")
        terminal.expect("Type your answer.").send("Ann")
        assert terminal.finish() == 0
        assert "red for Ann" in terminal.text and "\x1b" not in terminal.raw


@pytest.mark.parametrize("leaving", ["/afk\r", CTRL_D])
def test_a_question_outlives_the_terminal_and_resume_asks_it(workshop, leaving):
    workshop.agent(BOTH)
    with Terminal("run", "test", "-n", "x") as terminal:
        terminal.expect(PICK).send("red").expect("Type your answer.").type(leaving)
        assert terminal.finish() == 3
        assert "waits for your answer" in terminal.text
        assert "workshop answer x TEXT" in terminal.text
    with Terminal() as chat:
        chat.prompt().send("/resume x").expect("? Which colour?\n  › red")
        chat.expect("Type your answer.").send("Ann").expect("red for Ann")


def test_an_unattended_run_shows_what_it_waits_for(workshop):
    workshop.agent(BOTH)
    with Terminal("run", "test", "red", "-n", "x") as terminal:
        assert terminal.finish() == 3
        assert "? Which colour?\n  Choices: red, green" in terminal.text
        assert "workshop answer x TEXT" in terminal.text


def test_an_attached_terminal_answers_a_question(workshop):
    workshop.agent(PAINT + "return 'painted ' .. colour")
    workshop("run", "test", "-i", "--detach", "-n", "x")
    try:
        with Terminal("attach", "x") as terminal:
            terminal.expect(PICK).send("blue").expect("not one of the choices").prompt("blue")
            terminal.send(f"{CTRL_U}2").expect("painted green")
    finally:
        workshop("cancel", "x")


def test_the_host_asks_about_a_command_of_unknown_outcome(workshop):
    command = "echo ran >> log; sleep 20"
    workshop.agent(f"return tools.call('bash', {{command = '{command}'}})")
    with Terminal("run", "test", "-n", "x", "--allow", "bash") as terminal:
        wait_for((workshop.project / "log").exists)
        terminal.process.terminate()
        terminal.finish()
    with Terminal("resume", "x", "--allow", "bash") as terminal:
        terminal.expect("redo").expect(PICK).send("skip").expect("  › skip")
        assert terminal.finish() == 0
    assert (workshop.project / "log").read_text() == "ran\n"


def test_a_stale_call_is_asked_about_with_what_each_choice_does(workshop):
    code = "for n = 1, 3 do tools.call('bash', {command = 'echo old' .. n .. ' >> log'}) end"
    workshop.agent(code)
    play("test", name="x", allow=("bash",))
    workshop.agent(code.replace("old", "new"))
    with Terminal("resume", "x", "--reload", "--allow", "bash", lines=60) as terminal:
        terminal.expect('now:      "echo new1').expect("1. redo: make the call now")
        terminal.expect(PICK).send("2").expect('now:      "echo new2').expect(PICK).type(CTRL_D)
        assert terminal.finish() == 3 and "workshop resume x --stale redo" in terminal.text
    with Terminal("resume", "x") as terminal:
        assert terminal.expect(PICK).send("redo all").finish() == 0
    assert (workshop.project / "log").read_text().split()[3:] == ["new2", "new3"]


def test_new_leaves_no_run_waiting_for_the_old_question(workshop):
    workshop.agent(BOTH)
    with Terminal("run", "test", "-n", "x") as terminal:
        terminal.expect(PICK).send("/new").expect("New conversation with test")
    assert workshop.journal().find("x").status == "cancelled"


@pytest.mark.parametrize("key", [ESC, CTRL_C])
def test_a_line_is_a_message_once_a_stop_has_withdrawn_its_question(workshop, key):
    workshop.agent("user_input() pcall(ui.ask, 'Why?') return 'got ' .. user_input()")
    with Terminal("run", "test") as terminal:
        terminal.prompt().send("go").expect("Type your answer.").type("never mind")
        terminal.expect("› never mind").type(key)
        terminal.until(lambda: "Type your answer." not in terminal.text)
        terminal.until(lambda: "To answer" not in terminal.text).send("").expect("got never mind")
