"""What the clouds' adapters share: each leaves addresses and signing in to the SDK's client."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from workshop import threads
from workshop.providers.base import ProviderError

_CREDENTIAL_LIBRARIES = ("botocore", "google", "azure")


@contextlib.contextmanager
def explaining_credentials(advice: str) -> Iterator[None]:
    """Say what to try when a cloud's library finds no credentials, or can't renew them."""
    try:
        yield
    except Exception as error:
        # Anthropic's SDK raises a plain RuntimeError where the library finds nothing.
        is_from_library = type(error).__module__.startswith(_CREDENTIAL_LIBRARIES)
        if not (is_from_library or type(error) is RuntimeError):
            raise
        reason = str(error).partition("\n")[0]
        raise ProviderError(f"cannot sign in ({reason}); {advice}") from None


def entra_tokens(scope: str) -> Callable[[], Awaitable[str]]:
    """Return a source of Microsoft Entra tokens. Its library blocks, so it runs on a thread."""
    provider: Any = None

    def token() -> str:
        nonlocal provider
        with threads.importing:
            from azure.identity import DefaultAzureCredential, get_bearer_token_provider

            provider = provider or get_bearer_token_provider(DefaultAzureCredential(), scope)
        return str(provider())

    return partial(threads.on_thread, token)
