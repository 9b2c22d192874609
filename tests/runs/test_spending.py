import json
import shlex
import sys
from datetime import UTC, datetime

import pytest
from support.play import play
from support.server import Raw, Say

import workshop as library
from workshop.providers.endpoints import Endpoint
from workshop.providers.prices import _look_up, cost_of
from workshop.types.errors import WorkshopError
from workshop.types.messages import Usage

PRICE = "price = { input = 2, output = 10, cached = 0.5 }"
DEAR = Say("ok", usage=(100_000, 10_000, 40_000))  # 0.12 + 0.02 + 0.10 dollars
THREE_ROUNDS = "for i = 1, 3 do models.infer('q' .. i) end return 'done'"


def listed(workshop):
    return json.loads(workshop("runs", "--json").out)[0]


def reporting(cost, **more):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "cost": cost, **more}
    choice = {"delta": {"content": "ok"}, "finish_reason": "stop"}
    return Raw.events({"choices": [choice], "usage": usage})


@pytest.mark.slow
def test_the_figures_are_the_same_everywhere(workshop, server):
    workshop.configure(PRICE)
    server.script(DEAR)
    done = workshop("run", "chat", "hi", "--json", "-n", "x")
    figures = {"input_tokens": 100_000, "output_tokens": 10_000, "cached_tokens": 40_000}
    figures |= {"cost": 0.24, "cost_is_partial": False}
    assert figures.items() <= done.of_kind("usage")[-1].items()
    assert figures.items() <= listed(workshop).items()
    assert done.of_kind("assistant_reply")[0]["metrics"]["usage"]["cost"] == 0.24
    assert "110,000  $0.24" in workshop("runs").out
    shown = workshop("show", "x").out
    assert shown.count("100,000 in (40,000 cached), 10,000 out") == shown.count("$0.24") == 2


def test_an_unknown_cost_is_absent_and_a_partly_known_one_says_so(workshop, server):
    played = play("chat", "hi", name="x")
    assert "cost" not in played.of_kind("usage")[-1] and "cost" not in listed(workshop)
    workshop.configure(PRICE)
    server.script(DEAR)
    usage = library.resume("x", "more").usage
    assert (usage.total_tokens, usage.cost, usage.cost_is_partial) == (110_015, 0.24, True)
    assert "$0.24+ (some rounds have no known cost)" in workshop("show", "x").out


@pytest.mark.parametrize(
    ("price", "reported", "cost"),
    [("", 0.5, 0.5), ("", 0, 0), (PRICE, 0.5, 0.00007), ("", -1, None), ("", "free", None)],
)
def test_the_settings_win_over_what_the_server_reports(workshop, server, price, reported, cost):
    workshop.configure(price)
    server.script(reporting(reported))
    assert library.run("chat", "hi").usage.cost == cost


def test_the_bundled_table_is_imported_once_for_a_model(workshop, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    server.script(DEAR, DEAR)
    first = library.run("chat", "hi", model="anthropic/claude-sonnet-4-5").usage.cost
    monkeypatch.setitem(sys.modules, "genai_prices.data_snapshot", None)  # An import now fails.
    assert library.run("chat", "hi", model="anthropic/claude-sonnet-4-5").usage.cost == first
    assert first == 0.342


@pytest.mark.parametrize(
    ("vendor", "model"),
    [
        ("anthropic", "claude-sonnet-4-5"),
        ("deepseek", "deepseek-chat"),
        ("google", "gemini-2.5-pro"),
    ],
)
def test_costs_agree_with_the_librarys_own(vendor, model):
    import genai_prices

    prices = _look_up(Endpoint(vendor, listed_as=vendor), model).prices
    for sent in (5000, 200_000, 200_001):
        for hour in range(24):
            when = datetime(2026, 6, 1, hour, 30, tzinfo=UTC)
            counts = genai_prices.Usage(
                input_tokens=sent, output_tokens=70, cache_read_tokens=900, cache_write_tokens=300
            )
            theirs = genai_prices.calc_price(
                counts, model, provider_id=vendor, genai_request_timestamp=when
            )
            ours = cost_of(Usage(sent, 70, 900, cache_write_tokens=300), prices, when)
            assert ours == pytest.approx(float(theirs.total_price))


@pytest.mark.slow
def test_the_remedy_for_spent_dollars_works_as_given(workshop, server):
    workshop.configure(PRICE)
    workshop.agent(THREE_ROUNDS)
    server.script(DEAR, DEAR, DEAR)
    spent = workshop("run", "test", "-n", "x", "--budget", "$0.30")
    assert (spent.code, len(server.requests)) == (1, 2)
    assert "the budget of $0.30 is spent ($0.48 used)" in spent.err
    remedy = "workshop resume x --budget '$0.78'"
    assert remedy in spent.err and workshop(*shlex.split(remedy)[1:]).out == "done\n"
    assert listed(workshop)["cost"] == 0.72


def test_reused_rounds_are_not_paid_for_again(workshop, server):
    workshop.configure(PRICE)
    server.script(DEAR, DEAR, DEAR)
    workshop.agent(THREE_ROUNDS.replace("return 'done'", "error('oops')"))
    play(name="x")
    workshop.agent(THREE_ROUNDS)
    usage = library.resume("x", reload=True).usage
    assert (len(server.requests), usage.input_tokens, usage.cost) == (3, 300_000, 0.72)


def test_a_budget_in_dollars_needs_a_price(workshop, server):
    with pytest.raises(WorkshopError, match=r"price of lab/m is unknown.*\[providers.lab\]"):
        library.run("chat", "hi", budget="$2")
    assert not server.requests and workshop("runs", "--json").out.strip() == "[]"


def test_a_model_without_a_price_pauses_a_run_until_it_has_one(workshop, server):
    workshop.agent(THREE_ROUNDS)
    play(name="x", budget=1)
    with pytest.raises(library.RunFailed, match="price of lab/m is unknown"):
        library.resume("x", budget="$2")
    assert len(server.requests) == 1
    workshop.configure(PRICE)
    assert library.resume("x").text == "done"


def test_a_reply_that_the_budget_cannot_count_gets_a_warning(workshop, server):
    workshop.configure(PRICE)
    server.script(Say("ok", usage=None))
    assert "budget" in play("chat", "hi", budget="$1").of_kind("warning")[0]["message"]


@pytest.mark.parametrize("budget", ["", "$", "$0", ".50", "2", "$-1", "$1e3", "$nan", 2.5, True])
def test_a_bad_budget_is_explained(workshop, budget):
    with pytest.raises(WorkshopError, match="single quotes"):
        library.run("chat", "hi", budget=budget)


@pytest.mark.parametrize("price", ["3", "{ input = 1 }", "{ input = nan, output = 1 }"])
def test_a_bad_price_is_explained(workshop, price):
    workshop.configure(f"price = {price}")
    with pytest.raises(WorkshopError, match="price must be a table such as"):
        library.run("chat", "hi")


@pytest.mark.parametrize(
    ("is_byok", "fee", "cost"), [(True, 0, 0.6), (True, 0.03, 0.63), (False, 0.6, 0.6)]
)
def test_what_the_vendor_charges_to_ones_own_key_counts(workshop, lua, server, is_byok, fee, cost):
    workshop.configure(f'[providers.openrouter]\nbase_url = "{server.url}/v1"')
    details = {"upstream_inference_cost": 0.6}
    server.respond = lambda _: reporting(fee, is_byok=is_byok, cost_details=details)
    played = lua(THREE_ROUNDS, model="openrouter/m", budget="$1")
    assert len(server.requests) == 2
    assert played.of_kind("usage")[-1]["cost"] == pytest.approx(2 * cost)


def test_a_reply_that_is_asked_for_again_is_paid_for_twice(workshop, lua, server):
    workshop.configure(PRICE, api="anthropic")
    server.script(Say("{", finish="schema_enforcement_failed", usage=DEAR.usage), DEAR)
    played = lua("return models.infer('q')")
    assert played.result == "ok" and played.of_kind("usage")[-1]["cost"] == pytest.approx(0.48)


def test_a_budget_in_dollars_ends_a_run_whose_server_gives_no_counts(workshop, lua, server):
    workshop.configure("price = { input = 1000, output = 0 }")
    server.respond = lambda _: Say("ok", usage=None)
    played = lua("for i = 1, 9 do models.infer(('word'):rep(600) .. i) end", budget="$1")
    assert len(server.requests) == 2 and played.of_kind("usage")[-1]["cost_is_partial"]
