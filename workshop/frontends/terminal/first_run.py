"""Asking a new user for a model, once."""

import shutil
from collections.abc import Callable

from workshop.config import save_model
from workshop.engine import Engine
from workshop.errors import WorkshopError
from workshop.frontends.terminal import cards, line_input, menu
from workshop.frontends.terminal.commands.models import model_items
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.theme import Row, is_dumb

_WELCOME = (
    "Choose a model to start with; /model changes it later. To use a hosted one that isn't "
    "listed, set its key, such as ANTHROPIC_API_KEY or OPENAI_API_KEY, and start again."
)


async def choose_model(engine: Engine) -> str | None:
    """Ask for a model and save it. The result is None if the user declines."""
    _say(cards.plain, "")
    _say(cards.note, _WELCOME)
    _say(cards.plain, "")
    choose = line_input.choose if is_dumb() else menu.choose_alone
    choices = [Item(c.model_or_provider, c.hint, c.label) for c in engine.providers.choices()]
    while picked := await choose("Model", choices, ""):
        try:
            name = picked if "/" in picked else await _from_provider(engine, picked, choose)
            if name:
                model = str(engine.providers.resolve(name))
                _save(engine, model)
                return model
        except WorkshopError as error:
            _say(cards.error, str(error))
            _say(cards.plain, "")
    return None


async def _from_provider(engine: Engine, provider: str, choose: menu.Chooser) -> str | None:
    models, problems = await engine.providers.catalog(provider)
    if problems:
        raise WorkshopError("\n".join(problems))
    name = await choose(provider, model_items(models), "")
    return name and f"{provider}/{name.removeprefix(f'{provider}/')}"


def _save(engine: Engine, model: str) -> None:
    try:
        save_model(engine.config, model)
        _say(cards.note, f"Saved {model} in {engine.config.user_file}")
    except WorkshopError as error:
        _say(cards.warning, str(error))


def _say(look: Callable[[str, int], list[Row]], text: str) -> None:
    print(*look(text, shutil.get_terminal_size().columns - 1), sep="\n", flush=True)
