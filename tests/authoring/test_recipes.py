"""The recipes, taken from the package and run with the commands of their page."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support.pdf import document
from support.play import play
from support.server import Say

from workshop.agentfile import check

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guides/recipes.md").read_text()
MEMORY, LIBRARY, TRIAGE = (ROOT / f"agents/{name}.md" for name in ("memory", "library", "triage"))
TOKEN = "tracker-token-0123456789"


def fences(label):
    return re.findall(rf"^```{label}\n(.*?)^```", PAGE, re.S | re.M)


def shell(script):
    done = subprocess.run(["bash", "-ec", script], input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def call(tool, **arguments):
    return Say(calls=[(tool, arguments)])


def system(server):
    return server.requests[-1].messages[0]["content"]


COPY, REMEMBER, ASK, PROPOSE, APPROVE = fences("sh")


@pytest.mark.parametrize("path", [MEMORY, LIBRARY, TRIAGE], ids=lambda path: path.stem)
def test_a_recipe_has_no_fault(path):
    assert check.faults(path.read_bytes(), path.name) == []


@pytest.mark.slow
def test_memory_lasts_and_can_be_corrected_and_erased(workshop, server):
    server.script(call("remember", topic="home", fact="Lisbon"))
    shell(COPY + REMEMBER)
    assert re.search(r"\n- home: Lisbon \(\d{4}-\d\d-\d\d\)$", system(server))

    server.script(call("remember", topic="home", fact="Porto"))
    play("memory", "Porto, I meant.", "Where?")
    assert "home: Porto" in system(server) and "Lisbon" not in system(server)

    server.script(call("forget", topic="house"), call("forget", topic="home"))
    play("memory", "Forget it.", "Where?")
    assert "no such topic" in server.requests[-3].last and system(server).endswith("Nothing yet.")


@pytest.mark.slow
def test_citations_name_the_line_or_the_page(workshop, server):
    workshop.write("papers/faq.md", "# Questions\n\nKeep the receipt for any claim.\n")
    (workshop.project / "papers/terms.pdf").write_bytes(document("Terms", "It lasts two years."))
    (answer,) = fences("text")
    server.script(
        call("grep", pattern="years|claim", path="papers"),
        call("cite", file="papers/terms.pdf", quote="lasts three years"),
        call("cite", file="papers/terms.pdf", quote="lasts two years"),
        call("cite", file="papers/faq.md", quote="Keep the receipt"),
        answer.splitlines()[0],
    )
    assert shell(COPY + ASK).stdout == answer
    assert "terms.pdf:page 2:" in server.requests[1].last and "no line" in server.requests[2].last


@pytest.mark.parametrize(
    ("quote", "reply", "note"),
    [
        ("a:1:b", "So [^1].", "[^1]: Not checked"),
        ("", "So [^1].", "[^1]: Not checked"),
        ("Tea", "So.", "No source was cited."),
    ],
)
def test_an_answer_without_a_checked_source_says_so(workshop, server, quote, reply, note):
    workshop.write("a.md", "Tea\n")
    server.script(call("cite", file="a.md", quote=quote), reply)
    assert note in play(LIBRARY, "Why?").result


class Tracker(BaseHTTPRequestHandler):
    def do_GET(self):
        number = re.fullmatch(r"/repo/issues(?:/(\d+)|\?.*state=open.*)", self.path)[1]
        issues = self.server.issues
        self.reply(issues[int(number) - 1] if number else issues)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append((self.path, body))
        self.reply([])

    def reply(self, value):
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def tracker(workshop, server, monkeypatch):
    def issue(number, title, **more):
        plain = {"number": number, "title": title, "body": None, "labels": [], "updated_at": "1"}
        return plain | more

    server.respond = lambda it: json.dumps({"label": "bug" if "crash" in it.last else "question"})
    monkeypatch.setenv("TRACKER_TOKEN", TOKEN)
    with HTTPServer(("127.0.0.1", 0), Tracker) as http:
        http.posts = []
        http.issues = [
            issue(1, "It crashes"),
            issue(2, "How?", body="Tell me."),
            issue(3, "Old", labels=[{"name": "bug"}]),
            issue(4, "A patch", pull_request={}),
        ]
        address = f"http://127.0.0.1:{http.server_port}/repo"
        workshop.configure(re.sub(r'https://[^"]+', address, fences("toml")[0]))
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()


@pytest.mark.slow
def test_triage_waits_with_no_process_and_spares_what_changed_meanwhile(server, tracker):
    proposed = shell(COPY + PROPOSE)
    assert proposed.stdout.endswith("Exit status 3\n") and tracker.posts == []
    assert "#1 bug: It crashes" in proposed.stderr and "#2 question: How?" in proposed.stderr

    tracker.issues[1]["updated_at"] = "2"
    assert shell(APPROVE).stdout == "#1 bug\n#2 has changed, and was left\n"
    assert tracker.posts == [("/repo/issues/1/labels", {"labels": ["bug"]})]
    assert len(server.requests) == 2 and not any(request.tools for request in server.requests)


def test_triage_changes_nothing_after_a_no(workshop, tracker):
    assert play(TRIAGE, name="monday", allow=("tracker.request",)).status == "waiting"
    assert workshop("answer", "monday", "no").out == "Nothing was changed.\n"
    assert tracker.posts == []


def test_triage_names_a_request_that_is_refused(tracker, monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", "another-token-0123456789")
    assert "GET /issues: HTTP 401" in play(TRIAGE, allow=("tracker.request",)).error
