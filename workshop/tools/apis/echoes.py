"""Takes keys out of a server's reply, in which they may be escaped for JSON, a URL or HTML."""

import html
import re
from collections.abc import Iterable

from workshop.text import KEY_MARK


def without_echoes(keys: Iterable[str], text: str) -> str:
    for key in keys:
        text = re.sub("".join(map(_spellings, key)), KEY_MARK, text, flags=re.IGNORECASE)
    return text


def _spellings(character: str) -> str:
    code, plain = ord(character), re.escape(character)
    forms = [rf"\\{{1,4}}u{code:04x}", f"%(?:25)?{code:02x}", f"&#0*{code};", f"&#x0*{code:x};"]
    if not character.isalnum():
        forms += [re.escape(html.escape(character)), rf"\\{{1,7}}{plain}"]
    if character == " ":
        forms.append(r"\+")
    return f"(?:{'|'.join([*forms, plain])})"
