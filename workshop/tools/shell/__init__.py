"""The bash tool, its background jobs, and the processes that they start."""
