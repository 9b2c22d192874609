"""Makes a PDF, a Jupyter notebook or a picture into something that a model can take."""

import errno
import io
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import msgspec
from msgspec import Struct

from workshop.tools.base import ToolError
from workshop.tools.quiet import quiet_logs
from workshop.util.text import printable, size, well_formed

MAX_BYTES, MAX_PAGES, MAX_SECONDS = 64 * 2**20, 5000, 20
NO_TEXT = "it has no text, so it is probably a scan; run OCR on it, or save its pages as pictures"
_MAX_STREAM_BYTES = 8 * 2**20  # once unpacked, since nothing can stop pypdf while it parses one
_SPLIT = "split it, and use a part"

_Lines = str | list[str]

MAX_PICTURE_SIDE = 2000  # Anthropic refuses more once a conversation holds over twenty pictures.
MAX_PICTURE_BYTES = 15 * 2**18  # 5 MiB as base64, past which providers refuse the whole request


def is_pdf(start: bytes) -> bool:
    return start.startswith(b"%PDF-")


def with_heading(number: int, text: str) -> str:
    return f"[Page {number}]\n{text}\n" if text else f"[Page {number} has no text.]\n"


class Pdf:
    def __init__(self, file: io.BufferedIOBase) -> None:
        if file.seek(0, io.SEEK_END) > MAX_BYTES:
            raise OSError(errno.EFBIG, f"it is over the limit of {size(MAX_BYTES)}; {_SPLIT}")
        file.seek(0)
        self._deadline = time.monotonic() + MAX_SECONDS
        data = io.BytesIO(file.read())
        with _explaining():
            from pypdf import PdfReader

            self._pages = PdfReader(data).pages
            self.length = len(self._pages)
        if self.length > MAX_PAGES:
            raise OSError(errno.EFBIG, f"it is over the limit of {MAX_PAGES:,} pages; {_SPLIT}")

    def pages(self, first: int = 1) -> Iterator[tuple[int, str]]:
        """Yield each page's number and text. A page costs nothing until it is asked for."""
        for number in range(first, self.length + 1):
            with _explaining():
                text = self._pages[number - 1].extract_text(visitor_operand_before=self._check_time)
            self._check_time()
            yield number, well_formed(text).replace("\0", "").strip()

    def _check_time(self, *_: object) -> None:
        if time.monotonic() > self._deadline:
            raise OSError(errno.ETIMEDOUT, f"its text takes over {MAX_SECONDS} s to get; {_SPLIT}")


@contextmanager
def _explaining() -> Iterator[None]:
    import pypdf
    from pypdf.errors import FileNotDecryptedError, LimitReachedError

    try:
        with quiet_logs(), pypdf.apply_configuration(zlib_maximum_output_length=_MAX_STREAM_BYTES):
            yield
    except TimeoutError:
        raise
    except FileNotDecryptedError:
        raise OSError(errno.EACCES, "it is encrypted; save a copy with no password") from None
    except LimitReachedError:
        raise OSError(errno.EFBIG, "a part of it is too large; try pdftotext on it") from None
    except Exception:  # A damaged file makes pypdf raise errors of every type.
        raise OSError(errno.EINVAL, "it is a damaged PDF; download or export it again") from None


class _CellOutput(Struct):
    text: _Lines = ""
    data: dict[str, object] = {}  # by media type
    ename: str = ""
    evalue: str = ""


class _Cell(Struct):
    cell_type: str
    source: _Lines
    outputs: list[_CellOutput] = []


class _Notebook(Struct):
    cells: list[_Cell]


def cells(name: str, file: BinaryIO) -> str | None:
    """Return the cells as text, or None if the file is no notebook."""
    if not name.lower().endswith(".ipynb"):
        return None
    try:
        notebook = msgspec.json.decode(file.read(MAX_BYTES).decode("utf-8-sig"), type=_Notebook)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    finally:
        file.seek(0)
    parts = []
    for number, cell in enumerate(notebook.cells, 1):
        parts += [f"[Cell {number}: {cell.cell_type}]", _joined(cell.source)]
        parts += map(_shown, cell.outputs)
    return "".join(part.removesuffix("\n") + "\n" for part in parts if part)


def _shown(output: _CellOutput) -> str:
    if output.ename:
        return printable(f"[Error]\n{output.ename}: {output.evalue}")
    others = ", ".join(kind for kind in output.data if kind != "text/plain")
    heading = f"[Output, without its {others}]" if others else "[Output]"
    return printable(f"{heading}\n{_joined(output.data.get('text/plain', output.text))}")


def _joined(lines: object) -> str:
    return "".join(map(str, lines)) if isinstance(lines, list) else str(lines)


def fitted_picture(name: str, media_type: str, data: bytes) -> tuple[str, bytes]:
    """Return the picture and its media type. One that fits already keeps its bytes."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):
            return _scaled(media_type, data)
    except Image.DecompressionBombError:
        raise ToolError(f"{name} has too many pixels to scale; make a smaller copy") from None
    except Exception:  # Pillow's decoders raise errors of many types.
        if len(data) <= MAX_PICTURE_BYTES:
            return media_type, data  # The provider may be able to read what Pillow can't.
        raise ToolError(
            f"{name} is over {size(MAX_PICTURE_BYTES)} and too damaged to scale; "
            "make a smaller copy"
        ) from None


def _scaled(media_type: str, data: bytes) -> tuple[str, bytes]:
    from PIL import Image, ImageOps

    picture: Image.Image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
    if max(picture.size) <= MAX_PICTURE_SIDE and len(data) <= MAX_PICTURE_BYTES:
        return media_type, data
    if picture.mode == "I;16":  # Converting it as it is would turn all but the darkest white.
        picture = picture.point(lambda level: level / 256)
    picture = ImageOps.exif_transpose(picture)  # The copy has no tag to say which way is up.
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    # `thumbnail` would round a thin picture's shorter side to nothing.
    scale = min(1, MAX_PICTURE_SIDE / max(picture.size))
    width, height = (max(1, round(side * scale)) for side in picture.size)
    picture = picture.resize((width, height), reducing_gap=2)
    if media_type != "image/jpeg":  # PNG keeps the text of a screenshot sharp.
        picture.save(png := io.BytesIO(), "PNG")
        if png.tell() <= MAX_PICTURE_BYTES:
            return "image/png", png.getvalue()
    on_white = Image.alpha_composite(
        Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
    )
    on_white.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return "image/jpeg", jpeg.getvalue()
