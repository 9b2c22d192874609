"""How Workshop introduces itself to the servers and sites that its tools reach."""

import functools
from importlib.metadata import distributions


@functools.cache
def version() -> str:
    return next((found.version for found in distributions(name="workshop")), "unknown")


def user_agent(contact: str | None) -> str:
    """Make the User-Agent header. `contact` is the user's own, for a site's owner to write to."""
    return f"Workshop/{version()} (AI agent{f'; {contact}' if contact else ''})"
