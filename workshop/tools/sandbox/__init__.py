"""The sandbox for commands: its limits (`Walls`), how each system sets them, and a self-test."""

from workshop.tools.sandbox.proof import probe
from workshop.tools.sandbox.walls import Walls, credential_paths, protected_paths

__all__ = ["Walls", "credential_paths", "probe", "protected_paths"]
