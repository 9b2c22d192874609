"""`Workshop`, the asynchronous Python API. The command line starts its runs through it too."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from msgspec import Struct
from msgspec.structs import replace

from workshop.agentfile.arguments import check_args
from workshop.config import permission_rules
from workshop.engine import Engine, Run
from workshop.types.errors import WorkshopError, closest, did_you_mean
from workshop.types.options import (
    BatchStart,
    CompareStart,
    Fork,
    Launch,
    Opening,
    Options,
    Post,
    Resume,
    Start,
    answer_text,
)
from workshop.types.records import Progress
from workshop.types.results import BatchResult
from workshop.types.spending import Budget, checked_budget
from workshop.util.files import known_encoding

if TYPE_CHECKING:
    from workshop.batches import Batch
    from workshop.types.results import Comparison

FilePath = str | os.PathLike[str]
Rows = FilePath | Iterable[Mapping[str, object] | str]


class RowFlags(TypedDict, total=False):
    """The options that mean for each row of a batch what they mean for one run.

    Each is passed on by its name to `Options`, which has its meaning and its default.
    """

    model: str | None
    roles: Mapping[str, str]
    allow: str | Iterable[str]
    budget: Budget | None  # tokens, or dollars such as "$2"
    sandbox: bool
    encoding: str | None  # of attached files, of `input` and of a batch's rows
    store: FilePath | None
    queue: bool
    park: bool
    reload: bool
    unknown: Literal["redo", "skip"] | None
    stale: Literal["redo", "keep"] | None
    tools: Sequence[Callable[..., Any]]


class Flags(RowFlags, total=False):
    """The flags of `run`, `resume` and `fork`, by the command's names, and a few for Python."""

    attach: FilePath | Iterable[FilePath]  # files that go with the first message
    output: FilePath | None
    detach: bool
    redo: bool
    messages: Iterable[str]  # further messages, each a turn of its own
    attended: bool  # The caller sends messages and answers approvals, until `end_input`.
    more_input: bool  # The caller sends messages, but approves nothing.
    answers_approvals: bool  # The caller answers approvals, but sends no messages.
    require_model: bool  # True unless it is given.


class BatchFlags(RowFlags, total=False):
    """The flags of `batch`, by the command's names."""

    text: str | None  # the column that is the message
    sheet: str | None
    args: Mapping[str, object]
    name: str | None
    jobs: int | None
    retry_failed: bool
    max_failures: int | None
    expected: str | None  # the column that scores the results, or COLUMN=FIELD
    judge: str | None


class CompareFlags(TypedDict, total=False):
    """The flags of `compare`, by the command's names."""

    agent: str | None  # a name or a path, as `judge` is
    expected: str | None
    judge: str | None
    jobs: int | None
    output: FilePath | None
    model: str | None
    roles: Mapping[str, str]
    allow: str | Iterable[str]  # for new reads of the outside
    budget: Budget | None
    tools: Sequence[Callable[..., Any]]


FLAGS = Flags.__annotations__.keys()


class Workshop:
    """The agents, settings and runs of one folder. Use it on one event loop, and close it."""

    def __init__(self, folder: FilePath | None = None) -> None:
        if folder is not None and not os.path.isdir(folder):
            raise WorkshopError(f"{os.fspath(folder)} is not a folder")
        self.engine = Engine(None if folder is None else Path(folder))
        self._is_closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Interrupt the runs that are under way in this process. They can be resumed later."""
        self._is_closed = True
        await self.engine.close()

    async def start(
        self,
        agent: FilePath,
        text: str = "",
        *,
        args: Mapping[str, object] | None = None,
        name: str | None = None,
        input: FilePath | None = None,
        **flags: Unpack[Flags],
    ) -> Run:
        """Start an agent, given by its name or by the path of its file."""
        start = Start(os.fspath(agent), True, dict(args or {}), name, self._path(input))
        return await self._launch(start, text, flags)

    async def resume(
        self, run: str, text: str = "", *, moved_to: FilePath | None = None, **flags: Unpack[Flags]
    ) -> Run:
        """Resume a run, given by its name or its id. `moved_to` is the flag --folder."""
        return await self._launch(Resume(run, self._path(moved_to)), text, flags)

    async def answer(
        self, run: str, answer: str | bool, *, to: str | None = None, **flags: Unpack[Flags]
    ) -> Run:
        """Answer what a run waits for, so that it continues. `to` is the id of one of its waits."""
        text = answer_text(answer)
        if (record := self.engine.find(run)).is_batch and record.outcome.waits:
            raise WorkshopError(
                f"{record.label} is a batch; repeat its call with stale='redo' or stale='keep'"
            )
        if record.status != "running":
            if flags.get("detach"):  # In the background it continues as it was.
                flags.setdefault("attended", record.outcome.attended)
            return await self._launch(Resume(run, answer=text, answer_to=to), "", flags)
        await self.engine.post(run, Post("answer", text, to or ""))
        return await self.attach(run)

    async def fork(
        self, run: str, text: str = "", *, at: int, name: str | None = None, **flags: Unpack[Flags]
    ) -> Run:
        """Start a new run from just before the `at`th message of another."""
        return await self._launch(Fork(run, at, name), text, flags)

    async def batch(
        self,
        agent: FilePath,
        rows: Rows,
        *,
        output: FilePath,
        on_progress: Callable[[Progress], object] | None = None,
        **flags: Unpack[BatchFlags],
    ) -> BatchResult:
        """Run an agent on each row of a table. The same call again resumes the batch."""
        batch = await self.open_batch(agent, rows, output=output, **flags)
        return await batch.finish(on_progress or (lambda _: None))

    async def open_batch(
        self, agent: FilePath, rows: Rows, *, output: FilePath, **flags: Unpack[BatchFlags]
    ) -> "Batch":
        """Open a batch without waiting for it, for a front end that shows its progress."""
        _check_names(flags, BatchFlags, "a batch")
        from workshop.batches import open_batch

        start = BatchStart(
            os.fspath(agent),
            self._located(rows) if isinstance(rows, str | os.PathLike) else rows,
            self._located(output),
            **_fields_of(BatchStart, {**flags, "args": dict(flags.get("args", {}))}),
        )
        check_args(start.args, self.engine.config.limits.text_bytes)
        return await open_batch(self.engine, start, self._options(flags))

    async def compare(
        self,
        *baselines: str,
        on_progress: Callable[[Progress], object] | None = None,
        **flags: Unpack[CompareFlags],
    ) -> "Comparison":
        """Run today's agent over the inputs of a batch or of some runs, with no side effects."""
        from workshop.batches.baselines import open_comparison
        from workshop.views import comparison

        _check_names(flags, CompareFlags, "a comparison")
        if output := self._path(flags.pop("output", None)):
            comparison.check_output(output)
        start = CompareStart(baselines, **_fields_of(CompareStart, flags))
        batch = await open_comparison(self.engine, start, self._options(flags))
        found = await batch.compare(on_progress or (lambda _: None))
        if output:
            comparison.save(found, output)
        return found

    async def attach(self, run: str) -> Run:
        """Follow a run from its start, whether it is running elsewhere or has ended."""
        followed = self.engine.attach(run)
        followed.begin()
        return followed

    async def replay(
        self, run: FilePath, *, agent: FilePath | None = None, loose: bool = False
    ) -> int:
        """Check an agent against a run or an exported file, and raise at the first difference.

        It needs no model and has no side effect. Returns how many requests matched.
        """
        file = self.engine.config.workspace / run
        source = file if os.path.isfile(file) or file.suffix.lower() == ".jsonl" else str(run)
        today = None if agent is None else os.fspath(agent)
        return await self.engine.replay(source, today, loose=loose)

    async def _launch(self, launch: Launch, text: str, flags: Flags) -> Run:
        _check(text, flags)
        options = self._options(flags)
        files = tuple(str(self._path(file)) for file in _as_strings(flags.get("attach", ())))
        opening = Opening(text, files, _as_strings(flags.get("messages", ())))
        open_run = self.engine.detach if flags.get("detach") else self.engine.open
        run = await open_run(launch, options, opening)
        run.begin()
        return run

    def _options(self, flags: Mapping[str, Any]) -> Options:
        if self._is_closed:
            raise WorkshopError("this Workshop is closed; start runs inside its `async with` block")
        if flags.get("unknown") not in (None, "redo", "skip"):
            raise WorkshopError("a call of unknown outcome is met with 'redo' or 'skip'")
        if flags.get("stale") not in (None, "redo", "keep"):
            raise WorkshopError("a stale call is met with 'redo' or 'keep'")
        permission_rules.parse(_as_strings(flags.get("allow", ())))  # before a run is made for it
        return replace(
            Options(**_fields_of(Options, flags)),
            roles=dict(flags.get("roles", {})),
            allow=_as_strings(flags.get("allow", ())),
            budget=None if (budget := flags.get("budget")) is None else checked_budget(budget),
            store=self._path(flags.get("store")),
            output=self._path(flags.get("output")),
            tools=tuple(flags.get("tools", ())),
            encoding=known_encoding(flags.get("encoding")),
            require_model=flags.get("require_model", True),
        )

    def _path(self, path: FilePath | None) -> Path | None:
        return None if path is None else self._located(path)

    def _located(self, path: FilePath) -> Path:
        """A relative path starts at this folder. It stays short if that is the working folder."""
        folder, given = self.engine.config.workspace, Path(path).expanduser()
        return given if os.path.samefile(folder, ".") else folder / given


def _fields_of(kind: type[Struct], flags: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in kind.__struct_fields__}


def _as_strings(given: FilePath | Iterable[FilePath]) -> tuple[str, ...]:
    """Accept one string or path, or any number of them."""
    values = [given] if isinstance(given, str | os.PathLike) else given
    return tuple(os.fspath(value) for value in values)


def _check_names(flags: Mapping[str, object], known: type, what: str) -> None:
    for name in flags.keys() - known.__annotations__:
        hint = did_you_mean(name, known.__annotations__)
        raise TypeError(f"'{name}' is not an option of {what}{hint}")


def _check(text: str, flags: Flags) -> None:
    for name in flags:
        if name not in FLAGS:
            close = closest(name, [*FLAGS, "args", "name"])
            advice = f"did you mean '{close}'?" if close else "an agent's own go in args={...}"
            raise TypeError(f"'{name}' is not an option here; {advice}")
    if not isinstance(text, str):
        raise TypeError(f"the text must be a str, not {type(text).__name__}; data goes in args=")
