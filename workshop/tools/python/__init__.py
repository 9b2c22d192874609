"""Python functions as tools."""

from workshop.tools.python.discovery import load

__all__ = ["load"]
