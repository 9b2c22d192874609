"""These routes list models, save the default one and store keys. No reply ever holds a key."""

from workshop.config import save_model
from workshop.engine import NO_MODEL
from workshop.frontends.panel.routes import Panel, Routes
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json

routes = Routes()


@routes.get("/models")
async def listing(panel: Panel, provider: str | None = None) -> Json:
    engine, problems = panel.engine, list[str]()
    try:
        engine.refresh()
    except WorkshopError as error:  # The last sound settings still serve.
        problems.append(error.message)
    models, failures = await engine.providers.catalog(provider)
    selected = engine.config.model or engine.providers.default_model()
    return {
        "models": [model.id for model in models],
        "selected": selected,
        "roles": engine.config.roles,
        "problems": problems + (failures if failures or selected or models else [NO_MODEL]),
    }


@routes.post("/models")
async def choose(panel: Panel, model: str) -> Json:
    engine = panel.engine
    model = str(engine.providers.resolve(model))
    save_model(engine.config, model)
    engine.refresh()
    return {"news": f"Saved {model} in {engine.config.user_file}"}


@routes.get("/providers")
async def first_run_choices(panel: Panel) -> Json:
    """List the choices of the terminal's first-run menu, without contacting any provider."""
    panel.engine.refresh()
    providers, choices = panel.engine.providers, []
    keys = providers.logins.sources()
    for choice in providers.choices():
        provider, slash, _ = choice.model_or_provider.partition("/")
        choices.append(
            {
                "label": choice.label,
                "hint": choice.hint,
                "provider": provider,
                "url": choice.url,
                "model": choice.model_or_provider if slash else None,
                "needs_key": providers.logins.is_missing(provider),
                "takes_key": provider in keys,
                "has_stored_key": keys.get(provider) == "stored",
            }
        )
    return {"choices": choices, "selected": panel.engine.config.model}


@routes.post("/providers")
async def store_address(panel: Panel, provider: str, url: str) -> Json:
    engine = panel.engine
    name = engine.save_server(provider, url)
    return {"news": f"Saved the address of {name} in {engine.config.user_file}"}


@routes.post("/keys/{provider}")
async def store_key(panel: Panel, provider: str, key: str) -> Json:
    return await _with_new_keys(panel, panel.engine.providers.logins.add(provider, key))


@routes.post("/keys/{provider}/delete")
async def remove_key(panel: Panel, provider: str) -> Json:
    return await _with_new_keys(panel, panel.engine.providers.logins.remove(provider))


async def _with_new_keys(panel: Panel, news: str) -> Json:
    panel.engine.providers.secrets.refresh()
    await panel.engine.providers.close()  # Its clients were made with the old key.
    return {"news": news}
