"""The slash commands that work in the terminal, the panel and an editor.

Each is one function that takes the front end and the text after its name. Help and completion
follow from its decorator, and a `WorkshopError` that it raises is shown to the user.
"""

import contextlib
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from workshop.config import permission_rules
from workshop.engine import EFFORTS, ModelInfo, split_effort
from workshop.frontends.commands.front_end import COMMANDS, FrontEnd, Item, until
from workshop.types.changes import FileRestore
from workshop.types.errors import WorkshopError
from workshop.types.options import Fork, Post, Resume
from workshop.types.records import RunRecord
from workshop.types.state import RunState
from workshop.util.git import GitError, git
from workshop.util.text import counted, one_line, visible, visible_line
from workshop.util.threads import on_thread
from workshop.views.phrases import run_cost, short_count, token_counts


@COMMANDS.add("List the commands")
async def help_(front: FrontEnd, _: str) -> None:
    front.show_list("", [Item(f"/{name}", about) for name, about in front.descriptions().items()])


# The model


async def _model_choices(front: FrontEnd, typed: str) -> list[Item]:
    models, _ = await front.models()
    return model_items(models) + _efforts(front, typed)


@COMMANDS.add("Choose the model for the next turn, or its effort", _model_choices)
async def model(front: FrontEnd, name: str) -> None:
    async def menu() -> list[Item]:
        models, problems = await front.models(fresh=True)
        for problem in problems:
            front.warn(problem)
        return model_items(models) + _efforts(front, ":")

    if not name:
        name = await front.choose("Model", menu(), front.model or "") or ""
    elif front.model and name.lower().removeprefix(":") in EFFORTS:
        name = f"{split_effort(front.model)[0]}:{name.removeprefix(':')}"
    if name:
        await front.post(Post("model", name))


def _efforts(front: FrontEnd, typed: str) -> list[Item]:
    """Offer the efforts after a colon: of the model before it, or else of the selected one."""
    name, colon, _ = typed.rpartition(":")
    if not (colon and (name := name or split_effort(front.model or "")[0])):
        return []
    return [Item(f"{name}:{effort}", "effort") for effort in EFFORTS]


def model_items(models: Iterable[ModelInfo]) -> list[Item]:
    items = []
    for info in models:
        details = (f"{short_count(info.context)} context" if info.context else "", info.note)
        items.append(Item(info.id, " · ".join(filter(None, details))))
    return items


# The run


@COMMANDS.add("Start a new conversation")
async def new(front: FrontEnd, _: str) -> None:
    await front.restart()


@COMMANDS.add("Continue with the agent's edited file, keeping the conversation")
async def reload(front: FrontEnd, _: str) -> None:
    state, record = front.state, front.record
    if state.finished:
        options = replace(front.options, model=None, reload=True)  # The record has the model.
        return await front.switch(Resume(record.id), options, f"Resumed {record.agent}")
    if state.messages and state.is_busy:
        front.say("The file will be reloaded when this turn ends.")
    elif state.rounds or state.calls:
        front.say("The file will be reloaded when the work in hand is done.")
    await front.post(Post("reload"))


@COMMANDS.add("Name this run, to find and resume it by")
async def name(front: FrontEnd, text: str) -> None:
    record = front.record
    if text:
        front.engine.rename(record, " ".join(text.split()))
    if record.name:
        front.say(f"This run is named {record.name}: workshop resume {shlex.quote(record.name)}")
    else:
        front.say("This run has no name; give it one with /name NAME")


@COMMANDS.add("Show the folder, branch, mode, context, cost and jobs")
async def status(front: FrontEnd, _: str) -> None:
    state, record = front.state, front.record
    tokens = token_counts(state.spent) or counted(state.total_tokens, "token")
    facts = {
        "Run": f"{record.agent} {record.label}",
        "Folder": visible_line(record.workspace),
        "Branch": await on_thread(lambda: _branch(Path(record.workspace))),
        "Model": front.model or "none",
        "Mode": mode_name(state),
        "Context": await _context(front),
        "Cost": f"{run_cost(state.spent) or 'unknown'} · {tokens}"
        if state.total_tokens
        else "none",
    }
    jobs = [Item("Job", job) for job in state.jobs] or [Item("Jobs", "none")]
    front.show_list("", [*(Item(name, fact) for name, fact in facts.items()), *jobs])


def _branch(folder: Path) -> str:
    try:
        branch = git(folder, "branch", "--show-current").decode(errors="replace").strip()
    except GitError:
        return "none"
    return visible_line(branch) or "a detached HEAD"


async def _context(front: FrontEnd) -> str:
    used, window, providers = front.state.context_tokens, front.state.window, front.engine.providers
    if not used:
        return "empty"
    if front.model and not window:
        with contextlib.suppress(WorkshopError):
            window = (await providers.info(providers.resolve(front.model))).context
    return f"{used:,} of {window:,} tokens ({used / window:.0%})" if window else f"{used:,} tokens"


# Going back


@COMMANDS.add("Take back the last message, to edit it")
async def undo(front: FrontEnd, _: str) -> None:
    at = _last_message(front, "undo")
    await _go_back(front, at, f"Undid message {at}")


@COMMANDS.add("Send the last message again")
async def retry(front: FrontEnd, _: str) -> None:
    at = _last_message(front, "retry")
    await _go_back(front, at, f"Trying message {at} again", send=True)


@COMMANDS.add("Branch off before an earlier message")
async def fork(front: FrontEnd, number: str) -> None:
    said = front.state.messages
    end = len(said) + 1
    if not number:
        items = [Item(str(n), label=f"{n}. {one_line(text)}") for n, text in enumerate(said, 1)]
        items.append(Item(str(end), label="The end: keep every message"))
        if not (number := await front.choose("Fork before", items[::-1]) or ""):
            return
    if not (number.isdecimal() and len(number) < 10 and 1 <= (at := int(number)) <= end):
        raise WorkshopError(f"/fork takes a number from 1 to {end}; without one it lists them")
    await _go_back(front, at, "Forked" if at == end else f"Forked before message {at}")


def _last_message(front: FrontEnd, verb: str) -> int:
    if not front.state.messages:
        raise WorkshopError(f"There is no message to {verb}")
    return len(front.state.messages)


async def _go_back(front: FrontEnd, at: int, title: str, *, send: bool = False) -> None:
    """Branch off before message `at`, which is sent again or else handed back to the user."""
    parent, text = front.record, "".join(front.state.messages[at - 1 : at])

    async def choose_files() -> list[FileRestore] | None:
        try:
            plan = await front.engine.plan_restore(parent, at)
        except WorkshopError as error:  # The conversation can still go back.
            front.warn(f"The files stay as they are: {error}")
            return []
        return await front.choose_files(plan)

    # What a turn under way has changed is only known once it has been cut off.
    is_under_way = front.state.is_busy
    chosen = [] if is_under_way else await choose_files()
    if chosen is None:
        return front.say("Nothing was changed.")

    async def restore_files(branch: RunRecord) -> None:
        try:
            await _restore(front, branch, await choose_files() if is_under_way else chosen)
        except WorkshopError as error:
            front.warn(f"The files were not all restored: {error}")
        with contextlib.suppress(WorkshopError):  # The note from before the restore then stands.
            await front.engine.note_kept_changes(parent, branch, at)

    launch = Fork(parent.id, at, carries_spending=True)
    options = replace(front.options, model=None)  # The record has the one now selected.
    await front.switch(launch, options, title, text if send else "", restore_files)
    if text and not send:
        front.hand_back(text)


# Files


async def _turn_choices(front: FrontEnd, _: str) -> list[Item]:
    turns = [Item(str(n), text) for n, text in enumerate(front.state.messages, 1)]
    return [Item("all", "Every turn"), *reversed(turns)]


@COMMANDS.add("Show what a turn changed in the files", _turn_choices)
async def diff(front: FrontEnd, which: str) -> None:
    which, last = which.lower(), len(front.state.messages)
    if not last:
        raise WorkshopError("There is no turn to show yet")
    if which not in ("", "all", *map(str, range(1, last + 1))):
        raise WorkshopError(f"/diff takes 'all', or a message's number from 1 to {last}")
    turn = None if which == "all" else int(which or last)
    scope = f"after message {turn}" if turn else "in this conversation"
    if changes := await front.engine.changes(front.record, turn):
        count = counted(len({change.name for change in changes}), "file")
        front.show_changes(f"{count} changed {scope}", changes)
    else:
        more = "; /diff all shows every turn" if turn and last > 1 else ""
        front.say(f"No change to a file is recorded {scope}{more}.")


@COMMANDS.add("Take back the last restore of files")
async def unrestore(front: FrontEnd, _: str) -> None:
    if front.state.is_busy:
        raise WorkshopError("A turn is under way; stop it first")
    if not (plan := await front.engine.plan_unrestore(front.record)).files:
        raise WorkshopError("There is no restore to take back")
    files = await front.choose_files(plan) or []
    await _restore(front, front.record, files)
    names = [file.name for file in files]
    front.engine.note_unrestored(front.record, len(front.state.messages) + 1, names)


async def _restore(front: FrontEnd, record: RunRecord, files: Sequence[FileRestore] | None) -> None:
    """Restore `files`, and note that in the run `record`, where /unrestore can take it back."""
    if not files:
        return
    restored = await front.engine.restore(record, files)
    for path, why in restored.left.items():
        front.warn(f"{visible_line(path)} was left as it is: {why}")
    if restored.paths:
        front.say(f"Restored {counted(len(restored.paths), 'file')}; /unrestore takes that back.")


# Permissions

_MODES = {
    "ask": "You are asked about whatever no rule allows.",
    "edits": "Edits in the workspace are accepted. You are asked about the rest, as the rules say.",
    "sandbox": "The sandbox is on: commands run inside it.",
    "all": "Everything is allowed that no rule denies or asks about.",
}
_MODE_NAMES = {"ask": "ask", "edits": "accept edits", "sandbox": "sandbox", "all": "all allowed"}
_PROOF_SECONDS = 15  # The sandbox is tested before its first use.
_SOURCES = {
    "settings": "in the settings",
    "saved": "saved for this project",
    "run": "for this run",
}


def mode_name(state: RunState) -> str:
    """Name the agent's own mode, if it is in one, and the mode of the permissions."""
    return " · ".join(filter(None, (state.agent_mode, _MODE_NAMES[state.permissions.mode])))


async def choose_mode(front: FrontEnd, mode: str) -> bool:
    """Choose a mode of the permissions, and return whether it could be had."""
    state = front.state
    if mode not in state.permissions.modes:
        modes = ", ".join(state.permissions.modes)
        raise WorkshopError(f"'{mode}' is not one of this run's modes: {modes}")
    await front.post(Post("mode", mode))
    front.options = replace(front.options, sandbox=mode == "sandbox", accepts_edits=mode == "edits")
    await until(
        lambda: state.permissions.mode == mode or mode not in state.permissions.modes,
        _PROOF_SECONDS,
    )
    return state.permissions.mode == mode


async def _permission_choices(front: FrontEnd, _: str) -> list[Item]:
    modes = [Item(mode, _MODES[mode]) for mode in front.state.permissions.modes]
    return [Item("revoke", "Take back a saved rule, or what this run was allowed"), *modes]


@COMMANDS.add("List what is allowed, revoke it, or choose a mode", _permission_choices)
async def permissions(front: FrontEnd, text: str) -> None:
    verb, _, named = text.partition(" ")
    mode, rules = front.state.permissions.mode, front.state.permissions.rules
    revocable = [
        Item(rule.rule, _SOURCES[rule.source]) for rule in rules if rule.source != "settings"
    ]
    if (chosen := text.lower()) in _MODES:
        return front.say(_MODES[chosen]) if await choose_mode(front, chosen) else None
    if verb.lower() not in ("", "revoke"):
        raise WorkshopError(
            "Type /permissions to list them, or add revoke, ask, edits or sandbox to it"
        )
    if verb and not (named or revocable):
        raise WorkshopError("There is no saved rule, and nothing was allowed for this run")
    if not named:
        rows = [
            Item(rule.effect, f"{visible(rule.rule)}  ({_SOURCES[rule.source]})") for rule in rules
        ]
        front.show_list(_MODES[mode], rows)
    if not verb:
        if revocable:
            front.say("/permissions revoke takes one back.")
    elif revoked := named.strip() or await front.choose("Revoke", revocable):
        await front.post(Post("revoke", revoked))
        # Later conversations must not get it back from the command line's flags.
        allowed = map(str, permission_rules.parse(front.options.allow))
        front.options = replace(
            front.options,
            allow=tuple(rule for rule in allowed if rule != revoked),
            sandbox=front.options.sandbox and revoked != "sandbox",
        )
        front.say(f"Revoked {revoked}")
