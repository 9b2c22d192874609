"""Chat Completions, read leniently: every compatible server bends it in its own way."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager

import httpx2

from workshop.errors import Failure
from workshop.messages import Json, Message, Reply
from workshop.providers.base import Listener, Overflow, Request
from workshop.providers.chat_format import ChatReplyBuilder, parts, records
from workshop.providers.encoding import Encoder, dump, with_list
from workshop.providers.http.adapter import HttpAdapter
from workshop.providers.reply_builder import ReplyBuilder
from workshop.providers.schemas import for_openai

_IMAGES_NOTE = dump({"type": "text", "text": "The images from the tool results above:"})


class Adapter(HttpAdapter):
    builder = ChatReplyBuilder
    optional = (
        *("stream_options", "response_format", "reasoning_effort", "chat_template_kwargs"),
        *("temperature", "cache_control", "prompt_cache_key"),
    )

    async def round(self, request: Request, listener: Listener) -> Reply:
        reply = await super().round(request, listener)
        loads_on_demand = self.endpoint.name in ("ollama", "lmstudio")
        if loads_on_demand and not self.known_entry(request.model.name).get("context_length"):
            self.forget_models()  # now that the model is loaded, its window can be had
        return reply

    async def fields(self, encoder: Encoder, listener: Listener) -> Json:
        request, openai = encoder.request, self.endpoint.host == "api.openai.com"
        fields: Json = {"model": request.model.name, "stream": True}
        fields["stream_options"] = {"include_usage": True}
        if request.tools:
            fields["tools"] = [
                {"type": "function", "function": encoder.tool(t)} for t in request.tools
            ]
            if self.known_entry(request.model.name).get("supports_tools") is False:
                self.warn(listener, f"{request.model.id} cannot use tools: its template has none")
        # Other servers hold a schema with a grammar, which leaves no way to call a tool.
        if request.schema is not None and (openai or not request.tools):
            whole = {"name": "reply", "schema": request.schema}
            if named := for_openai(request.schema) if openai else whole:
                fields["response_format"] = {"type": "json_schema", "json_schema": named}
        if request.temperature is not None:
            fields["temperature"] = request.temperature
        if request.max_tokens:
            fields["max_completion_tokens" if openai else "max_tokens"] = request.max_tokens
        if openai and request.conversation:
            fields["prompt_cache_key"] = request.conversation[:64]
        if self.endpoint.name == "openrouter" and request.model.name.startswith("anthropic/"):
            fields["cache_control"] = {"type": "ephemeral"}
        return fields | self._reasoning(request)

    def _reasoning(self, request: Request) -> Json:
        name, effort = self.endpoint.name, request.model.effort
        if (on := request.wants_thinking) is None:
            return {}
        if name == "openrouter":
            return {"reasoning": {"effort": effort} if on and effort else {"enabled": on}}
        fields: Json = {"reasoning_effort": effort} if on and effort else {}
        if name == "deepseek":
            return fields | {"thinking": {"type": "enabled" if on else "disabled"}}
        if name in ("ollama", "lmstudio", "gemini", "openai"):
            return fields or {"reasoning_effort": "medium" if on else "none"}
        return fields or {"chat_template_kwargs": {"enable_thinking": on}}

    def adapt(self, complaint: str, fields: Json, encoder: Encoder) -> bool:
        if "max_completion_tokens" in complaint and "max_tokens" in fields:
            fields["max_completion_tokens"] = fields.pop("max_tokens")
            return True
        return super().adapt(complaint, fields, encoder)

    def post(self, fields: Json, encoder: Encoder) -> AbstractAsyncContextManager[httpx2.Response]:
        return self.http.stream(
            "POST",
            f"{self.endpoint.url}/chat/completions",
            content=with_list(fields, "messages", _history(encoder)),
            headers={"content-type": "application/json"},
        )

    async def read(self, response: httpx2.Response, builder: ReplyBuilder) -> None:
        await super().read(response, builder)
        if self.endpoint.name == "lmstudio" and not response.num_bytes_downloaded:
            raise Overflow("the server sent nothing, as it does when the conversation is too long")

    async def fetch_models(self) -> list[Json]:
        page = await self.get(f"{self.endpoint.url}/models")
        models: list[Json] = (page if isinstance(page, list) else page["data"]) or []
        if self.endpoint.name == "gemini":
            models = [model | {"id": model["id"].removeprefix("models/")} for model in models]
        with contextlib.suppress(Failure, httpx2.HTTPError, ValueError, LookupError, TypeError):
            await self._add_details({model["id"]: model for model in models})
        return models

    async def _add_details(self, models: dict[str, Json]) -> None:
        """What local servers tell only on pages of their own."""
        root = self.endpoint.url.removesuffix("/v1")
        owners = {model.get("owned_by") for model in models.values()}
        if self.endpoint.name == "ollama" or "library" in owners:
            for loaded in (await self.get(f"{root}/api/ps"))["models"]:
                models.get(loaded["name"], {})["context_length"] = loaded["context_length"]
        elif self.endpoint.name == "lmstudio":
            for model in (await self.get(f"{root}/api/v1/models"))["models"]:
                for loaded in model["loaded_instances"]:
                    window = loaded["config"]["context_length"]
                    models.get(loaded["id"], {})["context_length"] = window
        elif owners == {"llamacpp"} and len(models) == 1:
            abilities = (await self.get(f"{root}/props"))["chat_template_caps"]
            next(iter(models.values()))["supports_tools"] = abilities["supports_tools"]


def _history(encoder: Encoder) -> Iterator[bytes]:
    """Only a user can send images, so those of tool results lead the next user message."""
    images: list[bytes] = []
    for message in encoder.request.messages:
        if images and message.role != "tool":
            joined = message.role == "user"
            yield _from_user([*images, encoder.once(message, parts) if joined else b""])
            images = []
            if joined:
                continue
        yield encoder.once(message, records)
        if message.role == "tool" and (found := encoder.once(message, _images)):
            images.append(found)
    if images:
        yield _from_user(images)


def _images(encoder: Encoder, message: Message) -> list[Json]:
    return [part for part in parts(encoder, message) if part["type"] == "image_url"]


def _from_user(content: list[bytes]) -> bytes:
    return with_list({"role": "user"}, "content", [_IMAGES_NOTE, *content])
