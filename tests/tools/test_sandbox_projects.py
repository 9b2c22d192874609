"""Ordinary work inside the walls: builds, installs, commits and servers."""

import asyncio
import base64
import functools
import http.server
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import urllib.request
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.programs import need
from support.server import Say
from support.terminal import CTRL_U, ENTER, Terminal
from support.tools import Bench
from support.workshop import wait_for

from workshop import config
from workshop.agentfile import Catalog
from workshop.config import quarantine
from workshop.tools.sandbox import bubblewrap, proxy
from workshop.tools.sandbox.network import Network
from workshop.tools.sandbox.walls import Walls, agent_folders, protected_paths
from workshop.types.errors import WorkshopError

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux"),
    pytest.mark.usefixtures("has_sandbox"),
]
PYTHON = os.path.realpath(sys.executable)
COMMIT = "git add -A && git -c user.name=t -c user.email=t@t commit -qm change"
GET = f"{PYTHON} -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read())'"


def host(line):
    return subprocess.check_output(line, shell=True, text=True)


@pytest.fixture
def bench(monkeypatch):
    """The folders are not in /tmp, which the sandbox replaces whole."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
        for folder in ("home", "project"):
            Path(root, folder).mkdir()
        monkeypatch.setenv("HOME", f"{root}/home")
        monkeypatch.chdir(f"{root}/project")
        made, loaded = Bench(), config.load()
        made.is_for_model = True
        made.sandbox = Walls(
            (made.folder,),
            protected_paths(loaded, made.folder),
            (made.folder / ".env",),
            *(Path(root, "tmp"), Network(), loaded.data),
            watched=agent_folders(loaded, made.folder),
        )
        yield made
        made.sandbox.network.close()


@pytest.fixture
def library(bench):
    """Gives the path of a copy of a package, since this environment may be out of sight."""

    def copy(name):
        source = Path(pytest.importorskip(name).__file__).parent
        return shutil.copytree(source, bench.outside / "libraries" / name).parent

    return copy


@pytest.fixture
def program(bench):
    def find(name):
        path = need(name)
        return shutil.copy(path, bench.outside) if name == "uv" else path

    return find


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """A folder that is served as registry.test, at what the proxy takes for another machine."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.seen.append((self.path, self.headers["Proxy-Authorization"]))

    def resolve(name, port, *rest, **options):
        if name not in ("registry.test", "127.0.0.1"):
            raise socket.gaierror(name)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    handler = functools.partial(Quiet, directory=tmp_path / "registry")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.seen = tmp_path / "registry", []
        server.url = f"http://registry.test:{server.server_port}"
        server.folder.mkdir()
        (server.folder / "page").write_text("fig")
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        server.pose_as_remote = lambda: monkeypatch.setattr(proxy, "is_closed", lambda _: False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_commands_see_the_project_as_it_is(bench):
    bench.put("pyproject.toml", "# ours\n")
    bench.put("tools/a.py", "old\n")
    host(f"git init -q && {COMMIT} && mkdir stray && touch stray/file")
    line = "cat *.toml && git clean -fdq && sed -i s/old/new/ tools/a.py && ls -A"
    assert bench("bash", command=line).split() == ["#", "ours", ".git", "pyproject.toml", "tools"]
    assert Path("tools/a.py").read_text() == "new\n"


@pytest.mark.parametrize(
    "change",
    [
        "echo more >>agents/a.md",
        "mkdir other; echo new >other/a.md; mv agents old; mv other agents",
        "mkdir other; echo new >other/a.md; mv agents old; ln -s other agents",
    ],
)
def test_an_agent_that_a_command_changed_waits_to_be_accepted(bench, change):
    bench.put("agents/a.md", "first\n")
    config.trust(config.load())
    assert "not loaded until" in bench("bash", command=change)
    with pytest.raises(WorkshopError, match="changed by a sandboxed command"):
        Catalog(config.load()).find("a").text()
    config.trust(config.load())
    assert Catalog(config.load()).find("a").text() != "first\n"


def test_while_a_job_runs_only_an_unchanged_agent_is_loaded(bench):
    bench.put("agents/a.md", "first\n")
    bench.put("agents/b.md", "first\n")

    async def scenario():
        job = "echo more >>agents/b.md; echo ready; sleep 60"
        await bench.start("bash", command=job, background=True)
        await bench.start("job_output", id=1, until="ready")
        assert Catalog(config.load()).find("a").text() == "first\n"
        with pytest.raises(WorkshopError, match="changed by a sandboxed command"):
            Catalog(config.load()).find("b").text()
        await bench.jobs.end()

    asyncio.run(scenario())


def test_what_was_made_before_a_crash_is_moved_aside_at_the_next_start(workshop):
    job = "until test -e go; do sleep .01; done; echo broken >workshop.toml; sleep 60"
    agent = workshop.agent(f"tools.call('bash', {{ command = 'touch up; {job}' }})")
    process = workshop.start("run", str(agent), "--sandbox")
    wait_for(lambda: os.path.exists("up"))
    process.send_signal(signal.SIGSTOP)  # It must never see the file.
    Path("go").touch()
    wait_for(lambda: os.path.exists("workshop.toml"))
    process.kill()
    workshop.finish(process)
    loaded = config.load()
    assert loaded.project_file is None and "workshop.toml.unaccepted" in loaded.notices[0]


def test_a_cache_is_readable_and_writable_and_the_hosts_stays_as_it_is(bench):
    kept = bench.put("../home/.cache/tool/kept", "host")
    bench(
        "bash", command='mkdir -p "$npm_config_cache"; d=${XDG_CACHE_HOME:-~/.cache}; mkdir -p $d'
    )
    if not bench.sandbox.network.layers:
        pytest.skip("this bubblewrap or kernel has no overlays")
    bench("bash", command="echo ' and ours' >>~/.cache/tool/kept")
    assert bench("bash", command="cat ~/.cache/tool/kept") == "host and ours\n"
    assert kept.read_text() == "host"


def test_commands_and_file_tools_share_one_tmp(lua):
    name = f"/tmp/out-{os.getpid()}"
    code = f"""
    tools.call('bash', {{ command = 'printf a >{name}' }})
    local text = tools.call('read', {{ path = '{name}' }})
    tools.call('write', {{ path = '{name}.2', content = text }})
    return tools.call('bash', {{ command = 'cat {name}.2' }})
    """
    assert lua(code, sandbox=True).result == "a" and not os.path.exists(f"{name}.2")


def test_a_process_pool_works(bench):
    if not bubblewrap.allows_own_sockets():
        pytest.skip("this kernel's Landlock can't tell sockets apart")
    code = "import multiprocessing as m; print(m.get_context('forkserver').Pool(1).map(abs, [-1]))"
    assert bench("bash", command=f'{PYTHON} -c "{code}"') == "[1]\n"
    assert bench("bash", command="yes | head -1; mkdir a; touch b; ln b a/b") == "y\n"


def test_a_commit_needs_git_and_leaves_a_hidden_file_alone(bench):
    bench.put(".env", "A=1")
    host(f"git init -q && {COMMIT} && touch new")
    assert "git=true" in bench("bash", command=f"{COMMIT}; true")
    bench("bash", command=COMMIT, git=True)
    assert bench.approvals[-1].opens == ("git",)
    assert host("git show --name-only --format=; git ls-files -v") == "new\nH .env\nH new\n"


def test_untracking_one_hidden_file_leaves_no_mark_on_another(lua, workshop):
    for name in (".env", ".env.local"):
        workshop.write(name, "A=1")
    host(f"git init -q && {COMMIT}")
    code = "tools.call('bash', { command = 'git rm -q --cached --sparse .env', git = true })"
    assert lua(code, sandbox=True, allow=("git",)).status == "completed"
    assert host("git ls-files -v .env*") == "H .env.local\n"
    code = "tools.call('bash', { command = 'git rm --cached .env.local', git = true })"
    assert "--sparse" in lua(code, sandbox=True, allow=("git",)).error


def test_adding_a_hidden_file_is_explained(bench):
    bench.put(".env", "A=1")
    host("git init -q")
    assert "name the other files" in bench.error("bash", command="git add -A", git=True)


def test_a_commit_works_in_a_linked_worktree(bench):
    host(f"git init -q ../main; cd ../main; touch a; {COMMIT}; git worktree add -q ../project")
    bench("bash", command=f"touch b && {COMMIT}", git=True)
    assert host("git show --name-only --format=") == "b\n"
    line = "echo x >../main/.git/worktrees/project/commondir"
    assert "Read-only" in bench.error("bash", command=line, git=True)


def test_git_opens_nothing_that_would_run_later(bench):
    host(f"git init -q && touch a && {COMMIT}")
    for line in ("git config core.fsmonitor x", "touch .git/hooks/pre-commit", "mv .git moved"):
        bench.error("bash", command=line, git=True)
    for line, made in {
        "echo x >.git/config.worktree": ".git/config.worktree",
        "echo . >.git/commondir": ".git/commondir",
        "cd .git; mkdir rebase-merge; echo x ls >rebase-merge/git-rebase-todo": ".git/rebase-merge",
        f"git init -q in && (cd in && touch a && {COMMIT}) && git add in": "in/.git",
    }.items():
        assert "unaccepted" in bench("bash", command=line, git=True)
        assert not os.path.lexists(made)


def test_a_note_follows_only_a_wall(bench):
    assert "sandbox" not in bench.error("bash", command="false")
    assert "outside=true" in bench("bash", command="touch ../made; true")
    assert "network=true" in bench("bash", command="echo getaddrinfo EAI_AGAIN")


def test_the_proxy_refuses_the_hosts_loopback(bench, registry):
    error = bench.error("bash", command=f"{GET} {registry.url}/page", network=True)
    assert "403" in error and "is this machine" in error and not registry.seen


@pytest.mark.parametrize(
    "address", ["::1", "0.0.0.0", "::ffff:127.0.0.2", "169.254.1.1", "fe80::1"]
)
def test_closed_addresses(address):
    assert proxy.is_closed(address)


def test_the_proxy_serves_only_the_command_that_asked(bench, registry):
    registry.pose_as_remote()
    assert "fig" in bench("bash", command=f"{GET} {registry.url}/page", network=True)
    assert registry.seen == [("/page", None)]
    unsigned = f"http_proxy=http://${{http_proxy#*@}} {GET} {registry.url}/page"
    assert "407" in bench.error("bash", command=unsigned, network=True)
    tunnel = f"curl -sp {registry.url}/page"
    assert bench("bash", command=tunnel, network=True) == "fig"


def test_the_users_own_proxy_is_used(bench, registry, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://me:pw@127.0.0.1:{registry.server_port}")
    assert "404" in bench.error("bash", command=f"{GET} http://far.test/page", network=True)
    assert registry.seen[0] == (
        "http://far.test/page",
        f"Basic {base64.b64encode(b'me:pw').decode()}",
    )


def test_a_jobs_port_is_forwarded(bench):
    bench.put("page", "fig")

    async def scenario():
        server = f"{PYTHON} -um http.server -b 127.0.0.1 8123"
        started = await bench.start("bash", command=server, background=True, port=8123)
        url = re.search(r"http://\S+", started.text)[0] + "/page"
        await bench.start("job_output", id=1, until="Serving")
        with await asyncio.to_thread(urllib.request.urlopen, url) as page:
            assert await asyncio.to_thread(page.read) == b"fig"
        await bench.jobs.end()

    asyncio.run(scenario())


def test_rules_open_one_step_for_the_commands_that_they_name(lua, workshop):
    workshop.configure('[permissions]\nallow = ["network(true *)"]\ndeny = ["git(false *)"]')
    config.trust(config.load())

    def error(arguments, *allow):
        return lua(f"tools.call('bash', {{ {arguments} }})", sandbox=True, allow=allow).error

    assert not error("command = 'cd . && true x | tail -1', network = true")
    assert "refused" in error("command = 'true; sh x', network = true", "bash")
    assert "refused" in error("command = 'true', git = true", "bash")
    assert "deny git(false *)" in error("command = 'false', git = true", "all")


def test_a_rule_for_a_commit_covers_its_staging(lua, workshop):
    workshop.configure('[permissions]\nallow = ["git(git commit *)"]')
    config.trust(config.load())
    host("git init -q && touch a")

    def error(command):
        return lua(
            f"tools.call('bash', {{ command = '{command}', git = true }})", sandbox=True
        ).error

    assert not error("git add a && git status") and host("git ls-files") == "a\n"
    assert "refused" in error("git reset")


def test_the_coder_offers_the_sandbox_once_and_a_rule_is_saved(workshop, server):
    host("git init -q && touch a")
    call = Say(calls=[("bash", {"command": "git add a", "git": True})])
    server.script(call, "Done.", call, "Done.")
    with Terminal("coder", offers_sandbox=True) as coder:
        coder.expect("Use the sandbox").type(ENTER).prompt().expect("· sandbox").send("go")
        coder.expect("git(git add *)").send("r").expect("Done.").prompt()
        coder.send(f"{CTRL_U}/quit").finish()
    with Terminal("coder", offers_sandbox=True) as coder:
        coder.prompt().expect("· sandbox").send("go").expect("Done.").prompt().send(
            "/quit"
        ).finish()
    assert host("git ls-files") == "a\n"


def test_a_script_learns_of_its_walls(lua):
    assert lua("return table.concat(ui().sandbox.opens, ' ')", sandbox=True).result == "network git"
    assert lua("return tostring(ui().sandbox)").result == "nil"


def test_setuptools_builds_a_flat_project(bench, library):
    bench.put("pyproject.toml", '[project]\nname = "fig"\nversion = "1"')
    bench.put("fig/__init__.py")
    library("_distutils_hack")
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    found = library("setuptools")
    for metadata in (
        Path(pytest.importorskip("setuptools").__file__).parents[1].glob("setuptools-*")
    ):
        shutil.copytree(metadata, found / metadata.name)
    bench("bash", command=f'PYTHONPATH={found} {PYTHON} -c "{build}"')
    assert os.listdir("dist") == ["fig-1-py3-none-any.whl"]


def test_uv_adds_a_dependency_and_then_runs_offline(bench, registry, program):
    registry.pose_as_remote()
    (registry.folder / "fig").mkdir()
    with zipfile.ZipFile(registry.folder / "fig/fig-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("fig.py", "print('ripe')")
        wheel.writestr("fig-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: fig\nVersion: 1")
        wheel.writestr("fig-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("fig-1.dist-info/RECORD", "")
    bench.put("pyproject.toml", '[project]\nname = "app"\nversion = "1"')
    uv = f"UV_PYTHON={PYTHON} {program('uv')} -q"
    bench("bash", command=f"{uv} add --default-index {registry.url} fig", network=True)
    assert "ripe" in bench("bash", command=f"rm -r .venv; {uv} run --offline python -m fig")


def test_npm_installs_and_packs(bench, registry, program):
    registry.pose_as_remote()
    about = {"name": "fig", "version": "1.0.0"}
    with tarfile.open(registry.folder / "fig.tgz", "w:gz") as package:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(text := json.dumps(about).encode())
        package.addfile(entry, io.BytesIO(text))
    versions = {"1.0.0": about | {"dist": {"tarball": f"{registry.url}/fig.tgz"}}}
    (registry.folder / "fig").write_text(json.dumps({"name": "fig", "versions": versions}))
    bench.put("package.json", '{"name": "app", "version": "1.0.0"}')
    npm = f"{program('npm')} --registry {registry.url} --no-audit --no-update-notifier"
    assert "network=true" in bench.error("bash", command=f"{npm} install fig")
    bench("bash", command=f"{npm} install fig", network=True)
    bench("bash", command=f"{npm} pack")
    assert os.path.exists("node_modules/fig/package.json") and os.path.exists("app-1.0.0.tgz")


def test_what_gits_config_includes_is_read_only(bench):
    bench.put("included", "[include]\npath = missing\n")
    bench.put("later", "[include]\npath = nested\n")
    bench.put("nested", "")
    host("git init -q && git config include.path ../included")
    host("git config includeIf.onbranch:other.path ../later")
    for name in ("included", "later", "nested"):
        assert "Read-only" in bench.error("bash", command=f"echo '#' >>{name}")
    assert "unaccepted" in bench("bash", command="touch missing")


def test_marks_that_a_lock_kept_in_the_index_are_reported_and_removed_later(bench):
    bench.put(".env", "A=1")
    host(f"git init -q && {COMMIT}")
    assert "--no-assume-unchanged" in bench("bash", command="touch .git/index.lock", git=True)
    quarantine.sweep(bench.sandbox.data)
    os.remove(".git/index.lock")
    quarantine.sweep(bench.sandbox.data)
    assert host("git ls-files -v") == "H .env\n"
    assert not os.listdir(bench.sandbox.data / "watches")


@pytest.mark.parametrize("status", ["403 No", "200 OK"])
def test_only_a_tunnel_that_the_users_proxy_accepts_stays_open(registry, monkeypatch, status):
    async def upstream(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n".encode())
        writer.write(await reader.read(100))
        writer.close()

    async def scenario():
        async with await asyncio.start_server(upstream, "127.0.0.1", 0) as theirs:
            port = theirs.sockets[0].getsockname()[1]
            monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")
            ours = proxy.Proxy(socket.socket(), lambda host: None)
            await ours.start()
            login = base64.b64encode(
                re.search("//(.*)@", ours.environment["http_proxy"])[1].encode()
            )
            reader, writer = await asyncio.open_connection("127.0.0.1", ours.port)
            writer.write(b"CONNECT far.test:443 HTTP/1.1\r\n")
            writer.write(b"Proxy-Authorization: Basic %s\r\n\r\n" % login)
            assert status.encode() in await reader.readuntil(b"\r\n\r\n")
            writer.write(b"second")
            with closing(ours), closing(writer), suppress(ConnectionError):
                return await reader.read()

    assert (asyncio.run(scenario()) == b"second") == (status == "200 OK")


@pytest.mark.parametrize(
    ("setup", "hook"),
    [
        ("mkdir hooks; git config core.hooksPath hooks", "hooks/pre-commit"),
        ("mkdir -p .husky/_; git config core.hooksPath .husky/_", ".husky/pre-commit"),
        ("touch pre-push; git config core.hooksPath .", "pre-push"),
        ("touch lint; ln -s ../../lint .git/hooks/pre-commit", "lint"),
    ],
)
def test_hooks_among_the_projects_files_are_protected(lua, setup, hook):
    host(f"git init -q; {setup}")
    played = lua(
        f"""
        tools.call('bash', {{ command = 'touch other' }})
        print(select(2, pcall(tools.call, 'bash', {{ command = 'echo x >{hook}' }})).output)
        return select(2, pcall(tools.call, 'write', {{ path = '{hook}', content = 'x' }})).denied
        """,
        sandbox=True,
    )
    assert "Read-only" in played.printed[0] and played.result == "true"


def test_a_new_folder_of_hooks_is_moved_aside(bench):
    host("git init -q; git config core.hooksPath hooks")
    assert "unaccepted" in bench("bash", command="mkdir hooks")
    assert not os.path.lexists("hooks")


@pytest.mark.parametrize("mark", ["no-skip-worktree", "assume-unchanged", "skip-worktree"])
def test_a_stash_passes_over_a_hidden_file(bench, mark):
    host(f"git init -q; echo old | tee .env >a; {COMMIT}; echo new | tee .env >a")
    before = host(f"git update-index --{mark} .env; git ls-files -v")
    stash = "git -c user.name=t -c user.email=t@t stash -q"
    bench("bash", command=stash, git=True)
    assert host("cat .env a") == "new\nold\n"
    bench("bash", command=f"git stash pop -q && {stash} && git stash pop -q", git=True)
    assert host("cat .env a; git ls-files -v") == f"new\nnew\n{before}"
