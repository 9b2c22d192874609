"""Shows a Jupyter notebook as its cells, without the JSON and the encoded plots."""

from typing import BinaryIO

import msgspec
from msgspec import Struct

from workshop.text import printable

_MAX_BYTES = 64 * 2**20
_Lines = str | list[str]


class _Output(Struct):
    text: _Lines = ""
    data: dict[str, object] = {}  # by media type
    ename: str = ""
    evalue: str = ""


class _Cell(Struct):
    cell_type: str
    source: _Lines
    outputs: list[_Output] = []


class _Notebook(Struct):
    cells: list[_Cell]


def cells(name: str, file: BinaryIO) -> str | None:
    """Return the cells as text, or None if the file is no notebook."""
    if not name.lower().endswith(".ipynb"):
        return None
    try:
        notebook = msgspec.json.decode(file.read(_MAX_BYTES).decode("utf-8-sig"), type=_Notebook)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    finally:
        file.seek(0)
    parts = []
    for number, cell in enumerate(notebook.cells, 1):
        parts += [f"[Cell {number}: {cell.cell_type}]", _joined(cell.source)]
        parts += map(_shown, cell.outputs)
    return "".join(part.removesuffix("\n") + "\n" for part in parts if part)


def _shown(output: _Output) -> str:
    if output.ename:
        return printable(f"[Error]\n{output.ename}: {output.evalue}")
    others = ", ".join(kind for kind in output.data if kind != "text/plain")
    heading = f"[Output, without its {others}]" if others else "[Output]"
    return printable(f"{heading}\n{_joined(output.data.get('text/plain', output.text))}")


def _joined(lines: object) -> str:
    return "".join(map(str, lines)) if isinstance(lines, list) else str(lines)
