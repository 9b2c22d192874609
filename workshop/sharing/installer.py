"""Gets, updates and removes the agents in the user's own folder, with their modules."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from msgspec import Struct, ValidationError, convert, to_builtins
from msgspec.structs import replace

from workshop.agentfile import Catalog, modules, programs
from workshop.agentfile.catalog import BUILTIN, agents_in, module_path
from workshop.config import Config
from workshop.sharing.source import Bundle, Source, SourceFiles, opened
from workshop.types.errors import WorkshopError, did_you_mean
from workshop.util.files import file_digest, sha256, write_atomically

VERSION = 1


class Receipt(Struct, frozen=True, omit_defaults=True):
    source: Source  # its path is that of the one file
    commit: str | None
    is_pinned: bool
    sha256: str
    modules: dict[str, str] = {}  # the hash of each module that came with it


class Installer:
    """`confirm` gets a reason and an action, and raises WorkshopError unless the user agrees."""

    def __init__(
        self, config: Config, say: Callable[[str], None], confirm: Callable[[str, str], None]
    ) -> None:
        self._config, self._say, self._confirm = config, say, confirm
        self._folder = config.user_agents
        self._receipts_file = self._folder / ".installed.json"
        self._allowed = ", ".join(config.permissions.allow) or "none"
        self.problems: list[str] = []  # One agent's trouble holds up no other.

    def get(self, source: Source) -> None:
        receipts, has_installed = self._receipts(), False
        with opened(source, self._config.limits.agent_file_bytes) as offer:
            for path in offer.agents():
                with self._noting_problems():
                    self._get_one(offer, path, receipts.get(offer.name_of(path)))
                    has_installed = True
        if has_installed:
            self._say(f"installed agents have your standing [permissions]: {self._allowed}")

    def update(self, only: str | None) -> None:
        receipts = self._receipts()
        if only is not None and only not in receipts:
            hint = did_you_mean(only, receipts)
            raise WorkshopError(f"'{only}' was not installed by `workshop get`{hint}")
        if not receipts:
            self._say("nothing to update; `workshop get SOURCE` installs agents")
        by_source: dict[Source, list[str]] = {}
        for name in [only] if only else receipts:
            if not self._agent_file(name).exists():
                self._say(f"{name} was deleted; `workshop remove {name}` forgets it")
            elif receipts[name].is_pinned:
                self._say(f"{name} is pinned to {receipts[name].source.ref}")
            else:
                by_source.setdefault(receipts[name].source.whole, []).append(name)
        limit = self._config.limits.agent_file_bytes
        for source, names in by_source.items():
            with self._noting_problems(), opened(source, limit) as offer:
                for name in names:
                    with self._noting_problems(f"\n{name} stays as it was"):
                        self._update_one(offer, name, receipts[name])

    def remove(self, name: str) -> None:
        receipts = self._receipts()
        if name not in receipts and name not in agents_in(self._folder):
            entry = Catalog(self._config).find(name)
            if entry.origin != "user":
                kind = "built in" if entry.origin == "builtin" else f"this project's {entry.path}"
                raise WorkshopError(f"{name} is {kind}; only your own agents can be removed")
            name = entry.name
        with self._noting_problems():
            if os.path.lexists(file := self._agent_file(name)):
                if loss := _loss(file, [receipts[name].sha256] if name in receipts else []):
                    self._confirm(loss, "remove it")
                file.unlink()
            self._say(f"removed {name}")
            if name in receipts:
                self._replace_receipt(name, None)
            if (store := self._config.data / "stores" / name).is_dir():
                self._say(f"its store stays, in {store}")

    # Agents

    def _get_one(self, offer: SourceFiles, path: str, earlier: Receipt | None) -> None:
        name, bundle = offer.name_of(path), offer.checked(path)
        file, shadows = self._agent_file(name), (BUILTIN / f"{name}.md").exists()
        if shadows and not os.path.lexists(file):
            self._confirm(
                f"{path} would take the place of the built-in {name}, "
                f"with your standing [permissions] ({self._allowed})",
                "install it",
            )
        elif os.path.lexists(file) and _is_due(file, bundle.data):
            loss = _loss(file, [earlier.sha256] if earlier else [])
            origin = f"{name} is already installed from {earlier and earlier.source}"
            self._confirm(loss or origin, "replace it")
        self._install(offer, name, path, bundle, None)
        self._say(f"installed {name}{offer.version} as {file}")
        if shadows:
            self._say(f"it shadows the built-in {name} until `workshop remove {name}`")
        if (winner := Catalog(self._config).find(name)).origin == "project":
            self._say(f"in this project, {winner.path} is used instead")

    def _update_one(self, offer: SourceFiles, name: str, receipt: Receipt) -> None:
        bundle, file = offer.checked(receipt.source.path), self._agent_file(name)
        if _is_due(file, bundle.data, receipt.sha256) and (loss := _loss(file, [receipt.sha256])):
            self._confirm(loss, "replace it")
        has_changed = self._install(offer, name, receipt.source.path, bundle, receipt)
        self._say(f"updated {name}{offer.version}" if has_changed else f"{name} is up to date")

    def _install(
        self, offer: SourceFiles, name: str, path: str, bundle: Bundle, last: Receipt | None
    ) -> bool:
        """Write an agent, its modules and its receipt, and return whether anything has changed.

        What the source has not changed since `last` is left alone, with any edits that it has.
        """
        due = [
            module
            for module, data in bundle.modules.items()
            if _is_due(self._module_file(module), data, last.modules.get(module) if last else None)
        ]
        for module in due:
            self._confirm_module(module, name, offer.source)
        # A file that the user already had stays their own.
        hashes = {
            module: sha256(data)
            for module, data in bundle.modules.items()
            if module in due or self._installed_hashes(module)
        }
        if last and not due and (last.sha256, last.modules) == (sha256(bundle.data), hashes):
            return False
        for module in due:
            _write_over(self._module_file(module), bundle.modules[module])
            self._say(f"wrote the module {module} as {self._module_file(module)}")
            if (winner := Catalog(self._config).module(module)).origin == "project":
                self._say(f"in this project, {winner.path} is used instead")
        if _is_due(file := self._agent_file(name), bundle.data, last.sha256 if last else None):
            _write_over(file, bundle.data)
        source = replace(offer.source, path=path)
        receipt = Receipt(source, offer.commit, offer.is_pinned, sha256(bundle.data), hashes)
        self._replace_receipt(name, receipt)
        for module in sorted(bundle.absent):
            if not any(
                os.path.lexists(lib / module_path(module)) for lib in (self._folder, BUILTIN)
            ):
                self._say(f"{name} requires the module {module}, which its source does not have")
        return True

    def _agent_file(self, name: str) -> Path:
        return agents_in(self._folder).get(name, self._folder / f"{name}.md")

    # Modules, which all of the user's agents share

    def _confirm_module(self, module: str, agent: str, source: Source) -> None:
        """Ask before `agent` writes this module, if that could harm anything else."""
        if not os.path.lexists(file := self._module_file(module)):
            if (BUILTIN / module_path(module)).exists():
                fact = f"{agent} brings a module that would take the place of the built-in {module}"
                self._confirm(f"{fact}, for every agent", "install it")
            return
        # Agents from one source are meant to share their modules.
        siblings = {
            name for name, one in self._receipts().items() if one.source.whole == source.whole
        }
        if loss := _loss(file, self._installed_hashes(module)):
            self._confirm(loss, "replace it")
        elif others := ", ".join(sorted(self._users(module) - siblings - {agent})):
            self._confirm(f"{agent} brings another {module} than {others} uses", "replace it")

    def _release(self, module: str, sha256: str) -> None:
        """Delete a module that an agent no longer needs, unless it is edited or still in use."""
        if not os.path.lexists(file := self._module_file(module)):
            return
        if users := self._users(module):
            self._say(f"the module {module} stays, for {', '.join(sorted(users))}")
        elif file_digest(file) != sha256:
            self._say(f"{file} stays, since it has local edits")
        else:
            file.unlink()
            self._say(f"removed the module {module}")

    def _users(self, module: str) -> set[str]:
        """Name the user's agents that brought this module or require it."""
        users = {name for name, receipt in self._receipts().items() if module in receipt.modules}
        catalog = Catalog(replace(self._config, project_agents=self._folder))  # No project's count.
        for name in agents_in(self._folder):
            with contextlib.suppress(WorkshopError):
                used = modules.reachable(catalog, programs.blocks(catalog.find(name).load()))
                if any(found.entry.path == self._module_file(module) for found in used.values()):
                    users.add(name)
        return users

    def _installed_hashes(self, module: str) -> list[str]:
        return [one.modules[module] for one in self._receipts().values() if module in one.modules]

    def _module_file(self, module: str) -> Path:
        return self._folder / module_path(module)

    # Receipts

    def _receipts(self) -> dict[str, Receipt]:
        file = self._receipts_file
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] > VERSION:
                raise WorkshopError(f"{file} is from a newer Workshop; upgrade to use it")
            return convert(stored["agents"], dict[str, Receipt])
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise WorkshopError(
                f"can't read {file} ({error}); fix it, or delete it and get the agents again"
            ) from None

    def _replace_receipt(self, name: str, receipt: Receipt | None) -> None:
        """Save or drop an agent's receipt, and release the modules that only its former one had."""
        receipts = self._receipts()
        former = receipts.pop(name, None)
        agents = sorted((receipts | ({name: receipt} if receipt else {})).items())
        text = json.dumps({"version": VERSION, "agents": to_builtins(dict(agents))}, indent=2)
        # A URL may hold a token.
        write_atomically(self._receipts_file, f"{text}\n".encode(), 0o600)
        for module, digest in former.modules.items() if former else ():
            if not (receipt and module in receipt.modules):
                self._release(module, digest)

    @contextlib.contextmanager
    def _noting_problems(self, outcome: str = "") -> Iterator[None]:
        try:
            yield
        except WorkshopError as error:
            self.problems.append(f"{error}{outcome}")
        except OSError as error:
            place = error.filename or self._folder
            self.problems.append(f"can't change {place}: {error.strerror}{outcome}")


def _is_due(file: Path, data: bytes, last_hash: str | None = None) -> bool:
    """Say whether to write `data`: the file is missing, or it differs and the data is new."""
    return not os.path.lexists(file) or sha256(data) not in (file_digest(file), last_hash)


def _loss(file: Path, installed_hashes: Collection[str]) -> str | None:
    """Say why the file could not be fetched again, or return None if it could."""
    if not installed_hashes:
        return f"{file} was not installed by `workshop get`"
    return None if file_digest(file) in installed_hashes else f"{file} has local edits"


def _write_over(file: Path, data: bytes) -> None:
    if file.is_symlink():
        file.unlink()  # What the link leads to is not ours to change.
    write_atomically(file, data)
