"""Sends one session's updates in order. A listener can't wait, so they are queued here."""

import asyncio
import contextlib

import acp
from acp import schema

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AvailableCommandsUpdate
    | schema.ConfigOptionUpdate
    | schema.SessionInfoUpdate
    | schema.UsageUpdate
)


class Outbox:
    def __init__(self, client: acp.Client) -> None:
        self._client = client
        self._updates = asyncio.Queue[Update | asyncio.Event]()
        self._sending: asyncio.Task[None] | None = None
        self.session_id = ""

    def put(self, update: Update) -> None:
        self._updates.put_nowait(update)

    def open(self, session_id: str) -> None:
        """Begin to send, now that the editor knows the session by this id."""
        self.session_id = session_id
        self._sending = self._sending or asyncio.create_task(self._send())

    async def sent(self) -> None:
        """Wait until all that has been put so far is on its way."""
        self._updates.put_nowait(reached := asyncio.Event())
        await reached.wait()

    async def close(self) -> None:
        if self._sending:
            await self.sent()
            self._sending.cancel()

    async def _send(self) -> None:
        while True:
            update = await self._updates.get()
            if isinstance(update, asyncio.Event):
                update.set()
                continue
            with contextlib.suppress(ConnectionError):  # The editor has gone.
                await self._client.session_update(self.session_id, update)
