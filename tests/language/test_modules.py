"""Lua modules: how they are found, loaded and pinned."""

import pytest
from support.play import play

import workshop as api


def module(workshop, name, code, folder="agents"):
    return workshop.write(f"{folder}/lib/{name}.lua", code)


def test_a_module_is_loaded_once_with_globals_of_its_own(workshop, lua):
    module(workshop, "shop/count", "n = 0 return function() n = n + 1 return n end")
    code = "require('shop.count')() return require('shop.count')() .. tostring(n)"
    assert lua(code).result == "2nil"


def test_each_sub_agent_has_its_own_copy(workshop, lua):
    module(workshop, "count", "local n = 0 return function() n = n + 1 return n end")
    workshop.agent("return require('count')()", "helper")
    assert lua("require('count')() return agents.run('helper')").result == "1"


def test_the_projects_module_hides_the_users(workshop, lua):
    module(workshop, "word", "return 'mine'", folder=workshop.home / "agents")
    assert lua("return require 'word'").result == "mine"
    module(workshop, "word", "\ufeffreturn 'ours'\r\n")
    assert lua("return require 'word'").result == "ours"


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("\n\nreturn nothing.here", "agents/lib/bad.lua:2: attempt to index"),
        ("--\nreturn (", "agents/lib/bad.lua:3"),
        ("return require 'other'", "require each other: bad, other, bad"),
        ("time.sleep(1)", "can't run while a module loads"),
        ("require 'othr'", "did you mean 'other'?"),
        ("require 'absent'", "write agents/lib/absent.lua"),
        ("require '../secret'", "words joined by dots"),
    ],
)
def test_a_fault_names_its_place(workshop, lua, code, complaint):
    module(workshop, "bad", code.replace("\n\n", "--\n"))
    module(workshop, "other", "return require 'bad'")
    error = lua("require 'bad'").error
    assert complaint in error and "agents/test.md:7" in error


def test_a_run_keeps_its_modules_until_it_is_reloaded(workshop):
    module(workshop, "talk", "return function() return select(2, user_input()) and 'old' end")
    workshop.agent(
        "for word in require 'talk' do if not word then break end last = word end return last"
    )
    run = api.run("test", "one").id
    module(workshop, "talk", "return function() return select(2, user_input()) and 'new' end")
    assert api.resume(run, "two").text == "old"
    assert workshop("replay", run).code == 0
    assert workshop("replay", run, "--agent", "test").code == 1
    assert api.resume(run, "three", reload=True).text == "new"


def test_a_strangers_module_costs_the_run_its_standing_permissions(workshop):
    workshop.configure('[permissions]\nallow = ["bash"]')
    code = "require 'word' return (pcall(tools.call, 'bash', { command = ':' }))"
    module(workshop, "word", "return 1", folder=workshop.home / "agents")
    workshop.agent(code).rename(workshop.home / "agents/test.md")
    assert play().result == "true"
    module(workshop, "word", "return 1")
    assert play().result == "false"


def test_a_recording_replays_with_no_files(workshop, lua):
    path = module(workshop, "word", "return require('csv').encode{ { 'a', 1 } }")
    run = lua("return require 'word'").run
    recording = workshop.write("x.jsonl", workshop("export", run, "--format", "jsonl").out)
    path.unlink()
    (workshop.project / "agents/test.md").unlink()
    module(workshop, "csv", "error('this is not the recorded one')")
    assert workshop("replay", recording).out.startswith("Same as recorded")
