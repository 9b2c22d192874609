"""What one caller says, and what an agent keeps of it, never reaches another."""

import openai
import pytest

NOTES = """
while true do
  local text, available = user_input()
  if not available then return end
  store.append('notes', text .. ';')
  print(store.read('notes'))
end
"""


def test_each_user_has_a_store_of_their_own_in_forks_too(served):
    served.workshop.agent(NOTES, "notes")
    assert served.chat("notes").say("shared") == "shared;"
    names = ["ann", "Ann", "../notes", "a/\x00'é", "x" * 5000]
    for number, name in enumerate(names):
        chat = served.chat("notes", user=name)
        assert chat.say(str(number)) == f"{number};"
        assert chat.say("more") == f"{number};more;"
    assert chat.before(2).say("edited") == "4;more;edited;"
    assert served.chat("notes", safety_identifier="ann").say("again") == "0;more;again;"
    assert served.chat("notes").say("still") == "shared;still;"


def test_sub_agents_keep_users_apart_unless_they_say_store_agent(served):
    keep = "store.append('seen', sys.user or 'nobody') return store.read('seen')"
    served.workshop.agent(keep, "private")
    served.workshop.agent(keep, "common", "store: agent")
    code = "return agents.run('private', 'Go') .. ' ' .. agents.run('common', 'Go')"
    served.workshop.agent(code, "front")
    replies = [served.chat("front", user=name).say("Go") for name in ("a", "b", "a", None)]
    assert replies == ["a a", "b ab", "aa aba", "nobody abanobody"]


@pytest.mark.slow
def test_continue_opens_ones_own_latest_run_and_no_callers(served, model):
    assert served.workshop("run", "counter", "Mine").out.endswith("turn 1\n")
    served.chat("counter").say("A stranger's")
    served.workshop("-c", "Mine again")
    assert model.requests[-1].messages[0]["content"] == "Mine"


def test_nameless_callers_who_say_the_same_get_nothing_of_each_other(served):
    code = "local ticket = sys.execution user_input() print('Hello') user_input() print(ticket)"
    served.workshop.agent(code, "ticket")
    ann, bob = served.chat("ticket"), served.chat("ticket")
    tickets = {(chat.say("hi"), chat.run)[1] for chat in (ann, bob)}
    assert not tickets & {chat.say("Which ticket?") for chat in (ann, bob)}


def test_an_answer_that_fits_several_runs_reaches_none(served):
    served.workshop.agent("return args .. ': ' .. ui.ask('Sure?')", "sure")
    for _ in range(2):  # A finished conversation of the same user is not in the way.
        daily = served.chat("sure", user="daily")
        assert [daily.say(text) for text in ("Pay", "yes")] == ["Sure?", "Pay: yes"]
    twins = [served.chat("sure") for _ in range(2)]
    assert [chat.say("Pay") for chat in twins] == ["Sure?"] * 2
    with pytest.raises(openai.BadRequestError, match="several runs"):
        twins[0].say("yes")


@pytest.mark.parametrize(
    "trim",
    [
        lambda said: said,
        lambda said: said[-2:],
        lambda said: said[-1:],
        lambda said: said[:2] + said[2:][-2:],
        lambda said: said[-4:] if len(said) % 4 else said[-1:],
    ],
)
def test_a_users_run_continues_through_trimming_and_a_changing_system_message(served, model, trim):
    chat, said, runs = served.chat("counter", user=str(id(trim))), [], set()
    model.respond = lambda request: "Noted."
    for turn in range(1, 6):
        system = {"role": "system", "content": f"It is {turn // 2} o'clock."}
        chat.messages = [system, *trim(said)]
        assert chat.say(f"Message {turn}") == f"Noted.\n\nturn {turn}"
        assert (system["content"] in model.requests[-1].last) == (turn in (1, 2, 4))
        said += chat.messages[-2:]
        runs.add(chat.run)
    assert len(runs) == 1


def test_a_trimmed_history_is_told_from_the_users_other_conversations(served, model):
    model.respond = lambda request: "Noted."
    tea, jam = (served.chat("counter", user="shopper") for _ in range(2))
    for chat, text in ((tea, "Tea"), (jam, "Jam")):
        for said in (text, f"More {text}", "Thanks"):
            chat.say(said)
    runs = [tea.run, jam.run]
    unclear = served.chat("counter", *tea.messages[-2:], user="shopper")
    assert unclear.say("And?").endswith("turn 1")
    for chat, run in zip((tea, jam), runs, strict=True):
        chat.messages = chat.messages[-4:]
        assert chat.say("Bye").endswith("turn 4") and chat.run == run
