"""Models behind one interface. A wire protocol's module is imported when it is first used."""

from workshop.providers.endpoints import NO_MODEL
from workshop.providers.registry import Providers

__all__ = ["NO_MODEL", "Providers"]
