"""Reaches Claude on Amazon Bedrock."""

from typing import Any

import anthropic
import boto3

from workshop.errors import WorkshopError
from workshop.providers.http.clouds.claude import CloudAdapter


class Adapter(CloudAdapter):
    def make_client(self) -> Any:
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
