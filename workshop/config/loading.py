"""Laying a project's settings over the user's."""

import os
from pathlib import Path

from workshop.config.reading import FILE_NAME, Settings, read
from workshop.config.trusting import GUARDED, Claims
from workshop.config.values import Config, Limits, McpConfig, ProviderConfig, WebConfig
from workshop.errors import WorkshopError
from workshop.text import printable


def load(workspace: Path | None = None) -> Config:
    try:
        workspace = Path(os.path.realpath(workspace or os.getcwd()))
    except OSError:
        raise WorkshopError("the working directory no longer exists; cd to another") from None
    home, data = _user_folders()
    user_file = home / FILE_NAME
    project_file = _project_file(workspace, user_file)
    project = project_file.parent if project_file else workspace
    user = read(user_file)
    local = read(project_file) if project_file else {}

    claims = Claims.of(project, local, home)
    agreed = claims.agreed_digest(data)
    trusted = agreed is not None and agreed == claims.digest()
    held: tuple[str, ...] = ()
    if not trusted:
        held = _models_of_own_providers(local)
        local = {key: value for key, value in local.items() if key not in GUARDED}

    def merged(table: str) -> Settings:
        return {**user.get(table, {}), **local.get(table, {})}

    def both(table: str, key: str) -> list[str]:
        return [word.strip() for file in (user, local) for word in file.get(table, {}).get(key, ())]

    # A search service is replaced whole, like a provider: one's key never goes to the other.
    services = [_trimmed(file.get("web", {}), without="allow_hosts") for file in (local, user)]
    models = (os.environ.get("WORKSHOP_MODEL"), local.get("model"), user.get("model"))
    return Config(
        user_file=user_file,
        user_agents=_agents_folder(home, user),
        data=data,
        workspace=workspace,
        project=project,
        project_file=project_file,
        project_agents=_agents_folder(project, local),
        project_trusted=trusted,
        model=next((model.strip() for model in models if model and model.strip()), None),
        providers={
            name.lower(): ProviderConfig(**_trimmed(table))
            for file in (user, local)
            for name, table in file.get("providers", {}).items()
        },
        held_models=held,
        roles={label: model.strip() for label, model in merged("roles").items()},
        limits=Limits(**merged("limits")),
        mcp={
            name: McpConfig(tuple(table.get("command", ())), **_trimmed(table, without="command"))
            for name, table in merged("mcp").items()
        },
        allow=tuple(dict.fromkeys(both("permissions", "allow"))),
        web=WebConfig(
            tuple(dict.fromkeys(map(str.lower, both("web", "allow_hosts")))),
            **(services[0] or services[1]),
        ),
        tool_folders=(home / "tools", *([project / "tools"] if trusted and claims.tools else [])),
        notices=() if trusted else _notices(claims, bool(project_file), agreed is not None),
    )


def _models_of_own_providers(settings: Settings) -> tuple[str, ...]:
    providers = {name.lower() for name in settings.get("providers", ())}
    models = map(str.strip, (settings.get("model", ""), *settings.get("roles", {}).values()))
    return tuple(model for model in models if model.partition("/")[0].lower() in providers)


def _user_folders() -> tuple[Path, Path]:
    """Where the user's settings are, and where their data is."""
    if home := os.environ.get("WORKSHOP_HOME", "").strip():
        folder = Path(os.path.abspath(os.path.expanduser(home)))
        return folder, folder / "data"
    import platformdirs

    folders = platformdirs.PlatformDirs("workshop", appauthor=False)
    return folders.user_config_path, folders.user_data_path


def _project_file(workspace: Path, user_file: Path) -> Path | None:
    for folder in (workspace, *workspace.parents):
        file = folder / FILE_NAME
        if os.path.lexists(file) and os.path.realpath(file) != os.path.realpath(user_file):
            return file
    return None


def _agents_folder(base: Path, settings: Settings) -> Path:
    path: str = settings.get("agents", {}).get("path", "agents")
    return base / os.path.expanduser(path.strip().replace("\\", "/"))


def _trimmed(table: Settings, without: str = "") -> Settings:
    values = {key: v.strip() if isinstance(v, str) else v for key, v in table.items()}
    values |= {key: values[key].lower() for key in ("api", "search") if key in values}
    return {key: value for key, value in values.items() if key != without}


def _notices(claims: Claims, has_file: bool, was_trusted: bool) -> tuple[str, ...]:
    # Many repositories have a tools/ folder that has nothing to do with Workshop.
    is_project = has_file or was_trusted or os.path.isdir(claims.project / "agents")
    if not (is_project and claims.names()):
        return ()
    state = "has changed since you trusted it" if was_trusted else "is not trusted"
    return (
        printable(
            f"{claims.project} {state}, so Workshop ignores its {', '.join(claims.names())}; "
            "look them over, then run `workshop trust`"
        ),
    )
