"""The bash tool, and the processes that it starts."""
