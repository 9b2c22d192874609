"""Reaches Claude on Microsoft Foundry."""

from typing import Any

import anthropic

from workshop.providers.http.clouds.claude import CloudAdapter
from workshop.providers.http.clouds.sign_in import entra_tokens

_SCOPE = "https://ai.azure.com/.default"


class Adapter(CloudAdapter):
    def make_client(self) -> Any:
        key = self.endpoint.key
        return anthropic.AsyncAnthropicFoundry(
            api_key=key or None,
            azure_ad_token_provider=None if key else entra_tokens(_SCOPE),
            base_url=self.endpoint.url.removesuffix("/v1"),
            **self.connection.sdk_options,
        )
