import pytest
from support.controls import press, say
from support.workshop import wait_for

from workshop import config
from workshop.config.keys import KeyFile

expect = pytest.importorskip("playwright.sync_api").expect

KEY = "sk-lab-0123456789"


def test_a_key_is_entered_and_no_closed_tab_loses_a_message(context, page, panel, server, workshop):
    (workshop.home / "workshop.toml").write_text(
        f'[providers.lab]\napi = "openai-chat"\nbase_url = "{server.url}/v1"\n'
        'api_key_env = "LAB_KEY"\n'
    )
    page.goto(panel.url)
    page.get_by_role("link", name="Choose a model").click()
    page.get_by_text("lab", exact=True).click()
    page.get_by_label("API key").fill(KEY)
    with page.expect_response("**/keys/lab") as stored:
        press(page, "Save the key")
    expect(page.get_by_label("Model")).to_have_value("lab/m")
    press(page, "Use this model")
    expect(page.locator(".alert")).to_contain_text("Saved lab/m")
    expect(page.locator(".welcome")).to_have_count(0)
    assert list(KeyFile(config.load().data).read().values()) == [KEY]
    seen = [stored.value.text(), page.evaluate("JSON.stringify([localStorage, sessionStorage])")]
    seen += [panel.http.get(path).text for path in ("providers", "models")]
    assert not any(KEY in text for text in seen)

    address = f"{panel.url}#/run/{panel.run('chat')}"
    page.goto(address)
    page.get_by_label("Message").fill("half a thought")
    first, page = page, context.new_page()
    page.goto(panel.url)
    page.wait_for_function("() => JSON.stringify(localStorage).includes('half a thought')")
    first.close()
    page.goto(address)
    expect(page.get_by_label("Message")).to_have_value("half a thought")

    def close_during_a_send(page, *, arrives):
        page.evaluate(
            """arrives => {
              const send = fetch;
              window.fetch = (to, options) => !options.method ? send(to, options)
                : new Promise(() => arrives && send(to, options));
            }""",
            arrives,
        )
        say(page, "a whole thought")
        expect(page.get_by_label("Message")).to_have_value("")
        wait_for(lambda: server.requests or not arrives)
        with page.expect_response("**/posts/*"):
            page.reload()

    close_during_a_send(page, arrives=False)
    expect(page.get_by_label("Message")).to_have_value("a whole thought")
    close_during_a_send(page, arrives=True)
    expect(page.locator(".turn")).to_contain_text("echo: a whole thought")
    page.wait_for_function("() => !Object.keys(localStorage).some((it) => it.includes('outbox'))")
    expect(page.get_by_label("Message")).to_have_value("")
    assert [request.headers["Authorization"] for request in server.requests] == [f"Bearer {KEY}"]
