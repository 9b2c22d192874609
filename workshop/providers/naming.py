"""Turns what a person typed into `provider/model[:effort]`."""

import re

from workshop.errors import WorkshopError, did_you_mean
from workshop.providers.base import ModelName, split_effort
from workshop.providers.endpoints import Endpoint


def parse(text: str, known: dict[str, Endpoint], selected: str | None) -> ModelName:
    """Read a model's name. A bare one may belong to `selected`, the selected model's provider."""
    name, effort = split_effort(text)
    if not name.isprintable():
        raise WorkshopError(f"the model {name!a:.200} has an invisible character; type it again")
    if not name:
        raise WorkshopError("the model's name is empty; write provider/model")
    first, slash, rest = (part.strip() for part in name.partition("/"))
    provider = first if first in known else first.lower()
    if provider in known:
        name = rest or known[provider].default_model
        if not name:
            raise WorkshopError(f"'{first}' is a provider; name its model too: {provider}/MODEL")
    elif slash:
        hint = did_you_mean(first, known) or f"; the providers are {', '.join(known)}"
        raise WorkshopError(f"unknown provider '{first}' in the model '{name}'{hint}")
    else:
        provider = _provider_of(name, known, selected)
    return ModelName(provider, name, effort.lower() or None)


def _provider_of(name: str, known: dict[str, Endpoint], selected: str | None) -> str:
    vendors = (each for each in known.values() if each.model_pattern)
    vendor = next((each.name for each in vendors if re.match(each.model_pattern, name)), None)
    set_up = [endpoint.name for endpoint in known.values() if endpoint.set_up]
    likely = selected or (set_up[0] if len(set_up) == 1 else None)
    if vendor:
        # A gateway may serve any vendor's models, but one vendor never serves the other's.
        is_gateway = likely and (known[likely].configured or not known[likely].own_models_only)
        if vendor in set_up or not is_gateway:
            return vendor
    if likely:
        return likely
    options = " or ".join(f"{provider}/{name}" for provider in set_up or ["ollama"])
    raise WorkshopError(f"the model '{name}' needs its provider in front, such as {options}")
