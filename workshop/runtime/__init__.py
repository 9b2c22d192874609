"""One run in one process: it steps Lua, performs or replays each request, and records it."""
