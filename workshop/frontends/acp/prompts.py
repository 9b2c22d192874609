"""Turns a prompt's blocks into a message and back, and follows the turn that a prompt begins."""

import asyncio
import base64
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from acp import schema

from workshop import events
from workshop.engine import Run
from workshop.events import Event
from workshop.frontends.intake import Upload, as_files
from workshop.types.errors import Code, Remedy, WorkshopError
from workshop.types.messages import file_block, parse_attachments
from workshop.types.options import Opening, Post
from workshop.util.files import shortened
from workshop.util.text import one_line, well_formed

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


@contextlib.contextmanager
def message_of(blocks: Sequence[Block], folder: Path) -> Iterator[Opening]:
    """Yield a prompt as a message, with its pictures and binary files in a temporary folder.

    The engine attaches files by their paths, so they must stay until it has read them.
    """
    words: list[str] = []
    texts: list[str] = []
    encoded: list[tuple[str, str]] = []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words.append(block.text)
            case schema.ImageContentBlock():
                encoded.append((_name(block.uri or "picture", folder), block.data))
            case schema.ResourceContentBlock():
                words.append(_name(block.uri, folder))
            case schema.EmbeddedResourceContentBlock(resource=resource):
                words.append(name := _name(resource.uri, folder))
                if isinstance(resource, schema.TextResourceContents):
                    label = one_line(name, 200).replace('"', "'")
                    texts.append(file_block(label, resource.text.rstrip()))
                else:
                    encoded.append((name, resource.blob))
            case _:
                raise WorkshopError("a prompt can't hold audio; send its words as text")
    typed = _joined(words) or " ".join(name for name, _ in encoded)
    if not typed:
        raise WorkshopError("the prompt is empty")
    with as_files([_decoded(*pair) for pair in encoded]) as files:
        yield Opening(well_formed("\n\n".join([typed, *texts])), files)


def blocks_of(message: str, pictures: Mapping[str, str]) -> list[Block]:
    """Turn a recorded message into blocks. `pictures` has the `data:` URL for each hash."""
    typed, attached = parse_attachments(message)
    blocks: list[Block] = [schema.TextContentBlock(text=typed)]
    for file in attached:
        if url := pictures.get(file.get("hash", "")):
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            blocks.append(schema.ImageContentBlock(data=data, mime_type=media_type))
        elif file["name"] not in typed:
            blocks.append(schema.TextContentBlock(text=f"\n\n(attached: {file['name']})"))
    return blocks


def _joined(words: list[str]) -> str:
    """Join a prompt's blocks, with a space wherever one is missing.

    Some editors cut a sentence into blocks at each mention, and others send whole ones.
    """
    text = ""
    for word in words:
        is_apart = not text[-1:].strip() or not word[:1].strip() or word[0] in ",.;:?!)"
        text += word if is_apart else f" {word}"
    return text.strip()


def _name(uri: str, folder: Path) -> str:
    """Turn a file's URI into the path that the agent's tools take, with any range of lines."""
    try:
        parts = urlsplit(uri)
    except ValueError:
        return uri
    if parts.scheme != "file":
        return uri
    path = Path(unquote(parts.path))
    name = shortened(path, folder)
    return f"{name}#{parts.fragment}" if parts.fragment else str(name)


def _decoded(name: str, encoded: str) -> Upload:
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        raise WorkshopError(f"the data of {one_line(name)} is not base64") from None
    return Upload(one_line(Path(name).name, 60).strip(".") or "attachment", data)


class Turns:
    """Follows the turns of one run. A turn lasts until the run needs the user again, or ends."""

    def __init__(self, run: Run, warn: Callable[[str], None]) -> None:
        self._run, self._state, self._warn = run, run.state, warn
        self._changed = asyncio.Event()
        self._answered: Event | None = None  # the request or question that the user has answered
        self._failure: events.RoundFailed | None = None  # of the latest round
        self.is_stopping = False  # The run has yet to come to rest after a cancel.
        self._is_cut_off = self._is_cancelled = False

    def begin(self) -> None:
        self._warn_of_failure()
        self._is_cut_off = self._is_cancelled = False

    def post(self, post: Post) -> None:
        answered = self._state.question if post.kind == "answer" else self._state.input_request
        self._run.post(post)
        self._answered = answered

    def cancel(self) -> None:
        self._is_cancelled, self._answered = True, None
        self._run.post(Post("stop"))
        self.is_stopping = not self._is_at_rest
        self._changed.set()

    def watch(self, event: Event) -> None:
        match event:
            case events.RunStarted() | events.UserInput() if self.is_stopping:
                self._run.post(Post("stop"))  # The first came before there was a turn to stop.
            case events.RoundStarted():
                self._warn_of_failure()
            case events.RoundFailed():
                self._warn_of_failure()
                self._failure = event
            case events.AssistantReply(shown=True):
                self._is_cut_off = event.finish_reason == "length"
        self.is_stopping &= not self._is_at_rest
        self._changed.set()

    async def at_rest(self) -> None:
        while not self._is_at_rest:
            self._changed.clear()
            await self._changed.wait()

    def stop_reason(self) -> schema.StopReason:
        """Return why the turn ended. A failure raises, which makes an editor offer a retry."""
        failure, self._failure, finished = self._failure, None, self._state.finished
        if self._is_cancelled or (finished and finished.status in ("cancelled", "interrupted")):
            return "cancelled"
        if finished and finished.error:
            raise WorkshopError(
                finished.error, code=finished.code, remedy=Remedy(hint=finished.shell)
            )
        if failure and failure.shown and not (finished and finished.result):
            raise WorkshopError(failure.message, code=Code.PROVIDER)
        if failure:
            self._warn(failure.message)
        return "max_tokens" if self._is_cut_off else "end_turn"

    @property
    def _is_at_rest(self) -> bool:
        state = self._state
        if state.finished:
            return True
        if state.rounds or state.approvals:
            return False
        asked = state.question or state.input_request
        is_within_turn = state.question or (state.input_request and state.input_request.within_turn)
        if is_within_turn:  # A stop is about to withdraw it.
            return asked is not self._answered and not self._is_cancelled
        return asked is not None and asked is not self._answered and not state.calls

    def _warn_of_failure(self) -> None:
        """Report a failed round as a warning, since the agent has continued after it."""
        if self._failure:
            self._warn(self._failure.message)
        self._failure = None
