"""What one row among many costs, beside pydantic-ai, and how a batch grows.

    python tests/benchmarks/rows.py cpu PYTHON
    python tests/benchmarks/rows.py growth [ROWS ...]

PYTHON is an interpreter that has `pydantic-ai-slim[openai]`. A row's CPU time leaves out the
program's start, its first rows, and the server, which is in this process.
"""

import json
import os
import statistics
import sys
from collections import deque

from common import WORKSHOP, cost, scratch

ROWS, WARM_UP, JOBS, TURNS = 200, 16, 8, 3
REPLY = "a short reply"

HARNESS = f"""
import asyncio, time
async def each(row, count):
    numbers = iter(range(count))
    async def job():
        for number in numbers:
            assert await row(f"Ticket {{number}}") == "{REPLY}"
    await asyncio.gather(*(job() for _ in range({JOBS})))
async def report(rows):
    await rows({WARM_UP})
    began = time.process_time()
    await rows({ROWS})
    print((time.process_time() - began) / {ROWS} * 1000)
"""
PYDANTIC_AI = """
from pydantic_ai import Agent
agent = Agent("openai-chat:m")
async def row(text):
    return (await agent.run(f"Sort this: {text}")).output
asyncio.run(report(lambda count: each(row, count)))
"""
RUNS = """
from workshop import Workshop
async def main():
    async with Workshop() as workshop:
        async def row(text):
            return (await (await workshop.start("sort", text)).result()).text
        await report(lambda count: each(row, count))
asyncio.run(main())
"""
FANOUT = """
from workshop import Workshop
async def main():
    async with Workshop() as workshop:
        async def rows(count):
            assert (await (await workshop.start("wide", str(count))).result()).text == str(count)
        await report(rows)
asyncio.run(main())
"""
SORT = """
## Main
Sort this: {{ args }}
```lua
return models.infer(prose)
```
"""
WIDE = """
## Main
```lua
local tickets = {}
for n = 1, tonumber(args) do tickets[n] = 'Ticket ' .. n end
return #fanout('### Arm', tickets)
```
### Arm
Sort this: {{ item }}
```lua
return models.infer(prose)
```
"""


def respond(request):
    if request.body.get("stream"):
        return REPLY
    message = {"role": "assistant", "content": REPLY}
    whole = {"id": "1", "object": "chat.completion", "created": 1, "model": "m"}
    whole["choices"] = [{"index": 0, "finish_reason": "stop", "message": message}]
    whole["usage"] = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    return json.dumps(whole).encode()


def set_up(workshop):
    workshop.configure(f"[limits]\nfanout_arms = {JOBS}")
    workshop.write("agents/sort.md", SORT)
    workshop.write("agents/wide.md", WIDE)
    workshop.server.respond = respond
    workshop.server.requests = deque(maxlen=1)
    os.environ.update(
        PYDANTIC_AI_NO_BANNER="1", OPENAI_BASE_URL=f"{workshop.server.url}/v1", OPENAI_API_KEY="x"
    )


def milliseconds(python, program):
    return lambda: float(cost(python, "-c", HARNESS + program).out)


def batch(workshop, count):
    """The cost of `workshop batch` over so many rows, and its CPU time in seconds."""
    rows = workshop.write("rows.txt", "".join(f"Ticket {number}\n" for number in range(count)))
    output = workshop.project / f"{os.urandom(4).hex()}.jsonl"
    before = os.times()
    done = cost(WORKSHOP, "batch", "sort", rows, "--output", output, "--jobs", JOBS)
    after = os.times()
    assert output.read_text().count(REPLY) == count
    user = after.children_user - before.children_user
    return done, user + after.children_system - before.children_system


def row_of_a_batch(workshop):
    few, more = batch(workshop, WARM_UP)[1], batch(workshop, WARM_UP + ROWS)[1]
    return (more - few) / ROWS * 1000


def cpu(peer):
    with scratch() as workshop:
        set_up(workshop)
        measures = {
            "pydantic-ai": milliseconds(peer, PYDANTIC_AI),
            "a row of a batch": lambda: row_of_a_batch(workshop),
            "a run started from Python": milliseconds(sys.executable, RUNS),
            "a fanout's round": milliseconds(sys.executable, FANOUT),
        }
        turns = [{name: measure() for name, measure in measures.items()} for _ in range(TURNS)]
        peers = statistics.median(turn["pydantic-ai"] for turn in turns)
        for name in measures:
            times = sorted(turn[name] for turn in turns)
            median, spread = statistics.median(times), f"{times[0]:.1f} to {times[-1]:.1f}"
            print(f"{name}: {median:.1f} ms ({spread}), {median / peers:.2f}x")


def growth(*counts):
    for count in map(int, counts or (10_000, 100_000)):
        with scratch() as workshop:
            set_up(workshop)
            done, seconds = batch(workshop, count)
            disk = sum(path.stat().st_size for path in workshop.home.glob("data/runs.db*"))
            print(
                f"{count:,} rows: {done.seconds:.0f} s, {seconds:.1f} s of CPU, "
                f"{done.mib:.0f} MiB at the peak, a journal of {disk / 2**20:.1f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    {"cpu": cpu, "growth": growth}[sys.argv[1]](*sys.argv[2:])
