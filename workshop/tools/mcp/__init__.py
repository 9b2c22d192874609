"""The tools that MCP servers offer."""
