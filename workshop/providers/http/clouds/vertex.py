"""Reaches Claude on Google's Vertex AI."""

from typing import Any

import anthropic

from workshop.errors import WorkshopError
from workshop.providers.http.clouds.claude import CloudAdapter


class Adapter(CloudAdapter):
    def make_client(self) -> Any:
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
