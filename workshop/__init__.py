"""Workshop: a host for agents written in Markdown and Lua."""
