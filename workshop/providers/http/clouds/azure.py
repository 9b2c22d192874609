"""Reaches OpenAI's models on Azure, through its v1 API. A model's name is a deployment's."""

from typing import Any

import openai

from workshop.messages import Json
from workshop.providers.clouds import CLOUDS
from workshop.providers.http import openai_responses
from workshop.providers.http.clouds.sign_in import entra_tokens, explaining_credentials

_SCOPE = "https://cognitiveservices.azure.com/.default"


class Adapter(openai_responses.Adapter):
    def make_client(self) -> Any:
        endpoint = self.endpoint
        credential: Json = {"azure_ad_token_provider": entra_tokens(_SCOPE)}
        if endpoint.key:
            is_token = endpoint.key_variable == "AZURE_OPENAI_AD_TOKEN"
            credential = {"azure_ad_token" if is_token else "api_key": endpoint.key}
        resource = endpoint.url.removesuffix("/v1").removesuffix("/openai")
        return openai.AsyncAzureOpenAI(
            base_url=f"{resource}/openai/v1",
            api_version="v1",
            **credential,
            **self.connection.sdk_options,
        )

    async def send(self, body: bytes) -> Any:
        with explaining_credentials(CLOUDS["azure"].sign_in):
            return await super().send(body)

    async def fetch_models(self) -> list[Json]:
        return []  # Azure lists what could be deployed, and not what is.
