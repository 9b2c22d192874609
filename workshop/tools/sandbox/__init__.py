"""The walls around a command: what they enclose, how each system builds them, and their proof."""

from workshop.tools.sandbox.proof import probe
from workshop.tools.sandbox.walls import Walls, credential_paths, protected_paths

__all__ = ["Walls", "credential_paths", "probe", "protected_paths"]
