"""How Workshop introduces itself to the servers and sites that its tools reach."""

import functools
from importlib.metadata import distributions


@functools.cache
def version() -> str:
    return next((found.version for found in distributions(name="workshop")), "unknown")


def user_agent(contact: str | None) -> str:
    """The contact is the user's own, since it is they whom a site's owner would want to reach."""
    return f"Workshop/{version()} (AI agent{f'; {contact}' if contact else ''})"
