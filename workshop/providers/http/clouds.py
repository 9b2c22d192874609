"""The clouds that serve Claude and GPT. Each leaves addresses and signing in to the SDK."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from workshop.providers.base import ProviderError
from workshop.providers.endpoints import CLOUDS
from workshop.providers.http import anthropic_messages, openai_responses
from workshop.providers.http.adapter import VendorAdapter
from workshop.types.errors import WorkshopError
from workshop.types.messages import Json
from workshop.util import threads

_CREDENTIAL_LIBRARIES = ("botocore", "google", "azure")


def entra_tokens(scope: str) -> Callable[[], Awaitable[str]]:
    """Return a source of Microsoft Entra tokens. Its library blocks, so it runs on a thread."""
    provider: Any = None

    def token() -> str:
        nonlocal provider
        with threads.importing:
            from azure.identity import DefaultAzureCredential, get_bearer_token_provider

            provider = provider or get_bearer_token_provider(DefaultAzureCredential(), scope)
        return str(provider())

    return partial(threads.on_thread, token)


class Cloud(VendorAdapter):
    async def open_stream(self, **payload: Any) -> Any:
        """Say what to try when a cloud's library finds no credentials, or can't renew them."""
        try:
            return await super().open_stream(**payload)
        except Exception as error:
            # Anthropic's SDK raises a plain RuntimeError where the library finds nothing.
            is_from_library = type(error).__module__.startswith(_CREDENTIAL_LIBRARIES)
            if not (is_from_library or type(error) is RuntimeError):
                raise
            reason, advice = str(error).partition("\n")[0], CLOUDS[self.endpoint.api].sign_in
            raise ProviderError(f"cannot sign in ({reason}); {advice}") from None

    async def fetch_models(self) -> list[Json]:
        return []  # No cloud serves Anthropic's list, and Azure's has what could be deployed.


class CloudClaude(Cloud, anthropic_messages.Adapter):
    async def send(self, body: bytes) -> Any:
        # A cloud's client moves the model's name from the body to the path, so it needs a dict.
        return await self.open_stream(body=json.loads(body))


class Bedrock(CloudClaude):
    """Reaches Claude on Amazon Bedrock."""

    def make_client(self) -> Any:
        import anthropic
        import boto3

        endpoint = self.endpoint
        region = endpoint.region or boto3.Session().region_name
        if not region:
            raise WorkshopError(
                f"no region is set; set AWS_REGION, or region under [providers.{endpoint.name}]"
            )
        return anthropic.AsyncAnthropicBedrock(
            api_key=endpoint.key or None,
            aws_region=region,
            base_url=endpoint.url or None,
            middleware=[_pass_on],
            **self.connection.sdk_options,
        )


async def _pass_on(request: Any, call_next: Any) -> Any:
    """Do nothing. With any middleware, the client turns AWS's frames into server-sent events."""
    return await call_next(request)


class Vertex(CloudClaude):
    """Reaches Claude on Google's Vertex AI."""

    def make_client(self) -> Any:
        import anthropic

        endpoint = self.endpoint
        if not endpoint.project:
            raise WorkshopError(
                "no project is set; set ANTHROPIC_VERTEX_PROJECT_ID, "
                f"or project under [providers.{endpoint.name}]"
            )
        return anthropic.AsyncAnthropicVertex(
            access_token=endpoint.key or None,
            region=endpoint.region or "global",
            project_id=endpoint.project,
            base_url=endpoint.url or None,
            **self.connection.sdk_options,
        )


class Foundry(CloudClaude):
    """Reaches Claude on Microsoft Foundry."""

    scope = "https://ai.azure.com/.default"

    def make_client(self) -> Any:
        import anthropic

        key = self.endpoint.key
        return anthropic.AsyncAnthropicFoundry(
            api_key=key or None,
            azure_ad_token_provider=None if key else entra_tokens(self.scope),
            base_url=self.base_url,
            **self.connection.sdk_options,
        )


class Azure(Cloud, openai_responses.Adapter):
    """Reaches OpenAI's models on Azure, through its v1 API. A model's name is a deployment's."""

    scope = "https://cognitiveservices.azure.com/.default"

    def make_client(self) -> Any:
        import openai

        endpoint = self.endpoint
        credential: Json = {"azure_ad_token_provider": entra_tokens(self.scope)}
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
