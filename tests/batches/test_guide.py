"""Follows docs/guides/improving.md, with the loopback server in place of its models."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

GUIDE = (Path(__file__).parents[2] / "docs/guides/improving.md").read_text()
BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?^(`{3,4})(\w+)\n(.*?)^\2$", re.S | re.M)
COMMIT = "git add agents tickets.csv; git -c user.name=t -c user.email=t@t commit -qm change"


def shell(script, folder="."):
    return subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_the_guide_and_its_gate(workshop, server, tmp_path, monkeypatch):
    def respond(request):
        """Only the larger model knows the teams, and only if the prompt describes them."""
        prompt = json.dumps(request.messages)
        with (workshop.project / "tickets.csv").open() as file:
            team = next(row["team"] for row in csv.DictReader(file) if row["message"] in prompt)
        knows = "couriers" in prompt and request.model == "m"
        return json.dumps({"team": team if knows else "shipping"})

    server.respond, server.models["small"] = respond, server.models["m"]
    monkeypatch.setenv("WORKSHOP_MODEL", "lab/m")
    guide = re.sub(r"local/ibm\S+", "lab/m", re.sub(r"local/Hugging\S+", "lab/small", GUIDE))
    *steps, (_, _, _, gate) = BLOCK.findall(guide)
    said = ""
    for file, _, language, text in steps:
        if file:
            workshop.write(file, text)
        elif language == "sh":
            done = shell(text)
            assert done.returncode == 0, done.stderr
            said += done.stderr + done.stdout
    assert re.search(r"(?s)10 of 30 pass.*20 fixed and 0 broken.*20 broken.*The score fell", said)

    # Each job has a new shallow clone in a new place, and only the cached folder of the last one.
    shell(f"git init -qb main; {COMMIT}")
    (cache := Path.home() / ".cache/route-gate").mkdir(parents=True)
    shutil.copy(workshop.home / "workshop.toml", cache)  # It has the server's address.

    def job(name, edit):
        paid, clone = len(server.requests), tmp_path / name
        shell(f"git clone -q --depth 1 {workshop.project.as_uri()} {clone}")
        shell(f"git checkout -q --detach; sed -i.old '{edit}' agents/route.md; {COMMIT}", clone)
        done = shell(gate, clone)
        assert (clone / "report.html").exists(), done.stderr
        shutil.rmtree(clone)
        return done.returncode, len(server.requests) - paid

    assert job("harmless", "s/Sends/Routes/") == (0, 30)
    assert job("harmful", "s/couriers/vans/") == (1, 30)
