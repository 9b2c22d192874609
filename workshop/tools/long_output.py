"""Cuts a result that is too long for the model, and saves the whole of it in a file."""

import os

from workshop.files import write_atomically
from workshop.text import size
from workshop.tools.base import Context
from workshop.tools.output_limits import head


def capped(text: str, context: Context) -> str:
    text = context.without_keys(text)
    shown = head(text)
    if shown == text:
        return text
    data = text.encode()
    path = context.scratch / f"result-{os.urandom(4).hex()}.txt"
    try:
        context.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, data, 0o600)
        where = f"All of it is in {path}; use read or grep"
    except OSError:
        where = "It is not saved"
    extent = f"the first {size(len(shown.encode()))} of {size(len(data))}"
    return shown.removesuffix("\n") + f"\n\n[Output is cut to {extent}. {where}.]"
