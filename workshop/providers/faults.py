"""Reads a server's complaint, and classifies it from one table."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from workshop.providers.base import Overflow, ProviderError, Refusal, Rejected
from workshop.types.errors import Remedy

_PICTURE_FAULT = r"support|valid|exceed|decode|process|unknown variant|too (large|many)"

# The first row that matches decides. So a throttle that speaks of "too many tokens" is no overflow.
_BY_WORDS = (
    (
        Refusal.ACCOUNT,
        r"insufficient.(quota|balance|credit|funds)|credit balance|billing_(hard|not|error)"
        r"|api usage limit|spend(ing)?.(limit|cap)|budget.(has been |limit )?exceeded"
        r"|key limit exceeded|organization.(on.hold|has been disabled)"
        r"|api.key.(is.)?(not valid|invalid|expired)|(invalid|incorrect).(x-)?api.key",
    ),
    (Refusal.TOO_LONG, r"request too large for"),  # It exceeds a whole minute's allowance.
    (Refusal.RATE_LIMIT, r"rate.?limit|too many requests|throttl|resource_exhausted|please wait"),
    (
        Refusal.TOO_LONG,
        r"(prompt|input|conversation|request|payload|entity)( is| was)?.too.(long|large)"
        r"|(exceed|greater than|longer than|larger than|overflow).{0,40}context"
        r"|context.(length|window|size|limit).{0,30}(exceed|is only|is \d)"
        r"|maximum (context|prompt|(allowed )?input) length|range of input length"
        r"|(input|prompt) token count.{0,40}exceeds|reduce the length of the messages"
        r"|exceeded model token limit|token limit exceeded|too many (input )?tokens"
        r"|prompt sequence length is greater"
        r"|(request body|message you submitted was) too (long|large)"
        r"|(prompt|input)( length| tokens?)?[ \d,]*exceeds? (the )?(max|configured limit)"
        r"|longer than the maximum model length|max message tokens|too many total text bytes"
        r"|`inputs` (tokens \+|must have less than)|>= n_ctx|number of tokens \(prompt and"
        r"|(not|n't|cannot|unable to|too (long|large|big) to) fit.{0,40}(context|window|kv.cache)"
        r"|(beyond|over|past|outside|out of|not enough|reached|too (long|large|big) for)"
        r" (the |its |this |your )?(model'?s? )?(max(imum)? )?context\b"
        r"|context.{0,20}(overflow|too (long|large|small|short)|is full|reached|exhausted)"
        r"|(exceed|(greater|longer|larger|more) than|>).{0,40}"
        r"(max.{0,6}(seq(uence)?|model|input|prompt).(len|tokens)|max_position_emb|n(um)?_ctx)"
        r"|(history|messages|sequence|transcript)( is| are)? too (long|large)"
        r"|(上下文|输入|提示词?).{0,20}(超出|超过|过长|超长)|(超出|超过).{0,20}上下文"
        r"|max_tokens must be at least 1, got -",  # The server took the prompt from its window.
    ),
    (
        Refusal.MESSAGE,
        r"content.(filter|policy|management|exists risk)|usage polic|moderation|flagged"
        r"|inappropriate|prohibited.content|invalid_prompt",
    ),
    (
        Refusal.MODEL,
        r"model.{0,80}(not.found|not exist|is retired|decommissioned)|supported (api )?model names"
        r"|(unknown|invalid|no such|not a valid) model",
    ),
    (
        Refusal.PICTURE,
        rf"({_PICTURE_FAULT}).{{0,60}}image|image.{{0,60}}({_PICTURE_FAULT})|multimodal",
    ),
    (
        Refusal.SIGNATURE,
        r"different conversation|invalid .?signature|encrypted.content"
        r"|thinking.{0,40}cannot be modified|reasoning.{0,40}required following item",
    ),
    (Refusal.THINKING, r"reasoning(?!_content)|thinking|\beffort\b"),
    (Refusal.SCHEMA, r"schema|grammar|response_format|structured output|function_declarations"),
    (
        Refusal.OPTION,
        r"(unsupported|unknown|unrecognized).(parameter|value|field|request argument)"
        r"|extra inputs are not permitted",
    ),
)
_BY_STATUS: dict[int | None, Refusal] = {
    400: Refusal.MESSAGE,
    401: Refusal.ACCOUNT,
    402: Refusal.ACCOUNT,
    403: Refusal.ACCOUNT,
    404: Refusal.MODEL,
    413: Refusal.TOO_LONG,
    422: Refusal.MESSAGE,
    429: Refusal.RATE_LIMIT,
}
# Gemini and OpenRouter word a quota for the day, or a plan that has none, like any rate limit.
_QUOTA_GONE = r'"quotaId":\s*"[^"]*PerDay|\blimit: 0(?!\.?\d)|free-models-per-day'
_RETRYABLE = r"(?i)overloaded|server.?error|api_error|time.?out|unavailable"
_MOST_SEARCHED = 50_000  # Some servers quote the whole request after their complaint.
_UNITS = {
    0.001: "ms millisecond",
    1: "s sec second",
    60: "m min minute",
    3600: "h hr hour",
    86400: "d day",
}
_SECONDS = {unit: seconds for seconds, units in _UNITS.items() for unit in units.split()}
_DURATION = rf"(\d+(?:\.\d+)?) ?({'|'.join(_SECONDS)})s?(?![a-z])"


def classify(complaint: str, status: int | None = None) -> Refusal | None:
    """Tell what a server has refused. None means that the fault is its own, or is not known."""
    complaint = complaint[:_MOST_SEARCHED]
    rows = (refusal for refusal, words in _BY_WORDS if re.search(words, complaint, re.IGNORECASE))
    said = next(rows, None)
    if status in (401, 402):
        return Refusal.ACCOUNT
    if status == 429:
        is_lasting = said is Refusal.ACCOUNT or "request too large for" in complaint.lower()
        return said if is_lasting else Refusal.RATE_LIMIT
    if _is_servers_fault(status) and said not in (Refusal.TOO_LONG, Refusal.RATE_LIMIT):
        return said if "not support" in complaint else None  # Some refuse with status 500.
    return said or _BY_STATUS.get(status)


def from_status(
    status: int, body: str, headers: Mapping[str, str], key_advice: tuple[str, str], url: str = ""
) -> ProviderError:
    """Make the error for a response whose status is not a success."""
    try:
        words, codes = _read(json.loads(body))
    except (ValueError, RecursionError):
        title = re.search(r"<title>([^<]*)", body, re.IGNORECASE)
        words, codes = title[1] if title else body, ""
    message = f"{words.strip() or 'the server gave no reason'} (HTTP {status})"
    refusal = classify(f"{words} {codes}", status)
    if status == 429 and re.search(_QUOTA_GONE, body):
        refusal = Refusal.ACCOUNT
    shell = ""
    if status == 401 or (refusal is Refusal.ACCOUNT and re.search(r"(?i)api.key", words)):
        advice, shell = key_advice
        message += f"; {advice}"
    elif refusal is Refusal.MODEL:
        message += "; check the address and the model's name"
    elif 300 <= status < 400:
        message = f"the server redirects to {headers.get('location')}; correct the base_url"
    if url and status in (404, 405):
        message += f"; the request went to {url}"
    wait = _retry_after(headers)
    wait = _stated_wait(body) if wait is None else wait
    error = _error(message, refusal, status, _is_servers_fault(status), wait)
    error.remedy = Remedy(hint=shell) if shell else None
    return error


def from_event(event: Any) -> ProviderError:
    """Make the error for a fault that came inside a response whose status was 200."""
    words, codes = _read(event)
    number = re.search(r"\b[45]\d\d\b", codes)
    status = int(number[0]) if number else None
    refusal = classify(f"{words} {codes}", status or (400 if "invalid_request" in codes else None))
    retryable = _is_servers_fault(status) or bool(re.search(_RETRYABLE, f"{words} {codes}"))
    return _error(words, refusal, status, retryable, _stated_wait(json.dumps(event)))


def _error(
    message: str, refusal: Refusal | None, status: int | None, retryable: bool, wait: float | None
) -> ProviderError:
    match refusal:
        case Refusal.TOO_LONG:
            return Overflow(message, status=status)
        case Refusal.RATE_LIMIT:
            return ProviderError(message, refusal, status, retryable=True, wait=wait)
        case Refusal.ACCOUNT | Refusal.MODEL:
            return ProviderError(message, refusal, status)
        case None:
            return ProviderError(message, None, status, retryable=retryable, wait=wait)
    return Rejected(message, refusal, status)


def _is_servers_fault(status: int | None) -> bool:
    return status is not None and (status in (408, 409) or (status >= 500 and status != 501))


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
    details = error.get("details")  # Anthropic tells a spend limit from a rate limit here.
    cause = details.get("error_code") if isinstance(details, dict) else None
    return words, f"{error.get('type')} {error.get('code')} {cause}"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) / scale
    try:
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _stated_wait(body: str) -> float | None:
    """Read Gemini's `retryDelay`, or words such as "try again in 1m18.6s"."""
    lead = r'retryDelay\\?":\s*\\?"|(?:(?:try again|retry|reset) (?:in|after)|wait) (?:about )?'
    pattern = rf"(?:{lead})(?:{_DURATION},? ?(?:and )?)+"
    if not (stated := re.search(pattern, body, re.IGNORECASE)):
        return None
    parts = re.findall(_DURATION, stated[0].lower())
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)
