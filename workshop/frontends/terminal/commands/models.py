"""The command that chooses the model."""

from collections.abc import Iterable

from workshop.engine import ModelInfo
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.tabs import Tabs
from workshop.frontends.terminal.theme import tokens
from workshop.posts import Post


async def select(tabs: Tabs, name: str | None) -> None:
    if not name:

        async def items() -> list[Item]:
            models, problems = await tabs.models(fresh=True)
            for problem in problems:
                tabs.current.view.tell(cards.warning, problem)
            return model_items(models)

        name = await tabs.choose("Model", items(), tabs.current.model or "")
    if name:
        tabs.current.post(Post("model", name))


async def choices(tabs: Tabs) -> list[Item]:
    models, _ = await tabs.models()
    return model_items(models)


def model_items(models: Iterable[ModelInfo]) -> list[Item]:
    items = []
    for model in models:
        details = (f"{tokens(model.context)} context" if model.context else "", model.note)
        items.append(Item(model.id, " · ".join(filter(None, details))))
    return items
