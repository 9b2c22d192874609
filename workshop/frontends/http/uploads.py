"""Receives the files that a page sends with a message."""

from typing import Annotated

from msgspec import Meta, field

from workshop.frontends.http.bodies import Body


class Upload(Body):
    name: Annotated[str, Meta(pattern=r"^[^/\x00]{1,255}\Z")]
    data: bytes  # JSON carries it as base64


class WithUploads(Body):
    uploads: Annotated[list[Upload], Meta(max_length=50)] = field(default_factory=list)


def upload_bytes(limit: int) -> int:
    """Return how many bytes of files fit in a request of `limit` bytes, as base64."""
    return limit * 3 // 4
