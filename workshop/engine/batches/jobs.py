"""Decides what each row gives the agent, and so which run is that row's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from msgspec import Struct

from workshop.agentfile import Agent
from workshop.batch_records import BatchState
from workshop.engine.new_run import run_id
from workshop.errors import Code, WorkshopError, did_you_mean
from workshop.files import file_digest
from workshop.tables import Row, Table, cell_text, column_key
from workshop.text import one_line, to_json

_USUAL_TEXT = "text"  # A column of this name is the message, unless --text names another.


class Job(Struct, frozen=True, array_like=True):
    id: str  # of its run
    key: str
    row: Row
    args: dict[str, object]
    text: str
    file: str | None = None  # to attach


class JobMaker:
    """Makes a job of each row, keyed by its input and by how many earlier rows had the same."""

    def __init__(self, batch: str, state: BatchState, agent: Agent, table: Table) -> None:
        self._batch, self._state, self._agent, self._table = batch, state, agent, table
        self._args = {column_key(name): name for name in agent.args or {}}
        self._key_of = cache(column_key)
        self._seen = Counter[str]()
        self._has_text = False
        self.columns: dict[str, None] = {}  # in the order in which they were met

    def jobs(self) -> Iterator[Job]:
        """Yield a job for each row, then raise if the whole table does not fit the agent."""
        yield from map(self._job, self._table.rows)
        self._check(list(self.columns))

    def _job(self, row: Row) -> Job:
        self.columns |= dict.fromkeys(row.cells)
        cells = {self._key_of(column): value for column, value in row.cells.items()}
        text, file, content = "", None, None
        if folder := self._table.folder:
            cells["file"] = path = str(folder / cells["file"])
            file = None if "file" in self._args else path
            content, self._has_text = [row.cells["file"], file_digest(path)], True
        elif (key := self._text_key(list(cells))) in cells:
            text, self._has_text = cell_text(cells[key]), True
        args = self._state.args | {
            name: self._as_arg(name, cells[key])
            for key, name in self._args.items()
            if cells.get(key) not in (None, "")
        }
        given = to_json([sorted(args.items()), text, content])
        digest = run_id(given)
        self._seen[digest] += 1
        key = f"{self._batch}/{digest}/{self._seen[digest]}"
        return Job(run_id(key), key, row, args, text, file)

    def _as_arg(self, name: str, value: object) -> object:
        is_text = self._agent.args and self._agent.args[name].type == "string"
        return cell_text(value) if is_text else value

    def _text_key(self, keys: Sequence[str]) -> str:
        if self._state.text:
            return self._key_of(self._state.text)
        key = keys[0] if len(keys) == 1 else _USUAL_TEXT
        return "" if key in self._args else key

    def _check(self, columns: list[str]) -> None:
        table, agent, text = self._table.name, self._agent, self._state.text
        if not self._seen:
            raise WorkshopError(f"{table} has no rows; a table's first line is its header")
        has = f"it has: {one_line(', '.join(columns), 200)}"
        if text and (self._table.folder or not self._has_text):
            hint = did_you_mean(text, columns) or f"; {has}"
            raise WorkshopError(f"{table} has no column '{one_line(text)}'{hint}")
        keys = set(map(column_key, columns))
        if not self._has_text and keys.isdisjoint(self._args):
            takes = f", and its args are: {', '.join(agent.args)}" if agent.args else ""
            raise WorkshopError(
                f"no column of {table} would reach {agent.stem}; name the message with "
                f"--text COLUMN ({has}{takes})",
                code=Code.BAD_ARGUMENTS,
            )
        lacking = list(self._required(keys | set(map(column_key, self._state.args))))
        if lacking and not self._has_text:  # A message may fill an arg, or be taken apart.
            raise WorkshopError(
                f"{agent.stem} needs the arg '{lacking[0]}', and {table} has no such column "
                f"({has}); rename one, or give every row the same with --arg {lacking[0]}=VALUE",
                code=Code.BAD_ARGUMENTS,
            )

    def _required(self, given: set[str]) -> Iterable[str]:
        for name, arg in (self._agent.args or {}).items():
            if not arg.optional and arg.default is None and column_key(name) not in given:
                yield name


def wanted_columns(state: BatchState, agent: Agent) -> list[str]:
    return [state.text or _USUAL_TEXT, *(agent.args or {})]
