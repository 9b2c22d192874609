"""The menus for a new user's model and sandbox, and for a run to resume."""

import contextlib
import os
import time
from collections.abc import Callable

from workshop.config import save_model
from workshop.engine import Engine
from workshop.events import UserInput
from workshop.frontends.commands.built_in import model_items
from workshop.frontends.commands.front_end import Item
from workshop.frontends.terminal import cards, menu
from workshop.frontends.terminal.menu import Chooser
from workshop.frontends.terminal.theme import Row
from workshop.types.errors import WorkshopError
from workshop.types.records import RunRecord
from workshop.util.text import counted, one_line
from workshop.views import listing
from workshop.views.phrases import age

_WELCOME = "Choose a model to start with; /model changes it later."
_KEY_WANTED = "Paste your API key, or press Enter to go back."
_SANDBOX = "In the sandbox, commands write only to this folder, and ask for the network and git."

_ANOTHER_SERVER = Item("another server", "any that speaks Chat Completions", "Another server")
_MOST_RUNS = 500


async def choose_model(engine: Engine) -> str | None:
    """Ask for a model and save it. The result is None if the user declines."""
    _say(cards.plain, "")
    _say(cards.note, _WELCOME)
    _say(cards.plain, "")
    choose = menu.standalone_chooser()
    while picked := await choose("Model", _provider_items(engine), ""):
        try:
            if picked == _ANOTHER_SERVER.value and not (picked := await _add_server(engine)):
                continue
            provider = picked.partition("/")[0].lower()
            if engine.providers.logins.is_missing(provider) and not await _log_in(engine, provider):
                continue
            name = picked if "/" in picked else await _from_provider(engine, picked, choose)
            if name:
                model = str(engine.providers.resolve(name))
                _save(engine, model)
                return model
        except WorkshopError as error:
            _say(cards.error, error.in_shell)
            _say(cards.plain, "")
    return None


async def choose_sandbox() -> bool | None:
    """Offer the sandbox. The result is None if the user leaves the question unanswered."""
    _say(cards.note, _SANDBOX)
    choices = [
        Item("yes", "commands and edits need no approval", "Use the sandbox"),
        Item("no", "approve each command and edit", "Ask me each time"),
    ]
    picked = await menu.standalone_chooser()("In this project", choices, "")
    return picked == "yes" if picked else None


def _provider_items(engine: Engine) -> list[Item]:
    choices = engine.providers.choices()
    known = [Item(choice.model_or_provider, choice.hint, choice.label) for choice in choices]
    return [*known, _ANOTHER_SERVER]


async def _add_server(engine: Engine) -> str | None:
    """Ask for a server and save it. The result is its name, or None if the user goes back."""
    _say(cards.note, "Give its address, such as http://127.0.0.1:8080/v1, or Enter to go back.")
    if not (address := (await menu.read_line("Address: ") or "").strip()):
        return None
    name = (await menu.read_line("A name for it (home): ") or "").strip()
    name = engine.save_server(name or "home", address)
    await _log_in(engine, name, "Paste its API key, or press Enter if it needs none.")
    return name


async def _log_in(engine: Engine, provider: str, request: str = _KEY_WANTED) -> bool:
    """Ask for a key and store it. The result is False if the user gives none."""
    logins = engine.providers.logins
    _say(cards.note, request)
    if key := (await menu.read_key(logins.find(provider).label)).strip():
        _say(cards.note, logins.add(provider, key))
        engine.providers.secrets.refresh()
    return bool(key)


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
        _say(cards.warning, error.in_shell)


def _say(render: Callable[[str, int], list[Row]], text: str) -> None:
    print(*render(text, menu.line_width()), sep="\n", flush=True)


async def pick_run(engine: Engine) -> str | None:
    """Return the id of the run that the user picks from a menu, or None if they decline."""
    return await choose_run(engine, menu.standalone_chooser())


async def choose_run(engine: Engine, choose: Chooser, but: str = "") -> str | None:
    """Return the id of the run that the user picks, leaving out the run `but`.

    The menu filters by title. Words that match no title start a search of all that was said.
    """
    words, here = "", str(engine.config.workspace)
    while found := {branches[0].id: branches for branches in _conversations(engine, words, but)}:
        items = [_conversation_item(branches, here) for branches in found.values()]
        picked = await choose(f"Runs that mention {words}" if words else "Resume", items, "")
        if picked and len(branches := found.get(picked, [])) > 1:
            picked = await choose("Branch", [_branch_item(engine, run) for run in branches], "")
            if not picked:
                continue
        if not picked:
            return None
        with contextlib.suppress(WorkshopError):
            return engine.find(picked).id
        words = picked
    raise WorkshopError(f"No run mentions '{words}'" if words else "There is no run to resume yet")


def run_items(engine: Engine, words: str = "") -> list[Item]:
    """Return an item for each conversation, whose value is the id of its latest branch."""
    here = str(engine.config.workspace)
    return [_conversation_item(branches, here) for branches in _conversations(engine, words)]


def _conversations(engine: Engine, words: str, but: str = "") -> list[list[RunRecord]]:
    """List this folder's conversations and then the others, each with the latest first."""
    here, latest = str(engine.config.workspace), engine.runs(limit=_MOST_RUNS)
    found = engine.runs(words, limit=_MOST_RUNS) if words else latest
    runs = [run for run in found if run.id != but and not _is_blank(run)]
    runs.sort(key=lambda run: run.workspace != here)
    return listing.conversations(runs, latest)


def _is_blank(run: RunRecord) -> bool:
    """Whether the run was opened and then left without a word."""
    did_something = run.title or run.name or run.spent != run.carried or run.outcome.result
    return run.status == "completed" and not did_something


def _conversation_item(branches: list[RunRecord], here: str) -> Item:
    run = branches[0]
    title = next((branch.title for branch in branches if branch.title), "")
    details = (
        f"{age(time.time() - run.updated)} ago",
        run.agent,
        f"{len(branches)} branches" if len(branches) > 1 else run.parent and "fork",
        run.status != "completed" and run.status,
        run.workspace != here and f"in {os.path.basename(run.workspace)}",
        run.id,
    )
    label = ": ".join(filter(None, (run.name, title))) or run.agent
    return Item(run.id, " · ".join(detail for detail in details if detail), one_line(label, 36))


def _branch_item(engine: Engine, run: RunRecord) -> Item:
    """Label a branch by its last message, since branches begin alike."""
    events = engine.latest_events(run, before=None, limit=-1)
    said = [event.text for event in events if isinstance(event, UserInput) and not event.steering]
    details = (counted(len(said), "message"), f"{age(time.time() - run.updated)} ago", run.id)
    label = ": ".join(filter(None, (run.name, *said[:1]))) or "The start"
    return Item(run.id, " · ".join(details), one_line(label, 36))
