"""Resolves the paths that a model names, and asks before one outside the workspace is read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from workshop.errors import did_you_mean
from workshop.tools.base import Approval, Context, ToolError


class Place(Struct, frozen=True):
    name: str  # as the model gave it
    real: Path  # with links resolved
    is_outside: bool

    @classmethod
    def of(cls, name: str, context: Context) -> "Place":
        if "\0" in name:
            raise ToolError("a path can't hold a NUL character")
        real = Path(os.path.realpath(context.folder / os.path.expanduser(name)))
        return cls(name or ".", real, not context.is_inside(real))

    @classmethod
    async def to_read(cls, tool: str, name: str, context: Context) -> "Place":
        place = cls.of(name, context)
        if place.is_outside:
            # The model sees the summary in a refusal, so where a link leads goes in the preview.
            summary = f"{tool} {place.name} (outside the workspace)"
            await context.approve(Approval(tool, summary, str(place.real), has_effects=False))
            place.check_unmoved(context)
        return place

    def check_unmoved(self, context: Context) -> None:
        if Place.of(self.name, context).real != self.real:
            raise ToolError(f"{self.name} leads somewhere else than when it was approved; retry")

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turns the system's errors into ones for the model."""
        try:
            yield
        except FileNotFoundError:
            raise ToolError(f"{self.name} does not exist{self._near_miss()}") from None
        except OSError as error:
            raise ToolError(f"can't {verb} {self.name}: {error.strerror}") from None

    def _near_miss(self) -> str:
        with suppress(OSError):
            if not self.is_outside:  # one approved path is no leave to list its neighbours
                return did_you_mean(self.real.name, os.listdir(self.real.parent)[:2000])
        return ""
