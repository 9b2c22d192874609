"""What the table bundled with `genai-prices` says of a model. Nothing is fetched.

The package is slow to import, so each answer is kept in the data folder until it is upgraded.
"""

import contextlib
import os
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

from workshop import threads
from workshop.files import write_atomically
from workshop.providers.endpoints import Endpoint


class KnownModel(Struct, frozen=True):
    """A row of the table. A model that is not there has an empty one."""

    context: int | None = None


class _Cache(Struct):
    edition: str
    models: dict[str, KnownModel] = {}


class KnownModels:
    def __init__(self, data: Path) -> None:
        self._file = data / "known-models.json"
        self._cache: _Cache | None = None

    async def find(self, endpoint: Endpoint, name: str) -> KnownModel:
        """Look a model up under its provider, or else under whoever owns the server's address."""
        if not (endpoint.listed_as or endpoint.url.startswith("https:")):
            return KnownModel()  # A local server's window is a setting of that server.
        cache = self._cache = self._cache or self._read()
        key = f"{endpoint.listed_as or endpoint.host} {name}"
        if key not in cache.models:
            cache.models[key] = await threads.on_thread(_look_up, endpoint, name)
            with contextlib.suppress(OSError):  # The next process will look it up again.
                write_atomically(self._file, msgspec.json.encode(cache))
        return cache.models[key]

    def _read(self) -> _Cache:
        edition = _edition()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            cache = msgspec.json.decode(self._file.read_bytes(), type=_Cache)
            if cache.edition == edition:
                return cache
        return _Cache(edition)


def _edition() -> str:
    """Name the installed table and the fields taken from it. Package metadata is slow to read."""
    spec = find_spec("genai_prices")
    installed = os.stat(spec.origin).st_mtime_ns if spec and spec.origin else 0
    return f"{installed} {' '.join(KnownModel.__struct_fields__)}"


def _look_up(endpoint: Endpoint, name: str) -> KnownModel:
    with threads.importing:
        from genai_prices.data_snapshot import get_snapshot

        table = get_snapshot()
    try:
        provider_id, url = endpoint.listed_as or None, f"https://{endpoint.host}/"
        _, model = table.find_provider_model(name, None, provider_id, url)
    except LookupError:
        return KnownModel()
    return KnownModel(model.context_window)
