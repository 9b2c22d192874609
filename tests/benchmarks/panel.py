"""How long the web panel takes to open a long run: python tests/benchmarks/panel.py"""

import statistics
import time

from common import scratch
from support.panel import Panel, chromium

TURNS, VISITS = 2500, 7
REPLY = "A **reply** with `code`.\n\n" + "Some more words. " * 20 + "\n\n```python\nprint(1)\n```"


def main():
    with scratch() as workshop:
        workshop.server.respond = lambda request: REPLY
        workshop.agent(
            """
            while true do
              local text, available = user_input()
              if not available then return end
              models.loop(models.get(ui().selected_model), messages.new():user(text))
            end
            """
        )
        lines = "".join(f"question {turn}\n" for turn in range(TURNS))
        assert workshop("run", "test", "--each-line", stdin=lines).code == 0
        journal = workshop.journal()
        run = journal.runs()[0].id
        events = sum(entry.is_event for entry in journal.entries(run))
        with Panel(workshop) as panel, chromium() as browser:
            seconds = [visit(browser, f"{panel.url}#/run/{run}") for _ in range(VISITS)]
    print(
        f"a run of {events:,} events opens in {statistics.median(seconds):.2f} s "
        f"(median of {VISITS}; first {seconds[0]:.2f} s, slowest {max(seconds):.2f} s)"
    )


def visit(browser, url):
    """From asking for the page, with nothing cached, until the last turn is drawn."""
    with browser.new_context() as context:
        page = context.new_page()
        began = time.perf_counter()
        page.goto(url)
        page.get_by_text(f"question {TURNS - 1}").evaluate(
            "() => new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))"
        )
        return time.perf_counter() - began


if __name__ == "__main__":
    main()
