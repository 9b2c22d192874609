"""Long chats and wide fanouts: python tests/benchmarks/scale.py [chat] [fanout]"""

import statistics
import sys

from common import REPEATS, WORKSHOP, cost, scratch
from support.play import drive
from support.server import Say

from workshop.agentfile.catalog import BUILTIN
from workshop.types.messages import Reply, Usage
from workshop.types.options import Opening, Options, Start

QUESTION, ANSWER = "question {} " + "word " * 20, "answer {} " + "word " * 100
EDITED = (BUILTIN / "chat.md").read_text().replace("new()", "new():system('Edit NUMBER')")


def record_chat(turns, reply=ANSWER):
    """Through the real host, but not over HTTP, where 10,000 turns would send 30 GB."""

    async def answer(request, listener):
        return Reply(reply.format(len(request.messages)), usage=Usage(10, 5))

    def launch(engine):
        engine.providers.round = answer
        lines = tuple(QUESTION.format(turn) for turn in range(turns))
        return engine.open(Start("chat", name="long"), Options(), Opening(lines=lines))

    drive(launch)


def chat():
    print("turns  database  per turn  x conversation  resume and take one more turn, with --reload")
    for turns in (100, 1000, 10_000):
        with scratch() as workshop:
            record_chat(turns)
            size = sum(
                path.stat().st_size for path in workshop.journal().path.parent.glob("runs.db*")
            )
            workshop.server.respond = lambda request: "ok"
            resumes, reloads = [], []
            for number in range(REPEATS if turns < 10_000 else 1):
                resumes.append(cost(WORKSHOP, "resume", "long", "more"))
                workshop.write("agents/chat.md", EDITED.replace("NUMBER", str(number)))
                reloads.append(cost(WORKSHOP, "resume", "long", "more", "--reload"))
            assert len(workshop.server.requests[0].messages) == 2 * turns + 1
            resume, reload = (
                statistics.median(it.seconds for it in one) for one in (resumes, reloads)
            )
            print(
                f"{turns:>5}  {size / 2**20:4.1f} MiB  {size // turns:>6} B  "
                f"{size / turns / len(QUESTION + ANSWER):>14.1f}  "
                f"{resume:.2f} s, {reload:.2f} s ({reload / resume:.2f}x)"
            )


FANOUT = """
## Main
```lua
local parts = {}
for n = 1, 1000 do parts[n] = n end
return #fanout('### Arm', parts)
```
### Arm
Part {{ item }}
```lua
return models.infer(prose)
```
"""


def fanout():
    with scratch() as workshop:
        workshop.configure("[limits]\nfanout_arms = 100")
        workshop.server.respond = lambda request: Say("done", delay=0.5)
        path = workshop.write("wide.md", FANOUT)
        runs = [cost(WORKSHOP, "run", path) for _ in range(3)]
        assert all(it.out == "1000\n" for it in runs)
        seconds = statistics.median(it.seconds for it in runs)
        print(
            f"1,000 arms, 100 at a time, 500 ms a reply: {seconds:.2f} s, "
            f"{seconds / 5:.2f}x the ideal, {max(it.mib for it in runs):.0f} MiB"
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["chat", "fanout"]:
        {"chat": chat, "fanout": fanout}[name]()
