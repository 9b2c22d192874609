"""Sorts a server's complaints into overflows, retryable errors and final ones."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from workshop.errors import Failure
from workshop.providers.base import Overflow, ProviderError, Rejected

_OVERFLOW = (
    r"(?i)prompt is too long|input is too long|context_length_exceeded|exceed_context_size"
    r"|maximum (context|prompt) length|exceeds? (the )?(available |model's )?context"
    r"|input token count.{0,40}exceeds|greater than the context length"
    r"|prompt sequence length is greater|request_too_large|input exceeds the maximum length"
)
_RETRYABLE = r"(?i)overloaded|rate.?limit|server.?error|api_error|time.?out|unavailable"


def is_overflow(complaint: str) -> bool:
    return bool(re.search(_OVERFLOW, complaint))


def from_status(status: int, body: str, headers: Mapping[str, str], key_variable: str) -> Failure:
    """Make the error for a response whose status is not a success."""
    try:
        words, codes = _read(json.loads(body))
    except ValueError:
        title = re.search(r"<title>([^<]*)", body, re.IGNORECASE)
        words, codes = title[1] if title else body, ""
    message = f"{words.strip() or 'the server gave no reason'} (HTTP {status})"
    if status != 429 and is_overflow(f"{words} {codes}"):
        return Overflow(message)
    if status in (400, 422):
        return Rejected(message)
    if status == 401:
        message += (
            f"; check {key_variable}" if key_variable else "; give the provider an api_key_env"
        )
    elif status == 404:
        message += "; check the address and the model's name (`workshop models` lists them)"
    elif 300 <= status < 400:
        message = f"the server redirects to {headers.get('location')}; correct the base_url"
    retryable = status in (408, 409, 429) or (status >= 500 and status != 501)
    return ProviderError(
        message,
        retryable=retryable and "insufficient_quota" not in codes,
        wait=_retry_after(headers),
    )


def from_event(event: Any) -> Failure:
    """Make the error for a fault that came inside a response whose status was 200."""
    words, codes = _read(event)
    if is_overflow(f"{words} {codes}"):
        return Overflow(words)
    retryable = re.search(_RETRYABLE, f"{words} {codes}") or re.search(r"\b(429|5\d\d)\b", codes)
    return ProviderError(words, retryable=bool(retryable))


def _read(error: Any) -> tuple[str, str]:
    """Return the message and the codes, from any of the shapes that servers use."""
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    if not isinstance(error, dict):
        return str(error), ""
    words = str(error.get("message") or error.get("detail") or json.dumps(error))
    if isinstance(more := error.get("metadata"), dict) and more.get("raw"):
        words += f": {more['raw']}"  # OpenRouter keeps the upstream's words here.
    if error.get("param") and str(error["param"]) not in words:
        words += f" [{error['param']}]"
    return words, f"{error.get('type')} {error.get('code')}"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) / scale
    try:
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return None
