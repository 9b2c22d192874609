"""Runs git so that no setting of the user's or of a repository's can start a program."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from workshop.errors import WorkshopError
from workshop.text import one_line

_HARMLESS = ("-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}")
_SETTINGS_FILES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")


class SnapshotError(WorkshopError):
    """A snapshot can't be taken or read."""


class GitFailed(SnapshotError):
    """Git has run, and has ended with an error."""


def git(
    folder: Path,
    variables: Mapping[str, str],
    *arguments: str,
    stdin: bytes = b"",
    seconds: float | None = None,
) -> bytes:
    """Run git and return its output. It raises `subprocess.TimeoutExpired` after `seconds`."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name in _SETTINGS_FILES
    }
    try:
        done = subprocess.run(
            ["git", *_HARMLESS, *arguments],
            cwd=folder,
            # With no protocol allowed, a partial clone can't fetch what it lacks.
            env={**inherited, "GIT_ALLOW_PROTOCOL": "", **variables},
            input=stdin,
            capture_output=True,
            timeout=seconds,
            start_new_session=True,  # Ctrl-C is meant for the turn.
        )
    except FileNotFoundError:
        missing = "git is not installed" if folder.is_dir() else f"the folder {folder} is gone"
        raise SnapshotError(missing) from None
    if done.returncode:
        raise GitFailed(f"git failed: {one_line(done.stderr.decode(errors='replace'), 200)}")
    return done.stdout


def split(output: bytes) -> list[str]:
    """Read the names that git prints under -z."""
    return os.fsdecode(output).split("\0")[:-1]


def joined(names: list[str]) -> bytes:
    return os.fsencode("\0".join([*names, ""]))
