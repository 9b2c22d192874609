"""How long the web panel takes to open a long run: python tests/benchmarks/panel.py"""

import statistics

from common import scratch
from support.panel import Panel, chromium

TURNS, VISITS = 2500, 7
REPLY = "A **reply** with `code`.\n\n" + "Some more words. " * 20 + "\n\n```python\nprint(1)\n```"
# The page's own clock starts with the navigation, and leaves out Playwright's polling.
STOPWATCH = """
window.drawn = new Promise((stop) => new MutationObserver(() => {
  if (document.querySelector(".turn"))
    requestAnimationFrame(() => setTimeout(() => stop(performance.now())));
}).observe(document, { childList: true, subtree: true }));
"""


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
        page.add_init_script(STOPWATCH)
        page.goto(url)
        seconds = page.evaluate("window.drawn") / 1000
        assert page.locator(".message p").last.text_content() == f"question {TURNS - 1}"
        return seconds


if __name__ == "__main__":
    main()
