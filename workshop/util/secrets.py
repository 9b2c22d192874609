"""Tells which values, variables and files are secret, and masks keys in text."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from workshop.types.errors import WorkshopError
from workshop.util.text import KEY_MARK

# A setting names a variable as ${LAB_KEY}. That of a tool may add a default: ${LAB_KEY:-none}.
REFERENCE = re.compile(r"\$\{(\w+)\}")
REFERENCE_OR_DEFAULT = re.compile(r"\$\{(\w+)(?::-([^}]{0,4096}+))?\}")

# Keys

_SHORTEST_KEY, _SHORTEST_PLAIN_KEY = 6, 12
_PLACEHOLDER_WORDS = {
    *("sk", "api", "apikey", "key", "token", "auth", "is", "a", "my", "your", "goes", "here"),
    *("no", "not", "none", "null", "empty", "unset", "set", "required", "needed", "necessary"),
    *("unnecessary", "used", "unused", "ignored", "applicable", "available", "real", "does"),
    *("matter", "any", "anything", "value", "string", "dummy", "fake", "placeholder", "example"),
    *("change", "replace", "me", "changeme", "notneeded", "notrequired", "local", "lm", "studio"),
    *("lmstudio", "ollama", "vllm", "llama", "cpp", "llamacpp", "openai", "anthropic"),
}


class Secrets:
    """The keys in some environment variables, and those that `workshop login` has stored."""

    def __init__(
        self,
        variables: Iterable[str | None] = (),
        masked: Iterable[str | None] | None = None,
        stored: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """No child process inherits `variables`. By default, those are also the ones to mask."""
        self._stored = stored
        self.variables = frozenset(filter(None, variables))
        self._masked = self.variables if masked is None else frozenset(filter(None, masked))
        self.keys: tuple[str, ...] = ()
        self.key_labels = set[str]()  # the words beside the keys in the files that were read
        self.refresh()

    def refresh(self) -> None:
        """Read the keys again. A key that has been replaced stays hidden."""
        values = (os.environ.get(name, "").strip() for name in self._masked)
        for value in filter(None, (*values, *self._stored().values())):
            self.add(value)

    def add(self, key: str) -> None:
        """Hide a secret from now on, also as JSON spells it, since the journal is JSON."""
        if key not in self.keys and _is_key(key):
            keys = {*self.keys, key, json.dumps(key, ensure_ascii=False)[1:-1]}
            # The longest goes first, or a key that holds another would be hidden only in part.
            self.keys = tuple(sorted(keys, key=len, reverse=True))

    def hide(self, text: str) -> str:
        """Return `text` with a mark in place of each key."""
        return without(self.keys, text)

    def note_read(self, text: str) -> None:
        """Learn the words by which to recognise a file's keys in a copy, where they are marks."""
        if held := [key for key in self.keys if key in text]:
            lines = (line for line in text.splitlines() if any(key in line for key in held))
            self.key_labels.add("")  # A mark may be copied alone.
            self.key_labels.update(_words_at_marks(self.hide("\n".join(lines))))

    def check_copy(self, old: bytes | None, new: bytes) -> None:
        """Refuse to put a mark in a file where the file that it was copied from has a key.

        The key itself is not put in, or an agent could move it to a file that is published.
        """
        if not self.key_labels or KEY_MARK.encode() not in new:
            return
        texts = (data.decode("utf-8-sig", "replace") for data in (old or b"", new))
        before, after = (Counter(_words_at_marks(text)) for text in texts)
        if (after - before).keys() & self.key_labels:
            raise WorkshopError(
                f"the text has {KEY_MARK} where the file that it came from holds a key, which a "
                "copy would lose; move that file with a command, or put other text in place of "
                "the mark"
            )


def _words_at_marks(text: str) -> Iterator[str]:
    """Yield the word before each mark on its line, or else the word after it, or else ''."""
    for before, after in pairwise(text.split(KEY_MARK)):
        # A number before a mark may be only the line's own.
        words = re.findall(r"[^\W\d]\w*", before[-200:].rpartition("\n")[2])[-1:]
        yield [*words, *re.findall(r"\w+", after[:200].partition("\n")[0]), ""][0]


def _is_key(value: str) -> bool:
    """Tell a key from what people give a server that wants none, which is also ordinary text."""
    words = re.split(r"[\W_]+", value.lower())
    if all(word in _PLACEHOLDER_WORDS or not word.strip("x") for word in words):
        return False
    is_mixed = any(map(str.isalpha, value)) and any(map(str.isdigit, value))
    return len(value) >= (_SHORTEST_KEY if is_mixed else _SHORTEST_PLAIN_KEY)


def without(keys: Iterable[str], text: str) -> str:
    for key in keys:
        text = text.replace(key, KEY_MARK)
    return text


def restored(keys: Sequence[str], old: str, new: str) -> str:
    """Put a file's keys back into its `new` text, which was made from `old` with keys masked.

    A mark is recognised by the word before it, since the file may also hold the mark as plain text.
    """
    if KEY_MARK not in new or not (held := {key for key in keys if key in old}):
        return new
    pattern = re.compile("|".join(map(re.escape, [*keys, KEY_MARK])))
    meanings, marks = defaultdict[str, list[str]](list), defaultdict[str, list[int]](list)
    labels = _labels(without(keys, old))
    for (label, _), found in zip(labels, pattern.findall(old), strict=False):
        meanings[label].append(found)
    for label, number in _labels(new):
        marks[label].append(number)
    values: dict[int, str] = {}
    for label, numbers in marks.items():
        if len(set(meanings[label])) == 1:
            values |= dict.fromkeys(numbers, meanings[label][0])
        elif len(meanings[label]) == len(numbers):
            values |= zip(numbers, meanings[label], strict=True)
    first, *rest = new.split(KEY_MARK)
    text = first + "".join(values.get(number, KEY_MARK) + part for number, part in enumerate(rest))
    if len(values) < len(rest) and any(key not in text for key in held):
        raise WorkshopError(
            f"it holds a key that you see only as {KEY_MARK}, and it is not clear where that key "
            "belongs in the new text; keep the words before each mark as they are"
        )
    return text


def _labels(text: str) -> Iterator[tuple[str, int]]:
    """Yield the last word before each mark on its line, with the mark's number."""
    for number, before in enumerate(text.split(KEY_MARK)[:-1]):
        words = re.findall(r"\w+", before[-200:].rpartition("\n")[2])
        yield "".join(words[-1:]), number


# Variables

_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:key|keys|pass|pat|auth|authorization|bearer|cookie|credentials?|creds|dsn)$"
    r"|(?:api|access|private|secret)[_-]?key|secret|passw(?:or)?d|passphrase|webhook"
    r"|token(?:$|[_-])|[_-]pwd?$|connection[_-]?string",
    re.I,
)
_NAME_OF_A_SETTING = re.compile(r"[_-](?:file|path|dir|name|limit|ttl|type|enabled)$", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^\s:/@]*+:([^\s/@]++)@")
_RANDOM_WORD = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])(?=[0-9]*+[A-Za-z])[A-Za-z0-9]{16}")


def is_secret_variable(name: str, value: str) -> bool:
    """Say whether a variable or a header is named like a secret, or holds a URL's password."""
    is_named = _SECRET_NAME.search(name) and not _NAME_OF_A_SETTING.search(name)
    return bool(is_named or _PASSWORD_IN_URL.search(value))


def secret_in(name: str, value: str) -> str:
    """Return the secret part of a variable's or a header's value, if it seems to have one."""
    if password := _PASSWORD_IN_URL.search(value):
        return password[1]
    if os.path.exists(value.split(os.pathsep)[0]):  # The agent needs to see paths.
        return ""
    is_secret = is_secret_variable(name, value) or _RANDOM_WORD.search(value)
    return value.strip().rpartition(" ")[2] if is_secret else ""  # It may follow "Bearer".


def variables_in(settings: Iterable[str]) -> list[str]:
    """List the variables that these settings of a tool name."""
    return [match[1] for text in settings for match in REFERENCE_OR_DEFAULT.finditer(text)]


def secret_variables_in(headers: Mapping[str, str]) -> list[str]:
    """List the variables that these headers take a secret from, as opposed to a version, say."""
    return [
        variable
        for header, template in headers.items()
        for variable in variables_in([template])
        if is_secret_variable(header, "") or secret_in(variable, os.environ.get(variable, "?"))
    ]


# Files. Their patterns are compiled on first use, since most launches need none.

# The word must end the name, so that example.com.key stays secret.
_EXAMPLE = (
    r"[._-](?:example|sample|template|tmpl|tpl|dist|defaults?|schema)(?:\.(?:local|env|json))?$"
    r"|^\.?(?:example|sample|template|defaults?)\.env$"
)
_NEVER_SECRET = (
    *(".py", ".pyc", ".js", ".mjs", ".cjs", ".jsx", ".ts", ".tsx", ".go", ".rs", ".rb", ".java"),
    *(".c", ".h", ".cpp", ".o", ".class", ".md", ".html", ".css", ".png", ".jpg", ".svg"),
)
_PRIVATE_KEY = rb"PRIVATE KEY( BLOCK)?-----"
# Each kind of secret file: its name in lower case, and what it must hold to count.
_SECRET_FILES = {
    r"\.env(?:rc)?(?:[._-].*)?|.*\.env|\.dev\.vars(?:\..*)?|\.flaskenv": b"",
    r"id_(?:rsa|dsa|ecdsa|ed25519)[\w-]*|.*\.(?:p12|pfx|jks|keystore|ppk|kdbx)": b"",
    r"[._]netrc|\.(?:git-credentials|pgpass|pypirc|htpasswd|vault-token|s3cfg|secrets?)": b"",
    r"\.?(?:credentials|secrets?)\.(?:json|ya?ml|toml|ini)|client_secret.*\.json": b"",
    r"kubeconfig|.*\.tfstate(?:\.backup)?|secrets?(?:\.auto)?\.tfvars": b"",
    r".*\.key": rb"\A(?!PK\x03\x04|-----BEGIN [A-Z ]*PUBLIC)",  # Keynote has this suffix too.
    r".*\.(?:pem|p8|asc)|[^.]*(?:key|_rsa|_ed25519)": _PRIVATE_KEY,
    r".*(?:key|cred|secret|account|adminsdk|-[0-9a-f]{12}).*\.json|sa\.json": _PRIVATE_KEY,
    r"\.?mcp\.json": rb'(?i)(?:token|key|secret|password|authorization)"\s*:\s*"[^"${]{8,}+"',
    r"credentials": rb"(?i)secret|token|password|_key",
    r"\.npmrc|\.yarnrc\.yml": rb"""(?i)(?:_auth|authtoken|password)\s*[=:]\s*+["']?+[^$\s]""",
}
_SECRET_FILE_NAME = "|".join(f"({name})" for name in _SECRET_FILES)
_CONTENTS = tuple(_SECRET_FILES.values())
# Here a file of an ordinary name is secret.
_SECRET_PLACE = (
    r"/\.(?:gnupg|password-store|aws/sso|aws/cli|config/gcloud)/|^/run/secrets/"
    r"|/\.ssh/(?!config$|known_hosts|authorized_keys|.*\.pub$)|^/proc/.*/environ$"
    r"|/(?:\.kube/config|\.docker/config\.json|gh/hosts\.yml|huggingface/token|\.claude\.json)$"
    r"|/(?:\.codex/auth\.json|\.m2/settings\.xml|\.azure/[^/]*token[^/]*)$"
)


def has_secret_name(name: str) -> bool:
    """Say whether a file of this name may be secret. It is quick, and opens nothing."""
    return not name.endswith(_NEVER_SECRET) and bool(re.fullmatch(_SECRET_FILE_NAME, name.lower()))


def is_secret_file(path: str | os.PathLike[str]) -> bool:
    """Say whether a file exists and holds secrets, by its name and for some names by its start."""
    if re.search(_SECRET_PLACE, os.fspath(path)):
        return os.path.isfile(path)
    name = os.path.basename(path).lower()
    kind = None if name.endswith(_NEVER_SECRET) else re.fullmatch(_SECRET_FILE_NAME, name)
    if not kind or re.search(_EXAMPLE, name) or not os.path.isfile(path):
        return False
    if not (telltale := _CONTENTS[(kind.lastindex or 1) - 1]):
        return True
    try:
        with open(path, "rb") as file:
            return bool(re.search(telltale, file.read(2**16)))
    except OSError:
        return True
