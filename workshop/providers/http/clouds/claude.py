"""Speaks Messages to a cloud."""

import json
from typing import Any

from workshop.messages import Json
from workshop.providers.clouds import CLOUDS
from workshop.providers.http import anthropic_messages
from workshop.providers.http.clouds.sign_in import explaining_credentials


class CloudAdapter(anthropic_messages.Adapter):
    async def send(self, body: bytes) -> Any:
        # A cloud's client moves the model's name from the body to the path, so it needs a dict.
        with explaining_credentials(CLOUDS[self.endpoint.api].sign_in):
            return await self.open_stream(body=json.loads(body))

    async def fetch_models(self) -> list[Json]:
        return []  # No cloud serves Anthropic's list.
