"""The command that chooses the model, and how hard it thinks."""

from collections.abc import Iterable

from workshop.engine import EFFORTS, ModelInfo, split_effort
from workshop.frontends.terminal import cards
from workshop.frontends.terminal.menu import Item
from workshop.frontends.terminal.tabs import Tabs
from workshop.posts import Post
from workshop.reports.phrases import short_count


async def select(tabs: Tabs, name: str | None) -> None:
    if not name:

        async def items() -> list[Item]:
            models, problems = await tabs.models(fresh=True)
            for problem in problems:
                tabs.current.view.tell(cards.warning, problem)
            return model_items(models) + efforts(tabs, ":")

        name = await tabs.choose("Model", items(), tabs.current.model or "")
    elif tabs.current.model and name.lower().removeprefix(":") in EFFORTS:
        name = f"{split_effort(tabs.current.model)[0]}:{name.removeprefix(':')}"
    if name:
        tabs.current.post(Post("model", name))


async def choices(tabs: Tabs) -> list[Item]:
    models, _ = await tabs.models()
    return model_items(models)


def efforts(tabs: Tabs, typed: str) -> list[Item]:
    """Offer the efforts after a colon: of the model before it, or else of the selected one."""
    model, colon, start = typed.rpartition(":")
    if not (colon and (model := model or split_effort(tabs.current.model or "")[0])):
        return []
    return [Item(f"{model}:{it}", "effort") for it in EFFORTS if it.startswith(start.lower())]


def model_items(models: Iterable[ModelInfo]) -> list[Item]:
    items = []
    for model in models:
        details = (f"{short_count(model.context)} context" if model.context else "", model.note)
        items.append(Item(model.id, " · ".join(filter(None, details))))
    return items
