"""Each change to a store lands once, wherever its process dies and whatever others do next."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

from workshop.runtime.folder_store import FolderStore as Store
from workshop.runtime.folder_store import __file__
from workshop.types.errors import Failure
from workshop.util.files import sha256 as digest


def ask(action, **args):
    return {"action": action, "path": "d/f", **args}


def perform(store, request, intent, intents=None):
    """Go on from `intent`, and note the new ones."""
    intents = [] if intents is None else intents
    return store.recording(lambda new, change: intents.append(new), intent).perform(request)


def store_with(text, folder):
    store = Store(folder, 1000)
    store.perform(ask("write", text=text))
    return store


def crashes(folder, request, intent=None):
    """The store and the last intent as a kill would leave them, at each line of the change."""
    intents, left = [intent], []

    def trace(frame, event, _):
        if frame.f_code.co_filename != __file__:
            return None
        copy = shutil.copytree(folder, f"{folder}-{len(left)}")
        left.append((folder.with_name(copy.rpartition("/")[2]), intents[-1]))
        return trace

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        perform(Store(folder, 1000), request, intent, intents)
    finally:
        sys.settrace(usual)
    return left


def text_in(folder):
    return path.read_text() if (path := folder / "d/f").exists() else None


# Another run appends "x" between the kill and the resume. Ours comes wholly before it or after it.
@pytest.mark.parametrize(
    ("request_", "ours_first", "theirs_first"),
    [
        (ask("str_replace", old="a", new="ab"), "ab-x", "ab-x"),
        (ask("append", text="x"), "a-xx", "a-xx"),
        (ask("append", text="new"), "a-newx", "a-xnew"),
        (ask("write", text="new"), "newx", "new"),
        (ask("delete"), "x", None),
        (ask("update", version=digest("a-"), text="new"), "newx", "a-x"),
    ],
    ids=["str_replace", "same append", "append", "write", "delete", "update"],
)
def test_a_change_lands_once_beside_another_run(tmp_path, request_, ours_first, theirs_first):
    store_with("a-", tmp_path / "store")
    outcomes = set()
    for folder, intent in crashes(tmp_path / "store", request_):
        store = Store(folder, 1000)
        store.perform(ask("append", text="x"))
        had_landed = text_in(folder) != "a-x"
        answer = perform(store, request_, intent)
        assert text_in(folder) == (ours_first if had_landed else theirs_first)
        assert answer == (had_landed if request_["action"] == "update" else None)
        assert not (intent and list(folder.rglob(".workshop-*")))
        outcomes.add(had_landed)
    assert outcomes == {True, False}


def test_a_kill_during_the_resume_does_not_pass_a_refused_update_for_a_made_one(tmp_path):
    store_with("a-", tmp_path / "store")
    request = ask("update", version=digest("a-"), text="new")
    folder, intent = next(it for it in crashes(tmp_path / "store", request) if it[1])
    Store(folder, 1000).perform(ask("write", text="theirs"))
    for again, last_intent in crashes(folder, request, intent):
        assert perform(Store(again, 1000), request, last_intent) is False
        assert text_in(again) == "theirs"


def test_half_an_append_is_finished_before_the_next_change(tmp_path):
    store_with("a-", tmp_path / "store")
    request = ask("append", text="whole")
    left = crashes(tmp_path / "store", request)
    folder, intent = next(it for it in left if (it[0] / ".workshop-0.tmp").exists())
    (folder / "d/f").write_text("a-wh")
    Store(folder, 1000).perform(ask("append", text="x"))
    perform(Store(folder, 1000), request, intent)
    assert text_in(folder) == "a-wholex"


@pytest.mark.parametrize(
    ("request_", "intent", "found"),
    [
        *itertools.product([ask("append", text="bc")], [{"size": 1}], ["a", "ab", "abc"]),
        *itertools.product(
            [ask("str_replace", old="a", new="abc")], [{"after": digest("abc")}], ["a", "abc"]
        ),
    ],
)
def test_the_intents_of_older_runs_are_honoured(tmp_path, request_, intent, found):
    perform(store_with(found, tmp_path / "store"), request_, intent)
    assert text_in(tmp_path / "store") == "abc"


def test_a_change_that_fails_leaves_no_draft(tmp_path):
    store = store_with("a", tmp_path / "store")
    (tmp_path / "store/link").symlink_to("absent/file")
    intents = []
    with pytest.raises(Failure):
        perform(store, {"action": "append", "path": "link", "text": "x"}, None, intents)
    assert intents[-1] == {"draft": None} and not list(tmp_path.rglob(".workshop-*"))


@pytest.mark.slow
def test_two_runs_count_together(workshop):
    workshop.agent("for _ = 1, 300 do store.update('n', function(n) return (n or 0) + 1 end) end")
    runs = [workshop.start("run", "test", "--store", "shared") for _ in range(2)]
    assert [workshop.finish(run).code for run in runs] == [0, 0]
    assert (workshop.project / "shared/n").read_text() == "600"


def test_a_fork_rebuilds_what_was_updated(workshop):
    script = """
    while select(2, user_input()) do
      print(store.update('n', function(n) return (n or 0) + 1 end))
    end
    """
    workshop.agent(script, front="store: run")
    workshop("run", "test", "-n", "x", "--each-line", stdin="a\nb\nc\n")
    assert workshop("fork", "x", "--at", "3", "again").out.split()[-1] == "3"


@pytest.mark.parametrize(("encoding", "text"), [("utf-16", "more"), ("cp1252", "né")])
def test_an_append_never_garbles_a_file_in_another_encoding(tmp_path, encoding, text):
    store = store_with("", tmp_path / "store")
    (path := tmp_path / "store/d/f").write_bytes(data := "un café\n".encode(encoding))
    with pytest.raises(Failure, match="adding UTF-8 would garble it"):
        store.perform(ask("append", text=text))
    assert path.read_bytes() == data and store.perform(ask("read")) == "un café\n"


@pytest.mark.parametrize(
    "code",
    [
        "store.write('a/b', 'one') store.write('a/b', 'two')",
        "store.append('a/b', 'one') store.append('a/b', 'two')",
        "store.write('a', 'one') store.write('b', 'two') store.delete('a')",
        "tools.call('write', { path = 'kept/a/b', content = 'one' })",
    ],
)
def test_a_change_outlasts_a_power_cut(lua, workshop, monkeypatch, code):
    """The disk has only what was synced: the bytes of each file, and the names in each folder."""
    disk, folder = {}, workshop.project / "kept"

    def sync(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}")
        held = {one.name: one.inode() for one in os.scandir(path)} if path.is_dir() else None
        disk[path.stat().st_ino] = path.read_bytes() if held is None else held

    def after_the_cut(inode):
        held = disk.get(inode)
        return {name: after_the_cut(held[name]) for name in held} if type(held) is dict else held

    def now(path):
        is_file = path.is_file()
        return path.read_bytes() if is_file else {one.name: now(one) for one in path.iterdir()}

    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("it reads descriptors through /proc")
    monkeypatch.setattr(os, "fsync", sync)
    assert lua(code, store=folder, allow=("write",)).status == "completed"
    left = after_the_cut(disk[workshop.project.stat().st_ino]["kept"])
    assert {name: held for name, held in left.items() if held is not None} == now(folder) != {}
