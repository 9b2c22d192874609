"""What a line of input does: it runs a command, gives an answer, or is sent as a message."""

from collections.abc import Callable, Sequence
from functools import partial

from workshop.events import ApprovalRequested, QuestionAsked
from workshop.frontends import commands
from workshop.frontends.commands.built_in import choose_mode
from workshop.frontends.commands.front_end import until, until_started
from workshop.frontends.terminal import asking, cards, conversation
from workshop.frontends.terminal.asking import Asked
from workshop.frontends.terminal.commands import Terminal
from workshop.frontends.terminal.conversation import Conversation
from workshop.frontends.terminal.tabs import AFTER_THE_END, Tabs
from workshop.types.errors import WorkshopError
from workshop.types.options import Post, approval_answer
from workshop.types.state import RunState


async def submit(
    tabs: Tabs,
    line: str,
    *,
    queue: bool = False,
    asked: Asked | None = None,
    files: Sequence[str] = (),
    is_text: bool = False,
) -> None:
    """Act on a line. If that fails, say why and hand the line back.

    `asked` is what was asked on screen when the line was begun. It can answer no other. `files`
    go with it if it is for the agent. With `is_text` it is no command, however it begins.
    """
    async with tabs.input_lock:
        if line.startswith("/"):
            await until_started(tabs.current.state, tabs.current.opened)
        command = commands.parse(line, Terminal(tabs))
        own = conversation.SHELL_LINE.fullmatch(line)
        if is_text or (isinstance(asked, QuestionAsked) and line.strip() in asked.choices):
            command = own = None
        try:
            if command:
                if post := await commands.run(*command, Terminal(tabs)):
                    send = partial(_send, tabs.current, post, files)
                    _after_shell_command(tabs.current, line, send)
            elif own:
                release = partial(_release, tabs.current)
                start = partial(tabs.current.shell_commands.start, own, then=release)
                _after_shell_command(tabs.current, line, start)
            elif isinstance(asked, QuestionAsked) and line.strip() and not queue:
                _answer(tabs.current, asked, line)
            elif (
                isinstance(asked, ApprovalRequested)
                and not queue
                and (answer := approval_answer(line))
            ):
                if asked is tabs.current.state.approval:
                    tabs.current.post(Post("approval", answer, name=asked.approval))
            else:
                post = Post("queue" if queue else "message", line)
                _after_shell_command(tabs.current, line, partial(_send, tabs.current, post, files))
        except WorkshopError as error:
            tabs.current.view.tell(cards.error, error.in_shell)
            if not command or command[1]:
                tabs.current.handed_back.append(line)
    tabs.changed()


async def next_mode(tabs: Tabs) -> None:
    """Step through the modes of the permissions, then the agent's own, and then start over."""
    async with tabs.input_lock:
        await until_started(tabs.current.state, tabs.current.opened)
        conversation, state = tabs.current, tabs.current.state
        try:
            await _step(Terminal(tabs), state, can_command=conversation.is_ready)
        except WorkshopError as error:
            conversation.view.tell(cards.error, error.in_shell)
    tabs.changed()


async def _step(front: Terminal, state: RunState, *, can_command: bool) -> None:
    if state.finished:
        raise WorkshopError(f"This run has ended. {AFTER_THE_END}")
    # An agent takes commands only between turns, so its modes can't begin or end during one.
    own = state.agent_modes if can_command and not state.is_busy else []
    if (current := state.agent_mode) in state.agent_modes:
        if not own:
            return front.say(f"The agent can leave {current} mode when this turn has ended.")
        await _switch_own(front, current, "")
        own = own[own.index(current) + 1 :]
    else:
        modes = state.permissions.modes
        for mode in modes[modes.index(state.permissions.mode) + 1 :]:
            if await choose_mode(front, mode):
                return
    if own:
        await _switch_own(front, own[0], own[0])
    else:
        await choose_mode(front, state.permissions.modes[0])


async def _switch_own(front: Terminal, command: str, wanted: str) -> None:
    await front.post(Post("command", name=command))
    await until(lambda: front.state.agent_mode == wanted and not front.state.is_busy)


def _answer(conversation: Conversation, asked: QuestionAsked, line: str) -> None:
    if conversation.state.questions.get(asked.question) is not asked:
        raise WorkshopError("That question is no longer open")
    try:
        answer = asking.read_answer(asked, line.strip())
    except WorkshopError:
        conversation.misanswered = asked
        raise
    conversation.post(Post("answer", answer, name=asked.question))


def _after_shell_command(conversation: Conversation, line: str, act: Callable[[], None]) -> None:
    """Call `act` now, or once the running shell command ends, since `line` may be about it."""
    if not conversation.shell_commands.is_running:
        act()
    elif line.strip():
        conversation.shell_commands.held.append((line, act))


def _release(conversation: Conversation) -> None:
    """Act on the lines that waited for a command. If that was stopped, hand them back."""
    shell = conversation.shell_commands
    while shell.held and not shell.is_running:
        line, act = shell.held.pop(0)
        try:
            if not shell.was_stopped:
                act()
                continue
        except WorkshopError as error:
            conversation.view.tell(cards.error, error.in_shell)
        conversation.handed_back.append(line)


def _send(conversation: Conversation, post: Post, mentioned: Sequence[str]) -> None:
    """Post a message or a command, with the files and the shell output that wait for one."""
    if post.text.strip() or post.name or conversation.attachments:
        if conversation.finished.done():
            raise WorkshopError(f"This run has ended. {AFTER_THE_END}")
        files = tuple(dict.fromkeys([*conversation.attachments, *mentioned]))
        text = conversation.shell_commands.with_output(post.text)
        conversation.post(Post(post.kind, text, post.name, files))
        conversation.attachments.clear()
        conversation.shell_commands.unsent.clear()
