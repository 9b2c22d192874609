"""Where a path really leads, and reading and writing whole files safely."""

import codecs
import fcntl
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workshop.types.errors import WorkshopError
from workshop.util.text import one_line, size

DRAFT = re.compile(r"\.workshop-[0-9a-f]+\.tmp", re.I)  # It matches what `new_draft` names.
_PICTURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}


def new_draft(folder: Path) -> Path:
    """Name a file in `folder` that can be written in full and then renamed over another."""
    return folder / f".workshop-{os.urandom(6).hex()}.tmp"


def open_privately(name: str, flags: int) -> int:
    """As the `opener` of `open`, this makes a new file readable by its owner alone."""
    return os.open(name, flags, 0o600)


def sync_to_disk(descriptor: int) -> None:
    """Make a file outlast a power cut. A Mac's plain fsync stops at the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # Not every file system has it.
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a power cut, where its file system allows that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_to_disk(descriptor)
        finally:
            os.close(descriptor)


def make_lasting_folder(folder: Path, mode: int = 0o777) -> None:
    """Make a folder and those above it, so that they outlast a power cut."""
    if not folder.is_dir():
        if not folder.parent.exists():
            make_lasting_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync_folder(folder.parent)


def write_atomically(path: Path, data: bytes, mode: int = 0o666, *, synced: bool = True) -> None:
    """Replace `path`, or what it links to. An existing file keeps its mode.

    It is on the disk when this returns. A cache can spare itself that wait with `synced=False`.
    """
    path = path.resolve()
    if synced:
        make_lasting_folder(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = new_draft(path.parent)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if synced:
                file.flush()
                sync_to_disk(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode & 0o7777)
        draft.replace(path)
        if synced:
            sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Tell the user of a fault in the body as one in writing `path`."""
    try:
        yield
    except OSError as error:
        raise WorkshopError(f"can't write {path}: {error.strerror}") from None


def read_limited(path: Path, limit: int) -> bytes:
    """Return the file's bytes, or raise if there are more than `limit`."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise WorkshopError(f"can't read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise WorkshopError(f"{path} is over the limit of {size(limit)}; use a part of it")
    return data


def read_regular(path: Path, limit: int, if_large: str) -> bytes:
    """Read a file that anyone may have put there. The caller adds the place to an error."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise WorkshopError("this is not a regular file; rename or remove it")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
        why = "this link leads nowhere; fix or remove it" if is_dangling else error.strerror
        raise WorkshopError(f"cannot be read: {why}") from None
    if len(data) > limit:
        raise WorkshopError(f"the file is over {size(limit)}; {if_large}")
    return data


def sha256(data: bytes | bytearray | str) -> str:
    """Return the digest in hex. Many are stored, and name files, so this must never change."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def file_digest(path: str | Path) -> str | None:
    """Return the file's SHA-256, or None if it can't be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            digest = hashlib.sha256()  # `hashlib.file_digest` fills 256 KiB for the smallest file.
            while block := file.read(2**16):
                digest.update(block)
            return digest.hexdigest()
    except OSError:
        return None


def known_encoding(name: str | None) -> str | None:
    """Return Python's name for the encoding that a user has named."""
    if not name:
        return None
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise WorkshopError(
            f"'{one_line(name)}' is not an encoding; try one such as utf-8, cp1252, gbk or cp932"
        ) from None
    return codecs.lookup(name).name


def too_long(what: str, limit: int, advice: str = "send a part of it") -> WorkshopError:
    return WorkshopError(
        f"{what} is over the limit of {size(limit)}; {advice}, "
        "or raise text_bytes under [limits] in workshop.toml"
    )


def image_type(data: bytes) -> str | None:
    """Return the media type, if `data` is a picture in a format that models take."""
    return next((name for name, start in _PICTURES.items() if re.match(start, data, re.S)), None)


def real_path(path: str | os.PathLike[str]) -> Path:
    """Resolve every link in `path`. Unlike `Path.resolve`, this accepts a loop of links."""
    return Path(os.path.realpath(path))


def is_within(path: Path, *folders: Path) -> bool:
    """Say whether `path` is in one of the folders, once the links in both are resolved."""
    return any(map(real_path(path).is_relative_to, map(real_path, folders)))


def is_ordinary_file_in(path: Path, *folders: Path) -> bool:
    """Say whether `path` is in one of the folders, and not in a `.git` there.

    Git's own files hold credentials, and name programs that git will run.
    """
    real = os.path.join(os.path.realpath(path), "")  # Text is much quicker than a Path here.
    for folder in folders:
        if real.startswith(start := os.path.join(os.path.realpath(folder), "")):
            return not passes_through_git(Path(real.removeprefix(start)))
    return False


def passes_through_git(path: Path) -> bool:
    return ".git" in (part.lower() for part in path.parts)


def shortened(path: Path, folder: str | Path) -> Path:
    """Return `path` relative to `folder` if it is in there, and otherwise as it is."""
    return path.relative_to(folder) if path.is_relative_to(folder) else path
