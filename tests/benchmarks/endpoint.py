"""What the Chat Completions endpoint costs: python tests/benchmarks/endpoint.py"""

import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from common import scratch
from support.endpoint import Served, user
from support.server import Say

CONVERSATIONS, TURNS = 20, 10
AT_ONCE, TURNS_AT_ONCE, MODEL_SECONDS = 100, 5, 1


def main():
    with scratch() as workshop, Served(workshop) as served:
        served.chat("chat").say("This loads the provider's SDK.")
        for agent, stream in (("chat", False), ("chat", True), ("coder", True)):
            added_to_a_turn(served, agent, stream)
        many_at_once(served)
    with scratch() as workshop:
        workshop.configure("[limits]\nserved_runs = 2")
        with Served(workshop) as served:
            taken_up_again(served)


def milliseconds(work, *arguments, **fields):
    began = time.perf_counter()
    work(*arguments, **fields)
    return (time.perf_counter() - began) * 1000


def describe(added):
    slow = statistics.quantiles(added, n=20)[-1]
    return f"{statistics.median(added):.1f} ms (median of {len(added)}; 95% under {slow:.1f} ms)"


def added_by(direct, chat, text, stream=False):
    """The same client sends the same messages straight to the model, and then to the endpoint."""

    def ask_the_model():  # It only streams.
        messages = [*chat.messages, user(text)]
        list(direct.chat.completions.create(model="m", messages=messages, stream=True))

    model = milliseconds(ask_the_model)
    return milliseconds(chat.say, text, stream=stream) - model


def model_client(served):
    return openai.OpenAI(base_url=f"{served.workshop.server.url}/v1", api_key="none")


def added_to_a_turn(served, agent, stream):
    first, later, direct = [], [], model_client(served)
    for number in range(CONVERSATIONS):
        chat = served.chat(agent)
        for turn in range(TURNS):
            text = f"turn {turn} of {number}, {stream}"
            (later if turn else first).append(added_by(direct, chat, text, stream))
    kind = f"{agent}, {'streamed' if stream else 'whole'}"
    print(f"{kind}: a first turn adds {describe(first)}")
    print(f"{kind}: a later turn adds {describe(later)}")


def taken_up_again(served):
    """With room for two runs, each of three conversations has been let go by its next turn."""
    chats, added, direct = [served.chat("chat") for _ in range(3)], [], model_client(served)
    for turn in range(TURNS + 1):
        for number, chat in enumerate(chats):
            added.append(added_by(direct, chat, f"turn {turn} of {number}"))
    print(f"a turn of a conversation that had left memory adds {describe(added[3:])}")


def cpu_seconds(pid):
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def many_at_once(served):
    everyone = threading.Barrier(AT_ONCE, timeout=60)

    def respond(request):
        everyone.wait()  # No reply comes until every conversation has a round open.
        return Say(f"echo: {request.last}", delay=MODEL_SECONDS)

    def converse(number):
        chat, runs = served.chat("chat", stream=True), set()
        for turn in range(TURNS_AT_ONCE):
            text = f"turn {turn} of caller {number}"
            assert chat.say(text) == f"echo: {text}"
            runs.add(chat.run)
        (run,) = runs
        return run

    served.workshop.server.respond = respond
    began, cpu_before = time.perf_counter(), cpu_seconds(served.process.pid)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = set(pool.map(converse, range(AT_ONCE)))
    seconds = time.perf_counter() - began
    status = Path(f"/proc/{served.process.pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
    print(
        f"{len(runs)} conversations at once, of {TURNS_AT_ONCE} turns each, complete in "
        f"{seconds:.1f} s, of which the model takes {TURNS_AT_ONCE * MODEL_SECONDS} s; "
        f"the server uses {cpu_seconds(served.process.pid) - cpu_before:.1f} s of CPU, "
        f"and its peak is {peak:.0f} MiB"
    )


if __name__ == "__main__":
    main()
