"""Checks the two promises: python tests/benchmarks/promises.py PYTHON CHECKOUT [PART...]

PYTHON is the interpreter of a release, and CHECKOUT is its source. Most parts do the same things
under the release and under today's code, from the same files. Today's code may then say more than
the release did, but nothing less and nothing else. Each break is printed, and fails the script.
"""

import contextlib
import io
import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from common import scratch
from released_runs import RECORDERS, respond, set_up
from support.workshop import COMMAND, wait_for

# These values differ from one launch to the next, so only their presence is compared.
VARYING = {"time", "id", "run", "execution", "started", "updated", "parent", "metrics", "resume"}
VARYING |= {"seq", "store", "ts", "dur", "html", "path"}
# These are worded for a person or a model, and may be reworded.
WORDING = {"description", "error", "message", "parameters", "schema", "cost", "remedy"}
# These cases of the release are edited first, as an upgrade step in the changelog says, or because
# they expect a refusal of something that has since been allowed.
OUTGROWN = {
    "members": {"pcall(fanout, '### Work', {})": "false"},
    "ownership-and-order": {"{ tasks.when_all, {} }": "{ tasks.when_all, held }"},
    "results-are-plain-text": {
        "select(2, pcall(call, '## Give', '7')).message:find": "",
        "'3', '1000000000000000000000', '0.00000015'": "'3.0', '1e+21', '1.5e-07'",
    },
    "shapes": {"== 'false'": "== false"},
}
EXAMPLES = {
    "agents/commit": ["a diff"],
    "agents/contest": ["--arg", "task=write a file", "--allow", "write"],
    "agents/dice": ["roll it"],
    "agents/notes": ["remember it"],
    "agents/review": ["--input", "AGENTS.md", "--output", "report.md"],
    "builtin/chat": ["hello"],
    "builtin/coder": ["write a file", "--allow", "write"],
    "builtin/debate": ["--arg", "topic=tea"],
    "builtin/duet": ["--arg", "topic=tea", "--arg", "lines=2"],
    "builtin/ralph": ["--arg", "task=rest", "--arg", "rounds=2", "--arg", "pause=0"],
}
FLAG = re.compile(r"(?m)(?:^  |, )(--?[a-z][\w-]*)")


def breaks(old, new, place=""):
    """Yield each place where `new` lacks something that `old` has."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key not in new:
                yield f"{place} lacks {key}"
            elif key not in VARYING | WORDING:
                yield from breaks(value, new[key], f"{place} > {key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from breaks(before, after, f"{place}[{number}]")
    elif old != new:
        yield f"{place} was {old!r:.300}, and is {new!r:.300}"


def grouped(items, key):
    """Group a list, so that today's may have items of kinds that the release had not."""
    groups = {}
    for item in items:
        groups.setdefault(item[key], []).append(item)
    return groups


def compared(workshop, release, observe):
    """Observe the release and then today's code, each from the files as they are now."""
    folder, seen = workshop.home.parent, []
    with tempfile.TemporaryDirectory() as kept:
        shutil.copytree(folder, kept, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.sock"))
        for workshop.command in (release, COMMAND):
            for part in (workshop.home, workshop.project):
                subprocess.run(["find", part, "-mindepth", "1", "-delete"], check=True)
            shutil.copytree(kept, folder, dirs_exist_ok=True)
            seen.append(observe())
    return list(breaks(*seen))


def outcome(workshop, *words):
    """Run a command, and give its status, its output, and the conversation that it last sent."""
    del workshop.server.requests[:]
    done, requests = workshop(*words), workshop.server.requests
    talk = [it for it in requests[-1].messages if it["role"] != "system"] if requests else []
    sent = [(it["role"], it["role"] != "tool" and it["content"]) for it in talk]
    return {"status": done.code, "out": done.out, "rounds": len(requests), "sent": sent}


def printed_json(workshop, *words):
    return json.loads(workshop(*words).out)


def read_and_go_on(workshop):
    seen = {"runs": grouped(printed_json(workshop, "runs", "--json"), "name")}
    seen["search"] = grouped(printed_json(workshop, "runs", "heron", "--json"), "name")
    for name, (_, words) in RECORDERS.items():
        shown = printed_json(workshop, "show", name, "--json")
        seen[name] = {
            "show": shown | {"events": grouped(shown["events"], "kind")},
            "prompts": printed_json(workshop, "show", name, "--prompts", "--json"),
            "export": workshop("export", name, "--format", "html").code,
            "replay": workshop("replay", name).code,
            "replay of its export": workshop("replay", f"../home/{name}.jsonl").code,
            "fork": outcome(workshop, "fork", name, "--at", "1", "anew", *words),
            "resume": outcome(workshop, "resume", name, *words),
        }
    seen["the same start"] = outcome(workshop, "run", "plain", "a heron", "-n", "completed")
    seen["store"] = outcome(workshop, "run", "plain", "again")
    seen["trust"] = outcome(workshop, "run", "trusting")
    seen["effects"] = (workshop.project / "effects").read_text()
    seen["forget"] = workshop("forget", "completed").code
    return seen


def runs(workshop, release, checkout):
    set_up(workshop)
    for name, (record, _) in RECORDERS.items():
        record(workshop, name)
        workshop("export", name, "--output", f"../home/{name}.jsonl")
    statuses = {it["name"]: it["status"] for it in printed_json(workshop, "runs", "--json")}
    print("  recorded:", ", ".join(f"{name} ({it})" for name, it in statuses.items()))
    yield from compared(workshop, release, lambda: read_and_go_on(workshop))

    for file in (workshop.project / "agents").iterdir():
        file.write_text(re.sub(r"(error\S+ )?return 'old", "return 'new", file.read_text()))
    for name in ("talker", "unmended"):
        done = workshop("resume", name, "--reload", "more")
        if done.code or "new" not in done.out:
            yield f"{name} did not continue with its edited file: {done}"
    for name in ("chat", "coder"):
        done = workshop("resume", name, "--reload", "more")
        if done.code or "more" not in done.out:
            yield f"{name} did not continue with today's built-in: {done}"


def examples(workshop, release, checkout):
    set_up(workshop)
    for name in EXAMPLES:
        shutil.copy(checkout / f"{name}.md", workshop.project / "agents")

    def observe():
        seen = {}
        for name, words in EXAMPLES.items():
            agent = Path(name).name
            done = workshop("run", agent, "--json", *words)
            assert done.code == 0 or workshop.command is COMMAND, done
            events = grouped(done.events, "kind")
            events.pop("warning", None)  # Only the release warns of a trusted copy of a built-in.
            if agent == "contest":  # Its result is a branch, which is named after the run.
                events["run_finished"][-1]["result"] = events["run_finished"][-1]["result"][-4:]
            # Tasks may finish in any order, so of most kinds only the fields are compared.
            fields = {kind: dict.fromkeys(set().union(*all)) for kind, all in events.items()}
            seen[name] = {"fields": fields, "end": events["run_finished"]}
        return seen | {"check": workshop("check", *(Path(it).name for it in EXAMPLES)).code}

    yield from compared(workshop, release, observe)


def commands(workshop, release, checkout):
    set_up(workshop)
    listed = workshop("--help").out
    names = re.findall(r"(?m)^  (\w+)", listed.partition("Commands:")[2])

    def observe():
        seen = {it: dict.fromkeys(FLAG.findall(workshop(it, "--help").out)) for it in names}
        for name, key in (("agents", "name"), ("models", "id"), ("tools", "name")):
            seen[f"{name} --json"] = grouped(printed_json(workshop, name, "--json"), key)
        seen["new"] = workshop("new", "poet", "--from", "chat").code
        seen["-m"] = outcome(workshop, "-m", "lab/other")
        seen["--each-line"] = workshop("run", "poet", "--each-line", stdin="a\nb\n").out
        seen["-c"] = workshop("-c", stdin="c").out
        seen["--detach"] = workshop("run", "plain", "--detach", "--json", "-n", "far").events
        seen["attach"] = outcome(workshop, "attach", "far")["out"]
        trace = printed_json(workshop, "export", "far", "--format", "trace")["traceEvents"]
        seen["trace"] = {it["ph"]: dict.fromkeys(it) for it in trace}
        for words in (["run", "nobody"], ["run", "chat", "--budget", "0"], ["resume", "nothing"]):
            seen[" ".join(words)] = workshop(*words).code
        return seen

    yield from compared(workshop, release, observe)


@contextlib.contextmanager
def panel(workshop):
    """Yield a function that calls a route, and gives its status and what it answered."""
    process = workshop.start("serve")
    address = process.stdout.readline().decode().strip().rstrip("/")

    def call(route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(address + route, data)
        request.add_header("Content-Type", "application/json")
        try:
            response = urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            response = error
        is_json = response.headers.get_content_type() == "application/json"
        return {"status": response.status, "body": json.load(response) if is_json else None}

    yield call
    process.send_signal(signal.SIGINT)
    workshop.finish(process)


def use_every_route(call):
    seen = {"agents": grouped(call("/api/agents")["body"]["agents"], "name")}

    def note(route, **body):
        name = re.sub("[0-9a-f]{12}", "RUN", f"{'POST' if body else 'GET'} {route}")
        seen[name] = call(route, **body)
        return seen[name]["body"]

    def wait_for_input(run):
        listed = lambda: call(f"/api/runs?words={run}")["body"]["runs"]  # noqa: E731
        wait_for(lambda: any(it["id"] == run and it["waits_for"] for it in listed()))

    note("/"), note("/static/markup.css"), note("/api/runs/nothing")
    note("/api/models?provider=lab")  # Other providers depend on the extras of each install.
    note("/api/agents", name="poet", original="talker")
    opened = note("/api/agents/poet")
    note("/api/agents/poet/check", source="## A\n```lua\nif\n```\n")
    note("/api/agents/poet", source=opened["source"] + "\n", version=opened["version"])
    seen["stale save"] = call("/api/agents/poet", source="a", version=opened["version"])
    given = {"args": {}, "input": None, "model": "lab/m", "roles": {}}
    run = note("/api/runs", key="first key", agent="poet", text="hi", **given)["id"]
    seen["the key's run"], at = run, f"/api/runs/{run}"
    wait_for_input(run)
    note("/api/runs?words=poet")
    described = note(at)
    for undocumented in ("editable", "editors"):
        described.pop(undocumented, None)
    events = call(f"{at}/events")["body"]
    seen["events"] = events | {"events": grouped(events["events"], "kind")}
    reply = seen["events"]["events"]["assistant_reply"][0]
    note(f"{at}/rounds/{reply['round']}"), note(f"{at}/output")
    note(f"{at}/post", kind="model", text="lab/other", name="", uploads=[])
    seen["cancel"] = call(f"{at}/cancel", key="")
    note(f"{at}/live?after=0")
    note(f"{at}/resume").pop("queued", None)  # It has moved, with an upgrade step.
    for form in ("md", "html", "jsonl", "trace"):
        note(f"{at}/export/{form}")
    note(f"{at}/resume", text="more", uploads=[{"name": "a.txt", "data": "YQ=="}], roles={})
    fork = note(f"{at}/fork", key="second key", before=None)["id"]
    for each in (run, fork):
        wait_for_input(each)
        call(f"/api/runs/{each}/cancel", key="")
    return seen


def routes(workshop, release, checkout):
    set_up(workshop)

    def observe():
        with panel(workshop) as call:
            return use_every_route(call)

    yield from compared(workshop, release, observe)


def conformance(_, release, checkout):
    from conformance.test_cases import test_case

    cases = sorted(checkout.glob("tests/conformance/*/*.md"))
    for path in cases:
        with scratch() as workshop, contextlib.redirect_stderr(io.StringIO()):
            case, text = workshop.home / "case.md", path.read_text()
            for old, new in OUTGROWN.get(path.stem, {}).items():
                text = text.replace(old, new)
            case.write_text(text)
            try:
                test_case(case, workshop, workshop.server, workshop.home.parent)
            except Exception as error:
                yield f"{path.parent.name}/{path.stem}: {error!r}"
    print(f"  {len(cases)} cases, of which {len(OUTGROWN)} were edited first")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    release = [str(Path(sys.argv[1]).absolute()), "-m", "workshop"]
    checkout, count = Path(sys.argv[2]).resolve(), 0
    for part in (runs, examples, commands, routes, conformance):
        if part.__name__ in sys.argv[3:] or not sys.argv[3:]:
            print(part.__name__, flush=True)
            with scratch() as workshop:
                workshop.command, workshop.server.respond = release, respond
                for each in part(workshop, release, checkout):
                    print("  BREAK", each, flush=True)
                    count += 1
    print(f"{count} breaks")
    sys.exit(bool(count))
